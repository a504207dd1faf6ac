"""How sigma varies over the image."""

import warnings

import numpy as np
from dipy.denoise.localpca import mppca
from scipy import ndimage
from scipy.interpolate import make_interp_spline

from dipy_nlc.arrays import Floats
from dipy_nlc.noise.cells import Cells, Patches
from dipy_nlc.noise.law import floor_mean
from dipy_nlc.noise.tissue import split_variance

UNIFORM_WITHIN = 1.12  # the ratio of sigmas below which a map is not worth its errors


def _mppca_spread(patches: Patches, ratio: Floats) -> Floats:
    """Return DIPY's MP-PCA estimate for each box, with averaged volumes scaled up."""
    assert patches.box is not None
    side, _, depth = patches.box
    strip = (patches.values / np.sqrt(ratio)).reshape(-1, side, depth, len(ratio))
    centres = np.s_[side // 2 :: side, side // 2, depth // 2]
    mask = np.zeros(strip.shape[:-1], bool)
    mask[centres] = True
    radius = np.array(patches.box) // 2
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0 / 0
        _, spread = mppca(strip, mask=mask, patch_radius=radius, return_sigma=True)
    return np.nan_to_num(spread[centres])


def cell_sigmas(
    patches: Patches, cells: Cells, n_coils: float | None, ratio: Floats
) -> tuple[Floats, Floats]:
    """Return each cell's sigma, and how far to trust it.

    MP-PCA sets aside motion that neighbours share, and the split of the variance sets
    aside scatter that they do not. What is left of either only adds, so the lower
    counts.
    """
    spread = cells.spread(ratio)
    if patches.box is not None:
        found = np.maximum(_mppca_spread(patches, ratio), 1e-3 * spread)
        # MP-PCA reads a few percent low, so it prevails only where it differs.
        spread = np.where(found < 0.85 * spread, found / 0.95, spread)
    sigma = cells.sigma_of(spread, n_coils, ratio)
    split = split_variance(cells, n_coils, ratio)
    scattered = ~split.calm
    cautious = split.sigma / (1 + np.minimum(split.relative_error, 0.5))
    sigma = np.where(scattered, np.minimum(sigma, cautious), sigma)
    if n_coils is not None:  # no signal lies below the floor
        darkest = np.sort(patches.values.mean(1), axis=1)[:, : 1 + len(ratio) // 8]
        ceiling = 1.05 * darkest.mean(1) / floor_mean(n_coils)
        sigma = np.clip(ceiling, 0.05 * sigma, sigma)
    return sigma, np.where(scattered, 0.02, 1.0)


def smooth(
    patches: Patches, sigma: Floats, trust: Floats
) -> tuple[Floats, float, float]:
    """Return a smooth sigma on the patches' whole grid, and a low and a high value."""
    assert patches.filled is not None
    nearest = ndimage.distance_transform_edt(
        ~patches.filled, return_distances=False, return_indices=True
    )
    log_sigma, weights = np.zeros((2, *patches.filled.shape))
    log_sigma[patches.filled], weights[patches.filled] = np.log(sigma), trust
    log_sigma = log_sigma[tuple(nearest)]
    # Edges and vessels give lone high readings.
    usual = ndimage.median_filter(log_sigma, 3, mode="nearest")
    log_sigma = np.clip(log_sigma, usual - 0.1, usual + 0.1)
    weights += 1e-6

    def blur(image: Floats) -> Floats:
        total, weight = (
            ndimage.gaussian_filter(x, 0.9, mode="nearest")
            for x in (image * weights, weights)
        )
        return total / weight

    blurred = blur(log_sigma)
    values = np.exp(blurred[patches.filled])
    low, high = np.quantile(values, [0.05, 0.95], weights=trust, method="inverted_cdf")
    # Blurring flattens a peak and lifts its flanks; blurring the rest restores them.
    return np.exp(blurred + blur(log_sigma - blurred)), low, high


def to_voxels(
    grid: Floats, centres: tuple[Floats, ...], shape: tuple[int, ...]
) -> Floats:
    """Interpolate values at the boxes' centres to every voxel."""
    grid = grid.astype(np.float32)
    for axis, (points, size) in enumerate(zip(centres, shape, strict=True)):
        basis = make_interp_spline(
            points, np.eye(len(points)), k=min(1, len(points) - 1)
        )
        spread = basis(np.clip(np.arange(size), points[0], points[-1])).astype(
            np.float32
        )
        grid = np.moveaxis(np.tensordot(spread, grid, (1, axis)), 0, axis)
    return grid
