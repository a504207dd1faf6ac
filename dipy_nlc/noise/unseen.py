"""How low and how high a floor may be that only the scatter of tissue hints at."""

from dataclasses import replace

import numpy as np

from dipy_nlc.likelihood.moments import floor_mean
from dipy_nlc.noise.evidence import Evidence
from dipy_nlc.noise.plateaus import floor_share
from dipy_nlc.noise.profile import Profile
from dipy_nlc.noise.residuals import NOISE_FREE, Residuals
from dipy_nlc.noise.result import NoiseEstimate

_VAGUE = 0.3  # the standard error of log N
_MOST_COILS = 300  # that a scanner shows, with its averages
_MATTERS = 0.1  # the share that a floor adds to the darkest tissue's signal


def lowest_profile(evidence: Evidence) -> Profile:
    """Return a profile whose floor is no higher than the scatter can vouch for."""
    profile, (likeliest, error) = evidence.profile, _coils(evidence)
    # A sharp estimate stands; a vague one gives way to its lower limit.
    lowest = likeliest * np.exp(-2 * max(0.0, error - 0.05))
    if error < min(_VAGUE, np.log(likeliest) / 3):
        return replace(profile, n_coils=float(lowest))
    if error < _VAGUE and lowest > 0.5:
        return replace(profile, n_coils=1.0)
    # Any averages may be complex, which lower the floor as much as the scatter.
    return Profile(1.0, profile.variance_ratio, profile.variance_ratio**0.5)


def with_doubt(
    evidence: Evidence, boxes: Residuals, noise: NoiseEstimate
) -> NoiseEstimate:
    """Record how much higher the floor may be, and whether that would matter."""
    slices = evidence.slices
    floor = float(np.median(noise.mean_floor(int(slices.shell.argmax()))))
    darkest = float(np.quantile(boxes.levels.min(2), 0.1))
    highest = min(_highest_floor(evidence, boxes, noise, darkest), darkest)
    matters = highest**2 - floor**2 > 2 * _MATTERS * darkest**2
    is_zeroed = slices.zero_level > float(np.median(noise.floor))
    # An error that spanned every possible floor would swamp the std of all maps.
    doubt = np.log(np.clip(highest / floor, 1, 2)) / 2
    return replace(
        noise,
        floor_found=not (matters or is_zeroed),
        floor_error=float(np.hypot(noise.floor_error, doubt)),
    )


def _coils(evidence: Evidence) -> tuple[float, float]:
    """Return the likeliest N, and the standard error of its log."""
    error = evidence.tissue.error if evidence.tissue else np.inf
    return evidence.profile.n_coils or 1.0, error


def _highest_floor(
    evidence: Evidence, boxes: Residuals, noise: NoiseEstimate, darkest: float
) -> float:
    if noise.floor_ratio is not None:  # not even the kind of averaging is known
        return darkest
    (likeliest, error), sigma = _coils(evidence), float(np.median(noise.base_sigma))
    if noise.variance_ratio is not None:
        # Averages and traces only roughly follow the law of a single image's scatter.
        error = max(error, _VAGUE)
    highest = sigma * float(floor_mean(min(likeliest * np.exp(2 * error), _MOST_COILS)))
    if error <= _VAGUE or sigma < NOISE_FREE * boxes.levels.max():
        return highest
    # Denoising, or a mean over voxels, leaves a floor far above the scatter. Then only
    # the decay limits it.
    shares = np.nan_to_num(floor_share(evidence.slices, boxes.levels))
    return max(highest, float(np.median(shares)) * darkest)
