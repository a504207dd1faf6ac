"""``dipy_correct_nlc``: a series without its noise floor."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dipy_nlc.io.images import image_stem
from dipy_nlc.io.paths import PathLike
from dipy_nlc.io.subjects import is_pattern
from dipy_nlc.study.messages import check_image_names
from dipy_nlc.study.runner import Runner
from dipy_nlc.workflows.base import NLCWorkflow, exclusive
from dipy_nlc.workflows.inputs import gather_inputs


class CorrectFlow(NLCWorkflow):
    """Remove the noise floor from a diffusion series."""

    optional_inputs = ("bvectors_files", "mask_files")

    @classmethod
    def get_short_name(cls) -> str:
        """Return the prefix of this flow's options in a combined workflow."""
        return "nlc_correct"

    @exclusive
    def run(
        self,
        input_files: PathLike,
        bvalues_files: PathLike,
        bvectors_files: PathLike | None = None,
        mask_files: PathLike | None = None,
        *,
        skip_denoising: bool = False,
        exclude_volumes: Sequence[int] | None = None,
        vector_length: str | None = None,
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
        vector_length : string, optional
            For b-vectors of unequal length: scale multiplies each b-value by the
            squared length, and ignore takes the b-values as they stand.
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
        subjects, settings = gather_inputs(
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
            vector_length=vector_length,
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
        from dipy_nlc.study.noise_jobs import remove_floor

        settings = replace(settings, options={"denoise": not skip_denoising})
        runner = Runner(
            subjects,
            settings,
            Path(out_dir).expanduser(),
            is_pattern(input_files),
            self._force_overwrite,
        )
        self.last_generated_outputs = runner.run(remove_floor, names)
