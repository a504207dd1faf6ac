"""One estimator's passes over one scan, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.estimator import Estimate, Estimator
from dipy_nlc.estimators.local_prior import NeighbourNetwork
from dipy_nlc.estimators.neighbours import Neighbourhood
from dipy_nlc.estimators.pooling import REACH, Lattice
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.noise.correlation import acquired_pixel
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.reconst.tiles import sample_boxes, tiles
from dipy_nlc.scan.arrays import Index, batches

TRAINING_VOXELS = 40_000
_SCATTER_VOXELS = 3000
_TILE_VALUES = 2**25  # voxels, times their samples and their entries of information

Results = Iterator[tuple[Index, NDArray[Any], Estimate]]


def with_robust_weights(reader: VoxelReader, estimator: Estimator) -> Estimator:
    """Return the estimator with the scatter that this scan shows."""
    voxels = reader.read(reader.tissue_sample(_SCATTER_VOXELS)).voxels.to(
        estimator.device
    )
    scatter = Scatter.learn(estimator.equation, voxels) if len(voxels) else None
    return replace(estimator, scatter=scatter)


def weigh(
    reader: VoxelReader,
    estimator: Estimator,
    index: Index,
    status: NDArray[Any] | None = None,
) -> tuple[Weighed, Index, NDArray[Any]] | None:
    """Return the voxels at ``index`` that can be fitted, their places and units."""
    size, parts, rows = batch_voxels(estimator.device, reader.volumes), [], []
    for start in range(0, len(index[0]), size):
        batch = reader.read(tuple(axis[start : start + size] for axis in index), status)
        if len(batch.unit):
            around = partial(reader.surroundings, batch.index)
            parts.append(estimator.weigh(batch.voxels.to(estimator.device), around))
            rows.append((*batch.index, batch.unit))
    if not parts:
        return None
    *places, unit = (np.concatenate(column) for column in zip(*rows, strict=True))
    return Weighed.join(parts), tuple(places), unit


def voxel_by_voxel(reader: VoxelReader, estimator: Estimator, maps: Maps) -> Results:
    """Yield the places, units and results of the mask's voxels, and mark bad ones."""
    device = estimator.device
    for index in batches(reader.mask, batch_voxels(device, reader.volumes)):
        batch = reader.read(index, maps.status)
        if len(batch.unit):
            tissue = torch.from_numpy(reader.tissue[batch.index]).to(device)
            around = partial(reader.surroundings, batch.index)
            yield (
                batch.index,
                batch.unit,
                estimator.estimate(batch.voxels.to(device), around, tissue),
            )


def with_neighbours(
    reader: VoxelReader,
    estimator: Estimator,
    maps: Maps,
    voxel_size: Sequence[float],
    seed: int,
) -> Results:
    """Yield the same as ``voxel_by_voxel``, under the prior that neighbours give."""
    device, size = estimator.device, len(estimator.equation.centre) - 1
    pixel = (*acquired_pixel(reader.noise.correlation), 1)

    def neighbourhood(weighed: Weighed, index: Index) -> Neighbourhood:
        places = np.stack([*index, 0 * index[0]][:3])
        where, sources = (
            torch.from_numpy(x).to(device) for x in (places, reader.body[index])
        )
        return Neighbourhood(estimator, weighed, Lattice(where, sources, pixel))

    network = NeighbourNetwork(size, np.multiply(voxel_size, pixel).tolist(), seed).to(
        device
    )
    boxes = sample_boxes(reader.body, pixel, TRAINING_VOXELS)
    if found := weigh(reader, estimator, np.nonzero(boxes)):
        network = neighbourhood(*found[:2]).learn(network, seed)
    most = _TILE_VALUES // (3 * reader.volumes + 4 * size**2)
    for core, padded in tiles(
        reader.mask, reader.body, [REACH * x for x in pixel], most
    ):
        local = np.nonzero(reader.mask[padded] | reader.body[padded])
        index = tuple(axis + box.start for axis, box in zip(local, padded, strict=True))
        if not (found := weigh(reader, estimator, index, maps.status)):
            continue
        weighed, index, unit = found
        within = [
            (x >= box.start) & (x < box.stop)
            for x, box in zip(index, core, strict=True)
        ]
        wanted = reader.mask[index] & np.all(within, axis=0)
        tissue = torch.from_numpy(reader.tissue[index]).to(device)
        for part, estimate in neighbourhood(weighed, index).estimates(network, tissue):
            kept = np.flatnonzero(wanted[part])
            places = tuple(axis[part][kept] for axis in index)
            yield places, unit[part][kept], estimate[torch.from_numpy(kept).to(device)]


def with_progress(results: Results, total: int, *, shown: bool) -> Results:
    """Pass results on, and count their voxels in a progress bar."""
    options: dict[str, Any] = {
        "leave": False,
        "delay": 1,
        "disable": None if shown else True,
    }
    with tqdm(total=total, desc="Fitting", unit="voxel", **options) as bar:
        for result in results:
            bar.update(len(result[1]))
            yield result
