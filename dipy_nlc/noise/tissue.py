"""Sigma and the coil count from tissue alone.

The variance of a magnitude falls from sigma² to about half of that as its mean nears
the floor. Where that happens reveals the floor, and no shape of decay can imitate it.
Averaging and motion can, so they are fitted too, and a floor above the Rician one must
stand out against them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import chi

from dipy_nlc.arrays import Floats, Mask
from dipy_nlc.noise.cells import Cells
from dipy_nlc.noise.law import averaged_law
from dipy_nlc.physics.protocol import shells

_COIL_RANGE = (0.3, 200.0)
_SIGNIFICANT = 3.0  # standard errors
_AVERAGES = (2, 3, 4, 6, 8, 12)
_TRIAL_COILS = (1.0, 2.5, 6.0, 15.0, 40.0)
_AVERAGING_CELLS = 150
_STEP_EVIDENCE = 25.0  # in deviance
_RICIAN_UP_TO = 1.15
_LEAST_CELLS = 10


@dataclass(frozen=True)
class Split:
    """Each cell's variance, split into noise, and scatter that follows the signal."""

    sigma: Floats
    relative_error: Floats  # of sigma
    scatter_score: Floats  # in standard errors
    deviance: float

    @property
    def calm(self) -> Mask:
        """The cells that hold noise alone."""
        # Where many cells scatter plainly, many more do so slightly.
        plainly = self.scatter_score > 4
        return self.scatter_score < 2 if plainly.mean() > 0.1 else ~plainly


def _fit_parts(cells: Cells, noise: Floats, scatter: Floats) -> Split:
    """Fit ``variance`` by two parts in each cell, with reweighted least squares."""
    parts = np.stack([noise, scatter / scatter.mean(1, keepdims=True)], axis=1)
    plain = (cells.variance / noise) @ cells.freedom / cells.freedom.sum()
    expected = plain[:, None] * noise
    for _ in range(4):
        weighted = parts * (cells.freedom / 2 / expected**2)[:, None]
        information = weighted @ parts.transpose(0, 2, 1)
        covariance = np.linalg.inv(information * (1 + 1e-6 * np.eye(2)))
        variance, excess = (covariance @ weighted @ cells.variance[..., None])[..., 0].T
        variance = np.where(excess > 0, np.maximum(variance, 0.02 * plain), plain)
        expected = variance[:, None] * noise + excess.clip(0)[:, None] * parts[:, 1]
    errors = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)).T
    return Split(
        np.sqrt(variance),
        errors[0] / variance / 2,
        excess / errors[1],
        float(cells.deviances(expected).sum()),
    )


def _scatter_part(cells: Cells) -> Floats:
    return (cells.levels**2).mean(1) @ cells.mixing


def split_variance(cells: Cells, n_coils: float | None, ratio: Floats) -> Split:
    """Split each cell's variance, given N and each volume's variance ``ratio``."""
    sigma = cells.spread(ratio)
    for _ in range(2):
        noise = (cells.relative_variance(sigma, n_coils) * ratio) @ cells.mixing
        split = _fit_parts(cells, noise, _scatter_part(cells))
        sigma = split.sigma
    return split


