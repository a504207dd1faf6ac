"""A scan's voxels, in the order and the units that the estimators take."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.likelihood.moments import MOST_COILS
from dipy_nlc.noise.body import above_floor
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst.status import Status
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import Index, Mask, sample

# In units of a voxel's own signal. Beyond these, float32 no longer resolves the loss.
_SIGMA_RANGE = (1e-5, 1e2)
_LARGEST_SIGNAL = 1e3
_NOMINAL_SIGMA = 1e-3
_TYPICAL_VOXELS = 10_000


def assumed_noise(noise: NoiseEstimate, loss: str) -> NoiseEstimate:
    """Return the noise as a loss sees it: with one coil, or with no floor."""
    if loss == "mse":
        return replace(noise, has_floor=False)
    return replace(noise, base_n_coils=1.0) if loss == "rician" else noise


class VoxelReader:
    """Reads batches of voxels, with their noise, from measurements.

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
        self.tissue = above_floor(data, bvals, noise) & mask
        self.noise_known = not np.isnan(noise.base_sigma).all()
        self.loss = loss if self.noise_known else "mse"
        if self.loss != "mse" and not noise.has_floor:
            self.loss = "gaussian"
        # Ranking repeats by their values makes every volume order give the same sums.
        glimpse = np.nan_to_num(data[sample(mask, 1000)], posinf=0, neginf=0)
        self._order = np.lexsort((glimpse.sum(0, dtype=float), groups))
        self._low = Acquisition(bvals[self._order]).unweighted
        tissue = self.tissue if self.tissue.any() else mask
        units = self._values(sample(tissue, _TYPICAL_VOXELS))[1]
        self._typical = np.median(units[units > 0]) if (units > 0).any() else 1.0
        self._assumed = assumed_noise(noise, loss)
        factors = self._assumed.factors()
        self._factors = None if factors is None else factors[:, self._order, None]

    def _values(self, index: Index) -> tuple[NDArray[Any], NDArray[Any], Mask]:
        """Return (volumes, voxels), each voxel's unit, and which are finite."""
        values = self.data[index].T[self._order].astype(float)
        finite = np.isfinite(values).all(0)
        values[:, ~finite] = 0
        values[(values == 0) & values.any(0)] = self.noise.zero_level
        return values, np.maximum(values[self._low].mean(0), values.mean(0)), finite

    def read(self, index: Index) -> tuple[Voxels, Index, NDArray[Any], NDArray[Any]]:
        """Return the voxels that can be fitted, where they are, and their units.

        The last value is the status of every voxel at ``index``.
        """
        values, unit, finite = self._values(index)
        sound = unit > 0
        status = np.select(
            [~finite, ~sound, ~self.tissue[index]],
            [Status.BAD_DATA, Status.NO_SIGNAL, Status.AT_FLOOR],
        )
        index, unit = tuple(axis[sound] for axis in index), unit[sound]
        signals = np.clip(values[:, sound] / unit, -_LARGEST_SIGNAL, _LARGEST_SIGNAL)
        sigma, n_coils = self._levels(index, unit)
        voxels = Voxels.measured(
            _tensor(signals),
            _tensor(np.clip(sigma, *_SIGMA_RANGE)),
            None if n_coils is None or not len(unit) else _tensor(n_coils),
            _tensor(np.log(unit / self._typical).clip(-4, 4)[None]),
        )
        return voxels, index, unit, status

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

    def tissue_sample(self, size: int) -> Voxels:
        """Return at most ``size`` voxels of tissue, or of the mask if it has none."""
        voxels = self.read(sample(self.tissue, size))[0]
        return voxels if len(voxels) else self.read(sample(self.mask, size))[0]


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32, order="C"))
