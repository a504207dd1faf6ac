"""An estimator, composed of a start, a prior and a solver; and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.network import Network
from dipy_nlc.estimators.posterior import posterior
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.scoring import (
    BROAD_POSTERIOR,
    LIKELIHOOD,
    fisher_std,
    optimise,
)
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.equation import SignalEquation

Solver = Callable[[Voxels], tuple[Tensor, Tensor | None]]
"""Returns the parameters, and their standard deviations if not the Fisher ones."""


@dataclass(frozen=True)
class Estimate:
    """Results for a batch, with voxels on the last axis and S0 in the batch's units.

    ``marks`` holds those of ``Weighed``, then which maps are at a bound, then which
    are undetermined.
    """

    params: Tensor
    std: Tensor
    marks: Tensor
    residual: Tensor
    log_likelihood: Tensor
    standardised_residuals: Tensor  # along the ways in which a signal can change

    @classmethod
    def at(
        cls,
        equation: SignalEquation,
        voxels: Voxels,
        marks: Tensor,
        params: Tensor,
        std: Tensor | None = None,
        signal: Tensor | None = None,
    ) -> "Estimate":
        """Judge these parameters against their voxels."""
        data_std, predicted = (
            fisher_std(equation, voxels, params),
            equation.signal(params),
        )
        expected, variance = voxels.moments(predicted)
        residuals = voxels.signals - expected
        left = (
            residuals if signal is None else voxels.signals - voxels.moments(signal)[0]
        )
        _, jacobian = equation.linearise(equation.constrain(equation.centre))
        changes = torch.linalg.qr(jacobian[..., 0].T).Q.T
        own = [equation.at_bound(params), equation.undetermined(params, data_std)]
        return cls(
            params,
            data_std if std is None else std * (data_std > 0),  # exactly 0 if fixed
            torch.cat([marks, *own]),
            (residuals**2).mean(0).sqrt(),
            voxels.log_likelihood(predicted),
            changes @ (left * (voxels.weights / variance).sqrt()),
        )


@dataclass(frozen=True)
class Estimator:
    """The parts that fit voxels. With none but the equation, it is maximum likelihood.

    Attributes
    ----------
    equation : SignalEquation
        What to fit.
    network : Network, optional
        Gives starting values or, with a prior, a first guess at the posterior.
    prior : TissuePrior, optional
        With one, the result is the posterior's mean.
    scatter : Scatter, optional
        Gives the robust weights.
    solver : callable, optional
        Takes the place of Fisher scoring, and of all the above.
    """

    equation: SignalEquation
    network: Network | None = None
    prior: TissuePrior | None = None
    scatter: Scatter | None = None
    solver: Solver | None = None

    @property
    def device(self) -> torch.device:
        """Where the estimator computes."""
        return self.equation.centre.device

    def start(self, voxels: Voxels) -> Tensor:
        """Return the grid's best point, or the network's output if that fits better."""
        equation = self.equation
        grid = equation.guess(voxels.without_floor())
        if self.network is None or self.prior is not None:
            return grid
        starts = torch.stack([self.network.output(voxels).clamp(-6, 6), grid])
        losses = voxels.loss(equation.signal(equation.constrain(starts)))
        return torch.where(losses[0] <= losses[1], starts[0], starts[1])

    @torch.no_grad()
    def weigh(self, voxels: Voxels) -> Weighed:
        """Find each voxel's optimum, and allow for its scatter."""
        objective = LIKELIHOOD if self.prior is None else BROAD_POSTERIOR
        optimum = optimise(self.equation, voxels, self.start(voxels), objective)
        plain = Weighed.plainly(voxels, *optimum)
        if self.scatter is None:
            return plain
        return self.scatter.weigh(self.equation, plain, objective)

    def proposals(self, voxels: Voxels, laplace: Gaussian) -> tuple[Gaussian, Gaussian]:
        """Return the network's Gaussian, widened to cover the tails, and the other."""
        assert self.network is not None
        return self.network.gaussian(self.network.inputs(voxels)).widened(1.15), laplace

    def raw_output(self, voxels: Voxels) -> tuple[Tensor, None]:
        """Return the network's own parameters; this can serve as a solver."""
        assert self.network is not None
        return self.equation.constrain(self.network.output(voxels)), None

    def estimate(self, voxels: Voxels, tissue: Tensor) -> Estimate:
        """Return the results for a batch, in which ``tissue`` marks what is not air."""
        equation = self.equation
        if self.solver is not None:
            unmarked = tissue.new_zeros(3, len(voxels))
            return Estimate.at(equation, voxels, unmarked, *self.solver(voxels))
        weighed = self.weigh(voxels)
        if self.prior is None:
            found = [equation.constrain(weighed.fit.mean)]
        else:
            proposals = self.proposals(weighed.voxels, weighed.fit)
            found = posterior(equation, weighed.voxels, self.prior, proposals, tissue)
        return Estimate.at(equation, weighed.voxels, weighed.marks, *found)
