"""Choosing the best evidence of a scan's noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.noise import given
from dipy_nlc.noise.air import Air, find_air, is_flat, read_region
from dipy_nlc.noise.cells import Cells, Patches, cut_boxes, cut_runs
from dipy_nlc.noise.law import Floats, coils_at_mean, floor_mean
from dipy_nlc.noise.pattern import cell_sigmas, extremes, smooth, to_voxels
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.noise.scan import read_noise_scan
from dipy_nlc.noise.sparse import model_spread
from dipy_nlc.noise.tissue import find_averaging, find_coils
from dipy_nlc.noise.voxels import as_mask, as_series, sample, usable

_UNIFORM_WITHIN = 1.12
_STEP_AT_SKIN = 1.4
_QUICK_SAMPLES = 60_000
_LEAST_VOLUMES_FOR_PATTERN = 5


@dataclass(frozen=True)
class _Scan:
    """A series, with the measurements of its noise made when they are first needed."""

    data: NDArray[Any]
    bvals: Floats | None
    bvecs: Floats
    n_coils: float | None
    region: NDArray[np.bool_] | None

    @cached_property
    def image(self) -> NDArray[Any] | None:
        """The data as (x, y, z, volumes), unless it is a list of voxels."""
        if self.data.ndim == 3:
            return self.data[:, :, None]
        return self.data if self.data.ndim == 4 else None

    @cached_property
    def air(self) -> Air | None:
        if self.region is not None:
            values = self.data[sample(self.region, 5000)].astype(float)
            values = values[usable(values)]
            if len(values) and not is_flat(values, self.bvals):
                raise ValueError(
                    "The noise mask contradicts the data: its signal changes between "
                    "volumes, so it holds tissue or a ghost."
                )
            return read_region(self.data, self.region, self.bvals, self.n_coils)
        if self.image is None:
            return None
        air = find_air(self.image, self.bvals, self.n_coils)
        return air and replace(air, mask=air.mask.reshape(self.data.shape[:-1]))

    @cached_property
    def glimpse(self) -> Patches | None:
        return cut_runs(self.data, _QUICK_SAMPLES)

    @cached_property
    def patches(self) -> Patches | None:
        if self.data.shape[-1] < 3:
            return None
        floor = self.air.sigma * floor_mean(self.air.n_coils) if self.air else 0
        boxes = None
        if self.image is not None and self.bvals is not None:
            boxes = cut_boxes(self.image, self.bvals, float(floor))
        return boxes or (None if self.air else cut_runs(self.data))

    def measure(self, patches: Patches) -> Cells:
        return Cells.measure(patches.values, self.bvals, self.bvecs)

    @cached_property
    def cells(self) -> Cells:
        assert self.patches is not None
        return self.measure(self.patches)

    @property
    def has_floor(self) -> bool:
        """Magnitudes are never negative, unless air shows a floor all the same."""
        if self.air is not None:
            return bool((self.data[sample(self.air.mask, 5000)] < 0).mean() < 0.1)
        return self.glimpse is None or not (self.glimpse.values < 0).any()

    def sigmas_shown(self) -> Floats:
        """Return a low and a high reading of sigma, from a quick look at the data."""
        glimpse = self.glimpse
        if glimpse is None or self.data.shape[-1] < 5 or len(glimpse.values) < 2:
            return np.empty(0)
        cells = self.measure(glimpse)
        by_volume = cells.variance / cells.mixing.sum(0)
        measured = np.sqrt(by_volume[:, cells.freedom > 0.2 * cells.voxels])
        low, high = np.quantile(measured, [0.2, 0.8])
        return np.array([low if cells.complete else low / 10, high])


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
        If the noise scan or mask contradicts the data. A given sigma that does so
        is kept, with a warning.
    """
    data = as_series(data, None if gtab is None else len(gtab.bvals))
    if gtab is None and data.ndim in (2, 3):
        data = data[..., None]
    shape = data.shape[:-1]
    level, level_factors = (None, None)
    coils, coil_factors = (None, None)
    if sigma is not None:
        level, level_factors = given.separate("sigma", sigma, data.shape)
    if n_coils is not None:
        coils, coil_factors = given.separate("n_coils", n_coils, data.shape)
    if noise_scan is not None and noise_mask is not None:
        raise ValueError("Give a noise scan or a noise mask, not both.")
    scan = _Scan(
        data if shape else data[None],
        None if gtab is None else np.asarray(gtab.bvals, float),
        _directions(gtab, data.shape[-1]),
        None if coils is None else float(np.median(coils)),
        None if noise_mask is None else as_mask(noise_mask, shape, "noise mask"),
    )
    if level is not None:
        given.warn_if_contradicted(level, scan.sigmas_shown())
        noise = NoiseEstimate(level, 1.0, "user")
        if coils is None:
            noise = _coils_for(scan, noise, noise_scan)
    elif noise_scan is not None:
        noise = _from_noise_scan(scan, noise_scan)
    elif scan.air is not None and scan.has_floor:
        noise = _from_air(scan, scan.air)
    else:
        noise = _from_tissue(scan)
    if coils is not None:
        noise = replace(noise, base_n_coils=coils, has_floor=True)
    if level_factors is not None or coil_factors is not None:
        ones = np.ones(data.shape[-1])
        factors = [ones if f is None else f for f in (level_factors, coil_factors)]
        noise = replace(noise, variance_ratio=None, volume_factors=np.stack(factors))
    return noise


