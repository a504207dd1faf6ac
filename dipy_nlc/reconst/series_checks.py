"""Checks for volumes that are not what their b-values say."""

import math
import warnings
from collections.abc import Iterable

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float64]

_SAMPLE_VOXELS = 8192
_ADC_VOXELS = 1000
_FEWEST_VOXELS = 20
_UNWEIGHTED = 1.0  # s/mm²; Philips writes its b = 0 as 0.1 or less
# Shares by which one "b = 0" volume is darker than another, over all tissue.
_DOUBTFUL_DROP = 0.08
_LARGEST_MOTION_DROP = 0.11
_LARGEST_DRIFT = 0.20


class SeriesError(ValueError):
    """Some volumes would give wrong maps.

    Attributes
    ----------
    template : str
        The message, with ``{volumes}`` in place of the volumes' numbers.
    volumes : list of int
        The volumes at fault, counted from 0.
    """

    def __init__(self, template: str, volumes: Iterable[int]) -> None:
        self.template, self.volumes = template, [int(index) for index in volumes]
        super().__init__(self.template, self.volumes)

    def __str__(self) -> str:
        return self.template.format(volumes=" ".join(map(str, self.volumes)))


def check_series(data: ArrayLike, gtab: GradientTable) -> None:
    """Refuse a series with derived images in it, or with low b-values written as 0.

    The evidence is a bounded sample of bright voxels. A handful of voxels proves
    nothing, and always passes.

    Parameters
    ----------
    data : array_like, shape (..., volumes)
        Magnitudes, in any intensity scale and volume order.
    gtab : GradientTable
        Only its b-values are used.

    Raises
    ------
    SeriesError
        A ValueError that names the volumes and the way on.
    """
    bvals = np.asarray(gtab.bvals, dtype=float)
    tissue = _sample_tissue(np.asarray(data), bvals)
    if len(tissue) >= _FEWEST_VOXELS:
        _check_adc_map(tissue, bvals)
        _check_unweighted_agree(tissue, bvals)
        _check_trace_image(tissue, bvals)


def _sample_tissue(data: NDArray[np.generic], bvals: _Floats) -> _Floats:
    """Return bright voxels that are positive throughout, shape (voxels, volumes)."""
    weighted = bvals > _UNWEIGHTED
    if data.ndim < 2 or data.shape[-1] != bvals.size or not weighted.any():
        return np.empty((0, bvals.size))
    count = math.prod(data.shape[:-1])
    rng = np.random.default_rng(0)
    chosen = rng.choice(count, min(count, _SAMPLE_VOXELS), replace=False)
    sample = data[np.unravel_index(chosen, data.shape[:-1])].astype(float)
    sample = sample[np.all(np.isfinite(sample) & (sample > 0), axis=1)]
    if not len(sample):
        return sample
    # The b = 0 volumes are on trial, so they have no say in what is tissue.
    brightness = sample[:, weighted].mean(axis=1)
    dark, bright = np.percentile(brightness, [5, 98])
    return sample[brightness >= dark + 0.2 * (bright - dark)]


def _log_linear(log_signal: _Floats, bvals: _Floats) -> tuple[_Floats, _Floats]:
    """Return each voxel's log S0 and ADC."""
    offsets = bvals - bvals.mean()
    adc = -(log_signal @ offsets) / (offsets @ offsets)
    return log_signal.mean(axis=1) + adc * bvals.mean(), adc


def _spread(values: _Floats) -> float:
    """Return a standard deviation that outliers do not move."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def _check_adc_map(tissue: _Floats, bvals: _Floats) -> None:
    """Find a "b = 0" volume that follows the others' decay rate, not their S0."""
    log_signal = np.log(tissue[:_ADC_VOXELS])
    for volume in np.flatnonzero(bvals <= _UNWEIGHTED):
        others = np.arange(bvals.size) != volume
        low, high = bvals[others].min(), bvals[others].max()
        # Consoles use all b-values, or only the two ends.
        ends = others & ((bvals <= low + _UNWEIGHTED) | (bvals >= 0.95 * high))
        if high - low >= 100 and any(
            _is_adc(log_signal[:, volume], log_signal[:, used], bvals[used])
            for used in (others, ends)
        ):
            raise SeriesError(
                "Volume {volumes} (counted from 0) is labelled b = 0, but is an ADC "
                "map computed from the others. Leave it out, in the commands with "
                "--exclude_volumes {volumes}.",
                [int(volume)],
            )


