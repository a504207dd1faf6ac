"""One estimator's passes over one scan, in portions of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.backend.plan import plan_for
from dipy_nlc.estimators.estimator import Estimate, Estimator
from dipy_nlc.estimators.lattice import REACH, Lattice
from dipy_nlc.estimators.local_prior import NeighbourNetwork
from dipy_nlc.estimators.neighbours import Neighbourhood
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.noise.correlation import acquired_pixel
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.reconst.tiles import Box, sample_boxes, tiles
from dipy_nlc.scan.arrays import Index, batches

TRAINING_VOXELS = 40_000
_SCATTER_VOXELS = 3000

Results = Iterator[tuple[Index, NDArray[Any], Estimate]]
Advance = Callable[[float], object]  # is told of the voxels that have been done


def with_robust_weights(reader: VoxelReader, estimator: Estimator) -> Estimator:
    """Return the estimator with the scatter that this scan shows."""
    batch = reader.read(reader.tissue_sample(_SCATTER_VOXELS), estimator.device)
    scatter = Scatter.learn(estimator.equation, batch.voxels) if batch else None
    return replace(estimator, scatter=scatter)


def weigh(
    reader: VoxelReader,
    estimator: Estimator,
    index: Index,
    status: NDArray[Any] | None = None,
) -> tuple[Weighed, Index, NDArray[Any]] | None:
    """Return the voxels at ``index`` that can be fitted, their places and units."""
    if not (batch := reader.read(index, estimator.device, status)):
        return None
    around = partial(reader.surroundings, batch.index)
    return estimator.weigh(batch.voxels, around), batch.index, batch.unit


def _portion_voxels(reader: VoxelReader, estimator: Estimator) -> int:
    """Return how many voxels fit in memory with their samples and information."""
    size = len(estimator.equation.centre) - 1
    return plan_for(estimator.device).portion_voxels(3 * reader.volumes + 4 * size**2)


def voxel_by_voxel(
    reader: VoxelReader, estimator: Estimator, maps: Maps, advance: Advance
) -> Results:
    """Yield the places, units and results of the mask's voxels, and mark bad ones."""
    device = estimator.device
    for index in batches(reader.mask, _portion_voxels(reader, estimator)):
        if batch := reader.read(index, device, maps.status):
            tissue = torch.from_numpy(reader.tissue[batch.index]).to(device)
            around = partial(reader.surroundings, batch.index)
            yield (
                batch.index,
                batch.unit,
                estimator.estimate(batch.voxels, around, tissue),
            )
        advance(len(index[0]))


def _pixel(reader: VoxelReader) -> tuple[int, ...]:
    return (*acquired_pixel(reader.noise.correlation), 1)


def _neighbourhood(
    reader: VoxelReader, estimator: Estimator, weighed: Weighed, index: Index
) -> Neighbourhood:
    arrays = np.stack([*index, 0 * index[0]][:3]), reader.body[index]
    places, sources = (torch.from_numpy(x).to(estimator.device) for x in arrays)
    return Neighbourhood(estimator, weighed, Lattice(places, sources, _pixel(reader)))


def learn_neighbours(
    reader: VoxelReader, estimator: Estimator, voxel_size: Sequence[float], seed: int
) -> tuple[NeighbourNetwork, float]:
    """Return ``Neighbourhood.learn`` of a bounded sample of the body."""
    spacing = np.multiply(voxel_size, _pixel(reader)).tolist()
    network = NeighbourNetwork(len(estimator.equation.centre) - 1, spacing, seed)
    network = network.to(estimator.device)
    boxes = sample_boxes(reader.body, _pixel(reader), TRAINING_VOXELS)
    if not (found := weigh(reader, estimator, np.nonzero(boxes))):
        return network, 1.0
    return _neighbourhood(reader, estimator, *found[:2]).learn(network, seed)


def with_neighbours(
    reader: VoxelReader,
    estimator: Estimator,
    maps: Maps,
    advance: Advance,
    network: NeighbourNetwork,
) -> Results:
    """Yield the same as ``voxel_by_voxel``, under the prior that neighbours give."""
    device = estimator.device

    def fit_tile(core: Box, padded: Box) -> Results:
        local = np.nonzero(reader.mask[padded] | reader.body[padded])
        index = tuple(axis + box.start for axis, box in zip(local, padded, strict=True))
        if not (found := weigh(reader, estimator, index, maps.status)):
            return
        weighed, index, unit = found
        within = [
            (x >= box.start) & (x < box.stop)
            for x, box in zip(index, core, strict=True)
        ]
        kept = np.flatnonzero(reader.mask[index] & np.all(within, axis=0))
        if len(kept):
            tissue, wanted = (
                torch.from_numpy(x).to(device) for x in (reader.tissue[index], kept)
            )
            estimate = _neighbourhood(reader, estimator, weighed, index).estimate(
                network, tissue, wanted, lambda share: advance(share * len(kept))
            )
            yield tuple(axis[kept] for axis in index), unit[kept], estimate

    halo, most = [REACH * x for x in _pixel(reader)], _portion_voxels(reader, estimator)
    for tile in tiles(reader.mask, reader.body, halo, most):
        yield from fit_tile(*tile)
