"""One network for all the subjects that share their b-values."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dipy_nlc.io.noise_files import NOISE_FILES, save_noise
from dipy_nlc.io.outputs import whole_outputs
from dipy_nlc.io.paths import naming
from dipy_nlc.io.sidecars import plain
from dipy_nlc.workflows.base import collected_warnings
from dipy_nlc.workflows.fit_job import FitJob
from dipy_nlc.workflows.fit_settings import FitSettings
from dipy_nlc.workflows.protocol import Protocol
from dipy_nlc.workflows.scans import load_scan

TRAINING_VOXELS = 50_000
"""The size of a study's training sample, however many subjects it has."""


@dataclass(frozen=True)
class SampleJob:
    """Take one subject's share of the sample, and keep its noise for its fit."""

    job: FitJob
    subjects: int
    noise_folder: Path


@dataclass(frozen=True)
class TrainingJob:
    """Train on the subjects' samples, and save the network."""

    samples: Sequence[Any]
    protocol: Protocol
    settings: FitSettings
    path: Path


def network_name(protocol: Protocol, settings: FitSettings) -> str:
    """Return a file name that is the same for all who can share a network."""
    table = np.reshape(np.asarray(protocol.bvals), (-1, 1))
    if settings.directional:
        table = np.c_[table, np.round(np.asarray(protocol.bvecs), 4) + 0.0]
    shaping = replace(settings, device="", nifti_tensor=False, label_names={})
    return (
        f"network-{_digest([sorted(table.tolist()), shaping.describe()])}.safetensors"
    )


def noise_cache(job: FitJob, folder: Path) -> dict[str, Path]:
    """Return where a subject's noise waits between its sample and its fit."""
    checksums = {
        role: item for role, item in job.checksums.items() if role != "network"
    }
    key = _digest([job.name, checksums, job.settings.describe()], length=32)
    return {name: folder / key / file for name, file in NOISE_FILES.items()}


def take_sample(task: SampleJob) -> Any:
    """Return a small sample of a subject's tissue, in units of its own noise."""
    job, settings = task.job, task.job.settings
    with collected_warnings() as doubts:
        scan = load_scan(job.files, settings.scan, directional=settings.directional)
        if "noise" not in job.files:
            paths = noise_cache(job, task.noise_folder)
            save_noise(paths, scan.noise, scan.image, scan.describe_noise(doubts()))
        with naming(job.files["dwi"]):
            return settings.build_model(scan.gtab).training_sample(
                scan.image.data,
                scan.mask,
                noise=scan.noise,
                size=math.ceil(TRAINING_VOXELS / task.subjects),
            )


def train_network(task: TrainingJob) -> list[str]:
    """Train and save a network, and return the warnings."""
    with collected_warnings() as doubts:
        gtab = task.protocol.gtab(directional=task.settings.directional)
        model = task.settings.build_model(gtab)
        model.train_on(list(task.samples))
        with whole_outputs({"network": task.path}) as partial:
            model.save_network(partial["network"])
        return doubts()


def check_network(
    path: Path, protocols: Sequence[Protocol], settings: FitSettings
) -> None:
    """Raise ValueError unless a saved network suits one of these protocols."""
    for protocol in protocols:
        try:
            with collected_warnings():
                gtab = protocol.gtab(directional=settings.directional)
                settings.build_model(gtab).load_network(path)
        except ValueError:
            if protocol is protocols[-1]:
                raise
        else:
            return


def _digest(content: Sequence[Any] | Mapping[str, Any], length: int = 8) -> str:
    text = json.dumps(plain(content), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]
