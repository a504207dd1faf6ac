"""A scan's files, found beside it, and several joined as one series."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.io.gradients import read_bvals, read_bvecs
from dipy_nlc.io.grids import Grid
from dipy_nlc.io.images import image_stem, load_image, read_grid, save_image
from dipy_nlc.io.sidecars import read_json
from dipy_nlc.scan.acquisition import Acquisition

LOW_B = 50
"""Up to this b-value, in s/mm², scanners often write no direction."""

_DERIVED_TYPES = re.compile(
    r"(.*_)?(E?ADC|FA|COLFA|EXP|CALC|MIP|MPR)(_.*)?|TENSOR_B0|SYNTH.*|REFORMATTED"
    r"|PROJECTION.*|SCREEN.SAVE|PHASE|IMAGINARY"
)
# Each setting that shapes the signal, and the share by which parts may differ in it.
_SETTINGS = {
    "EchoTime": ("echo time", 0.01),
    "RepetitionTime": ("repetition time", 0.1),
    "InversionTime": ("inversion time", 0.01),
    "FlipAngle": ("flip angle", 0.01),
    "MagneticFieldStrength": ("field strength", 0.01),
}
_SAME_GAIN = 1.08


@dataclass(frozen=True, eq=False)
class Part:
    """One NIfTI file of a scan, with what is known of it.

    Attributes
    ----------
    name : str
        What messages call it.
    bvals, bvecs : ndarray or None
        For each of its ``volumes``.
    fields : mapping
        Its JSON sidecar, with the keys of BIDS.
    """

    name: str
    path: Path
    grid: Grid
    volumes: int
    bvals: NDArray[np.float64] | None
    bvecs: NDArray[np.float64] | None
    fields: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Part":
        """Read an image's header, and the files beside it."""
        (grid, volumes), files = read_grid(path), files_beside(path)
        bvals = read_bvals(files["bval"], volumes) if "bval" in files else None
        bvecs = read_bvecs(files["bvec"], volumes) if "bvec" in files else None
        fields = read_fields(files.get("json"))
        # Siemens names the first volume's b-value, for which dcm2niix may write 0.
        named = re.search(r"ep_b(\d+)(t|#\d+)?$", str(fields.get("SequenceName")))
        if named and volumes == 1 and (bvals is None or not bvals.any()):
            bvals = np.array([float(named[1])])
        return cls(str(path), path, grid, volumes, bvals, bvecs, fields)

    @property
    def shells(self) -> NDArray[np.floating]:
        """The distinct b-values."""
        if self.bvals is None:
            return np.empty(0)
        return Acquisition(self.bvals).by_shell(self.bvals)

    @property
    def is_directed(self) -> bool:
        """Whether any volume has a b-vector."""
        return self.bvecs is not None and bool(self.bvecs.any())


def files_beside(image: Path) -> dict[str, Path]:
    """Return those of "bval", "bvec" and "json" that have an image's name."""
    stem = image_stem(image.name)
    found: dict[str, Path] = {}
    for role in ("bval", "bvec", "json"):
        names = [f"{stem}.{end}" for end in (role, f"{role}s", role.upper())]
        names += [f"{role}s"] * (stem in ("data", "dwi"))  # as FSL names them
        paths = [path for name in names if (path := image.parent / name).is_file()]
        if paths:
            found[role] = paths[0]
    return found


def read_fields(sidecar: Path | None) -> dict[str, Any]:
    """Read a converter's JSON sidecar, if there is one."""
    fields = read_json(sidecar) if sidecar else {}
    if not isinstance(fields, dict):
        return {}
    # dcm2niix puts the time between volumes in the place of the true one.
    if "RepetitionTimeExcitation" in fields:
        fields["RepetitionTime"] = fields["RepetitionTimeExcitation"]
    return fields


def image_types(fields: Mapping[str, Any]) -> list[str]:
    """Return the words of DICOM's image type."""
    listed = json.dumps([fields.get(key) for key in ("ImageType", "ImageTypeText")])
    return re.findall(r"[A-Z][A-Z\d_ ]*", listed)


