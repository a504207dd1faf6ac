"""The user's own sigma and coil count."""

from typing import Any

import numpy as np

from dipy_nlc.arrays import Floats
from dipy_nlc.noise.law import LEAST_COILS, MOST_COILS

Given = tuple[float | Floats | None, Floats | None]

_TOO_HIGH, _TOO_LOW = 1.8, 0.4  # of what the data show


def check_values(name: str, value: Any) -> None:
    """Refuse a sigma or coil count that no scan could have.

    A map may be 0 or NaN in places, as maps made inside a mask are.
    """
    array = np.asarray(value)
    numeric = array.dtype.kind in "fiu"
    if (
        not numeric
        or (array < 0).any()
        or np.isinf(array).any()
        or not (array > 0).any()
    ):
        raise ValueError(f"{name} must be a positive number, or a map of them.")
    known = array[array > 0]
    if name == "n_coils" and (known.min() < LEAST_COILS or known.max() > MOST_COILS):
        raise ValueError(f"n_coils must lie between {LEAST_COILS} and {MOST_COILS:g}.")


def separate(name: str, value: Any, shape: tuple[int, ...]) -> Given:
    """Split a number or array into a number or spatial map, and a factor per volume.

    ``shape`` is the data's, volumes last.
    """
    if value is None:
        return None, None
    check_values(name, value)
    array = np.asarray(value, float if np.size(value) == 1 else np.float32)
    if array.size == 1:
        return array.item(), None
    if array.shape == shape[-1:]:
        # A list could also run along a spatial axis of the same length.
        axes = 1 if shape[-1] in shape[:-1] else len(shape)
        array = np.array(array, ndmin=axes)
    elif array.ndim == len(shape) - 1:
        array = array[..., None]
    if array.ndim != len(shape) or any(
        size not in (1, full) for size, full in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, which is ambiguous or wrong for data "
            f"of shape {shape}. Give a number, or an array with all the data's axes, "
            "each of full length or 1; the volumes' axis may be left off a map."
        )
    array = np.where(array > 0, array, np.median(array[array > 0]))
    factors = array.mean(tuple(range(array.ndim - 1)), dtype=float)
    strongest = factors.argmax() if name == "sigma" else factors.argmin()
    base, factors = array[..., strongest], factors / factors[strongest]
    if not np.allclose(array, base[..., None] * factors, rtol=1e-3, atol=0):
        raise ValueError(f"{name} must be one spatial map times a factor per volume.")
    uniform = base.min() == base.max()
    return (
        float(base.flat[0]) if uniform else np.broadcast_to(base, shape[:-1]),
        None if np.allclose(factors, 1) else factors,
    )


def contradiction(sigma: float | Floats, shown: Floats) -> str | None:
    """Say how a sigma disagrees with all of those that the data show, if it does."""
    claimed = np.median(sigma)
    if not len(shown) or _TOO_LOW * shown.min() <= claimed <= _TOO_HIGH * shown.max():
        return None
    nearest = shown[np.abs(np.log(shown / claimed)).argmin()]
    return (
        f"contradicts the data: it says sigma is {claimed:.4g}, but the scan shows "
        f"about {nearest:.4g}. Is it on another intensity scale?"
    )
