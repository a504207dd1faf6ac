"""A ring of receive coils: their sensitivities and the noise they share."""

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.simulation.phantom import plane_coordinates

RING_RADIUS = 1.2


def coil_sensitivities(shape: tuple[int, int], n_coils: int) -> NDArray[np.complex128]:
    """Return smooth sensitivities of shape (x, y, coils), of unit sum of squares."""
    x, y = plane_coordinates((*shape, 1))
    offset = x + 1j * y - _coil_positions(n_coils)
    # A loop's field falls with the cube of distance, and its phase winds round it.
    field = np.exp(-1j * np.angle(offset)) / (np.abs(offset) ** 2 + 0.5**2) ** 1.5
    return field / np.linalg.norm(field, axis=-1, keepdims=True)


def channel_correlation(n_coils: int, neighbours: float) -> NDArray[np.float64]:
    """Return a correlation matrix that decays exponentially with coil distance."""
    positions = _coil_positions(n_coils)
    distance = np.abs(positions[:, None] - positions)
    spacing = distance[0, 1] if n_coils > 1 else 1
    return neighbours ** (distance / spacing)


def _coil_positions(n_coils: int) -> NDArray[np.complex128]:
    # The quarter-turn start lets even two coils tell apart voxels along y.
    return 1j * RING_RADIUS * np.exp(2j * np.pi * np.arange(n_coils) / n_coils)
