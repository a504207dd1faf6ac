import numpy as np
import pytest
from scipy import stats

from dipy_nlc.simulation import disc, repeated_scan
from dipy_nlc.simulation.coils import channel_correlation, coil_sensitivities

SMALL = disc((30, 30, 1), textured=True)


@pytest.mark.parametrize("r", [1, 2, 3, 5])
def test_g_factor_matches_the_formula_for_one_set_of_folded_voxels(r):
    scan = repeated_scan(
        SMALL, repeats=1, reconstruction="sense", acceleration=r, correlation=0.3
    )
    folded = slice(2, None, 30 // r)
    coils = coil_sensitivities((30, 30), 8)[11, folded].T
    information = coils.conj().T @ np.linalg.solve(channel_correlation(8, 0.3), coils)
    expected = np.sqrt(np.diag(np.linalg.inv(information)) * np.diag(information))
    np.testing.assert_allclose(scan.g_factor[11, folded, 0], expected.real, rtol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"correlation": 0.4},
        {"averages": 4},
        {"reconstruction": "sense", "acceleration": 3, "correlation": 0.4},
        {"reconstruction": "sense", "acceleration": 4},
    ],
)
def test_repeats_scatter_round_the_signal_by_the_analytic_sigma(settings):
    scan = repeated_scan(SMALL, repeats=40, snr=2000, **settings)
    scores = ((scan.data - scan.signal[..., None]) / scan.sigma[..., None])[scan.mask]
    assert scores.mean() == pytest.approx(0, abs=0.03)
    assert scores.std() == pytest.approx(1, abs=0.02)


def test_air_of_a_sum_of_squares_follows_the_chi_law():
    scan = repeated_scan(SMALL, repeats=20, snr=50, n_coils=4)
    air = scan.data[~scan.mask].ravel()
    assert stats.kstest(air, stats.chi(8, scale=20).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"acceleration": 2}, "needs 'sense'"),
        ({"acceleration": 9, "reconstruction": "sense"}, "that many coils"),
        ({"n_coils": 2.5}, "whole number"),
        ({"correlation": 1}, "correlation"),
        ({"reconstruction": "grappa"}, "reconstruction"),
    ],
)
def test_impossible_protocols_are_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        repeated_scan(SMALL, **bad)
