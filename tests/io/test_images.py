import gzip
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import psutil
import pytest
from scipy.spatial.transform import Rotation

from dipy_nlc.io import images

VALUES = np.random.default_rng(0).integers(1, 30000, (6, 5, 4, 3)).astype(np.int16)


def saved(path, values=VALUES, affine=None):
    nib.save(nib.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
def test_maps_keep_the_geometry_and_nothing_else(tmp_path, kind, byte_order):
    qform = np.diag([-1.5, 2, 5, 1])
    qform[:3] = Rotation.from_rotvec([0.2, 0.3, -0.1]).as_matrix() @ qform[:3]
    sform = qform + np.pad(np.full((3, 1), 7.0), ((0, 1), (3, 0)))
    source = kind(VALUES, None, kind.header_class(endianness=byte_order))
    source.set_data_dtype(np.int16)
    source.set_qform(qform, "scanner")
    source.set_sform(sform, "mni")
    source.header.set_xyzt_units("micron", "sec")
    source.header["descrip"], source.header["cal_max"] = b"Jane Doe", 3000
    nib.save(source, tmp_path / "dwi.nii")
    values = np.full(VALUES.shape[:3], 1.1e-3, np.float32)
    values[0, 0, :2] = np.nan, 1000

    image = images.load_series(tmp_path / "dwi.nii")
    images.save_image(tmp_path / "map.nii.gz", values, image)

    np.testing.assert_array_equal(image.data, VALUES)
    result = nib.load(tmp_path / "map.nii.gz")
    np.testing.assert_array_equal(result.dataobj, values)
    np.testing.assert_allclose(result.get_qform(), qform, atol=1e-5)
    np.testing.assert_allclose(result.get_sform(), sform, atol=1e-5)
    header = result.header
    assert (header["qform_code"], header["sform_code"]) == (1, 4)
    assert header.get_xyzt_units()[0] == "micron"
    assert (header["descrip"], header["cal_max"]) == (b"", 0)
    assert header.get_data_dtype() == np.float32


def test_scaling_agrees_with_nibabel(tmp_path):
    source = nib.Nifti1Image(VALUES, np.eye(4))
    source.header.set_slope_inter(303.25, -7)
    nib.save(source, tmp_path / "dwi.nii.gz")
    expected = nib.load(tmp_path / "dwi.nii.gz").get_fdata()
    assert expected.max() > 1e6
    data = images.load_image(tmp_path / "dwi.nii.gz").data
    np.testing.assert_allclose(data, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [
        ((6, 5, 4, 1, 3), (6, 5, 4, 3)),
        ((6, 20, 1, 3), (6, 20, 1, 3)),
        ((6, 20, 3, 1), (6, 20, 3)),
        ((18, 20), (18, 20, 1)),
    ],
)
def test_only_further_singleton_axes_are_dropped(tmp_path, stored, loaded):
    data = images.load_image(saved(tmp_path / "a.nii", VALUES.reshape(stored))).data
    np.testing.assert_array_equal(data, VALUES.reshape(loaded))


@pytest.mark.parametrize("name", ["dwi.nii", "dwi.nii.gz"])
@pytest.mark.parametrize("kept", [0, 20, 500])
def test_truncated_files_are_named(tmp_path, name, kept):
    path = saved(tmp_path / name)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name}: .*(truncated|not a readable)"):
        images.load_image(path)


def test_a_flipped_bit_is_noticed(tmp_path):
    plain = saved(tmp_path / "dwi.nii", np.tile(VALUES, (9, 9, 1, 1))).read_bytes()
    damaged = bytearray(gzip.compress(plain, compresslevel=0))
    damaged[-100] ^= 1
    (tmp_path / "dwi.nii.gz").write_bytes(damaged)
    with pytest.raises(ValueError, match="damaged"):
        images.load_image(tmp_path / "dwi.nii.gz")


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((30000, 30000, 30000, 16), "over the limit"),
        ((1000, 1000, 100, 10), "6.0 GB of memory; 1.0 GB is free"),
        ((500, 500, 10, 10), "more than the file holds"),
    ],
)
def test_huge_headers_are_refused_unread(tmp_path, monkeypatch, shape, cause):
    memory = SimpleNamespace(available=1e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.int16)
    header["vox_offset"] = 352
    (tmp_path / "dwi.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    with pytest.raises(ValueError, match=cause):
        images.load_image(tmp_path / "dwi.nii.gz")
