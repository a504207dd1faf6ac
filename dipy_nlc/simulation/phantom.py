"""What every diffusion phantom shares: its record, its grid and its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Phantom:
    """A simulated diffusion scan and the truth behind it.

    Attributes
    ----------
    data : ndarray, shape (..., volumes)
        Magnitudes, float32.
    bvals : ndarray, shape (volumes,)
        In s/mm².
    sigma : float or ndarray, shape (...)
        Standard deviation of one real channel of one coil.
    n_coils : float
        Number of coils combined by root sum of squares.
    truth : dict of ndarray
        True maps by name. Diffusivities are in mm²/s.
    labels : ndarray, shape (...), or None
        0 in air, then one number for each tissue.
    bvecs : ndarray, shape (volumes, 3), or None
        None for trace-weighted data.
    """

    data: NDArray[np.float32]
    bvals: NDArray[np.float64]
    sigma: float | NDArray[np.float64]
    n_coils: float
    truth: dict[str, NDArray[Any]]
    labels: NDArray[np.uint8] | None = None
    bvecs: NDArray[np.float64] | None = None


def add_noise(
    signal: ArrayLike,
    sigma: ArrayLike,
    n_coils: float = 1,
    seed: int | np.random.Generator = 0,
) -> NDArray[np.float32]:
    """Return the root-sum-of-squares magnitudes that a scanner would record.

    Parameters
    ----------
    signal : array_like
        Combined noise-free magnitude.
    sigma : array_like
        Noise of one real channel of one coil; broadcasts against ``signal``.
    n_coils : float
        Effective number of coils; need not be whole.
    seed : int or numpy.random.Generator
        Source of the noise.

    Returns
    -------
    ndarray
        Non-central chi samples, float32.
    """
    require_positive(sigma=sigma, n_coils=n_coils)
    sigma = np.asarray(sigma, float)
    centrality = (np.asarray(signal) / sigma) ** 2
    power = np.random.default_rng(seed).noncentral_chisquare(2 * n_coils, centrality)
    return (sigma * np.sqrt(power)).astype(np.float32)


def require_positive(**values: ArrayLike) -> None:
    """Raise a ValueError that names the first value not finite and above zero."""
    for name, value in values.items():
        array = np.asarray(value, float)
        bad = array[~(np.isfinite(array) & (array > 0))]
        if bad.size:
            raise ValueError(f"{name} must be finite and above 0, not {bad[0]:g}.")


def plane_coordinates(shape: Sequence[int]) -> list[NDArray[np.float64]]:
    """Return x and y, each from -1 to 1, on a grid of three axes."""
    if len(shape) != 3 or min(shape) < 1:
        raise ValueError(f"shape must be three sizes of at least 1, not {shape}.")
    axes = [np.linspace(-1, 1, size) for size in shape]
    return list(np.meshgrid(*axes, indexing="ij")[:2])
