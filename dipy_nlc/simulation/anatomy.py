"""An abdomen with ragged organs, texture, partial volume, lesions, bone and fat."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dipy_nlc.simulation.phantom import plane_coordinates

# Relative S0, D, f, D* and K; then the ellipse's centre and half-axes.
ORGANS = {
    "muscle": ((0.55, 1.47e-3, 0.10, 0.031, 0.5), (0.0, 0.0, 0.86, 0.78)),
    "liver": ((0.80, 1.09e-3, 0.23, 0.070, 0.9), (-0.33, 0.04, 0.43, 0.54)),
    "kidney": ((1.40, 1.89e-3, 0.19, 0.041, 0.5), (0.42, -0.34, 0.20, 0.22)),
    "pancreas": ((0.90, 1.41e-3, 0.20, 0.025, 0.7), (0.36, 0.04, 0.22, 0.11)),
    "spleen": ((1.30, 0.80e-3, 0.08, 0.050, 1.1), (0.44, 0.38, 0.19, 0.17)),
    "fluid": ((1.80, 3.00e-3, 0.01, 0.020, 0.0), (0.06, -0.58, 0.12, 0.12)),
    "tumour": ((1.05, 0.71e-3, 0.09, 0.070, 0.9), (-0.48, 0.22, 0.11, 0.11)),
}
_BONES = ((0.12, 0.60, 0.09), (0.73, 0.0, 0.08), (0.17, -0.20, 0.07))  # centre, radius
_FAT = (0.25, 0.03e-3, 0.0, 0.02, 0.0)
_SPREAD = {"S0": 0.10, "D": 0.08, "f": 0.15, "D_star": 0.20, "K": 0.10}


def textured_abdomen(
    shape: Sequence[int], rng: np.random.Generator, *, bones: bool, fat: bool
) -> tuple[NDArray[np.uint8], NDArray[np.bool_], dict[str, NDArray[Any]]]:
    """Return labels in the order of ``ORGANS``, the body's outline, and true maps.

    Bone and fat lie within the outline, and have no label.
    """

    def ripples(width: float) -> NDArray[np.float64]:
        widths = (width, width, width / 2)
        field = ndimage.gaussian_filter(rng.normal(size=shape), widths, mode="wrap")
        return field / field.std()

    x, y = plane_coordinates(shape)
    u, v = x + 0.025 * ripples(shape[0] / 16), y + 0.025 * ripples(shape[1] / 16)
    labels = np.zeros(x.shape, np.uint8)
    for label, (_, (at_x, at_y, half_x, half_y)) in enumerate(ORGANS.values(), 1):
        labels[np.hypot((u - at_x) / half_x, (v - at_y) / half_y) < 1] = label
    outline = labels > 0
    table = np.array([values for values, _ in ORGANS.values()])
    maps = ndimage.gaussian_filter(table[labels.clip(1) - 1], (0.45, 0.45, 0, 0))
    for column, spread in enumerate(_SPREAD.values()):
        texture = 0.7 * ripples(5) + 0.6 * ripples(1.5) + 0.4 * ripples(0)
        maps[..., column] *= np.exp(spread * texture)
    for at_x, at_y, radius in _BONES * bones:
        labels[np.hypot(u - at_x, v - at_y) < radius] = 0
    maps[..., 0] *= (1 + 0.25 * y) * (labels > 0)
    if fat:
        rim = ~outline & (np.hypot(u / 0.95, v / 0.87) < 1)
        maps[rim], outline = _FAT, outline | rim
    maps[..., 0] *= 1000
    return labels, outline, dict(zip(_SPREAD, np.moveaxis(maps, -1, 0), strict=True))
