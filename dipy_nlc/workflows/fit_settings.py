"""The options of a fit that are the same for every subject."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable, gradient_table
from dipy.data import default_sphere

from dipy_nlc.reconst.adc import NLCADCModel
from dipy_nlc.reconst.ivim import NLCIVIMModel
from dipy_nlc.reconst.tensor import NLCTensorModel
from dipy_nlc.workflows.base import check_choice
from dipy_nlc.workflows.inputs import ScanOptions

MODELS: dict[str, Any] = {
    "ivim": NLCIVIMModel,
    "adc": NLCADCModel,
    "dti": NLCTensorModel,
}


@dataclass(frozen=True)
class FitSettings:
    """What decides a subject's results, other than its files.

    The attributes are the options of ``dipy_fit_nlc`` of the same names.
    """

    model: str
    loss: str
    fit_method: str | None
    bounds: dict[str, tuple[float, float]] | None
    device: str
    seed: int
    scan: ScanOptions
    nifti_tensor: bool = False
    label_names: dict[int, str] = field(default_factory=dict)

    @property
    def directional(self) -> bool:
        """Whether the model reads the b-vectors."""
        return self.model == "dti"

    @property
    def has_network(self) -> bool:
        """Whether the method trains a network."""
        return self.fit_method != "mle"

    def build_model(self, gtab: GradientTable | None, *, progress: bool = False) -> Any:
        """Return the model for one gradient table."""
        given = {"fit_method": self.fit_method, "bounds": self.bounds}
        return MODELS[self.model](
            gtab,
            loss=self.loss,
            device=self.device,
            seed=self.seed,
            progress=progress,
            **{name: value for name, value in given.items() if value is not None},
        )

    def completed(self) -> "FitSettings":
        """Return the settings with the model's defaults, or raise ValueError."""
        check_choice("model", self.model, MODELS)
        # With a faultless table, an error can only be the options'.
        bvals = np.array([0, 20, 50, 100, 200, 400, *[1000] * 12])
        bvecs = default_sphere.vertices[: bvals.size]
        model = self.build_model(gradient_table(bvals, bvecs=bvecs, b0_threshold=0))
        bounds = None if self.directional else dict(model.bounds)
        return replace(self, fit_method=model.fit_method, bounds=bounds)

    def describe(self) -> dict[str, Any]:
        """Return the settings as one flat record."""
        record = asdict(self)
        scan = record.pop("scan")
        return {**record, **scan.pop("levels"), **scan}


def parse_bounds(
    bounds: Sequence[str] | Mapping[str, tuple[float, float]] | None,
) -> dict[str, tuple[float, float]] | None:
    """Read ``["D=0,0.003"]`` or ``["D", "0", "0.003"]`` as limits by name."""
    if bounds is None or isinstance(bounds, Mapping):
        return None if bounds is None else dict(bounds)
    text = " ".join(map(str, bounds))
    words = re.findall(r"[^\s=,:;()]+", text)
    try:
        triples = list(zip(words[::3], words[1::3], words[2::3], strict=True))
        limits = {name: (float(low), float(high)) for name, low, high in triples}
    except ValueError:
        limits = {}
    if not limits or len(limits) < len(triples):
        raise ValueError(
            "--bounds takes NAME=LOW,HIGH once for each parameter, with decimal "
            f"points, as in D=0,0.003; not {text!r}."
        )
    return limits


def parse_label_names(names: Sequence[str] | None) -> dict[int, str]:
    """Read ``["1=pancreas", "2=liver"]`` as names by label."""
    parsed = {}
    for item in names or ():
        label, _, name = str(item).partition("=")
        if not (label.strip().isdecimal() and name.strip()):
            raise ValueError(
                f"--label_names takes NUMBER=NAME, as in 2=liver; not {item!r}."
            )
        parsed[int(label)] = name.strip()
    return parsed
