"""Figures of how well a fit follows its data, and of its training."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dipy_nlc.physics.protocol import shells
from dipy_nlc.reconst.gradients import trace_gradient_table
from dipy_nlc.report.maps import TITLES
from dipy_nlc.report.sample import VoxelSample, diffusivity_name

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#666666"
_B_LABEL = "b (s/mm²)"
_GROUPS = {"Slowest fifth": (0, 0.2), "Middle": (0.4, 0.6), "Fastest fifth": (0.8, 1)}


def plot_decay(sample: VoxelSample) -> Figure:
    """Draw measured and fitted decay over the floor, for slow to fast tissue."""
    figure = Figure(figsize=(10.7, 3.2), layout="constrained")
    row = figure.subplots(1, len(_GROUPS))
    name = diffusivity_name(sample.fit)
    diffusivity = getattr(sample.fit, name)
    order = np.argsort(diffusivity)
    for axes, (title, (low, high)) in zip(row, _GROUPS.items(), strict=True):
        start = int(low * order.size)
        group = order[start : max(int(high * order.size), start + 1)]
        _draw_decay(axes, sample, group)
        mean = 1e3 * diffusivity[group].mean()
        axes.set_title(f"{title}: {TITLES[name]} = {mean:.2f}·10⁻³ mm²/s", size=10)
    row[0].set_ylabel("mean signal (image units)")
    figure.legend(
        *row[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    return figure


def _draw_decay(axes: Axes, sample: VoxelSample, group: NDArray[np.intp]) -> None:
    fit = sample.fit[group]
    bvals = fit.model.gtab.bvals
    b = _by_shell(bvals, bvals)
    measured = sample.measured[group].mean(axis=0)
    expected = _by_shell(sample.expected[group].mean(axis=0), bvals)
    axes.plot(bvals, measured, "o", color=GREY, ms=4, label="measured")
    axes.plot(b, expected, "_", color=ORANGE, ms=13, mew=2, label="fitted, with noise")
    if "md" in fit.names:  # a tensor's signal exists only along given directions
        signal = _by_shell(fit.predict().mean(axis=0), bvals)
    else:
        b = bvals.max() * np.linspace(0, 1, 60) ** 2
        signal = fit.predict(trace_gradient_table(b)).mean(axis=0)
    axes.plot(b, signal, color=BLUE, label="fitted, noise-free")
    noise = fit.noise
    order = np.argsort(bvals)
    floor = np.array([np.mean(noise.mean_floor(volume)) for volume in order])
    if (floor > 0).all():
        axes.fill_between(bvals[order], floor, color="0.88", lw=0, label="noise floor")
    axes.set(xlabel=_B_LABEL, ylim=(0, None))


def plot_residuals(sample: VoxelSample) -> Figure:
    """Draw the residuals at each b-value, and each volume's mean residual."""
    figure = Figure(figsize=(10.7, 2.9), layout="constrained")
    by_b, by_volume = figure.subplots(1, 2, sharey=True)
    residuals = sample.measured - sample.expected
    sigma, unit = np.asarray(sample.fit.noise.base_sigma), "image units"
    if np.isfinite(sigma).all():
        residuals, unit = residuals / sigma[..., None], "sigma"
    bvals = sample.fit.model.gtab.bvals
    shell, b = shells(bvals), _by_shell(bvals, bvals)
    low, high = np.transpose(
        [np.percentile(residuals[:, shell == k], [25, 75]) for k in range(b.size)]
    )
    means = residuals.mean(axis=0)
    by_b.vlines(b, low, high, color=BLUE, alpha=0.45, lw=4, label="middle half")
    by_b.plot(b, _by_shell(means, bvals), "o", color=ORANGE, ms=4, label="mean")
    by_b.set(xlabel=_B_LABEL, ylabel=f"measured - fitted ({unit})")
    by_b.set_xscale("function", functions=(_root, lambda root: root * np.abs(root)))
    by_b.set_xticks(b[:: -(-b.size // 12)].round())
    by_b.set_xlim(left=-0.002 * b.max())
    by_b.tick_params(axis="x", labelsize=8)
    figure.legend(loc="outside upper left", ncols=2, frameon=False)
    by_volume.plot(means, "o", color=ORANGE, ms=4)
    by_volume.set_xlabel("volume, among those used")
    by_volume.locator_params(axis="x", integer=True)
    for axes in (by_b, by_volume):
        axes.axhline(0, color=GREY, lw=0.8)
    return figure


def plot_training(history: NDArray[Any]) -> Figure:
    """Draw the loss of each step, and its running mean."""
    figure = Figure(figsize=(10.7, 2.4), layout="constrained")
    axes = figure.subplots()
    window = max(len(history) // 40, 1)
    smooth = np.convolve(history, np.ones(window) / window, mode="valid")
    axes.plot(history, color=BLUE, alpha=0.3, lw=0.7)
    axes.plot(np.arange(smooth.size) + window // 2, smooth, color=BLUE)
    axes.set(xlabel="training step", ylabel="loss")
    # The first steps' loss is so large that it would flatten the rest.
    finite = history[np.isfinite(history)]
    low, high = np.percentile(finite, [0, 97]) if finite.size else (0, 0)
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.3 * (high - low))
    return figure


def _root(values: Any) -> Any:
    return np.sign(values) * np.sqrt(np.abs(values))


def _by_shell(values: NDArray[Any], bvals: NDArray[Any]) -> NDArray[np.float64]:
    shell = shells(bvals)
    return np.bincount(shell, values) / np.bincount(shell)
