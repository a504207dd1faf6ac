"""JSON sidecars, which record how a command's outputs were made."""

import json
import math
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from dipy_nlc.io.paths import PathLike, existing_file

FORMAT_VERSION = 1
MAX_SIDECAR_BYTES = 10_000_000

_PACKAGES = ("dipy_nlc", "dipy", "torch", "numpy", "scipy", "nibabel", "autodmri")


def package_versions() -> dict[str, str]:
    """Return the versions of the packages that shape the results."""
    return {name: version(name) for name in _PACKAGES}


def plain(value: Any) -> Any:
    """Convert arrays, paths and containers to JSON's types, and NaN to None."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def write_sidecar(path: PathLike, content: Mapping[str, Any]) -> None:
    """Write `content` as strict JSON, with the format and package versions."""
    record = {
        "format_version": FORMAT_VERSION,
        **content,
        "versions": package_versions(),
    }
    write_json(path, record)


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    """Write `content` as strict JSON."""
    Path(path).write_text(json.dumps(plain(content), indent=2) + "\n", encoding="utf-8")


def read_json(path: PathLike) -> Any:
    """Read a JSON file, or raise ValueError if it is damaged."""
    file = existing_file(path)
    if file.stat().st_size > MAX_SIDECAR_BYTES:
        raise ValueError(f"{path}: over 10 MB, too large for a sidecar.")
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not a readable JSON file ({error}).") from error


def read_sidecar(path: PathLike) -> dict[str, Any]:
    """Read a sidecar, or raise ValueError if it is damaged or of another version."""
    record = read_json(path)
    found = record.get("format_version") if isinstance(record, dict) else None
    if found != FORMAT_VERSION:
        raise ValueError(
            f"{path}: has format version {found}, but this dipy_nlc reads sidecars of "
            f"version {FORMAT_VERSION}."
        )
    return record
