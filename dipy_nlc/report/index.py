"""A study's index page, with the suspect scans first."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dipy_nlc.report.html import write_page
from dipy_nlc.report.quality import study_concerns


def write_index(
    path: Path,
    subjects: Iterable[tuple[Path, Mapping[str, Any]]],
    failed: Mapping[str, str],
) -> None:
    """Write the index.

    Parameters
    ----------
    path : Path
        The HTML file.
    subjects : iterable of (Path, mapping)
        Each fitted subject's folder, relative to the index, and its sidecar.
    failed : mapping of str to str
        Why each of the other subjects failed.
    """
    rows = [
        {
            "folder": quote(os.fsencode(folder.as_posix())),
            **{
                key: record[key]
                for key in ("subject", "quality", "noise", "warnings", "verdict")
            },
        }
        for folder, record in subjects
    ]
    concerns = study_concerns([row["quality"] for row in rows])
    for row, own in zip(rows, concerns, strict=True):
        # A warning that every scan has sets none of them apart; a misfit still counts.
        rare = [
            text
            for text in row["warnings"]
            if text == row["verdict"]["message"]
            or not all(text in other["warnings"] for other in rows)
        ]
        row["concerns"] = own + rare
        row["misfit"] = abs(row["verdict"]["misfit"]) if row["verdict"]["cause"] else 0
    rows.sort(key=lambda row: (-row["misfit"], -len(row["concerns"]), row["subject"]))
    first = rows[0] if rows else {"warnings": [], "concerns": []}
    write_page(
        path,
        "index.html",
        rows=rows,
        failed=sorted(failed.items()),
        suspects=sum(bool(row["concerns"]) for row in rows),
        shared=[text for text in first["warnings"] if text not in first["concerns"]],
    )
