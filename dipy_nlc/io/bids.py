"""A BIDS dataset's diffusion scans, with their masks, regions and participants."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dipy_nlc.io.images import image_stem
from dipy_nlc.io.paths import PathLike, existing_file
from dipy_nlc.io.regions import LABELS

_ENTITY = re.compile(r"([a-z]+)-([^_.]+)_")
_IMAGES = [".nii", ".nii.gz"]
_WHOLE = (None, "brain", "body", "dwi")  # the "desc" of a mask that is no region
_SCANNER_SPACES = (None, "orig", "native", "scanner", "individual", "dwi", "T2w")
_NAMING = ("label", "roi", "seg", "atlas", "desc", "hemi")
_OF_A_SCAN = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo", "chunk")


def entities(path: Path) -> dict[str, str]:
    """Return the entities of a file's name, in order and as they are written."""
    return dict(_ENTITY.findall(path.name))


def _applies(own: Mapping[str, str], scan: Mapping[str, str]) -> bool:
    """Return whether a scan has all these entities; run-01 is run-1."""
    return all(
        scan.get(key) == value
        or (key == "run" and scan.get(key, "").lstrip("0") == value.lstrip("0"))
        for key, value in own.items()
    )


def inherited(file: Path, candidates: Iterable[Path]) -> list[Path]:
    """Return the files that apply to one by inheritance, the most specific last."""
    found = [
        path
        for path in candidates
        if file.is_relative_to(path.parent) and _applies(entities(path), entities(file))
    ]
    return sorted(found, key=lambda path: (len(path.parts), len(entities(path))))


@dataclass(frozen=True)
class BidsScan:
    """A scan, and those of its "bval", "bvec" and "json" files that apply."""

    path: Path
    inherited: dict[str, list[Path]]


def find_bids_scans(
    root: Path, participants: Sequence[str], sessions: Sequence[str]
) -> list[BidsScan]:
    """Return the diffusion magnitudes of these participants and sessions, or of all."""
    from bids import BIDSLayout, BIDSLayoutIndexer  # slow to import, as is pandas

    if not root.is_dir():
        raise ValueError(f"{root}: the BIDS folder is not found.")
    indexer = BIDSLayoutIndexer(validate=False, index_metadata=False)
    layout = BIDSLayout(root, validate=False, indexer=indexer)

    def listed(*extensions: str) -> list[Path]:
        names = layout.get(suffix="dwi", extension=extensions, return_type="filename")
        paths = (Path(name).relative_to(layout.root) for name in names)
        raw = (x for x in paths if not x.parts[1:] or x.parts[0].startswith("sub-"))
        return [root / path for path in raw if not path.name.startswith(".")]

    paths = [
        path
        for path in listed(*_IMAGES)
        if "sub" in entities(path) and entities(path).get("part", "mag") == "mag"
    ]
    if not paths:
        raise ValueError(f"{root}: holds no sub-*/[ses-*/]dwi/*_dwi.nii[.gz].")
    for key, labels in (("sub", participants), ("ses", sessions)):
        wanted = {str(label).removeprefix(f"{key}-") for label in labels}
        if missing := wanted - {entities(path).get(key) for path in paths}:
            raise ValueError(f"{root}: has no diffusion scan of {key}-{min(missing)}.")
        paths = [x for x in paths if not wanted or entities(x).get(key) in wanted]
    # pybids' own get_bval can take a file whose entities the scan does not have.
    tables = {role: listed(f".{role}") for role in ("bval", "bvec", "json")}
    return [
        BidsScan(path, {role: inherited(path, x) for role, x in tables.items()})
        for path in sorted(paths)
    ]