def _directions(gtab: GradientTable | None, volumes: int) -> Floats:
    return np.zeros((volumes, 3)) if gtab is None else np.nan_to_num(gtab.bvecs)


def _coils_for(scan: _Scan, noise: NoiseEstimate, noise_scan: Any) -> NoiseEstimate:
    """Add the coil count that goes with the user's sigma."""
    sigma = noise.base_sigma
    if noise_scan is not None:
        found = _from_noise_scan(scan, noise_scan)
        mean = np.median(found.base_sigma / sigma) * floor_mean(found.base_n_coils)
        return replace(
            found, base_sigma=sigma, base_n_coils=coils_at_mean(mean), source="user"
        )
    if not scan.has_floor:
        return replace(noise, has_floor=False)
    if air := scan.air:
        in_air = np.median(sigma[air.mask]) if isinstance(sigma, np.ndarray) else sigma
        coils = coils_at_mean(air.sigma * floor_mean(air.n_coils) / in_air)
        return NoiseEstimate(sigma, coils, "user", air.variance_ratio, True, air.mask)
    found = _from_tissue(scan, None if np.ndim(sigma) else float(sigma))
    return replace(found, base_sigma=sigma, source="user")


def _from_noise_scan(scan: _Scan, noise_scan: Any) -> NoiseEstimate:
    sigma, n_coils, typical = read_noise_scan(
        noise_scan, scan.data.shape[:-1], scan.n_coils
    )
    shown = scan.sigmas_shown()
    if scan.air and not len(shown):
        shown = np.array([1, 2]) * scan.air.sigma
    if message := given.contradiction(typical, shown):
        raise ValueError(f"The noise scan {message} Leave it out, or rescale it.")
    ratio = scan.air.variance_ratio if scan.air else _tissue_averaging(scan)
    return NoiseEstimate(sigma, n_coils, "noise scan", ratio)


def _tissue_averaging(scan: _Scan) -> Floats | None:
    if scan.patches is None or scan.bvals is None or not scan.cells.complete:
        return None
    return find_averaging(scan.cells, scan.bvals)


def _ratio(scan: _Scan, ratio: Floats | None) -> Floats:
    return np.ones(scan.data.shape[-1]) if ratio is None else ratio


def _map(scan: _Scan, patches: Patches, grid: Floats) -> Floats:
    assert scan.image is not None
    voxels = to_voxels(grid, patches.centres, scan.image.shape[:-1])
    return voxels.reshape(scan.data.shape[:-1])


def _from_air(scan: _Scan, air: Air) -> NoiseEstimate:
    """Take N from the air, and sigma too unless it rises inside the body."""
    source = "air" if scan.region is None else "noise mask"
    noise = NoiseEstimate(
        air.sigma, air.n_coils, source, air.variance_ratio, True, air.mask
    )
    if air.smoothed or scan.data.shape[-1] < _LEAST_VOLUMES_FOR_PATTERN:
        return noise
    if (patches := scan.patches) is None:
        return noise
    ratio = _ratio(scan, air.variance_ratio)
    sigmas, trust = cell_sigmas(patches, scan.cells, air.n_coils, ratio)
    grid = smooth(patches, sigmas, trust)
    low, high = extremes(patches, grid, trust) / air.sigma
    if high < _UNIFORM_WITHIN:
        return noise
    n_coils = air.n_coils
    if low > _STEP_AT_SKIN and n_coils > 1:
        # A g-factor rises smoothly from the air. A step comes from correlated coils,
        # which add variance in tissue and leave the floor as it is.
        n_coils = max(1.0, n_coils / low**2)
        if scan.n_coils is not None:
            grid = grid * np.sqrt(n_coils / air.n_coils)
    sigma = _map(scan, patches, np.maximum(grid, air.sigma))
    return replace(
        noise, base_sigma=sigma, base_n_coils=n_coils, source=f"{source} and tissue"
    )


def _from_tissue(scan: _Scan, known_sigma: float | None = None) -> NoiseEstimate:
    has_floor, patches = scan.has_floor, scan.patches
    if patches is None:
        return NoiseEstimate(np.nan, 1.0, "none", has_floor=has_floor)
    cells, averaging = scan.cells, _tissue_averaging(scan)
    ratio, n_coils = _ratio(scan, averaging), scan.n_coils
    if n_coils is None and has_floor:
        known = (
            None if known_sigma is None else np.full(len(cells.variance), known_sigma)
        )
        n_coils = find_coils(cells, patches.values, ratio, known)
    sigmas, trust = cell_sigmas(patches, cells, n_coils, ratio)
    sigma: float | Floats = float(
        np.quantile(sigmas, 0.5, weights=trust, method="inverted_cdf")
    )
    if not cells.complete and scan.bvals is not None:
        limit = model_spread(patches.values, scan.bvals, scan.bvecs)
        sigmas, sigma = sigmas * min(1, limit / sigma), min(sigma, limit)
    if patches.box is not None and len(ratio) >= _LEAST_VOLUMES_FOR_PATTERN:
        grid = smooth(patches, sigmas, trust)
        low, high = extremes(patches, grid, trust)
        if high / low > _UNIFORM_WITHIN:
            sigma = _map(scan, patches, grid)
    return NoiseEstimate(sigma, n_coils or 1.0, "tissue", averaging, has_floor)
