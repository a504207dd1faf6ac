"""The inputs that the fit, noise and correct commands have in common.

A flow passes its options as one mapping, by the names of its ``run``.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dipy_nlc.io.formats import is_dicom_file, is_image_name
from dipy_nlc.io.outputs import locked
from dipy_nlc.io.paths import PathLike, existing_file
from dipy_nlc.io.privacy import Secrets
from dipy_nlc.io.subjects import find_scans, find_subjects, is_pattern
from dipy_nlc.study.messages import check_choice, hiding
from dipy_nlc.study.runner import Runner
from dipy_nlc.study.settings import Settings
from dipy_nlc.study.sources import PART, Sources

RUNNING = ("resume", "n_jobs", "scheduler")
"""The options that a `Runner` takes under the same names."""

_ROLES = {
    "bvalues_files": "bval",
    "bvectors_files": "bvec",
    "mask_files": "mask",
    "noise": "noise",
    "noise_scan": "noise_scan",
    "noise_mask": "noise_mask",
}


@dataclass(frozen=True)
class Inputs:
    """The files that go with the scans, by role and with any wildcards."""

    files: dict[str, PathLike]
    labels: list[PathLike]
    wants_bvecs: bool


@contextmanager
def open_runner(
    options: Mapping[str, Any],
    describe: Callable[[Mapping[str, Any]], Settings],
    *,
    force: bool,
    needs_bvals: bool = True,
) -> Iterator[Runner]:
    """Lock the output folder, find and convert the scans, and yield their runner.

    ``describe`` makes the settings of the options.
    """
    dwi, out_dir = options["input_files"], Path(options["out_dir"]).expanduser()
    scans = find_scans(dwi)
    typed = [Path(options[x]).expanduser() for x in _ROLES if options.get(x)]
    secrets = Secrets(x for x in (*scans, *typed) if x.is_dir() or is_dicom_file(x))
    with hiding(secrets), locked(out_dir):
        if is_dicom_file(scans[0]):
            raise ValueError(
                "The input is one DICOM file; give the folder that has it."
            )
        if not scans[0].is_dir():
            existing_file(scans[0])
        series = as_list(options["series"])
        if not all(isinstance(number, int) for number in series):
            raise ValueError("--series takes series numbers, as in 5 6 7.")
        settings, inputs = describe(options), gather_inputs(options)
        subjects = find_subjects(dwi, inputs.files, inputs.labels)
        cache = out_dir / ".scan-cache"
        sources = Sources(cache, series, needs_bvals, inputs.wants_bvecs, secrets)
        with sources.opened(subjects) as subjects:
            if name := options.get("subject"):
                if is_pattern(dwi):
                    raise ValueError("--subject names one scan, and not a study's.")
                subjects = [replace(subjects[0], name=str(name))]
            yield Runner(
                subjects,
                settings,
                out_dir,
                is_pattern(dwi),
                force,
                **{x: options[x] for x in RUNNING if x in options},
                secrets=secrets,
            )


def gather_inputs(options: Mapping[str, Any]) -> Inputs:
    """Return the files that a command's options name, other than the scans."""
    files = {role: options[x] for x, role in _ROLES.items() if options.get(x)}
    for role in ("bvec", "bval"):  # an image in either's place is the mask
        if "mask" not in files and is_image_name(files.get(role, "")):
            files["mask"] = files.pop(role)
    wants_bvecs = str(files.get("bvec")) != "none"
    if not wants_bvecs:
        del files["bvec"]
    for name in ("sigma", "n_coils"):
        if options[name] is not None and _number_or_none(name, options[name]) is None:
            files[name] = str(options[name])
    for number, path in enumerate(as_list(options.get("join")), start=2):
        files[f"{PART} {number}"] = path
    labels = as_list(options.get("labels"))
    for path in (*files.values(), *labels):
        if not is_pattern(path):
            existing_file(path)
    return Inputs(files, labels, wants_bvecs)


def shared_settings(options: Mapping[str, Any]) -> Settings:
    """Check the options that choose volumes and give the noise, and return them."""
    if options["vector_length"] is not None:
        check_choice("vector_length", options["vector_length"], ("scale", "ignore"))
    levels = {
        name: number
        for name in ("sigma", "n_coils")
        if options[name] is not None
        and (number := _number_or_none(name, options[name]))
    }
    rivals = (options[x] for x in ("sigma", "n_coils", "noise_scan", "noise_mask"))
    if options.get("noise") is not None and any(item is not None for item in rivals):
        raise ValueError(
            "--noise holds the whole estimate, so it cannot go with --sigma, "
            "--n_coils, --noise_scan or --noise_mask."
        )
    b_range, excluded = options.get("b_range"), options["exclude_volumes"] or ()
    if b_range is not None and not _is_range(b_range):
        raise ValueError(
            "--b_range takes a lowest and a highest b-value, as in 50 800."
        )
    if not all(isinstance(index, int) for index in excluded):
        raise ValueError("--exclude_volumes takes whole numbers, counted from 0.")
    return Settings(
        levels,
        tuple(sorted(set(excluded))),
        None if b_range is None else tuple(map(float, b_range)),
        options["vector_length"],
    )


def as_list(given: Any) -> list[Any]:
    """Return the values of an option that takes several, though Python gave one."""
    return [given] if isinstance(given, str | Path | int) else list(given or ())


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
