"""How tissue scatters about any smooth decay, cell by cell and volume by volume.

The residual of a basis that spans every plausible decay, kurtosis and floor included,
holds noise alone. Nothing that is read from it can mistake a decay's shape for a floor.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import chi2

from dipy_nlc.arrays import Floats, Mask, sample, usable
from dipy_nlc.noise.law import variance_at_mean
from dipy_nlc.physics.protocol import lowest_b

_CELL_VOXELS = 100
_MOST_SAMPLES = 2_000_000
_GHOST_LEVEL = 0.04  # of the brightest tissue
_LEVELS = 8  # that stand for the spread of signals in a cell
_TOLERATED_LEAK = 0.05  # of the noise, from the first basis function left out


@dataclass(frozen=True)
class Patches:
    """Small boxes of a scan, or runs of a list of voxels.

    Attributes
    ----------
    values : ndarray, shape (cells, voxels, volumes)
    box : tuple of int, or None
        The shape of one box; None for a list.
    centres : tuple of ndarray
        The boxes' centres along each axis.
    filled : ndarray of bool
        Which points of that grid have a box.
    """

    values: Floats
    box: tuple[int, ...] | None = None
    centres: tuple[Floats, ...] = ()
    filled: Mask | None = None


def _extent(
    data: NDArray[Any], volume: int, floor: float
) -> tuple[list[tuple[int, int]], float]:
    """Return the body's bounding box and least brightness, from part of one volume."""
    steps = [-(-size // 128) for size in data.shape[:3]]
    image = data[:: steps[0], :: steps[1], :: steps[2], volume]
    image = np.nan_to_num(image, posinf=0, neginf=0)
    darkest = max(1.3 * floor, _GHOST_LEVEL * float(np.quantile(image, 0.99)))
    bright = image > darkest
    extents = []
    for axis, step in enumerate(steps):
        share = bright.sum(tuple({0, 1, 2} - {axis}))
        inside = np.flatnonzero(share >= 0.1 * share.max()) * step
        extents.append((inside[0], min(inside[-1] + step, data.shape[axis])))
    return extents, darkest


def cut_boxes(data: NDArray[Any], bvals: Floats, floor: float) -> Patches | None:
    """Return a bounded grid of boxes of (x, y, z, volumes) above ``floor``."""
    volumes = data.shape[-1]
    extents, darkest = _extent(data, int(bvals.argmin()), floor)
    spans = [stop - start for start, stop in extents]
    # mppca wants odd sides, and more voxels than volumes.
    depth = 3 if spans[2] >= 3 else 1
    side = int(np.ceil(np.sqrt(max(70, 1.5 * volumes) / depth))) | 1
    box = (side, side, depth)
    if np.less(spans, box).any():
        return None
    counts = np.rint(np.divide(spans, box)).astype(int)
    while counts.prod() * np.prod(box) * volumes > _MOST_SAMPLES and counts.max() > 1:
        counts[np.argmax(counts * (1, 1, 3) * (counts > 1))] -= 1
    starts = [
        np.linspace(start, stop - size, count + 2 * (count == 1)).astype(int)
        for (start, stop), size, count in zip(extents, box, counts, strict=True)
    ]
    starts = [
        s[1:2] if count == 1 else s for s, count in zip(starts, counts, strict=True)
    ]
    rows = [
        (s[:, None] + np.arange(n)).ravel() for s, n in zip(starts, box, strict=True)
    ]
    grid = data[np.ix_(*rows)].reshape(
        counts[0], side, counts[1], side, -1, depth, volumes
    )
    values = grid.transpose(0, 2, 4, 1, 3, 5, 6).reshape(*counts, -1, volumes)
    filled = np.asarray(usable(values).all(-1))
    planes = values.reshape(*counts, side * side, depth, volumes)
    filled &= np.all(
        planes.any(axis=3), axis=(-2, -1)
    )  # not blanked in any slice of any volume
    brightness = values[filled][..., lowest_b(bvals)].mean(-1)
    # Air is as good a sample of the noise as tissue, and boxes at the skin need it.
    filled[filled] = np.quantile(brightness, 0.6 if floor else 0.2, axis=-1) > darkest
    if filled.sum() < 4:
        return None
    centres = tuple(s + size // 2 for s, size in zip(starts, box, strict=True))
    return Patches(values[filled].astype(float), box, centres, filled)


def cut_runs(data: NDArray[Any], most_samples: int = _MOST_SAMPLES) -> Patches | None:
    """Return runs of a bounded sample of the usable voxels of (..., volumes)."""
    everywhere = np.broadcast_to(True, data.shape[:-1])
    values = data[sample(everywhere, max(1, most_samples // data.shape[-1]))]
    values = values[usable(values)].astype(float)
    if not len(values):
        return None
    size = min(_CELL_VOXELS, len(values))
    return Patches(
        values[: len(values) // size * size].reshape(-1, size, data.shape[-1])
    )


@lru_cache(maxsize=4)
def _decay_basis(table: bytes) -> tuple[Floats, Floats]:
    """Return the principal curves of plausible decays, and their rms amplitudes."""
    bvals, *bvecs = np.frombuffer(table).reshape(4, -1)
    rng = np.random.default_rng(0)
    count = 600
    axes = rng.normal(size=(count, 3))
    cosines = axes @ bvecs / np.linalg.norm(axes, axis=1, keepdims=True)
    if np.linalg.matrix_rank(bvecs, tol=1e-2) < 2:  # placeholders, or one direction
        cosines = np.ones_like(cosines)
    across, extra, fast, share, floor = rng.uniform(size=(5, count, 1))
    tissue = np.exp(-bvals * 1e-3 * (0.2 + 2.5 * across**2 + 1.5 * extra * cosines**2))
    blood = np.exp(-bvals * 0.005 * 40**fast)
    curves = np.hypot(0.4 * share * blood + (1 - 0.4 * share) * tissue, 0.3 * floor)
    return _principal(curves)


def _principal(curves: Floats) -> tuple[Floats, Floats]:
    amplitudes, basis = np.linalg.eigh(curves.T @ curves / len(curves))
    return basis[:, ::-1], np.sqrt(np.abs(amplitudes[::-1]))


@dataclass(frozen=True)
class Cells:
    """The residual variance in each cell, and the signals that it goes with.

    Attributes
    ----------
    variance : ndarray, shape (cells, volumes)
        The mean squared residual.
    mixing : ndarray, shape (volumes, volumes)
        Turns the samples' variances into those of the residuals.
    freedom : ndarray, shape (volumes,)
        The degrees of freedom behind one entry of ``variance``.
    levels : ndarray, shape (cells, levels, volumes)
        Equally common mean magnitudes in each cell.
    complete : bool
        Whether the protocol left room for all of the basis that the SNR calls for.
    voxels : int
        In each cell.
    """

    variance: Floats
    mixing: Floats
    freedom: Floats
    levels: Floats
    complete: bool
    voxels: int

    @classmethod
    def measure(cls, values: Floats, bvals: Floats | None, bvecs: Floats) -> "Cells":
        """Project (cells, voxels, volumes) off the decays that a protocol allows.

        Without b-values, the data's own principal components serve as the decays.
        """
        volumes = values.shape[-1]
        most = volumes - max(1, volumes // 4)
        signal = np.sqrt((values**2).mean((0, 1)).max())
        if bvals is None:
            basis, amplitudes = _principal(values.reshape(-1, volumes) / signal)
            amplitudes = amplitudes * (amplitudes > 1.3 * amplitudes[most])
        else:
            basis, amplitudes = _decay_basis(np.vstack([bvals, bvecs.T]).tobytes())
        power = np.median(((values @ basis[:, most:]) ** 2).mean((1, 2)))
        noise = max(np.sqrt(power), 1e-5 * signal)
        needed = int((amplitudes * signal > _TOLERATED_LEAK * noise).sum())
        kept = basis[:, : min(needed, most)]
        leftover = np.eye(volumes) - kept @ kept.T
        residuals = values @ leftover
        sound = _without_corrupt(residuals, volumes - kept.shape[1])
        variance = (residuals**2).mean(1, where=sound) + (1e-7 * signal) ** 2
        share = np.diag(leftover).clip(1e-9, 1)
        per_sample = variance.sum(1, keepdims=True) / share.sum()
        levels = _levels(values - residuals, per_sample * (1 - share))
        mixing = leftover**2 + 1e-12
        voxels = values.shape[1]
        return cls(variance, mixing, voxels * share, levels, needed <= most, voxels)

    def __getitem__(self, index: Mask) -> "Cells":
        variance, levels = self.variance[index], self.levels[index]
        return Cells(
            variance, self.mixing, self.freedom, levels, self.complete, self.voxels
        )

    def spread(self, ratio: Floats) -> Floats:
        """Return each cell's plain standard deviation, as in a single acquisition."""
        return np.sqrt(self.variance.sum(1) / (ratio @ self.mixing).sum())

    def sigma_of(self, spread: Floats, n_coils: float | None, ratio: Floats) -> Floats:
        """Return the sigma at which each cell's magnitudes have this ``spread``."""
        sigma, weights = spread, self.freedom * ratio / (self.freedom @ ratio)
        for _ in range(4):
            sigma = spread / np.sqrt(self.relative_variance(sigma, n_coils) @ weights)
        return sigma

    def relative_variance(self, sigma: Floats, n_coils: float | None) -> Floats:
        """Return (cells, volumes) variances over sigma²; they shrink near the floor."""
        if n_coils is None:
            return np.ones_like(self.variance)
        return variance_at_mean(self.levels / sigma[:, None, None], n_coils).mean(1)

    def deviances(self, expected: Floats) -> Floats:
        """Return each entry's deviance from an expected ``variance``."""
        ratio = self.variance / expected
        return self.freedom * np.maximum(ratio - 1 - np.log(ratio), 0)


def _without_corrupt(residuals: Floats, freedom: int) -> Mask:
    """Mark the voxels whose residuals hold no spike or dropout."""
    energy = (residuals**2).sum(-1, keepdims=True)
    limit = 1.3 * chi2.isf(1e-4, freedom) / chi2.median(freedom)
    return energy <= limit * np.median(energy, axis=1, keepdims=True)


def _levels(fitted: Floats, error_variance: Floats) -> Floats:
    """Summarise fitted signals by a few levels, less the spread that noise adds."""
    groups = np.array_split(np.sort(fitted, axis=1), min(_LEVELS, fitted.shape[1]), 1)
    levels = np.stack([group.mean(1) for group in groups], axis=1)
    mean = fitted.mean(1, keepdims=True)
    true_variance = np.maximum(fitted.var(1) - error_variance, 0)
    shrink = np.sqrt(true_variance / np.maximum(levels.var(1), 1e-300))
    return mean + (levels - levels.mean(1, keepdims=True)) * shrink[:, None]