class Derivatives:
    """The masks and regions in some derivative datasets.

    Attributes
    ----------
    elsewhere : list of Path
        Those that are left out, for lying in a template's space or another image's.
    """

    def __init__(self, folders: Sequence[Path], skip: Path) -> None:
        self._images: dict[str, list[Path]] = defaultdict(list)
        self._tables: list[Path] = []
        self.elsewhere: list[Path] = []
        for folder in folders:
            if not folder.is_dir():
                raise ValueError(f"{folder}: the derivatives folder is not found.")
            self._tables += folder.rglob("*dseg.tsv")
            for path in sorted(folder.rglob("sub-*.nii*")):
                own, suffix = entities(path), image_stem(path.name).rpartition("_")[2]
                fitted = "model" in own or path.resolve().is_relative_to(skip.resolve())
                if suffix not in ("mask", "roi", "dseg") or "sub" not in own or fitted:
                    continue
                if own.get("space") in _SCANNER_SPACES:
                    self._images[own["sub"]].append(path)
                else:
                    self.elsewhere.append(path)
        if folders and not self._images:
            raise ValueError(
                f"{folders[0]}: holds no sub-*_mask or sub-*_dseg image in the "
                "scanner's space."
            )

    def files_of(self, scan: Path) -> tuple[dict[str, Path], dict[int, str]]:
        """Return a scan's mask and regions by role, and the names of their labels."""
        rivals = defaultdict(list)
        for path in self._images[entities(scan)["sub"]]:
            # The run of an anatomical image is not that of a diffusion scan.
            keys = _OF_A_SCAN[:2] if path.parent.name == "anat" else _OF_A_SCAN
            own = {key: x for key, x in entities(path).items() if key in keys}
            if path.parent.name != "func" and _applies(own, entities(scan)):
                rivals[_role(path)].append((len(own), path.parent.name == "dwi", path))
        files = {}
        for role, found in rivals.items():
            *others, best = sorted(found)
            if others and others[-1][:2] == best[:2]:
                raise ValueError(
                    f"{scan}: both {others[-1][2]} and {best[2]} could belong to this "
                    "scan; give --derivatives a folder with one of them."
                )
            files[role] = best[2]
        names: dict[int, str] = {}
        for path in files.values():
            tables = inherited(path, self._tables) if "_dseg." in path.name else []
            for label, name in (
                _read_label_names(tables[-1]) if tables else {}
            ).items():
                if names.setdefault(label, name) != name:
                    raise ValueError(
                        f"{path}: its label {label} is {name}, but {names[label]} in "
                        "another segmentation; give --derivatives a folder with one."
                    )
        return files, names


def _role(path: Path) -> str:
    own = entities(path)
    title = " ".join(own[key] for key in _NAMING if key in own)
    if "_dseg." in path.name:
        return f"{LABELS}:{title}" if title else LABELS
    whole = "_mask." in path.name and own.get("desc") in _WHOLE
    if whole and title == own.get("desc", ""):
        return "mask"
    return f"{LABELS}:{title or 'roi'}"


def _read_label_names(path: Path) -> dict[int, str]:
    rows = read_tsv(path, "index")
    try:
        return {int(float(row["index"])): row["name"] for row in rows if row["name"]}
    except (KeyError, ValueError):
        raise ValueError(
            f"{path}: needs a column index of whole numbers, and a column name."
        ) from None


def read_participants(root: Path) -> dict[str, dict[str, str]]:
    """Return the other columns of participants.tsv by participant, such as sub-01."""
    path = root / "participants.tsv"
    found: dict[str, dict[str, str]] = {}
    for row in read_tsv(path, "participant_id") if path.exists() else ():
        name = f"sub-{row.pop('participant_id').removeprefix('sub-')}"
        if found.setdefault(name, row) != row:
            raise ValueError(f"{path}: has two different rows for {name}.")
    return found


def read_tsv(path: PathLike, key: str) -> list[dict[str, str]]:
    """Read a table from the line that names the column ``key``; n/a is empty."""
    try:
        with existing_file(path).open(encoding="utf-8-sig", newline="") as stream:
            lines = list(csv.reader(stream, delimiter="\t", strict=True))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: save it as UTF-8, which BIDS requires.") from None
    except csv.Error as error:
        raise ValueError(f"{path}: not a tab-separated table ({error}).") from None
    rows = [[cell.strip() for cell in line] for line in lines]
    start = next((k for k, x in enumerate(rows) if key in map(str.lower, x)), None)
    if start is None:
        raise ValueError(f"{path}: needs a column {key}, and tabs between its columns.")
    header = [x.lower() if x.lower() in (key, "name") else x for x in rows[start]]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path}: has two columns named {twice[0]}.")
    table = []
    for number, row in enumerate(rows[start + 1 :], start=start + 2):
        if any(row[len(header) :]):
            raise ValueError(f"{path}: line {number} has more cells than the header.")
        cells = ["" if cell == "n/a" else cell for cell in row] + [""] * len(header)
        named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if named[key] and row != rows[start]:
            table.append(named)
    return table
