"""The noise estimate that each kind of evidence gives."""

from dataclasses import replace
from typing import Any

import numpy as np

from dipy_nlc.arrays import Floats
from dipy_nlc.noise.air import Air
from dipy_nlc.noise.cells import Patches
from dipy_nlc.noise.evidence import Evidence
from dipy_nlc.noise.given import contradiction
from dipy_nlc.noise.pattern import UNIFORM_WITHIN, cell_sigmas, smooth, to_voxels
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.noise.scan import read_noise_scan
from dipy_nlc.noise.sparse import model_spread
from dipy_nlc.noise.tissue import find_coils

_STEP_AT_SKIN = 1.4
_LEAST_VOLUMES_FOR_PATTERN = 5


def _map(evidence: Evidence, patches: Patches, grid: Floats) -> Floats:
    assert evidence.image is not None
    voxels = to_voxels(grid, patches.centres, evidence.image.shape[:-1])
    return voxels.reshape(evidence.data.shape[:-1])


def from_noise_scan(evidence: Evidence, noise_scan: Any) -> NoiseEstimate:
    """Read a noise-only scan, and refuse one that the data contradict."""
    sigma, n_coils, typical = read_noise_scan(noise_scan, evidence.data.shape[:-1])
    shown = evidence.sigmas_shown()
    if evidence.air and not len(shown):
        shown = np.array([1, 2]) * evidence.air.sigma
    if message := contradiction(typical, shown):
        raise ValueError(f"The noise scan {message} Leave it out, or rescale it.")
    return NoiseEstimate(sigma, n_coils, "noise scan", evidence.averaging)


def from_air(evidence: Evidence, air: Air) -> NoiseEstimate:
    """Take N from the air, and sigma too unless it rises inside the body."""
    source = "air" if evidence.region is None else "noise mask"
    noise = NoiseEstimate(
        air.sigma, air.n_coils, source, air.variance_ratio, air_mask=air.mask
    )
    if air.smoothed or evidence.data.shape[-1] < _LEAST_VOLUMES_FOR_PATTERN:
        return noise
    if (patches := evidence.patches) is None:
        return noise
    ratio = evidence.by_volume(air.variance_ratio)
    sigmas, trust = cell_sigmas(patches, evidence.cells, air.n_coils, ratio)
    grid, low, high = smooth(patches, sigmas, trust)
    low, high = low / air.sigma, high / air.sigma
    if high < UNIFORM_WITHIN:
        return noise
    n_coils = air.n_coils
    if low > max(_STEP_AT_SKIN, high / low) and n_coils > 1:
        # A g-factor goes on rising inside the body. A step at the skin comes from
        # correlated coils, which add variance in tissue and leave the floor as it is.
        n_coils = max(1.0, n_coils / low**2)
    sigma = _map(evidence, patches, np.maximum(grid, air.sigma))
    return replace(
        noise, base_sigma=sigma, base_n_coils=n_coils, source=f"{source} and tissue"
    )


def from_tissue(evidence: Evidence, n_coils: float | None) -> NoiseEstimate:
    """Take sigma from the tissue's scatter, and N too unless it is given."""
    has_floor, patches = evidence.has_floor, evidence.patches
    if patches is None:
        return NoiseEstimate(np.nan, 1.0, "none", has_floor=has_floor)
    cells, ratio = evidence.cells, evidence.by_volume(evidence.averaging)
    if evidence.is_real_valued:
        n_coils = None
    elif n_coils is None and has_floor:
        n_coils = find_coils(cells, patches.values, ratio)
    sigmas, trust = cell_sigmas(patches, cells, n_coils, ratio)
    typical = float(np.quantile(sigmas, 0.5, weights=trust, method="inverted_cdf"))
    if not cells.complete and evidence.bvals is not None:
        limit = min(
            typical, model_spread(patches.values, evidence.bvals, evidence.bvecs)
        )
        sigmas, typical = sigmas * limit / typical, limit
    noise = NoiseEstimate(
        typical, n_coils or 1.0, "tissue", evidence.averaging, has_floor
    )
    if patches.box is None or len(ratio) < _LEAST_VOLUMES_FOR_PATTERN:
        return noise
    grid, low, high = smooth(patches, sigmas, trust)
    if high / low < UNIFORM_WITHIN:
        return noise
    return replace(noise, base_sigma=_map(evidence, patches, grid))
