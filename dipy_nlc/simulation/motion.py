"""What a patient's movements and a scanner's faults do to noise-free volumes.

Signals are (x, y, slices, volumes), with the volumes in order of time. Displacements
are (3, x, y, slices, volumes), in voxels: how far away each voxel's tissue belongs.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from dipy_nlc.scan.arrays import Floats
from dipy_nlc.simulation.phantom import plane_coordinates


def displaced(signal: Floats, displacement: Floats) -> Floats:
    """Return the volumes of tissue that has moved."""
    places = np.indices(signal.shape[:3])[..., None] + displacement
    volumes = (
        ndimage.map_coordinates(signal[..., k], places[..., k], mode="nearest")
        for k in range(signal.shape[-1])
    )
    return np.stack(list(volumes), axis=-1).clip(0)


def breaths(
    shape: Sequence[int], within: float, across: float, rng: np.random.Generator
) -> Floats:
    """Return the organs' ride inside the body wall, at each slice's own moment."""
    x, y = plane_coordinates(shape[:3])
    depth = np.sin(rng.uniform(0, 2 * np.pi, shape[2:]))
    reach = np.exp(-2 * x**2 - 2.8 * y**2)
    ride = reach * np.stack([0.4 * within * x, within + 0 * x, across + 0 * x])
    return ride[..., None] * (depth - depth.mean(-1, keepdims=True))


def wandering(shape: Sequence[int], size: float, rng: np.random.Generator) -> Floats:
    """Return a random walk of the whole body, which shifts and turns in the slices."""
    x, y = (axis[..., None] for axis in plane_coordinates(shape[:3]))
    walks = rng.normal(size=(3, shape[3])).cumsum(1)
    walks -= walks.mean(1, keepdims=True)
    along_x, along_y, turn = size * walks / (walks.std() or 1)
    return np.stack([along_x - turn * y, along_y + turn * x, np.zeros(shape)])


def eddy_distortion(shape: Sequence[int], gradients: Floats) -> Floats:
    """Return the shear, stretch and shift along y of (volumes, 3) gradients."""
    x, y = plane_coordinates(shape[:3])
    along_y = np.stack([x, y, np.ones_like(x)], axis=-1) @ gradients.T
    return np.stack([0 * along_y, along_y, 0 * along_y])


def gains(
    shape: Sequence[int],
    bvals: Floats,
    pulsation: float,
    dropouts: float,
    drift: float,
    rng: np.random.Generator,
) -> Floats:
    """Return the share of the signal that each sample keeps."""
    x, y = (axis[..., None] for axis in plane_coordinates(shape[:3]))
    near_heart = np.exp(-((np.hypot(x + 0.1, y + 0.25) / 0.5) ** 3))
    beats, jolts = (
        (rng.random(shape[2:]) < share) * rng.uniform(0.3, 0.9, shape[2:])
        for share in (pulsation, dropouts)
    )
    slow = 1 + drift * np.linspace(0, 1, len(bvals))
    kept = np.exp(-near_heart * beats * np.sqrt(bvals / 400))
    return kept * (1 - jolts * (bvals > 0)) * slow
