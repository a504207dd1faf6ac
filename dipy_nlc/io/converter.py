"""Running dcm2niix on a folder of DICOM images."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import dcm2niix
import numpy as np

from dipy_nlc.io.parts import Part, read_fields

_OPTIONS = (
    *("-g", "i"),  # ignore the user's own defaults
    *("-m", "o"),  # or it appends the console's ADC map, as b = 0
    *("-ba", "y", "-c", ""),  # no names, dates or comments
    *("-d", "9", "-z", "n", "-v", "1", "-f", "%s_%k_"),
)
_LISTED = re.compile(
    r"^DICOM file: .*\n"
    r"(?: patient position \(0020,0032\)(?P<position>.*)\n)?"
    r"(?: (?!acq ).*\n)*"
    r" acq (?P<acquisition>\S+) img (?P<instance>\d+) ser (?P<series>\d+) "
    r".* mm (?P<size>\S+) .* nDTI (?P<tagged>\d+) .*\n"
    r"(?: DWI bxyz (?P<b>\S+))?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class _Image:
    """One file, as dcm2niix lists it; b is None if its header has none."""

    instance: int
    acquisition: str
    position: tuple[float, ...]
    voxel_size: tuple[float, ...]
    b: float | None


@dataclass(frozen=True, eq=False)
class Series:
    """What became of one DICOM series.

    Attributes
    ----------
    numbers : tuple of int
        Its number, and those of the series that dcm2niix stacked with it.
    examination : str
        The same for the series of one study instance.
    part : Part or None
        None if it could not be converted whole.
    weighted : bool
        Whether any of its files has a b-value above 0.
    """

    numbers: tuple[int, ...]
    examination: str
    part: Part | None
    weighted: bool

    @property
    def name(self) -> str:
        """What messages call it. Its description is free text, so may name someone."""
        last = f" to {self.numbers[-1]}" if self.numbers[1:] else ""
        return f"series {self.numbers[0]}{last}"


@contextmanager
def converted(folder: Path) -> Iterator[list[Series]]:
    """Yield a folder's series by rising number, as files that last for the block."""
    with TemporaryDirectory(prefix="dipy_nlc-") as scratch:
        # What it prints names files and patients, so is never passed on.
        run = dcm2niix.main(
            [*_OPTIONS, "-o", scratch, "."],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if run.returncode < 0:
            raise ValueError("dcm2niix crashed; a DICOM file may be damaged.")
        yield _collect(Path(scratch), _listed_images(run.stdout))


def _listed_images(listing: str) -> dict[int, list[_Image]]:
    images = defaultdict(set)
    for found in _LISTED.finditer(listing):
        b = float(found["b"] or 0) if found["b"] or int(found["tagged"]) else None
        number, instance = int(found["series"]), int(found["instance"])
        position = tuple(round(float(x), 1) for x in (found["position"] or "").split())
        size = tuple(round(float(x), 2) for x in found["size"].split("x")[:2])
        images[number].add(_Image(instance, found["acquisition"], position, size, b))
    return {
        number: sorted(own, key=lambda image: (image.instance, image.acquisition))
        for number, own in images.items()
    }


def _collect(scratch: Path, images: dict[int, list[_Image]]) -> list[Series]:
    sidecars = sorted(scratch.glob("*.json"))
    numbers = [int(path.name.partition("_")[0]) for path in sidecars]
    # Siemens XA numbers the volumes of one series 3001, 3002 and so on.
    stacks = {number: [number] for number in numbers}
    series = []
    for number in sorted(images.keys() - numbers):
        first = max((x for x in numbers if 1000 < x < number), default=0)
        if first and first // 1000 == number // 1000 and _is_siemens(scratch, first):
            stacks[first].append(number)
        else:
            series.append(Series((number,), "", None, _weighted(images[number])))
    for number, sidecar in zip(numbers, sidecars, strict=True):
        own = [image for x in stacks[number] for image in images.get(x, [])]
        examination = sidecar.name.split("_")[1]
        found = Series(tuple(stacks[number]), examination, None, _weighted(own))
        # Echoes or examinations that share a number cannot be told apart in the list.
        part = _read(sidecar, own if numbers.count(number) == 1 else [])
        series.append(replace(found, part=part and replace(part, name=found.name)))
    return sorted(series, key=lambda one: one.numbers)


def _is_siemens(scratch: Path, number: int) -> bool:
    fields = read_fields(next(scratch.glob(f"{number}_*.json")))
    return fields.get("Manufacturer") == "Siemens"


def _weighted(images: list[_Image]) -> bool:
    return any(image.b for image in images)


def _read(sidecar: Path, images: list[_Image]) -> Part | None:
    """Return a converted series with its true b-values, if its images fill one grid."""
    try:
        part = Part.read(sidecar.with_suffix(".nii"))
    except ValueError:
        return None
    sizes = {image.voxel_size for image in images}
    if len(sizes) > 1 or (len(images) > part.volumes and _has_holes(images)):
        return None
    listed = [image.b for image in images if image.position == images[0].position]
    if len(listed) != part.volumes:
        return part
    if None in listed and (0 in listed or not any(listed)):
        # dcm2niix writes 0 for a missing b-value, though true zeros are marked here.
        return part if part.volumes == 1 else replace(part, bvals=None)
    # It also writes 0, or no file, for GE's trace images and for a lone low b-value.
    marked = np.array([b or 0 for b in listed], float)
    written = np.zeros(part.volumes) if part.bvals is None else part.bvals
    if written[marked == 0].any():  # it has put the volumes in another order
        return part
    return replace(part, bvals=np.where(written > 0, written, marked))


def _has_holes(images: list[_Image]) -> bool:
    """Return whether files of one slice each leave a place unfilled."""
    counts = Counter(image.position for image in images if image.position)
    if len(counts) < 2:
        return False
    positions = np.array(list(counts))
    along = positions[np.argsort(positions[:, np.ptp(positions, axis=0).argmax()])]
    gaps = np.linalg.norm(np.diff(along, axis=0), axis=1)
    return len(set(counts.values())) > 1 or gaps.max() > 1.5 * gaps.min()
