"""Directional phantoms for tensor fits and spherical deconvolution."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.simulation.phantom import (
    Phantom,
    add_noise,
    plane_coordinates,
    require_positive,
)

S0 = 1000.0
AXIAL, RADIAL, GREY_MATTER = 1.7e-3, 0.3e-3, 0.8e-3


def fibres(
    *,
    shape: Sequence[int] = (48, 48, 8),
    snr: float = 20,
    n_coils: float = 8,
    seed: int = 0,
) -> Phantom:
    """Simulate a ring of curved fibres round a core of grey matter, in air.

    Parameters
    ----------
    shape : sequence of 3 ints
        Size of the grid.
    snr : float
        Combined S0 over sigma.
    n_coils : float
        Number of coils.
    seed : int
        Seed of the noise.

    Returns
    -------
    Phantom
        Three volumes at b = 0, and 32 directions at each of 1000 and 2000 s/mm².
        Labels are 1 in the fibres and 2 in the core. The truth holds ``fa``,
        ``md``, the fibre ``axis`` (..., 3) and the noise-free ``signal``.
    """
    require_positive(snr=snr, n_coils=n_coils)
    bvals = np.r_[np.zeros(3), np.tile([1000.0, 2000.0], 32)]
    bvecs = np.r_[np.zeros((3, 3)), _hemisphere(64)]
    x, y = plane_coordinates(shape)
    radius = np.hypot(x, y)
    labels = np.select([radius < 0.35, radius < 0.7], [2, 1]).astype(np.uint8)
    axis = np.stack([-y, x, np.zeros_like(x)], -1) / radius.clip(1e-9)[..., None]
    axial = np.array([0, AXIAL, GREY_MATTER])[labels]
    radial = np.array([0, RADIAL, GREY_MATTER])[labels]
    signal = (labels > 0)[..., None] * _tensor_signal(bvals, bvecs, axis, axial, radial)
    truth = {
        "fa": (axial - radial) / np.sqrt(axial**2 + 2 * radial**2).clip(1e-12),
        "md": (axial + 2 * radial) / 3,
        "axis": axis,
        "signal": signal,
    }
    data = add_noise(signal, S0 / snr, n_coils, seed)
    return Phantom(data, bvals, S0 / snr, n_coils, truth, labels, bvecs)


def crossing_fibres(
    shape: Sequence[int] = (32, 32, 4),
    snr: float = 20,
    n_coils: float = 8,
    seed: int = 0,
    angle: float = 60,
) -> Phantom:
    """Simulate two straight bundles that cross in the middle of a disc, in air.

    Parameters
    ----------
    shape : sequence of 3 ints
        Size of the grid.
    snr : float
        Combined S0 over sigma.
    n_coils : float
        Number of coils.
    seed : int
        Seed of the noise.
    angle : float
        Angle between the bundles, in degrees, above 0 and at most 90.

    Returns
    -------
    Phantom
        Three volumes at b = 0, and 64 directions at 3000 s/mm². Labels are 1 in
        single fibres and 2 where two cross with equal shares. The truth holds the
        noise-free ``signal`` and unit ``directions`` of shape (..., 2, 3), which
        are zero for a fibre that is absent; a single fibre comes first.
    """
    require_positive(snr=snr, n_coils=n_coils)
    if not 0 < angle <= 90:
        raise ValueError(f"angle must be above 0 and at most 90 degrees, not {angle}.")
    bvals = np.r_[np.zeros(3), np.full(64, 3000.0)]
    bvecs = np.r_[np.zeros((3, 3)), _hemisphere(64)]
    x, y = plane_coordinates(shape)
    turns = np.radians([0, angle])
    first, second = np.c_[np.cos(turns), np.sin(turns), np.zeros(2)]
    in_first, in_second = (
        (np.hypot(x, y) < 0.8) & (np.abs(x * axis[1] - y * axis[0]) < 0.3)
        for axis in (first, second)
    )
    labels = in_first.astype(np.uint8) + in_second
    directions = np.zeros((*x.shape, 2, 3))
    directions[in_second, 0] = second
    directions[in_first, 0] = first
    directions[labels == 2, 1] = second
    shares = directions.any(axis=-1) / labels.clip(1)[..., None]
    each = _tensor_signal(bvals, bvecs, directions, AXIAL, RADIAL)
    signal = np.sum(shares[..., None] * each, axis=-2)
    truth = {"directions": directions, "signal": signal}
    data = add_noise(signal, S0 / snr, n_coils, seed)
    return Phantom(data, bvals, S0 / snr, n_coils, truth, labels, bvecs)


def _hemisphere(count: int) -> NDArray[np.float64]:
    """Return unit vectors spread evenly along a golden-angle spiral."""
    height = (np.arange(count) + 0.5) / count
    turn = np.arange(count) * np.pi * (3 - np.sqrt(5))
    ring = np.sqrt(1 - height**2)
    return np.c_[ring * np.cos(turn), ring * np.sin(turn), height]


def _tensor_signal(
    bvals: NDArray[np.float64],
    bvecs: NDArray[np.float64],
    axis: NDArray[np.float64],
    axial: ArrayLike,
    radial: ArrayLike,
) -> NDArray[np.float64]:
    along, across = np.expand_dims(axial, -1), np.expand_dims(radial, -1)
    return S0 * np.exp(-bvals * (across + (along - across) * (axis @ bvecs.T) ** 2))
