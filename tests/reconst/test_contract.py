"""What every model promises, with every method."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from dipy.core.gradients import gradient_table
from dipy.reconst.base import ReconstFit, ReconstModel
from dipy.reconst.cross_validation import kfold_xval
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dipy_nlc import (
    NLCADCModel,
    NLCIVIMModel,
    NLCKurtosisModel,
    NLCStretchedModel,
    NLCTensorModel,
    NLCTriexponentialModel,
    Status,
    trace_gradient_table,
)
from dipy_nlc.simulation import abdomen, add_noise, fibres, uniform

IVIM = uniform("ivim", voxels=24, snr=100)
GTAB = trace_gradient_table(IVIM.bvals)
METHODS = ["mle", "autoencoder", "variational"]


BVALS = np.array(
    [0, 5, 10, 20, 30, 50, 80, 120, 200, 300, 500, 700, 1000, 1400, 2000.0]
)
SCALAR = {
    "adc": (NLCADCModel, [1.1e-3]),
    "ivim": (partial(NLCIVIMModel, kurtosis=False), [0.2, 0.05, 1.1e-3]),
    "ivim with kurtosis": (NLCIVIMModel, [0.2, 0.05, 1.1e-3, 0.8]),
    "kurtosis": (NLCKurtosisModel, [1.1e-3, 0.8]),
    "stretched": (NLCStretchedModel, [1.1e-3, 0.7]),
    "triexponential": (NLCTriexponentialModel, [1.1e-3, 0.2, 0.015, 0.15, 0.2]),
}
CASES = [(name, method) for name in (*SCALAR, "tensor") for method in METHODS]
CASES += [("adc", "loglinear"), ("ivim", "segmented")]


def scan_for(name, voxels=24, snr=100, n_coils=2):
    """Return a model's class, a table, data, sigma and N."""
    if name == "tensor":
        phantom = fibres(shape=(12, 12, 1), snr=snr, n_coils=n_coils)
        gtab = gradient_table(phantom.bvals, bvecs=phantom.bvecs)
        data = phantom.data[phantom.labels > 0][:voxels]
        return NLCTensorModel, gtab, data, phantom.sigma, n_coils
    (kind, truth), gtab = SCALAR[name], trace_gradient_table(BVALS)
    signal = kind(gtab).predict(np.tile([1000, *truth], (voxels, 1)))
    return kind, gtab, add_noise(signal, 1000 / snr, n_coils), 1000 / snr, n_coils


@pytest.fixture(params=[*SCALAR, "tensor"])
def case(request):
    kind, gtab, data, sigma, n_coils = scan_for(request.param)
    return kind, gtab, data.reshape(4, 3, 2, -1), sigma, n_coils


@pytest.mark.parametrize(("name", "method"), CASES)
def test_fit_masks_indexes_pickles_and_predicts(name, method):
    kind, gtab, data, sigma, n_coils = scan_for(name)
    data = data.reshape(4, 3, 2, -1)
    data, mask = data.copy(), np.ones(data.shape[:-1])
    data[0, 0, 0, 1], data[0, 1, 0], mask[3] = np.nan, 0, 0
    model = kind(gtab, sigma, n_coils, fit_method=method, progress=False)

    fit = pickle.loads(pickle.dumps(model.fit(data, mask=mask)))

    assert isinstance(model, ReconstModel)
    assert isinstance(fit, ReconstFit)
    assert fit.shape == (4, 3, 2)
    assert list(fit.status[0, :2, 0]) == [Status.BAD_DATA, Status.NO_SIGNAL]
    for name in fit.names:
        for values in (getattr(fit, name), fit.std[name], fit.residual):
            assert np.isnan(values[0, :2, 0]).all()
            assert (values[1:3] > 0).all()
            assert not values[3].any()
        assert getattr(fit[1, 2, 0], name) == getattr(fit, name)[1, 2, 0]
        np.testing.assert_array_equal(fit[..., 1].std[name], fit.std[name][..., 1])
    expected = fit.noise.expected_magnitude(fit.predict(gtab))
    assert np.std((expected - data)[1:3]) < (1.1 if method in METHODS else 1.6) * sigma
    densities = stats.ncx2.logpdf(
        (data / sigma) ** 2, 2 * n_coils, (fit.predict() / sigma) ** 2
    )[1:3]
    densities += np.log(2 * data[1:3] / sigma**2)
    np.testing.assert_allclose(fit.log_likelihood[1:3], densities.sum(-1), atol=0.02)
    free = 7 if kind is NLCTensorModel else len(fit.names)
    np.testing.assert_allclose(
        fit.aic[1:3], 2 * free - 2 * densities.sum(-1), atol=0.04
    )
    assert (fit.settings.fit_method, fit.settings.loss) == (method, "nlc")
    np.testing.assert_allclose(fit[1].predict(gtab, S0=2)[..., 0], 2)
    assert len(fit.history) == (105 if method in METHODS[1:] else 0)


