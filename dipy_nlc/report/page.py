"""One subject's report: a single HTML file that needs no network."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dipy_nlc.reconst.sample import VoxelSample
from dipy_nlc.report.curves import plot_decay, plot_residuals, plot_training
from dipy_nlc.report.html import write_page
from dipy_nlc.report.maps import Panel, display_unit, draw_panels, plot_fit
from dipy_nlc.report.methods import describe_methods
from dipy_nlc.report.noise import plot_noise
from dipy_nlc.report.quality import own_concerns
from dipy_nlc.report.slices import choose_slices
from dipy_nlc.scan.scan import Scan

_SLICES = 3
_DPI = 100


def write_report(
    path: Path,
    picture: Path,
    fit: Any,
    scan: Scan,
    sample: VoxelSample,
    record: Mapping[str, Any],
) -> None:
    """Write a fit's report, and the picture of its maps.

    Parameters
    ----------
    path, picture : Path
        The HTML file and the PNG file to write.
    fit : NLCFit, shape (x, y, z)
        The fit.
    scan : Scan
        What it was fitted to.
    sample : VoxelSample
        From `sample_voxels`.
    record : mapping
        The content of the fit's sidecar.
    """
    model, affine = fit.settings.signal_model, scan.affine
    slices = choose_slices(fit.mask, _SLICES)
    picture.write_bytes(_png(plot_fit(fit, affine=affine)))
    residual = Panel("Residual", fit.residual, "image units", "magma")
    figures = {
        "maps": plot_fit(fit, slices=slices, affine=affine) if slices[1:] else None,
        "std": plot_fit(fit, std=True, affine=affine),
        "residual": draw_panels([residual], fit.mask, None, affine),
        "noise": plot_noise(fit, scan.data, affine),
        "decay": plot_decay(sample),
        "residuals": plot_residuals(sample),
        "training": plot_training(fit.history) if len(fit.history) else None,
    }
    images = {name: _png(figure) for name, figure in figures.items() if figure}
    images.setdefault("maps", picture.read_bytes())
    methods, references = describe_methods(model, record)
    concerns = [*record["warnings"], *own_concerns(record["quality"])]
    status = fit.status[fit.mask]
    write_page(
        path,
        "report.html",
        record=record,
        concerns=[x for x in concerns if x != record["verdict"]["message"]],
        images={name: base64.b64encode(png).decode() for name, png in images.items()},
        flags={
            name: np.mean(status & bit != 0)
            for name, bit in fit.status_bits.items()
            if np.any(status & bit)
        },
        display={name: (p.label, *display_unit(p)) for name, p in model.maps.items()},
        methods=methods,
        references=references,
    )


def _png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=_DPI, facecolor="white")
    return stream.getvalue()
