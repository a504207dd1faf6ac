"""The whole estimate, on scans as clinics make them."""

import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from scipy import ndimage

from dipy_nlc import (
    HiddenFloorWarning,
    NLCADCModel,
    correct_noise_floor,
    estimate_noise,
    trace_gradient_table,
)
from dipy_nlc.simulation import add_noise, fibres, patient

RISING = {100: 2, 400: 4, 800: 8}
HIGH_B = [0, 25, 50, 100, 200, 500, 800, 1000, 1250, 1500, 2000]
SHORT = {"bvals": [50, 400, 800, 1400], "perfusion": False, "n_coils": 4, "air": False}
SCANS = {
    "zero-filled": {"zero_fill": 2, "air": False, "n_coils": 8},
    "averaged": {"averages": RISING, "air": False, "n_coils": 4, "fat": True},
    "complex": {"averages": RISING, "complex_averages": True, "air": False},
    "bright air": {"gain": 2.5, "n_coils": 8},
    "short": SHORT
    | {"directions": "trace", "zero_fill": 2, "peak": 2, "averages": RISING},
    "pelvis": {"bvals": HIGH_B, "kurtosis": True, "fat": True, "directions": "trace"}
    | {"snr": 60, "peak": 3, "zero_fill": 1.6, "air": False, "grey_level": 4},
}


def estimate(scan, data=None, **options):
    data = scan.data if data is None else data
    return estimate_noise(data, trace_gradient_table(scan.bvals), **options)


def floor_error(scan, noise):
    floor = noise.expected_magnitude(np.zeros(len(scan.bvals)))[..., -1]
    return np.median((floor / scan.truth["floor"])[scan.labels > 0]) - 1


@pytest.mark.parametrize("options", SCANS.values(), ids=SCANS)
def test_the_floor_is_found(options):
    scan = patient(seed=3, shape=(96, 96, 6), **options)
    assert abs(floor_error(scan, estimate(scan))) < 0.06


def test_samples_zeroed_near_the_floor_bias_neither_it_nor_the_fit():
    scan = patient(shape=(80, 80, 6), perfusion=False, n_coils=4, air=False)
    data = scan.data * (scan.data > scan.truth["floor"].mean())
    noise, muscle = estimate(scan, data), scan.labels == 1
    assert abs(floor_error(scan, noise)) < 0.03
    model = NLCADCModel(trace_gradient_table(scan.bvals), fit_method="mle")
    cut, whole = (model.fit(x, muscle, noise=noise).adc for x in (data, scan.data))
    assert cut[muscle].mean() == pytest.approx(whole[muscle].mean(), rel=0.02)


def test_a_hidden_floor_is_said_and_a_plateau_reveals_it():
    options = SHORT | {"bvals": [50, 800, 1600, 2400], "snr": 60, "kurtosis": True}
    scan = patient(bones=False, **options)
    fluid = scan.labels == 6
    with pytest.warns(HiddenFloorWarning, match="probably still in the maps"):
        noise = estimate(scan, scan.data * ~fluid[..., None])
    assert not noise.floor_found
    assert floor_error(scan, noise) < 0
    assert abs(floor_error(scan, estimate(scan, noise_mask=fluid))) < 0.06


def test_a_noise_mask_may_be_a_void_but_not_an_organ():
    scan = patient(shape=(80, 80, 6), air=False, n_coils=8)
    bone = (scan.labels == 0) & scan.data.all(-1)
    assert abs(floor_error(scan, estimate(scan, noise_mask=bone))) < 0.03
    with pytest.raises(ValueError, match="has not reached the floor"):
        estimate(scan, noise_mask=scan.labels == 1)


@pytest.mark.parametrize("factor", [1 / 1.5, 1.5])
@pytest.mark.parametrize("bones", [True, False])
def test_a_sigma_that_is_half_as_much_again_is_named(factor, bones):
    scan = patient(shape=(64, 64, 6), air=False, bones=bones, zero_fill=2)
    with pytest.warns(UserWarning, match="sigma contradicts the data"):
        estimate(scan, sigma=50 * factor, n_coils=2)
    assert estimate(scan, sigma=50, n_coils=2).source == "user"


@pytest.mark.filterwarnings("ignore::dipy_nlc.HiddenFloorWarning")
def test_kurtosis_is_no_floor():
    options = {"bvals": HIGH_B, "kurtosis": True, "snr": 60, "n_coils": 1}
    scan = patient(bones=False, air=False, **options)
    assert abs(floor_error(scan, estimate(scan))) < 0.05


def test_signal_that_never_decays_is_no_floor():
    scan, bvals = patient(shape=(64, 64, 4), bones=False), np.linspace(0, 8000, 12)
    S0, D = (scan.truth[name][..., None] for name in ("S0", "D"))
    data = add_noise(S0 * (0.15 + 0.85 * np.exp(-bvals * D)), 15, 2)
    noise = estimate_noise(data, trace_gradient_table(bvals))
    assert noise.floor == pytest.approx(30, rel=0.02)


def test_zero_filled_fibres_are_corrected():
    ring = fibres(shape=(40, 40, 5), snr=1e5)
    labels, rng = ring.labels.copy(), np.random.default_rng(0)
    body = labels > 0
    labels[17:23, 17:23] = 0
    signal = ring.truth["signal"] * (labels > 0)[..., None]
    coarse = np.fft.fft2(rng.normal(size=(2, 8, 5, 67, 20, 20)))
    padded = np.pad(np.fft.fftshift(coarse, (-2, -1)), [(0, 0)] * 4 + [(10, 10)] * 2)
    noise = np.fft.ifft2(np.fft.ifftshift(padded, (-2, -1))).real
    noise = np.moveaxis(50 * noise / noise.std(), (-2, -1), (2, 3))
    noise[0] += signal / 8**0.5
    data = np.sqrt((noise**2).sum((0, 1))) * body[..., None]
    gtab = gradient_table(ring.bvals, bvecs=ring.bvecs)
    inner = ndimage.binary_erosion(labels == 1, np.ones((3, 3, 1)))
    fit = TensorModel(gtab).fit(correct_noise_floor(data, gtab, labels), mask=inner)
    assert fit.md[inner].mean() == pytest.approx(ring.truth["md"][inner].mean(), 0.03)
