"""One subject's fit, from its files to its outputs."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dipy_nlc import __version__
from dipy_nlc.io.outputs import relative_name, retire_outputs, whole_outputs
from dipy_nlc.io.paths import naming
from dipy_nlc.io.sidecars import plain, read_sidecar, write_sidecar
from dipy_nlc.reconst.series_checks import SeriesWarning
from dipy_nlc.reconst.status import Status
from dipy_nlc.report.page import write_report
from dipy_nlc.report.quality import measure_quality
from dipy_nlc.report.sample import sample_voxels
from dipy_nlc.workflows.base import collected_warnings
from dipy_nlc.workflows.fit_files import SIDECAR, write_maps
from dipy_nlc.workflows.fit_settings import FitSettings
from dipy_nlc.workflows.protocol import Protocol, read_protocol
from dipy_nlc.workflows.regions import summarise_regions, write_regions
from dipy_nlc.workflows.scans import Scan, load_scan

_PERFUSION_FADED = 200  # s/mm²


@dataclass(frozen=True)
class FitJob:
    """All that a worker needs to fit one subject.

    Attributes
    ----------
    name : str
        The subject's name in tables and reports.
    files : dict of str to Path
        Its inputs by role, with "network" if a trained one is to be used.
    checksums : dict
        The inputs as `describe_files` found them before the work began.
    outputs : dict of str to Path
        Its outputs by key, with the sidecar last, as "out_sidecar".
    settings : FitSettings
        The options.
    progress : bool
        Whether to show progress bars.
    """

    name: str
    files: dict[str, Path]
    checksums: dict[str, dict[str, str]]
    outputs: dict[str, Path]
    settings: FitSettings
    progress: bool = False

    @property
    def folder(self) -> Path:
        """The folder of the subject's sidecar."""
        return self.outputs["out_sidecar"].parent


def output_paths(folder: Path, names: Mapping[str, str]) -> dict[str, Path]:
    """Return a subject's outputs; the sidecar is last, as it marks them finished."""
    paths = {key: folder / name for key, name in names.items()}
    return {**paths, "out_sidecar": folder / SIDECAR}


def check_protocol(files: Mapping[str, Path], settings: FitSettings) -> Protocol:
    """Return a subject's protocol if the model can fit it, without reading voxels."""
    protocol = read_protocol(files, settings.scan)
    if settings.directional and (protocol.bvecs is None or not protocol.bvecs.any()):
        raise ValueError(
            f"{files.get('bvec', files['dwi'])}: --model dti needs a b-vector file "
            "with real directions; for trace-weighted data use --model adc."
        )
    roles = ("bval", "bvec") if settings.directional else ("bval",)
    with naming(" with ".join(str(files[role]) for role in roles)):
        settings.build_model(protocol.gtab(directional=settings.directional))
    return protocol


def run_fit(job: FitJob) -> list[str]:
    """Fit a subject, write all its outputs or none, and return the warnings."""
    settings = job.settings
    with collected_warnings() as doubts:
        protocol = check_protocol(job.files, settings)
        gtab = protocol.gtab(directional=settings.directional)
        model = settings.build_model(gtab, progress=job.progress)
        if "network" in job.files:
            model.load_network(job.files["network"])
        scan = load_scan(job.files, settings.scan, directional=settings.directional)
        # The model would repeat them, but count only the volumes that are used.
        warnings.simplefilter("ignore", SeriesWarning)
        _warn_of_limits(scan, settings.model)
        data = scan.image.data
        with naming(job.files["dwi"]):
            if "out_network" in job.outputs and "network" not in job.files:
                model.train(data, scan.mask, noise=scan.noise)
            fit = model.fit(data, scan.mask, noise=scan.noise)
            sample = sample_voxels(fit, data)
        record = {
            "subject": job.name,
            "units": {**fit.units, "bvals": "s/mm²"},
            **scan.describe(),
            "settings": settings.describe(),
            "inputs": job.checksums,
            "quality": measure_quality(fit, sample, protocol.volumes),
            "status_bits": {flag.name: flag.value for flag in Status},
            "warnings": doubts(),
        }
    if scan.labels is not None:
        record["regions"] = summarise_regions(fit, scan.labels, settings.label_names)
    record = plain(record)
    with whole_outputs(job.outputs) as partial:
        write_maps(
            partial, settings.model, fit, scan.image, nifti_tensor=settings.nifti_tensor
        )
        if "out_network" in partial:
            model.save_network(partial["out_network"])
        if "out_table" in partial:
            write_regions(partial["out_table"], [record])
        if "out_report" in partial:
            report, picture = partial["out_report"], partial["out_picture"]
            write_report(report, picture, fit, data, sample, scan.image.affine, record)
        record["outputs"] = {
            key: _describe_output(job, key, path)
            for key, path in partial.items()
            if key != "out_sidecar"
        }
        write_sidecar(partial["out_sidecar"], record)
        kept = [*job.outputs.values(), *job.files.values()]
        notes = retire_outputs(job.outputs["out_sidecar"], keep=kept)
    return record["warnings"] + notes


def is_finished(job: FitJob) -> bool:
    """Return whether these very inputs and settings have left all their outputs."""
    try:
        record = read_sidecar(job.outputs["out_sidecar"])
        return (
            record["subject"] == job.name
            and record["inputs"] == job.checksums
            and record["settings"] == plain(job.settings.describe())
            and record["versions"]["dipy_nlc"] == __version__
            and all(
                record["outputs"][key] == _describe_output(job, key, path)
                for key, path in job.outputs.items()
                if key != "out_sidecar"
            )
        )
    except (ValueError, OSError, KeyError, TypeError):
        return False


def _warn_of_limits(scan: Scan, model: str) -> None:
    """Say which of the maps this scan cannot give."""
    bvals = np.asarray(scan.protocol.bvals)
    low = (bvals > bvals.min() + 1) & (bvals < _PERFUSION_FADED)
    if model == "ivim" and not low.any():
        warnings.warn(
            f"D* is undetermined, as IVIM needs b-values between 0 and "
            f"{_PERFUSION_FADED} besides the lowest, and this scan has none. Consider "
            "--model adc.",
            stacklevel=2,
        )
    if np.isnan(scan.noise.base_sigma).all():
        warnings.warn(
            "Sigma is unknown, so the fit is plain least squares: the noise floor "
            "stays in, and there is no uncertainty (the _std maps are NaN). Give "
            "--sigma, --noise_scan or --noise_mask if you can.",
            stacklevel=2,
        )


def _describe_output(job: FitJob, key: str, written: Path) -> dict[str, Any]:
    name = relative_name(job.outputs[key], job.folder)
    return {"file": name, "bytes": written.stat().st_size}
