"""Finding clean air, and reading the noise from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from autodmri.gamma import get_noise_distribution
from dipy.denoise.noise_estimate import piesno
from numpy.typing import NDArray
from scipy import ndimage

from dipy_nlc.arrays import Floats, Mask, sample, usable
from dipy_nlc.noise.law import LEAST_COILS, MOST_COILS, floor_mean
from dipy_nlc.physics.protocol import shells

_MOST_SEARCHED = 2**17  # voxels
_MOST_VOXELS = 30_000  # piesno counts in 16 bits
_MOST_SAMPLES = 500_000
_LEAST_VOXELS = 60
_BLANK_RUN = 13  # voxels
_WINDOW = (5, 5, 1)
_AVERAGED_BELOW = 0.72  # of the noisiest shell's variance
_SMOOTHED_ABOVE = 0.3  # correlation; interpolation alone reaches less far
_UNWEIGHTED_CONTRAST = 5.0


@dataclass(frozen=True)
class Air:
    """A region of pure noise, and the law of a single acquisition there.

    Attributes
    ----------
    mask : ndarray of bool, shape (x, y, z)
    sigma : float
        In image units.
    n_coils : float
    variance_ratio : ndarray, shape (volumes,), or None
        As in ``NoiseEstimate``.
    smoothed : bool
        Whether neighbours are so alike that the scan has been denoised.
    """

    mask: Mask
    sigma: float
    n_coils: float
    variance_ratio: Floats | None = None
    smoothed: bool = False


def read_region(data: NDArray[Any], mask: Mask, bvals: Floats | None) -> Air:
    """Read the noise from a region that holds nothing else."""
    size = min(_MOST_VOXELS, _MOST_SAMPLES // data.shape[-1])
    index = sample(mask, size)
    values = data[index].astype(float)
    sound = usable(values)
    if sound.sum() * values.shape[1] < _LEAST_VOXELS or np.ptp(values[sound]) == 0:
        raise ValueError("The noise region is blank, or has too few voxels.")
    values = values[sound]
    # A spike would swamp the fourth moment.
    middle, high = np.quantile(values, [0.5, 0.95])
    values = values[values.max(1) <= high + 2 * max(high - middle, _grey_level(values))]
    ratio = None if bvals is None else _variance_ratio(values, bvals)
    single = values if ratio is None else values[:, ratio == 1]
    sigma, n_coils = noise_law(single)
    return Air(
        mask, sigma, n_coils, ratio, _likeness(data, mask, index) > _SMOOTHED_ABOVE
    )


def _grey_level(values: Floats) -> float:
    return float(np.diff(np.unique(values)).min(initial=np.ptp(values)))


def noise_law(values: Floats) -> tuple[float, float]:
    """Return sigma and N of pure-noise magnitudes, of shape (voxels, repeats)."""
    unit, grey_level = values.mean(), _grey_level(values)
    # Both libraries drop zeros, which only mean "under half a grey level".
    values = np.maximum(values, 0.3 * grey_level) / unit
    found = get_noise_distribution(values, method="moments")[1]
    n_coils = float(np.clip(found, LEAST_COILS, MOST_COILS))
    sigma = values.mean() / floor_mean(n_coils)
    # piesno reads a quantile, which coarse grey levels would shift.
    if grey_level < 0.02 * unit:
        robust = float(piesno(values[:_MOST_VOXELS, None], n_coils))
        # Its quantile strays where the law's shape is not the region's.
        sigma = robust if abs(robust / sigma - 1) < 0.03 else sigma
    return float(sigma * unit), n_coils


def _variance_ratio(values: Floats, bvals: Floats) -> Floats | None:
    """Return each volume's variance over a single acquisition's, if some are lower."""
    shell = shells(bvals)
    volumes = np.bincount(shell)
    variance = np.bincount(shell, values.var(0)) / volumes
    doubt = np.exp(2 * np.sqrt(2 / (volumes * len(values))))
    single = variance * doubt > _AVERAGED_BELOW * (variance / doubt).max()
    if single.all():
        return None
    reference = np.average(variance[single], weights=volumes[single])
    return np.where(single, 1, np.maximum(variance / reference, 0.01))[shell]


def _likeness(data: NDArray[Any], mask: Mask, index: tuple[NDArray[Any], ...]) -> float:
    """Return the correlation of the noise in voxels two apart along the first axis."""
    neighbour = (np.minimum(index[0] + 2, len(mask) - 1), *index[1:])
    paired = mask[neighbour] & (neighbour[0] == index[0] + 2)
    if paired.sum() < _LEAST_VOXELS:
        return 0.0
    first, second = (data[at][paired].astype(float) for at in (index, neighbour))
    first, second = (x - x.mean(1, keepdims=True) for x in (first, second))
    return float((first * second).sum() / max((first**2).sum(), 1e-300))


def is_flat(values: Floats, bvals: Floats | None) -> bool:
    """Return whether (voxels, volumes) are as bright at every b, as noise is."""
    shell = np.arange(values.shape[1]) if bvals is None else shells(bvals)
    volumes = np.bincount(shell)
    means = np.bincount(shell, values.mean(0)) / volumes
    spread = values.std(0).max()
    # A trace image's geometric mean lowers the floor by a fifth of its spread.
    allowed = spread * (0.3 + 4 / np.sqrt(len(values) * volumes.min()))
    return bool(np.ptp(means) < allowed)


def _surroundings(image: Floats) -> Floats:
    """Return the mean around each voxel, without it, so as not to select its noise."""
    kernel = np.ones(_WINDOW)
    kernel[2, 2] = 0
    return ndimage.correlate(image, kernel / kernel.sum(), mode="mirror")


def _darkest_plateau(series: Floats, candidates: Mask) -> Mask:
    """Return the darkest candidates, less any that a ghost brightens."""
    power = series**2
    brightest = np.argsort(series[candidates].mean(0))[-1 - series.shape[-1] // 4 :]
    air = candidates
    for own in (power.mean(-1), power[..., brightest].mean(-1)):
        around = _surroundings(own)
        chosen = air & (around <= np.quantile(around[air], 0.04))
        for _ in range(4):
            # The window's scatter follows from the voxels' own, which is unselected.
            level, error = own[chosen].mean(), own[chosen].std() / 24**0.5
            limit = level + max(3 * error, 0.04 * level)
            chosen = air & (around <= max(limit, around[chosen].min()))
        air = chosen
    return air


def _blanked(series: Floats) -> Mask:
    """Mark voxels that were set to 0 in any volume; rounding leaves only lone zeros."""
    zero = series == 0
    blank = zero.all(-1) & (series.shape[-1] > 2)
    for axis in (0, 1):
        runs = ndimage.minimum_filter1d(zero, _BLANK_RUN, axis).any(-1)
        blank |= ndimage.maximum_filter1d(runs, _BLANK_RUN, axis)
    return blank


def find_air(data: NDArray[Any], bvals: Floats | None = None) -> Air | None:
    """Find air that is neither zeroed nor ghosted, and read the noise from it.

    Parameters
    ----------
    data : ndarray, shape (x, y, z, volumes)
        Magnitude images. In a large scan, only some evenly spaced slices are searched.
    bvals : ndarray, shape (volumes,), optional
        The b-values, in s/mm². Without them, air must be far darker than the object.

    Returns
    -------
    Air or None
        None unless the darkest part of the scan passes every test for air.
    """
    step = int(np.ceil(np.sqrt(data.shape[0] * data.shape[1] / _MOST_SEARCHED)))
    slices = max(1, _MOST_SEARCHED // (data.shape[0] * data.shape[1]))
    stride = -(-data.shape[2] // slices)
    searched = np.s_[::step, ::step, stride // 2 :: stride]
    series = data[searched].astype(float)
    filled = usable(series)
    series[~filled] = 0
    blank = _blanked(series)
    candidates = filled & ~ndimage.binary_dilation(blank, np.ones((7, 7, 1)))
    if candidates.sum() < _LEAST_VOXELS:
        return None
    air = _darkest_plateau(series, candidates)
    if air.sum() < _LEAST_VOXELS or not _is_air(series, air, candidates, bvals):
        return None
    mask = np.zeros(data.shape[:-1], bool)
    mask[searched] = air
    return read_region(data, mask, bvals)


def _is_air(series: Floats, air: Mask, candidates: Mask, bvals: Floats | None) -> bool:
    values = series[air]
    level = values.mean()
    if np.ptp(values) == 0 or (values < 0).mean() > 0.1 or not is_flat(values, bvals):
        return False
    means = series[candidates].mean(0)
    # Nothing can decay below the floor.
    darkest = _surroundings(series[..., means.argmin()])[candidates]
    if np.quantile(darkest, 0.05) < 0.9 * level - values.std():
        return False
    image = series.mean(-1)[candidates]
    decay = series[candidates][image >= np.quantile(image, 0.98)].mean(0)
    if decay.min() < 0.75 * decay.max():
        return True
    # Flatness proves nothing in a series that does not decay.
    bright = image[image > 1.5 * level]
    if not bright.size:
        return False
    return bool(np.average(bright, weights=bright) > _UNWEIGHTED_CONTRAST * level)
