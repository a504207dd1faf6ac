"""The figures of the study of losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = Mapping[str, Any]

BOUND = "Cramér-Rao bound"
SCORES = {"bias": "Bias", "sd": "SD", "rmse": "RMSE"}
_MARKERS = "sv^oD"
_GROUP_HALF_WIDTH = 0.3


def plot_scores(rows: Sequence[Row]) -> Figure:
    """Draw the bias, standard deviation and RMSE of each parameter and method.

    Parameters
    ----------
    rows : sequence of mapping
        Each has ``n_coils``, ``snr``, ``method`` and ``parameter``, and in percent
        ``bias``, ``sd``, ``rmse``, ``bias_spread``, ``sd_spread`` and ``rmse_spread``.
        Rows of the method ``BOUND`` need only ``sd``.

    Returns
    -------
    matplotlib.figure.Figure
        A row of panels for each score, and a column for each parameter.
    """
    parameters = list(dict.fromkeys(row["parameter"] for row in rows))
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplots(len(SCORES), len(parameters), sharex=True, squeeze=False)
    for column, parameter in zip(axes.T, parameters, strict=True):
        by_method: dict[str, list[Row]] = {}
        for row in rows:
            if row["parameter"] == parameter:
                by_method.setdefault(row["method"], []).append(row)
        bounds = by_method.pop(BOUND)
        for ax, score in zip(column, SCORES, strict=True):
            _draw_methods(ax, by_method, score)
        _draw_bounds(column[1], [row["sd"] for row in bounds])
        column[0].axhline(0, color="0.6", linewidth=0.8, zorder=0)
        for ax in column[1:]:
            ax.set_ylim(bottom=0)
        column[0].set_title("S0 of one coil" if parameter == "S0" else parameter)
        labels = [f"N = {row['n_coils']}\nSNR {row['snr']}" for row in bounds]
        column[-1].set_xticks(range(len(labels)), labels)
    for ax, title in zip(axes[:, 0], SCORES.values(), strict=True):
        ax.set_ylabel(f"{title} (%)")
    handles, names = axes[1, 0].get_legend_handles_labels()
    figure.legend(
        handles, names, loc="outside lower center", ncols=len(names), frameon=False
    )
    return figure


def _draw_methods(ax: Axes, by_method: Mapping[str, Sequence[Row]], score: str) -> None:
    offsets = np.linspace(-_GROUP_HALF_WIDTH, _GROUP_HALF_WIDTH, len(by_method))
    for index, (method, rows) in enumerate(by_method.items()):
        ax.errorbar(
            np.arange(len(rows)) + offsets[index],
            [row[score] for row in rows],
            [row[f"{score}_spread"] for row in rows],
            fmt=_MARKERS[index % len(_MARKERS)],
            markersize=5,
            label=method,
        )


def _draw_bounds(ax: Axes, bounds: Sequence[float]) -> None:
    centres, reach = np.arange(len(bounds)), 1.3 * _GROUP_HALF_WIDTH
    ax.hlines(bounds, centres - reach, centres + reach, "k", "dashed", label=BOUND)
