import mpmath
import numpy as np
import pytest
import torch

from dipy_nlc.likelihood.quick_bessel import QuickBessel

Z = np.geomspace(1e-3, 1e7, 41)


@pytest.mark.parametrize(
    ("n_coils", "error"),
    [
        (0.05, 3e-3),
        (0.3, 3e-4),
        *((n, 1e-4) for n in (0.5, 1, 2, 3.7, 11.5, 128, 1000)),
    ],
)
def test_logarithm_and_ratio_match_mpmath(n_coils, error):
    def bessel(order, z):
        return mpmath.besseli(order, z, maxterms=10**6)

    order, points = n_coils - 1, Z[(n_coils < 100) | (Z < 2e3) | (Z > 2e6)]
    logs = [mpmath.log(bessel(order, z)) - z - order * mpmath.log(z) for z in points]
    ratios = [bessel(order + 1, z) / bessel(order, z) for z in points]
    quick = QuickBessel.of(torch.tensor(n_coils, dtype=torch.float64))
    log, ratio = quick.log_and_ratio(torch.tensor(points)[None])
    np.testing.assert_allclose(log[0], np.array(logs, float), rtol=0, atol=error)
    np.testing.assert_allclose(ratio[0], np.array(ratios, float), rtol=15 * error)
    torch.testing.assert_close(quick.log(torch.tensor(points)[None]), log)


def test_each_sample_can_have_its_own_coil_count():
    n_coils, z = torch.linspace(0.5, 40, 12).view(3, 4), torch.full((3, 4), 7.0)
    each = [QuickBessel.of(n).log(z[:1, :1]) for n in n_coils.flatten()]
    torch.testing.assert_close(
        QuickBessel.of(n_coils).log(z), torch.cat(each).view(3, 4)
    )
