"""Urine, bile and muscle, which fall to the floor at high b and stay there."""

from dataclasses import dataclass

import numpy as np

from dipy_nlc.noise.profile import SIGNIFICANT
from dipy_nlc.noise.region import (
    Floor,
    local_mean,
    lower_envelope,
    ratio,
    read_moments,
)
from dipy_nlc.noise.slices import Slices
from dipy_nlc.scan.arrays import Floats, Mask

_FALLEN = 1.5  # the least ratio of the first shell to the last
_LEVELLED = 0.12  # the fall over the last quarter of the b-values
_MOST_LEFT = 0.06  # of the floor, that signal may still add at the highest b
_SLOWEST = 1e-3  # mm²/s


@dataclass(frozen=True)
class Plateaus(Floor):
    """Voxels at the floor at the highest b, with their squared mean over variance."""

    sharpness: float


def _last_shells(slices: Slices) -> tuple[Mask, Mask] | None:
    """Mark the highest shell, and the last that lies a quarter below it."""
    if slices.bvals is None or not slices.shell.any():
        return None
    earlier = slices.shell[slices.bvals <= 0.76 * slices.bvals.max()]
    return slices.shell == earlier.max(initial=0), slices.last


def read_plateau(slices: Slices, mask: Mask) -> Plateaus | None:
    """Read a region, or return None if it has not reached the floor."""
    if (shells := _last_shells(slices)) is None or slices.bvals is None:
        return None
    before, last = shells
    if (moments := read_moments(slices, mask, last)) is None:
        return None
    # Perfusion has faded by a quarter of the way.
    first = slices.shell[slices.bvals <= 0.26 * slices.bvals.max()].max(initial=0)
    three = (slices.shell == first, before, last)
    bvals, means = ([x[s].mean() for s in three] for x in (slices.bvals, moments.mean))
    left = _signal_left(np.array(bvals), np.array(means) / means[-1])
    if max(left, _anatomy_left(slices, moments.mask, last)) > _MOST_LEFT:
        return None
    unbiased = moments.mean / moments.stored_mean
    earlier, level = (slices.filled @ (unbiased * s / s.sum()) for s in shells)
    # What is left of the signal goes with each voxel's own fall.
    share = left / max(means[1] / means[2] - 1, 1e-9)
    level = level - share * (earlier - level)
    sharpness = means[-1] ** 2 / moments.variance[last].mean()
    spread = (1 + share) * float(sharpness * last.sum()) ** -0.5
    return Plateaus(
        moments.mask,
        level,
        spread,
        moments.independent**-0.5,
        moments.correlation,
        sharpness,
    )


def _signal_left(bvals: Floats, means: Floats) -> float:
    """Return the share of the last of three means that is not floor.

    Signal and floor add in squares, and the signal goes on falling as it has done.
    """
    (first, second), power, floor = np.diff(bvals), means**2, 1.0
    if first == 0 or power[1] <= 1:
        return 0.0
    for _ in range(20):
        fall = (power[1] - floor) / max(power[0] - floor, 1e-9)
        fall = min(fall ** (second / first), np.exp(-2 * _SLOWEST * second))
        floor = max((1 - fall * power[1]) / (1 - fall), 0)
    return 1 - floor**0.5


def _anatomy_left(slices: Slices, mask: Mask, last: Mask) -> float:
    """Return the share of the last shell's mean that goes with the unweighted image.

    Signal that never decays has that image's texture, and the floor has none.
    """
    images = [slices.mean(s) for s in (slices.shell == 0, last)]
    first, level = (ratio(x, local_mean(x, mask, 7)[0])[mask] - 1 for x in images)
    error = level.std() / np.sqrt(first @ first + 1e-9)
    return float(first @ level / (first @ first + 1e-9) - SIGNIFICANT * error) / 2


def find_plateaus(slices: Slices, valid: Mask) -> Plateaus | None:
    """Return the darkest ``valid`` voxels that have fallen and levelled off."""
    if (shells := _last_shells(slices)) is None or not slices.is_image:
        return None
    before, last = (slices.mean(shell) for shell in shells)
    first = slices.mean(slices.shell == 0)
    # Flatness proves nothing in what has not fallen, such as fat.
    fallen = valid & (local_mean(first - _FALLEN * last, valid, 3)[0] > 0)
    if not fallen.any():
        return None
    both = (before + last) / 2
    change = ratio(before - last, local_mean(both, valid, 3)[0])
    darker = valid & (both <= np.median(both[valid]))
    # Read from windows, it allows for the noise's correlation.
    near, wide = (local_mean(change, valid, size)[0] for size in (3, 9))
    spread = 3 * 1.48 * np.median(np.abs(near - wide)[darker])
    # Choosing voxels by their own fall would select noise that hides it.
    dark = lower_envelope(slices, both, spread / 2, fallen)
    fall, count = local_mean(change, dark, slices.side | 1)
    levelled = dark & (fall + 2 * spread / np.sqrt(count) < _LEVELLED)
    return read_plateau(slices, levelled)
