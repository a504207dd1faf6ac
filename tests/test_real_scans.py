"""The Python interface on public scans, with the noise estimated from them."""

import json

import nibabel as nib
import numpy as np
import pytest

from dipy_nlc import (
    NLCADCModel,
    NLCIVIMModel,
    Status,
    correct_noise_floor,
    estimate_noise,
    trace_gradient_table,
)
from dipy_nlc.noise.body import body_mask


@pytest.fixture
def load(real_data):
    def image(name):
        return nib.load(real_data / f"{name}.nii.gz").get_fdata(dtype=np.float32)

    def series(name, labels):
        data = image(name)
        regions = labels and image(labels).reshape(data.shape[:3])
        return data, np.loadtxt(real_data / f"{name}.bval"), regions

    image.series = series
    return image


def test_osipi_tissues(real_data):
    tissues = json.loads((real_data / "osipi/generic.json").read_text())
    gtab = trace_gradient_table(tissues.pop("config")["bvalues"])
    data, D, f, D_star = (
        [t[k] for t in tissues.values()] for k in ("data", "D", "f", "Dp")
    )
    fit = NLCIVIMModel(gtab).fit(data)
    np.testing.assert_allclose(fit.D, D, rtol=0.02)
    np.testing.assert_allclose(fit.perfusion_fraction, f, atol=0.01)
    np.testing.assert_allclose(fit.D_star, D_star, rtol=0.1)


@pytest.mark.parametrize("method", ["mle", "variational"])
def test_nist_vials(real_data, load, method):
    data, bvals, vials = load.series("nist/rep1", "nist/vials")
    expected = np.loadtxt(real_data / "nist/vials.csv", delimiter=",", skiprows=1)[:, 3]
    fit = NLCADCModel(trace_gradient_table(bvals), fit_method=method).fit(data, vials)
    found = [fit.adc[vials == label].mean() for label in range(1, 14)]
    np.testing.assert_allclose(found, expected * 1e-6, rtol=0.03)


def test_bottle_is_not_misled_by_its_floor(load):
    data, bvals, _ = load.series("bottle/dwi", None)
    water = data[..., 0] > 0.4 * data.max()
    fit = NLCADCModel(trace_gradient_table(bvals), fit_method="mle").fit(data, water)
    assert fit.adc[water].mean() == pytest.approx(2.14e-3, rel=0.03)


@pytest.mark.filterwarnings("ignore::dipy_nlc.MisfitWarning")
def test_the_floor_under_a_prostate(load):
    data, bvals, _ = load.series("prostate/dwi", None)
    gtab = trace_gradient_table(bvals)
    noise = estimate_noise(data, gtab)
    for name in ("tumor", "bph", "pz"):
        region = load(f"prostate/{name}_roi").reshape(data.shape[:3]) > 0
        assert 21 < np.median(noise.mean_floor(-1)[region]) < 29
    urine, muscle = np.s_[106:120, 144:153, 2], np.s_[143:150, 95:120, 2]
    mask = np.zeros(data.shape[:3], bool)
    mask[urine] = mask[muscle] = True
    adc = NLCADCModel(gtab).fit(data, mask, noise=noise).adc
    assert adc[muscle].mean() > 1.3e-3
    assert adc[urine].mean() == pytest.approx(2.96e-3, rel=0.1)
    assert (
        correct_noise_floor(data, gtab, mask, noise=noise)[urine][..., -1].mean() < 10
    )


def test_still_fluid_has_no_perfusion(load):
    data, bvals, regions = load.series(
        "abdomen/still_phantom", "abdomen/still_phantom_rois"
    )
    fit = NLCIVIMModel(trace_gradient_table(bvals)).fit(data, regions == 1)
    assert fit.perfusion_fraction[regions == 1].mean() < 0.02


def test_liver_of_a_breathing_volunteer(load):
    data, bvals, regions = load.series("abdomen/volunteer1", "abdomen/volunteer1_rois")
    gtab = trace_gradient_table(bvals)
    noise = estimate_noise(data, gtab)
    fit = NLCIVIMModel(gtab).fit(data, body_mask(data, bvals, noise), noise=noise)
    assert 0.85 < fit.D[regions == 2].mean() / 1.15e-3 < 1.3  # of least squares' value
    assert 0.15 < fit.perfusion_fraction[regions == 2].mean() < 0.45


@pytest.mark.parametrize("gtab", [None, trace_gradient_table(np.zeros(14))])
def test_air_beside_a_ghost(load, gtab):
    data = load("sos_repeats/phantom_18rep")[..., 4:]
    noise = estimate_noise(data, gtab)
    assert 8.5 < np.median(noise.floor) < 10.5
    assert gtab is not None or 9 < noise.n_coils < 13


def test_a_sidecar_that_says_sum_of_squares_is_not_believed(load):
    assert estimate_noise(load("sos_repeats/brain_b0_sidecar_says_sos")).n_coils < 1.6


def test_the_prostate_has_kurtosis_and_says_so_without(load):
    data, bvals, _ = load.series("prostate/dwi", None)
    gtab = trace_gradient_table(bvals)
    noise = estimate_noise(data, gtab)
    expected = {"tumor": (1.18, 0.28), "bph": (2.09, 0.14), "pz": (2.18, 0.15)}
    regions = [load(f"prostate/{x}_roi").reshape(data.shape[:3]) > 0 for x in expected]
    gland = np.any(regions, axis=0)
    fit = NLCIVIMModel(gtab).fit(data, gland, noise=noise)
    for region, (D, f) in zip(regions, expected.values(), strict=True):
        assert 1000 * fit.D[region].mean() == pytest.approx(D, rel=0.15)
        assert fit.perfusion_fraction[region].mean() == pytest.approx(f, abs=0.07)
    with pytest.warns(UserWarning, match="high b-values"):
        plain = NLCIVIMModel(gtab, kurtosis=False, fit_method="mle").fit(
            data, gland, noise=noise
        )
    assert np.mean(plain.status[gland] & Status.OUTLIER > 0) < 0.05


def test_the_prostates_regions_fit_as_their_mean_signals_do(load):
    data, bvals, _ = load.series("prostate/dwi", None)
    labels = sum(
        label * (load(f"prostate/{name}_roi").reshape(data.shape[:3]) > 0)
        for label, name in enumerate(("tumor", "bph", "pz"), start=1)
    )
    fit = NLCIVIMModel(trace_gradient_table(bvals)).fit_regions(data, labels)
    np.testing.assert_allclose(fit.D, [1.18e-3, 2.09e-3, 2.18e-3], rtol=0.05)
    np.testing.assert_allclose(fit.perfusion_fraction, [0.28, 0.14, 0.15], rtol=0.2)


@pytest.mark.filterwarnings("ignore:This scan shows its noise floor in only a few")
@pytest.mark.parametrize("b", [500, 1000, 1500, 2000])
def test_two_b_values_give_each_vials_log_ratio(load, b):
    data, bvals, vials = load.series("nist/rep1", "nist/vials")
    pair = data[..., [bvals.argmin(), np.abs(bvals - b).argmin()]]
    fit = NLCADCModel(trace_gradient_table([0, b])).fit(pair, vials)
    for label in range(1, 14):
        first, second = np.log(pair[vials == label]).mean(0)
        expected = (first - second) / b
        assert fit.adc[vials == label].mean() == pytest.approx(expected, rel=0.03)
