"""Figures of a fit's maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dipy_nlc.models.description import DIFFUSIVITY, FRACTION
from dipy_nlc.report.regions import Outlines
from dipy_nlc.report.slices import NotebookFigure, View, choose_slices


@dataclass(frozen=True)
class Panel:
    """One map to draw, in the unit that its colour bar names."""

    title: str
    values: NDArray[Any]
    unit: str
    cmap: str
    ceiling: float = np.inf


def display_unit(unit: str) -> tuple[float, str]:
    """Return the factor on values in a unit for display, and their unit then."""
    return (1e3, "10⁻³ mm²/s") if unit == DIFFUSIVITY else (1, unit)


def plot_fit(
    fit: Any,
    *,
    slices: int | Sequence[int] | None = None,
    std: bool = False,
    affine: NDArray[np.float64] | None = None,
) -> Figure:
    """Draw a fit's maps, with colour bars and units.

    Parameters
    ----------
    fit : NLCFit
        Of a volume or a slice. A list of voxels is drawn as histograms.
    slices : int or sequence of int, optional
        Indices on the third axis, one row each. By default, the mask's middle.
    std : bool, optional
        Draw each map's standard deviation instead.
    affine : ndarray, shape (4, 4), optional
        The scan's, for true proportions and the radiological orientation.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook displays it, and ``savefig`` saves it. Pyplot is not involved.
    """
    return draw_panels(fit_panels(fit, std=std), np.asarray(fit.mask), slices, affine)


def fit_panels(fit: Any, *, std: bool = False) -> list[Panel]:
    """Return a panel for each of a fit's maps, or for their standard deviations."""
    panels: list[Panel] = []
    for name, parameter in fit.settings.signal_model.maps.items():
        factor, unit = display_unit(parameter.unit)
        values = factor * (fit.std[name] if std else getattr(fit, name))
        cmap = "magma" if std else "viridis" if panels else "gray"
        ceiling = 1.0 if unit == FRACTION and not std else np.inf
        title = parameter.label
        title = f"SD of {title}" if std else title
        panels.append(Panel(title, values, unit, cmap, ceiling))
    return panels


def draw_panels(
    panels: Sequence[Panel],
    mask: NDArray[np.bool_],
    slices: int | Sequence[int] | None,
    affine: NDArray[np.float64] | None,
    outlines: Outlines | None = None,
) -> Figure:
    """Draw maps side by side, on scales from 0 that suit their values in the mask.

    With ``outlines``, the maps are zoomed to these regions and scaled for them.
    """
    if mask.ndim not in (2, 3):
        return _draw_histograms(panels, mask)
    mask = np.atleast_3d(mask)
    rows = choose_slices(mask, 1) if slices is None else np.ravel(slices).tolist()
    if not rows or not all(-mask.shape[2] <= index < mask.shape[2] for index in rows):
        raise ValueError(
            f"slices must lie from 0 to {mask.shape[2] - 1}, not {slices}."
        )
    view = View.of(affine, crop_to=outlines.surroundings(affine) if outlines else mask)
    width, height = view.panel_size(mask)
    legend = outlines.legend_inches if outlines else 0
    if outlines and len(panels) < 4:  # the page has room for larger ones
        width, height = 1.35 * width, 1.35 * height
    # Margins in inches leave room for the labels, whatever the slices' shape.
    size = width * len(panels) + 0.4, height * len(rows) + 1.1 + legend
    figure = NotebookFigure(figsize=size)
    margins = {"left": 0.3 / size[0], "right": 1 - 0.1 / size[0], "wspace": 0.04}
    margins |= {
        "bottom": 0.75 / size[1],
        "top": 1 - (0.35 + legend) / size[1],
        "hspace": 0.04,
    }
    grid = figure.subplots(len(rows), len(panels), squeeze=False, gridspec_kw=margins)
    for column, panel in zip(grid.T, panels, strict=True):
        values = np.where(mask, np.atleast_3d(panel.values), np.nan)
        groups = outlines.values(values) if outlines else [values[mask]]
        top = min(top_of_scale(*(x.clip(min=0) for x in groups)), panel.ceiling)
        negative = [-x[x < 0] for x in groups if (x < 0).any()]
        bottom = -top_of_scale(*negative) if negative else 0
        for axes, index in zip(column, rows, strict=True):
            image = view.show(axes, values, index, panel.cmap, vmin=bottom, vmax=top)
            if outlines:
                outlines.draw(axes, view, index)
        column[0].set_title(panel.title)
        figure.colorbar(
            image,
            cax=column[-1].inset_axes((0.04, -0.2 / height, 0.92, 0.11 / height)),
            orientation="horizontal",
            label=panel.unit,
            extend="max" if top < panel.ceiling else "neither",
        ).ax.locator_params(nbins=4)
    for axes, index in zip(grid[:, 0], rows, strict=True):
        axes.set_ylabel(f"slice {index}")
    if outlines:
        outlines.add_legend(figure)
    return figure


def top_of_scale(*groups: NDArray[Any]) -> float:
    """Return the top of a colour scale that shows each group of values."""
    tops = []
    for values in (x[np.isfinite(x)] for x in groups if np.isfinite(x).any()):
        # A few wild voxels, as in a map of SD, must not leave the rest dark.
        upper, extreme = np.percentile(values, [75, 99])
        tops.append(min(1.15 * extreme, 4 * upper) or extreme)
    return float(max(tops, default=0) or 1)


def _draw_histograms(panels: Sequence[Panel], mask: NDArray[np.bool_]) -> Figure:
    figure = NotebookFigure(figsize=(2.8 * len(panels), 2.8), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(row, panels, strict=True):
        values = np.asarray(panel.values, float)[mask]
        axes.hist(values[np.isfinite(values)], bins=40)
        axes.set(title=panel.title, xlabel=panel.unit)
    row[0].set_ylabel("voxels")
    return figure
