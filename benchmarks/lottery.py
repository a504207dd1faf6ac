"""Score scans whose every setting is drawn at random, and count the false alarms.

    python benchmarks/lottery.py [lottery alarms]

Fixed scans miss the cliffs between them. The limits of the verdict and of the study's
index rest on the second table.
"""

import warnings
from functools import cache
from typing import Any

import numpy as np
import tables
from clinical import HIGH_B, RISING, SOLID_ORGANS, table
from tables import Table

import dipy_nlc as nlc
from dipy_nlc.reconst.sample import sample_voxels
from dipy_nlc.report.quality import measure_quality, own_concerns
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.simulation import patient
from dipy_nlc.simulation.body import BODY_BVALS

SCANS = 100
PROTOCOLS = [
    {"bvals": BODY_BVALS},
    {"bvals": [0, 15, 40, 80, 150, 300, 600, 900]},
    {"bvals": np.repeat([0, 25, 60, 120, 250, 500, 800], 2)},
    {"bvals": HIGH_B["bvals"], "kurtosis": True},
    {"bvals": [0, 1000], "perfusion": False},
    {"bvals": [50, 400, 800, 1400], "perfusion": False},
]
CHOICES: dict[str, list[Any]] = {
    "shape": [(64, 64, 8), (96, 96, 3), (128, 128, 1)],
    "snr": [15, 20, 30, 45, 60],
    "n_coils": [1, 1, 2, 4, 8, 16],
    "air": [True, False],
    "bones": [True, True, False],
    "fat": [False, False, True],
    "peak": [1, 1, 1.5, 2.5],
    "gain": [1, 1, 2],
    "zero_fill": [1, 1, 1.5, 2],
    "directions": [None, None, "kept", "trace"],
    "averages": [None, None, {0: 2}, RISING],
    "complex_averages": [False, False, True],
    "grey_level": [0, 1, 4],
}


@cache
def outcome(number: int) -> dict[str, Any]:
    """Draw one scan, fit it by default, and return its errors and alarms."""
    rng = np.random.default_rng(number)
    options = {key: own[rng.integers(len(own))] for key, own in CHOICES.items()}
    scan = patient(seed=number, **options, **PROTOCOLS[number % len(PROTOCOLS)])
    body, truth = scan.labels > 0, scan.truth["D"]
    kind, name = nlc.NLCIVIMModel, "D"
    if not scan.truth["f"].any():
        kind, name = nlc.NLCADCModel, "adc"
    fit = kind(table(scan), progress=False).fit(scan.data, body)
    error = getattr(fit, name) - truth
    organs = [scan.labels == label for label in SOLID_ORGANS]
    floor = fit.noise.mean_floor(len(scan.bvals) - 1) / scan.truth["floor"]
    volumes = Acquisition(scan.bvals, numbers=np.arange(len(scan.bvals)))
    quality = measure_quality(fit, sample_voxels(fit, scan.data), volumes)
    return quality | {
        "has_void": options["air"] or options["bones"],
        "is_warned": not fit.noise.floor_found,
        "floor": abs(np.median(np.nan_to_num(floor)[body]) - 1),
        "organ": max(abs(error[k].mean()) / truth[k].mean() for k in organs),
        "covered": np.mean(np.abs(error[body]) < 1.96 * fit.std[name][body]),
        "verdict": fit.verdict,
    }


def lottery() -> Table:
    """Count the scans that meet each mark."""
    marks = {
        "Scans": lambda x: True,
        "Floor within 20%": lambda x: x["floor"] < 0.2,
        "Organ D within 3%": lambda x: x["organ"] < 0.03,
        "Within 5%": lambda x: x["organ"] < 0.05,
        "Warned": lambda x: x["is_warned"],
        "Under 80% covered, with no warning": lambda x: (
            x["covered"] < 0.8 and not x["is_warned"]
        ),
    }
    yield ["Air or bone", *marks]
    for has_void in (True, False):
        own = [x for x in map(outcome, range(SCANS)) if x["has_void"] == has_void]
        counts = [str(sum(map(mark, own))) for mark in marks.values()]
        yield ["Yes" if has_void else "No", *counts]


def alarms() -> Table:
    """Give the largest figures of the scans whose floor was found, and their alarms."""
    sound = [x for x in map(outcome, range(SCANS)) if not x["is_warned"]]
    largest = {
        "Largest misfit": max(abs(x["verdict"].misfit) for x in sound),
        "Most troubled voxels": max(x["share_troubled"] for x in sound),
        "Furthest volume, of S0": max(abs(x["worst_offset"]) for x in sound),
    }
    yield ["Scans", *largest, "Verdicts", "Suspect in the index"]
    yield [
        str(len(sound)),
        *(f"{value:.1%}" for value in largest.values()),
        str(sum(x["verdict"].cause is not None for x in sound)),
        str(sum(bool(own_concerns(x)) for x in sound)),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", nlc.HiddenFloorWarning)  # they are counted
    tables.main(__doc__, lottery, alarms)
