"""Gradient tables that keep their exact b-values."""

import numpy as np
from dipy.core.gradients import GradientTable, gradient_table
from numpy.typing import ArrayLike


def trace_gradient_table(bvals: ArrayLike) -> GradientTable:
    """Build a DIPY gradient table for data without diffusion directions.

    Every b-value is kept as given, whereas DIPY's ``gradient_table`` sets low
    b-values to 0 when their vectors are zero. The vectors are placeholders, so the
    table must not go to a directional model.

    Parameters
    ----------
    bvals : array_like, shape (volumes,)
        The b-values, in s/mm².

    Returns
    -------
    GradientTable
        A table whose ``b0s_mask`` marks only b = 0.
    """
    bvals = np.asarray(bvals, dtype=float)
    if bvals.ndim != 1 or not bvals.size:
        raise ValueError(f"b-values must be one list of numbers, not {bvals.shape}.")
    if not np.all(np.isfinite(bvals) & (bvals >= 0)):
        raise ValueError("b-values must be finite and not negative.")
    bvecs = np.tile([1.0, 0.0, 0.0], (bvals.size, 1))
    return gradient_table(bvals, bvecs=bvecs, b0_threshold=0)