def derived_type(fields: Mapping[str, Any]) -> str | None:
    """Return the word that marks an image as no measured magnitude, such as ADC."""
    return next(filter(_DERIVED_TYPES.fullmatch, image_types(fields)), None)


def scanner_settings(fields: Mapping[str, Any]) -> dict[str, float]:
    """Return the settings that shape the signal; being numbers, they name nobody."""
    settings = {}
    for key in _SETTINGS:
        with suppress(KeyError, TypeError, ValueError):
            settings[key] = float(fields[key])
    return settings


def difference(first: Part, second: Part) -> str | None:
    """Return what forbids joining two parts, if anything does."""
    if not second.grid.matches(first.grid):
        return "voxel grid"
    ours, theirs = scanner_settings(first.fields), scanner_settings(second.fields)
    for key, (name, share) in _SETTINGS.items():
        if key in ours.keys() & theirs and (
            abs(ours[key] - theirs[key]) > share * ours[key]
        ):
            return f"{name} ({ours[key]:g} and {theirs[key]:g})"
    both = first.fields, second.fields
    if len({str(x.get("PhaseEncodingDirection")) for x in both} - {"None"}) > 1:
        return "phase-encoding direction"
    if len({"NORM" in types for types in map(image_types, both) if types}) > 1:
        return "intensity correction"
    return None


def write_series(
    parts: Sequence[Part], image: Path, *, drop_traces: bool = False
) -> tuple[dict[str, Path], int]:
    """Join parts as one image with nothing but their geometry in its header.

    Returns the files by role, and how many volumes ``drop_traces`` left out: weighted
    ones without a direction, where the others have one.
    """
    for part in parts[1:]:
        if cause := difference(parts[0], part):
            raise ValueError(
                f"{parts[0].name} and {part.name} differ in {cause}, so they cannot "
                "be fitted as one series."
            )
    scans = [load_image(part.path) for part in parts]
    runs = [scan.data.reshape(*scan.data.shape[:3], -1) for scan in scans]
    _check_gains(parts, runs)
    tables = {
        "bvec": np.vstack(
            [np.zeros((x.volumes, 3)) if x.bvecs is None else x.bvecs for x in parts]
        )
    }
    directed = np.asarray(tables["bvec"].any(1))
    kept = np.ones_like(directed)
    known = [part.bvals for part in parts if part.bvals is not None]
    if len(known) == len(parts):
        bvals = np.concatenate(known)
        tables["bval"] = bvals[:, None]
        weighted = (bvals > LOW_B) & ~Acquisition(bvals).unweighted
        if drop_traces:
            shells = Acquisition(bvals).shells
            kept = directed | ~weighted | ~np.isin(shells, shells[directed])
    if not directed.any():
        del tables["bvec"]
    image.parent.mkdir(parents=True, exist_ok=True)
    files = {"dwi": image}
    data = np.concatenate(runs, axis=3)[..., kept]
    save_image(image, data, replace(scans[0], data=data))
    for role, table in sorted(tables.items()):
        files[role] = image.with_name(f"{image_stem(image.name)}.{role}")
        np.savetxt(files[role], table[kept].T, fmt="%.10g")
    return files, int((~kept).sum())


def _check_gains(parts: Sequence[Part], runs: Sequence[NDArray[np.float32]]) -> None:
    """Refuse parts whose unweighted volumes show them to be on different scales."""
    levels = {}
    for part, run in zip(parts, runs, strict=True):
        if part.bvals is not None and (unweighted := part.bvals < 5).any():
            image = np.nan_to_num(run[..., unweighted]).mean(-1)
            levels[part.name] = image[image >= image.mean()].mean()
    ranked = sorted(levels, key=levels.__getitem__)
    if ranked and levels[ranked[-1]] > _SAME_GAIN * levels[ranked[0]] > 0:
        raise ValueError(
            f"{ranked[-1]} is {levels[ranked[-1]] / levels[ranked[0]]:.3g} times as "
            f"bright at b = 0 as {ranked[0]}, so they differ in intensity scale and "
            "cannot be fitted as one series."
        )
