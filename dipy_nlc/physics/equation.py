"""What an estimator needs to know of a signal equation.

Tensors hold voxels on their last axis, so that every operation runs along long,
contiguous rows: parameters are (..., parameters, voxels) and signals are
(..., volumes, voxels). The first parameter is always S0.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

Bounds = Mapping[str, tuple[float, float]]

_AT_BOUND = 0.005  # of the range


def column(values: ArrayLike) -> Tensor:
    """Return numbers as a float32 column, which broadcasts over voxels."""
    return torch.tensor(np.asarray(values), dtype=torch.float32)[..., None]


def decay(exponent: Tensor) -> Tensor:
    """Return exp(exponent), short of the denormal numbers that stall a CPU."""
    bits = exponent * math.log2(math.e)
    bits.detach().clamp_(-40, 40)  # unseen by autograd, where the slope is nil anyway
    return bits.exp2_()


class SignalEquation(nn.Module, ABC):
    """A signal equation, with a map from unconstrained ("free") numbers to parameters.

    Attributes
    ----------
    names : tuple of str
        The names of the values that ``summarise`` returns.
    bvals : Tensor, shape (volumes, 1)
        The b-values, in s/mm².
    centre, width : Tensor, shape (parameters, 1)
        A broad Gaussian over the free numbers, which covers any tissue.
    """

    names: ClassVar[tuple[str, ...]]
    bvals: Tensor
    centre: Tensor
    width: Tensor

    def _keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def complete_bounds(cls, bounds: Bounds) -> dict[str, tuple[float, float]]:
        """Check some parameters' bounds, and add the defaults of the others."""
        if bounds:
            raise ValueError("This model takes no bounds.")
        return {}

    @abstractmethod
    def constrain(self, free: Tensor) -> Tensor:
        """Return the parameters that free numbers stand for."""

    @abstractmethod
    def signal(self, params: Tensor) -> Tensor:
        """Return the noise-free signals."""

    @abstractmethod
    def linearise(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signals and their (parameters, volumes, voxels) Jacobian."""

    @abstractmethod
    def pull_back(self, free: Tensor, jacobian: Tensor) -> Tensor:
        """Turn a Jacobian in the parameters into one in the free numbers."""

    @abstractmethod
    def guess(self, signals: Tensor) -> Tensor:
        """Return free numbers from which a fit of ``signals`` can start."""

    @abstractmethod
    def vague_std(self, params: Tensor) -> Tensor:
        """Return each parameter's standard deviation when the data say nothing."""

    def summarise(self, params: Tensor) -> Tensor:
        """Return the values that are mapped, in the order of ``names``."""
        return params

    @abstractmethod
    def at_bound(self, params: Tensor) -> Tensor:
        """Mark which of ``names`` sit at a bound."""

    @abstractmethod
    def undetermined(self, params: Tensor, std: Tensor) -> Tensor:
        """Mark which of ``names`` the data leave open, given their Fisher ``std``."""


@dataclass(frozen=True)
class Bounded:
    """A parameter's range, and a broad guess at where tissue lies in it."""

    low: float
    high: float
    typical: float
    width: float  # on the logit scale
    logarithmic: bool = False

    def scaled(self, value: float) -> float:
        """Return a value on the scale on which the range is spread evenly."""
        return math.log(value) if self.logarithmic else value

    def share(self, value: float) -> float:
        """Return how far through the range a value lies."""
        low, high = self.scaled(self.low), self.scaled(self.high)
        return (self.scaled(value) - low) / (high - low)


class BoundedEquation(SignalEquation):
    """An equation in S0 and parameters that each lie between two bounds.

    Parameters
    ----------
    bvals : array_like, shape (volumes,)
        The b-values, in s/mm².
    bounds : mapping, optional
        (low, high) by parameter name, where the default will not do.
    """

    defaults: ClassVar[Mapping[str, Bounded]]
    _low: Tensor
    _span: Tensor
    _grid: Tensor
    _curves: Tensor

    def __init__(self, bvals: ArrayLike, bounds: Bounds | None = None) -> None:
        super().__init__()
        self.ranges = self._ranges(bounds or {})
        ranges = self.ranges.values()
        shares = np.clip([r.share(r.typical) for r in ranges], 0.1, 0.9)
        self._keep(
            bvals=column(bvals),
            centre=column([0.0, *np.log(shares / (1 - shares))]),
            width=column([1.5, *(r.width for r in ranges)]),
            _low=column([r.scaled(r.low) for r in ranges]),
            _span=column([r.scaled(r.high) - r.scaled(r.low) for r in ranges]),
        )
        steps = [
            np.linspace(-2, 2, count) if count > 1 else [0.0]
            for count in self._grid_points()
        ]
        offsets = np.reshape(np.meshgrid([0.0], *steps), (len(self.names), -1))
        grid = self.centre + self.width * column(offsets)[..., 0]
        self._keep(_grid=grid, _curves=self.signal(self.constrain(grid)))

    @abstractmethod
    def _grid_points(self) -> tuple[int, ...]:
        """Return how many values of each bounded parameter ``guess`` tries."""

    @classmethod
    def _ranges(cls, bounds: Bounds) -> dict[str, Bounded]:
        ranges = dict(cls.defaults)
        for name, pair in bounds.items():
            if name not in ranges:
                known = ", ".join(ranges)
                raise ValueError(f"Bounds can be set for {known}, but not {name!r}.")
            low, high = np.asarray(pair, float) if np.shape(pair) == (2,) else (0, 0)
            if not 0 <= low < high <= 1 or (low == 0 and ranges[name].logarithmic):
                least = "0 <" if ranges[name].logarithmic else "0 <="
                raise ValueError(
                    f"The bounds of {name} must be (low, high) with {least} low < "
                    f"high <= 1, and diffusivities in mm²/s; got {pair}."
                )
            ranges[name] = replace(ranges[name], low=float(low), high=float(high))
        return ranges

    @classmethod
    def complete_bounds(cls, bounds: Bounds) -> dict[str, tuple[float, float]]:
        """Check some parameters' bounds, and add the defaults of the others."""
        return {name: (r.low, r.high) for name, r in cls._ranges(bounds).items()}

    @property
    def _logarithmic(self) -> list[bool]:
        return [True, *(r.logarithmic for r in self.ranges.values())]

    def constrain(self, free: Tensor) -> Tensor:
        """Return S0 as an exponential, and the others through sigmoids."""
        scaled = torch.addcmul(self._low, self._span, free[..., 1:, :].sigmoid())
        rows = [free[..., 0, :], *scaled.unbind(-2)]
        pairs = zip(rows, self._logarithmic, strict=True)
        return torch.stack([decay(row) if log else row for row, log in pairs], dim=-2)

    def _unit(self, params: Tensor) -> Tensor:
        """Return each parameter's change per unit of its own scale."""
        pairs = zip(params, self._logarithmic, strict=True)
        return torch.stack([row if log else torch.ones_like(row) for row, log in pairs])

    def pull_back(self, free: Tensor, jacobian: Tensor) -> Tensor:
        """Scale the Jacobian by the slopes of the sigmoids."""
        slope = self._unit(self.constrain(free))
        slope[1:] *= self._span * free[1:].sigmoid() * (-free[1:]).sigmoid()
        return jacobian * slope[:, None]

    def guess(self, signals: Tensor) -> Tensor:
        """Return the grid point whose curve, freely scaled, lies closest."""
        norms = torch.linalg.vector_norm(self._curves, dim=0)
        match, best = (signals.T @ (self._curves / norms)).max(dim=1)
        log_S0 = (match / norms[best]).clamp_min(1e-2).log()
        return torch.cat([log_S0[None], self._grid[1:, best]])

    def vague_std(self, params: Tensor) -> Tensor:
        """Return that of a uniform draw between the bounds."""
        std = self._unit(params)
        std[0] = std[0].clamp_min(1)
        std[1:] *= self._span / math.sqrt(12)
        return std

    def at_bound(self, params: Tensor) -> Tensor:
        """Mark parameters within 0.5% of their range from a bound."""
        pairs = zip(params[1:], self._logarithmic[1:], strict=True)
        scaled = torch.stack([row.log() if log else row for row, log in pairs])
        near = ((scaled - self._low) / self._span - 0.5).abs() > 0.5 - _AT_BOUND
        return torch.cat([torch.zeros_like(near[:1]), near])

    def undetermined(self, params: Tensor, std: Tensor) -> Tensor:
        """Mark parameters of which the data say less than the bounds do."""
        return std > self.vague_std(params) / math.sqrt(2)
