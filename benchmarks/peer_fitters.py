"""One calling convention for our IVIM fits and for those of other packages.

Each peer is imported when it is called, so any of them may be absent.
"""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from dipy.reconst.ivim import IvimModel
from numpy.typing import NDArray

from dipy_nlc import NLCIVIMModel, estimate_noise, trace_gradient_table
from dipy_nlc.io.images import load_image, save_image

PARAMETERS = ("D", "f", "D*")
# Our default bounds, in the order of PARAMETERS.
LOW, HIGH = (0.0, 0.0, 0.005), (0.005, 1.0, 0.2)
_RELATIVE_S0 = (0.5, 1.9)
_SQUARE_MM = 1e-6  # in m², the unit of dmipy-fit
_SEGMENT_B = 200  # s/mm², the default of OSIPI's wrappers
IVIM_MRI_PYTHON = "IVIM_MRI_PYTHON"
_IVIM_MRI = (
    "from ivim.fit import bayes; bayes('dwi.nii.gz', 'dwi.bval', 'diffusive', "
    "roi_file='roi.nii.gz', outbase='fit', spatial_prior=True)"
)
_PERFUSION_B = 50  # s/mm², below which the decay is mostly the blood's

Array = NDArray[Any]


@dataclass(frozen=True)
class Task:
    """The voxels of a scan that are to be fitted.

    Attributes
    ----------
    data : ndarray, shape (..., volumes)
    mask : ndarray of bool, shape (...)
    bvals : ndarray, shape (volumes,)
        In s/mm².
    sigma, n_coils : float or None
        The noise, where it is known. Sigma is in image units.
    """

    data: Array
    mask: Array
    bvals: Array
    sigma: float | None = None
    n_coils: float | None = None

    def normalised(self) -> tuple[Array, Array]:
        """Return (voxels, volumes) over the mean at b = 0, and b-values, in order."""
        order = np.argsort(self.bvals, kind="stable")
        signals = self.data[self.mask].astype(float)
        return signals[:, order] / self.unweighted()[:, None], self.bvals[order]

    def unweighted(self) -> Array:
        """Return each voxel's mean signal at b = 0."""
        return self.data[self.mask][:, self.bvals == 0].mean(-1)


@dataclass(frozen=True)
class Fitter:
    """A way to fit.

    Attributes
    ----------
    title : str
    fit : callable
        From a ``Task`` to D, f and D*, of shape (3, voxels), in mm²/s.
    most_voxels : int or None
        The size of the subset that a slow fitter gets.
    """

    title: str
    fit: Callable[[Task], Array]
    most_voxels: int | None = None


def _fit_ours(
    task: Task,
    method: str | None = None,
    *,
    noise_given: bool = True,
    neighbours: bool = True,
) -> Array:
    noise = (task.sigma, task.n_coils) if noise_given else (None, None)
    gtab = trace_gradient_table(task.bvals)
    model = NLCIVIMModel(
        gtab,
        *noise,
        fit_method=method,
        neighbours=neighbours,
        device="cpu",
        progress=False,
    )
    fit = model.fit(task.data, task.mask)
    return np.array([fit.D, fit.perfusion_fraction, fit.D_star])[:, task.mask]


def _fit_dipy(task: Task, *, adjusted: bool) -> Array:
    signals, bvals = task.normalised()
    options: dict[str, Any] = {}
    if adjusted:
        # By default f stops at 0.2, and the first guess of D sees only b >= 400.
        options["bounds"] = [
            [S0, f, D_star, D] for S0, (D, f, D_star) in ((0, LOW), (np.inf, HIGH))
        ]
        options |= {"split_b_D": _SEGMENT_B, "split_b_S0": _PERFUSION_B}
    model = IvimModel(trace_gradient_table(bvals), **options)
    # It takes logarithms of the signals, and scales its steps for an S0 near 1000.
    fit = model.fit(1000 * signals.clip(1e-3))
    return _within_bounds([fit.D, fit.perfusion_fraction, fit.D_star])


def _fit_osipi(task: Task, method: str) -> Array:
    # The wheel's standardised wrappers import a package `src` that it lacks, so
    # these are the functions that they wrap.
    from original.OGC_AmsterdamUMC import LSQ_fitting as osipi

    signals, bvals = task.normalised()
    bounds = ([*LOW, _RELATIVE_S0[0]], [*HIGH, _RELATIVE_S0[1]])
    options = {"njobs": 1, "bounds": bounds}
    if method == "segmented":
        found = osipi.fit_segmented_array(bvals, signals, cutoff=_SEGMENT_B, **options)
    else:
        found = osipi.fit_least_squares_array(bvals, signals, **options)
    if method == "Bayesian":  # its prior is learned from the least-squares maps
        settings = SimpleNamespace(fitS0=True, jobs=1)
        found = osipi.fit_bayesian_array(bvals, signals, found, settings)
    return _within_bounds(_zeros_as_failures(np.array(found[:3])))


