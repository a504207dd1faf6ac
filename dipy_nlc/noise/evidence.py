"""A scan's sample, with each measurement of its tissue made when first needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dipy_nlc.noise.profile import Profile
from dipy_nlc.noise.residuals import Residuals, measure_residuals
from dipy_nlc.noise.slices import Slices
from dipy_nlc.noise.tissue import TissueFit, fit_profile
from dipy_nlc.scan.arrays import Floats

_MOST_NEGATIVE = 0.05


@dataclass(frozen=True)
class Evidence:
    """Slices, their (volumes, 3) b-vectors, and the coil count if it is given."""

    slices: Slices
    bvecs: Floats
    n_coils: float | None = None

    @cached_property
    def residuals(self) -> Residuals | None:
        """The scatter of all voxels."""
        return measure_residuals(self.slices, self.bvecs, self.slices.valid)

    @cached_property
    def is_real_valued(self) -> bool:
        """Whether the darkest samples are negative more often than magnitudes are.

        Interpolation makes about one in a hundred magnitudes of pure noise negative.
        """
        slices = self.slices
        if slices.values.min(initial=0) == 0:
            return False
        darkest = slices.values[..., slices.totals.argmin()][slices.valid]
        # The other volumes choose the voxels, so as not to select their noise.
        others = slices.values[slices.valid].sum(-1) - darkest
        dark = darkest[others <= np.quantile(others, 0.1)]
        return bool(np.mean(dark < 0) > _MOST_NEGATIVE)

    @property
    def _assumed_coils(self) -> float | None:
        """The given N or 1, or None for Gaussian noise."""
        return None if self.is_real_valued else self.n_coils or 1.0

    @cached_property
    def tissue(self) -> TissueFit | None:
        """The averaging and the coil count that the scatter alone suggests, if any."""
        if self.residuals is None or not self.residuals.complete:
            return None
        fixed = self._assumed_coils is None or self.n_coils is not None
        shell = self.slices.shell
        return fit_profile(self.residuals, shell, self._assumed_coils, fixed=fixed)

    @property
    def profile(self) -> Profile:
        """That of ``tissue``, or else the plainest."""
        ones = np.ones(len(self.bvecs))
        plain = Profile(self._assumed_coils, ones, ones)
        return self.tissue.profile if self.tissue else plain
