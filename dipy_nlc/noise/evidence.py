"""A series, with each measurement of its noise made when it is first needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.arrays import Floats, Mask, sample, usable
from dipy_nlc.noise.air import Air, find_air, is_flat, read_region
from dipy_nlc.noise.cells import Cells, Patches, cut_boxes, cut_runs
from dipy_nlc.noise.law import floor_mean
from dipy_nlc.noise.tissue import find_averaging

_QUICK_SAMPLES = 60_000
_QUICK_VOXELS = 5000
_LIST_WIDTH = 5  # of the window in which air is sought
_LEAST_LIST = 1000
_AIR_AGREES = 0.88


@dataclass(frozen=True)
class Evidence:
    """What a series shows of its noise.

    Attributes
    ----------
    data : ndarray, shape (..., volumes)
        With at least one spatial axis.
    bvals : ndarray, shape (volumes,), or None
    bvecs : ndarray, shape (volumes, 3)
    region : ndarray of bool, or None
        Where the user says that there is only noise.
    """

    data: NDArray[Any]
    bvals: Floats | None
    bvecs: Floats
    region: Mask | None

    def by_volume(self, ratio: Floats | None) -> Floats:
        """Return a variance ratio for every volume, where None means all alike."""
        return np.ones(self.data.shape[-1]) if ratio is None else ratio

    @cached_property
    def image(self) -> NDArray[Any] | None:
        """The data as (x, y, z, volumes), unless it is a list of voxels."""
        shape = self.data.shape
        return self.data.reshape(*shape[:2], -1, shape[-1]) if len(shape) > 2 else None

    @cached_property
    def air(self) -> Air | None:
        """The user's region or the air that was found, with its law."""
        air = self._seeming_air
        if air is None or air.smoothed or self.region is not None or not self.patches:
            return air
        # Dark tissue that hardly decays looks like air, but with too high a sigma.
        ratio = self.by_volume(air.variance_ratio)
        in_tissue = self.cells.sigma_of(self.cells.spread(ratio), air.n_coils, ratio)
        return air if np.quantile(in_tissue, 0.75) > _AIR_AGREES * air.sigma else None

    @cached_property
    def _seeming_air(self) -> Air | None:
        if self.region is not None:
            values = self.data[sample(self.region, _QUICK_VOXELS)].astype(float)
            values = values[usable(values)]
            if len(values) and not is_flat(values, self.bvals):
                raise ValueError(
                    "The noise mask contradicts the data: its signal changes between "
                    "volumes, so it holds tissue or a ghost."
                )
            return read_region(self.data, self.region, self.bvals)
        image = self.image
        if image is None:
            if len(self.data) < _LEAST_LIST:
                return None
            # A list taken from an image keeps its air in long runs.
            rows = len(self.data) // _LIST_WIDTH
            image = self.data[: rows * _LIST_WIDTH].reshape(rows, _LIST_WIDTH, 1, -1)
        if (air := find_air(image, self.bvals)) is None:
            return None
        mask = np.zeros(self.data.shape[:-1], bool)
        mask.reshape(-1)[: air.mask.size] = air.mask.ravel()
        return replace(air, mask=mask)

    @cached_property
    def patches(self) -> Patches | None:
        """Samples of the tissue, unless there are too few volumes to judge them."""
        if self.data.shape[-1] < 3:
            return None
        air = self._seeming_air
        floor = air.sigma * floor_mean(air.n_coils) if air else 0
        boxes = None
        if self.image is not None and self.bvals is not None:
            boxes = cut_boxes(self.image, self.bvals, float(floor))
        return boxes or (None if air else cut_runs(self.data))

    @cached_property
    def cells(self) -> Cells:
        """The scatter in ``patches``."""
        assert self.patches is not None
        return Cells.measure(self.patches.values, self.bvals, self.bvecs)

    @cached_property
    def averaging(self) -> Floats | None:
        """Each volume's variance over a single acquisition's, if some are lower."""
        if self.air is not None:
            return self.air.variance_ratio
        if self.patches is None or self.bvals is None or not self.cells.complete:
            return None
        return find_averaging(self.cells, self.bvals)

    @cached_property
    def _glimpse(self) -> Patches | None:
        return cut_runs(self.data, _QUICK_SAMPLES)

    @cached_property
    def _negative_shares(self) -> tuple[float, float]:
        """The share of plainly negative samples, and of any in bright voxels."""
        if self._glimpse is None:
            return 0.0, 0.0
        values = self._glimpse.values.reshape(-1, self.data.shape[-1])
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
        """Whether air shows a floor, or else nothing suggests that there is none."""
        if self.air is not None:
            return True
        return not (self.is_real_valued or self._negative_shares[1])

    def sigmas_shown(self) -> Floats:
        """Return a low and a high reading of sigma from a quick look, or none."""
        glimpse = self._glimpse
        if glimpse is None or self.data.shape[-1] < 5 or len(glimpse.values) < 2:
            return np.empty(0)
        cells = Cells.measure(glimpse.values, self.bvals, self.bvecs)
        by_volume = cells.variance / cells.mixing.sum(0)
        measured = np.sqrt(by_volume[:, cells.freedom > 0.2 * cells.voxels])
        low, high = np.quantile(measured, [0.2, 0.8])
        return np.array([low if cells.complete else low / 10, high])
