"""Scans that a pipeline has masked, resampled or denoised, and the floor's error."""

from dataclasses import replace

import numpy as np
import pytest
from dipy.denoise.localpca import mppca
from scipy import ndimage, stats

from dipy_nlc import (
    HiddenFloorWarning,
    NLCADCModel,
    NLCIVIMModel,
    estimate_noise,
    trace_gradient_table,
)
from dipy_nlc.simulation import abdomen, add_noise, patient

MAY_HIDE = pytest.mark.filterwarnings("ignore::dipy_nlc.HiddenFloorWarning")


def estimate(scan, data):
    return estimate_noise(data, trace_gradient_table(scan.bvals))


def floor_ratio(scan, noise):
    return np.median((noise.mean_floor(-1) / scan.truth["floor"])[scan.labels > 0])


def resampled(data):
    shifts = np.random.default_rng(0).uniform(-0.5, 0.5, (data.shape[-1], 2))
    volumes = zip(np.moveaxis(data, -1, 0), shifts, strict=True)
    moved = [ndimage.shift(x, (*shift, 0), mode="nearest") for x, shift in volumes]
    return np.stack(moved, axis=-1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # MP-PCA, on blank patches
@pytest.mark.parametrize(
    "process",
    [resampled, lambda data: resampled(data).clip(0), mppca],
    ids=["resampled", "clipped", "denoised"],
)
def test_processed_blanks_are_no_air_and_bone_still_shows_the_floor(process):
    scan = patient(shape=(96, 96, 5), air=False, n_coils=8)
    noise = estimate(scan, process(scan.data))
    assert noise.source == "voids"
    assert floor_ratio(scan, noise) == pytest.approx(1, abs=0.04)
    assert 30 < np.median(noise.base_sigma) < 70


def test_denoised_air_gives_the_sigma_of_the_raw_scan():
    scan = abdomen(shape=(48, 48, 6), n_coils=8)
    assert 30 < estimate(scan, mppca(scan.data)).base_sigma < 70


def test_a_splines_overshoot_leaves_a_magnitude_image():
    scan = patient(shape=(64, 64, 3), n_coils=1, snr=10)
    data = resampled(scan.data)
    assert (data[scan.labels > 0] < 0).any()
    assert floor_ratio(scan, estimate(scan, data)) == pytest.approx(1, abs=0.08)


@MAY_HIDE
def test_masked_tissue_that_falls_in_one_step_is_no_averaged_floor():
    bvals = np.r_[0, [1000] * 12]
    signal = np.tile(1000 * np.exp(-bvals * 1e-3), (40, 40, 3, 1))
    data = add_noise(signal * np.linspace(0.6, 1.4, 40)[:, None, None], 20)
    data = resampled(np.pad(data, [(6, 6), (6, 6), (0, 0), (0, 0)])).clip(0)
    noise = estimate_noise(data, trace_gradient_table(bvals))
    assert np.median(noise.mean_floor(-1)) < 30


def test_a_bright_patch_that_does_not_decay_cannot_lift_the_map():
    bvals = np.array([0, 1500])
    signal = np.zeros((64, 64, 4, 2))
    signal[12:52, 12:52] = 6000 * np.exp(-bvals * 1e-3)
    signal[28:36, 28:36] = 0
    data = add_noise(signal, 10)
    data[28:36, 28:36] *= 25
    noise = estimate_noise(data, trace_gradient_table(bvals))
    assert np.max(noise.mean_floor(-1)) < 1.2 * stats.chi.mean(2, scale=10)


def test_an_unseen_floor_under_complex_averages_is_not_too_high():
    averages = {"averages": {100: 2, 400: 4, 800: 8}, "complex_averages": True}
    scan = patient(shape=(64, 64, 6), air=False, bones=False, snr=40, **averages)
    with pytest.warns(HiddenFloorWarning, match="look slower.*--noise"):
        assert floor_ratio(scan, estimate(scan, scan.data)) < 1.05


@pytest.mark.parametrize("voxels", [50, 1500])
def test_a_regions_mean_signal_hides_its_floor(voxels):
    scan = abdomen(n_coils=8)
    curve = scan.data[scan.labels == 2][:voxels].mean(0)
    with pytest.warns(HiddenFloorWarning):
        assert not estimate(scan, curve).floor_found


@pytest.mark.parametrize("regions", [False, True])
def test_the_floors_error_widens_std_by_what_it_would_move_the_fit(regions):
    scan = abdomen(shape=(32, 32, 2), snr=40, n_coils=16)
    noise, liver = estimate(scan, scan.data), scan.labels == 2
    model = NLCIVIMModel(
        trace_gradient_table(scan.bvals), fit_method="mle", robust=False
    )

    def fitted(**changes):
        fit = model.fit_regions if regions else model.fit
        found = fit(scan.data, liver, noise=replace(noise, **changes))
        chosen = ... if regions else liver
        return found.D[chosen], found.std["D"][chosen]

    exact, narrow = fitted(floor_error=0)
    wide = fitted(floor_error=0.02)[1]
    moved = fitted(base_sigma=1.02 * noise.base_sigma)[0] - exact
    added = np.sqrt(wide**2 - narrow**2)
    assert np.median(added / moved) == pytest.approx(1, abs=0.25)


def test_averaged_magnitudes_give_the_adc_of_the_signal():
    bvals, rng = np.array([0, 1000]), np.random.default_rng(0)
    signal = np.zeros((100, 100, 4, 2))
    signal[30:] = 500 * np.exp(-bvals * 1.5e-3)
    repeats = np.abs(signal + 50 * (rng.normal(size=(8, *signal.shape, 2)) @ [1, 1j]))
    data = np.where(bvals > 0, repeats.mean(0), repeats[0])
    labels = signal[..., 0] > 0
    fit = NLCADCModel(trace_gradient_table(bvals)).fit_regions(data, labels)
    assert fit.adc[0] == pytest.approx(1.5e-3, rel=0.015)
