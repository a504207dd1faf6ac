"""Telling the body from the air around it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dipy_nlc.likelihood.moments import floor_mean
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import Mask

_CLEARLY, _PROBABLY = 4.0, 1.5  # standard errors above the floor
_GHOST_LEVEL = 0.015  # of the brightest tissue


def _low_b_mean(data: NDArray[Any], bvals: NDArray[Any]) -> tuple[NDArray[Any], int]:
    volumes = np.flatnonzero(Acquisition(bvals).bright)
    total = np.zeros(data.shape[:-1], np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for volume in volumes:
            total += data[..., volume] / np.float32(len(volumes))
    return np.nan_to_num(total, copy=False, posinf=0, neginf=0), len(volumes)


def _threshold(noise: NoiseEstimate, volumes: int, errors: float) -> Any:
    floor = floor_mean(noise.base_n_coils) * noise.has_floor
    return np.nan_to_num(noise.base_sigma) * np.float32(floor + errors / volumes**0.5)


def above_floor(data: NDArray[Any], bvals: NDArray[Any], noise: NoiseEstimate) -> Mask:
    """Mark the voxels whose own signal at the lowest b stands clear of the noise."""
    brightness, volumes = _low_b_mean(data, bvals)
    return brightness > _threshold(noise, volumes, 3.0)


def body_mask(data: NDArray[Any], bvals: NDArray[Any], noise: NoiseEstimate) -> Mask:
    """Return the body: what stands above the noise, and what that encloses.

    Parameters
    ----------
    data : ndarray, shape (x, y, z, volumes)
        The scan; a single slice needs no z.
    bvals : ndarray, shape (volumes,)
        Its b-values, in s/mm².
    noise : NoiseEstimate
        Its noise.

    Returns
    -------
    ndarray of bool, shape (x, y, z)
    """
    brightness, volumes = _low_b_mean(data, np.asarray(bvals))
    ghosts = _GHOST_LEVEL * np.quantile(brightness, 0.99)
    clear, probable = (
        brightness > np.maximum(_threshold(noise, volumes, errors), ghosts)
        for errors in (_CLEARLY, _PROBABLY)
    )
    third = (1,) * (brightness.ndim - 2)
    in_slice = np.ones((3, 3, *third), bool)
    body = clear | ndimage.binary_opening(probable, in_slice)
    cross = ndimage.generate_binary_structure(2, 1).reshape(in_slice.shape)
    return ndimage.binary_fill_holes(body, cross) & (clear | (data != 0).any(-1))
