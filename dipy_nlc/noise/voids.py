"""Air, bone, lung and gas, which show the floor at every b-value."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dipy_nlc.backend.threads import in_threads
from dipy_nlc.likelihood.moments import coils_at_sharpness
from dipy_nlc.noise.profile import LEAST_STEP, SIGNIFICANT, Profile, significant
from dipy_nlc.noise.region import (
    Floor,
    Moments,
    local_mean,
    lower_envelope,
    not_above,
    ratio,
    read_moments,
)
from dipy_nlc.noise.slices import Slices
from dipy_nlc.scan.arrays import Floats, Mask

_MOST_SHARED = 0.3
_SEEDS = 20  # voxels
_DRIFT = 0.25  # of the noise's spread, by which faint ghosts may move a void's mean
_LEAST_CONTRAST = 5.0
_FALLING_CONTRAST = 3.0


@dataclass(frozen=True)
class Voids(Floor):
    """Voxels that hold only noise, and how that differs between volumes."""

    profile: Profile
    sharpness: float


def read_void(slices: Slices, mask: Mask) -> Voids | None:
    """Read a region, or return None if it holds more than noise."""
    moments = read_moments(slices, mask, np.ones(len(slices.shell), bool))
    if moments is None or moments.shared > _MOST_SHARED:
        return None
    if (profile := _profile(slices, moments)) is None:
        return None
    sharpness = np.mean((moments.mean / profile.floor_ratio) ** 2) / np.mean(
        moments.variance / profile.variance_ratio
    )
    precision = profile.floor_ratio**2 / profile.variance_ratio
    # Ghosts and faint tissue fade with b.
    weights = precision * _halves(slices)[1]
    weights /= weights.sum()
    level = slices.filled @ (
        weights / profile.floor_ratio * moments.mean / moments.stored_mean
    )
    spread = np.sqrt((weights**2 / precision).sum() / sharpness)
    n_coils = float(coils_at_sharpness(sharpness))
    profile = Profile(n_coils, profile.variance_ratio, profile.floor_ratio)
    groups = len(np.unique(profile.variance_ratio))
    error = np.sqrt(groups / (2 * moments.independent * len(weights)))
    mask, correlation = moments.mask, moments.correlation
    void = Voids(mask, level, spread, error, correlation, profile, float(sharpness))
    # Decaying tissue can pass for a floor that complex averages lower.
    falls = profile.floor_ratio.min() < 0.85
    return None if falls and _contrast(slices, void) < _FALLING_CONTRAST else void


def _profile(slices: Slices, moments: Moments) -> Profile | None:
    """Return the steps of averaging, or None if the mean changes in other ways."""
    shell, volumes = slices.shell, np.bincount(slices.shell)
    differences = np.diff(np.eye(len(volumes)), axis=0)
    steps = np.zeros(len(differences), bool)
    blur = np.mean(moments.variance / moments.mean**2)
    for power, uncertainty in ((moments.variance, 2), (moments.mean**2, 4 * blur)):
        changes = differences @ np.log(np.bincount(shell, power) / volumes)
        covariance = (
            differences * (uncertainty / volumes / moments.independent) @ differences.T
        )
        steps |= significant(changes, covariance, LEAST_STEP)
    group = np.r_[0, steps.cumsum()][shell]
    samples = np.bincount(group)[group] * moments.independent
    mean, variance = (
        (np.bincount(group, x) / np.bincount(group))[group]
        for x in (moments.mean, moments.variance)
    )
    # Without b-values, any volume may be the weighted one.
    alike = np.arange(len(shell)) if slices.bvals is None else shell
    counts = np.bincount(alike)
    drift = np.bincount(alike, (moments.mean - mean) / np.sqrt(variance)) / counts
    if (
        np.abs(drift) > _DRIFT + SIGNIFICANT / np.sqrt(counts * moments.independent)
    ).any():
        return None
    noisiest = variance.argmax()
    floor_ratio, narrowed = mean / mean[noisiest], variance / variance[noisiest]
    error = np.sqrt(1 / samples + 1 / samples[noisiest])
    # Averaging lowers the floor as much as the spread at most, and never raises it.
    lowest = narrowed**0.5 * (0.9 - 2 * error)
    error *= blur**0.5
    if (floor_ratio > 1.1 + SIGNIFICANT * error).any() or (floor_ratio < lowest).any():
        return None
    kept = (np.abs(floor_ratio - 1) < 0.01 + 3 * error).all()
    return Profile(None, narrowed, np.ones_like(mean) if kept else floor_ratio)


def _halves(slices: Slices) -> tuple[Mask, Mask]:
    """Mark the less and the more weighted volumes; all are both, if nothing decays."""
    brightness = slices.totals
    if brightness.min() > 0.9 * brightness.max():
        return (np.ones(len(brightness), bool),) * 2
    weighting = -brightness if slices.bvals is None else slices.bvals
    high = weighting > weighting.min() + 0.3 * np.ptp(weighting)
    return ~high, high


def _darkest(slices: Slices) -> Mask:
    """Return the darkest plateau of the less weighted volumes."""
    image, valid = slices.mean(_halves(slices)[0]), slices.valid
    mean, count = local_mean(image, valid, 3)
    # The seeds' neighbours choose them, so as not to select their own noise.
    around = np.where(
        valid & (count > 5.5), (mean * count - image) / np.maximum(count - 1, 1), np.inf
    )
    chosen = np.isfinite(around) & (around <= np.sort(around, None)[:_SEEDS][-1])
    for _ in range(6):
        if not chosen.any():
            break
        level, spread = image[chosen].mean(), image[chosen].std()
        chosen = not_above(image, 1.02 * level, 0.75 * spread, valid, valid)
    return chosen


def find_air(slices: Slices) -> Voids | None:
    """Return the darkest part of a scan, if it passes every test for pure noise."""
    air = read_void(slices, _darkest(slices))
    if air is None or (slices.values[air.mask] < 0).mean() > 0.1:
        return None
    # Where nothing falls with b, only its darkness tells air from tissue.
    decays = not np.logical_and(*_halves(slices)).any()
    return air if _contrast(slices, air) > (0 if decays else _LEAST_CONTRAST) else None


def _contrast(slices: Slices, void: Voids) -> float:
    """Return how much brighter tissue is at low b; 0 if any nearby is darker."""
    near = ndimage.maximum_filter(void.mask, (slices.side, slices.side, 1))
    low = slices.mean(_halves(slices)[0], void.profile.floor_ratio)
    for image in (void.level, low):
        level, spread = image[void.mask].mean(), image[void.mask].std()
        beside = local_mean(image, slices.valid, 3)[0][near & slices.valid]
        if np.quantile(beside, 0.05) < 0.9 * level - spread:
            return 0.0
    bright = low[low > 1.5 * level]
    return float(np.average(bright, weights=bright) / level) if bright.size else 0.0


def _roughness(slices: Slices, profile: Profile) -> Floats:
    """Return the variance over volumes of what voxels do not share with neighbours."""

    def of_slice(number: int) -> Floats:
        values = slices.filled[:, :, number] / profile.floor_ratio
        return (values - ndimage.uniform_filter(values, (3, 3, 1))).var(-1)

    return np.stack(in_threads(of_slice, range(slices.valid.shape[2])), -1)


def find_voids(slices: Slices) -> Voids | None:
    """Return the air and every void like it, however a gain brightens them."""
    low, high = _halves(slices)
    if (air := find_air(slices)) is None or (low & high).any() or not slices.is_image:
        return air
    profile, valid = air.profile, slices.valid
    first, mean = (slices.mean(x, profile.floor_ratio) for x in (low, low | high))
    scale = local_mean(mean, valid, 3)[0]
    fall = ratio(first - air.level, scale)
    # Read from windows, the spread allows for the noise's correlation.
    usual, spread = (
        fall[air.mask].mean(),
        3 * local_mean(fall, valid, 3)[0][air.mask].std(),
    )
    flat = not_above(fall, usual + 0.02, spread, valid, valid)
    # Fat is flat too, but far steadier for its brightness.
    scatter = ratio(_roughness(slices, profile), scale**2)
    flat &= (
        local_mean(scatter, flat, slices.side | 1)[0] > 0.7 * scatter[air.mask].mean()
    )
    correlated = spread / fall[air.mask].std()
    for volumes in (low, slices.last):
        image = slices.mean(volumes, profile.floor_ratio)
        own = image[air.mask].std() / image[air.mask].mean()
        flat = lower_envelope(slices, image, own * correlated, flat)
    voids = read_void(slices, flat)
    # Motion carries tissue into their rims, which then scatter more.
    return voids if voids and voids.sharpness > air.sharpness / 1.5 else air
