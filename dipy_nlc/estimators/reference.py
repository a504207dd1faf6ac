"""The conventional fits, as solvers: log-linear ADC and segmented IVIM.

With Gaussian noise they are the textbook ones. Otherwise they allow for the floor.
"""

import math

import torch
from torch import Tensor

from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.scalar import ScalarEquation

_LEAST_SIGNAL = 1e-6  # of the unweighted one, as 0 has no logarithm
_FLOOR_STEPS = 20
_SEARCH_POINTS = (17, 7, 7, 7, 7, 7)


def _regress(
    b: Tensor, voxels: Voxels, used: Tensor, power: int, bounds: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a line to the log signal, weighted by that ``power`` of the signal.

    Returns the signal at b = 0, the rate, and the two estimating equations' weights.
    """
    measured = voxels.signals.clamp_min(_LEAST_SIGNAL)
    mean, lift = measured, torch.zeros_like(measured)
    for _ in range(1 if voxels.bessel is None else _FLOOR_STEPS):
        weights = used * voxels.weights * mean**power
        weights = weights / weights.sum(0)
        logs, centre = measured.log() - lift, (weights * b).sum(0)
        slopes = weights * (centre - b)
        rate = ((slopes * logs).sum(0) / (slopes * (centre - b)).sum(0)).clamp(*bounds)
        intercept = (weights * logs).sum(0) + rate * centre
        line = (intercept - b * rate).clamp(math.log(_LEAST_SIGNAL), 20)
        mean, variance = voxels.moments(line.exp())
        lift = mean.log() - variance / (2 * mean**2) - line  # of the expected log
    return intercept.exp(), rate, torch.stack([weights, slopes]) / mean


def _propagated_std(
    equation: ScalarEquation, voxels: Voxels, params: Tensor, weights: Tensor
) -> Tensor:
    """Return the spread of parameters that zero these weighted sums of residuals."""
    predicted, jacobian = equation.linearise(params)
    mean, variance = voxels.moments(predicted)
    vague, std = equation.vague_std(params), torch.zeros_like(params)
    slopes = (torch.stack(jacobian) * vague[:, None] * predicted / mean)[
        equation.rows
    ].double()
    sums = weights.permute(2, 0, 1).double()
    influence, _ = torch.linalg.solve_ex(sums @ slopes.permute(2, 1, 0), sums)
    shares = (influence**2 * variance.T[:, None]).sum(-1).sqrt().T
    std[equation.rows] = shares.nan_to_num(1).clamp_max(1).float()
    return std * vague


def loglinear(equation: ScalarEquation, voxels: Voxels) -> tuple[Tensor, Tensor]:
    """Return S0 and the ADC of an unweighted line through the log signal."""
    b = equation.bvals
    *rows, weights = _regress(b, voxels, torch.ones_like(b), 0, equation.bounds["adc"])
    params = torch.stack(rows)
    return params, _propagated_std(equation, voxels, params, weights)


def segmented(
    equation: ScalarEquation, voxels: Voxels, *, b_split: float
) -> tuple[Tensor, Tensor]:
    """Return IVIM's parameters: D from high b, f from its intercept, and then D*."""
    b, bounds = equation.bvals, equation.bounds
    tissue, D, weights = _regress(b, voxels, b >= b_split, 2, bounds["D"])
    first = equation.unweighted / equation.unweighted.sum()
    lowest = (first * b).sum()
    blood = (first * voxels.without_floor()).sum(0) - tissue * (-lowest * D).exp()

    def params_at(log_D_star: Tensor) -> Tensor:
        D_star = torch.maximum(log_D_star.exp(), D)
        S0 = (tissue + blood * (lowest * D_star).clamp_max(20).exp()).clamp_min(1e-3)
        f = (1 - tissue / S0).clamp(*bounds["perfusion_fraction"])
        return torch.stack([S0, f, D_star, D])

    low, high = map(math.log, bounds["D_star"])
    best, reach = torch.full_like(D, (low + high) / 2), (high - low) / 2
    for count in _SEARCH_POINTS:
        steps = torch.linspace(-reach, reach, count, dtype=D.dtype, device=D.device)
        tried = (best + steps[:, None]).clamp(low, high)
        losses = [voxels.loss(equation.signal(params_at(row))) for row in tried]
        best = tried.gather(0, torch.stack(losses).argmin(0, keepdim=True))[0]
        reach *= 2 / (count - 1)
    params = params_at(best)
    rows = [first.expand_as(voxels.signals), *weights]
    if "D_star" not in equation.fixed:
        # Without the factor f, so that the others' spread is defined where f is 0.
        rows.append(b * (-b * params[2]).exp())
    apart = params.index_copy(0, b.new_ones(1).long(), params[1:2].clamp_min(1e-4))
    return params, _propagated_std(equation, voxels, apart, torch.stack(rows))
