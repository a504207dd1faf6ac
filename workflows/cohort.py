"""Run a simulated study: two groups, one network, a table and a report.

The patients' liver D is 10% above the controls'. SNR, coil count and intensity scale
differ between subjects. One more scan has a signal dropout, and one is truncated at
first; it is repaired, and the study resumed.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from dipy_nlc.io.images import save_image
from dipy_nlc.simulation import TISSUES, abdomen
from dipy_nlc.workflows import cli

LIVER = list(TISSUES).index("liver") + 1
LIVER_D = {"control": 1.0e-3, "patient": 1.1e-3}
SCANNERS = [(30, 1), (20, 8), (40, 4), (25, 2)]  # SNR and coil count
AFFINE = np.diag([3.0, 3.0, 6.0, 1.0])


def simulate(
    folder: Path, group: str, seed: int, shape: list[int], *, dropout: bool = False
) -> float:
    """Write one subject's scan, b-values and regions; return its true liver D."""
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
    return scan.truth["D"][scan.labels == LIVER].mean()


def group_difference(values: dict[str, float]) -> float:
    """Return how far the patients' mean lies above the controls', as a share."""
    groups = defaultdict(list)
    for subject, value in values.items():
        groups[subject.split("-")[1]].append(value)
    return np.mean(groups["patient"]) / np.mean(groups["control"]) - 1


def main() -> None:
    """Simulate the cohort, fit it with ``dipy_fit_nlc`` and compare the groups."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out_dir", type=Path, default=Path("out/cohort"))
    parser.add_argument("--subjects", type=int, default=8, help="in the two groups")
    parser.add_argument("--shape", type=int, nargs=3, default=[64, 64, 4])
    parser.add_argument("--n_jobs", type=int, default=1)
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    options = parser.parse_args()
    if options.subjects < 2:
        parser.error("--subjects must be at least 2")
    scans, maps = options.out_dir / "scans", options.out_dir / "maps"

    truth = {}
    for seed in range(options.subjects):
        group = list(LIVER_D)[seed % 2]
        name = f"sub-{group}-{seed:03}"
        truth[name] = simulate(scans / name, group, seed, options.shape)
    simulate(scans / "sub-dropout", "control", 1000, options.shape, dropout=True)
    simulate(scans / "sub-broken", "control", 1001, options.shape)
    broken = scans / "sub-broken/dwi.nii.gz"
    whole = broken.read_bytes()
    broken.write_bytes(whole[: len(whole) // 2])

    command = [f"{scans}/sub-*/dwi.nii.gz", f"{scans}/sub-*/dwi.bval"]
    command += ["--labels", f"{scans}/sub-*/labels.nii.gz", "--label_names"]
    command += [f"{label}={name}" for label, name in enumerate(TISSUES, start=1)]
    command += ["--out_dir", str(maps), "--n_jobs", str(options.n_jobs)]
    command += ["--scheduler", options.scheduler] if options.scheduler else []
    print("The first run names the truncated scan, and finishes the others.")
    cli.fit([*command, "--force"])
    print("With that scan repaired, --resume fits it alone, with the same network.")
    broken.write_bytes(whole)
    if status := cli.fit([*command, "--resume"]):
        raise SystemExit(status)

    with (maps / "regions.csv").open(encoding="utf-8", newline="") as file:
        measured = {
            row["subject"]: float(row["mean"])
            for row in csv.DictReader(file)
            if row["subject"] in truth
            and (row["region"], row["parameter"]) == ("liver", "D")
        }
    print(f"Open {maps / 'index.html'}, where sub-dropout comes first.")
    print(
        f"Liver D, patients over controls: true {group_difference(truth):+.1%}, "
        f"measured {group_difference(measured):+.1%}"
    )


if __name__ == "__main__":
    main()
