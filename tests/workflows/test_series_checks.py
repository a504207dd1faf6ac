import pickle

import nibabel as nib
import numpy as np
import pytest
from dipy.core.gradients import gradient_table

from dipy_nlc import NLCIVIMModel, trace_gradient_table
from dipy_nlc.reconst.series_checks import SeriesError, check_series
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
