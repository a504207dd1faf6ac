"""Maximum likelihood per voxel, by batched and damped Fisher scoring."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dipy_nlc.backend.batches import PerVoxel, in_batches, select
from dipy_nlc.backend.compiler import fused
from dipy_nlc.backend.plan import plan_for
from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal, gram
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.equation import SignalEquation, column

_MOST_STEPS = 48
_FIRST_DAMPING = 0.1
_UNSEEN = 1e30  # nats: the value and the promise before the first step
_LONGEST_STEP = 2.0
FLOOR_NUDGE = 0.01
NEGLIGIBLE_GAIN = 0.1  # nats, or under half a standard deviation


class Objective(NamedTuple):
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


@dataclass(frozen=True)
class Search(PerVoxel):
    """Each voxel's best unconstrained parameters so far, and the step to try next.

    ``value``, ``gradient`` and ``hessian``, the expected one, are the objective's
    there. ``promise`` is the gain, in nats, that the step should bring.
    """

    free: Tensor
    value: Tensor
    gradient: Tensor
    hessian: Tensor
    damping: Tensor
    step: Tensor
    promise: Tensor

    @classmethod
    def starting_at(cls, free: Tensor) -> "Search":
        """Return a search whose first step, of no length, evaluates these points."""
        size, count = free.shape
        return cls(
            free,
            free.new_full((count,), _UNSEEN),
            torch.zeros_like(free),
            free.new_full((size, size, count), torch.nan),
            free.new_full((count,), 5 * _FIRST_DAMPING),
            torch.zeros_like(free),
            free.new_full((count,), _UNSEEN),
        )


@fused
def scoring_step(
    equation: SignalEquation, voxels: Voxels, goal: Tensor, search: Search
) -> Search:
    """Try the next step of each voxel that has not finished.

    ``goal`` holds an ``Objective`` as a column, so that all share one kernel.
    """
    weight, tolerance = goal.unbind()
    shortening = (_LONGEST_STEP / search.step.abs().amax(0)).clamp_max(1)
    free = search.free - search.step * shortening
    predicted, jacobian = equation.linearise(equation.constrain(free))
    loss, slope = voxels.loss_and_slope(predicted)
    gradient, information = equation.pull_back(
        free,
        torch.stack([(row * slope).sum(0) for row in jacobian]),
        gram(jacobian, voxels.information(predicted)),
    )
    stiffness, offset = weight / equation.width**2, free - equation.centre
    value = loss + 0.5 * (stiffness * offset**2).sum(0)
    gradient = gradient + stiffness * offset
    # Near the optimum, float32 resolves the gradient far better than the value.
    fall, rounding = search.value - value, 1e-6 * search.value.abs()
    gain = ((search.gradient + gradient) * search.step).sum(0) * shortening / 2
    gain = gain.clamp(fall - rounding, fall + rounding)
    going, promise = search.promise > tolerance, search.promise * shortening
    better = going & (gain > 0)
    smooth = better & (gain > promise / 4) & (shortening == 1)
    damping = torch.where(
        smooth, search.damping / 5, 4 * search.damping + 2e-2 * promise
    )
    damping = damping.where(going, search.damping)
    free, value = free.where(better, search.free), value.where(better, search.value)
    gradient = gradient.where(better, search.gradient)
    hessian = (information + diagonal(stiffness)).where(better, search.hessian)
    damped = Gaussian(free, cholesky(hessian + diagonal(damping.expand_as(free))))
    step = damped.times_covariance(gradient)
    return Search(
        free, value, gradient, hessian, damping, step, (gradient * step).sum(0) / 2
    )


@fused
def _guess(equation: SignalEquation, voxels: Voxels) -> Tensor:
    return equation.guess(voxels.without_floor())


def grid_start(equation: SignalEquation, voxels: Voxels) -> Tensor:
    """Return the unconstrained parameters from which a search can start."""
    return in_batches(_guess, equation, voxels, values=2 * len(voxels.signals))


def optimise(
    equation: SignalEquation, voxels: Voxels, start: Tensor, objective: Objective
) -> tuple[Gaussian, Tensor]:
    """Return each voxel's optimum with its Laplace spread, and which were not found."""
    goal, volumes = column(objective).to(start), len(voxels.signals)
    steps = plan_for(start.device).steps_between_waits

    def some_steps(voxels: Voxels, search: Search) -> Search:
        for _ in range(steps):
            search = scoring_step(equation, voxels, goal, search)
        return search

    def first_steps(voxels: Voxels, start: Tensor) -> Search:
        search = scoring_step(equation, voxels, goal, Search.starting_at(start))
        return some_steps(voxels, search)

    search = found = in_batches(first_steps, voxels, start, values=volumes)
    active = torch.arange(len(voxels), device=start.device)
    for _ in range(_MOST_STEPS // steps - 1):
        going = (search.promise > objective.tolerance).nonzero()[:, 0]
        if not len(going):
            break
        active, voxels, search = select((active, voxels, search), going)
        search = in_batches(some_steps, voxels, search, values=volumes)
        for name in ("free", "hessian", "promise"):
            getattr(found, name).index_copy_(-1, active, getattr(search, name))
    factor = in_batches(cholesky, found.hessian, values=len(start))
    return Gaussian(found.free, factor), ~(found.promise < NEGLIGIBLE_GAIN)


def fisher_errors(
    equation: SignalEquation, voxels: Voxels, params: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the standard deviation of the equation's summaries, from the data alone.

    It levels off at the equation's ``vague_std``, where the data say nothing. The
    second result is how far the summaries move for a relative change of the floor.
    """
    predicted, jacobian = equation.linearise(params)
    unit, weights = equation.vague_std(params), voxels.information(predicted)
    information = gram(jacobian, weights) * unit * unit[:, None]
    fit = Gaussian(params, cholesky(information + diagonal(torch.ones_like(unit))))
    pull = weights * voxels.floor_slope(predicted) * FLOOR_NUDGE
    shift = fit.times_covariance(
        unit * torch.stack([(x * pull).sum(0) for x in jacobian])
    )
    offsets = unit * torch.cat([fit.axes(), shift[None]])
    change = equation.summarise(params + offsets) - equation.summarise(params - offsets)
    return (change[:-1] ** 2).sum(0).sqrt() / 2, change[-1] / (2 * FLOOR_NUDGE)
