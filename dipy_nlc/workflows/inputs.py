"""The inputs that the fit, noise and correct commands have in common."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dipy_nlc.io.images import is_nifti_name
from dipy_nlc.io.paths import PathLike, existing_file
from dipy_nlc.io.subjects import Subject, find_subjects, is_pattern


@dataclass(frozen=True)
class ScanOptions:
    """The choices, other than files, that say how to read every scan.

    Attributes
    ----------
    levels : dict of str to float
        "sigma" and "n_coils", where they were given as numbers.
    exclude_volumes : tuple of int
        Volumes to leave out, counted from 0, or from the end if negative.
    b_range : tuple of float, or None
        The lowest and highest b-value to use, in s/mm².
    """

    levels: dict[str, float] = field(default_factory=dict)
    exclude_volumes: tuple[int, ...] = ()
    b_range: tuple[float, ...] | None = None


def gather_inputs(
    dwi: PathLike,
    *,
    sigma: PathLike | float | None,
    n_coils: PathLike | float | None,
    exclude_volumes: Sequence[int] | None,
    b_range: Sequence[float] | None = None,
    **files: PathLike | None,
) -> tuple[list[Subject], ScanOptions]:
    """Sort a command's arguments into subjects and the options that they share.

    The keywords of `files` are roles: bval, bvec, mask, labels, noise, noise_scan
    and noise_mask. Any of them may have wildcards.
    """
    levels = {}
    for name, value in (("sigma", sigma), ("n_coils", n_coils)):
        if value is not None and (number := _number_or_none(name, value)) is not None:
            levels[name] = number
        elif value is not None:
            files[name] = str(value)
    rivals = (sigma, n_coils, files.get("noise_scan"), files.get("noise_mask"))
    if files.get("noise") is not None and any(item is not None for item in rivals):
        raise ValueError(
            "--noise holds the whole estimate, so it cannot go with --sigma, "
            "--n_coils, --noise_scan or --noise_mask."
        )
    if b_range is not None and not _is_range(b_range):
        raise ValueError(
            "--b_range takes a lowest and a highest b-value, as in 50 800."
        )
    if not all(isinstance(index, int) for index in exclude_volumes or ()):
        raise ValueError("--exclude_volumes takes whole numbers, counted from 0.")
    for path in (dwi, *files.values()):
        if path is not None and not is_pattern(path):
            existing_file(path)
    options = ScanOptions(
        levels,
        tuple(sorted(set(exclude_volumes or ()))),
        None if b_range is None else tuple(map(float, b_range)),
    )
    return [_find_mask(subject) for subject in find_subjects(dwi, files)], options


def all_files(subjects: Sequence[Subject]) -> set[Path]:
    """Return every input file of these subjects."""
    return {path for subject in subjects for path in subject.files.values()}


def describe_files(files: Mapping[str, Path]) -> dict[str, dict[str, str]]:
    """Return each file's name and checksum; folders may name patients, so are left."""
    described = {}
    for role, path in files.items():
        with existing_file(path).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        described[role] = {"file": path.name, "sha256": digest}
    return described


def _is_range(limits: Sequence[float]) -> bool:
    numbers = all(isinstance(limit, int | float) for limit in limits)
    return numbers and len(limits) == 2 and 0 <= limits[0] < limits[1]


def _number_or_none(name: str, value: PathLike | float) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        if is_pattern(str(value)) or Path(str(value)).expanduser().exists():
            return None
        raise ValueError(
            f"--{name} must be one number, with a decimal point, or a file; {value} is "
            "neither."
        ) from None
    if not (math.isfinite(number) and number > 0):
        raise ValueError(f"--{name} must be finite and above 0, not {value}.")
    return number


def _find_mask(subject: Subject) -> Subject:
    """Take a NIfTI in the b-vectors' place for the mask."""
    files = dict(subject.files)
    if "mask" not in files and "bvec" in files and is_nifti_name(files["bvec"]):
        files["mask"] = files.pop("bvec")
    return replace(subject, files=files)
