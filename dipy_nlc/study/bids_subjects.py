"""A BIDS dataset's scans as the subjects of a study."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dipy_nlc.io.bids import BidsScan, Derivatives, entities
from dipy_nlc.io.gradients import read_numbers
from dipy_nlc.io.images import image_stem
from dipy_nlc.io.parts import LOW_B, read_fields, scanner_settings
from dipy_nlc.io.subjects import Subject
from dipy_nlc.study.messages import USER_ERRORS, logger, one_line


def bids_subjects(
    root: Path,
    scans: Sequence[BidsScan],
    model: str,
    derivatives: Derivatives | None = None,
) -> dict[tuple[str, ...], Subject]:
    """Return a subject for each scan with diffusion weighting, by its name's words."""
    subjects, derivatives = {}, derivatives or Derivatives([], root)
    if derivatives.elsewhere:
        logger.warning(
            "%d masks and regions are not in the scanner's space, and are left out, "
            "such as %s.",
            *(len(derivatives.elsewhere), derivatives.elsewhere[0].name),
        )
    for scan in scans:
        name = image_stem(scan.path.name).removesuffix("_dwi")
        words = tuple(name.split("_"))
        if words in subjects:
            raise ValueError(f"{scan.path}: is there both as .nii and as .nii.gz.")
        subject = Subject(
            name,
            scan.path.parent.relative_to(root),
            {"dwi": scan.path},
            prefix=f"{name}_model-{model}_",
        )
        try:
            subject = _with_files(subject, scan, derivatives)
            if _is_unweighted(subject):
                logger.info("%s has no diffusion weighting, and is left out.", name)
                continue
        except USER_ERRORS as error:
            subject = replace(subject, problem=one_line(error))
        subjects[words] = subject
    if not subjects:
        raise ValueError(f"{root}: every scan's b-values are 0.")
    if any("mask" in subject.files for subject in subjects.values()):
        for subject in (x for x in subjects.values() if "mask" not in x.files):
            logger.warning("%s has no mask, so its body is fitted.", subject.name)
    return subjects


def ready(subject: Subject, *, wants_bvecs: bool) -> Subject:
    """Return a subject that has all its files, or knows why it cannot be fitted."""
    files = {k: x for k, x in subject.files.items() if wants_bvecs or k != "bvec"}
    problem = f"{files['dwi']}: no .bval file applies to it, beside or above it."
    return replace(
        subject,
        files=files,
        problem=subject.problem or (None if "bval" in files else problem),
    )


def _is_unweighted(subject: Subject) -> bool:
    """Return whether a scan is only a reference, as for distortion correction."""
    if "bval" not in subject.files:
        return False
    bvals = set(read_numbers(subject.files["bval"], "b-values"))
    return len(bvals) == 1 and max(bvals) <= LOW_B


def _with_files(subject: Subject, scan: BidsScan, derivatives: Derivatives) -> Subject:
    tables = {x: own[-1] for x in ("bval", "bvec") if (own := scan.inherited[x])}
    drawn, names = derivatives.files_of(scan.path)
    fields: dict[str, Any] = {}
    for sidecar in scan.inherited["json"]:
        fields |= read_fields(sidecar)
    return replace(
        subject,
        files=subject.files | tables | drawn,
        about={"entities": entities(scan.path), **scanner_settings(fields)},
        label_names=names,
    )
