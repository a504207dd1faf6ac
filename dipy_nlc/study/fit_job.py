"""One subject's fit, from its files to its outputs."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dipy_nlc import __version__
from dipy_nlc.io.acquisition import save_series
from dipy_nlc.io.files import Files
from dipy_nlc.io.images import image_stem
from dipy_nlc.io.noise_files import describe_noise
from dipy_nlc.io.outputs import relative_name, retire_outputs, whole_outputs
from dipy_nlc.io.paths import naming
from dipy_nlc.io.privacy import is_code, is_generic, telling_name
from dipy_nlc.io.sidecars import plain, read_sidecar, write_sidecar
from dipy_nlc.io.vector_frame import find_vector_frame
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.reconst.sample import as_fitted, sample_voxels
from dipy_nlc.report.motion import describe_motion
from dipy_nlc.report.page import write_report
from dipy_nlc.report.quality import measure_quality
from dipy_nlc.report.regions import slices_through
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.checks import SeriesWarning
from dipy_nlc.scan.gradients import AcquisitionError
from dipy_nlc.study.bids_outputs import write_metadata
from dipy_nlc.study.fit_outputs import write_maps
from dipy_nlc.study.loading import (
    chosen_volumes,
    describe_volumes,
    load_subject,
    noise_in_words,
)
from dipy_nlc.study.messages import collected_warnings, logger
from dipy_nlc.study.regions import pool_regions, summarise_regions, write_regions
from dipy_nlc.study.runner import Job
from dipy_nlc.study.settings import Settings


def subjects_model(files: Files, settings: Settings, *, progress: bool = False) -> Any:
    """Return a subject's model, with any network, without reading a voxel."""
    acquisition = chosen_volumes(files, settings)
    if settings.model == "dti" and not acquisition.has_directions:
        raise ValueError(
            f"{files.bvec or files.dwi}: --model dti needs a b-vector file "
            "with real directions; for trace-weighted data use --model adc."
        )
    try:
        model = settings.build_model(acquisition, progress=progress)
    except AcquisitionError as error:
        names = (str(path) for path in (files.bval, files.bvec) if path)
        raise ValueError(f"{' with '.join(names)}: {error}") from error
    return model.load_network(files.network) if files.network else model


def fit_subject(job: Job) -> list[str]:
    """Fit a subject, write all its outputs or none, and return the warnings."""
    settings = job.settings
    with collected_warnings() as notes:
        model = subjects_model(job.files, settings, progress=job.progress)

        def suffices(fewer: Acquisition) -> bool:
            # A network needs all its volumes, and another equation has other outputs.
            return not job.files.network and (
                settings.build_model(fewer).signal_model.name == model.signal_model.name
            )

        scan, noise, mask, regions = load_subject(job, suffices)
        if len(scan.acquisition) < len(model.gtab.bvals):
            model = settings.build_model(scan.acquisition, progress=job.progress)
        logger.info("Fitting the %s.", model.signal_model.name)
        # The model would repeat them, but count only the volumes that are used.
        warnings.simplefilter("ignore", SeriesWarning)
        _warn_of_unsampled(model)
        with naming(scan.path):
            if "out_network" in job.outputs and not job.files.network:
                model.train(scan.data, mask, noise=noise)
            fit = model.fit(scan.data, mask, noise=noise, voxel_size=scan.voxel_size)
            corrected = as_fitted(fit, scan)
            sample = sample_voxels(fit, corrected.data)
            pooled = pool_regions(fit, scan, regions)
        if fit.motion and fit.motion.applied:
            logger.info("Corrected for motion: %s.", ", ".join(fit.motion.applied))
            if not np.array_equal(fit.noise.base_sigma, noise.base_sigma, True):
                logger.info(
                    "In the aligned series: %s.", noise_in_words(fit.noise, mask)
                )
        frame = None
        if model.directional:
            frame = find_vector_frame(fit.evecs[..., 0], fit.fa, scan)
            logger.info(frame.describe())
        record = {
            "subject": job.name,
            "scan": job.about,
            "units": {**fit.units, "bvals": "s/mm²"},
            "labels": {x: p.label for x, p in model.signal_model.maps.items()},
            **describe_volumes(scan),
            "noise": describe_noise(fit.noise, mask),
            "motion": describe_motion(fit.motion, scan),
            "settings": settings.describe() | _used_settings(fit),
            "requested": settings.describe(),
            "inputs": job.checksums,
            "quality": measure_quality(fit, sample, scan.acquisition),
            "verdict": vars(fit.verdict),
            "status_bits": fit.status_bits,
            "warnings": notes(),
        }
    if frame:
        record["b_vectors"] = vars(frame)
    if regions:
        record["regions"] = summarise_regions(fit, regions, pooled)
        record["slice"] = slices_through(regions, 1)[0]
    elif "entities" in job.about:  # a BIDS study always has its table
        record["overall"] = summarise_regions(fit, {"mask": np.nonzero(mask)}, {})
    record = plain(record)
    with whole_outputs(job.outputs) as partial:
        in_voxel_axes = fit.mirrored() if frame and frame.x_negated else fit
        write_maps(partial, in_voxel_axes, scan, settings)
        write_metadata(partial, fit, record)
        if "out_corrected" in partial:
            save_series(partial, corrected)
        if "out_network" in partial:
            model.save_network(partial["out_network"])
        if "out_table" in partial:
            write_regions(partial["out_table"], [record])
        if "out_report" in partial:
            files = partial["out_report"], partial["out_picture"]
            write_report(*files, fit, scan, sample, regions, record, title=_title(job))
        record["outputs"] = _describe_outputs(job, partial)
        write_sidecar(partial["out_sidecar"], record)
        kept = [*job.outputs.values(), *job.files.listed().values()]
        retired = retire_outputs(
            job.outputs["out_sidecar"], keep=kept, hidden=bool(job.prefix)
        )
    return record["warnings"] + retired


