"""Keeping the names of DICOM folders, which often name the patient, out of results."""

import re
from collections.abc import Iterable
from pathlib import Path

# Three digits are too few for a date or a hospital's number.
_CODE = re.compile(
    r"([a-z]|(sub(j|ject)?|ses(sion)?|pat(ient)?|pt|case|control|ctrl|hc|vol(unteer)?"
    r"|visit|scan|run|rep|[a-z])?[-_ ]?0*\d{1,3})",
    re.IGNORECASE,
)
_GENERIC = re.compile(
    r"((dicoms?|dcm|dwi|dti|diff(usion)?|ivim|mri?|raw|data|scans?|images?|exports?"
    r"|series|folder|nifti|nii)[-_ ]?)+",
    re.IGNORECASE,
)
_HIDDEN = "..."


def is_code(name: str) -> bool:
    """Return whether a name is plainly a study's own code, such as sub-01."""
    return bool(_CODE.fullmatch(name))


def is_generic(name: str) -> bool:
    """Return whether a name, such as dwi or DICOM, could be that of any subject's."""
    return not is_code(name) and bool(_GENERIC.fullmatch(name))


def telling_name(path: Path) -> str:
    """Return the last name in a path that is not generic."""
    names = reversed(path.resolve().parts[1:])
    return next((name for name in names if not is_generic(name)), "")


class Secrets:
    """The names in the paths of some DICOM folders, other than harmless ones."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        folders = list(folders)
        paths = [path for x in folders for path in (x.absolute(), x.resolve())]
        names = {name for path in paths for name in path.parts[1:]} - {".."}
        secret = _any_of(re.escape(x) for x in names if _is_secret(x))
        self._folder = re.compile(
            rf"(?<![^\s/\\'\"]){secret}(?=[/\\])|(?<=[/\\]){secret}(?![\w-])"
        )
        # Files that were made for a patient tend to repeat the folder's name.
        own = (x for x in map(telling_name, folders) if x and _is_secret(x))
        words = (re.findall(r"[^\W_]+", name) for name in own)
        spelled = _any_of(r"[\W_]*".join(x) for x in words if x)
        self._own = re.compile(rf"(?<![^\W_]){spelled}(?![^\W_])", re.IGNORECASE)
        self._file = re.compile(
            rf"{self._own.pattern}(?=\S*([/\\]|\.[a-z]{{3}}))", re.IGNORECASE
        )

    def hide(self, text: str) -> str:
        """Return a message with these names taken out of its paths."""
        hidden = self._file.sub(_HIDDEN, self._folder.sub(_HIDDEN, text))
        return text if hidden == text else re.sub(r"/?(\.\.\./)+", ".../", hidden)

    def strip(self, name: str) -> str:
        """Return a region's name without that of the DICOM folder, if any is left."""
        rest = self._own.sub("", name)
        return name if rest == name else rest.strip("_-. /") or name


def _is_secret(name: str) -> bool:
    return not (is_code(name) or is_generic(name))


def _any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(set(patterns), key=len, reverse=True)) or '(?!)'})"
