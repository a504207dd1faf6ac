import json

import nibabel as nib
import numpy as np
import pytest

from dipy_nlc import correct_motion, trace_gradient_table
from dipy_nlc.simulation import patient
from dipy_nlc.workflows import cli

BVALS = np.tile([0, 400, 800], 4)


@pytest.fixture
def fit(tmp_path):
    scan = patient(
        shape=(48, 48, 4), bvals=BVALS, perfusion=False, breathing=2, dropouts=0.15
    )
    nib.save(nib.Nifti1Image(scan.data, np.eye(4)), tmp_path / "dwi.nii")
    nib.save(nib.Nifti1Image(scan.labels, np.eye(4)), tmp_path / "labels.nii")
    np.savetxt(tmp_path / "dwi.bval", BVALS[None])
    command = [tmp_path / "dwi.nii", "--model", "adc", "--fit_method", "mle"]
    command += ["--out_dir", tmp_path / "out"]
    return lambda *options: cli.fit(list(map(str, [*command, *options])))


def test_what_was_corrected_is_saved_and_said(fit, tmp_path):
    options = "--exclude_volumes", 0, "--motion_reference", 3, "--save_corrected"
    assert not fit(*options, "--labels", tmp_path / "labels.nii")
    out = tmp_path / "out"
    motion = json.loads((out / "nlc.json").read_text("utf-8"))["motion"]
    assert motion["applied"] == ["in-plane", "losses"]
    assert motion["reference"] == 3
    report = (out / "report.html").read_text("utf-8")
    assert "aligned to volume 3" in report
    assert 'alt="One slice before and after the correction"' in report
    used = nib.load(tmp_path / "dwi.nii").get_fdata(dtype=np.float32)[..., 1:]
    expected = correct_motion(used, trace_gradient_table(BVALS[1:]), reference=2)
    saved = nib.load(out / "motion_corrected.nii.gz").get_fdata()
    assert np.allclose(saved, expected, atol=1)
    assert np.array_equal(np.loadtxt(out / "motion_corrected.bval"), BVALS[1:])


def test_motion_can_be_left_in(fit, tmp_path):
    assert not fit("--skip_motion")
    assert json.loads((tmp_path / "out/nlc.json").read_text("utf-8"))["motion"] is None
    assert "Motion was not sought" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--motion_reference", 12], "not among the volumes"),
        (["--motion_reference", 2, "--exclude_volumes", 2], "not among the volumes"),
        (["--skip_motion", "--save_corrected"], "cannot go with"),
        (["--save_corrected", "--fit_method", "loglinear", "--loss", "mse"], "leave"),
    ],
)
def test_options_that_cannot_hold_are_refused(fit, tmp_path, capsys, options, cause):
    assert fit(*options) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*.nii.gz"))
