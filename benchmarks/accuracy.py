"""Measure the accuracy figures of the manual, and write its tables.

    python benchmarks/accuracy.py [ivim lesions lists noise tensor kurtosis
                                   volunteers]

Each phantom is drawn with three seeds, and a cell holds the mean or the worst of them.
The volunteers need DIPY_NLC_REAL_DATA.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import tables
from dipy.core.gradients import gradient_table
from dipy.denoise.localpca import mppca
from dipy.reconst.dki import DiffusionKurtosisModel
from dipy.reconst.dti import TensorModel
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import binary_dilation
from tables import Table

import dipy_nlc as nlc
from dipy_nlc.noise.body import body_mask
from dipy_nlc.reconst.ivim import NLCIVIMFit
from dipy_nlc.simulation import Phantom, abdomen, fibres, gland, uniform

SEEDS = (0, 1, 2)
NAMES = {"D": "D", "f": "perfusion_fraction", "D_star": "D_star"}


def means(values: ArrayLike, digits: int = 1) -> str:
    """Write the mean of each column of (seeds, columns)."""
    columns = np.reshape(values, (len(values), -1))
    return "/".join(f"{x:.{digits}f}" for x in columns.mean(0))


def inside(phantom: Phantom) -> NDArray:
    """Return the voxels that hold tissue."""
    return phantom.truth["D"] > 0


def fit(phantom: Phantom, *, given: bool = True, **options: object) -> NLCIVIMFit:
    """Fit a phantom's tissue, with its true noise or with the estimated one."""
    noise = (phantom.sigma, phantom.n_coils) if given else ()
    gtab = nlc.trace_gradient_table(phantom.bvals)
    model = nlc.NLCIVIMModel(gtab, *noise, progress=False, **options)
    return model.fit(phantom.data, inside(phantom))


def errors(phantom: Phantom, result: NLCIVIMFit) -> NDArray:
    """Return the errors of D, f and D*, in percent of the mean true value."""
    mask = inside(phantom)
    pairs = [
        (getattr(result, n)[mask], phantom.truth[k][mask]) for k, n in NAMES.items()
    ]
    return np.array([100 * (found - true) / true.mean() for found, true in pairs])


def rms(values: NDArray) -> NDArray:
    """Return the root mean square along the last axis."""
    return np.sqrt(np.mean(values**2, axis=-1))


def tissue_errors(phantom: Phantom, D: NDArray, reference: NDArray) -> NDArray:
    """Return the error of each tissue's mean D, in percent."""
    regions = [phantom.labels == label for label in np.unique(phantom.labels) if label]
    return np.array([100 * (D[r].mean() / reference[r].mean() - 1) for r in regions])


def ivim() -> Table:
    """Score the default fit, given the true noise."""
    yield [
        "Phantom",
        "RMSE of D/f/D*, %",
        "Covered, %",
        "Worst tissue's D, %",
        "Seed effect",
    ]
    for name, make in {
        '`uniform("ivim")`': partial(uniform, "ivim"),
        "`abdomen()`": abdomen,
        "`abdomen(n_coils=1)`": partial(abdomen, n_coils=1),
    }.items():
        rmse, covered, worst, between = [], [], [], []
        for seed in SEEDS:
            phantom = make(seed=seed)
            result, mask = fit(phantom), inside(phantom)
            error = errors(phantom, result)
            rmse.append(rms(error))
            between.append(
                rms(error - errors(phantom, fit(phantom, seed=1))) / rms(error)
            )
            scores = [
                (getattr(result, n) - phantom.truth[k])[mask] / result.std[n][mask]
                for k, n in NAMES.items()
            ]
            covered.append(100 * np.mean(np.abs(scores) < 1.96, axis=1))
            if phantom.labels is not None:
                worst.append(
                    np.abs(tissue_errors(phantom, result.D, phantom.truth["D"])).max()
                )
        tissue = f"{max(worst):.1f}" if worst else ""
        yield [name, means(rmse), means(covered), tissue, f"{np.max(between):.2f}"]


def contrast(phantom: Phantom, values: NDArray, label: int) -> float:
    """Return a lesion's mean, less that of the gland around it."""
    lesion = phantom.labels == label
    around = binary_dilation(lesion, np.ones((7, 7, 1))) & (phantom.labels < 3)
    return values[lesion].mean() - values[around].mean()


