"""What is known of a scan's noise."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.arrays import Floats
from dipy_nlc.noise.law import averaged_law, magnitude_mean


@dataclass(frozen=True, eq=False)
class NoiseEstimate:
    """The noise level and coil count of a scan, and where they came from.

    Attributes
    ----------
    base_sigma : float or ndarray of the data's spatial shape
        The standard deviation of one real channel of one coil in a single acquisition,
        in image units, as DIPY's denoisers expect it. NaN where nothing reveals it.
    base_n_coils : float or ndarray of the data's spatial shape
        The effective number of coils in a single acquisition.
    source : str
        The evidence for sigma: "user", "noise scan", "noise mask", "air", "air and
        tissue", "tissue" or "none".
    variance_ratio : ndarray, shape (volumes,), or None
        Each volume's variance over that of a single acquisition: 1/4 for a mean of
        four magnitude images. None if all volumes are alike.
    has_floor : bool
        False for real-valued data, whose noise is Gaussian.
    air_mask : ndarray of bool, or None
        The voxels that were taken for pure noise.
    volume_factors : ndarray, shape (2, volumes), or None
        Factors on sigma and on the coil count, where the user gave them by volume.
    """

    base_sigma: float | Floats
    base_n_coils: float | Floats
    source: str
    variance_ratio: Floats | None = None
    has_floor: bool = True
    air_mask: NDArray[np.bool_] | None = field(default=None, repr=False)
    volume_factors: Floats | None = field(default=None, repr=False)

    def factors(self) -> Floats | None:
        """Return each volume's factors on sigma and the coil count, as (2, volumes)."""
        if self.variance_ratio is None:
            return self.volume_factors
        if not self.has_floor:
            ratio = self.variance_ratio
            return np.stack([np.sqrt(ratio), np.ones_like(ratio)])
        return averaged_law(float(np.mean(self.base_n_coils)), self.variance_ratio)

    def _by_volume(self, base: float | Floats, row: int) -> float | Floats:
        factors = self.factors()
        if factors is None or np.all(factors[row] == 1):
            return np.asarray(base)[..., None] if np.ndim(base) else float(base)
        return np.asarray(base, np.float32)[..., None] * factors[row].astype(np.float32)

    @property
    def sigma(self) -> float | Floats:
        """The likelihood's sigma, in image units; it broadcasts against the data."""
        return self._by_volume(self.base_sigma, 0)

    @property
    def n_coils(self) -> float | Floats:
        """The likelihood's coil count; it broadcasts against the data."""
        return self._by_volume(self.base_n_coils, 1)

    @property
    def floor(self) -> float | Floats:
        """The root mean square of pure noise, sigma √(2N), in image units."""
        return self.base_sigma * (2 * self.base_n_coils) ** 0.5 * self.has_floor

    def single_acquisition(self) -> tuple[Floats, Floats]:
        """Return the sigma and coil count that set the mean, which averaging keeps."""
        plain = replace(self, variance_ratio=None)
        return np.asarray(plain.sigma), np.asarray(plain.n_coils)

    def expected_magnitude(self, signal: Floats) -> Floats:
        """Return the mean measurement of noise-free signals (..., volumes)."""
        if not self.has_floor or np.isnan(self.base_sigma).all():
            return np.asarray(signal)
        sigma, n_coils = self.single_acquisition()
        return sigma * magnitude_mean(signal / sigma, n_coils)

    def for_data(self, shape: tuple[int, ...]) -> "NoiseEstimate":
        """Return the estimate for data of this shape, or refuse if it does not fit."""
        maps = {np.shape(self.base_sigma), np.shape(self.base_n_coils)} - {()}
        factors = self.factors()
        if maps - {shape[:-1]} or (
            factors is not None and factors.shape[1] != shape[-1]
        ):
            raise ValueError("The noise estimate belongs to data of another shape.")
        own_air = self.air_mask is None or self.air_mask.shape == shape[:-1]
        return self if own_air else replace(self, air_mask=None)

    def __getitem__(self, index: Any) -> "NoiseEstimate":
        """Return the estimate for the voxels at a spatial index."""
        maps: dict[str, Any] = {
            name: getattr(self, name)[index]
            for name in ("base_sigma", "base_n_coils", "air_mask")
            if np.ndim(getattr(self, name))
        }
        return replace(self, **maps)