def _fit_dmipy(task: Task) -> Array:
    import jax
    from dmipy_fit.core.acquisition_scheme import acquisition_scheme_from_bvalues
    from dmipy_fit.core.modeling_framework import MultiCompartmentModel
    from dmipy_fit.jax.losses_jax import nc_chi_nll
    from dmipy_fit.signal_models.gaussian_models import G1Ball

    signals, bvals = task.normalised()
    directions = np.tile([1.0, 0, 0], (len(bvals), 1))
    scheme = acquisition_scheme_from_bvalues(
        bvals / _SQUARE_MM, directions, min_b_shell_distance=1e6, b0_threshold=1e6
    )
    model = MultiCompartmentModel([G1Ball(), G1Ball()])
    tissue, blood = "G1Ball_1_lambda_iso", "G1Ball_2_lambda_iso"
    for name, index in ((tissue, 0), (blood, 2)):
        bounds = [LOW[index] * _SQUARE_MM, HIGH[index] * _SQUARE_MM]
        model.set_parameter_optimization_bounds(name, bounds)
    sigma, n_coils = _noise(task)
    # It takes one sigma for all voxels, relative to their signal at b = 0.
    loss = nc_chi_nll(sigma / np.median(task.unweighted()), max(1, round(n_coils)))

    # Beyond two coils, the loss of version 2.3 is right only for one sample at a time.
    def mean_loss(predicted: Any, measured: Any) -> Any:
        return jax.vmap(loss)(predicted[:, None], measured[:, None]).mean()

    fit = model.fit(scheme, signals, solver="jax", loss_fn=mean_loss)
    found = fit.fitted_parameters
    D, D_star = found[tissue] / _SQUARE_MM, found[blood] / _SQUARE_MM
    return np.array([D, found["partial_volume_1"], D_star])


def _noise(task: Task) -> tuple[float, float]:
    """Return the true sigma and N, or else our estimates."""
    if task.sigma is not None and task.n_coils is not None:
        return task.sigma, task.n_coils
    noise = estimate_noise(task.data, trace_gradient_table(task.bvals))
    return float(np.median(noise.sigma)), float(np.median(noise.n_coils))


def _fit_ivimnet(task: Task) -> Array:
    from IVIMNET import deep

    signals, bvals = task.normalised()
    settings = SimpleNamespace(
        net_pars=deep.net_pars("optim"), train_pars=deep.train_pars("optim")
    )
    settings.train_pars.use_cuda, settings.train_pars.device = False, "cpu"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = deep.learn_IVIM(signals, bvals, settings)
    found = np.array(deep.predict_IVIM(signals, bvals, network, settings)[:3])
    return _zeros_as_failures(found)


def _fit_denoised(task: Task) -> Array:
    from dipy.denoise.localpca import mppca

    gtab = trace_gradient_table(task.bvals)
    model = NLCIVIMModel(
        gtab, loss="mse", fit_method="mle", motion=False, progress=False
    )
    fit = model.fit(mppca(task.data, patch_radius=2), task.mask)
    return np.array([fit.D, fit.perfusion_fraction, fit.D_star])[:, task.mask]


def _fit_ivim_mri(task: Task) -> Array:
    """Fit the middle slice, by files, as the package needs its own environment."""
    middle = task.mask.shape[2] // 2
    plane, found = (
        np.s_[:, :, middle : middle + 1],
        np.full((3, *task.mask.shape), np.nan),
    )
    with TemporaryDirectory() as name:
        folder = Path(name)
        for stem, image in (("dwi", task.data), ("roi", task.mask)):
            save_image(folder / f"{stem}.nii.gz", image[plane], np.eye(4))
        np.savetxt(folder / "dwi.bval", task.bvals[None])
        command = [os.environ[IVIM_MRI_PYTHON], "-c", _IVIM_MRI]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        for values, key in zip(found, ("D", "f", "Dstar"), strict=True):
            values[plane] = load_image(folder / f"fit_{key}.nii.gz").data
    return found[:, task.mask]


def _zeros_as_failures(found: Array) -> Array:
    return np.where(found.any(0), found, np.nan)


def _within_bounds(found: Any) -> Array:
    """Clip the unbounded estimates that some fitters fall back on."""
    return np.clip(np.transpose(found), LOW, HIGH).T


OURS = {
    "variational": Fitter("NLC variational", partial(_fit_ours, method="variational")),
    "alone": Fitter(
        "NLC variational, no neighbours", partial(_fit_ours, neighbours=False)
    ),
    "mle": Fitter("NLC mle", partial(_fit_ours, method="mle")),
    "unaided": Fitter(
        "NLC variational, noise estimated", partial(_fit_ours, noise_given=False)
    ),
}
PEERS = {
    "ivimnet": Fitter("IVIM-NET", _fit_ivimnet),
    "dmipy": Fitter("dmipy-fit, NLC loss", _fit_dmipy, 200),
    "dipy": Fitter("DIPY IvimModel", partial(_fit_dipy, adjusted=False), 2000),
    "dipy-adjusted": Fitter(
        "DIPY IvimModel, adjusted", partial(_fit_dipy, adjusted=True), 1000
    ),
    "mppca": Fitter("MP-PCA, then least squares", _fit_denoised),
    "ivim-mri": Fitter("ivim-mri, spatial prior", _fit_ivim_mri),
    "osipi-lsq": Fitter(
        "OSIPI least squares", partial(_fit_osipi, method="least squares"), 2000
    ),
    "osipi-segmented": Fitter(
        "OSIPI segmented", partial(_fit_osipi, method="segmented"), 2000
    ),
    "osipi-bayesian": Fitter(
        "OSIPI Bayesian", partial(_fit_osipi, method="Bayesian"), 400
    ),
}