def lesions() -> Table:
    """Score the gland's lesions in several shapes, with the noise estimated."""
    yield ["Lesion", "Voxels", "Contrast kept, %: median", "Least", "Covered, %"]
    telling = {3: "f", 4: "f", 5: "D", 6: "f"}  # the parameter that shows each lesion
    for name, half_axes in {
        "Large": (7, 7, 1),
        "Small": (4, 4, 1),
        "Long and thin": (10, 2, 1),
        "Tiny": (2, 2, 1),
    }.items():
        kept, covered = [], []
        for seed in SEEDS:
            phantom = gland(half_axes=half_axes, seed=seed)
            result = fit(phantom, given=False)
            for label, key in telling.items():
                found, true = getattr(result, NAMES[key]), phantom.truth[key]
                kept.append(
                    contrast(phantom, found, label) / contrast(phantom, true, label)
                )
                within = np.abs(found - true) < 1.96 * result.std[NAMES[key]]
                covered.append(within[phantom.labels == label].mean())
        shares = (np.median(kept), np.min(kept), np.mean(covered))
        yield [
            name,
            str(len(true[phantom.labels == 3])),
            *(f"{100 * x:.0f}" for x in shares),
        ]


def lists() -> Table:
    """Fit a few liver voxels at a time."""
    yield ["Liver voxels", "Draws", "RMSE of D/f/D*, %", "Least squares"]
    phantom = abdomen()
    liver = np.flatnonzero(phantom.labels == 2)
    rng = np.random.default_rng(0)
    for size, draws in ((1, 100), (30, 20), (500, 6)):
        ours, squares = [], []
        for _ in range(draws):
            index = np.unravel_index(
                rng.choice(liver, size, False), phantom.labels.shape
            )
            truth = {key: values[index] for key, values in phantom.truth.items()}
            part = replace(phantom, data=phantom.data[index], truth=truth)
            ours.append(errors(part, fit(part)))
            squares.append(errors(part, fit(part, loss="mse", fit_method="mle")))
        yield [
            str(size),
            str(draws),
            *(means([rms(np.hstack(e))]) for e in (ours, squares)),
        ]


def zeroed(phantom: Phantom) -> Phantom:
    """Blank the air."""
    return replace(phantom, data=phantom.data * inside(phantom)[..., None])


def cropped(phantom: Phantom) -> Phantom:
    """Cut the air away."""
    box = np.s_[20:76, 24:72]
    truth = {key: values[box] for key, values in phantom.truth.items()}
    return replace(
        phantom, data=phantom.data[box], labels=phantom.labels[box], truth=truth
    )


def shaken(phantom: Phantom) -> Phantom:
    """Add 20% of scatter to the muscle."""
    scatter = np.random.default_rng(9).normal(0, 0.2, phantom.data.shape)
    return replace(
        phantom,
        data=np.abs(phantom.data * (1 + scatter * (phantom.labels == 1)[..., None])),
    )


def denoised(phantom: Phantom) -> Phantom:
    """Apply DIPY's MP-PCA."""
    return replace(phantom, data=mppca(phantom.data))


def noise() -> Table:
    """Score the noise estimate and the default fit, with the noise estimated."""
    yield [
        "`abdomen(...)`",
        "Sigma/N/floor, %",
        "Worst tissue's D, %",
    ]
    peak = {"snr": 25, "n_coils": 2, "peak": 2}
    cases: list[tuple[dict, Callable | None]] = [
        *[({"n_coils": n}, None) for n in (1, 2, 8, 32)],
        *[({"n_coils": n}, change) for change in (zeroed, cropped) for n in (1, 2, 8)],
        *[(peak, change) for change in (None, zeroed)],
        *[({"n_coils": n, "averages": 4}, None) for n in (1, 4)],
        ({"snr": 40, "n_coils": 1, "kurtosis": 1}, zeroed),
        ({"n_coils": 8}, shaken),
        ({"n_coils": 8}, denoised),
    ]
    for options, change in cases:
        rows = []
        for seed in SEEDS:
            phantom = abdomen(seed=seed, **options)
            phantom = change(phantom) if change else phantom
            result, mask = fit(phantom, given=False), inside(phantom)
            sigma = np.broadcast_to(
                result.noise.base_sigma / phantom.sigma, mask.shape
            )[mask]
            coils = result.noise.base_n_coils / phantom.n_coils
            reference = fit(phantom).D if "kurtosis" in options else phantom.truth["D"]
            D = tissue_errors(phantom, result.D, reference)[int(change is shaken) :]
            ratios = np.array([np.median(sigma), coils, np.median(sigma) * coils**0.5])
            rows.append(
                [
                    *(100 * np.abs(ratios - 1)),
                    np.abs(D).max(),
                ]
            )
        *levels, worst = (f"{value:.1f}" for value in np.max(rows, axis=0))
        if change is denoised:  # its sigma and N describe what is left of the noise
            levels[:2] = "-", "-"
        settings = ", ".join(f"{key}={value}" for key, value in options.items())
        yield [
            f"`{settings}`" + (f", {change.__name__}" if change else ""),
            "/".join(levels),
            worst,
        ]


