import pickle

import nibabel as nib
import numpy as np
import pytest
from dipy.core.gradients import gradient_table

from dipy_nlc import NLCIVIMModel, trace_gradient_table
from dipy_nlc.scan.checks import SeriesError, check_series
from dipy_nlc.simulation import abdomen, add_noise, fibres, uniform


def faulty_volumes(data, bvals):
    try:
        check_series(data, trace_gradient_table(bvals))
    except SeriesError as error:
        return pickle.loads(pickle.dumps(error)).volumes
    return []


@pytest.mark.parametrize("snr", [2, 10, 1000])
@pytest.mark.parametrize("voxels", [1, 25, 60, 3000])
def test_honest_voxels_raise_no_alarm(snr, voxels):
    for seed in range(10):
        for case in (
            uniform("ivim", voxels=voxels, snr=snr, seed=seed),
            abdomen(shape=(voxels // 20 + 1, 20, 1), snr=snr, seed=seed),
        ):
            assert faulty_volumes(case.data, case.bvals) == []


@pytest.mark.parametrize("sigma", [1e-9, 1, 50])
def test_no_real_direction_is_taken_for_a_trace(sigma):
    case = fibres(shape=(24, 24, 1))
    signal = case.truth["signal"][case.labels == 1]
    for voxels in (signal, np.tile(signal[0], (500, 1))):
        assert faulty_volumes(add_noise(voxels, sigma), case.bvals) == []


@pytest.mark.parametrize("value", [0, 1, -1, np.nan, np.inf])
def test_featureless_data_passes(value):
    assert faulty_volumes([[value] * 6] * 50, [0, 0, 500, 500, 500, 500]) == []


@pytest.mark.parametrize("bvals", [(0, 1000), (50, 400, 800), (0, 0, 50, 400, 800)])
@pytest.mark.parametrize("scale", [1, 1e6])
def test_an_adc_map_is_found_in_any_place(bvals, scale):
    rng = np.random.default_rng(0)
    s0, adc = rng.uniform([500, 0.5e-3], [1500, 2.5e-3], (2000, 2)).T[..., None]
    data = add_noise(s0 * np.exp(-np.array(bvals) * adc), 20)
    console = -scale * np.polyfit(bvals, np.log(data).T, 1)[0]
    for place in (0, len(bvals)):
        series = np.insert(data, place, console, axis=1)
        assert faulty_volumes(series, np.insert(bvals, place, 0)) == [place]


def test_a_table_that_dipy_has_zeroed_stops_the_fit():
    case = abdomen(shape=(48, 48, 2))
    bvecs = np.where(case.bvals[:, None] > 50, [1, 0, 0], 0)
    model = NLCIVIMModel(gradient_table(case.bvals, bvecs=bvecs))
    with pytest.raises(ValueError, match=r"2 3 4 5 .*trace_gradient_table"):
        model.fit(case.data)


def test_drift_passes_and_strong_drift_warns():
    case = abdomen(shape=(48, 48, 2))
    order = [0, *range(2, 9), 1, *range(9, 16), 0]
    data, bvals = case.data[..., order], case.bvals[order]
    assert faulty_volumes(data * np.linspace(1, 0.93, 17), bvals) == []
    with pytest.warns(UserWarning, match="differ in brightness"):
        assert faulty_volumes(data * np.linspace(1, 0.85, 17), bvals) == []


def test_real_scans_pass_unless_they_are_faulty(real_data):
    paths = sorted(real_data.glob("*/*.bval"))
    assert len(paths) >= 10
    for path in paths:
        data = np.asarray(nib.load(path.with_suffix(".nii.gz")).dataobj)
        bvals = np.loadtxt(path)
        assert faulty_volumes(data, bvals) == ([5] if "converted" in path.name else [])
        if "volunteer" in path.name:
            found = faulty_volumes(data, np.where(bvals > 50, bvals, 0))
            assert set(np.flatnonzero(bvals == 50)) <= set(found)


@pytest.fixture(scope="module")
def body():
    return abdomen(shape=(48, 48, 4), snr=40)


@pytest.mark.parametrize("lowest", [10, 100])
@pytest.mark.parametrize(("odd", "gain"), [([0], 1.2), ([2], 0.7), ([1, 3], 0.7)])
def test_odd_unweighted_volumes_are_named_in_a_warning(body, odd, gain, lowest):
    order = [0, 1, 0, 1, 0, *np.flatnonzero(body.bvals >= lowest)]
    data = add_noise(body.data[..., order], np.min(body.sigma))
    data[..., odd] *= gain
    listed = " ".join(map(str, odd))
    with pytest.warns(UserWarning, match=rf"--exclude_volumes {listed}\.$"):
        assert faulty_volumes(data, body.bvals[order]) == []


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_blank_volume_is_named(body, value):
    data = body.data.copy()
    data[..., [0, 12]] = value
    assert faulty_volumes(data, body.bvals) == [0, 12]


def test_zeroed_slices_and_borders_leave_the_checks_on(body):
    data = np.pad(body.data, [(60, 60), (60, 60), (0, 0), (0, 0)])
    for index in range(4):
        data[:, :, index, 10 + index] = 0
    data[:, :, 0, 1] *= 0.2
    assert faulty_volumes(data, body.bvals) == []
    zeroed = np.where(body.bvals > 50, body.bvals, 0)
    assert {4, 5} <= set(faulty_volumes(data, zeroed))


def test_reversed_b_values_stop_the_run_but_noise_does_not(body):
    with pytest.raises(SeriesError, match="rises with b"):
        check_series(body.data, trace_gradient_table(body.bvals[::-1]))
    for bvals in (body.bvals, [0, 1000]):
        for voxels in (1, 25, 100, 5000):
            noise = add_noise(np.zeros((voxels, len(bvals))), 1)
            assert faulty_volumes(noise, bvals) == []


def test_a_warning_counts_the_volumes_of_the_file(fit, save, phantom):
    order = [0, 0, 1, 0, *range(1, 16)]
    data = phantom.data[..., order]
    data[..., 3] *= 0.7
    files = save("odd.nii.gz", data), save("odd.bval", phantom.bvals[order])
    result = fit(*files, "--model", "adc", "--exclude_volumes", "0")
    [note] = [text for text in result.json()["warnings"] if "brightness" in text]
    assert note.endswith("--exclude_volumes 3.")
