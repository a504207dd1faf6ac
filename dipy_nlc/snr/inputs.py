"""Checks on images, repeats and regions that the SNR methods share."""

from collections.abc import Callable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

Image = NDArray[np.float64]
Mask = NDArray[np.bool_]


def as_image(values: ArrayLike, name: str) -> Image:
    """Return real values as floats, since sums of stored integers overflow."""
    if np.iscomplexobj(values):
        raise ValueError(f"{name} is complex; take its magnitude first.")
    return np.asarray(values, float)


def as_repeats(series: ArrayLike) -> Image:
    """Return a series of at least two repeats, no two of which are copies."""
    repeats = as_image(series, "series")
    if repeats.ndim < 2 or repeats.shape[-1] < 2:
        raise ValueError(
            "At least two repeats are needed on the last axis, "
            f"but the series has shape {repeats.shape}."
        )
    seen: dict[bytes, int] = {}
    for number, volume in enumerate(np.moveaxis(repeats, -1, 0), start=1):
        first = seen.setdefault(blake2b(volume.tobytes()).digest(), number)
        if first != number:
            raise ValueError(
                f"Repeats {first} and {number} are identical, so they show no noise. "
                "Use separate acquisitions."
            )
    return repeats


def require_same_grid(**shapes: Sequence[int]) -> None:
    """Raise a ValueError that names the arrays if their shapes differ."""
    if len(set(map(tuple, shapes.values()))) > 1:
        listed = ", ".join(f"{name} has shape {s}" for name, s in shapes.items())
        raise ValueError(f"The grids do not match: {listed}.")


def as_labels(mask: ArrayLike, shape: Sequence[int], name: str) -> NDArray[np.int64]:
    """Return a mask or label image as integers, with 0 outside every region."""
    labels = as_image(mask, name)
    require_same_grid(**{"the image": shape, name: labels.shape})
    if not np.all(np.isfinite(labels) & (labels >= 0) & (labels == labels.round())):
        raise ValueError(f"{name} must hold booleans or whole labels of 0 or more.")
    if not labels.any():
        raise ValueError(f"{name} is empty: it selects no voxel.")
    return labels.astype(np.int64)


def values_in(image: Image, region: Mask, name: str) -> Image:
    """Return the values of a region, which must all be finite."""
    values = image[region]
    if not np.isfinite(values).all():
        raise ValueError(f"The image has NaN or infinite values in {name}.")
    return values


def per_region(
    statistic: Callable[[Image], float], image: Image, labels: NDArray[np.int64]
) -> float | dict[int, float]:
    """Return a statistic of one region, or one for each of several labels."""
    results = {}
    for label in np.unique(labels[labels > 0]).tolist():
        values = values_in(image, labels == label, f"region {label}")
        try:
            results[label] = statistic(values)
        except ValueError as error:
            raise ValueError(f"Region {label}: {error}") from error
    return results if len(results) > 1 else results.popitem()[1]


def plane_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes of a slice: the first two that are longer than one voxel."""
    return [axis for axis, length in enumerate(shape) if length > 1][:2]


def in_plane(size: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a square window within a slice."""
    return tuple(size if axis in plane_axes(shape) else 1 for axis in range(len(shape)))
