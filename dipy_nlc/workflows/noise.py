"""``dipy_noise_nlc``: a scan's noise level and effective number of coils."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dipy_nlc.io.images import is_nifti_name
from dipy_nlc.io.noise_files import save_noise
from dipy_nlc.io.paths import PathLike
from dipy_nlc.workflows.base import NLCWorkflow, check_image_names, collected_warnings
from dipy_nlc.workflows.each_subject import for_each_subject
from dipy_nlc.workflows.inputs import ScanOptions, describe_files, gather_inputs


class NoiseFlow(NLCWorkflow):
    """Estimate sigma and the effective number of coils."""

    optional_inputs = ("bvalues_files", "bvectors_files", "mask_files")

    @classmethod
    def get_short_name(cls) -> str:
        """Return the prefix of this flow's options in a combined workflow."""
        return "nlc_noise"

    def run(
        self,
        input_files: PathLike,
        bvalues_files: PathLike | None = None,
        bvectors_files: PathLike | None = None,
        mask_files: PathLike | None = None,
        *,
        exclude_volumes: Sequence[int] | None = None,
        sigma: PathLike | float | None = None,
        n_coils: PathLike | float | None = None,
        noise_scan: PathLike | None = None,
        noise_mask: PathLike | None = None,
        out_dir: PathLike = "",
        out_sigma: str = "sigma.nii.gz",
        out_n_coils: str = "n_coils.nii.gz",
        out_air_mask: str = "air_mask.nii.gz",
        out_plateau_mask: str = "plateau_mask.nii.gz",
        out_floor: str = "floor.nii.gz",
        out_snr: str = "snr.nii.gz",
        out_noise: str = "noise.json",
    ) -> None:
        """Estimate a scan's noise level and its effective number of coils.

        Sigma is that of one real channel of one coil, as DIPY's denoisers expect.
        Give the JSON file to dipy_fit_nlc or dipy_correct_nlc with --noise.

        Parameters
        ----------
        input_files : string
            A 4-D NIfTI series of magnitudes, or a quoted pattern for many.
        bvalues_files : string, optional
            Its b-values in s/mm^2. Without them, tissue cannot reveal the floor.
        bvectors_files : string, optional
            Its b-vectors. A NIfTI in this place is the mask.
        mask_files : string, optional
            The tissue over which maps are summarised; the body by default.
        exclude_volumes : variable int, optional
            Volumes to leave out, counted from 0; -1 is the last.
        sigma : string, optional
            A known sigma, as a number or a NIfTI map.
        n_coils : string, optional
            A known effective number of coils, as a number or a NIfTI map.
        noise_scan : string, optional
            A noise-only scan on the same intensity scale.
        noise_mask : string, optional
            A mask of air, of a void such as bone or gas, or of tissue that has fallen
            to the floor by the highest b-value.
        out_dir : string, optional
            The output folder.
        out_sigma : string, optional
            Name of the map of sigma.
        out_n_coils : string, optional
            Name of the map of the effective number of coils.
        out_air_mask : string, optional
            Name of the mask of the voxels that were taken for pure noise.
        out_plateau_mask : string, optional
            Name of the mask of tissue that was taken to fall to the floor.
        out_floor : string, optional
            Name of the map of the floor's mean at the highest b-value.
        out_snr : string, optional
            Name of the map of the noise-free signal at the lowest b-value over sigma.
        out_noise : string, optional
            Name of the JSON file that holds the whole estimate.
        """
        if bvalues_files and is_nifti_name(bvalues_files) and not mask_files:
            bvalues_files, mask_files = None, bvalues_files
        subjects, options = gather_inputs(
            input_files,
            bval=bvalues_files,
            bvec=bvectors_files,
            mask=mask_files,
            noise_scan=noise_scan,
            noise_mask=noise_mask,
            sigma=sigma,
            n_coils=n_coils,
            exclude_volumes=exclude_volumes,
        )
        images = {
            "out_sigma": out_sigma,
            "out_n_coils": out_n_coils,
            "out_air_mask": out_air_mask,
            "out_plateau_mask": out_plateau_mask,
            "out_floor": out_floor,
            "out_snr": out_snr,
        }
        check_image_names(images)
        self.last_generated_outputs = for_each_subject(
            subjects,
            out_dir,
            {**images, "out_noise": out_noise},
            partial(_measure, options),
            force=self._force_overwrite,
        )


def _measure(
    options: ScanOptions, files: Mapping[str, Path], outputs: Mapping[str, Path]
) -> list[str]:
    from dipy_nlc.workflows.scans import load_scan

    with collected_warnings() as doubts:
        scan = load_scan(files, options, directional=True)
    noise, data, bvals = scan.noise, scan.image.data, scan.protocol.bvals
    if np.isnan(noise.base_sigma).all():
        raise ValueError(
            f"{files['dwi']}: nothing reveals the noise, with no air and so few "
            "volumes; give --noise_scan or --noise_mask."
        )
    lowest = data if bvals is None else data[..., bvals <= bvals.min() + 1]
    # The floor adds to the mean square, whatever the signal.
    power = np.mean(np.square(lowest, dtype=float), axis=-1) - np.square(noise.floor)
    sigma = np.where(np.greater(noise.base_sigma, 0), noise.base_sigma, np.nan)
    snr = np.sqrt(power.clip(min=0)) / sigma
    record = {**scan.describe_noise(doubts()), "inputs": describe_files(files)}
    floor = noise.mean_floor(0 if bvals is None else int(bvals.argmax()))
    maps = {"out_floor": np.asarray(floor), "out_snr": snr}
    save_noise(outputs, noise, scan.image, record, maps)
    return doubts()
