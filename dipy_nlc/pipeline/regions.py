"""From an image of labels to the pooled fit of each region."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import value_indices

from dipy_nlc.estimators.estimator import Estimator
from dipy_nlc.estimators.regions import fit_regions
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.pipeline.learning import Learned
from dipy_nlc.pipeline.maps import Maps
from dipy_nlc.pipeline.optima import find_optima
from dipy_nlc.pipeline.problem import Problem
from dipy_nlc.pipeline.reader import VoxelReader
from dipy_nlc.pipeline.result import Result, as_result
from dipy_nlc.pipeline.status import Status
from dipy_nlc.scan.arrays import Floats

_MOST_VOXELS = 50_000  # of one region; more would not change its fit


def as_labels(labels: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Return regions as whole numbers, in which 0 and NaN are none."""
    array = np.asarray(labels)
    if array.shape not in (shape, (*shape, 1)):
        raise ValueError(f"The labels have shape {array.shape}, but the data {shape}.")
    numeric = array.dtype.kind in "biuf"
    array = np.nan_to_num(array, posinf=-1) if numeric else array
    if not numeric or (array < 0).any() or (array % 1).any() or not array.any():
        raise ValueError("labels must be whole numbers from 0 up, and not all 0.")
    return array.reshape(shape).astype(np.int64)


def _overlap(
    labels: NDArray[np.int64], values: NDArray[Any], correlation: Floats | None
) -> Floats:
    """Return by how much correlated noise raises the variance of each region's mean."""
    if correlation is None or labels.ndim < 2:
        return np.ones(len(values))

    def count(found: NDArray[np.int64]) -> Floats:
        return (
            np.bincount(
                np.searchsorted(values, found[found > 0]), minlength=len(values)
            )
            / 1
        )

    factors = np.ones((2, len(values)))
    for (axis, lag), shared in np.ndenumerate(correlation):
        along = np.moveaxis(labels, axis, 0)
        first, second = along[lag + 1 :], along[: -lag - 1]
        factors[axis] += 2 * shared * count(first[first == second]) / count(labels)
    return factors.clip(1).prod(0)


def estimate_regions(
    problem: Problem,
    reader: VoxelReader,
    estimator: Estimator,
    labels: NDArray[np.int64],
) -> Result:
    """Return one entry for each region, with the noise of a voxel in its middle."""
    model = problem.signal_model
    equation, regions = estimator.equation, value_indices(labels, ignore_value=0)
    assert isinstance(equation, ScalarEquation)
    values = np.array(list(regions))
    thinned = [
        np.stack(x)[:, :: -(-len(x[0]) // _MOST_VOXELS)] for x in regions.values()
    ]
    maps = Maps.blank(np.ones(len(values), bool), equation, model)
    finite = [np.isfinite(reader.data[tuple(x[:, 0])]).all() for x in thinned]
    maps.status[:] = np.where(finite, Status.NO_SIGNAL, Status.BAD_DATA)
    if batch := reader.read(tuple(np.hstack(thinned)), estimator.device):
        weighed = find_optima(reader, estimator, batch).weighed
        index, unit = batch.index, batch.unit
        fitted, region = np.unique(
            np.searchsorted(values, labels[index]), return_inverse=True
        )
        sizes = np.bincount(region)
        typical = np.bincount(region, unit) / sizes
        overlap = _overlap(labels, values, reader.noise.correlation)[fitted]
        arrays = (region, (unit / typical[region]).astype(np.float32), overlap)
        tensors = (torch.from_numpy(array).to(estimator.device) for array in arrays)
        at_floor = np.bincount(region, reader.tissue[index]) < sizes / 2
        estimate = fit_regions(equation, weighed, *tensors)
        estimate = estimate.with_floor_error(reader.noise.floor_error)
        maps.store(
            (fitted,), typical, estimate, at_floor, model, reader.volumes * sizes
        )
    middles = tuple(np.transpose([x[:, x.shape[1] // 2] for x in thinned]))
    result = as_result(problem, reader, Learned(estimator), maps, reader.noise[middles])
    return replace(result, labels=values)
