import numpy as np
import pytest
from scipy import special

from dipy_nlc import correct_noise_floor, trace_gradient_table
from dipy_nlc.simulation import abdomen, add_noise


@pytest.mark.parametrize("n_coils", [0.7, 1, 8, 32])
def test_without_denoising_it_inverts_the_mean(n_coils):
    signal = np.array([[1.5, 3, 10, 100]])
    means = (
        np.sqrt(2)
        * special.poch(n_coils, 0.5)
        * special.hyp1f1(-0.5, n_coils, -(signal**2) / 2)
    )
    gtab = trace_gradient_table([3000, 2000, 1000, 0])
    found = correct_noise_floor(
        5 * means, gtab, sigma=5, n_coils=n_coils, denoise=False
    )
    np.testing.assert_allclose(found, 5 * signal, rtol=2e-3)


@pytest.mark.parametrize("slices", [1, 2, 4])
def test_output_is_finite_and_positive(slices):
    phantom = abdomen(shape=(20, 20, slices))
    data = phantom.data.copy()
    data[10, 10, 0, 3], data[9, 9, 0], data[8, 8, 0, 15] = np.nan, 0, -4
    found = correct_noise_floor(
        data, trace_gradient_table(phantom.bvals), sigma=50, n_coils=8
    )
    assert found.dtype == np.float32
    assert np.isfinite(np.log(found)).all()
    assert found[phantom.labels == 0].mean() < 0.3 * data[phantom.labels == 0].mean()


def test_spaced_patches_denoise_every_voxel_of_a_long_series():
    bvals = np.linspace(0, 1000, 130)
    rates = np.random.default_rng(0).uniform(0.5e-3, 1.5e-3, (12, 11, 8, 1))
    signal = 1000 * np.exp(-bvals * rates)
    data = add_noise(signal, sigma=40, n_coils=4)
    found = correct_noise_floor(data, trace_gradient_table(bvals), sigma=40, n_coils=4)
    assert np.sqrt(np.mean((found - signal) ** 2, -1)).max() < 0.6 * 40
    assert np.mean(found - signal) == pytest.approx(0, abs=1)


@pytest.mark.filterwarnings("ignore::dipy_nlc.HiddenFloorWarning")
def test_unknown_noise_is_refused():
    data = np.random.default_rng(0).uniform([900, 300], [1100, 500], (9, 9, 3, 2))
    with pytest.raises(ValueError, match="give sigma"):
        correct_noise_floor(data, trace_gradient_table([0, 800]))
