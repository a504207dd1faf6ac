"""Run the worked examples and studies, and write their tables and figures.

    python benchmarks/examples.py [nlc snr cohort crossing prostate]

The prostate needs DIPY_NLC_REAL_DATA.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import tables
from tables import MANUAL, Table

from dipy_nlc.workflows import cli


@contextmanager
def example(
    script: str, *options: str, figures: bool = True
) -> Iterator[tuple[str, Path]]:
    """Yield what a script prints and its folder, and renew the manual's figures."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, MANUAL.parent / "workflows" / script, *options]
        ran = subprocess.run(
            [*command, "--out_dir", folder],
            check=True,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        for figure in Path(folder).glob("*.png") if figures else ():
            shutil.copy(figure, MANUAL / "figures")
        yield ran.stdout, Path(folder)


def read(path: Path) -> list[dict[str, str]]:
    """Return the rows of a table."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def nlc() -> Table:
    """Give the bias and RMSE of each loss, at SNR 10."""
    columns = [("adc", "ADC"), ("ivim", "D"), ("ivim", "f"), ("ivim", "D*")]
    yield ["N", "Method", *(name for _, name in columns)]
    with example("reproduce_nlc_study.py") as (_, folder):
        rows = [row for row in read(folder / "nlc_scores.csv") if row["snr"] == "10"]
    cells = {
        itemgetter("n_coils", "method", "model", "parameter")(row): (
            "{:+.1f}/{:.1f}".format(float(row["bias"]), float(row["rmse"]))
            if row["bias"]
            else f"SD {float(row['sd']):.1f}"
        )
        for row in rows
    }
    for key in dict.fromkeys(key[:2] for key in cells):
        yield [*key, *(cells[*key, *column] for column in columns)]


def snr() -> Table:
    """Give each SNR method's error on Fourier images."""
    methods = ("conventional", "difference", "multiple_acquisition")
    yield [
        "N",
        "True SNR",
        "Conventional",
        "Difference",
        "Repeats",
        "Worst after `without_floor`",
    ]
    with example("reproduce_snr_study.py") as (_, folder):
        rows = read(folder / "snr_accuracy.csv")
    for row in rows:
        truth = float(row["true_fourier"])
        plain, corrected = (
            [float(row[method + end]) / truth - 1 for method in methods]
            for end in ("", "_without_floor")
        )
        errors = (f"{x:+.1%}" for x in (*plain, max(corrected, key=abs)))
        yield [row["n_coils"], f"{truth:.0f}", *errors]


def cohort() -> Table:
    """Give the differences between groups that one network finds."""
    yield ["Difference in mean liver D", "True", "Measured"]
    options = "--subjects", "20", "--shape", "48", "48", "3", "--skip_report"
    with example("cohort.py", *options) as (printed, _):
        for title, *cells in re.findall(
            r"Liver D, (.*): true (.*), measured (.*)", printed
        ):
            yield [title[0].upper() + title[1:], *cells]


def crossing() -> Table:
    """Give CSD's errors in crossing fibres."""
    yield [
        "SNR",
        "Series",
        "Error, one fibre",
        "False peaks",
        "Error, two",
        "False peaks",
    ]
    for level in ("20", "10"):
        with example("tractography.py", "--snr", level, figures=level == "20") as (
            printed,
            _,
        ):
            for row in re.findall(r"^\| (.*°.*) \|$", printed, re.MULTILINE):
                yield [level, *row.split(" | ")]


def prostate() -> Table:
    """Give the means in the prostate's regions."""
    yield ["Region", "Voxels", "D", "f", "K"]
    scan = Path(os.environ["DIPY_NLC_REAL_DATA"], "prostate")
    regions = [str(scan / f"{name}_roi.nii.gz") for name in ("tumor", "bph", "pz")]
    with TemporaryDirectory() as folder:
        cli.fit([str(scan / "dwi.nii.gz"), "--labels", *regions, "--out_dir", folder])
        rows = read(Path(folder, "regions.csv"))
    for region, group in groupby(rows, itemgetter("region")):
        own = {row["parameter"]: row for row in group}
        D, f, K = (float(own[x]["mean"]) for x in ("D", "perfusion_fraction", "K"))
        yield [
            f"`{region}`",
            own["D"]["voxels"],
            f"{1000 * D:.2f}",
            f"{f:.2f}",
            f"{K:.2f}",
        ]


if __name__ == "__main__":
    tables.main(__doc__, nlc, snr, cohort, crossing, prostate)
