"""Finding regions that the learned prior pulls away from their data.

One voxel of a small lesion can pass for a noisy voxel of the tissue around it, and the
prior then gives it that tissue's values. Noise does not push neighbours the same way,
so their residuals together give the lesion away.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.stats import chi2

from dipy_nlc.noise.voxels import Mask, sample

_WINDOWS = ((3, 3, 3), (4, 4, 1), (2, 2, 5))
_RARE = 3e-3
_SLAB_VOXELS = 2**19


def _disagreement(
    pull: NDArray[np.float16], window: tuple[int, ...]
) -> NDArray[np.float32]:
    """Return the squared sum of the pulls in each window, per voxel of the window."""
    size = np.minimum(window, pull.shape[:-1])
    mean = ndimage.uniform_filter(pull.astype(np.float32), (*size, 1), mode="constant")
    return np.einsum("...k,...k", mean, mean) * np.float32(size.prod())


def misled_regions(pull: NDArray[np.float16], tissue: Mask) -> Mask:
    """Mark the windows in which the prior pulls all voxels the same way.

    Parameters
    ----------
    pull : ndarray, shape (x, y, z, parameters) or (x, y, parameters)
        The part of each voxel's residual that its parameters could explain, in units
        of the noise; 0 outside ``tissue``.
    tissue : ndarray of bool
    """
    found = np.zeros(tissue.shape, bool)
    image, inside, marks = (np.atleast_3d(a) for a in (pull[..., 0], tissue, found))
    pull = pull.reshape(*image.shape, -1)
    freedom = pull.shape[-1]
    rows = max(16, _SLAB_VOXELS // image[0].size)
    for start in range(0, len(image), rows):
        first = max(start - 2, 0)
        slab = np.s_[first : start + rows + 2]
        if not inside[slab].any():
            continue
        for window in _WINDOWS:
            statistic = _disagreement(pull[slab], window)
            # Noise that neighbours share raises the statistic everywhere.
            usual = np.median(statistic[sample(inside[slab], 20_000)]) / chi2.median(
                freedom
            )
            centres = statistic > max(1, 1.5 * usual) * chi2.isf(_RARE, freedom)
            size = np.minimum(window, centres.shape)
            marks[slab] |= ndimage.maximum_filter(centres, size, origin=size % 2 - 1)
    return found & tissue
