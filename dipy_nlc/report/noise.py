"""The figure of a scan's noise estimate."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from dipy_nlc.arrays import sample
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.physics.protocol import lowest_b
from dipy_nlc.report.curves import BLUE, GREY, ORANGE
from dipy_nlc.report.slices import View, choose_slices

_AIR_VOXELS = 5000
_LAW_VOXELS = 200
_BINS = 60


def plot_noise(
    fit: Any, data: NDArray[np.float32], affine: NDArray[np.float64] | None
) -> Figure:
    """Draw where the air was found, its histogram against the law, and sigma's map."""
    noise, view = fit.noise, View.of(affine, crop_to=None)
    air = (
        noise.air_mask if noise.air_mask is not None and noise.air_mask.any() else None
    )
    varies = np.ndim(noise.base_sigma) > 0
    figure = Figure(figsize=(10.7, 3.3), layout="constrained")
    row = list(figure.subplots(1, 1 + varies + (air is not None), squeeze=False)[0])
    [index] = choose_slices(fit.mask if air is None else air, 1)
    axes = row.pop(0)
    plane = np.nan_to_num(data[:, :, [index]], posinf=0, neginf=0)
    image = plane[..., lowest_b(fit.model.gtab.bvals)].mean(axis=-1)
    # The square root brings out ghosts, which must stay out of the air.
    brightness = np.sqrt(image.clip(min=0))
    view.show(axes, brightness, 0, "gray", vmin=0, vmax=np.percentile(brightness, 99.5))
    inside = view.cut(fit.mask, index)
    if min(inside.shape) > 1 and inside.any() and not inside.all():
        axes.contour(inside, [0.5], colors=ORANGE, linewidths=0.8)
    if air is not None:
        tint = np.where(air[:, :, [index]], 0.65, np.nan)
        view.show(axes, tint, 0, "Blues", vmin=0, vmax=1, alpha=0.55)
    found = "no air" if air is None else "air in blue"
    axes.set_title(f"Slice {index}: {found}, mask in orange", size=10)
    if varies:
        axes = row.pop(0)
        sigma = np.where(fit.mask, noise.base_sigma, np.nan)
        shown = view.show(axes, sigma, choose_slices(fit.mask, 1)[0], "cividis", vmin=0)
        figure.colorbar(shown, ax=axes, label="image units", shrink=0.85)
        axes.set_title("Sigma", size=10)
    if air is not None:
        _draw_air_histogram(row.pop(0), data, noise, air)
    return figure


def _draw_air_histogram(
    axes: Axes, data: NDArray[np.float32], noise: NoiseEstimate, air: NDArray[np.bool_]
) -> None:
    values = data[sample(air, _AIR_VOXELS)].astype(float)
    if noise.variance_ratio is not None:  # averaged volumes follow a narrower law
        values = values[:, noise.variance_ratio > 0.9 * noise.variance_ratio.max()]
    values = values[np.isfinite(values)]
    edges = _bin_edges(values)
    axes.hist(values, edges.tolist(), density=True, color=GREY, alpha=0.5, label="air")
    local = noise[sample(air, _LAW_VOXELS)]
    sigma, n_coils = (
        np.reshape(level, (-1, 1)) for level in (local.base_sigma, local.base_n_coils)
    )
    x = np.linspace(edges[0], edges[-1], 300)
    if noise.has_floor:
        x = x[x > 0]
        law = stats.chi.pdf(x, 2 * n_coils, scale=sigma)
    else:
        law = stats.norm.pdf(x, scale=sigma)
    label = f"law for sigma = {np.median(sigma):.3g}, N = {np.median(n_coils):.3g}"
    top = axes.get_ylim()[1]
    axes.plot(x, law.mean(axis=0), color=BLUE, label=label)
    axes.set(xlabel="signal (image units)", ylabel="density", ylim=(0, 1.35 * top))
    axes.legend(frameon=False, loc="upper right")


def _bin_edges(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return bins that hold equally many grey levels, or they would form a comb."""
    low, high = values.min(), np.percentile(values, 99.9)
    levels = np.unique(values)
    step = np.median(np.diff(levels)) if levels.size > 1 else 1.0
    width = step * max(np.round((high - low) / _BINS / step), 1)
    return np.arange(low - step / 2, high + width, width)
