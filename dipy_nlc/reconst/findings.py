"""Finding regions that the learned prior pulls away from their data.

One voxel of a small lesion can pass for a noisy voxel of the tissue around it, and the
prior then gives it that tissue's values. Noise does not push neighbours the same way,
so their residuals together give the lesion away.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.stats import chi2

from dipy_nlc.scan.arrays import Mask, sample

_WINDOWS = ((3, 3, 3), (4, 4, 1), (2, 2, 5))
_HALO = 2
_DOUBT_BEGINS, _DOUBT_IS_FULL = 1e-2, 5e-4  # chances, under noise alone
_SLAB_VOXELS = 2**19


def _disagreement(
    pull: NDArray[np.float32], size: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Return the squared sum of the pulls in each window, per voxel of the window."""
    mean = ndimage.uniform_filter(pull, (*size, 1), mode="constant")
    return np.einsum("...k,...k", mean, mean) * np.float32(size.prod())


def doubt_in_prior(pull: NDArray[np.float16], tissue: Mask) -> NDArray[np.float16]:
    """Return, from 0 to 1, how surely the prior misleads in a window around each voxel.

    Parameters
    ----------
    pull : ndarray, shape (x, y, z, parameters) or (x, y, parameters)
        The part of each voxel's residual that its parameters could explain, in units
        of the noise; 0 outside ``tissue``.
    tissue : ndarray of bool
    """
    inside = np.atleast_3d(tissue)
    doubt = np.zeros(inside.shape, np.float16)
    pull = pull.reshape(*inside.shape, -1)
    middle, begins, full = chi2.isf(
        [0.5, _DOUBT_BEGINS, _DOUBT_IS_FULL], pull.shape[-1]
    )
    rows = max(32, _SLAB_VOXELS // inside[0].size)
    for start in range(0, len(inside), rows):
        slab = np.s_[max(start - _HALO, 0) : start + rows + _HALO]
        if not inside[slab].any():
            continue
        pulls, some = pull[slab].astype(np.float32), sample(inside[slab], 20_000)
        for window in _WINDOWS:
            size = np.minimum(window, pulls.shape[:-1])
            statistic = _disagreement(pulls, size)
            # Noise that neighbours share raises the statistic everywhere.
            statistic /= max(1, 1.3 * np.median(statistic[some]) / middle)
            worst = ndimage.maximum_filter(statistic, size, origin=size % 2 - 1)
            share = ((worst - begins) / (full - begins)).clip(0, 1) * inside[slab]
            doubt[slab] = np.maximum(doubt[slab], share)
    return doubt.reshape(tissue.shape)
