"""Which files a fit writes, under DIPY's names, and what is in its maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dipy.data import default_sphere
from dipy.io.peaks import save_pam, tensor_to_pam
from dipy.reconst.dti import color_fa

from dipy_nlc.io.images import Image, image_stem, save_image
from dipy_nlc.workflows.base import check_choice, check_image_names

SIDECAR = "nlc.json"

_METRICS = {
    "ivim": ("S0_predicted", "perfusion_fraction", "D_star", "D"),
    "adc": ("S0_predicted", "adc"),
    "dti": (
        "fa",
        "md",
        "rd",
        "ad",
        "ga",
        "rgb",
        "mode",
        "evec",
        "eval",
        "tensor",
        "s0",
    ),
}
_ATTRIBUTE_OF = {"s0": "S0_hat", "evec": "evecs", "eval": "evals"}
_TENSOR_METRICS_WITH_STD = ("fa", "md", "s0")
_FSL_TENSOR_ORDER = [0, 1, 3, 2, 4, 5]


def output_names(
    model: str,
    save_metrics: Sequence[str] | None,
    names: Mapping[str, Any],
    *,
    report: bool,
) -> dict[str, str]:
    """Return one subject's file names by key, such as "out_D" and "out_D_std".

    Parameters
    ----------
    model : {"ivim", "adc", "dti"}
        The signal model.
    save_metrics : sequence of str or None
        The maps to save; all of the model's by default.
    names : mapping
        The values of the ``--out_<map>`` options.
    report : bool
        Whether the report and its picture are written.
    """
    chosen = {}
    for metric in save_metrics or _METRICS[model]:
        check_choice("save_metrics", metric, _METRICS[model])
        name = chosen[f"out_{metric}"] = str(names[f"out_{metric}"])
        if model != "dti" or metric in _TENSOR_METRICS_WITH_STD:
            stem = image_stem(name)
            chosen[f"out_{metric}_std"] = f"{stem}_std{name.removeprefix(stem)}"
    chosen |= {key: str(names[key]) for key in ("out_status", "out_residual")}
    chosen["out_mask"] = "fit_mask.nii.gz"
    check_image_names(chosen)
    if model == "dti" and not save_metrics:
        chosen["out_pam"] = "peaks.pam5"
    if report:
        chosen |= {"out_picture": "maps.png", "out_report": "report.html"}
    return chosen


def write_maps(
    paths: Mapping[str, Path], model: str, fit: Any, like: Image, *, nifti_tensor: bool
) -> None:
    """Write those of a fit's maps that have a key of `output_names` in `paths`."""
    for metric in _METRICS[model]:
        path, attribute = paths.get(f"out_{metric}"), _ATTRIBUTE_OF.get(metric, metric)
        if path is None:
            continue
        if metric == "tensor":
            _save_tensor(path, fit, like, nifti_tensor)
        elif metric == "rgb":
            colours = color_fa(np.nan_to_num(fit.fa).clip(0, 1), fit.evecs)
            save_image(path, 255 * np.nan_to_num(colours), like, dtype=np.uint8)
        else:
            # Shape measures such as the mode divide by zero outside the mask.
            with np.errstate(divide="ignore", invalid="ignore"):
                values = np.array(getattr(fit, attribute))
            values[~fit.mask] = 0
            save_image(path, values, like)
        if std_path := paths.get(f"out_{metric}_std"):
            save_image(std_path, fit.std[attribute], like)
    save_image(paths["out_status"], fit.status, like, dtype=np.uint16)
    save_image(paths["out_residual"], fit.residual, like)
    save_image(paths["out_mask"], fit.mask, like, dtype=np.uint8)
    if "out_pam" in paths:
        evals, evecs = (np.nan_to_num(x).astype("f4") for x in (fit.evals, fit.evecs))
        peaks = tensor_to_pam(
            evals,
            evecs.swapaxes(-1, -2),  # it takes rows, and TensorFit gives columns
            like.affine,
            sphere=default_sphere,
            generate_peaks_indices=False,
            npeaks=1,
        )
        save_pam(paths["out_pam"], peaks)


def _save_tensor(path: Path, fit: Any, like: Image, nifti_tensor: bool) -> None:
    elements = fit.lower_triangular()
    if nifti_tensor:
        save_image(
            path, elements[..., None, :], like, intent=("symmetric matrix", (3,))
        )
    else:
        save_image(path, elements[..., _FSL_TENSOR_ORDER], like)
