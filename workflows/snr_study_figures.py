"""The four figures of the SNR study."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dipy_nlc.report.snr import draw_agreement, draw_map

Row = Mapping[str, Any]


def plot_map_grid(
    maps: Mapping[str, Mapping[str, NDArray[np.float64]]], label: str, *, scale_by: str
) -> Figure:
    """Draw slices in a grid.

    Parameters
    ----------
    maps : mapping
        2-D maps by row title, then by column title.
    label : str
        The quantity shown.
    scale_by : {"row", "column"}
        Which maps share a colour scale.

    Returns
    -------
    matplotlib.figure.Figure
        The grid.
    """
    planes = np.array([list(row.values()) for row in maps.values()])
    rows, columns = planes.shape[:2]
    figure = Figure(figsize=(2 * columns + 0.8, 2 * rows + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    by_row = scale_by == "row"
    groups = (axes, planes) if by_row else (axes.T, planes.swapaxes(0, 1))
    for group, shared in zip(*groups, strict=True):
        low, high = np.nanpercentile(shared, [0.5, 99.5])
        for ax, plane in zip(group, shared, strict=True):
            shown = draw_map(ax, plane, "", low, high)
        side = "right" if by_row else "bottom"
        figure.colorbar(shown, ax=group, location=side, label=label, aspect=12)
    for ax, title in zip(axes[0], next(iter(maps.values())), strict=True):
        ax.set_title(title)
    for ax, title in zip(axes[:, 0], maps, strict=True):
        ax.set_ylabel(title)
    return figure


def plot_method_agreement(groups: Mapping[str, Sequence[Row]]) -> Figure:
    """Draw both region methods against the repeats, for each group of rows.

    Parameters
    ----------
    groups : mapping of str to sequence of mapping
        Rows with the SNR under each method's name.

    Returns
    -------
    matplotlib.figure.Figure
        Regressions above, Bland-Altman plots below.
    """
    figure = Figure(figsize=(6 * len(groups), 5.6), layout="constrained")
    columns = iter(figure.subplots(2, 2 * len(groups)).T)
    for name, rows in groups.items():
        reference = [row["multiple_acquisition"] for row in rows]
        for method in ("conventional", "difference"):
            above, below = next(columns)
            draw_agreement(above, below, reference, [row[method] for row in rows])
            above.set_title(f"{name}: {method}")
    return figure


def plot_averages(curves: Mapping[str, Mapping[str, Sequence[Row]]]) -> Figure:
    """Draw SNR, and signal over the true error, against the number of averages.

    Parameters
    ----------
    curves : mapping
        Rows with ``averages``, ``multiple_acquisition`` and ``signal_to_error``, by
        phantom and then by reconstruction.

    Returns
    -------
    matplotlib.figure.Figure
        Two panels for each phantom.
    """
    figure = Figure(figsize=(6 * len(curves), 3.4), layout="constrained")
    panels = figure.subplots(1, 2 * len(curves), sharey=True)
    axes = iter(panels)
    quantities = {
        "multiple_acquisition": "measured SNR",
        "signal_to_error": "signal / RMSE",
    }
    for phantom, by_reconstruction in curves.items():
        for key, title in quantities.items():
            ax = next(axes)
            for name, rows in by_reconstruction.items():
                counts = [row["averages"] for row in rows]
                ax.plot(counts, [row[key] for row in rows], "o-", ms=3, label=name)
            ax.set(title=f"{phantom}: {title}", xlabel="Averages", xticks=counts)
    panels[0].set_ylim(bottom=0)
    panels[-1].legend(frameon=False)
    return figure