def tensor() -> Table:
    """Score both routes to a tensor in the fibres, with the noise estimated."""
    yield [
        "N",
        "Route",
        "Error of FA",
        "Error of MD, %",
        "Direction error, °",
        "Bias at b = 2000, sigma",
    ]
    for n_coils in (1, 8):
        rows: dict[str, list] = {
            "raw, DIPY": [],
            "corrected, DIPY": [],
            "`NLCTensorModel`": [],
        }
        for seed in SEEDS:
            phantom = fibres(n_coils=n_coils, seed=seed)
            gtab = gradient_table(phantom.bvals, bvecs=phantom.bvecs)
            ring, truth = phantom.labels == 1, phantom.truth
            series = [
                phantom.data,
                nlc.correct_noise_floor(phantom.data, gtab, phantom.labels),
            ]
            fits = [TensorModel(gtab).fit(data, mask=ring) for data in series]
            fits.append(nlc.NLCTensorModel(gtab).fit(phantom.data, ring))
            series.append(fits[-1].predict())
            for row, result, data in zip(rows.values(), fits, series, strict=True):
                cosines = np.abs((result.evecs[..., 0] * truth["axis"]).sum(-1))[ring]
                row.append(
                    [
                        (result.fa - truth["fa"])[ring].mean(),
                        100 * (result.md[ring].mean() / truth["md"][ring].mean() - 1),
                        np.degrees(np.arccos(cosines.clip(0, 1))).mean(),
                        (data - truth["signal"])[ring][:, phantom.bvals == 2000].mean()
                        / phantom.sigma,
                    ]
                )
        for name, row in rows.items():
            worst = [max(column, key=abs) for column in np.transpose(row)]
            yield [
                str(n_coils),
                name,
                *(f"{x:.{d}f}" for x, d in zip(worst, (3, 1, 2, 2), strict=True)),
            ]


def kurtosis() -> Table:
    """Fit DIPY's kurtosis tensor to the fibres, whose true MK is 0."""
    yield ["N", "Median MK: raw", "MP-PCA", "Corrected"]
    for n_coils in (1, 8):
        rows = []
        for seed in SEEDS:
            phantom = fibres(shape=(32, 32, 5), n_coils=n_coils, seed=seed)
            gtab, ring = (
                gradient_table(phantom.bvals, bvecs=phantom.bvecs),
                phantom.labels == 1,
            )
            series = (
                phantom.data,
                mppca(phantom.data),
                nlc.correct_noise_floor(phantom.data, gtab),
            )
            fits = (DiffusionKurtosisModel(gtab).fit(x[ring][::4]) for x in series)
            rows.append([np.median(fit.mk()) for fit in fits])
        yield [str(n_coils), *(f"{x:.2f}" for x in np.mean(rows, 0))]


def volunteers() -> Table:
    """Compare the default fit with least squares on three breathing volunteers."""
    yield [
        "Volunteer",
        "Liver D",
        "Its region fit",
        "Least squares",
        "Liver f",
        "Spread of organs' D",
        "Odd against even: D/f/D*",
    ]
    folder = Path(os.environ["DIPY_NLC_REAL_DATA"], "abdomen")
    for name in ("volunteer1", "volunteer2", "volunteer3"):
        data = nib.load(folder / f"{name}.nii.gz").get_fdata()
        organs = (
            nib.load(folder / f"{name}_rois.nii.gz").get_fdata().reshape(data.shape[:3])
        )
        bvals = np.loadtxt(folder / f"{name}.bval")
        order, fits = np.argsort(bvals, kind="stable"), []
        for volumes in (order, order[::2], order[1::2]):
            part, gtab = data[..., volumes], nlc.trace_gradient_table(bvals[volumes])
            found = nlc.estimate_noise(part, gtab)
            mask = body_mask(part, gtab.bvals, found) | (organs > 0)
            options = [{}, {"loss": "mse", "fit_method": "mle", "motion": False}]
            models = [nlc.NLCIVIMModel(gtab, progress=False, **o) for o in options]
            fits.append([model.fit(part, mask, noise=found) for model in models])
        whole, odd, even = fits
        labels = [label for label in (1, 2, 3, 4) if (organs == label).sum() > 1]
        spread = [
            np.std([f.D[organs == label].mean() for label in labels]) for f in whole
        ]
        scatter = [
            np.array(
                [
                    np.std((getattr(a, n) - getattr(b, n))[organs > 0])
                    for n in NAMES.values()
                ]
            )
            for a, b in zip(odd, even, strict=True)
        ]
        liver = [1000 * f.D[organs == 2].mean() for f in whole]
        pooled = nlc.NLCIVIMModel(nlc.trace_gradient_table(bvals)).fit_regions(
            data, organs == 2
        )
        values = [
            liver[0],
            1000 * pooled.D[0],
            liver[1],
            whole[0].perfusion_fraction[organs == 2].mean(),
            spread[0] / spread[1],
        ]
        yield [
            name[-1],
            *(f"{x:.2f}" for x in values),
            means([scatter[0] / scatter[1]], 2),
        ]


if __name__ == "__main__":
    tables.main(__doc__, ivim, lesions, lists, noise, tensor, kurtosis, volunteers)
