"""Run a simulated study: two groups, one network, a table and a report.

The patients' liver D is 10% above the controls'. SNR, coil count and intensity scale
differ between subjects. Three more scans are odd: one has a signal dropout, one has a
liver unlike all others, and one is truncated, then repaired before the study resumes.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dipy_nlc.io.images import save_image
from dipy_nlc.simulation import TISSUES, abdomen
from dipy_nlc.workflows import cli

LIVER = list(TISSUES).index("liver") + 1
LIVER_D = {"control": 1.0e-3, "patient": 1.1e-3, "unlike": 0.5e-3}
SCANNERS = [(20, 1), (20, 8), (40, 4), (30, 2)]  # SNR and coil count
AFFINE = np.diag([3.0, 3.0, 6.0, 1.0])


@dataclass(frozen=True)
class Truth:
    """What a subject was simulated with."""

    group: str
    n_coils: int
    liver_d: float


def simulate(
    folder: Path, group: str, seed: int, shape: list[int], *, dropout: bool = False
) -> Truth:
    """Write one subject's scan, b-values and regions."""
    snr, n_coils = SCANNERS[seed // 2 % len(SCANNERS)]
    tissues = {**TISSUES, "liver": TISSUES["liver"]._replace(D=LIVER_D[group])}
    scan = abdomen(shape=shape, snr=snr, n_coils=n_coils, tissues=tissues, seed=seed)
    data = scan.data * np.random.default_rng(seed).uniform(0.1, 10)
    if dropout:
        data[scan.labels > 0, 8] *= 0.6
    folder.mkdir(parents=True, exist_ok=True)
    save_image(folder / "dwi.nii.gz", data, AFFINE)
    save_image(folder / "labels.nii.gz", scan.labels, AFFINE, dtype=np.uint8)
    np.savetxt(folder / "dwi.bval", scan.bvals[None], fmt="%g")
    return Truth(group, n_coils, scan.truth["D"][scan.labels == LIVER].mean())


def fit_study(scans: Path, maps: Path, options: list[str]) -> None:
    """Run ``dipy_fit_nlc`` with one scan truncated, repair it, and resume."""
    command = [f"{scans}/sub-*/dwi.nii.gz", f"{scans}/sub-*/dwi.bval"]
    command += ["--labels", f"{scans}/sub-*/labels.nii.gz", "--label_names"]
    command += [f"{label}={name}" for label, name in enumerate(TISSUES, start=1)]
    command += ["--out_dir", str(maps), *options]
    broken = scans / "sub-truncated/dwi.nii.gz"
    whole = broken.read_bytes()
    broken.write_bytes(whole[: len(whole) // 2])
    print("The first run names the truncated scan, and finishes the others.")
    cli.fit([*command, "--force"])
    print("With that scan repaired, --resume fits it alone, with the same network.")
    broken.write_bytes(whole)
    if status := cli.fit([*command, "--resume"]):
        raise SystemExit(status)


def compare(table: Path, truth: dict[str, Truth]) -> None:
    """Print what the study's table says of liver D, beside the truth."""
    with table.open(encoding="utf-8", newline="") as file:
        measured = {
            row["subject"]: float(row["mean"])
            for row in csv.DictReader(file)
            if (row["region"], row["parameter"]) == ("liver", "D")
        }
    pairs = np.array([(truth[name].liver_d, measured[name]) for name in truth])
    groups = np.array([subject.group for subject in truth.values()])
    coils = np.array([subject.n_coils for subject in truth.values()])
    contrasts = {
        "patients over controls": (groups == "patient", groups == "control"),
        "the unlike subject over controls": (groups == "unlike", groups == "control"),
        "N = 8 over N = 1": tuple((coils == n) & (groups != "unlike") for n in (8, 1)),
    }
    for title, (first, second) in contrasts.items():
        if first.any():
            true, found = pairs[first].mean(axis=0) / pairs[second].mean(axis=0) - 1
            print(f"Liver D, {title}: true {true:+.1%}, measured {found:+.1%}")


def main() -> None:
    """Simulate the cohort, fit it and compare the groups."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out_dir", type=Path, default=Path("out/cohort"))
    parser.add_argument("--subjects", type=int, default=11, help="the odd three too")
    parser.add_argument("--shape", type=int, nargs=3, default=[64, 64, 4])
    parser.add_argument("--n_jobs", default="1")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    parser.add_argument("--skip_report", action="store_true")
    options = parser.parse_args()
    if options.subjects < 5:
        parser.error("--subjects must be at least 5")
    scans, maps = options.out_dir / "scans", options.out_dir / "maps"

    truth = {}
    for seed in range(options.subjects - 3):
        group = "patient" if seed % 2 else "control"
        name = f"sub-{group}-{seed:03}"
        truth[name] = simulate(scans / name, group, seed, options.shape)
    truth["sub-unlike"] = simulate(scans / "sub-unlike", "unlike", 1002, options.shape)
    simulate(scans / "sub-dropout", "control", 1000, options.shape, dropout=True)
    simulate(scans / "sub-truncated", "control", 1001, options.shape)

    passed_on = ["--n_jobs", options.n_jobs]
    passed_on += ["--scheduler", options.scheduler] if options.scheduler else []
    passed_on += ["--skip_report"] if options.skip_report else []
    fit_study(scans, maps, passed_on)
    compare(maps / "regions.csv", truth)


if __name__ == "__main__":
    main()
