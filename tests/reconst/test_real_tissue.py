"""Directions, kurtosis, shared misfit, flags and the verdict."""

import re

import numpy as np
import pytest
from dipy.core.gradients import gradient_table

from dipy_nlc import (
    MisfitWarning,
    NLCADCModel,
    NLCIVIMModel,
    NLCKurtosisModel,
    NLCTensorModel,
    Status,
    trace_gradient_table,
)
from dipy_nlc.simulation import add_noise, fibres, patient

SHAPE = (48, 48, 3)
HIGH_B = [0, 25, 50, 75, 100, 150, 200, 500, 800, 1000, 1250, 1500, 2000]
TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 3**0.5


def table(scan):
    if scan.bvecs is None:
        return trace_gradient_table(scan.bvals)
    return gradient_table(scan.bvals, bvecs=scan.bvecs, b0_threshold=0)


def worst_organ(scan, values, key="D"):
    organs = [scan.labels == label for label in range(1, 6)]
    return max(abs(values[k].mean() / scan.truth[key][k].mean() - 1) for k in organs)


@pytest.mark.parametrize(
    "directions",
    [
        np.eye(3),
        np.eye(3)[[0, 0, 1, 2]],
        TETRAHEDRON,
        fibres(shape=(2, 2, 1)).bvecs[3::5],
    ],
)
@pytest.mark.parametrize("method", ["mle", "autoencoder", "variational"])
@pytest.mark.filterwarnings("ignore:The given sigma")
def test_the_adc_is_the_mean_diffusivity(directions, method):
    axes = np.random.default_rng(0).normal(size=(40, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    bvecs, bvals = (
        np.r_[np.zeros((1, 3)), directions],
        np.r_[0, [1000] * len(directions)],
    )
    signal = np.exp(-bvals * (0.3e-3 + 1.5e-3 * (axes @ bvecs.T) ** 2))
    model = NLCADCModel(
        gradient_table(bvals, bvecs=bvecs), 1e-3, 1, fit_method=method, progress=False
    )
    fit = model.fit(add_noise(signal, 1e-3))
    np.testing.assert_allclose(fit.adc, 0.8e-3, rtol=0.02)
    np.testing.assert_allclose(fit.predict(), signal, atol=0.006)
    assert fit.model_params.shape == (40, 2)
    assert not (fit.status & Status.OUTLIER).any()


def test_ivim_reports_the_mean_over_directions():
    scan = patient(shape=SHAPE, directions="kept", anisotropy=0.3, snr=80, n_coils=1)
    fit = NLCIVIMModel(table(scan), progress=False).fit(scan.data, scan.labels > 0)
    assert worst_organ(scan, fit.D) < 0.02
    assert worst_organ(scan, fit.perfusion_fraction, "f") < 0.06


def test_unlabelled_directions_are_neither_corrupt_nor_reweighted():
    scan = patient(shape=SHAPE, directions="kept", anisotropy=0.3, snr=80, n_coils=1)
    gtab, liver = trace_gradient_table(scan.bvals), scan.labels == 2
    robust, plain = (
        NLCIVIMModel(gtab, fit_method="mle", robust=x).fit(scan.data, liver)
        for x in (True, False)
    )
    assert np.mean(robust.status[liver] & Status.OUTLIER > 0) < 0.01
    assert robust.D[liver].mean() == pytest.approx(plain.D[liver].mean(), rel=0.01)
    assert robust.std["D"][liver].mean() > 2 * plain.std["D"][liver].mean()


@pytest.mark.parametrize(("slices", "volume"), [(3, 10), (3, 15), (5, 1), (5, 10)])
def test_a_dropout_in_one_slice_does_not_reach_its_maps(slices, volume):
    scan = patient(shape=(48, 48, slices), snr=100)
    data, liver = scan.data.copy(), scan.labels == 2
    liver[..., np.arange(slices) != 1] = False
    data[:, :, 1, volume] *= 0.3
    model = NLCIVIMModel(table(scan), scan.sigma, 2, fit_method="mle")
    hit, sound = (model.fit(x, liver).model_params[liver] for x in (data, scan.data))
    assert np.median(hit / sound, 0)[[0, 1, 3]] == pytest.approx(1, abs=0.05)


def test_the_mask_changes_no_value_under_mle():
    scan = patient(shape=SHAPE, breathing=3, snr=40)
    model, kidney = NLCIVIMModel(table(scan), fit_method="mle"), scan.labels == 3
    part, whole = (
        model.fit(scan.data, mask)[kidney] for mask in (kidney, scan.labels > 0)
    )
    assert np.quantile(np.abs(part.D - whole.D) / whole.std["D"], 0.98) < 0.02


def test_kurtosis_is_fitted_by_default_and_missed_aloud():
    scan = patient(shape=SHAPE, bvals=HIGH_B, kurtosis=True, snr=60, n_coils=1)
    fit = NLCIVIMModel(table(scan), progress=False).fit(scan.data, scan.labels > 0)
    assert worst_organ(scan, fit.D) < 0.04
    assert worst_organ(scan, fit.K, "K") < 0.15
    assert fit.verdict.cause is None
    with pytest.warns(MisfitWarning, match="kurtosis at the high b-values"):
        fit = NLCIVIMModel(table(scan), kurtosis=False, fit_method="mle").fit(
            scan.data, scan.labels > 0
        )
    assert fit.verdict.b == 2000


@pytest.mark.filterwarnings("ignore:The given sigma")
@pytest.mark.parametrize(
    ("scan", "options", "cause"),
    [
        ({}, {}, "perfusion"),
        ({"perfusion": False, "n_coils": 16}, {"loss": "mse"}, "floor left in"),
        ({"perfusion": False}, {"sigma": 50, "n_coils": 16}, "floor too high"),
    ],
)
def test_the_verdict_names_the_cause(scan, options, cause):
    scan = patient(shape=SHAPE, bvals=[0, 30, 100, 400, 800, 1200, 1800], **scan)
    with pytest.warns(MisfitWarning):
        fit = NLCADCModel(table(scan), fit_method="mle", **options).fit(
            scan.data, scan.labels > 0
        )
    assert fit.verdict.cause == cause


@pytest.mark.parametrize(
    ("bvals", "possible", "impossible"),
    [
        ([0, 30, 100, 800], "--model ivim", "--b_range"),
        ([0, 30, 200, 400, 800], "below 200", "kurtosis"),
    ],
)
def test_an_adc_is_said_to_depend_on_its_b_values(bvals, possible, impossible):
    b = np.array(bvals, float)
    signal = 0.3 * np.exp(-b * 0.05) + 0.7 * np.exp(-b * 1e-3)
    model = NLCADCModel(trace_gradient_table(b), 0.01, 1, fit_method="mle")
    with pytest.warns(MisfitWarning):
        message = model.fit(add_noise(np.tile(signal, (900, 1)), 0.01)).verdict.message
    assert re.search(r"and 1\.0\d from there to 800|and 0\.99 from there", message)
    assert possible in message
    assert impossible not in message
    assert "biased" not in message


@pytest.mark.filterwarnings("ignore:The given sigma")
def test_kurtosis_is_not_blamed_on_a_scan_that_ends_at_500():
    b = np.array([0, 25, 50, 100, 200, 300, 400, 500.0])
    signal = (0.2 * np.exp(-b * 0.05) + 0.8 * np.exp(-b * 1e-3)) * (
        1 + 0.3 * (b == 400)
    )
    model = NLCIVIMModel(trace_gradient_table(b), 0.01, 1, fit_method="mle")
    with pytest.warns(MisfitWarning):
        verdict = model.fit(add_noise(np.tile(signal, (900, 1)), 0.01)).verdict
    assert verdict.cause == "other"
    assert "1000" not in verdict.message


def test_a_posterior_piled_against_a_bound_is_at_that_bound():
    b = np.array([0, 20, 50, 100, 200, 400, 800.0])
    signal = np.tile(0.4 * np.exp(-b * 0.004) + 0.6 * np.exp(-b * 7e-4), (900, 1))
    model = NLCIVIMModel(trace_gradient_table(b), 0.003, 1, progress=False)
    with pytest.warns(MisfitWarning, match=r"D\* lies at its bound"):
        fit = model.fit(add_noise(signal, 0.003))
    assert np.mean(fit.status & Status.D_STAR_AT_BOUND > 0) > 0.7


def test_a_tensor_from_volumes_at_the_floor_is_undetermined():
    bvecs = np.r_[np.zeros((1, 3)), fibres(shape=(2, 2, 1)).bvecs[3::11]]
    bvals = np.r_[0, [2000.0] * 6]
    data = add_noise(np.tile(9000 * np.exp(-bvals * 1.9e-3), (500, 1)), 88, 20)
    fit = NLCTensorModel(gradient_table(bvals, bvecs=bvecs), 88, 20).fit(data)
    for name in ("fa", "md"):
        assert fit.flagged(name).mean() > 0.9


def test_fixed_values_and_predictions_go_with_directions():
    bvals, bvecs = (
        np.r_[0, [500.0] * 3, [1000.0] * 3],
        np.r_[[[0, 0, 0]], np.eye(3), np.eye(3)],
    )
    signal = np.exp(-bvals * (bvecs**2 @ [1.7e-3, 0.3e-3, 0.4e-3]))
    model = NLCKurtosisModel(
        gradient_table(bvals, bvecs=bvecs), 1e-4, 1, fixed={"K": 0}, fit_method="mle"
    )
    for fit in (model.fit(signal), model.fit_regions([signal], [1])[0]):
        assert float(fit.D) == pytest.approx(0.8e-3, rel=0.01)
        along = fit.predict(gradient_table(bvals[[0, 4]], bvecs=bvecs[[0, 4]]))
        np.testing.assert_allclose(along, signal[[0, 4]], rtol=0.01)
        assert fit.predict(trace_gradient_table([1000]))[0] == pytest.approx(
            np.exp(-0.8), rel=0.01
        )
