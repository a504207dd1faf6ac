"""Choosing the best evidence of a scan's noise."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike

from dipy_nlc.arrays import Floats, as_mask, as_series
from dipy_nlc.noise.body import above_floor
from dipy_nlc.noise.evidence import Evidence
from dipy_nlc.noise.given import contradiction, separate
from dipy_nlc.noise.law import coils_at_mean, floor_mean
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.noise.sources import from_air, from_noise_scan, from_tissue

_COILS_AGREE_WITHIN = 1.6


def estimate_noise(
    data: ArrayLike,
    gtab: GradientTable | None = None,
    *,
    sigma: ArrayLike | None = None,
    n_coils: ArrayLike | None = None,
    noise_scan: ArrayLike | None = None,
    noise_mask: ArrayLike | None = None,
) -> NoiseEstimate:
    """Find a scan's noise level and effective coil count.

    The best evidence is used: the given values, then a noise-only scan or region,
    then air in the scan, then the tissue itself. In doubt, the floor is set low.

    Parameters
    ----------
    data : array_like, shape (..., volumes)
        Magnitude or real-valued images. Without ``gtab``, a 2-D or 3-D array is one
        image.
    gtab : GradientTable, optional
        The volumes' diffusion weighting. Without it, air alone sets sigma where
        there is any, and averaged volumes go unnoticed.
    sigma : float or array_like, optional
        The standard deviation of one real channel of one coil, in image units: a
        number, a spatial map, or an array with all of the data's axes.
    n_coils : float or array_like, optional
        The effective number of coils, in the same forms.
    noise_scan : array_like, optional
        Magnitudes acquired without excitation, on the data's intensity scale.
    noise_mask : array_like of the data's spatial shape, optional
        A region of the data that holds only noise.

    Returns
    -------
    NoiseEstimate
        With ``sigma``, ``n_coils`` and ``source``.

    Raises
    ------
    ValueError
        If the noise scan or mask contradicts the data. A given value that does so
        is kept, with a warning.
    """
    if gtab is not None and not isinstance(gtab, GradientTable):
        raise ValueError(
            "gtab must be a GradientTable; trace_gradient_table makes one."
        )
    data = as_series(data, None if gtab is None else len(gtab.bvals))
    if gtab is None and data.ndim in (2, 3):
        data = data[..., None]
    complete = sigma is not None and n_coils is not None
    if (noise_scan is not None) + (noise_mask is not None) + complete > 1:
        raise ValueError(
            "Give only one of a noise scan, a noise mask, and sigma with n_coils."
        )
    level, level_factors = separate("sigma", sigma, data.shape)
    coils, coil_factors = separate("n_coils", n_coils, data.shape)
    evidence = Evidence(
        np.atleast_2d(data),
        None if gtab is None else np.asarray(gtab.bvals, float),
        np.zeros((data.shape[-1], 3)) if gtab is None else np.nan_to_num(gtab.bvecs),
        None
        if noise_mask is None
        else as_mask(noise_mask, data.shape[:-1], "noise mask"),
    )
    if level is not None and (message := contradiction(level, evidence.sigmas_shown())):
        warnings.warn(f"The given sigma {message} It is used as given.", stacklevel=2)
    if level is not None and coils is not None:
        noise = NoiseEstimate(level, coils, "user")
    else:
        noise = _best(evidence, noise_scan, coils)
        if level is not None:
            noise = _with_sigma(noise, level, evidence)
        elif coils is not None:
            noise = _with_coils(noise, coils)
    noise = replace(noise, has_floor=noise.has_floor and not evidence.is_real_valued)
    if level_factors is None and coil_factors is None:
        return noise
    # What is not given by volume keeps the floor, as averaging magnitudes does.
    base, ones = float(np.median(noise.base_n_coils)), np.ones(data.shape[-1])
    if level is None:
        level_factors = floor_mean(base) / floor_mean(base * np.asarray(coil_factors))
    elif coils is None and (evidence.air or noise.variance_ratio is not None):
        means = floor_mean(base) / np.asarray(level_factors)
        coil_factors = np.array([coils_at_mean(mean) / base for mean in means])
    factors = [ones if f is None else f for f in (level_factors, coil_factors)]
    return replace(noise, variance_ratio=None, volume_factors=np.stack(factors))


def _best(
    evidence: Evidence, noise_scan: Any, n_coils: float | Floats | None
) -> NoiseEstimate:
    if noise_scan is not None:
        return from_noise_scan(evidence, noise_scan)
    if evidence.air is not None:
        return from_air(evidence, evidence.air)
    return from_tissue(evidence, None if n_coils is None else float(np.median(n_coils)))


def _with_sigma(
    found: NoiseEstimate, sigma: float | Floats, evidence: Evidence
) -> NoiseEstimate:
    """Return the user's sigma, with the coil count that keeps the floor found."""
    given = replace(found, base_sigma=sigma, source="user")
    if found.source in ("tissue", "none") and found.base_n_coils == 1:
        return given  # no floor was measured
    ratio = np.asarray(found.base_sigma / sigma)
    if ratio.ndim and evidence.bvals is not None:
        tissue = above_floor(evidence.data, evidence.bvals, found)
        ratio = ratio[tissue] if tissue.any() else ratio
    mean = np.median(ratio) * floor_mean(found.base_n_coils)
    return replace(given, base_n_coils=coils_at_mean(mean))


def _with_coils(found: NoiseEstimate, n_coils: float | Floats) -> NoiseEstimate:
    """Return the user's coil count, with the sigma that keeps the floor found."""
    if found.source in ("tissue", "none"):
        return replace(found, base_n_coils=n_coils, has_floor=True)
    typical = float(np.median(n_coils))
    if abs(np.log(typical / found.base_n_coils)) > np.log(_COILS_AGREE_WITHIN):
        warnings.warn(
            f"The given n_coils contradicts the data: it is {typical:.3g}, but the "
            f"noise shows about {found.base_n_coils:.3g}. It is an effective number, "
            "not the coil's channel count. Sigma is set so that the floor is right.",
            stacklevel=3,
        )
    sigma = found.base_sigma * floor_mean(found.base_n_coils) / floor_mean(n_coils)
    return replace(found, base_sigma=sigma, base_n_coils=n_coils)
