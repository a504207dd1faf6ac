import numpy as np
import pytest
from dipy.denoise.localpca import mppca
from scipy import ndimage, stats

from dipy_nlc import NLCIVIMModel, estimate_noise, trace_gradient_table
from dipy_nlc.likelihood.moments import floor_mean
from dipy_nlc.noise.body import body_mask
from dipy_nlc.simulation import abdomen, add_noise, uniform

SMALL = {"shape": (48, 48, 6), "seed": 11}
PHANTOM = abdomen(**SMALL)
GTAB = trace_gradient_table(PHANTOM.bvals)
MAY_HIDE = pytest.mark.filterwarnings("ignore::dipy_nlc.HiddenFloorWarning")


def zeroed(phantom):
    return phantom.data * (phantom.labels > 0)[..., None]


def assert_found(noise, sigma, n_coils, tolerance=0.02):
    assert noise.base_sigma == pytest.approx(sigma, rel=tolerance)
    assert noise.base_n_coils == pytest.approx(n_coils, rel=2.5 * tolerance)


@pytest.mark.parametrize("n_coils", [0.7, 1, 8, 32])
def test_air_gives_sigma_and_coils(n_coils):
    phantom = abdomen(n_coils=n_coils, **SMALL)
    noise = estimate_noise(phantom.data, GTAB)
    assert noise.source == "air"
    assert_found(noise, 50, n_coils)
    assert not phantom.labels[noise.air_mask].any()


@pytest.mark.parametrize("shape", [(-1, 16), (48, 48, 3, 2, 16)])
def test_air_is_found_in_arrays_of_any_shape(shape):
    noise = estimate_noise(PHANTOM.data.reshape(shape), GTAB)
    assert_found(noise, 50, 8)
    assert not PHANTOM.labels.reshape(shape[:-1])[noise.air_mask].any()


def test_ghosts_zeroed_borders_and_bad_voxels_are_avoided():
    ghost = 0.1 * np.roll(zeroed(PHANTOM), 24, axis=1)
    data = np.hypot(PHANTOM.data, ghost)
    data[:, :2], data[1, 5, 2, 4], data[2, 40, 3, 7] = 0, np.nan, 1e5
    assert_found(estimate_noise(data, GTAB), 50, 8, 0.03)


@pytest.mark.parametrize("lost", [np.s_[:, :, 0, 12], np.s_[:2, :, :, 5:9]])
def test_a_slice_or_border_lost_in_some_volumes_is_avoided(lost):
    data = PHANTOM.data.copy()
    data[lost] = 0
    assert_found(estimate_noise(data, GTAB), 50, 8)


@pytest.mark.parametrize("sigma", [1, 2.5])
def test_few_grey_levels(sigma):
    data = np.rint(abdomen(n_coils=1, **SMALL).data * sigma / 50).astype(np.uint8)
    assert estimate_noise(data, GTAB).floor == pytest.approx(sigma * 2**0.5, rel=0.04)


@pytest.mark.parametrize("n_coils", [1, 2, 8])
def test_tissue_alone_gives_the_floor(n_coils):
    noise = estimate_noise(zeroed(abdomen(n_coils=n_coils, seed=11)), GTAB)
    assert (noise.source, noise.air_mask) == ("tissue", None)
    assert noise.floor == pytest.approx(50 * (2 * n_coils) ** 0.5, rel=0.03)


@MAY_HIDE
@pytest.mark.parametrize("gtab", [GTAB, None])
@pytest.mark.parametrize("snr", [5, 20, 200])
def test_tissue_is_never_taken_for_air(snr, gtab):
    data = abdomen(snr=snr, n_coils=2, **SMALL).data[11:37, 13:35]
    assert estimate_noise(data, gtab).air_mask is None
    assert estimate_noise(data[..., 0]).source == "none"


@MAY_HIDE
@pytest.mark.parametrize("change", [{"snr": 40, "kurtosis": 1}, {"averages": 2}])
def test_kurtosis_and_averaging_are_not_taken_for_a_floor(change):
    phantom = abdomen(n_coils=1, seed=11, **change)
    assert_found(estimate_noise(zeroed(phantom), GTAB), phantom.sigma, 1)


