"""Grouping volumes by their b-values."""

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.arrays import Floats, Mask


def lowest_b(bvals: Floats) -> Mask:
    """Mark the volumes with the least diffusion weighting."""
    return bvals <= bvals.min() + 0.02 * np.ptp(bvals)


def shells(bvals: Floats) -> NDArray[np.intp]:
    """Rank the volumes by b, with one rank for values within 3% or 0.5 s/mm²."""
    starts = [bvals.min()]
    for b in np.unique(bvals):
        if b - starts[-1] > max(0.03 * b, 0.5):
            starts.append(b)
    return np.searchsorted(starts, bvals, side="right") - 1
