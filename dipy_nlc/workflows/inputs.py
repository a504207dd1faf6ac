"""The inputs that the fit, noise and correct commands have in common."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dipy_nlc.io.images import is_nifti_name
from dipy_nlc.io.paths import PathLike, existing_file
from dipy_nlc.io.subjects import Subject, find_subjects, is_pattern
from dipy_nlc.study.messages import check_choice
from dipy_nlc.study.settings import Settings


def gather_inputs(
    dwi: PathLike,
    *,
    sigma: PathLike | float | None,
    n_coils: PathLike | float | None,
    exclude_volumes: Sequence[int] | None,
    vector_length: str | None,
    b_range: Sequence[float] | None = None,
    **files: PathLike | None,
) -> tuple[list[Subject], Settings]:
    """Sort a command's arguments into subjects and the options that they share.

    The keywords of `files` are roles: bval, bvec, mask, labels, noise, noise_scan
    and noise_mask. Any of them may have wildcards.
    """
    if vector_length is not None:
        check_choice("vector_length", vector_length, ("scale", "ignore"))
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
    options = Settings(
        levels,
        tuple(sorted(set(exclude_volumes or ()))),
        None if b_range is None else tuple(map(float, b_range)),
        vector_length,
    )
    return [_find_mask(subject) for subject in find_subjects(dwi, files)], options


def parse_named(option: str, given: Sequence[str] | Mapping[str, Any] | None) -> Any:
    """Read --bounds, as ``["D=0,0.003"]`` or ``["D", "0", "0.003"]``, or --fixed."""
    if given is None or isinstance(given, Mapping):
        return given and dict(given)
    size, form = (3, "LOW,HIGH") if option == "bounds" else (2, "VALUE")
    text = " ".join(map(str, [given] if isinstance(given, str) else given))
    words = re.findall(r"[^\s=,:;()]+", text)
    try:
        rows = list(zip(*(words[k::size] for k in range(size)), strict=True))
        parsed = {name: tuple(map(float, numbers)) for name, *numbers in rows}
    except ValueError:
        parsed = {}
    if not parsed or len(parsed) < len(rows):
        example = "D=0,0.003" if option == "bounds" else "D_star=0.05"
        raise ValueError(
            f"--{option} takes NAME={form} once for each parameter, with decimal "
            f"points, as in {example}; not {text!r}."
        )
    return {
        name: numbers if size == 3 else numbers[0] for name, numbers in parsed.items()
    }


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
