"""One estimator's pass over one scan, in batches of bounded size."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.estimator import Estimate, Estimator
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.models.description import SignalModel
from dipy_nlc.reconst.findings import doubt_in_prior
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.scan.arrays import Index, Mask, batches

TRAINING_VOXELS = 40_000
_SCATTER_VOXELS = 3000


def with_robust_weights(reader: VoxelReader, estimator: Estimator) -> Estimator:
    """Return the estimator with the scatter that this scan shows."""
    voxels = reader.tissue_sample(_SCATTER_VOXELS).to(estimator.device)
    scatter = Scatter.learn(estimator.equation, voxels) if len(voxels) else None
    return replace(estimator, scatter=scatter)


def weighed_sample(
    reader: VoxelReader, estimator: Estimator, size: int
) -> Weighed | None:
    """Return at most ``size`` tissue voxels, weighed for scatter, or None."""
    voxels = reader.tissue_sample(size).to(estimator.device)
    batch = batch_voxels(estimator.device, reader.volumes)
    weighed = [
        estimator.weigh(voxels[start : start + batch])
        for start in range(0, len(voxels), batch)
    ]
    return Weighed.join(weighed) if weighed else None


def fit_voxels(
    reader: VoxelReader, estimator: Estimator, model: SignalModel, *, progress: bool
) -> Maps:
    """Fit every voxel of the scan's mask."""
    equation, prior, mask = estimator.equation, estimator.prior, reader.mask
    count = len(equation.constrain(equation.centre))
    maps = Maps.blank(mask, count, model)
    watched = prior and prior.learned and not estimator.solver and mask.ndim in (2, 3)
    size = min(count, reader.volumes) if watched else 0
    residuals = np.zeros((*mask.shape, size), np.float16)
    for index, unit, estimate in _estimates(reader, estimator, mask, maps, progress):
        maps.store(index, unit, estimate, model, reader.volumes)
        if watched:
            own = estimate.standardised_residuals.clamp(-5, 5).T.cpu().numpy()
            residuals[index] = own * reader.tissue[index][:, None]
    if prior and watched:
        doubt = doubt_in_prior(residuals, reader.tissue)
        prior = copy.deepcopy(prior)
        prior.set_aside()
        broad = replace(estimator, prior=prior)
        for index, unit, estimate in _estimates(
            reader, broad, doubt > 0, maps, progress
        ):
            maps.blend(index, unit, estimate, doubt[index].astype(np.float32))
    return maps


def _estimates(
    reader: VoxelReader, estimator: Estimator, mask: Mask, maps: Maps, progress: bool
) -> Iterator[tuple[Index, NDArray[Any], Estimate]]:
    """Yield the index, unit and results of each batch, and mark bad voxels."""
    total, device = np.count_nonzero(mask), estimator.device
    options: dict[str, Any] = {"leave": False, "delay": 1, "disable": not progress}
    with tqdm(total=total, desc="Fitting", unit="voxel", **options) as bar:
        for index in batches(mask, batch_voxels(device, reader.volumes)):
            voxels, fitted, unit, status = reader.read(index)
            maps.status[index] |= status.astype(np.uint16)
            bar.update(len(status))
            if len(voxels):
                tissue = torch.from_numpy(reader.tissue[fitted]).to(device)
                yield fitted, unit, estimator.estimate(voxels.to(device), tissue)
