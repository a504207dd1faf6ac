"""The scaled Bessel function at a third of the cost, for the inner loops of a fit.

A closed form with the right limits leaves a small, smooth remainder, which a short
polynomial follows. Its coefficients are tabulated from ``ScaledBessel``. From half a
coil up, the logarithm is right to 1e-4.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dipy_nlc.backend.batches import PerVoxel
from dipy_nlc.likelihood.bessel import LogWithKnownSlope, ScaledBessel
from dipy_nlc.likelihood.moments import LEAST_COILS, MOST_COILS

_TERMS, _TABLE_ROWS = 8, 1024
_LOG_COILS = math.log(LEAST_COILS), math.log(MOST_COILS)


def _closed_form(z: Tensor, n_coils: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rough log J, the polynomial's argument, and what their slopes need."""
    knee = n_coils * (n_coils + 4)
    root = torch.addcmul(knee, z, z).sqrt_()
    shifted = root + n_coils * n_coils / (n_coils + 0.5)
    log = (knee / (root + z)).addcmul_(0.5 - n_coils, shifted.log())
    return log, knee.sqrt() / root, root, shifted


@cache
@torch.inference_mode(False)
def _table(device: torch.device) -> Tensor:
    """Return the (terms, rows) coefficients, for coil counts even in their log."""
    n_coils = torch.linspace(*_LOG_COILS, _TABLE_ROWS, dtype=torch.float64).exp()
    powers = torch.arange(_TERMS, dtype=torch.float64)
    nodes = (1 + (math.pi * (powers[:, None] + 0.5) / _TERMS).cos()) / 2  # Chebyshev's
    z = (n_coils * (n_coils + 4) * (nodes**-2 - 1)).sqrt()
    remainder = ScaledBessel(n_coils - 1).log(z) - _closed_form(z, n_coils)[0]
    return torch.linalg.solve(nodes**powers, remainder).float().to(device)


@dataclass(frozen=True)
class QuickBessel(PerVoxel):
    """``ScaledBessel`` of order N - 1.

    Attributes
    ----------
    n_coils : Tensor, shape (volumes or 1, voxels or 1)
    coefficients : Tensor, shape (terms, volumes or 1, voxels or 1)
    """

    n_coils: Tensor
    coefficients: Tensor

    @classmethod
    def of(cls, n_coils: Tensor) -> "QuickBessel":
        """Return the function for a number of coils, or for an array of them."""
        n_coils, (low, high) = torch.atleast_2d(n_coils), _LOG_COILS
        place = ((n_coils.log() - low) / (high - low)).clamp(0, 1) * (_TABLE_ROWS - 1)
        row, table = place.long().clamp_max(_TABLE_ROWS - 2), _table(n_coils.device)
        return cls(
            n_coils, table[:, row].lerp(table[:, row + 1], (place - row).float())
        )

    def to(self, device: torch.device) -> "QuickBessel":
        """Return the same function on ``device``."""
        return QuickBessel(self.n_coils.to(device), self.coefficients.to(device))

    def log(self, z: Tensor) -> Tensor:
        """Return log J(z) for z >= 0, differentiable in z."""
        if z.requires_grad and torch.is_grad_enabled():
            return LogWithKnownSlope.apply(z, self)[0]
        log, p, _, _ = _closed_form(z, self.n_coils)
        *lower, total = self.coefficients.unbind()
        for coefficient in reversed(lower):
            total = torch.addcmul(coefficient, total, p)
        return log.add_(total)

    def log_and_ratio(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return log J(z), and I_N(z) / I_(N - 1)(z), which rises to 1."""
        log, p, root, shifted = _closed_form(z, self.n_coils)
        *lower, next_to_last, slope = self.coefficients.unbind()
        total = torch.addcmul(next_to_last, slope, p)
        for coefficient in reversed(lower):
            slope = torch.addcmul(total, slope, p)
            total = torch.addcmul(coefficient, total, p)
        shrink = root.reciprocal()
        bend = ((0.5 - self.n_coils) / shifted).addcmul_(
            slope.mul_(p), shrink, value=-1
        )
        return log.add_(total), bend.add_(1).mul_(shrink).mul_(z)
