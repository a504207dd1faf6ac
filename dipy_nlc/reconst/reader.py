"""A scan's voxels, in the order and the units that the estimators take."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.likelihood.moments import MOST_COILS
from dipy_nlc.noise.body import above_floor, body_mask
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst.status import Status
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import Index, Mask, sample

# In units of a voxel's own signal. Beyond these, float32 no longer resolves the loss.
_SIGMA_RANGE = (1e-5, 1e2)
_LARGEST_SIGNAL = 1e3
_NOMINAL_SIGMA = 1e-3
_TYPICAL_VOXELS = 10_000
# A region spans three slices where it can,
# so that a dropout in one of them is not shared.
_REGION_IN_VOLUME = list(product((-3, 0, 3), (-3, 0, 3), (-1, 0, 1)))
_REGION_IN_SLICE = list(product(range(-4, 5, 2), range(-4, 5, 2), (0,)))
_FEWEST_IN_REGION = 6


def assumed_noise(noise: NoiseEstimate, loss: str) -> NoiseEstimate:
    """Return the noise as a loss sees it: with one coil, or with no floor."""
    if loss == "mse":
        return replace(noise, has_floor=False)
    return replace(noise, base_n_coils=1.0) if loss == "rician" else noise


@dataclass(frozen=True)
class Batch:
    """Voxels that can be fitted, where they are, and each one's unit of signal."""

    voxels: Voxels
    index: Index
    unit: NDArray[Any]


