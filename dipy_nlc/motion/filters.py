"""Linear filters on the last two axes of images, each as a matrix for one axis."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

Shape = Sequence[int]
"""The size of a slice, in pixels."""


def reduced(shape: Shape, longest: int) -> tuple[int, int]:
    """Return the shape of a grid over the same field, with no side over ``longest``."""
    scale = min(longest / max(shape), 1)
    return max(round(shape[0] * scale), 2), max(round(shape[1] * scale), 2)


def centres(size: int, device: torch.device) -> Tensor:
    """Return the centres of an axis's pixels, on a field from -1 to 1."""
    return (2 * torch.arange(size, dtype=torch.float32, device=device) + 1) / size - 1


def _separable(
    images: Tensor, shape: Shape, kernel: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply a kernel of the distance, which is in pixels of the coarser grid."""
    matrices = []
    for old, new in zip(images.shape[-2:], shape, strict=True):
        apart = centres(new, images.device)[:, None] - centres(old, images.device)
        weights = kernel(apart.abs() * min(old, new) / 2)
        matrices.append(weights / weights.sum(1, keepdim=True))
    return matrices[0] @ (images @ matrices[1].T)


def _gaussian(width: float, distance: Tensor) -> Tensor:
    # Far tails would be denormal numbers, which are slow.
    return (-0.5 * (distance / width) ** 2).exp() * (distance < 5 * width)


def blurred(images: Tensor, width: float, shape: Shape | None = None) -> Tensor:
    """Return Gaussian means, on another grid if ``shape`` gives one."""
    return _separable(images, shape or images.shape[-2:], partial(_gaussian, width))


def resized(images: Tensor, shape: Shape) -> Tensor:
    """Return linear interpolations on a finer grid, or means on a coarser one."""
    return _separable(images, shape, lambda distance: (1 - distance).clamp_min(0))


def doubled(images: Tensor) -> Tensor:
    """Return twice as fine a grid, by a windowed sinc, which keeps noise as it is."""

    def lanczos(distance: Tensor) -> Tensor:
        return distance.sinc() * (distance / 6).sinc() * (distance < 6)

    return _separable(images, [2 * n for n in images.shape[-2:]], lanczos)
