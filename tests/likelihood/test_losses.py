import numpy as np
import pytest
import torch
from scipy import special, stats

from dipy_nlc import NLCLoss, RicianLoss


@pytest.mark.parametrize("size", [100, 300_000], ids=["at once", "in chunks"])
def test_value_and_gradient_match_scipy(size):
    rng = np.random.default_rng(0)
    signal, measured = rng.uniform(1, 20, (2, size))
    predicted = torch.tensor(signal, requires_grad=True)

    loss = NLCLoss(2.0, 3.5, reduction="sum")(predicted, torch.tensor(measured))
    loss.backward()

    m, v = measured / 2, signal / 2
    log_prob = stats.ncx2.logpdf(m**2, 7, v**2) + np.log(m)
    slope = (v - m * special.ive(3.5, m * v) / special.ive(2.5, m * v)) / 2
    assert loss.item() == pytest.approx(-log_prob.sum(), rel=1e-8)
    np.testing.assert_allclose(predicted.grad, slope, atol=1e-8)


def test_functional_gradients_agree():
    predicted, loss = torch.tensor([0.5, 4.0], requires_grad=True), NLCLoss(1.0, 3)
    loss(predicted, 2 * torch.ones(2)).backward()
    found = torch.func.grad(loss)(predicted.detach(), 2 * torch.ones(2))
    torch.testing.assert_close(found, predicted.grad)


def test_rician_loss_is_the_mean_rician_log_likelihood():
    predicted, measured = torch.tensor([0.5, 4.0]), torch.tensor([1.0, 3.0])
    expected = -stats.rice.logpdf(measured, predicted / 0.5, scale=0.5).mean()
    assert RicianLoss(0.5)(predicted, measured).item() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("coils", [0.05, 0.5, 1.0, 8.0, 1000.0])
def test_zeros_give_finite_values_and_gradients(coils, dtype):
    predicted = torch.tensor([0.0, 0, 5, -5], dtype=dtype, requires_grad=True)
    sigma, n = (torch.nn.Parameter(torch.tensor(x, dtype=dtype)) for x in (1.5, coils))
    losses = NLCLoss(sigma, n, "none")(predicted, torch.tensor([0, 3, 0, 0]))
    losses.sum().backward()
    assert all(x.isfinite().all() for x in (losses, predicted.grad, sigma.grad, n.grad))
    assert predicted.grad[1] == 0
    assert losses[2] == losses[3]


def test_sigma_and_coils_can_be_learned():
    measured = torch.tensor(stats.chi.rvs(12, scale=2, size=4000, random_state=0))
    loss = NLCLoss(*(torch.nn.Parameter(torch.tensor(x).double()) for x in (2.5, 4.0)))
    optimiser = torch.optim.LBFGS(loss.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        value = loss(torch.zeros_like(measured), measured)
        value.backward()
        return value

    optimiser.step(closure)
    assert loss.sigma.item() == pytest.approx(2, rel=0.04)
    assert loss.n_coils.item() == pytest.approx(6, rel=0.08)


@pytest.mark.parametrize("arguments", [(0, 1), (1, -1), (np.nan, 1), (1, 1, "max")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        NLCLoss(*arguments)


def test_noise_in_the_call_overrides_the_losss_own_and_keeps_the_dtype():
    predicted, measured = torch.linspace(1, 9, 12).view(2, 3, 2)
    sigma = np.array([[0.5], [1.0], [2.0]])
    found = NLCLoss(7.0, 1.0, "none")(predicted, measured, sigma, 4)
    expected = NLCLoss(sigma, 4, "none")(predicted.double(), measured.double())
    assert (found.dtype, expected.dtype) == (torch.float32, torch.float64)
    torch.testing.assert_close(found, expected.float())
    with pytest.raises(ValueError, match="Give n_coils"):
        NLCLoss()(predicted, measured, sigma)
