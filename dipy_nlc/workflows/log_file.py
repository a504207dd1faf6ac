"""The file of ``--log_file``, which must never be a file of data."""

import glob
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

# Some inputs, such as the maps beside a noise.json, are named by no argument.
_DATA_SUFFIXES = (
    *(".nii", ".gz", ".bval", ".bvec", ".json", ".safetensors"),
    *(".csv", ".html", ".png", ".pam5"),
)


def open_log(name: str, arguments: Iterable[object]) -> logging.Handler:
    """Return a handler that appends to a file, unless the command works on that file.

    Parameters
    ----------
    name : str
        The log file.
    arguments : iterable
        The values of the command's other options, with any wildcards.
    """
    path = Path(name).expanduser()
    real = path.resolve()
    if real.is_file() and any(map(real.samefile, _named_files(arguments))):
        raise ValueError(f"{name}: is an input; choose another --log_file.")
    if {path.suffix.lower(), real.suffix.lower()}.intersection(_DATA_SUFFIXES):
        raise ValueError(
            f"{name}: is named like an input or output; choose another --log_file, "
            "such as run.log."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    return logging.FileHandler(path, encoding="utf-8", errors="replace")


def _named_files(arguments: Iterable[object]) -> Iterator[Path]:
    for value in arguments:
        if isinstance(value, list | tuple):
            yield from _named_files(value)
        elif isinstance(value, str):
            text = str(Path(value).expanduser())
            for reading in {glob.escape(text), text.replace("[", "[[]"), text}:
                found = map(Path, glob.iglob(reading, recursive=True))  # noqa: PTH207
                yield from filter(Path.is_file, found)
