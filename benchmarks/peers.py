"""Compare the accuracy and time of our IVIM fits with those of other packages.

Install the peers, in an environment of their own, from benchmarks/requirements.txt.
ivim-mri needs NumPy 1, so IVIM_MRI_PYTHON names the interpreter of yet another.
Our fits run first, alone and on all cores. The peers, which do not use more than
about one core each, then run side by side. Prints a Markdown table for each case.
"""

import argparse
import io
import os
import sys
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import islice

import numpy as np
from joblib import Parallel, cpu_count, delayed
from peer_cases import CASES, REAL_DATA, Case, Row, simulated
from peer_fitters import IVIM_MRI_PYTHON, OURS, PEERS, Array, Fitter

from dipy_nlc.simulation import abdomen

DEFAULT = "variational"
# This case is for speed, and the other peers would add nothing to their other rows.
PEERS_OF = {"million": ["dipy"], "plain": list(PEERS)}
_VOXELWISE = [name for name in PEERS if name not in ("mppca", "ivim-mri")]


@dataclass(frozen=True)
class Result:
    """What one fitter made of one case.

    Attributes
    ----------
    maps : list of ndarray, shape (3, ...)
        D, f and D* of each task, NaN where not fitted.
    voxels, failed : int
        How many voxels it was given, and for how many it had no answer.
    seconds, cpu_seconds : float
        Time on the clock and on all cores together, with training and compilation.
    """

    maps: list[Array]
    voxels: int
    failed: int
    seconds: float
    cpu_seconds: float


def run(fitter: Fitter, case: Case) -> Result:
    """Fit a case, with the fitter's own messages hidden."""
    tasks = list(case.subsets(fitter.most_voxels))
    hidden = io.StringIO()
    with (
        redirect_stdout(hidden),
        redirect_stderr(hidden),
        warnings.catch_warnings(action="ignore"),
    ):
        import_module(fitter.module)
        start, cpu_start = time.perf_counter(), time.process_time()
        found = [fitter.fit(task) for task in tasks]
        times = time.perf_counter() - start, time.process_time() - cpu_start
    maps = [np.full((3, *task.mask.shape), np.nan, np.float32) for task in tasks]
    for image, task, values in zip(maps, tasks, found, strict=True):
        image[:, task.mask] = values
    answered = np.isfinite(np.hstack(found)).all(0)
    if fitter is PEERS["ivim-mri"]:  # it was given one slice
        answered = answered[answered]
    return Result(maps, answered.size, int((~answered).sum()), *times)


def accuracy_rows(case: Case, results: dict[str, Result]) -> list[Row]:
    """Return each fitter's scores, and beside a peer's, ours on the same voxels."""
    ours = results[DEFAULT].maps if DEFAULT in results else None
    return [
        {"Fitter": (OURS | PEERS)[name].title}
        | case.score(result.maps, ours if name in PEERS else None)
        for name, result in results.items()
    ]


def speed_rows(results: dict[str, Result]) -> list[Row]:
    """Return each fitter's time, and how many times faster per voxel it is."""
    pace = {name: result.seconds / result.voxels for name, result in results.items()}
    rows = []
    for name, result in results.items():
        row = {
            "Fitter": (OURS | PEERS)[name].title,
            "Voxels": f"{result.voxels:,}",
            "Failed": f"{result.failed:,}",
            "Seconds": f"{result.seconds:.1f}",
            "CPU seconds": f"{result.cpu_seconds:.1f}",
            "ms per voxel": f"{1000 * pace[name]:.3g}",
        }
        for baseline in ("dipy", "ivimnet"):
            if baseline in results:
                ratio = pace[baseline] / pace[name]
                text = f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2g}"
                row[f"Speed over {PEERS[baseline].title}"] = text
        rows.append(row)
    return rows


def markdown(rows: list[Row]) -> str:
    """Return a table, with empty cells where a row lacks a column."""
    fullest = max(rows, key=len)
    header = list(fullest)
    lines = [header, ["---"] * len(header)]
    lines += [[row.get(column, "") for column in header] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def installed(names: list[str]) -> list[str]:
    """Return the peers that can be imported, and say which cannot."""
    found = [name for name in names if find_spec(PEERS[name].module.partition(".")[0])]
    if IVIM_MRI_PYTHON not in os.environ:
        found = [name for name in found if name != "ivim-mri"]
    if missing := [name for name in names if name not in found]:
        print(f"Not installed, so left out: {', '.join(missing)}", file=sys.stderr)
    return found


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, names in (("--cases", CASES), ("--methods", OURS), ("--peers", PEERS)):
        parser.add_argument(
            flag,
            nargs="*" if names is PEERS else "+",
            choices=list(names),
            default=list(names),
            help="default: all",
        )
    parser.add_argument(
        "--jobs",
        type=int,
        default=cpu_count(),
        help="peers to run at once; 1 gives each the whole machine",
    )
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    """Run the comparison."""
    options = parse(argv)
    if "volunteers" in options.cases and not os.environ.get(REAL_DATA):
        print(f"{REAL_DATA} is not set, so left out: volunteers", file=sys.stderr)
        options.cases.remove("volunteers")
    cases = {name: CASES[name]() for name in options.cases}
    peers = installed(options.peers)

    run(OURS["unaided"], simulated(abdomen, shape=(24, 24, 2)))  # loads lazy imports
    results = {}
    for name, case in cases.items():
        print(f"Our fits of {name}", file=sys.stderr)
        noise_known = case.tasks[0].sigma is not None
        results[name] = {
            method: run(OURS[method], case)
            for method in options.methods
            if noise_known or method != "unaided" or DEFAULT not in options.methods
        }

    entrants = {
        name: [peer for peer in peers if peer in PEERS_OF.get(name, _VOXELWISE)]
        for name in cases
    }
    finished = Parallel(options.jobs, return_as="generator", batch_size=1)(
        delayed(run)(PEERS[peer], case)
        for name, case in cases.items()
        for peer in entrants[name]
    )
    for name, case in cases.items():
        theirs = islice(finished, len(entrants[name]))
        results[name] |= zip(entrants[name], theirs, strict=True)
        print(f"## {name}\n\n{case.caption}\n")
        print(markdown(accuracy_rows(case, results[name])), end="\n\n")
        print(markdown(speed_rows(results[name])), end="\n\n", flush=True)
    next(finished, None)  # joblib warns of a generator that is left unfinished


if __name__ == "__main__":
    main()
