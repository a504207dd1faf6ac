"""The smooth map of the noise level that best agrees with scattered readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from dipy_nlc.noise.profile import SIGNIFICANT
from dipy_nlc.scan.arrays import Floats, Mask

_WAVES = (13, 13, 4)  # cosines along each axis
_AMPLITUDES = (0.01, 0.03, 0.1, 0.3, 1.0)  # of the longest wave, in log sigma
_DOME = 0.5
_SLICE_STIFFNESS = (1.0, 0.1)  # a slab may be thin or as thick as it is wide
_OUTLIER_ABOVE, _OUTLIER_BELOW = 3.0, 6.0  # errors; signal and motion only add
_UNIFORM_WITHIN = 0.03
_NEGLIGIBLE = 1e-3  # the readings' information on a wave, over the prior's
_ROUNDS = 5


@dataclass(frozen=True)
class Readings:
    """Readings of log sigma, with their (readings, 3) places and standard errors.

    Those that are not sure count only once they agree with the others.
    """

    places: Floats
    values: Floats
    errors: Floats
    is_sure: Mask | bool = True


@dataclass(frozen=True)
class Field:
    """A fitted sigma, and how far the scatter reads above it.

    Attributes
    ----------
    sigma : float or ndarray, shape (x, y, z)
    offset : float
        In log sigma, beyond what chance explains.
    error : float
        The standard error of log sigma where the scan has been read.
    """

    sigma: float | Floats
    offset: float
    error: float


def _cosines(places: Floats, size: int, waves: int) -> Floats:
    # The margin lets the map slope at the image's border.
    phase = np.pi * ((places + 0.5) / size + 0.25) / 1.5
    return np.cos(phase[:, None] * np.arange(min(waves, size)))


def _dome(body: Floats, x: Floats, y: Floats) -> Floats:
    centre, spread = body
    return np.exp(
        -(((x - centre[0]) / spread[0]) ** 2 + ((y - centre[1]) / spread[1]) ** 2) / 2
    )


def fit_field(
    grid: Sequence[int],
    floor: Readings | None,
    scatter: Readings | None = None,
    limits: Readings | None = None,
    mismatch: float = 0.0,
    body: Any = None,
) -> Field:
    """Fit a Gaussian process, as rough as the evidence calls for.

    Parameters
    ----------
    grid : sequence of 3 ints
        The shape of the map.
    floor : Readings or None
        From the floor's mean. They set the map's scale.
    scatter : Readings, optional
        From the scatter of tissue. With ``floor``, they may all be off by one factor.
    limits : Readings, optional
        Upper limits, which count only where the map would exceed them.
    mismatch : float, optional
        The standard error of that factor's log, if nothing but chance causes it.
    """
    kinds = [(k, r) for k, r in enumerate((floor, scatter, limits)) if r is not None]
    kind = np.concatenate([np.full(len(r.values), k) for k, r in kinds])
    places, values, errors = (
        np.concatenate([getattr(r, name) for _, r in kinds])
        for name in ("places", "values", "errors")
    )
    axes = [_cosines(*each) for each in zip(places.T, grid, _WAVES, strict=True)]
    waves = np.indices([axis.shape[1] for axis in axes])
    kept = (waves**2).sum(0) < _WAVES[0] ** 2
    features = np.einsum("ni,nj,nk->nijk", *axes)[:, kept]
    features = np.c_[features, _dome(body, places[:, 0], places[:, 1])]
    design = np.c_[features, (kind == 1) * (floor is not None)]
    # The prior's standard deviations: the mean, each wave, then the offset.
    spectrum = (1 + (waves[:, kept] ** 2).sum(0) / 4) ** -2.0
    priors = {
        (amplitude, offset > mismatch, stiffness): np.r_[
            10,
            (amplitude * spectrum * stiffness ** (waves[2, kept] > 0))[1:],
            _DOME * (amplitude > 0),
            offset,
        ]
        for amplitude, stiffness in [(0, 1), *product(_AMPLITUDES, _SLICE_STIFFNESS)]
        for offset in (mismatch, 1.0)[: 1 + design[:, -1].any()]
    }
    is_sure = np.concatenate(
        [np.broadcast_to(r.is_sure, len(r.values)) for _, r in kinds]
    )
    centre = np.median(values[is_sure & (kind < 2)])
    trust, scale = (is_sure & (kind < 2)) * 1.0, np.ones(len(kind))
    for number in range(_ROUNDS):
        weighted = design.T * (trust / (scale * errors) ** 2)
        normal, moment = weighted @ design, weighted @ (values - centre)
        fits = {key: _solve(normal, moment, prior) for key, prior in priors.items()}
        # A map and an offset must each earn their place.
        cost = SIGNIFICANT**2 / 2
        best = max(fits, key=lambda k: fits[k][0] - cost * np.count_nonzero(k[:2]))
        weights = fits[best][1]
        misfit = (values - centre - design @ weights) / errors
        for own in (kind == k for k, _ in kinds if k < 2):
            scale[own] = max(1, 1.48 * np.median(np.abs(misfit[own & is_sure])))
        # With no scatter to show it, the map may rise unseen between the readings.
        prior = priors[_AMPLITUDES[-1] if scatter is None else best[0], *best[1:]]
        doubt = _doubt(normal, prior, features) if number == 0 else 0
        tail = np.where(misfit > 0, _OUTLIER_ABOVE, _OUTLIER_BELOW)
        tail = tail * np.hypot(scale, doubt / errors)
        exceeded = (misfit < -SIGNIFICANT) | ((trust > 0) & (misfit < 0))
        trust = np.where(kind < 2, 1 / (1 + (misfit / tail) ** 4), exceeded)
    offset = float(weights[-1] * best[1])
    roughest = max(key for key in fits if fits[key][0] > fits[best][0] - 1)
    error = float(np.quantile(_doubt(normal, priors[roughest], features), 0.75))
    fitted = centre + (features @ weights[:-1])[(kind < 2) & (trust > 0.1)]
    if np.ptp(np.quantile(fitted, [0.02, 0.98])) < _UNIFORM_WITHIN:
        return Field(float(np.exp(fitted.mean())), offset, error)
    coefficients = np.zeros(kept.shape, np.float32)
    coefficients[kept] = weights[:-2]
    axes = [
        _cosines(np.arange(n, dtype=float), n, k)
        for n, k in zip(grid, _WAVES, strict=True)
    ]
    axes = [axis.astype(np.float32) for axis in axes]
    log_sigma = np.einsum("ijk,xi,yj,zk->xyz", coefficients, *axes, optimize=True)
    x, y = np.ogrid[: grid[0], : grid[1]]
    log_sigma += (weights[-2] * _dome(body, x, y))[..., None]
    # Far from any reading, a slope says nothing.
    log_sigma = log_sigma.clip(
        *(np.array([fitted.min() - 0.2, fitted.max() + 0.2]) - centre).tolist()
    )
    return Field(np.exp(log_sigma + float(centre), order="C"), offset, error)


def _factor(normal: Floats, prior: Floats) -> tuple[Mask, Floats]:
    """Return which weights the readings move, and their whitened precision's root."""
    # Most waves are too short for these readings to move, and each costs cubic time.
    seen = prior**2 * normal.diagonal() > _NEGLIGIBLE
    scale = prior[seen]
    precision = normal[seen][:, seen] * np.outer(scale, scale) + np.eye(len(scale))
    return seen, cholesky(precision, lower=True, check_finite=False)


def _solve(normal: Floats, moment: Floats, prior: Floats) -> tuple[float, Floats]:
    """Return the log evidence and the weights."""
    seen, factor = _factor(normal, prior)
    weights = np.zeros_like(prior)
    weights[seen] = prior[seen] * cho_solve((factor, True), (prior * moment)[seen])
    return moment @ weights / 2 - np.log(np.diag(factor)).sum(), weights


def _doubt(normal: Floats, prior: Floats, features: Floats) -> Floats:
    """Return the map's posterior standard deviation at (places, waves) features."""
    seen, factor = _factor(normal, prior)
    rows = np.c_[features, np.zeros(len(features))] * prior
    spread = solve_triangular(factor, rows[:, seen].T, lower=True)
    return np.sqrt((spread**2).sum(0) + (rows[:, ~seen] ** 2).sum(1))