@pytest.mark.parametrize(("name", "method"), [c for c in CASES if c[0] in SCALAR])
def test_medians_are_right_and_intervals_cover_with_eight_coils(name, method):
    kind, gtab, data, sigma, n_coils = scan_for(name, 400, 250, 8)
    fit = kind(gtab, sigma, n_coils, fit_method=method, progress=False).fit(data)
    for attribute, truth in zip(fit.names, [1000, *SCALAR[name][1]], strict=True):
        found = getattr(fit, attribute)
        assert np.median(found) == pytest.approx(truth, rel=0.05)
        assert np.mean(np.abs(found - truth) < 1.96 * fit.std[attribute]) > 0.85
        assert np.median(fit.std[attribute]) < 1.5 * found.std()


@pytest.mark.parametrize("method", ["mle", "variational"])
def test_kurtosis_is_right_where_least_squares_is_not(method):
    kind, gtab, data, sigma, n_coils = scan_for("kurtosis", 2000, 30, 8)
    fit = kind(gtab, sigma, n_coils, fit_method=method, progress=False).fit(data)
    squares = kind(gtab, sigma, n_coils, fit_method="mle", loss="mse").fit(data)
    assert np.median(fit.K) == pytest.approx(0.8, rel=0.1)
    assert np.median(squares.K) > 1.2 * 0.8


@pytest.mark.parametrize(
    "shape",
    [(160, 144, 1), (160, 144), (1, 160, 144), (128, 1, 96), (112, 96, 3), (20_000, 1)],
)
def test_scans_of_real_sizes_give_the_true_noise_and_adc(shape):
    axes = np.meshgrid(*(np.linspace(-1, 1, n) * (n > 3) for n in shape), indexing="ij")
    inside = np.linalg.norm(axes, axis=0) < 0.7
    bvals = np.array([0, 50, 200, 400, 800.0])
    S0 = 1000 * inside * (1 + 0.25 * sum(axes))
    data = add_noise(S0[..., None] * np.exp(-bvals * 1e-3), 20)
    fit = NLCADCModel(trace_gradient_table(bvals), progress=False).fit(data, inside)
    assert np.median(fit.noise.sigma) == pytest.approx(20, rel=0.05)
    assert fit.adc[inside].mean() == pytest.approx(1e-3, rel=0.01)
    assert np.mean(np.abs(fit.adc - 1e-3)[inside] < 1.96 * fit.std["adc"][inside]) > 0.9


def test_one_voxel_fits_as_it_does_in_a_volume(case):
    kind, gtab, data, sigma, n_coils = case
    model = kind(gtab, sigma, n_coils, fit_method="mle")
    alone, together = model.fit(data[1, 1, 1]), model.fit(data)[1, 1, 1]
    assert alone.shape == ()
    np.testing.assert_allclose(alone.predict(), together.predict(), rtol=1e-3)


def test_dipy_can_cross_validate(case):
    kind, gtab, data, sigma, n_coils = case
    folds = 2 if kind is NLCTensorModel else 7
    predicted = kfold_xval(kind(gtab), data, folds, sigma, n_coils, fit_method="mle")
    assert np.median(np.abs(predicted - data)) < 3 * sigma


