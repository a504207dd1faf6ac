"""Each voxel's posterior mean and spread, by importance sampling at fixed points."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from dipy_nlc.estimators.gaussian import Gaussian, cholesky, gram
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.likelihood.chunks import chunk_elements
from dipy_nlc.models.equation import SignalEquation

# Draws for each parameter, from the best guess at the posterior and from each other.
_FIRST_DRAWS = (6, 2, 2)
_SECOND_DRAWS = (12, 12)
_ELEMENTS_PER_VOXEL = 32
_ENOUGH_DRAWS = 6.0  # effective

Proposal = tuple[Gaussian, Tensor]  # with standard normal (draws, size, voxels or 1)


class Prior(Protocol):
    """A distribution of the unconstrained parameters in each voxel of a batch."""

    def __getitem__(self, index: Tensor | slice) -> "Prior": ...

    def log_prob(self, free: Tensor, brightness: Tensor) -> Tensor:
        """Return the log-density of (draws, parameters, voxels), less a constant."""


@dataclass(frozen=True)
class Draws:
    """Samples, with their log-likelihood less their log-density."""

    free: Tensor
    params: Tensor
    log_weights: Tensor


def _draws_at_once(draws: Tensor, volumes: int) -> int:
    return max(1, chunk_elements(draws.device) // (volumes * draws.shape[-1]))


def draw(
    equation: SignalEquation, voxels: Voxels, proposals: Sequence[Proposal]
) -> Draws:
    """Sample from a mixture of proposals, and weigh by the likelihood."""
    free = torch.cat([q.mean + q.offsets(normal) for q, normal in proposals])
    terms = torch.stack([q.log_prob(free) for q, _ in proposals])
    peak = terms.amax(0)
    density = sum(
        len(normal) * (term - peak).clamp_min(-40).exp()
        for term, (_, normal) in zip(terms, proposals, strict=True)
    )
    params = equation.constrain(free)
    size = _draws_at_once(free, len(voxels.signals))
    loss = torch.cat(
        [voxels.loss(equation.signal(part)) for part in params.split(size)]
    )
    return Draws(free, params, -loss - peak - torch.as_tensor(density).log())


@cache
def _points(count: int, size: int, device: torch.device) -> Tensor:
    """Return fixed, even points with exactly the standard normal's first moments."""
    sobol = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
    half = torch.special.ndtri(sobol.draw(count // 2, dtype=torch.float64))
    points = torch.cat([half, -half])
    values, vectors = torch.linalg.eigh(points.T @ points / count)
    return (
        (points @ (vectors * values.rsqrt()) @ vectors.T).float()[..., None].to(device)
    )


def weighted_draws(
    equation: SignalEquation,
    voxels: Voxels,
    prior: Prior,
    proposals: Sequence[Gaussian],
    counts: Sequence[int],
) -> tuple[Draws, Tensor]:
    """Return draws at fixed points, and their (draws, 1, voxels) posterior weights."""
    size, device = len(equation.centre), voxels.signals.device
    points = [_points(count * max(size, 4), size, device) for count in counts]
    draws = draw(equation, voxels, list(zip(proposals, points, strict=True)))
    log_weights = draws.log_weights + prior.log_prob(draws.free, voxels.brightness)
    log_weights = log_weights.nan_to_num(-1e30)  # where a wild sample overflows
    log_weights = (log_weights - log_weights.amax(0)).clamp_min(-40)
    return draws, log_weights.softmax(0)[:, None]


def _moments(equation: SignalEquation, draws: Draws, weights: Tensor) -> list[Tensor]:
    summaries = equation.summarise(draws.params)
    deviations = summaries - (weights * summaries).sum(0)
    return [(weights * draws.params).sum(0), (weights * deviations**2).sum(0).sqrt()]


def _matched(free: Tensor, weights: Tensor, guide: Gaussian) -> Gaussian:
    """Return the Gaussian of weighted draws, leaning on ``guide`` when they are few."""
    size = len(guide.mean)
    mean = (weights * free).sum(0)
    sparsity = (weights * weights).sum(0).expand(size, -1)
    spreads = torch.cat([free - mean, guide.axes()]).transpose(0, 1)
    covariance = gram(spreads, torch.cat([weights[:, 0], sparsity]))
    # With its factor in the place of an inverse's, axes() gives the inverse's root.
    root = Gaussian(mean, cholesky(covariance)).axes().transpose(0, 1)
    precision = gram(root, torch.ones_like(mean))
    return Gaussian(mean, cholesky(precision))


def posterior(
    equation: SignalEquation,
    voxels: Voxels,
    prior: Prior,
    proposals: Sequence[Gaussian],
    careful: Tensor,
    *,
    unguided: bool = False,
) -> list[Tensor]:
    """Return the parameters' mean, and the summaries' standard deviation.

    Parameters
    ----------
    equation, voxels, prior
        What defines the posterior.
    proposals : sequence of Gaussian
        The best guess first, and last the Laplace one at the broad optimum, which is
        right where the others are not: at high SNR, and in rare tissue.
    careful : Tensor of bool, shape (voxels,)
        Which voxels deserve more draws if the first ones fit badly.
    unguided : bool
        Whether they all do, as the first proposal was made for another prior.
    """
    size = chunk_elements(careful.device) // _ELEMENTS_PER_VOXEL
    firsts, shaky, guides = [], [], []
    for start in range(0, len(voxels), size):
        part = slice(start, start + size)
        own = [proposal[part] for proposal in proposals]
        draws, weights = weighted_draws(
            equation, voxels[part], prior[part], own, _FIRST_DRAWS[: len(own)]
        )
        firsts.append(_moments(equation, draws, weights))
        few = (weights * weights).sum((0, 1)) > 1 / _ENOUGH_DRAWS
        index = ((few | unguided) & careful[part]).nonzero()[:, 0]
        shaky.append(start + index)
        guides.append((draws.free[..., index], weights[..., index]))
    moments = [torch.cat(parts, -1) for parts in zip(*firsts, strict=True)]
    free, weights = (torch.cat(parts, -1) for parts in zip(*guides, strict=True))
    indices = torch.cat(shaky)
    for start in range(0, len(indices), size):
        part = slice(start, start + size)
        index, laplace = indices[part], proposals[-1][indices[part]]
        matched = _matched(free[..., part], weights[..., part], laplace)
        wider = (matched.widened(1.2), laplace.widened(1.2))
        again = weighted_draws(
            equation, voxels[index], prior[index], wider, _SECOND_DRAWS
        )
        for moment, better in zip(moments, _moments(equation, *again), strict=True):
            moment[:, index] = better
    return moments
