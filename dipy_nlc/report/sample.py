"""A bounded sample of a fit's voxels, with what was measured and what was expected."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.arrays import sample
from dipy_nlc.reconst.status import Status

SAMPLE_VOXELS = 5000
DIFFUSIVITIES = ("D", "adc", "md")


@dataclass(frozen=True)
class VoxelSample:
    """Fitted voxels, from tissue where there is any.

    Attributes
    ----------
    fit : NLCFit, shape (voxels,)
        Their fit.
    measured, expected : ndarray, shape (voxels, volumes)
        The data, and the mean magnitude that the fit and its noise imply.
    """

    fit: Any
    measured: NDArray[np.float64]
    expected: NDArray[np.float64]

    @property
    def s0(self) -> NDArray[np.float32]:
        """The noise-free signal at b = 0, shape (voxels,)."""
        return getattr(self.fit, self.fit.names[0])


def diffusivity_name(fit: Any) -> str:
    """Return the name of a fit's main diffusivity."""
    return next(name for name in DIFFUSIVITIES if name in fit.names)


def sample_voxels(fit: Any, data: NDArray[np.float32]) -> VoxelSample:
    """Return the same sample of a fit's voxels at every call."""
    fitted = fit.mask & np.isfinite(fit.residual)
    if not fitted.any():
        raise ValueError("No voxel in the mask has data that can be fitted.")
    tissue = fitted & (fit.status & int(Status.AT_FLOOR) == 0)
    index = sample(tissue if tissue.any() else fitted, SAMPLE_VOXELS)
    part = fit[index]
    expected = part.predict()
    if fit.model.loss != "mse":
        noise = part.noise
        if fit.model.loss == "rician":
            noise = replace(noise, base_n_coils=1.0)
        expected = noise.expected_magnitude(expected)
    return VoxelSample(part, data[index].astype(float), np.asarray(expected, float))
