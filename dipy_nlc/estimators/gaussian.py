"""One small Gaussian per voxel.

``torch.linalg`` spends a microsecond on each tiny matrix. With voxels on the last axis,
the same algebra is a few operations on long rows, and never waits for a GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


def gram(jacobian: Tensor, weights: Tensor) -> Tensor:
    """Return J W J' as (size, size, voxels), for J of (size, volumes, voxels)."""
    size, _, count = jacobian.shape
    matrix = jacobian.new_zeros(size, size, count)
    for k in range(size):
        matrix[k:, k] = matrix[k, k:] = (jacobian[k:] * (jacobian[k] * weights)).sum(1)
    return matrix


def diagonal(values: Tensor) -> Tensor:
    """Return (size, ...) as diagonal matrices, of shape (size, size, ...)."""
    identity = torch.eye(len(values), device=values.device, dtype=values.dtype)
    return identity.view(*identity.shape, *[1] * (values.ndim - 1)) * values


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Return the products of (size, size, ...) with (size, ...)."""
    return (matrix * vector).sum(1)


def cholesky(matrix: Tensor) -> Tensor:
    """Return the lower factor of (size, size, voxels), read from its lower triangle."""
    factor = torch.zeros_like(matrix)
    for k in range(len(matrix)):
        rest = matrix[k:, k] - (factor[k:, :k] * factor[k, :k]).sum(1)
        # Rounding can take a nearly singular pivot below zero.
        pivot = torch.maximum(rest[0], 1e-6 * matrix[k, k]).sqrt()
        factor[k + 1 :, k] = rest[1:] / pivot
        factor[k, k] = pivot
    return factor


@dataclass(frozen=True)
class Gaussian:
    """Gaussians whose inverse covariance is ``factor @ factor.T``.

    Attributes
    ----------
    mean : Tensor, shape (size, voxels)
    factor : Tensor, shape (size, size, voxels)
        Lower triangular.
    """

    mean: Tensor
    factor: Tensor

    def __getitem__(self, index: Tensor | slice) -> "Gaussian":
        return Gaussian(self.mean[:, index], self.factor[..., index])

    def widened(self, ratio: float) -> "Gaussian":
        """Return the Gaussians with their standard deviations times ``ratio``."""
        return Gaussian(self.mean, self.factor / ratio)

    def completed(self, other: "Gaussian") -> "Gaussian":
        """Return the Gaussians with those dimensions of ``other`` that they lack."""
        size = len(self.mean)
        factor = other.factor.clone()
        factor[:size, :size], factor[size:, :size] = self.factor, 0
        return Gaussian(torch.cat([self.mean, other.mean[size:]]), factor)

    def offsets(self, normal: Tensor) -> Tensor:
        """Turn standard normal (..., size, voxels) into offsets from the mean."""
        size = len(self.mean)
        rows = list(normal.unbind(-2))
        entries = self.factor.flatten(0, 1).unbind()
        for k in reversed(range(size)):
            for j in range(k + 1, size):
                entry = entries[j * size + k]
                rows[k] = torch.addcmul(rows[k], entry, rows[j], value=-1)
            rows[k] = rows[k] / entries[k * size + k]
        return torch.stack(rows, dim=-2)

    def axes(self) -> Tensor:
        """Return ``size`` offsets whose outer products sum to the covariance."""
        mean = self.mean
        return self.offsets(
            torch.eye(len(mean), device=mean.device, dtype=mean.dtype)[..., None]
        )

    def covariance(self) -> Tensor:
        """Return the covariances, of shape (size, size, voxels)."""
        axes = self.axes()
        return (axes[:, :, None] * axes[:, None]).sum(0)

    def times_covariance(self, vector: Tensor) -> Tensor:
        """Return the covariance times ``vector``, of shape (size, voxels)."""
        solved = torch.zeros_like(vector)
        for k, row in enumerate(self.factor):
            solved[k] = (vector[k] - (row[:k] * solved[:k]).sum(0)) / row[k]
        return self.offsets(solved)

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the log-density of (..., size, voxels), less a constant."""
        normal = ((points - self.mean).unsqueeze(-2) * self.factor).sum(-3)
        return self.log_peak() - 0.5 * (normal * normal).sum(-2)

    def log_peak(self) -> Tensor:
        """Return ``log_prob`` at the mean."""
        return self.factor.diagonal().log().sum(-1)
