"""Correct the noise floor, fit CSD, track and save as .trx, all with DIPY.

    python workflows/tractography.py
    python workflows/tractography.py --dwi dwi.nii.gz --bval dwi.bval --bvec dwi.bvec

With no files, it runs on a crossing-fibre phantom, and prints CSD's errors for the raw,
the denoised and the corrected series.
"""

import argparse
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
from dipy.core.gradients import GradientTable, gradient_table
from dipy.data import default_sphere
from dipy.denoise.localpca import mppca
from dipy.direction.peaks import PeaksAndMetrics, peaks_from_model
from dipy.io.stateful_tractogram import Space, StatefulTractogram
from dipy.io.streamline import save_tractogram
from dipy.reconst.csdeconv import (
    ConstrainedSphericalDeconvModel,
    response_from_mask_ssst,
)
from dipy.reconst.dti import TensorModel
from dipy.segment.mask import median_otsu
from dipy.tracking.stopping_criterion import BinaryStoppingCriterion
from dipy.tracking.streamline import Streamlines, transform_streamlines
from dipy.tracking.tracker import deterministic_tracking
from dipy.tracking.utils import seeds_from_mask
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dipy_nlc import correct_noise_floor, estimate_noise
from dipy_nlc.io.gradients import read_bvals, read_bvecs
from dipy_nlc.io.images import load_series
from dipy_nlc.io.regions import load_mask
from dipy_nlc.simulation import Phantom, crossing_fibres

RESPONSE_VOXELS = 300
TRUE_PEAK_WITHIN = 20  # degrees


