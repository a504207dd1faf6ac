"""Wildcards: find a study's scans, and pair each with its own other files."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dipy_nlc.io.images import is_nifti_name
from dipy_nlc.io.paths import PathLike

_EXTENSION = re.compile(r"\.(nii\.gz|[a-z]+)$", re.IGNORECASE)
_WORD = re.compile(r"[^/_. ]+")
_WILDCARD_RUN = re.compile(r"((?:\*\*/|\*|\?|\[[^\]/]+\])+)")


@dataclass(frozen=True)
class Subject:
    """One scan and the files that belong to it.

    Attributes
    ----------
    name : str
        The scan's path from its first wildcard on, or its file name, less extension.
    folder : Path
        Where its outputs go, relative to the output folder.
    files : dict of str to Path
        Its files by role; the scan itself is "dwi".
    problem : str or None
        Why it cannot be processed, if a file could not be paired with it.
    """

    name: str
    folder: Path
    files: dict[str, Path] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class _Match:
    path: Path
    captures: tuple[str, ...]  # the text that each wildcard stood for
    words: tuple[str, ...]  # the same, widened to whole words such as sub-01
    tail: Path  # the path from its first wildcard on


def is_pattern(path: PathLike) -> bool:
    """Return whether a path has wildcards, rather than brackets in a real name."""
    path = Path(path).expanduser()
    if path.exists():
        return False
    if "*" in str(path) or "?" in str(path):
        return True
    return "[" in str(path) and any(glob.iglob(str(path)))  # noqa: PTH207


def find_subjects(
    dwi: PathLike, others: Mapping[str, PathLike | None]
) -> list[Subject]:
    """Expand wildcards, and pair files by folder and name, never by sort order.

    Parameters
    ----------
    dwi : str or Path
        One scan, or a pattern for many.
    others : mapping of str to str, Path or None
        Further files by role. A plain path serves every scan.

    Returns
    -------
    list of Subject
        Sorted by path.
    """
    given = {role: path for role, path in others.items() if path is not None}
    patterns = {role: _expand(path) for role, path in given.items() if is_pattern(path)}
    shared = {
        role: Path(path).expanduser()
        for role, path in given.items()
        if role not in patterns
    }
    if is_pattern(dwi):
        scans = _expand(dwi)
        # A pattern such as patient*.nii.gz also finds patient1_mask.nii.gz.
        taken = {match.path for matches in patterns.values() for match in matches}
        taken.update(shared.values())
        scans = [scan for scan in scans if scan.path not in taken] or scans
    else:
        path = Path(dwi).expanduser()
        scans = [_Match(path, (), (), Path(path.name))]
    pairs = {role: _pair(scans, matches) for role, matches in patterns.items()}
    subjects = []
    for scan in scans:
        files, problem = {"dwi": scan.path, **shared}, None
        for role, found in pairs.items():
            if len(found[scan]) == 1:
                files[role] = found[scan][0].path
            else:
                problem = problem or _pairing_problem(scan, given[role], found[scan])
        folder = _output_folder(scan, dwi)
        name = folder.as_posix() if folder.parts else _stem(scan.path.name)
        subjects.append(Subject(name, folder, files, problem))
    for name, count in Counter(subject.name for subject in subjects).items():
        if count > 1:
            raise ValueError(f"{dwi}: {count} files would share the outputs of {name}.")
    return subjects


def _stem(name: str) -> str:
    return _EXTENSION.sub("", name)


def _output_folder(scan: _Match, pattern: PathLike) -> Path:
    if ".." in scan.tail.parts:
        raise ValueError(f"{pattern}: '..' must not follow a wildcard.")
    if scan.captures and Path(pattern).name != scan.tail.name:
        return scan.tail.with_name(_stem(scan.tail.name))
    return scan.tail.parent


def _expand(pattern: PathLike) -> list[_Match]:
    text = Path(pattern).expanduser().as_posix()
    # Brackets are more often part of a folder's name than a set of characters.
    for reading in (text.replace("[", "[[]"), text):
        found = sorted(set(map(Path, glob.iglob(reading, recursive=True))))  # noqa: PTH207
        if files := [path for path in found if not path.is_dir()]:
            expression = _as_expression(reading)
            return [_describe(path, expression) for path in files]
    raise ValueError(f"{pattern}: no file matches this pattern.")


def _as_expression(pattern: str) -> re.Pattern[str]:
    """Translate a pattern, with one group for each run of wildcards."""
    parts = _WILDCARD_RUN.split(pattern.replace("[[]", "\0"))
    pieces = [
        f"({_run_expression(part)})" if index % 2 else re.escape(part)
        for index, part in enumerate(parts)
    ]
    return re.compile("".join(pieces).replace("\0", r"\["), re.DOTALL | re.IGNORECASE)


def _run_expression(run: str) -> str:
    spelled = {"**/": "(?:[^/]*/)*", "**": ".*", "*": "[^/]*"}
    wildcards = re.findall(r"\*\*/|\*\*$|\*|\?|\[[^\]/]+\]", run)
    return "".join(spelled.get(wildcard, "[^/]") for wildcard in wildcards)


def _describe(path: Path, expression: re.Pattern[str]) -> _Match:
    text = path.as_posix()
    match = expression.fullmatch(text)
    if match is None:
        raise ValueError(f"{path}: cannot tell which part each wildcard stands for.")
    spans = [match.span(group + 1) for group in range(expression.groups)]
    words: list[str] = []
    for word in _WORD.finditer(_stem(text)):
        varies = any(word.start() < end and start < word.end() for start, end in spans)
        # BIDS repeats sub-01 in the file name, whereas 01/01 is two facts.
        if varies and (word[0].isdigit() or word[0] not in words):
            words.append(word[0])
    tail = Path(text[text.rfind("/", 0, spans[0][0]) + 1 :])
    return _Match(path, match.groups(), tuple(words), tail)


def _pair(scans: list[_Match], files: list[_Match]) -> dict[_Match, list[_Match]]:
    """Return each scan's candidates, by the strictest rule that gives it any."""
    if not scans[0].captures and len(files) == 1:
        return {scans[0]: files}
    found: dict[_Match, list[_Match]] = {scan: [] for scan in scans}

    def claim(key: Callable[[_Match], object], among: list[_Match]) -> None:
        taken = {file for claimed in found.values() for file in claimed}
        free = defaultdict(list)
        for file in files:
            if file not in taken:
                free[key(file)].append(file)
        for scan in among:
            found[scan] = found[scan] or free[key(scan)]

    claim(lambda match: (match.path.parent, _stem(match.path.name)), scans)
    claim(lambda match: match.words, [scan for scan in scans if scan.words])
    taken = {file for claimed in found.values() for file in claimed}
    for scan in scans:
        found[scan] = found[scan] or [
            file for file in files if file not in taken and _extends(scan, file)
        ]
    if not any(found.values()):
        claim(lambda match: match.captures, scans)
    crowd = Counter(scan.path.parent for scan in scans)
    if len(crowd) > 1:
        alone = [scan for scan in scans if crowd[scan.path.parent] == 1]
        claim(lambda match: match.path.parent, alone)
    return found


def _extends(scan: _Match, file: _Match) -> bool:
    """Return whether one name goes on from the other, as sub-01/run-2 from sub-01."""
    shared = min(len(scan.words), len(file.words))
    return shared > 0 and scan.words[:shared] == file.words[:shared]


def _pairing_problem(scan: _Match, pattern: PathLike, found: list[_Match]) -> str:
    if not found:
        kind = "image" if is_nifti_name(pattern) else "file"
        return f"{scan.path}: no {kind} of {pattern} has this scan's folder or name."
    return (
        f"{scan.path}: both {found[0].path} and {found[1].path} could belong to this "
        f"scan; narrow {pattern}."
    )