@settings(max_examples=8)
@given(st.permutations(range(16)), st.integers(-6, 6))
def test_scale_and_volume_order_are_immaterial(order, exponent):
    phantom = abdomen(shape=(24, 24, 3), snr=60)
    body, scale = phantom.labels > 0, 10.0**exponent
    plain, changed = (
        NLCIVIMModel(trace_gradient_table(bvals), fit_method="mle").fit(data, body)
        for data, bvals in [
            (phantom.data, phantom.bvals),
            (scale * phantom.data[..., order], phantom.bvals[order]),
        ]
    )
    assert changed.noise.sigma == pytest.approx(scale * plain.noise.sigma, rel=1e-4)
    np.testing.assert_allclose(changed.S0_predicted, scale * plain.S0_predicted, 5e-3)
    assert np.quantile(np.abs(changed.D - plain.D), 0.99) < 1e-6


def test_the_seed_alone_decides_and_nothing_global_changes():
    model = NLCIVIMModel(GTAB, IVIM.sigma, IVIM.n_coils, progress=False)
    state = torch.get_rng_state()
    first = model.fit(IVIM.data)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            second = model.fit(IVIM.data)
    finally:
        torch.set_default_dtype(torch.float32)
    other = NLCIVIMModel(GTAB, IVIM.sigma, IVIM.n_coils, seed=1).fit(IVIM.data)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(first.model_params, second.model_params)
    assert not np.array_equal(first.history, other.history)


def test_bounds_hold_and_are_flagged():
    bounds = {"D": (0.5e-3, 1e-3)}
    model = NLCIVIMModel(
        GTAB, IVIM.sigma, 2, fit_method="mle", bounds=bounds, robust=False
    )
    with pytest.warns(UserWarning, match="D lies at its bound of 0.001"):
        fit = model.fit(IVIM.data)
    assert fit.verdict.cause == "bound"
    assert fit.D.max() == pytest.approx(1e-3, rel=1e-4)
    assert (fit.status[IVIM.truth["D"] > 1.3e-3] & Status.D_AT_BOUND).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": "l1"}, "loss must be"),
        ({"fit_method": "trr"}, "fit_method must be"),
        ({"sigma": -1}, "sigma must be"),
        ({"sigma": np.nan}, "sigma must be"),
        ({"n_coils": 5000}, "n_coils must lie"),
        ({"seed": -1}, "seed must be"),
        ({"bounds": {"f": (0, 1)}}, "not 'f'"),
        ({"bounds": {"D": (0.5, 3)}}, "in mm²/s"),
        ({"bounds": {"D_star": (0, 0.1)}}, "0 < low"),
        ({"bounds": {"D": (0.3, 0.4)}}, "no room for D"),
        ({"bounds": (0, 1)}, "DIPY's"),
        ({"fixed": {"D_star": 50}}, "cannot be fixed"),
        ({"fixed": {"S0": 1}}, "not 'S0'"),
        ({"kurtosis": "no"}, "kurtosis must be"),
        ({"fit_method": "loglinear"}, "fit_method must be"),
        ({"fit_method": "segmented", "b_split": 800}, "b_split is 800"),
        ({"fit_method": "segmented", "kurtosis": True}, "no kurtosis"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        NLCIVIMModel(GTAB, **options)


@pytest.mark.parametrize(
    ("bvals", "cause"),
    [
        ([0, 0, 0], "All b-values are 0"),
        ([0, 995, 1005], "ADC instead"),
        ([800, 800], "two distinct"),
        ([0, 0.1, 1], "ms/µm²"),
        ([0, 1e8, 1e9], "s/m²"),
        ([0, -5, 100], "not negative"),
    ],
)
def test_bad_bvalues_are_refused(bvals, cause):
    with pytest.raises(ValueError, match=cause):
        NLCIVIMModel(trace_gradient_table(bvals))


@pytest.mark.parametrize(
    ("data", "mask", "cause"),
    [
        (IVIM.data[:, 1:], None, "9 volumes"),
        (IVIM.data, np.ones(5), "mask has shape"),
        (IVIM.data, np.zeros(24), "mask is empty"),
    ],
)
def test_bad_data_is_refused(data, mask, cause):
    with pytest.raises(ValueError, match=cause):
        NLCIVIMModel(GTAB).fit(data, mask)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, np.nan])
def test_a_scan_of_bad_voxels_stops_nothing(method, value):
    fit = NLCIVIMModel(GTAB, fit_method=method).fit(np.full((6, 6, 2, 10), value))
    assert np.isnan(fit.D).all()
    assert fit.status.all()