def fit_peaks(data: NDArray, gtab: GradientTable, mask: NDArray) -> PeaksAndMetrics:
    """Fit CSD, with the response of the most anisotropic of the brighter voxels."""
    fa = TensorModel(gtab).fit(data, mask=mask).fa
    brightness = data.mean(-1)
    fa[brightness < np.quantile(brightness[mask], 0.25)] = 0
    single_fibres = fa >= np.sort(fa[mask])[-min(RESPONSE_VOXELS, mask.sum() // 5)]
    response, _ = response_from_mask_ssst(gtab, data, single_fibres)
    order = 8 if np.count_nonzero(~gtab.b0s_mask) >= 45 else 6
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        model = ConstrainedSphericalDeconvModel(gtab, response, sh_order_max=order)
        sphere = default_sphere.subdivide(n=1)
        return peaks_from_model(model, data, sphere, 0.25, 25, mask=mask)


def track(peaks: PeaksAndMetrics, mask: NDArray) -> Streamlines:
    """Return streamlines from every voxel of the mask, in voxel coordinates."""
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        return Streamlines(
            deterministic_tracking(
                seeds_from_mask(mask, np.eye(4)),
                BinaryStoppingCriterion(mask),
                np.eye(4),
                sh=peaks.shm_coeff,
                sphere=default_sphere,
                max_angle=20,
                random_seed=1,
            )
        )


def score(peaks: PeaksAndMetrics, phantom: Phantom, label: int) -> tuple[float, float]:
    """Return the mean degrees to the nearest peak, and the false peaks a voxel."""
    region = phantom.labels == label
    found, true = (
        peaks.peak_dirs[region],
        phantom.truth["directions"][region][:, :label],
    )
    angles = np.degrees(np.arccos(np.abs(true @ found.transpose(0, 2, 1)).clip(0, 1)))
    false = found.any(-1) & (angles.min(1) > TRUE_PEAK_WITHIN)
    return angles.min(2).mean(), false.sum(1).mean()


def draw(series: dict, results: dict, mask: NDArray, gtab: GradientTable) -> Figure:
    """Draw each series' highest shell, its peaks and its streamlines, in one slice."""
    z = int(mask.sum((0, 1)).argmax()) if mask.shape[2] > 8 else mask.shape[2] // 2
    volume = gtab.bvals.argmax()
    brightest = np.quantile(series["raw"][..., volume][mask], 0.99)
    figure = Figure(figsize=(12, 4 * len(series)), layout="constrained")
    rows = figure.subplots(len(series), 3, sharex=True, sharey=True)
    for (name, data), (image, glyphs, lines) in zip(series.items(), rows, strict=True):
        peaks, streamlines = results[name]
        shown = data[:, :, z, volume] * mask[:, :, z]
        image.imshow(shown.T, cmap="gray", vmin=0, vmax=brightest, origin="lower")
        x, y, k = np.nonzero(peaks.peak_values[:, :, z])
        directions, centres = peaks.peak_dirs[x, y, z, k], np.c_[x, y]
        ends = np.stack(
            [centres - directions[:, :2] / 2, centres + directions[:, :2] / 2], 1
        )
        glyphs.add_collection(
            LineCollection(ends, colors=np.abs(directions).clip(0, 1))
        )
        near = [s for s in streamlines if abs(s[:, 2].mean() - z) < 0.5 and len(s) > 20]
        chords = [np.abs(s[-1] - s[0]) / np.linalg.norm(s[-1] - s[0]) for s in near]
        lines.add_collection(
            LineCollection([s[:, :2] for s in near], colors=chords, lw=0.5)
        )
        titles = (f"b = {gtab.bvals[volume]:g}", "CSD peaks", "streamlines")
        for axes, title in zip((image, glyphs, lines), titles, strict=True):
            axes.set(
                title=f"{name}: {title}", xticks=[], yticks=[], facecolor="k", aspect=1
            )
    return figure


def main(arguments: list[str] | None = None) -> None:
    """Run the pipeline, and write the tracts and a figure."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("dwi", "bval", "bvec", "mask"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--snr", type=float, default=20, help="of the phantom")
    parser.add_argument("--out_dir", type=Path, default=Path("out/tractography"))
    parser.add_argument(
        "--force", action="store_true", help="overwrite earlier results"
    )
    options = parser.parse_args(arguments)
    if len({path is None for path in (options.dwi, options.bval, options.bvec)}) > 1:
        parser.error("--dwi, --bval and --bvec go together")
    if (options.out_dir / "corrected.trx").exists() and not options.force:
        parser.error(f"{options.out_dir} holds results; add --force to overwrite them")

    if options.dwi is None:
        phantom = crossing_fibres(snr=options.snr)
        data, affine, mask = phantom.data, np.diag([2.0, 2, 2, 1]), phantom.labels > 0
        bvals, bvecs = phantom.bvals, phantom.bvecs
    else:
        try:
            phantom, image = None, load_series(options.dwi)
            data, affine = image.data, image.affine
            mask = options.mask and load_mask(options.mask, image)
            bvals = read_bvals(options.bval, data.shape[-1])
            bvecs = read_bvecs(options.bvec, data.shape[-1])
        except ValueError as error:
            parser.error(str(error))
    gtab = gradient_table(bvals, bvecs=bvecs)
    noise = estimate_noise(data, gtab)
    if mask is None:  # the body would seed streamlines in the scalp
        mask = median_otsu(data[..., bvals.argmin()], median_radius=3, numpass=2)[1]

    series = {"raw": data}
    if phantom is not None:
        series["MP-PCA"] = mppca(data, patch_radius=np.array([2, 2, 1]))
    series["corrected"] = correct_noise_floor(data, gtab, mask, noise=noise)

    options.out_dir.mkdir(parents=True, exist_ok=True)
    reference, results = nib.Nifti1Image(mask.astype(np.uint8), affine), {}
    for name, values in series.items():
        peaks = fit_peaks(values, gtab, mask)
        results[name] = peaks, track(peaks, mask)
        world = transform_streamlines(results[name][1], affine)
        tracts = StatefulTractogram(world, reference, Space.RASMM)
        tracts.remove_invalid_streamlines()
        save_tractogram(tracts, options.out_dir / f"{name}.trx")
    draw(series, results, mask, gtab).savefig(
        options.out_dir / "tractography.png", dpi=70
    )

    if phantom is not None:
        print("| Series | Error, one fibre | False peaks | Error, two | False peaks |")
        print("| --- | --- | --- | --- | --- |")
        for name, (peaks, _) in results.items():
            cells = [
                "{:.1f}° | {:.2f}".format(*score(peaks, phantom, n)) for n in (1, 2)
            ]
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
