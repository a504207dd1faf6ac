"""Compare our IVIM fits with other packages', and write the tables of doc/peers.md.

Install the peers, in an environment of their own, from benchmarks/requirements.txt.
ivim-mri needs NumPy 1, so IVIM_MRI_PYTHON names the interpreter of yet another. The
volunteers need DIPY_NLC_REAL_DATA. Fitters that are not run keep their rows.
"""

import argparse
import io
import warnings
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
from joblib import Parallel, delayed
from peer_cases import CASES, Case, Row
from peer_fitters import OURS, PEERS, Fitter
from peer_motion import motion
from tables import publish

FITTERS = OURS | PEERS
PHANTOMS = {
    "uniform": '`uniform("ivim")`',
    "abdomen": "`abdomen()`",
    "rician": "`abdomen(n_coils=1)`",
    "high-snr": "At SNR 200",
}
# Who is left out of each table, as they would add nothing to it.
_SPATIAL = {"alone", "mppca", "ivim-mri"}
ABSENT = {
    "plain": set(),
    "phantoms": _SPATIAL,
    "volunteers": _SPATIAL | {"unaided"},
}


def score(fitter: Fitter, case: Case) -> Row:
    """Fit a case, with the fitter's own messages hidden, and return its scores."""
    maps, hidden = [], io.StringIO()
    for task in case.subsets(fitter.most_voxels):
        maps.append(np.full((3, *task.mask.shape), np.nan, np.float32))
        with (
            redirect_stdout(hidden),
            redirect_stderr(hidden),
            warnings.catch_warnings(action="ignore"),
        ):
            maps[-1][:, task.mask] = fitter.fit(task)
    return case.score(maps)


def row(table: str, name: str) -> Row:
    """Return one fitter's row of a table."""
    fitter = FITTERS[name]
    if table != "phantoms":
        return {"Fitter": fitter.title} | score(fitter, CASES[table]())
    return {"Fitter": fitter.title} | {
        title: score(fitter, CASES[case]())["RMSE"] for case, title in PHANTOMS.items()
    }


def main() -> None:
    """Run the comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, names in (("--tables", [*ABSENT, "motion"]), ("--fitters", FITTERS)):
        parser.add_argument(
            flag,
            nargs="+",
            choices=list(names),
            default=list(names),
            help="default: all",
        )
    parser.add_argument("--jobs", type=int, default=-1, help="fitters to run at once")
    options = parser.parse_args()
    for table in options.tables:
        if table == "motion":
            publish("peers-motion", motion())
            continue
        names = [name for name in options.fitters if name not in ABSENT[table]]
        if rows := Parallel(options.jobs)(delayed(row)(table, name) for name in names):
            cells = [list(rows[0]), *(list(each.values()) for each in rows)]
            publish(f"peers-{table}", cells, keep=True)


if __name__ == "__main__":
    main()
