"""Maximum likelihood per voxel, by batched and damped Fisher scoring."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal, gram
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.equation import SignalEquation

_ROUNDS = 25
_STEPS_PER_ROUND = 2
_LONGEST_STEP = 2.0
NEGLIGIBLE_GAIN = 0.1  # nats, or under half a standard deviation


@dataclass(frozen=True)
class Objective:
    """The loss plus a penalty from the equation's broad prior.

    Attributes
    ----------
    prior_weight : float
        The weight of that prior's log-density.
    tolerance : float
        A voxel is finished when a step promises less than this, in nats.
    """

    prior_weight: float
    tolerance: float


# The faint prior only picks a point along directions in which the data are silent.
LIKELIHOOD = Objective(prior_weight=1e-4, tolerance=1e-4)
BROAD_POSTERIOR = Objective(prior_weight=1.0, tolerance=5e-2)


def _linearise(
    equation: SignalEquation, voxels: Voxels, free: Tensor, objective: Objective
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the objective's value, its gradient and its expected Hessian."""
    predicted, jacobian = equation.linearise(equation.constrain(free))
    loss, slope = voxels.loss_and_slope(predicted)
    gradient, information = equation.pull_back(
        free, (jacobian * slope).sum(1), gram(jacobian, voxels.information(predicted))
    )
    stiffness = objective.prior_weight / equation.width**2
    offset = free - equation.centre
    return (
        loss + 0.5 * (stiffness * offset**2).sum(0),
        gradient + stiffness * offset,
        information + diagonal(stiffness),
    )


def scoring_round(
    equation: SignalEquation,
    voxels: Voxels,
    objective: Objective,
    state: tuple[Tensor, ...],
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Take a few steps, and return the new state and the gain still promised.

    The state is the damping, the unconstrained parameters, and the objective's value,
    gradient and Hessian there. Nothing here waits for the device.
    """
    damping, *best = state
    identity = torch.eye(len(best[0]), device=damping.device, dtype=damping.dtype)
    for _ in range(_STEPS_PER_ROUND):
        free, value, gradient, hessian = best
        damped = Gaussian(free, cholesky(hessian + identity[..., None] * damping))
        step = damped.times_covariance(gradient)
        shortening = (_LONGEST_STEP / step.abs().amax(0)).clamp_max(1)
        moved = free - step * shortening
        trial = (moved, *_linearise(equation, voxels, moved, objective))
        gain, promise = value - trial[1], (gradient * step).sum(0) * shortening / 2
        # Near the optimum, float32 resolves the gradient far better than the value.
        better = gain > -1e-6 * value.abs()
        best = [torch.where(better, *pair) for pair in zip(trial, best, strict=True)]
        smooth = better & (gain > promise / 4) & (shortening == 1)
        damping = torch.where(smooth, damping / 5, 4 * damping + 2e-2 * promise)
    free, _, gradient, hessian = best
    damped = Gaussian(free, cholesky(hessian + identity[..., None] * damping))
    return (damping, *best), (gradient * damped.times_covariance(gradient)).sum(0) / 2


def starting_state(
    equation: SignalEquation, voxels: Voxels, free: Tensor, objective: Objective
) -> tuple[Tensor, ...]:
    """Return the state from which ``scoring_round`` starts."""
    damping = torch.full_like(free[0], 0.1)
    return (damping, free, *_linearise(equation, voxels, free, objective))


def optimise(
    equation: SignalEquation, voxels: Voxels, start: Tensor, objective: Objective
) -> tuple[Gaussian, Tensor]:
    """Return each voxel's optimum with its Laplace spread, and which were not found."""
    state = starting_state(equation, voxels, start, objective)
    free, hessian = start.clone(), state[-1].clone()
    active = torch.arange(len(voxels), device=start.device)
    unconverged = torch.ones_like(active, dtype=torch.bool)
    for _ in range(_ROUNDS):
        state, promise = scoring_round(equation, voxels, objective, state)
        free[:, active], hessian[..., active] = state[1], state[-1]
        going = (promise > objective.tolerance).nonzero()[:, 0]
        unconverged[active] = ~(promise < NEGLIGIBLE_GAIN)
        if not len(going):
            break
        active, voxels = active[going], voxels[going]
        state = tuple(part[..., going] for part in state)
    return Gaussian(free, cholesky(hessian)), unconverged


def fisher_std(equation: SignalEquation, voxels: Voxels, params: Tensor) -> Tensor:
    """Return the standard deviation of the equation's summaries, from the data alone.

    It levels off at the equation's ``vague_std``, where the data say nothing.
    """
    predicted, jacobian = equation.linearise(params)
    unit = equation.vague_std(params)
    information = gram(jacobian * unit[:, None], voxels.information(predicted))
    information += diagonal(torch.ones_like(unit))
    offsets = unit * Gaussian(params, cholesky(information)).axes()
    change = equation.summarise(params + offsets) - equation.summarise(params - offsets)
    return (change**2).sum(0).sqrt() / 2
