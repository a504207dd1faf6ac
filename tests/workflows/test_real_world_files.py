"""Files as users have them give the maps of clean ones."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dipy_nlc.simulation import add_noise

AFFINE = np.diag([3.0, 3, 6, 1])


def assert_same_maps(result, expected):
    """Allow for float32 rounding, which may tip a rare voxel's iterations."""
    for name in ("D", "perfusion_fraction"):
        usual = expected.map(name)
        difference = (
            np.abs(result.map(name) - usual)[usual > 0] / usual[usual > 0].mean()
        )
        assert np.quantile(difference, 0.99) < 2e-3


def test_any_storage_of_the_same_values(fit, save, phantom):
    values = np.rint(phantom.data * 30000 / phantom.data.max())
    bval = save("b", phantom.bvals)
    expected = fit(save("clean.nii.gz", values), bval)
    scaled = nib.Nifti1Image((2 * values - 30000).astype(np.int16), AFFINE)
    scaled.header.set_slope_inter(0.5, 15000)
    big_endian = nib.Nifti1Image(values, AFFINE, nib.Nifti1Header(endianness=">"))
    phase = np.exp(1j * np.random.default_rng(0).uniform(0, 6, values.shape))
    oblique = AFFINE + np.diag([0.3, -0.2, 9], k=1)
    variants = {
        "int16.nii": nib.Nifti1Image(values.astype(np.int16), AFFINE),
        "scaled.nii.gz": scaled,
        "BIG ENDIAN [é].NII": big_endian,
        "five axes.nii": nib.Nifti1Image(values[:, :, :, None], AFFINE),
        "nifti2.nii": nib.Nifti2Image(values, AFFINE),
        "complex.nii": nib.Nifti1Image(values * phase, AFFINE),
        "oblique.nii": nib.Nifti1Image(values, oblique),
    }
    for name, image in variants.items():
        nib.save(image, name)
        result = fit(name, bval, out=f"maps [{name}]")
        np.testing.assert_array_equal(result.map("D"), expected.map("D"), name)
        written = nib.load(result.folder / "D.nii.gz")
        np.testing.assert_allclose(written.affine, image.affine, atol=1e-6)


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(scale=st.sampled_from([1e-6, 1e6, 0.37]), order=st.permutations(range(16)))
def test_any_scale_and_volume_order(fit, scan, save, phantom, scale, order):
    data, bvals = phantom.data[..., order] * scale, phantom.bvals[order]
    assert_same_maps(fit(save("a.nii", data), save("a", bvals)), fit(*scan))


def test_bvecs_are_read_in_any_layout_and_zeros_are_none(fit, scan, save, phantom):
    unit = np.tile(np.eye(3), (6, 1))[:16]
    with_nan = np.where(phantom.bvals[:, None] > 0, unit, np.nan)
    zeros, rows, columns = (
        fit(*scan, save("v", x)).map("D") for x in (0 * unit.T, with_nan.T, unit)
    )
    np.testing.assert_array_equal(zeros, fit(*scan).map("D"))
    np.testing.assert_allclose(rows, columns, 5e-3)


def test_three_volumes_keep_their_low_bvalue(fit, save, phantom):
    chosen = [0, 5, 12]
    files = save("a.nii", phantom.data[..., chosen]), save("a", phantom.bvals[chosen])
    bvec = save("v", [[0, 1, 0.6], [0, 0, 0.8], [0, 0, 0]])
    result = fit(*files, bvec, "--model", "adc")
    assert result.json()["bvals"] == [0, 50, 800]
    expected = fit(*files, "--model", "adc").map("adc")
    np.testing.assert_allclose(result.map("adc"), expected, 5e-3)


def test_any_storage_and_place_of_the_mask(fit, scan, save, phantom):
    mask, bvec = phantom.labels == 2, save("v", np.zeros((3, 16)))
    for arguments in (
        [save("a.nii", np.where(mask, 1, np.nan))],
        [bvec, save("b.nii.gz", 255 * mask.astype(np.uint8))],
        ["--seed", 0, save("c.nii", mask[..., None].astype(np.int16))],
        ["--mask", "c.nii", bvec],
    ):
        np.testing.assert_array_equal(
            fit(*scan, *arguments).map("S0_predicted") > 0, mask
        )


@pytest.mark.parametrize(
    "bvals", [(1.4, 10, 20, 50, 200, 500, 995, 1005), (5, 12.5, 30, 50, 150, 800)]
)
def test_one_slice_is_fitted_at_its_exact_bvalues(fit, save, bvals):
    b = np.array(bvals)
    signal = 1000 * (0.25 * np.exp(-b * 0.07) + 0.75 * np.exp(-b * 1.1e-3))
    data = add_noise(np.tile(signal, (12, 12, 1, 1)), 1)
    Path("b.CSV").write_text("\ufeffb\r\n" + ";\r\n".join(map(str, bvals)), "utf-8")
    result = fit(save("a.nii", data), "b.CSV", "--sigma", 1, "--n_coils", 1)
    truth = {
        "S0_predicted": 1000,
        "perfusion_fraction": 0.25,
        "D_star": 0.07,
        "D": 1.1e-3,
    }
    means = {name: result.map(name).mean() for name in truth}
    assert means == pytest.approx(truth, rel=0.005)
    assert result.map("D").shape == (12, 12, 1)
