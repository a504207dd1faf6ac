"""Reading the noise from a scan taken without excitation."""

from typing import Any

import numpy as np
from scipy import ndimage

from dipy_nlc.arrays import Floats, as_series, sample, usable
from dipy_nlc.noise.air import noise_law
from dipy_nlc.noise.pattern import UNIFORM_WITHIN

_SMOOTHING = (2.5, 2.5, 1.0)  # voxels


def read_noise_scan(
    scan: Any, shape: tuple[int, ...]
) -> tuple[float | Floats, float, float]:
    """Return sigma, N and the median sigma of a noise-only scan.

    Sigma is a map if it varies and the scan has the data's spatial ``shape``.
    """
    scan = as_series(scan, None).astype(np.float32)
    scan = (
        scan[..., None] if scan.shape == shape or scan.ndim != len(shape) + 1 else scan
    )
    filled = usable(scan)
    if filled.sum() * scan.shape[-1] < 100 or (scan[filled] < 0).mean() > 0.1:
        raise ValueError("The noise scan is blank, too small or no magnitude image.")
    pattern = np.ones(filled.shape, np.float32)
    if filled.ndim == 3:
        total, weight = (
            ndimage.gaussian_filter(image.astype(np.float32), _SMOOTHING)
            for image in (np.where(filled, scan.mean(-1), 0), filled)
        )
        typical = np.median(total[filled] / weight[filled])
        local = (total / typical + 1e-4) / (weight + 1e-4)
        low, high = np.quantile(local[filled], [0.05, 0.95])
        # With few repeats, the smoothed noise itself varies this much.
        chance = 4 * scan[filled].std() / typical / np.sqrt(200 * scan.shape[-1])
        if high / low > UNIFORM_WITHIN + chance:
            pattern = local
    index = sample(filled, 30_000)
    sigma, n_coils = noise_law(scan[index] / pattern[index][:, None].astype(float))
    mapped = pattern.shape == shape and np.ptp(pattern) > 0
    return sigma * pattern if mapped else sigma, n_coils, sigma
