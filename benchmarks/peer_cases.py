"""The scans on which fitters are compared, and how each is scored."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from peer_fitters import PARAMETERS, Array, Task

from dipy_nlc import estimate_noise, trace_gradient_table
from dipy_nlc.io.gradients import read_bvals
from dipy_nlc.io.images import load_series
from dipy_nlc.io.regions import load_labels
from dipy_nlc.noise.body import body_mask
from dipy_nlc.simulation import Phantom, abdomen, patient, uniform

REAL_DATA = "DIPY_NLC_REAL_DATA"
ORGANS = {"Liver": 2, "Spleen": 4}
_DISPLAY_UNITS = np.array([1e3, 1, 1e3])
_EACH = "/".join(PARAMETERS)

Row = dict[str, str]


@dataclass(frozen=True)
class Case:
    """Scans to fit, and the way to score the results.

    Attributes
    ----------
    tasks : list of Task
    scored : list of ndarray of bool
        For each task, the voxels of its mask that count.
    score : callable
        Makes a table's row from a fitter's maps: D, f and D* of each task, of shape
        (3, ...), NaN where not fitted.
    """

    tasks: list[Task]
    scored: list[Array]
    score: Callable[[list[Array]], Row]

    def subsets(self, most_voxels: int | None) -> Iterator[Task]:
        """Yield the tasks, each cut to a fixed random sample of its scored voxels."""
        for task, scored in zip(self.tasks, self.scored, strict=True):
            if most_voxels is None:
                yield task
                continue
            shuffled = np.random.default_rng(0).permutation(np.flatnonzero(scored))
            mask = np.zeros(scored.shape, bool)
            mask.flat[shuffled[:most_voxels]] = True
            yield replace(task, mask=mask)


def _joined(values: Array, spec: str) -> str:
    return "/".join(format(value, spec) for value in values)


def _against_truth(truth: Array, maps: list[Array]) -> Row:
    fitted = np.isfinite(maps[0]).all(0)
    truth = truth[:, fitted]

    def errors(found: Array) -> Array:
        return 100 * (found[:, fitted] - truth) / truth.mean(1, keepdims=True)

    def rmse(found: Array) -> str:
        return _joined(np.sqrt(np.mean(errors(found) ** 2, 1)), ".1f")

    row = {f"Bias of {_EACH}": _joined(errors(maps[0]).mean(1), "+.1f")}
    row["RMSE"] = rmse(maps[0])
    return row


def simulated(make: Callable[..., Phantom], **settings: object) -> Case:
    """Return the case of a phantom, scored against its truth outside air."""
    phantom = make(**settings)
    mask = phantom.truth["S0"] > 0
    sigma = float(np.median(phantom.sigma))
    task = Task(phantom.data, mask, phantom.bvals, sigma, phantom.n_coils)
    truth = np.array([phantom.truth[name] for name in ("D", "f", "D_star")])
    return Case([task], [mask], partial(_against_truth, truth))


def _repeatability(labels: list[Array], maps: list[Array]) -> Row:
    def halves(found: list[Array]) -> Array:
        """Return the organs' voxels of all volunteers, as (2, 3, voxels)."""
        organs = [
            found[index][:, labels[index // 2] > 0] for index in range(len(found))
        ]
        return np.array([np.hstack(organs[0::2]), np.hstack(organs[1::2])])

    def variation(pair: Array) -> str:
        return _joined(
            100 * np.sqrt(pair.var(0, ddof=1).mean(1)) / pair.mean((0, 2)), ".1f"
        )

    fitted = np.isfinite(halves(maps)).all((0, 1))
    pair = halves(maps)[..., fitted]
    row = {f"Variation of {_EACH}": variation(pair)}
    # A flat map would repeat perfectly, and would have no correlation.
    correlations = [np.corrcoef(both)[0, 1] for both in pair.swapaxes(0, 1)]
    row["Correlation"] = _joined(np.array(correlations), ".2f")
    organ_of = np.concatenate([image[image > 0] for image in labels])[fitted]
    for organ, label in ORGANS.items():
        means = pair[..., organ_of == label].mean((0, 2)) * _DISPLAY_UNITS
        row[organ] = "{:.2f}/{:.2f}/{:.0f}".format(*means)
    return row


def volunteers() -> Case:
    """Return the odd and the even volumes of three real abdominal scans."""
    folder = Path(os.environ[REAL_DATA]) / "abdomen"
    tasks, scored, labels = [], [], []
    for name in ("volunteer1", "volunteer2", "volunteer3"):
        image = load_series(folder / f"{name}.nii.gz")
        data = image.data
        bvals = read_bvals(folder / f"{name}.bval", data.shape[-1])
        organs = load_labels(folder / f"{name}_rois.nii.gz", image)
        noise = estimate_noise(data, trace_gradient_table(bvals))
        body = body_mask(data, bvals, noise) | (organs > 0)
        labels.append(organs)
        for half in (np.s_[0::2], np.s_[1::2]):
            has_signal = data[..., half][..., bvals[half] == 0].any(-1)
            tasks.append(Task(data[..., half], body & has_signal, bvals[half]))
            scored.append(has_signal & (organs > 0))
    return Case(tasks, scored, partial(_repeatability, labels))


CASES: Mapping[str, Callable[[], Case]] = {
    "plain": partial(simulated, patient),
    "uniform": partial(simulated, uniform, model="ivim"),
    "abdomen": partial(simulated, abdomen),
    "rician": partial(simulated, abdomen, n_coils=1),
    "high-snr": partial(simulated, abdomen, snr=200, n_coils=1),
    "volunteers": volunteers,
}
