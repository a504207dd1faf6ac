"""``dipy_fit_nlc``: parameter maps for one scan or a whole study."""

from collections.abc import Sequence
from pathlib import Path

from dipy_nlc.io.paths import PathLike, existing_file
from dipy_nlc.io.subjects import is_pattern
from dipy_nlc.workflows.base import NLCWorkflow, logger
from dipy_nlc.workflows.inputs import gather_inputs


class FitFlow(NLCWorkflow):
    """Fit IVIM, ADC or the tensor under the non-central chi likelihood."""

    optional_inputs = ("bvectors_files", "mask_files")

    @classmethod
    def get_short_name(cls) -> str:
        """Return the prefix of this flow's options in a combined workflow."""
        return "nlc"

    def run(
        self,
        input_files: PathLike,
        bvalues_files: PathLike,
        bvectors_files: PathLike | None = None,
        mask_files: PathLike | None = None,
        *,
        model: str = "ivim",
        fit_method: str | None = None,
        loss: str = "nlc",
        bounds: Sequence[str] | None = None,
        b_range: Sequence[float] | None = None,
        exclude_volumes: Sequence[int] | None = None,
        sigma: PathLike | float | None = None,
        n_coils: PathLike | float | None = None,
        noise: PathLike | None = None,
        noise_scan: PathLike | None = None,
        noise_mask: PathLike | None = None,
        labels: PathLike | None = None,
        label_names: Sequence[str] | None = None,
        network: PathLike | None = None,
        save_network: PathLike | None = None,
        separate_networks: bool = False,
        resume: bool = False,
        n_jobs: int = 1,
        scheduler: str | None = None,
        device: str = "auto",
        seed: int = 0,
        save_metrics: Sequence[str] | None = None,
        nifti_tensor: bool = False,
        skip_report: bool = False,
        out_dir: PathLike = "",
        out_S0_predicted: str = "S0_predicted.nii.gz",
        out_perfusion_fraction: str = "perfusion_fraction.nii.gz",
        out_D_star: str = "D_star.nii.gz",
        out_D: str = "D.nii.gz",
        out_adc: str = "adc.nii.gz",
        out_tensor: str = "tensors.nii.gz",
        out_fa: str = "fa.nii.gz",
        out_ga: str = "ga.nii.gz",
        out_rgb: str = "rgb.nii.gz",
        out_md: str = "md.nii.gz",
        out_ad: str = "ad.nii.gz",
        out_rd: str = "rd.nii.gz",
        out_mode: str = "mode.nii.gz",
        out_evec: str = "evecs.nii.gz",
        out_eval: str = "evals.nii.gz",
        out_s0: str = "s0.nii.gz",
        out_status: str = "status.nii.gz",
        out_residual: str = "residual.nii.gz",
        out_table: str = "regions.csv",
    ) -> None:
        """Fit IVIM, ADC or the diffusion tensor without the noise floor's bias.

        Only the scan and its b-values are needed. For a study, put wildcards in
        quotes: every file option is then paired with its scan by folder and name.

        Parameters
        ----------
        input_files : string
            A 4-D NIfTI series of magnitudes, or a pattern for many.
        bvalues_files : string
            Its b-values in s/mm^2. One file may serve a whole study.
        bvectors_files : string, optional
            Its b-vectors, which only dti needs. A NIfTI in this place is the mask.
        mask_files : string, optional
            The voxels to fit. Without it, the body is found and fitted.
        model : string, optional
            ivim, adc or dti.
        fit_method : string, optional
            variational (the default for ivim), autoencoder (for adc) or mle (for
            dti).
        loss : string, optional
            nlc, rician or mse.
        bounds : variable string, optional
            Limits by parameter name, as in D=0,0.003 D_star=0.01,0.1.
        b_range : variable float, optional
            The lowest and highest b-value to use, as in 50 800.
        exclude_volumes : variable int, optional
            Volumes to leave out, counted from 0; -1 is the last.
        sigma : string, optional
            The noise of one real channel of one coil, as a number or a NIfTI map.
            It is estimated unless given.
        n_coils : string, optional
            The effective number of coils, as a number or a NIfTI map. It is seldom
            the channel count, and is estimated unless given.
        noise : string, optional
            The noise.json of dipy_noise_nlc, to use its whole estimate.
        noise_scan : string, optional
            A noise-only scan on the same intensity scale.
        noise_mask : string, optional
            A mask of air, of a void such as bone or gas, or of tissue that has fallen
            to the floor by the highest b-value.
        labels : string, optional
            An image of numbered regions, whose statistics go into one table.
        label_names : variable string, optional
            Names for the table, as in 1=pancreas 2=liver.
        network : string, optional
            A saved network to apply, instead of training one.
        save_network : string, optional
            Where to save the trained network, as safetensors.
        separate_networks : bool, optional
            Train a network for each subject, not one for the study.
        resume : bool, optional
            Keep the study's network and all results whose inputs and settings are
            unchanged, and redo the rest.
        n_jobs : int, optional
            Subjects to fit side by side, each on one core; -1 uses all cores.
        scheduler : string, optional
            The address of a Dask scheduler whose workers share this file system.
        device : string, optional
            auto, cpu or cuda.
        seed : int, optional
            The same seed gives the same maps.
        save_metrics : variable string, optional
            The maps to save; all by default. For ivim: S0_predicted,
            perfusion_fraction, D_star, D. For adc: S0_predicted, adc. For dti: fa,
            ga, rgb, md, ad, rd, mode, tensor, evec, eval, s0.
        nifti_tensor : bool, optional
            Save the tensor in NIfTI's 5-D layout, not in FSL's.
        skip_report : bool, optional
            Write no report.html, maps.png or index.html.
        out_dir : string, optional
            The output folder. A study's outputs mirror the scans' paths in it.
        out_S0_predicted : string, optional
            Name of the noise-free signal at b = 0.
        out_perfusion_fraction : string, optional
            Name of the perfusion fraction.
        out_D_star : string, optional
            Name of the pseudo-diffusion coefficient.
        out_D : string, optional
            Name of the diffusion coefficient.
        out_adc : string, optional
            Name of the apparent diffusion coefficient.
        out_tensor : string, optional
            Name of the tensors.
        out_fa : string, optional
            Name of the fractional anisotropy.
        out_ga : string, optional
            Name of the geodesic anisotropy.
        out_rgb : string, optional
            Name of the colour FA.
        out_md : string, optional
            Name of the mean diffusivity.
        out_ad : string, optional
            Name of the axial diffusivity.
        out_rd : string, optional
            Name of the radial diffusivity.
        out_mode : string, optional
            Name of the tensors' mode.
        out_evec : string, optional
            Name of the eigenvectors.
        out_eval : string, optional
            Name of the eigenvalues.
        out_s0 : string, optional
            Name of the tensor fit's signal at b = 0.
        out_status : string, optional
            Name of the map of status flags.
        out_residual : string, optional
            Name of the root mean square residual.
        out_table : string, optional
            Name of the table of regions.
        """
        arguments = dict(locals())
        subjects, scan_options = gather_inputs(
            input_files,
            bval=bvalues_files,
            bvec=bvectors_files,
            mask=mask_files,
            labels=labels,
            noise=noise,
            noise_scan=noise_scan,
            noise_mask=noise_mask,
            sigma=sigma,
            n_coils=n_coils,
            exclude_volumes=exclude_volumes,
            b_range=b_range,
        )
        # These load PyTorch, for which --help should not wait.
        from dipy_nlc.workflows import fit_files, fit_settings, workers
        from dipy_nlc.workflows.fit_plan import FitPlan, fit_one
        from dipy_nlc.workflows.study import Study

        workers.check_workers(n_jobs, scheduler)
        settings = fit_settings.FitSettings(
            model=model,
            loss=loss,
            fit_method=fit_method,
            bounds=fit_settings.parse_bounds(bounds),
            device=device,
            seed=seed,
            scan=scan_options,
            nifti_tensor=nifti_tensor,
            label_names=fit_settings.parse_label_names(label_names),
        ).completed()
        plan = FitPlan(
            settings=settings,
            out_dir=Path(out_dir).expanduser(),
            names=fit_files.output_names(
                model, save_metrics, arguments, report=not skip_report
            ),
            table=out_table if labels else None,
            network=existing_file(network) if network else None,
            save_network=Path(save_network).expanduser() if save_network else None,
            separate_networks=separate_networks,
            force=self._force_overwrite,
            resume=resume,
        )
        if is_pattern(input_files):
            study = Study(subjects, plan)
            self.last_generated_outputs = study.summaries
            with workers.open_workers(n_jobs, scheduler) as run_jobs:
                study.run(run_jobs)
        elif scheduler:
            raise ValueError("--scheduler is for studies; give the scans by wildcard.")
        else:
            self.last_generated_outputs = fit_one(subjects[0], plan)
        logger.info("The results are in %s.", plan.out_dir.absolute())
