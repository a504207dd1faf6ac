"""Maximum likelihood per voxel, and the results that every estimator returns."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.scoring import (
    LIKELIHOOD,
    fisher_std,
    optimise,
)
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.physics.equation import SignalEquation


@dataclass(frozen=True)
class Estimate:
    """Results for a batch, with voxels on the last axis and S0 in the batch's units."""

    params: Tensor
    std: Tensor
    at_bound: Tensor
    undetermined: Tensor
    scattered: Tensor
    corrupt: Tensor
    residual: Tensor
    pull: Tensor  # the standardised residual, along the ways a signal can change


class MaximumLikelihood(nn.Module):
    """Fisher scoring of every voxel on its own, from the best point of a grid.

    Parameters
    ----------
    equation : SignalEquation
        What to fit.
    """

    objective = LIKELIHOOD
    _changes: Tensor

    def __init__(self, equation: SignalEquation) -> None:
        super().__init__()
        self.equation = equation
        _, jacobian = equation.linearise(equation.constrain(equation.centre))
        changes = torch.linalg.qr(jacobian[..., 0].T).Q.T
        self.register_buffer("_changes", changes, persistent=False)

    @property
    def device(self) -> torch.device:
        """Where the estimator computes."""
        return self.equation.centre.device

    def _start(self, voxels: Voxels) -> Tensor:
        return self.equation.guess(voxels.without_floor())

    @torch.no_grad()
    def weigh(self, voxels: Voxels, scatter: Scatter | None) -> Weighed:
        """Fit the voxels, and allow for their scatter unless that is None."""
        fit = optimise(self.equation, voxels, self._start(voxels), self.objective)
        if scatter is None:
            return Weighed.plainly(voxels, fit)
        return scatter.weigh(self.equation, voxels, fit, self.objective)

    def estimate(
        self, voxels: Voxels, scatter: Scatter | None, tissue: Tensor
    ) -> Estimate:
        """Return the results for a batch, in which ``tissue`` marks what is not air."""
        weighed = self.weigh(voxels, scatter)
        return self._describe(weighed, self.equation.constrain(weighed.fit.mean))

    def _describe(
        self,
        weighed: Weighed,
        params: Tensor,
        std: Tensor | None = None,
        signal: Tensor | None = None,
    ) -> Estimate:
        equation, voxels = self.equation, weighed.voxels
        data_std = fisher_std(equation, voxels, params)
        expected, variance = voxels.moments(equation.signal(params))
        residuals = voxels.signals - expected
        pulls = (
            residuals if signal is None else voxels.signals - voxels.moments(signal)[0]
        )
        return Estimate(
            params=params,
            std=data_std if std is None else std,
            at_bound=equation.at_bound(params),
            undetermined=equation.undetermined(params, data_std),
            scattered=weighed.scattered,
            corrupt=weighed.corrupt,
            residual=(residuals**2).mean(0).sqrt(),
            pull=self._changes @ (pulls * (voxels.weights / variance).sqrt()),
        )
