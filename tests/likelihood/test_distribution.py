import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from dipy_nlc import NoncentralChi

COILS = [0.05, 0.5, 1, 2, 4, 5.5, 8, 32, 1000]


def double(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


def reference_log_prob(measured, signal, sigma, n):
    with mpmath.workdps(40):
        sigma, n = mpmath.mpf(float(sigma)), mpmath.mpf(float(n))
        m, v = measured / sigma, signal / sigma
        series = mpmath.hyp0f1(n, (m * v) ** 2 / 4, maxterms=10**6)
        constant = (1 - n) * mpmath.log(2) - mpmath.loggamma(n) - mpmath.log(sigma)
        power = (2 * n - 1) * mpmath.log(m)
        return float(constant + power - (m**2 + v**2) / 2 + mpmath.log(series))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-4)]
)
@pytest.mark.parametrize("n", COILS)
def test_log_prob_matches_mpmath(n, dtype, tolerance, as_tensor):
    sigma = 0.25
    snr = torch.tensor([0, 1e-3, 0.5, 1, 2, 3, 5, 10, 30, 1000], dtype=dtype)[:, None]
    offsets = torch.tensor([-3, 0, 0.7, 4], dtype=dtype)
    measured = sigma * ((snr**2 + 2 * n).sqrt() + offsets).clamp_min(0.01)
    signal = (sigma * snr).expand_as(measured)
    coils = torch.tensor(n, dtype=dtype) if as_tensor else n

    found = NoncentralChi(signal, sigma, coils).log_prob(measured)

    expected = np.vectorize(reference_log_prob)(
        measured.double(), signal.double(), sigma, n
    )
    scale = np.maximum(np.abs(expected), max(1, n))
    assert found.dtype == dtype
    assert np.max(np.abs(found.numpy() - expected) / scale) < tolerance


@settings(max_examples=15)
@given(st.floats(0, 60), st.floats(0.5, 200))
def test_density_integrates_to_one(signal, n):
    centre = np.sqrt(signal**2 + 2 * n)
    root = np.linspace(np.sqrt(max(centre - 9, 1e-14)), np.sqrt(centre + 9), 4001)
    density = NoncentralChi(*double(signal, 1, n)).log_prob(torch.tensor(root**2)).exp()
    assert integrate.simpson(2 * root * density.numpy(), x=root) == pytest.approx(1)


def test_one_coil_is_rician():
    measured = np.linspace(0.1, 30, 50)
    found = NoncentralChi(7.0, 2.0, 1).log_prob(torch.tensor(measured))
    np.testing.assert_allclose(
        found, stats.rice.logpdf(measured, 3.5, scale=2), atol=1e-8
    )


@pytest.mark.parametrize("n", COILS)
@pytest.mark.parametrize("signal", [0, 1.5, 20, 1000])
def test_moments_match_mpmath(signal, n):
    with mpmath.workdps(40):
        hypergeometric = mpmath.hyp1f1(-0.5, n, -(mpmath.mpf(signal) ** 2) / 2)
        mean = mpmath.sqrt(2) * mpmath.rf(n, 0.5) * hypergeometric
        variance = signal**2 + 2 * mpmath.mpf(n) - mean**2
    for dtype, tolerance in ((torch.float64, 1e-6), (torch.float32, 1e-3)):
        distribution = NoncentralChi(torch.tensor(3 * signal, dtype=dtype), 3.0, n)
        assert distribution.mean.item() == pytest.approx(3 * float(mean), rel=tolerance)
        assert distribution.variance.item() == pytest.approx(
            9 * float(variance), rel=tolerance
        )


@pytest.mark.parametrize(("signal", "n"), [(0, 0.3), (2, 1), (5, 8.5), (300, 32)])
def test_samples_follow_scipy(signal, n):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        samples = NoncentralChi(*double(2 * signal, 2, n)).sample((5000,))
    distribution = stats.ncx2(2 * n, signal**2)
    assert stats.kstest((samples.numpy() / 2) ** 2, distribution.cdf).pvalue > 1e-3


def test_gradients_in_every_argument():
    inputs = double(
        [0.2, 3.0, 40.0], [1.3, 0.7, 2.0], [0.3, 1.0, 12.0], [1.0, 4.0, 38.0]
    )
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def outputs(signal, sigma, n, measured):
        distribution = NoncentralChi(signal, sigma, n)
        return distribution.log_prob(measured), distribution.mean, distribution.variance

    def with_fixed_coils(signal, sigma):
        return NoncentralChi(signal, sigma, 2.5).log_prob(inputs[3].detach())

    assert torch.autograd.gradcheck(outputs, inputs)
    assert torch.autograd.gradcheck(with_fixed_coils, inputs[:2])
    assert torch.autograd.gradgradcheck(with_fixed_coils, inputs[:2])


def test_arguments_broadcast():
    signal, sigma, n = double([[1.0], [6.0]], [0.5, 1, 2], [[[1.0]], [[4.0]]])
    distribution = NoncentralChi(signal, sigma, n)
    value = torch.tensor(3.0, dtype=torch.float64)
    assert distribution.sample((5,)).shape == (5, 2, 2, 3)
    assert (
        distribution.mean.shape
        == distribution.expand((4, 2, 2, 3)).mean.shape[1:]
        == (2, 2, 3)
    )
    assert distribution.log_prob(value)[1, 0, 2] == pytest.approx(
        reference_log_prob(3, 1, 2, 4)
    )


@pytest.mark.parametrize("arguments", [(-1.0, 1, 1), (1.0, 0, 1), (1.0, 1, 0)])
def test_impossible_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="Expected parameter"):
        NoncentralChi(*arguments)
