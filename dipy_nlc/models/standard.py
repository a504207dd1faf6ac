"""Parameters on an even scale, on which their means over a region can be taken.

A sigmoid's slope differs between noisy estimates, so that sums of unconstrained scores
are biased. Here each parameter, or its logarithm, is only shifted and scaled: 0 is the
broad prior's centre, and 1 about its width. S0 and fixed parameters are left out.
"""

import torch
from torch import Tensor

from dipy_nlc.models.scalar import ScalarEquation


class StandardScale:
    """The map between an equation's parameters and standard values."""

    def __init__(self, equation: ScalarEquation) -> None:
        self.equation, self._rows = equation, equation.rows[1:]
        self._typical = equation.constrain(equation.centre)
        marks = [[p.logarithmic] for p in equation.fitted]
        self._logarithmic = torch.tensor(marks, device=equation.centre.device)
        self._centre = self._scaled(self._typical)
        self._unit = equation.sigmoid_slopes(self._typical) * equation.width[1:]

    def _scaled(self, params: Tensor) -> Tensor:
        own = params[..., self._rows, :]
        return own.clamp_min(1e-30).log().where(self._logarithmic, own)

    def values(self, params: Tensor) -> Tensor:
        """Return the standard values of (..., parameters, voxels)."""
        return (self._scaled(params) - self._centre) / self._unit

    def params(self, log_S0: Tensor, values: Tensor) -> Tensor:
        """Return the parameters within the bounds that are nearest to these values."""
        scaled = self._centre + self._unit * values
        params = self._typical.repeat(1, values.shape[1])
        params[:1] = log_S0.exp()
        params[self._rows] = scaled.clamp_max(80).exp().where(self._logarithmic, scaled)
        return self.equation.constrain(self.equation.unconstrain(params))

    def slopes(self, params: Tensor) -> Tensor:
        """Return the parameters' derivatives in log S0 and the standard values."""
        others = self._unit * params[self._rows].where(self._logarithmic, 1)
        return torch.cat([params[:1], others])

    def arithmetic(self, mean: Tensor, std: Tensor) -> Tensor:
        """Lower Gaussians of logarithms, so that ``mean`` stands for their true mean.

        Both are (parameters, components, voxels).
        """
        return mean - (self._logarithmic * self._unit)[:, None] * std**2 / 2

    def stretch(self, params: Tensor) -> Tensor:
        """Return each standard value's derivative in its unconstrained parameter."""
        return self.equation.sigmoid_slopes(params) / self._unit
