"""A scan's sample, with each measurement of its tissue made when first needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dipy_nlc.noise.profile import Profile
from dipy_nlc.noise.residuals import Residuals, measure_residuals
from dipy_nlc.noise.slices import Slices
from dipy_nlc.noise.tissue import TissueFit, fit_profile
from dipy_nlc.scan.arrays import Floats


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
    def _negative_shares(self) -> tuple[float, float]:
        """The share of plainly negative samples, and of any in bright voxels."""
        values = self.slices.values[self.slices.valid]
        if values.min(initial=0) == 0:
            return 0.0, 0.0
        peaks = np.abs(values).max(1)
        bright = np.quantile(peaks, 0.95)
        in_tissue = values[peaks >= 0.2 * bright]
        return (values < -1e-3 * bright).mean(), (in_tissue < 0).mean()

    @property
    def is_real_valued(self) -> bool:
        """Whether more samples are negative than interpolating magnitudes explains."""
        overall, in_tissue = self._negative_shares
        return bool(overall > 0.1 or in_tissue > 0.002)

    @property
    def has_floor(self) -> bool:
        """Whether nothing suggests that the floor is absent or has been subtracted."""
        return not (self.is_real_valued or self._negative_shares[1])

    @property
    def _assumed_coils(self) -> float | None:
        """The given N or 1, or None for Gaussian noise."""
        gaussian = self.is_real_valued or not (self.has_floor or self.n_coils)
        return None if gaussian else self.n_coils or 1.0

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
