import nibabel as nib
import numpy as np
import pytest
from dipy.io import read_bvals_bvecs

from dipy_nlc.simulation import abdomen
from dipy_nlc.workflows.cli import simulate


def test_default_is_the_abdomen_with_its_truth(tmp_path):
    assert simulate(["--out_dir", tmp_path, "--force"]) == 0
    phantom = abdomen()
    expected = {"dwi": phantom.data, "labels": phantom.labels}
    expected |= {f"truth_{key}": values for key, values in phantom.truth.items()}
    for name, values in expected.items():
        stored = nib.load(tmp_path / f"{name}.nii.gz").get_fdata()
        np.testing.assert_allclose(stored, values, rtol=1e-6)
    bvals, bvecs = read_bvals_bvecs(tmp_path / "dwi.bval", tmp_path / "dwi.bvec")
    np.testing.assert_array_equal(bvals, phantom.bvals)
    assert not bvecs.any()


@pytest.mark.parametrize("phantom", ["adc", "ivim", "fibres", "crossing"])
def test_diffusion_phantoms_have_a_b_value_for_each_volume(tmp_path, phantom):
    assert (
        simulate(["--phantom", phantom, "--shape", 9, 8, 2, "--out_dir", tmp_path]) == 0
    )
    bvals, _ = read_bvals_bvecs(tmp_path / "dwi.bval", tmp_path / "dwi.bvec")
    assert nib.load(tmp_path / "dwi.nii.gz").shape == (9, 8, 2, len(bvals))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--repeats 5", "does not apply"),
        ("--phantom liver", "must be one of"),
        ("--shape 8 8", "three sizes"),
        ("--snr 0", "snr must be"),
        ("--phantom disc --accelerations 2 --reconstruction sos", "needs 'sense'"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(tmp_path, capsys, arguments, message):
    assert simulate([*arguments.split(), "--out_dir", tmp_path]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_another_phantom_sets_the_old_truth_aside(tmp_path):
    def files(phantom, folder):
        options = ["--shape", 24, 24, 1, "--out_dir", folder, "--force"]
        assert simulate(["--phantom", phantom, *options]) == 0
        return {path.name for path in folder.iterdir()}

    assert "truth_D.nii.gz" in files("abdomen", tmp_path / "used")
    fresh = files("adc", tmp_path / "fresh")
    assert files("adc", tmp_path / "used") == fresh | {"superseded"}