@pytest.mark.parametrize("air", [True, False])
def test_varying_sigma_is_mapped(air):
    phantom = abdomen(snr=25, n_coils=2, peak=2, seed=11)
    noise = estimate_noise(phantom.data if air else zeroed(phantom), GTAB)
    error = noise.sigma[..., 0] / phantom.sigma - 1
    assert np.mean(np.abs(error[phantom.labels > 0]) < 0.1) > 0.9


def test_averaged_volumes_keep_their_mean_and_lose_variance():
    phantom = abdomen(n_coils=4, averages=4, **SMALL)
    noise = estimate_noise(phantom.data, GTAB)
    assert_found(noise, 50, 4)
    distribution, air = (
        stats.chi(2 * noise.n_coils, scale=noise.sigma),
        phantom.data[phantom.labels == 0],
    )
    np.testing.assert_allclose(distribution.mean(), air.mean(0), rtol=0.02)
    np.testing.assert_allclose(distribution.std(), air.std(0), rtol=0.05)


def test_scatter_does_not_raise_the_floor():
    scatter = np.random.default_rng(0).normal(0, 0.2, PHANTOM.data.shape)
    data = PHANTOM.data * (1 + scatter * (PHANTOM.labels == 1)[..., None])
    floor = np.broadcast_to(
        estimate_noise(np.abs(data), GTAB).floor, PHANTOM.labels.shape
    )
    assert floor[PHANTOM.labels > 1].mean() == pytest.approx(200, rel=0.03)


@pytest.mark.parametrize(
    "process",
    [
        mppca,
        lambda data: ndimage.shift(data, (0.5, 0.5, 0, 0), order=1, mode="nearest"),
    ],
    ids=["denoised", "interpolated"],
)
def test_processing_keeps_the_floors_mean(process):
    noise = estimate_noise(process(PHANTOM.data[:, :, :5]), GTAB)
    mean = noise.expected_magnitude(np.zeros(16))
    assert np.median(mean) == pytest.approx(50 * floor_mean(8), rel=0.03)


@pytest.mark.parametrize("adc", [0, 1e-4])
def test_dark_tissue_that_hardly_decays_is_not_air(adc):
    signal = np.tile(1000 * np.exp(-PHANTOM.bvals * 1e-3), (36, 36, 3, 1))
    signal[:12] = 70 * np.exp(-PHANTOM.bvals * adc)
    noise = estimate_noise(add_noise(signal, 20, 1), GTAB)
    assert noise.source == "tissue"
    assert np.median(noise.floor) == pytest.approx(20 * 2**0.5, rel=0.05)


@pytest.mark.parametrize("name", ["sigma", "n_coils"])
def test_one_value_given_by_volume_keeps_the_floor(name):
    data = abdomen(n_coils=1, averages=4, **SMALL).data
    first = estimate_noise(data, GTAB)
    second = estimate_noise(data, GTAB, **{name: getattr(first, name)})
    np.testing.assert_allclose(second.sigma, first.sigma, rtol=1e-3)
    np.testing.assert_allclose(second.n_coils, first.n_coils, rtol=1e-3)


def test_an_estimate_serves_other_voxels_but_not_other_volumes():
    data = abdomen(averages=4, **SMALL).data
    noise = estimate_noise(data, GTAB)
    assert NLCIVIMModel(GTAB, fit_method="mle").fit(
        data[24, 24], noise=noise
    ).shape == (6,)
    with pytest.raises(ValueError, match="another shape"):
        noise.for_data((48, 48, 6, 12))


@pytest.mark.parametrize("given", [{}, {"n_coils": 1}, {"sigma": 50, "n_coils": 1}])
def test_real_valued_data_has_no_floor(given):
    data = abdomen(snr=1e5, n_coils=1, **SMALL).data
    noise = estimate_noise(
        data + np.random.default_rng(0).normal(0, 50, data.shape), GTAB, **given
    )
    assert noise.floor == 0
    assert noise.sigma == pytest.approx(50, rel=0.03)


