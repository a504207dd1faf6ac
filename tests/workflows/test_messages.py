from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("log", ["in/a/b", "link", "dwi.nii.gz", "out0/nlc.json"])
def test_the_log_is_never_a_file_of_data(fit, scan, save, phantom, log):
    inputs = [Path(save("in/a/b", phantom.bvals)), Path(scan[0])]
    Path("link").hardlink_to("in/a/b")
    before = [path.read_bytes() for path in inputs]
    result = fit(scan[0], "in/*/b", "--log_file", log)
    assert result.status == 1
    assert "another --log_file" in result.err
    assert [path.read_bytes() for path in inputs] == before


def test_ivim_without_low_b_values_points_to_adc(fit, scan):
    high = ("--exclude_volumes", *map(str, range(2, 9)))
    assert "D* is undetermined, as" in fit(*scan, *high).err
    assert "D* is undetermined, as" not in fit(*scan).err
    assert "D* is" not in fit(*scan, *high, "--model", "adc").err


def test_an_unknown_sigma_is_said_plainly(fit, save):
    data = np.random.default_rng(0).uniform([900, 300], [1100, 400], (8, 8, 1, 2))
    result = fit(save("a.nii", data), save("a.bval", [0, 800]), "--model", "adc")
    assert np.isnan(result.map("adc_std")).all()
    assert "least squares" in result.err
    assert "sigma is unknown" in result.out


def test_a_map_of_small_values_is_no_label_image(fit, scan, save, phantom):
    result = fit(*scan, "--labels", save("D.nii", phantom.truth["D"]))
    assert result.status == 1
    assert "whole numbers" in result.err
