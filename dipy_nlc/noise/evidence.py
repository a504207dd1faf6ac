"""A series, with each measurement of its noise made when it is first needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.noise.air import Air, find_air, is_flat, read_region
from dipy_nlc.noise.cells import Cells, Patches, cut_boxes, cut_runs
from dipy_nlc.noise.law import Floats, floor_mean
from dipy_nlc.noise.tissue import find_averaging
from dipy_nlc.noise.voxels import Mask, sample, usable

_QUICK_SAMPLES = 60_000
_QUICK_VOXELS = 5000
_LIST_WIDTH = 5  # of the window in which air is sought
_LEAST_LIST = 1000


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

    @cached_property
    def image(self) -> NDArray[Any] | None:
        """The data as (x, y, z, volumes), unless it is a list of voxels."""
        shape = self.data.shape
        return self.data.reshape(*shape[:2], -1, shape[-1]) if len(shape) > 2 else None

    @cached_property
    def air(self) -> Air | None:
        """The user's region or the air that was found, with its law."""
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
        floor = self.air.sigma * floor_mean(self.air.n_coils) if self.air else 0
        boxes = None
        if self.image is not None and self.bvals is not None:
            boxes = cut_boxes(self.image, self.bvals, float(floor))
        return boxes or (None if self.air else cut_runs(self.data))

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

    @property
    def has_floor(self) -> bool:
        """Whether these are magnitudes, which only interpolation takes below 0."""
        if self.air is not None:
            return bool(
                (self.data[sample(self.air.mask, _QUICK_VOXELS)] < 0).mean() < 0.1
            )
        if self._glimpse is None:
            return True
        values = self._glimpse.values.reshape(-1, self.data.shape[-1])
        peaks = values.max(1)
        bright = np.quantile(peaks, 0.95)
        real_air = (values < -1e-3 * bright).mean() > 0.1
        return not (real_air or (values[peaks >= 0.2 * bright] < 0).any())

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
