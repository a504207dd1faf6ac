"""One estimator's pass over one scan, in batches of bounded size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dipy_nlc.arrays import Index, Mask, batches
from dipy_nlc.estimators.autoencoder import Autoencoder
from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.mle import Estimate, MaximumLikelihood
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.variational import Variational
from dipy_nlc.reconst.findings import doubt_in_prior
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.scan import PreparedScan

TRAINING_VOXELS = 40_000
_SCATTER_VOXELS = 3000


class Run:
    """A scan, and the estimator that fits it, which the run changes.

    The options are those of ``NLCModel``.
    """

    def __init__(
        self,
        scan: PreparedScan,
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

    def tissue_sample(self, size: int) -> Weighed | None:
        """Return at most ``size`` tissue voxels, weighed for scatter, or None."""
        voxels = self._scan.tissue_sample(size).to(self._estimator.device)
        weighed = [
            self._estimator.weigh(voxels[start : start + self._batch], self._scatter)
            for start in range(0, len(voxels), self._batch)
        ]
        return Weighed.join(weighed) if weighed else None

    def prepare(self, *, train: bool) -> NDArray[Any]:
        """Train the network if asked, fit the prior, and return the training loss."""
        estimator, history = self._estimator, np.empty(0, np.float32)
        adapt = isinstance(estimator, Variational) and self._refine
        if not isinstance(estimator, Autoencoder) or not (train or adapt):
            return history
        sample = self.tissue_sample(TRAINING_VOXELS)
        if sample and train:
            history = (
                estimator.learn(sample.voxels, progress=self._progress).cpu().numpy()
            )
        if sample and adapt and isinstance(estimator, Variational):
            estimator.adapt(sample)
        return history

    def maps(self) -> Maps:
        """Fit every voxel of the scan's mask."""
        scan, estimator = self._scan, self._estimator
        equation = estimator.equation
        maps = Maps.blank(scan.mask, len(equation.centre), len(equation.names))
        watched = self._misleadable_prior()
        size = min(len(equation.centre), scan.data.shape[-1])
        pull = np.zeros((*scan.mask.shape, size if watched else 0), np.float16)
        for index, unit, estimate in self._estimates(scan.mask, maps):
            maps.store(index, unit, estimate, equation.names)
            if watched:
                pulls = estimate.pull.clamp(-5, 5).T.cpu().numpy()
                pull[index] = pulls * scan.tissue[index][:, None]
        if watched:
            doubt = doubt_in_prior(pull, scan.tissue)
            watched.set_aside()
            for index, unit, estimate in self._estimates(doubt > 0, maps):
                maps.blend(index, unit, estimate, doubt[index].astype(np.float32))
        return maps

    def _misleadable_prior(self) -> TissuePrior | None:
        """Return the prior, if it is a learned one and the voxels have neighbours."""
        estimator = self._estimator
        if not isinstance(estimator, Variational) or not self._refine:
            return None
        is_image = self._scan.mask.ndim in (2, 3)
        return estimator.prior if is_image and estimator.prior.learned else None

    def _estimates(
        self, mask: Mask, maps: Maps
    ) -> Iterator[tuple[Index, NDArray[Any], Estimate]]:
        """Yield the index, unit and results of each batch, and mark bad voxels."""
        scan, estimator = self._scan, self._estimator
        with tqdm(
            total=np.count_nonzero(mask),
            desc="Fitting",
            unit="voxel",
            leave=False,
            delay=1,
            disable=not self._progress,
        ) as bar:
            for index in batches(mask, self._batch):
                voxels, fitted, unit, status = scan.read(index)
                maps.status[index] |= status.astype(np.uint16)
                bar.update(len(status))
                if not len(voxels):
                    continue
                voxels = voxels.to(estimator.device)
                if isinstance(estimator, Autoencoder) and not self._refine:
                    yield fitted, unit, estimator.raw_estimate(voxels)
                else:
                    tissue = torch.from_numpy(scan.tissue[fitted]).to(estimator.device)
                    yield (
                        fitted,
                        unit,
                        estimator.estimate(voxels, self._scatter, tissue),
                    )
