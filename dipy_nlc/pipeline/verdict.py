"""Whether the model and the floor describe a scan.

Noise and motion average out of residuals that are pooled by shell and kind of tissue. A
wrong model or floor does not.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.models.equation import SignalEquation
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.noise.correlation import acquired_pixel
from dipy_nlc.pipeline.advice import (
    Misfit,
    describe_bound,
    describe_misfit,
    likely_cause,
)
from dipy_nlc.pipeline.problem import Problem
from dipy_nlc.pipeline.reader import VoxelReader
from dipy_nlc.pipeline.residuals import fitted_sample, measured_and_expected
from dipy_nlc.pipeline.result import Result, Verdict
from dipy_nlc.pipeline.status import Status, flag_names, status_bits
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import Floats, Index

_TOLERATED = 0.05  # of the signal, beyond its error, in a third of the tissue
_TOLERATED_BETWEEN = 0.1  # the first and the last shell steer a fit more than others
_ERRORS = 3
_OVERSHOOT = 0.4  # standard deviations; the mean of a Gaussian's lower half
_BRIGHTNESS_GROUPS, _DECAY_GROUPS, _LEAST_GROUP = 4, 3, 200


class MisfitWarning(UserWarning):
    """The model or the noise floor does not describe the scan."""


def _tissues(brightness: Floats, decay: Floats) -> Iterator[NDArray[np.intp]]:
    """Yield groups of like voxels, each with an equal share of the signal."""
    order, most = np.argsort(brightness), max(len(brightness) // _LEAST_GROUP, 1)
    across = min(most, _DECAY_GROUPS)
    total, levels = (
        np.cumsum(brightness[order]),
        min(most // across, _BRIGHTNESS_GROUPS),
    )
    for group in np.split(
        order, np.searchsorted(total, total[-1] * np.arange(1, levels) / levels)
    ):
        yield from filter(len, np.array_split(group[np.argsort(decay[group])], across))


def _misfit(
    acquisition: Acquisition,
    residuals: Floats,
    level: Floats,
    slopes: Floats,
    overlap: float,
    groups: int,
) -> Floats:
    """Return a group's relative residual in each shell, less its error.

    ``slopes`` is the (parameters, volumes) change of its mean signal. What these could
    explain is the doing of a prior or a bound, and is taken out.
    """
    by_shell, repeats = acquisition.by_shell, np.bincount(acquisition.shells)
    means = residuals.mean(0)
    pooled = by_shell(means)
    spread = by_shell((residuals**2).mean(0)) / repeats
    noise = spread * overlap / len(residuals)
    motion = by_shell((means - pooled[acquisition.shells]) ** 2) / (repeats - 1).clip(1)
    changes = np.column_stack(
        [by_shell(row) / (np.abs(row).max() or 1) for row in slopes]
    )
    pooled -= changes @ np.linalg.lstsq(changes, pooled, rcond=1e-3)[0]
    # Noise differs between groups, so it averages out over them. Motion does not.
    error = np.sqrt(noise / groups + (motion - noise).clip(0))
    # No fit can lie below the floor, though half the samples at it do.
    size = np.abs(pooled) - (pooled < 0) * _OVERSHOOT * np.sqrt(spread)
    beyond = np.where(size > _ERRORS * error, size - error, 0)
    return np.sign(pooled) * beyond / by_shell(level)


def _piled_at_bound(
    result: Result,
    index: Index,
    maps: Floats,
    limits: Mapping[str, tuple[float, float]],
) -> str | None:
    """Say so if most of these voxels' (maps, voxels) lie at one bound.

    Tissue may well have no perfusion or kurtosis, so their bounds at 0 do not count.
    """
    model, status = result.settings.signal_model, result.maps.status[index]
    bits = status_bits(model)
    for values, parameter in zip(maps[1:], model.parameters, strict=True):
        at_bound, undetermined = (status & bits[x] > 0 for x in flag_names(parameter))
        low, high = limits[parameter.name]
        for bound in (low, high):
            # The flag alone also marks vague posteriors that merely reach a bound.
            is_near = np.isclose(values, bound, rtol=0.2, atol=(high - low) / 200)
            share = np.mean(at_bound & ~undetermined & is_near)
            if share > 0.5 and (bound or parameter is model.main):
                return describe_bound(parameter, bound, float(share))
    return None


def judge(
    problem: Problem, reader: VoxelReader, fitted: SignalEquation, result: Result
) -> Verdict | None:
    """Return the verdict on a fit of this equation, or None if no voxel was fitted."""
    is_fitted = reader.mask & np.isfinite(result.maps.residual)
    if not is_fitted.any():
        return None
    index = fitted_sample(
        is_fitted, result.maps.status, Status.AT_FLOOR | Status.OUTLIER
    )
    share = len(index[0]) / np.count_nonzero(reader.mask)
    model, acquisition = problem.signal_model, Acquisition.of(problem.gtab)
    noise, params = result.noise[index], result.maps.params[index].astype(float)
    fitted = copy.deepcopy(fitted).cpu()
    signals = fitted.predict(params)[:, np.argsort(reader.order)]
    measured, expected = measured_and_expected(
        reader.data[index], signals, noise, reader.loss
    )
    expected = expected.clip(1e-30)
    summaries = fitted.summarise(torch.from_numpy(params.T))[: len(model.maps)]
    maps = np.nan_to_num(summaries.numpy())
    equation = ScalarEquation(
        model, acquisition.bvals, problem.options.bounds, problem.options.fixed
    ).double()
    predicted, rows = equation.linearise(torch.from_numpy(maps))
    signal, jacobian = predicted.numpy(), np.stack(rows)
    slopes = jacobian[equation.rows] * (signal / expected.T).clip(0, 1)
    overlap = 1 + share * (np.prod(acquired_pixel(noise.correlation)) - 1)
    # The floor counts twice, as it is known only to about a tenth.
    levels = np.maximum(2 * expected - signal.T, expected)
    tissues = list(
        _tissues(signal.mean(0), maps[list(model.maps).index(model.main.name)])
    )
    third, residuals = -(-len(tissues) // 3), measured - expected
    groups = np.sort(
        [
            _misfit(
                acquisition,
                residuals[k],
                levels[k].mean(0),
                slopes[..., k].mean(-1),
                overlap,
                third,
            )
            for k in tissues
        ],
        axis=0,
    )
    above, below = groups[-third].clip(0), groups[third - 1].clip(None, 0)
    misfit, b = (
        np.where(above > -below, above, below),
        acquisition.by_shell(acquisition.bvals),
    )
    tolerated = np.r_[_TOLERATED, [_TOLERATED_BETWEEN] * (len(b) - 2), _TOLERATED]
    worst = np.abs(misfit / tolerated).argmax()
    size, at = float(misfit[worst]), float(b[worst])
    if message := _piled_at_bound(result, index, maps, equation.bounds):
        return Verdict(size, at, "bound", message)
    if abs(size) <= tolerated[worst]:
        return Verdict(size, at)
    floor = np.mean(noise.mean_floor(int(acquisition.bvals.argmax())))
    power = signals.mean(0) ** 2 + measured.mean(0) ** 2 - expected.mean(0) ** 2
    found = Misfit(
        b,
        misfit,
        int(worst),
        acquisition.by_shell(power).clip(1e-6 * power.max()) ** 0.5,
        float(floor / expected[:, acquisition.highest].mean()),
    )
    cause = likely_cause(found, result.settings, noise)
    return Verdict(
        size, at, cause, describe_misfit(cause, found, result.settings, noise)
    )
