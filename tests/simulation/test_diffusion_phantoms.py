import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from dipy.reconst.ivim import ivim_prediction
from dipy.sims.voxel import multi_tensor
from scipy import stats

from dipy_nlc.simulation import (
    TISSUES,
    abdomen,
    add_noise,
    crossing_fibres,
    fibres,
    uniform,
)


def test_noise_matches_coil_by_coil_sum_of_squares():
    channels = 2 * np.random.default_rng(1).normal(size=(20_000, 8))
    channels[:, 0] += 5
    drawn = add_noise(np.full(20_000, 5.0), 2, n_coils=4)
    assert stats.ks_2samp(drawn, np.linalg.norm(channels, axis=1)).pvalue > 0.01


def test_noise_takes_a_fractional_number_of_coils():
    drawn = add_noise(np.zeros(20_000), 3, n_coils=0.6)
    assert stats.kstest(drawn, stats.chi(1.2, scale=3).cdf).pvalue > 0.01


def test_ivim_truth_gives_the_data_through_dipy():
    phantom = uniform("ivim", voxels=5, snr=1e7)
    gtab = gradient_table(
        phantom.bvals, bvecs=np.tile([1.0, 0, 0], (10, 1)), b0_threshold=0
    )
    for voxel, measured in enumerate(phantom.data):
        params = [phantom.truth[key][voxel] for key in ("S0", "f", "D_star", "D")]
        np.testing.assert_allclose(measured, ivim_prediction(params, gtab), rtol=1e-5)


def test_abdomen_has_its_tissues_and_a_floor_in_air():
    phantom = abdomen(shape=(64, 64, 4))
    for label, tissue in enumerate(TISSUES.values(), start=1):
        found = np.median(phantom.truth["D"][phantom.labels == label])
        assert found == pytest.approx(tissue.D, rel=0.05)
    air = phantom.data[phantom.labels == 0]
    assert np.sqrt(np.mean(air**2)) == pytest.approx(50 * np.sqrt(16), rel=0.01)


def test_averages_quieten_only_the_high_b_volumes():
    phantom = abdomen(shape=(64, 64, 2), averages=4)
    scatter = phantom.data[phantom.labels == 0].std(axis=0)
    high = phantom.bvals >= 400
    assert scatter[high].mean() / scatter[~high].mean() == pytest.approx(0.5, rel=0.03)


def test_fibres_truth_matches_a_dipy_tensor_fit():
    phantom = fibres(shape=(12, 12, 1), snr=1e7)
    inside = phantom.labels > 0
    gtab = gradient_table(phantom.bvals, bvecs=phantom.bvecs)
    fit = TensorModel(gtab).fit(phantom.data[inside])
    np.testing.assert_allclose(fit.fa, phantom.truth["fa"][inside], atol=1e-3)
    np.testing.assert_allclose(fit.md, phantom.truth["md"][inside], rtol=1e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_crossing_signal_matches_dipy(count):
    phantom = crossing_fibres((16, 16, 1), snr=1e8, angle=50)
    voxel = tuple(np.argwhere(phantom.labels == count)[0])
    expected, _ = multi_tensor(
        gradient_table(phantom.bvals, bvecs=phantom.bvecs),
        np.tile([1.7e-3, 0.3e-3, 0.3e-3], (count, 1)),
        S0=1000,
        angles=phantom.truth["directions"][voxel][:count],
        fractions=[100 / count] * count,
        snr=None,
    )
    np.testing.assert_allclose(phantom.data[voxel], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "bad", [{"snr": 0}, {"n_coils": -1}, {"shape": (4, 4)}, {"kurtosis": np.nan}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        abdomen(**bad)
