"""The methods that read the noise from repeated acquisitions."""

from collections.abc import Iterable
from typing import overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import uniform_filter

from dipy_nlc.snr.inputs import (
    Image,
    as_image,
    as_labels,
    as_repeats,
    in_plane,
    per_region,
    require_same_grid,
    values_in,
)

DEFAULT_WINDOW = 7
# A spread this small beside the signal is float32 rounding, not noise.
LEAST_RELATIVE_NOISE = 1e-6


def difference(
    first: ArrayLike, second: ArrayLike, mask: ArrayLike
) -> float | dict[int, float]:
    """Return mean(S1 + S2) / (√2 std(S1 - S2)) over a region of two repeats.

    Parameters
    ----------
    first, second : array_like
        Two acquisitions of the same image.
    mask : array_like
        A mask or a label image of the same shape.

    Returns
    -------
    float or dict
        The SNR of one acquisition; for several labels, the SNR by label.
    """
    pair = as_repeats(_stack(first, second))
    return per_region(
        lambda values: _ratio(values.mean(), difference_noise(values)),
        pair,
        as_labels(mask, pair.shape[:-1], "mask"),
    )


def difference_map(
    first: ArrayLike, second: ArrayLike, window: int = DEFAULT_WINDOW
) -> Image:
    """Return the difference method's SNR in a window round every voxel.

    Parameters
    ----------
    first, second : array_like
        Two acquisitions of the same image.
    window : int
        Side of the in-plane window in voxels; odd, and at least 3.

    Returns
    -------
    ndarray
        SNR in the shape of one image; NaN where the repeats do not vary.
    """
    return multiple_acquisition(_stack(first, second), window=window)


@overload
def multiple_acquisition(
    series: ArrayLike, mask: None = None, *, window: int | None = None
) -> Image: ...
@overload
def multiple_acquisition(
    series: ArrayLike, mask: ArrayLike
) -> float | dict[int, float]: ...
def multiple_acquisition(
    series: ArrayLike, mask: ArrayLike | None = None, *, window: int | None = None
) -> Image | float | dict[int, float]:
    """Return the mean over repeats divided by their standard deviation.

    A voxel's own standard deviation rests on few samples, so on average the map
    reads high: by 1.6% for 50 repeats, 9% for 10 and 25% for 5. A region or a
    window pools the variance first, which removes that bias.

    Parameters
    ----------
    series : array_like, shape (..., repeats)
        Acquisitions of the same image.
    mask : array_like, shape (...), optional
        A mask or a label image. With it, the result is a number per region.
    window : int, optional
        Odd side, in voxels, of an in-plane window to pool over. The default is 1,
        or 7 for two repeats, which gives `difference_map`.

    Returns
    -------
    ndarray, float or dict
        A map of shape (...), NaN where the repeats do not vary or are not finite.
        With a mask, its SNR; for several labels, the SNR by label.
    """
    repeats = as_repeats(series)
    if mask is not None:
        if window is not None:
            raise ValueError(
                "Give a mask for a number or a window for a map, not both."
            )
        return per_region(
            lambda values: _ratio(values.mean(), repeat_noise(values)),
            repeats,
            as_labels(mask, repeats.shape[:-1], "mask"),
        )
    least = 3 if repeats.shape[-1] == 2 else 1
    if window is None:
        window = DEFAULT_WINDOW if least == 3 else 1
    if window < least or window % 2 != 1:
        raise ValueError(f"window must be odd and at least {least}, not {window}.")
    with np.errstate(divide="ignore", invalid="ignore"):
        mean, noise = _local_mean_and_noise(repeats, int(window))
        return np.where(noise > LEAST_RELATIVE_NOISE * abs(mean), mean / noise, np.nan)


def against_averages(
    series: ArrayLike, mask: ArrayLike, averages: Iterable[int] | None = None
) -> dict[int, float]:
    """Return the SNR of a region when repeats are averaged in groups.

    Independent noise gives a gain of √averages. Drift and motion give less.

    Parameters
    ----------
    series : array_like, shape (..., repeats)
        Acquisitions of the same image.
    mask : array_like, shape (...)
        The region; all labels count as one.
    averages : iterable of int, optional
        Group sizes, at most half the number of repeats. All of them by default.

    Returns
    -------
    dict
        Multiple-acquisition SNR by number of averages.
    """
    repeats = as_repeats(series)
    region = as_labels(mask, repeats.shape[:-1], "mask") > 0
    values = values_in(repeats, region, "mask")
    voxels, count = values.shape
    possible = range(1, count // 2 + 1)
    curve = {}
    for size in possible if averages is None else averages:
        if size not in possible:
            raise ValueError(
                f"{count} repeats allow 1 to {count // 2} averages, not {size}."
            )
        groups = values[:, : count - count % size].reshape(voxels, -1, size).mean(-1)
        curve[int(size)] = _ratio(groups.mean(), repeat_noise(groups))
    return curve


def difference_noise(values: Image) -> float:
    """Return one image's noise from successive differences of (voxels, repeats)."""
    if len(values) < 2:
        raise ValueError("the difference method needs at least two voxels.")
    return float(np.sqrt(np.diff(values).var(axis=0, ddof=1).mean() / 2))


def repeat_noise(values: Image) -> float:
    """Return one image's noise from the pooled variance of (voxels, repeats)."""
    return float(np.sqrt(values.var(axis=-1, ddof=1).mean()))


def shows_noise(mean: float, noise: float) -> bool:
    """Return whether a spread is more than floating-point rounding."""
    return bool(noise > LEAST_RELATIVE_NOISE * abs(mean))


def _ratio(mean: float, noise: float) -> float:
    if not shows_noise(mean, noise):
        raise ValueError("the repeats are identical there, or differ by a constant.")
    return float(mean / noise)


def _stack(first: ArrayLike, second: ArrayLike) -> Image:
    one, other = as_image(first, "first"), as_image(second, "second")
    require_same_grid(first=one.shape, second=other.shape)
    return np.stack([one, other], axis=-1)


def _local_mean_and_noise(repeats: Image, window: int) -> tuple[Image, Image]:
    if window == 1:
        return repeats.mean(axis=-1), repeats.std(axis=-1, ddof=1)
    size = in_plane(window, repeats.shape[:-1])
    # Zeroed air, NaN and the outside of the image are left out of each window.
    usable = np.isfinite(repeats).all(axis=-1) & repeats.any(axis=-1)
    share = uniform_filter(usable.astype(float), size, mode="constant")
    count = np.round(share * np.prod(size))

    def local(image: Image) -> Image:
        return uniform_filter(np.where(usable, image, 0), size, mode="constant") / share

    mean = repeats.mean(axis=-1)
    variance = np.zeros(mean.shape)
    for volume in np.moveaxis(repeats, -1, 0):
        variance += local((volume - mean) ** 2) - local(volume - mean) ** 2
    variance *= count / (count - 1) / (repeats.shape[-1] - 1)
    return local(mean), np.sqrt(np.where(usable & (count > 1), variance, np.nan))
