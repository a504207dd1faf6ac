"""From a subject's files to a checked scan, with its noise and its mask."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import NDArray

from dipy_nlc.io.images import (
    Image,
    check_same_grid,
    load_image,
    load_labels,
    load_mask,
    load_series,
)
from dipy_nlc.io.noise_files import describe_noise, load_level, load_noise
from dipy_nlc.io.paths import naming
from dipy_nlc.noise.body import body_mask
from dipy_nlc.noise.estimate import estimate_noise
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst.series_checks import check_series
from dipy_nlc.workflows.base import logger
from dipy_nlc.workflows.inputs import ScanOptions
from dipy_nlc.workflows.protocol import Protocol, read_protocol


@dataclass(frozen=True)
class Scan:
    """A subject's chosen volumes, with all that is needed to process them.

    Attributes
    ----------
    image : Image
        The volumes that are used.
    protocol : Protocol
        Their places in the file, b-values and vectors.
    gtab : GradientTable or None
        The same for DIPY; None without b-values.
    noise : NoiseEstimate
        Given, read or estimated.
    mask : ndarray of bool, shape (x, y, z)
        The user's mask, or else the body and every labelled region.
    labels : ndarray of int, shape (x, y, z), or None
        The user's regions.
    """

    image: Image
    protocol: Protocol
    gtab: GradientTable | None
    noise: NoiseEstimate
    mask: NDArray[np.bool_]
    labels: NDArray[np.int32] | None

    def describe(self) -> dict[str, Any]:
        """Return what every sidecar says of a scan."""
        return {
            "bvals": self.protocol.bvals,
            "volumes": self.protocol.volumes,
            "noise": describe_noise(self.noise, self.mask),
        }

    def describe_noise(self, doubts: list[str]) -> dict[str, Any]:
        """Return the content of a noise.json, with the warnings that it gave."""
        record = self.describe()
        return {**record.pop("noise"), **record, "warnings": doubts}


def load_scan(
    files: Mapping[str, Path], options: ScanOptions, *, directional: bool
) -> Scan:
    """Read and check a subject's files, and settle its noise and mask.

    Parameters
    ----------
    files : mapping of str to Path
        The subject's files by role.
    options : ScanOptions
        The volumes to use, and any noise given as numbers.
    directional : bool
        Whether the gradient table carries the b-vectors, where there are any.
    """
    protocol = read_protocol(files, options)
    image = load_series(files["dwi"])
    if protocol.volumes.size < image.data.shape[3]:
        image = replace(image, data=image.data.take(protocol.volumes, axis=3))
    mask = load_mask(files["mask"], image) if "mask" in files else None
    labels = load_labels(files["labels"], image) if "labels" in files else None
    gtab = protocol.gtab(directional=directional)
    if gtab is not None:
        with naming(image.path):
            # The user counts the file's volumes, the excluded ones too.
            check_series(image.data, gtab, numbers=protocol.volumes)
    if "noise" in files:
        noise, doubts = load_noise(files["noise"], image, protocol.bvals)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
    else:
        noise = _estimate_noise(image, gtab, files, options)
    if mask is None:
        bvals = np.zeros(protocol.volumes.size) if gtab is None else gtab.bvals
        mask = body_mask(image.data, bvals, noise)
        if labels is not None:
            mask = mask | (labels > 0)
        if not mask.any():
            raise ValueError(
                f"{image.path}: no voxel stands out from the noise; give a mask."
            )
    figures = describe_noise(noise, mask)
    level = "sigma is unknown"
    if not np.isnan(noise.base_sigma).all():
        level = f"sigma {figures['sigma']:.4g} and N {figures['n_coils']:.3g}"
    logger.info(
        "%s: %d volumes, %d voxels; %s (source: %s).",
        *(image.path, protocol.volumes.size, mask.sum(), level, noise.source),
    )
    return Scan(image, protocol, gtab, noise, mask, labels)


def _estimate_noise(
    image: Image,
    gtab: GradientTable | None,
    files: Mapping[str, Path],
    options: ScanOptions,
) -> NoiseEstimate:
    given: dict[str, Any] = dict(options.levels)
    for name in ("sigma", "n_coils"):
        if name in files:
            given[name] = load_level(files[name], name, image)
    if "noise_mask" in files:
        given["noise_mask"] = load_mask(files["noise_mask"], image)
    if "noise_scan" in files:
        noise_scan = load_image(files["noise_scan"])
        if noise_scan.data.shape[:3] == image.data.shape[:3]:
            check_same_grid(noise_scan, image)
        given["noise_scan"] = noise_scan.data.reshape(*noise_scan.data.shape[:3], -1)
    sources = [files[role] for role in ("dwi", *given) if role in files]
    with naming(" with ".join(map(str, sources))):
        noise = estimate_noise(image.data, gtab, **given)
    # Maps are stored as float32, and a stored estimate must give the same fit.
    maps: dict[str, Any] = {
        name: np.asarray(getattr(noise, name), np.float32)
        for name in ("base_sigma", "base_n_coils")
        if np.ndim(getattr(noise, name))
    }
    return replace(noise, **maps)
