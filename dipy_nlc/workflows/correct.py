"""``dipy_correct_nlc``: a series without its noise floor."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dipy_nlc.io.images import image_stem, save_image
from dipy_nlc.io.outputs import whole_outputs
from dipy_nlc.io.paths import PathLike, naming
from dipy_nlc.io.sidecars import write_sidecar
from dipy_nlc.workflows.base import (
    NLCWorkflow,
    check_image_names,
    collected_warnings,
)
from dipy_nlc.workflows.each_subject import for_each_subject
from dipy_nlc.workflows.inputs import ScanOptions, describe_files, gather_inputs


class CorrectFlow(NLCWorkflow):
    """Remove the noise floor from a diffusion series."""

    optional_inputs = ("bvectors_files", "mask_files")

    @classmethod
    def get_short_name(cls) -> str:
        """Return the prefix of this flow's options in a combined workflow."""
        return "nlc_correct"

    def run(
        self,
        input_files: PathLike,
        bvalues_files: PathLike,
        bvectors_files: PathLike | None = None,
        mask_files: PathLike | None = None,
        *,
        skip_denoising: bool = False,
        exclude_volumes: Sequence[int] | None = None,
        sigma: PathLike | float | None = None,
        n_coils: PathLike | float | None = None,
        noise: PathLike | None = None,
        noise_scan: PathLike | None = None,
        noise_mask: PathLike | None = None,
        out_dir: PathLike = "",
        out_corrected: str = "dwi_corrected.nii.gz",
    ) -> None:
        """Denoise a series and remove its noise floor, ready for any other tool.

        Run this first, before anything that interpolates. The b-values, b-vectors,
        mask and a JSON file are written beside the series, under the same name.

        Parameters
        ----------
        input_files : string
            A 4-D NIfTI series of magnitudes, or a quoted pattern for many.
        bvalues_files : string
            Its b-values in s/mm^2.
        bvectors_files : string, optional
            Its b-vectors. A NIfTI in this place is the mask.
        mask_files : string, optional
            The voxels to correct; the body by default. The rest keep their values.
        skip_denoising : bool, optional
            Leave out MP-PCA, for data that has been denoised already.
        exclude_volumes : variable int, optional
            Volumes to leave out, counted from 0; -1 is the last.
        sigma : string, optional
            The noise of one real channel of one coil before any denoising, as a
            number or a NIfTI map. It is estimated unless given.
        n_coils : string, optional
            The effective number of coils, as a number or a NIfTI map. It is
            estimated unless given.
        noise : string, optional
            The noise.json of dipy_noise_nlc, to use its whole estimate.
        noise_scan : string, optional
            A noise-only scan on the same intensity scale.
        noise_mask : string, optional
            A mask of air, of a void such as bone or gas, or of tissue that has fallen
            to the floor by the highest b-value.
        out_dir : string, optional
            The output folder.
        out_corrected : string, optional
            Name of the corrected series.
        """
        subjects, options = gather_inputs(
            input_files,
            bval=bvalues_files,
            bvec=bvectors_files,
            mask=mask_files,
            noise=noise,
            noise_scan=noise_scan,
            noise_mask=noise_mask,
            sigma=sigma,
            n_coils=n_coils,
            exclude_volumes=exclude_volumes,
        )
        check_image_names({"out_corrected": out_corrected})
        stem = image_stem(out_corrected)
        names = {
            "out_corrected": out_corrected,
            "out_mask": f"{stem}_mask.nii.gz",
            "out_bval": f"{stem}.bval",
            "out_bvec": f"{stem}.bvec",
            "out_sidecar": f"{stem}.json",
        }
        self.last_generated_outputs = for_each_subject(
            subjects,
            out_dir,
            names,
            partial(_correct, options, not skip_denoising),
            force=self._force_overwrite,
        )


def _correct(
    options: ScanOptions,
    denoise: bool,
    files: Mapping[str, Path],
    outputs: Mapping[str, Path],
) -> list[str]:
    from dipy_nlc.noise.correction import correct_noise_floor
    from dipy_nlc.workflows.scans import load_scan

    with collected_warnings() as doubts:
        scan = load_scan(files, options, directional=True)
        assert scan.gtab is not None
        with naming(files["dwi"]):
            corrected = correct_noise_floor(
                scan.image.data,
                scan.gtab,
                scan.mask,
                noise=scan.noise,
                denoise=denoise,
            )
    record = {
        **scan.describe(),
        "settings": {"denoise": denoise, **options.levels},
        "inputs": describe_files(files),
        "warnings": doubts(),
    }
    with whole_outputs(outputs) as paths:
        save_image(paths["out_corrected"], corrected, scan.image)
        save_image(paths["out_mask"], scan.mask, scan.image, dtype=np.uint8)
        np.savetxt(paths["out_bval"], np.reshape(record["bvals"], (1, -1)), fmt="%.10g")
        if scan.protocol.bvecs is not None:
            np.savetxt(paths["out_bvec"], scan.protocol.bvecs.T, fmt="%.10g")
        write_sidecar(paths["out_sidecar"], record)
    return doubts()
