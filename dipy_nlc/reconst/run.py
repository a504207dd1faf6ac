"""One estimator's pass over one scan, in batches of bounded size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.methods import (
    Autoencoder,
    Estimate,
    MaximumLikelihood,
    Variational,
)
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.noise.voxels import Index, Mask, batches
from dipy_nlc.reconst.findings import misled_regions
from dipy_nlc.reconst.fit import Maps
from dipy_nlc.reconst.scan import Scan
from dipy_nlc.reconst.status import Status

TRAINING_VOXELS = 40_000
_SCATTER_VOXELS = 3000


class Run:
    """A scan, and the estimator that fits it, which the run changes.

    The options are those of ``NLCModel``.
    """

    def __init__(
        self,
        scan: Scan,
        estimator: MaximumLikelihood,
        *,
        robust: bool,
        refine: bool,
        progress: bool,
    ) -> None:
        self._scan, self._estimator = scan, estimator
        self._refine, self._progress = refine, progress
        self._batch = batch_voxels(estimator.device, scan.data.shape[-1])
        self._scatter = None
        if robust and len(voxels := scan.tissue_sample(_SCATTER_VOXELS)):
            self._scatter = Scatter.learn(
                estimator.equation, voxels.to(estimator.device)
            )

    def tissue_sample(self, size: int) -> list[Weighed]:
        """Return batches of at most ``size`` tissue voxels, weighed for scatter."""
        voxels = self._scan.tissue_sample(size).to(self._estimator.device)
        return [
            self._estimator.weigh(voxels[start : start + self._batch], self._scatter)
            for start in range(0, len(voxels), self._batch)
        ]

    def prepare(self, *, train: bool) -> NDArray[Any]:
        """Train the network if asked, fit the prior, and return the training loss."""
        estimator, history = self._estimator, np.empty(0, np.float32)
        adapt = isinstance(estimator, Variational) and self._refine
        if not isinstance(estimator, Autoencoder) or not (train or adapt):
            return history
        weighed = self.tissue_sample(TRAINING_VOXELS)
        if weighed and train:
            voxels = Voxels.join([batch.voxels for batch in weighed])
            history = estimator.learn(voxels, progress=self._progress).cpu().numpy()
        if isinstance(estimator, Variational) and adapt:
            estimator.adapt(weighed)
        return history

    def maps(self) -> Maps:
        """Fit every voxel of the scan's mask."""
        scan, estimator = self._scan, self._estimator
        equation = estimator.equation
        maps = Maps.blank(scan.mask, len(equation.centre), len(equation.names))
        prior = estimator.prior if isinstance(estimator, Variational) else None
        can_mislead = prior is not None and self._refine and prior.learned.any()
        if prior is None or not can_mislead or scan.mask.ndim not in (2, 3):
            for _ in self._fill(maps, scan.mask):
                pass
            return maps
        pull = np.zeros(
            (*scan.mask.shape, min(maps.params.shape[-1], scan.data.shape[-1])),
            np.float16,
        )
        for index, estimate in self._fill(maps, scan.mask):
            pull[index] = (
                estimate.pull.clamp(-5, 5).T.cpu().numpy() * scan.tissue[index][:, None]
            )
        misled = misled_regions(pull, scan.tissue)
        prior.learned[:] = False
        for index, _ in self._fill(maps, misled):
            maps.status[index] |= int(Status.UNLIKE_SCAN)
        return maps

    def _fill(self, maps: Maps, mask: Mask) -> Iterator[tuple[Index, Estimate]]:
        """Fit a mask's voxels into the maps, yielding each batch when it is stored."""
        scan, estimator = self._scan, self._estimator
        options = {
            "unit": "voxel",
            "leave": False,
            "delay": 1,
            "disable": not self._progress,
        }
        with tqdm(total=np.count_nonzero(mask), desc="Fitting", **options) as bar:
            for index in batches(mask, self._batch):
                voxels, fitted, unit, maps.status[index] = scan.read(index)
                bar.update(len(index[0]))
                if not len(voxels):
                    continue
                voxels = voxels.to(estimator.device)
                if isinstance(estimator, Autoencoder) and not self._refine:
                    estimate = estimator.raw_estimate(voxels)
                else:
                    tissue = torch.from_numpy(scan.tissue[fitted]).to(estimator.device)
                    estimate = estimator.estimate(voxels, self._scatter, tissue)
                maps.store(fitted, unit, estimate, estimator.equation.names)
                yield fitted, estimate
