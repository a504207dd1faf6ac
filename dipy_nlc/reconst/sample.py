"""A bounded sample of a fit's voxels, with what was measured and what was expected."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.reconst.reader import assumed_noise
from dipy_nlc.reconst.status import Status
from dipy_nlc.scan.arrays import sample

SAMPLE_VOXELS = 10_000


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


def sample_voxels(
    fit: Any, data: NDArray[Any], without: Status = Status.AT_FLOOR
) -> VoxelSample:
    """Return the same sample of a fit's voxels at every call.

    Those with the flags ``without`` are left out, unless all have them.
    """
    fitted = fit.mask & np.isfinite(fit.residual)
    if not fitted.any():
        raise ValueError("No voxel in the mask has data that can be fitted.")
    tissue = fitted & (fit.status & int(without) == 0)
    index = sample(tissue if tissue.any() else fitted, SAMPLE_VOXELS)
    part = fit[index]
    expected = assumed_noise(part.noise, fit.settings.loss).expected_magnitude(
        part.predict()
    )
    measured = data[index].astype(float)
    measured[measured == 0] = part.noise.zero_level
    return VoxelSample(part, measured, np.asarray(expected, float))
