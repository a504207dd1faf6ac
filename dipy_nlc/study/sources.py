"""From what was given for a subject to one series on disk, with its b-values."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dipy_nlc.io.converter import converted
from dipy_nlc.io.dicom import choose_series, describe
from dipy_nlc.io.gradients import read_bvals
from dipy_nlc.io.images import count_volumes, load_image
from dipy_nlc.io.parts import (
    Part,
    derived_type,
    files_beside,
    read_fields,
    scanner_settings,
    write_series,
)
from dipy_nlc.io.privacy import Secrets, is_code, is_generic, telling_name
from dipy_nlc.io.regions import LABELS
from dipy_nlc.io.subjects import Subject
from dipy_nlc.study.messages import USER_ERRORS, logger, one_line

PART = "part"
"""The roles of the files that are joined to a scan begin with this."""


@dataclass(frozen=True)
class Sources:
    """How a command reads its scans.

    Attributes
    ----------
    cache : Path
        Where converted and joined series wait. Every worker must be able to read it.
    series : sequence of int
        The numbers of the DICOM series to take.
    needs_bvals, wants_bvecs : bool
        Whether a scan without b-values fails, and whether b-vectors are used.
    """

    cache: Path
    series: Sequence[int]
    needs_bvals: bool
    wants_bvecs: bool
    secrets: Secrets

    @contextmanager
    def opened(self, subjects: Sequence[Subject]) -> Iterator[list[Subject]]:
        """Yield the subjects, each with one image as "dwi" for as long as the block."""
        if self.series and not any(x.files["dwi"].is_dir() for x in subjects):
            raise ValueError("--series is for DICOM folders.")
        try:
            ready: dict[str, Subject] = {}
            for place, subject in enumerate(subjects, start=1):
                one = self._assemble(subject, self.cache / str(place), place)
                if one.name in ready:  # the same images in two folders
                    name = f"{one.name}-{place}"
                    one = replace(one, name=name, folder=Path(name))
                if one.name != subject.name and subject.folder.parts:
                    logger.info("Folder %d, in sorted order, is %s.", place, one.name)
                ready[one.name] = one
            yield list(ready.values())
        finally:
            shutil.rmtree(self.cache, ignore_errors=True)

    def _assemble(self, subject: Subject, folder: Path, place: int) -> Subject:
        source, alias = subject.files["dwi"], f"folder-{place}"
        try:
            if subject.problem:
                raise ValueError(subject.problem)
            if source.is_dir():
                subject = self._convert(subject, folder, place)
                voxels = load_image(subject.files["dwi"]).data
                alias = f"scan-{hashlib.sha256(voxels.data).hexdigest()[:8]}"
            elif any(role.startswith(PART) for role in subject.files):
                subject = self._join(subject, folder)
            else:
                subject = _with_files_beside(subject)
            if self.needs_bvals and "bval" not in subject.files:
                count_volumes(subject.files["dwi"])
                raise ValueError(
                    f"{source}: no .bval file of this name lies beside it. Give the "
                    "b-value file after the scan."
                )
        except USER_ERRORS as error:
            subject = replace(subject, problem=one_line(error))
        if not self.wants_bvecs:
            subject.files.pop("bvec", None)
        return self._anonymous(subject, source, alias) if source.is_dir() else subject

    def _convert(self, subject: Subject, folder: Path, place: int) -> Subject:
        if any(role.startswith(PART) for role in subject.files):
            raise ValueError("--join is for NIfTI files; join DICOM with --series.")
        where = f"DICOM folder {place}" if subject.folder.parts else "DICOM"
        with converted(subject.files["dwi"]) as found:
            choice = choose_series(
                found, self.series, bvals_given="bval" in subject.files
            )
            first = choice.parts[0]
            image = folder / f"series-{first.name.split()[1]}.nii.gz"
            # A file of the user's counts all the volumes.
            own_tables = subject.files.keys().isdisjoint({"bval", "bvec"})
            files, traces = write_series(choice.parts, image, drop_traces=own_tables)
        taken = describe(choice.parts)
        logger.info("%s: took %s.", where, taken)
        derived = choice.derived + [f"{traces} of its volumes"] * bool(traces)
        if derived:
            logger.info("%s: left out as derived: %s.", where, ", ".join(derived))
        for unused in choice.unused:
            logger.warning("%s: left out %s.", where, unused)
        return replace(
            subject,
            files=files | subject.files | {"dwi": image},
            about={
                "dicom": taken,
                "left_out": choice.unused,
                **scanner_settings(first.fields),
            },
        )

    def _join(self, subject: Subject, folder: Path) -> Subject:
        given = [
            x for k, x in subject.files.items() if k == "dwi" or k.startswith(PART)
        ]
        parts = [Part.read(path) for path in dict.fromkeys(given)]
        for part in parts:
            if kind := derived_type(part.fields):
                raise ValueError(
                    f"{part.name}: its sidecar calls it {kind}, which is no measured "
                    "magnitude. Leave it out."
                )
            if part.bvals is None and self.needs_bvals and "bval" not in subject.files:
                raise ValueError(
                    f"{part.name}: no .bval file of this name lies beside it. Write "
                    "one, or give one b-value file for all the joined volumes."
                )
        files, _ = write_series(parts, folder / "joined.nii.gz")
        if "bval" in files and "bval" in subject.files:
            count = sum(part.volumes for part in parts)
            own, named = (read_bvals(x["bval"], count) for x in (files, subject.files))
            if np.allclose(np.sort(own), np.sort(named)) and not np.allclose(
                own, named
            ):
                raise ValueError(
                    f"{subject.files['bval']}: is not in the order of the joined "
                    "files, going by their own b-values. Leave it out."
                )
        logger.info("Joined in this order: %s.", ", ".join(x.name for x in parts))
        first = {f"{PART} 1": given[0]}  # it stays an input, which no output replaces
        return replace(
            subject,
            files=files | first | subject.files | {"dwi": files["dwi"]},
            about=scanner_settings(parts[0].fields),
        )

    def _anonymous(self, subject: Subject, source: Path, alias: str) -> Subject:
        """Name a DICOM folder's subject by the codes in its path, or by an alias."""
        names = [x for x in subject.folder.parts if not is_generic(x)]
        names = [x if is_code(x) else alias for x in names or [telling_name(source)]]
        name = "/".join(dict.fromkeys(names))
        files = {}
        for role, path in subject.files.items():
            kind, _, title = role.partition(":")
            short = f"{LABELS}:{self.secrets.strip(title)}" if title else kind
            files[role if short in files else short] = path
        folder = Path(name) if subject.folder.parts else subject.folder
        return replace(subject, name=name, folder=folder, files=files)


def _with_files_beside(subject: Subject) -> Subject:
    beside = files_beside(subject.files["dwi"])
    try:
        about = scanner_settings(read_fields(beside.pop("json", None)))
    except ValueError as error:
        about = {}
        logger.warning("%s It is ignored.", error)
    found = {role: path for role, path in beside.items() if role not in subject.files}
    if found and not subject.folder.parts:  # a study logs all its files
        logger.info("Found beside the scan: %s.", ", ".join(map(str, found.values())))
    return replace(subject, files=subject.files | found, about=about)