def _is_adc(log_suspect: _Floats, log_signal: _Floats, bvals: _Floats) -> bool:
    log_s0, adc = _log_linear(log_signal, bvals)
    decays = adc > 0
    if decays.sum() < _FEWEST_VOXELS:
        return False
    log_suspect = log_suspect[decays]
    misfit_as_s0 = min(_spread(log_suspect - log_s0[decays]), _spread(log_suspect))
    # Spreads of few voxels are themselves uncertain.
    margin = 0.5 * math.exp(-4 / math.sqrt(decays.sum()))
    return _spread(log_suspect - np.log(adc[decays])) < margin * misfit_as_s0


def _check_unweighted_agree(tissue: _Floats, bvals: _Floats) -> None:
    """Find "b = 0" volumes that are darker than drift or motion makes them."""
    zeros = np.flatnonzero(bvals <= _UNWEIGHTED)
    if zeros.size < 2:
        return
    shares = tissue[:, zeros] / tissue[:, zeros].mean(axis=1, keepdims=True)
    levels = shares.mean(axis=0)
    brightest, darkest = levels.argmax(), levels.argmin()
    drop = 1 - levels[darkest] / levels[brightest]
    error = np.std(shares[:, brightest] - shares[:, darkest]) / math.sqrt(len(tissue))
    proven_drop = drop - 4 * error
    if proven_drop < _DOUBTFUL_DROP:
        return
    darker = zeros[levels[brightest] - levels > 0.25 * np.ptp(levels)]
    finding = (
        "Of the volumes labelled b = 0, {volumes} (counted from 0) are up to "
        f"{drop:.0%} darker than the brightest"
    )
    advice = (
        "If low b-values were written as 0, give the true ones (DIPY's gradient_table "
        "zeroes b <= 50; trace_gradient_table does not). Otherwise leave out the "
        "faulty volumes, in the commands with --exclude_volumes."
    )
    spans_series = np.ptp(zeros) >= 0.8 * (bvals.size - 1)
    drifts = spans_series and abs(np.corrcoef(zeros, levels)[0, 1]) > 0.9
    if proven_drop > (_LARGEST_DRIFT if drifts else _LARGEST_MOTION_DROP):
        raise SeriesError(
            f"{finding}, more than drift or motion explains. {advice}", darker
        )
    warnings.warn(
        f"The volumes labelled b = 0 differ in brightness by up to {drop:.0%}, which "
        "biases the maps. Check for drift, motion and low b-values written as 0.",
        stacklevel=4,
    )


def _check_trace_image(tissue: _Floats, bvals: _Floats) -> None:
    """Find volumes that are the mean of their shell, without noise of their own."""
    order = np.argsort(bvals)
    order = order[bvals[order] > _UNWEIGHTED]
    gaps = np.flatnonzero(bvals[order[1:]] > 1.05 * bvals[order[:-1]])
    derived = []
    for shell in np.split(order, gaps + 1):
        if shell.size >= 4 and len(tissue) >= 5 * shell.size:
            signal = tissue[:, shell] / tissue[:, shell].mean(axis=1, keepdims=True)
            # Consoles take the geometric mean, and some tools the arithmetic one.
            found = _mean_columns(np.log(signal)) | _mean_columns(signal)
            derived += list(shell[found])
    if derived:
        raise SeriesError(
            "The series holds derived trace images, the mean of the directions at "
            "their b-value, as volumes {volumes} (counted from 0). Leave them out, in "
            "the commands with --exclude_volumes {volumes}.",
            sorted(derived),
        )


def _mean_columns(values: _Floats) -> NDArray[np.bool_]:
    deviations = values - values.mean(axis=1, keepdims=True)
    misfit = np.median(np.abs(deviations), axis=0)
    suspects = misfit < 0.15 * np.median(misfit)
    if suspects.any():
        # One real direction may lie near the mean too, but not closer than noise.
        # Centring empties one singular value, and a derived image a second.
        singular = np.linalg.svd(deviations, compute_uv=False)
        noise = singular[-3] / math.sqrt(len(values))
        suspects &= (misfit < 0.15 * noise) & (noise > 1e-4)
    return suspects