def find_averaging(cells: Cells, bvals: Floats) -> Floats | None:
    """Return each volume's variance ratio, if it drops in a step at some b-value."""
    count = len(cells.variance)
    cells = cells[np.arange(count) % (1 + count // _AVERAGING_CELLS) == 0]
    shell, scatter = shells(bvals), _scatter_part(cells)
    if not shell.any():
        return None
    plain = {n: split_variance(cells, n, np.ones(len(bvals))) for n in _TRIAL_COILS}
    firsts = np.quantile(shell[shell > 0], np.linspace(0, 1, 12), method="lower")

    def deviance(ratio: Floats, relative: Floats) -> float:
        return _fit_parts(cells, (relative * ratio) @ cells.mixing, scatter).deviance

    steps = [
        np.where(shell >= b, 1 / k, 1) for b in np.unique(firsts) for k in _AVERAGES
    ]
    best = min(steps, key=lambda ratio: deviance(ratio, np.ones_like(scatter)))
    depths = [np.where(best < 1, 1 / k, 1) for k in _AVERAGES]
    averaged, ratio = min(
        (
            (split_variance(cells, n, r).deviance, r)
            for r in [*depths[:4], best]
            for n in plain
        ),
        key=lambda pair: pair[0],
    )
    unaveraged = min(fit.deviance for fit in plain.values())
    expected = len(cells.variance) * cells.freedom.sum() / cells.voxels
    gain = unaveraged - averaged
    return ratio if gain > max(_STEP_EVIDENCE, 1.5 * (averaged - expected)) else None


@dataclass(frozen=True)
class Law:
    """A fit of the variance law, with the error of log N and each cell's sigma."""

    n_coils: float
    log_error: float
    sigma: Floats
    dispersion: float  # 1 for a perfect model
    deviance: float


def fit_law(
    cells: Cells,
    ratio: Floats,
    *,
    uniform: bool,
    scatter: bool,
) -> Law:
    """Fit N, with one sigma or one per cell, and with one relative scatter or none."""
    signal_part = _scatter_part(cells)
    signal_part *= np.median(cells.spread(ratio)) ** 2 / signal_part.mean(0).sum()
    weights = cells.freedom / cells.freedom.sum()

    def model(x: Floats) -> tuple[Floats, Floats]:
        level = cells.spread(ratio)
        for _ in range(4):
            noise = (
                cells.relative_variance(level, np.exp(x[0])) * ratio
            ) @ cells.mixing
            expected = level[:, None] ** 2 * noise + x[1:].sum() * signal_part
            change = (cells.variance / expected) @ weights
            change = np.full_like(change, change.mean()) if uniform else change
            level = (np.median(level) if uniform else level) * change**0.5
            expected = expected * change[:, None]
        return expected, level

    def residuals(x: Floats) -> Floats:
        expected = model(x)[0]
        return (
            np.sign(cells.variance - expected) * cells.deviances(expected) ** 0.5
        ).ravel()

    size = 1 + scatter
    limits = np.array([np.log(_COIL_RANGE), (0, 1e3)])[:size].T
    start = np.array([1.0, 0.1])[:size]
    fit = least_squares(residuals, start, bounds=limits, diff_step=1e-3, ftol=1e-5)
    expected_deviance = len(cells.variance) * cells.freedom.sum() / cells.voxels
    dispersion = max(1.0, 2 * fit.cost / expected_deviance)
    covariance = np.linalg.inv(fit.jac.T @ fit.jac + 1e-6 * np.eye(size))
    # A poor fit has systematic errors, which more cells do not average away.
    error = np.sqrt(covariance[0, 0]) * dispersion**2
    return Law(
        float(np.exp(fit.x[0])), error, model(fit.x)[1], dispersion, 2 * fit.cost
    )


def _best_law(cells: Cells, ratio: Floats) -> Law:
    """Return the simplest law that fits as well as the fullest."""
    full = fit_law(cells, ratio, uniform=False, scatter=True)
    level = fit_law(cells, ratio, uniform=True, scatter=True)
    uniform = level.deviance - full.deviance < 2 * len(cells.variance) * full.dispersion
    best = level if uniform else full
    still = fit_law(cells, ratio, uniform=uniform, scatter=False)
    return still if still.deviance - best.deviance < _SIGNIFICANT**2 else best


def _dark_limit(values: Floats, sigma: Floats, ratio: Floats, n_coils: float) -> float:
    """Lower N until the floor leaves room for the darkest samples."""
    scaled = values / sigma[:, None, None]
    darkest = np.argsort(scaled.mean((0, 1)))[: 1 + len(ratio) // 8]
    rare = 0.01
    observed = np.quantile(scaled[..., darkest], 1.5 * rare)
    while n_coils > 1:
        factor, coils = averaged_law(n_coils, ratio[darkest].max(keepdims=True))[:, 0]
        if factor * chi.ppf(rare, 2 * n_coils * coils) <= observed:
            break
        n_coils = max(1.0, 0.97 * n_coils)
    return n_coils


def find_coils(cells: Cells, values: Floats, ratio: Floats) -> float:
    """Return the coil count that the tissue vouches for, and 1 in doubt.

    Parameters
    ----------
    cells : Cells
        The scatter of ``values``.
    values : ndarray, shape (cells, voxels, volumes)
    ratio : ndarray, shape (volumes,)
        Each volume's variance over a single acquisition's.
    """
    if not cells.complete or len(values) < _LEAST_CELLS:
        return 1.0
    first = fit_law(cells, ratio, uniform=False, scatter=False)
    calm = split_variance(cells, first.n_coils, ratio).calm
    if calm.sum() < _LEAST_CELLS:
        return 1.0
    law = _best_law(cells[calm], ratio)
    if law.n_coils - _RICIAN_UP_TO < _SIGNIFICANT * law.log_error * law.n_coils:
        return 1.0
    # A sharp estimate stands; a vague one gives way to its lower limit.
    n_coils = law.n_coils * np.exp(-2 * max(0.0, law.log_error - 0.05))
    return _dark_limit(values[calm], law.sigma, ratio, max(1.0, float(n_coils)))