def is_finished(job: Job) -> bool:
    """Return whether these very inputs and settings have left all their outputs."""
    try:
        record = read_sidecar(job.outputs["out_sidecar"])
        return (
            record["subject"] == job.name
            and record["inputs"] == job.checksums
            and record["requested"] == job.settings.describe()
            and record["versions"]["dipy_nlc"] == __version__
            and all(
                record["outputs"][key] == output
                for key, output in _describe_outputs(job, job.outputs).items()
            )
        )
    except (ValueError, OSError, KeyError, TypeError):
        return False


def _title(job: Job) -> str:
    """Return the subject's name or, if that says nothing, its folder's code."""
    scan = job.files.parts[0].image if job.files.parts else job.files.dwi
    bare = re.sub(r"b\d+|corrected|preproc", "dwi", job.name)
    if job.name == image_stem(scan.name) and is_generic(bare):
        folder = telling_name(scan.parent)
        if folder and (is_code(folder) or job.may_name_folder):
            return folder
    return job.name


def _used_settings(fit: Any) -> dict[str, Any]:
    used = vars(fit.settings) | {"signal_model": fit.settings.signal_model.name}
    used["anisotropy"] = fit.settings.anisotropy.shape[1]
    used |= {"bounds": fit.model.bounds or None, "fixed": fit.model.fixed}
    if used["fit_method"] == "segmented":
        used["b_split"] = fit.model.b_split
    return used | {"kurtosis": "K" in fit.names}


def _warn_of_unsampled(model: Any) -> None:
    """Say which compartments' rates these b-values cannot give."""
    equation = ScalarEquation(
        model.signal_model, model.gtab.bvals, model.bounds, model.fixed
    )
    for parameter in equation.unsampled.values():
        warnings.warn(
            f"{parameter.label} is undetermined, as it needs b-values between 0 and "
            f"{1 / parameter.bounds[0]:.0f} besides the lowest, and this scan has "
            "none. Hold it with --fixed, or consider --model adc.",
            stacklevel=2,
        )


def _describe_outputs(job: Job, written: Mapping[str, Path]) -> dict[str, Any]:
    folder = job.outputs["out_sidecar"].parent
    return {
        key: {"file": relative_name(path, folder), "bytes": written[key].stat().st_size}
        for key, path in job.outputs.items()
        if key != "out_sidecar"
    }