class VoxelReader:
    """Reads batches of voxels, with their noise, from measurements.

    Nothing but ``mask`` depends on the mask, so that it changes no voxel's value.

    Parameters
    ----------
    data : ndarray, shape (..., volumes)
        With at least one spatial axis.
    mask : ndarray of bool
        The voxels to fit.
    noise : NoiseEstimate
    bvals : ndarray, shape (volumes,)
    groups : ndarray of int, shape (volumes,)
        The rank of each volume's measurement, equal for repeats.
    loss : {"nlc", "rician", "mse"}

    Attributes
    ----------
    tissue, body : ndarray of bool
        The voxels whose own signal clears the floor, and those that a fit learns from.
    order : ndarray of int, shape (volumes,)
        The order in which batches hold the volumes.
    loss : str
        The one that the noise allows.
    """

    def __init__(
        self,
        data: NDArray[Any],
        mask: Mask,
        noise: NoiseEstimate,
        bvals: NDArray[np.floating],
        groups: NDArray[np.intp],
        loss: str,
    ) -> None:
        self.data, self.mask, self.noise, self.volumes = data, mask, noise, len(bvals)
        self.is_image = mask.ndim in (2, 3) and np.sum(np.array(mask.shape) > 1) > 1
        self.body = self.tissue = above_floor(data, bvals, noise)
        if self.is_image:
            self.body = body_mask(data, bvals, noise)
        self._teachers = self.body & self.tissue
        if not self._teachers.any():
            self.body = self._teachers = mask
        self.noise_known = not np.isnan(noise.base_sigma).all()
        self.loss = loss if self.noise_known else "mse"
        if self.loss != "mse" and not noise.has_floor:
            self.loss = "gaussian"
        # Ranking repeats by their values makes every volume order give the same sums.
        glimpse = np.nan_to_num(data[sample(self._teachers, 1000)], posinf=0, neginf=0)
        self.order = np.lexsort((glimpse.sum(0, dtype=float), groups))
        self.acquisition = Acquisition(bvals[self.order])
        units = self._values(sample(self._teachers, _TYPICAL_VOXELS))[1]
        self._typical = np.median(units[units > 0]) if (units > 0).any() else 1.0
        self._assumed = assumed_noise(noise, loss)
        factors = self._assumed.factors()
        self._factors = None if factors is None else factors[:, self.order, None]

    def _values(self, index: Index) -> tuple[NDArray[Any], NDArray[Any], Mask]:
        """Return (volumes, voxels), each voxel's unit, and which are finite."""
        values = self.data[index].T[self.order].astype(float)
        finite = np.isfinite(values).all(0)
        values[:, ~finite] = 0
        values[(values == 0) & values.any(0)] = self.noise.zero_level
        low = values[self.acquisition.bright].mean(0)
        return values, np.maximum(low, values.mean(0)), finite

    def read(self, index: Index, status: NDArray[Any] | None = None) -> Batch:
        """Return those voxels that can be fitted, and mark any ``status`` map."""
        values, unit, finite = self._values(index)
        sound = unit > 0
        if status is not None:
            faults = [~finite, ~sound, ~self.tissue[index]]
            bits = np.select(
                faults, [Status.BAD_DATA, Status.NO_SIGNAL, Status.AT_FLOOR]
            )
            status[index] |= (bits * self.mask[index]).astype(status.dtype)
        index, unit = tuple(axis[sound] for axis in index), unit[sound]
        signals = np.clip(values[:, sound] / unit, -_LARGEST_SIGNAL, _LARGEST_SIGNAL)
        return Batch(self._voxels(signals, index, unit), index, unit)

    def _voxels(
        self, signals: NDArray[Any], index: Index, unit: NDArray[Any]
    ) -> Voxels:
        sigma, n_coils = self._levels(index, unit)
        return Voxels.measured(
            _tensor(signals),
            _tensor(np.clip(sigma, *_SIGMA_RANGE)),
            None if n_coils is None or not len(unit) else _tensor(n_coils),
            _tensor(np.log(unit / self._typical).clip(-4, 4)[None]),
        )

    def _levels(self, index: Index, unit: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """Return sigma in the voxels' units, and N, or None for Gaussian noise."""
        if not self.noise_known:
            return np.full((1, len(unit)), _NOMINAL_SIGMA), None
        noise = self._assumed[index]
        sigma = (noise.base_sigma / unit)[None]
        if self.loss == "mse":
            return sigma, None
        n_coils = np.asarray(noise.base_n_coils)
        n_coils = n_coils[None] if n_coils.ndim else n_coils
        if self._factors is not None:
            sigma = sigma * self._factors[0]
            n_coils = np.minimum(n_coils * self._factors[1], MOST_COILS)
        return sigma, n_coils if noise.has_floor else None

    def tissue_sample(self, size: int) -> Index:
        """Return at most ``size`` voxels of the body, or of the mask if it has none."""
        return sample(self._teachers, size)

    def surroundings(self, index: Index, chosen: torch.Tensor) -> Voxels:
        """Return the median decay around some of the voxels at ``index``.

        The voxels of a list all lie in one region. The weights are 0 where too few
        are near.
        """
        index = tuple(axis[chosen.cpu().numpy()] for axis in index)
        places = self._region(index) if self.is_image else self._listed
        values, unit, _ = self._values(tuple(axis.ravel() for axis in places))
        used = (unit > 0) & self._teachers[places].ravel()
        rows = np.vstack([values / np.where(used, unit, 1), unit / self._typical])
        near = _tensor(np.where(used, rows, np.nan)).view(len(rows), *places[0].shape)
        medians = (
            near.nanmedian(-1).values.nan_to_num(1).expand(-1, len(chosen)).numpy()
        )
        regions = self._voxels(medians[:-1], index, medians[-1] * self._typical)
        enough = used.reshape(places[0].shape).sum(-1) >= _FEWEST_IN_REGION
        return replace(regions, weights=regions.weights * _tensor(enough)).to(
            chosen.device
        )

    @cached_property
    def _listed(self) -> Index:
        return tuple(axis[None] for axis in self.tissue_sample(1000))

    def _region(self, index: Index) -> Index:
        """Return the indices, as (voxels, places), of the region around each voxel."""
        shape = self.mask.shape
        is_volume = len(shape) == 3 and shape[2] > 2
        offsets = np.array(
            [
                x
                for x in (_REGION_IN_VOLUME if is_volume else _REGION_IN_SLICE)
                if any(x)
            ]
        )
        # Mirrored at the edges, a region keeps its size and its three slices.
        places = [
            axis[:, None] + step for axis, step in zip(index, offsets.T, strict=False)
        ]
        return tuple(
            (size - 1 - np.abs(size - 1 - np.abs(x))).clip(0)
            for x, size in zip(places, shape, strict=True)
        )


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32, order="C"))