@pytest.mark.parametrize("data", [PHANTOM.data, zeroed(PHANTOM)], ids=["air", "no air"])
def test_one_given_value_is_kept_and_the_other_found(data):
    with_sigma = estimate_noise(data, GTAB, sigma=50)
    with_coils = estimate_noise(data, GTAB, n_coils=8)
    assert (with_sigma.sigma, with_coils.n_coils) == (50, 8)
    assert with_sigma.n_coils == pytest.approx(8, rel=0.1)
    assert with_coils.sigma == pytest.approx(50, rel=0.02)


def test_noise_scan_and_noise_mask():
    scan = stats.chi.rvs(16, scale=50, size=(48, 48, 6, 2), random_state=0)
    from_scan = estimate_noise(zeroed(PHANTOM), GTAB, noise_scan=scan)
    from_mask = estimate_noise(PHANTOM.data, GTAB, noise_mask=PHANTOM.labels == 0)
    assert (from_scan.source, from_mask.source) == ("noise scan", "noise mask")
    assert_found(from_scan, 50, 8)
    assert_found(from_mask, 50, 8)


@pytest.mark.parametrize("factor", [0.1, 5])
def test_contradictions_are_named(factor):
    scan = stats.chi.rvs(16, scale=50 * factor, size=(48, 48, 6), random_state=0)
    with pytest.warns(UserWarning, match="sigma contradicts the data"):
        estimate_noise(PHANTOM.data, GTAB, sigma=50 * factor, n_coils=8)
    with pytest.warns(UserWarning, match="n_coils contradicts the data"):
        noise = estimate_noise(PHANTOM.data, GTAB, n_coils=8 * factor)
    assert noise.expected_magnitude(0.0) == pytest.approx(50 * floor_mean(8), rel=0.01)
    with pytest.raises(ValueError, match="noise scan contradicts the data"):
        estimate_noise(PHANTOM.data, GTAB, noise_scan=scan)
    with pytest.raises(ValueError, match="noise mask contradicts the data"):
        estimate_noise(PHANTOM.data, GTAB, noise_mask=PHANTOM.labels == 1)


@pytest.mark.parametrize("shape", [(6,), (48,), (48, 48), (48, 48, 5)])
def test_ambiguous_sigma_arrays_are_refused(shape):
    with pytest.raises(ValueError, match="ambiguous or wrong"):
        estimate_noise(PHANTOM.data, GTAB, sigma=np.full(shape, 50))


def test_a_list_of_sigmas_is_refused_if_slices_and_volumes_are_as_many():
    with pytest.raises(ValueError, match="ambiguous"):
        estimate_noise(np.ones((8, 8, 16, 16)), GTAB, sigma=np.full(16, 50))


def test_an_estimate_can_be_given_back():
    phantom = abdomen(snr=60, peak=2, averages=4, **SMALL)
    mask = phantom.labels == 3
    first = NLCIVIMModel(GTAB, fit_method="mle").fit(phantom.data, mask)
    assert first.noise.sigma.shape == phantom.data.shape
    model = NLCIVIMModel(GTAB, first.noise.sigma, first.noise.n_coils, fit_method="mle")
    np.testing.assert_allclose(model.fit(phantom.data, mask).D, first.D, rtol=2e-3)


def test_body_mask_is_the_body():
    mask = body_mask(PHANTOM.data, PHANTOM.bvals, estimate_noise(PHANTOM.data, GTAB))
    assert np.mean(mask != (PHANTOM.labels > 0)) < 0.002


@pytest.mark.filterwarnings("ignore::dipy_nlc.HiddenFloorWarning")
@pytest.mark.parametrize("seed", range(6))
def test_even_scatter_is_not_read_as_a_floor_above_all_tissue(seed):
    scan = uniform("ivim", voxels=24_576, seed=seed)
    noise = estimate_noise(scan.data, trace_gradient_table(scan.bvals))
    assert noise.base_n_coils < 5
    assert noise.base_sigma == pytest.approx(scan.sigma, rel=0.1)
