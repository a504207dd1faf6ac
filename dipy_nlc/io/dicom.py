"""Choosing the diffusion scan among the series of a DICOM folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dipy_nlc.io.converter import Series
from dipy_nlc.io.parts import (
    Part,
    derived_type,
    difference,
    image_types,
    scanner_settings,
)
from dipy_nlc.scan.acquisition import Acquisition

# Some consoles tell a derived image by its description alone.
_DERIVED_WORDS = re.compile(
    r"(?<![a-z])([de]?adc|apparent|(col)?fa|calc\w*|computed|c_?dwi|synth\w*)(?![a-z])",
    re.IGNORECASE,
)
_DIFFUSION_WORDS = re.compile(r"diff|dwi|dti|ivim|ep_b\d", re.IGNORECASE)
_NAMES = ("SeriesDescription", "ProtocolName")


@dataclass(frozen=True)
class Choice:
    """The series to fit, and lines that say what became of the other diffusion series.

    ``derived`` are rightly left out, whereas ``unused`` may be missed.
    """

    parts: list[Part]
    derived: list[str]
    unused: list[str]


def choose_series(
    found: Sequence[Series], numbers: Sequence[int], *, bvals_given: bool
) -> Choice:
    """Return the one diffusion acquisition of a folder, or the one that is asked for.

    One of ``numbers`` stands for its whole acquisition; several are taken as they are.
    """
    if not found:
        raise ValueError(
            "The input is a folder, but dcm2niix finds no DICOM image in it. Unpack "
            "any archive, or name the NIfTI file."
        )
    parts = {series: series.part for series in found if series.part}
    measured = {x: part for x, part in parts.items() if not _is_derived(part)}
    derived = [x for x in parts if x not in measured and _is_diffusion(x)]
    groups = _acquisitions(measured)
    if numbers:
        chosen = _asked_for(found, numbers, groups, bvals_given)
        return Choice([parts[series] for series in chosen], [], [])
    for group in [x for x in groups if _is_trace_of_another(x, groups)]:
        groups.remove(group)
        derived += group
    taken = {series for group in groups for series in group}.union(derived)
    others = [x for x in found if x not in taken and _is_diffusion(x)]
    if not groups:
        raise ValueError(_explain_none(others, derived))
    # A broken series may be the very one that was meant.
    listed = [describe(_parts(group)) for group in groups]
    listed += [_describe_unused(series) for series in others if not series.part]
    if len(listed) > 1:
        raise ValueError(
            f"The DICOM folder holds {len(listed)} diffusion acquisitions; choose one "
            f"with --series: {'; '.join(listed)}."
        )
    return Choice(
        _parts(groups[0]),
        [series.name for series in derived],
        [_describe_unused(x) for x in others if not _is_unweighted(x)],
    )


def describe(parts: Sequence[Part]) -> str:
    """Return the numbers, size, b-values and echo time of some series."""
    numbers = ", ".join(part.name.removeprefix("series ") for part in parts)
    shape = (*parts[0].grid.shape, sum(part.volumes for part in parts))
    bvals = np.concatenate([part.shells for part in parts]).round(1)
    listed = " ".join(f"{b:g}" for b in np.unique(bvals))
    facts = [" x ".join(map(str, shape)), f"b = {listed}" if listed else "no b-values"]
    if echo_time := scanner_settings(parts[0].fields).get("EchoTime"):
        facts.append(f"TE {1000 * echo_time:g} ms")
    return f"series {numbers} ({', '.join(facts)})"


def _parts(group: Sequence[Series]) -> list[Part]:
    return [series.part for series in group if series.part]


def _is_derived(part: Part) -> bool:
    if derived_type(part.fields):
        return True
    types = image_types(part.fields)
    measured = "TRACEW" in types or ("ORIGINAL" in types and part.shells.size > 1)
    description = str(part.fields.get("SeriesDescription", ""))
    return not measured and bool(_DERIVED_WORDS.search(description))


def _is_diffusion(series: Series) -> bool:
    if series.weighted or series.part is None:
        return series.weighted
    fields = series.part.fields
    words = [str(fields.get(key)) for key in (*_NAMES, "SequenceName", "ImageType")]
    return bool(series.part.shells.any()) or any(map(_DIFFUSION_WORDS.search, words))


def _is_unweighted(series: Series) -> bool:
    part = series.part
    return part is not None and part.shells.tolist() == [0] and not series.weighted


def _acquisitions(parts: dict[Series, Part]) -> list[list[Series]]:
    """Return each series with several b-values, and each run of series with one."""
    whole = [[series] for series, part in parts.items() if part.shells.size > 1]
    split: list[list[Series]] = []
    for series in (series for series, part in parts.items() if part.shells.size == 1):
        kin = [x for x in split if _are_one_protocol(x[0], series)]
        # A weighting that comes again begins the next repeat of the protocol.
        if kin and not any(_same_weighting(parts[series], x) for x in _parts(kin[-1])):
            kin[-1].append(series)
        else:
            split.append([series])
    decays = [x for x in split if len({round(p.shells[0]) for p in _parts(x)}) > 1]
    return sorted(whole + decays, key=lambda group: group[0].numbers)


def _are_one_protocol(first: Series, second: Series) -> bool:
    ours, theirs = _parts([first, second])

    def names(part: Part) -> list[str]:
        return [re.sub(r"\d+|_TRACEW", "", str(part.fields.get(x))) for x in _NAMES]

    return (
        first.examination == second.examination
        and names(ours) == names(theirs)
        and difference(ours, theirs) is None
    )


def _same_weighting(first: Part, second: Part) -> bool:
    if Acquisition(np.r_[first.shells, second.shells]).shells.any():
        return False
    if first.bvecs is None or second.bvecs is None:
        return True
    return np.allclose(first.bvecs[0], second.bvecs[0], atol=0.01)


def _is_trace_of_another(group: list[Series], groups: list[list[Series]]) -> bool:
    """Return whether a console computed these images from directions that are here."""
    traces = _parts(group)
    derived = any("DERIVED" in image_types(part.fields) for part in traces)
    if not derived or any(part.is_directed for part in traces):
        return False
    return any(
        other[0].examination == group[0].examination
        and part.is_directed
        and part.fields.get("ProtocolName") == traces[0].fields.get("ProtocolName")
        and difference(part, traces[0]) is None
        and np.isclose(part.shells.max(), max(x.shells.max() for x in traces), 0.03)
        for other in groups
        for part in _parts(other)
    )


def _asked_for(
    found: Sequence[Series],
    numbers: Sequence[int],
    groups: list[list[Series]],
    bvals_given: bool,
) -> list[Series]:
    chosen = []
    for number in numbers:
        matches = [series for series in found if number in series.numbers]
        # Phase images and maps may share the number of their magnitudes.
        usable = [x for x in matches if x.part and not derived_type(x.part.fields)]
        if not matches:
            listed = "; ".join(describe(_parts(group)) for group in groups) or "none"
            raise ValueError(
                f"The DICOM folder has no series {number}. Its diffusion acquisitions "
                f"are: {listed}."
            )
        if not usable:
            cause = "a derived image" if matches[0].part else "incomplete or damaged"
            raise ValueError(f"Series {number} is {cause}, and cannot be fitted.")
        if usable[1:]:
            raise ValueError(
                f"{len(usable)} scans have the series number {number}, as when a "
                "folder holds several examinations or echoes. Give a folder with one."
            )
        chosen += [series for series in usable if series not in chosen]
    if len(numbers) == 1:
        chosen = next((group for group in groups if chosen[0] in group), chosen)
    if len({series.examination for series in chosen}) > 1:
        raise ValueError("--series names series of different examinations.")
    lacking = [part for part in _parts(chosen) if part.bvals is None]
    if lacking and not bvals_given:
        raise ValueError(
            f"The headers of {describe(lacking)} do not tell the weighting. Give a "
            "b-value file after the folder."
        )
    return chosen


def _describe_unused(series: Series) -> str:
    if series.part is None:
        return f"{series.name} (incomplete, damaged or not on one grid)"
    return describe([series.part])


def _explain_none(others: Sequence[Series], derived: Sequence[Series]) -> str:
    listed = [*map(_describe_unused, others), *(f"{x.name} (derived)" for x in derived)]
    if not listed:
        return "The DICOM folder holds no diffusion series, or none with b-values."
    parts, advice = _parts(others), ""
    if any(part.bvals is None for part in parts):
        advice = " To give b-values yourself, name their file, and the --series."
    elif causes := [x for part in parts[1:] if (x := difference(parts[0], part))]:
        advice = f" They differ in {causes[0]}, so cannot be joined."
    elif parts[1:]:
        advice = " If they are one acquisition, join them with --series."
    return (
        "The DICOM folder holds no acquisition with two b-values, only: "
        f"{'; '.join(listed)}.{advice}"
    )
