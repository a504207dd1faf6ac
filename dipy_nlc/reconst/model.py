"""What the ADC, IVIM and tensor models share: check, mask, scale, call an estimator."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstModel
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.arrays import as_mask, as_series
from dipy_nlc.estimators import storage
from dipy_nlc.estimators.autoencoder import Autoencoder
from dipy_nlc.estimators.devices import choose_device
from dipy_nlc.estimators.mle import MaximumLikelihood
from dipy_nlc.estimators.variational import Variational
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.noise.estimate import HiddenFloorWarning, estimate_noise
from dipy_nlc.noise.given import check_values
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.physics.equation import SignalEquation
from dipy_nlc.reconst.fit import NLCFit
from dipy_nlc.reconst.gradients import check_bvals
from dipy_nlc.reconst.run import TRAINING_VOXELS, Run
from dipy_nlc.reconst.scan import PreparedScan
from dipy_nlc.reconst.series_checks import check_series

LOSSES = ("nlc", "rician", "mse")
FIT_METHODS = ("variational", "autoencoder", "mle")


Fit = TypeVar("Fit", bound=NLCFit)


class NLCModel(ReconstModel, Generic[Fit]):
    """A signal equation, fitted under the non-central chi likelihood.

    Parameters
    ----------
    gtab : GradientTable
        Its exact b-values are used, in s/mm²; ``b0s_mask`` is not.
    sigma : float or array_like, optional
        The standard deviation of one real channel of one coil, in image units: a
        number or a map. By default it is estimated from each scan.
    n_coils : float or array_like, optional
        The effective number of coils. By default it is estimated from each scan.
    loss : {"nlc", "rician", "mse"}, optional
        "rician" assumes one coil, and "mse" is plain least squares.
    fit_method : {"variational", "autoencoder", "mle"}, optional
        By default "variational" for IVIM, "autoencoder" for ADC, "mle" for tensors.
    bounds : mapping, optional
        (low, high) by the fit's attribute name, with diffusivities in mm²/s.
    device : str, optional
        A PyTorch device, or "auto" for CUDA where there is one.
    seed : int, optional
        For the network's training.
    robust : bool, optional
        Whether to down-weight samples that scatter more than noise does. "mse"
        never does.
    refine : bool, optional
        False returns the network's raw output, without the steps that finish it.
    progress : bool, optional
        Whether long fits show a progress bar.
    """

    equation_type: ClassVar[Any]
    fit_type: type[Fit]
    default_method: ClassVar[str]

    def __init__(
        self,
        gtab: GradientTable,
        sigma: ArrayLike | None = None,
        n_coils: ArrayLike | None = None,
        *,
        loss: str = "nlc",
        fit_method: str | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        device: str = "auto",
        seed: int = 0,
        robust: bool = True,
        refine: bool = True,
        progress: bool = True,
    ) -> None:
        super().__init__(gtab)
        fit_method = self.default_method if fit_method is None else fit_method
        _check_choice("loss", loss, LOSSES)
        _check_choice("fit_method", fit_method, FIT_METHODS)
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        for name, value in (("sigma", sigma), ("n_coils", n_coils)):
            if value is not None:
                check_values(name, value)
        choose_device(device)
        self.sigma, self.n_coils = sigma, n_coils
        self.loss, self.fit_method = loss, fit_method
        self.device, self.seed = str(device), int(seed)
        self.robust, self.refine, self.progress = robust, refine, progress
        self._check_protocol(check_bvals(gtab))
        self.bounds = self.equation_type.complete_bounds(bounds or {})
        self._measurements, self._groups = np.unique(
            self._protocol(gtab), axis=0, return_inverse=True
        )
        self._trained: Autoencoder | None = None
        self._history = np.empty(0, np.float32)

    def _check_protocol(self, distinct_bvals: int) -> None:
        """Refuse measurements from which the parameters cannot be found."""

    def _protocol(self, gtab: GradientTable) -> NDArray[np.float64]:
        """Return a row for each volume, of all that the equation knows of it."""
        return np.asarray(gtab.bvals, float)[:, None]

    def _equation(self, protocol: NDArray[np.float64]) -> SignalEquation:
        return self.equation_type(protocol[:, 0], self.bounds)

    def equation_for(self, gtab: GradientTable) -> SignalEquation:
        """Return the signal equation at the measurements of ``gtab``."""
        return self._equation(self._protocol(gtab))

    def _estimator(self, method: str) -> MaximumLikelihood:
        groups = np.sort(self._groups)
        equation = self._equation(self._measurements[groups])
        if method == "mle":
            return MaximumLikelihood(equation)
        kind = Variational if method == "variational" else Autoencoder
        return kind(equation, groups, self.seed)

    def _scan(
        self, data: ArrayLike, mask: Any, noise: NoiseEstimate | None
    ) -> PreparedScan:
        series = as_series(data, len(self._groups))
        mask = as_mask(mask, series.shape[:-1])
        check_series(series, self.gtab)
        if noise is None:
            # Least squares leaves the floor in, whether or not it is found.
            action: Any = "ignore" if self.loss == "mse" else None
            with warnings.catch_warnings(action=action, category=HiddenFloorWarning):
                noise = estimate_noise(
                    series, self.gtab, sigma=self.sigma, n_coils=self.n_coils
                )
        # With no volume to spare, what looks like noise may be this model's own decay.
        spare = series.shape[-1] > len(self.equation_for(self.gtab).centre)
        if noise.source == "tissue" and series.ndim < 3 and not spare:
            noise = replace(noise, base_sigma=np.nan, source="none")
        noise = noise.for_data(series.shape)
        series, mask = np.atleast_2d(series), np.atleast_1d(mask)
        return PreparedScan(
            series, mask, noise, self.gtab.bvals, self._groups, self.loss
        )

    def _run(self, scan: PreparedScan, estimator: MaximumLikelihood) -> Run:
        robust = self.robust and scan.noise_known and self.loss != "mse"
        estimator.to(choose_device(self.device))
        return Run(
            scan, estimator, robust=robust, refine=self.refine, progress=self.progress
        )

    @torch.inference_mode(False)
    def training_sample(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        noise: NoiseEstimate | None = None,
        size: int = TRAINING_VOXELS,
    ) -> Voxels:
        """Return at most ``size`` of a scan's tissue voxels, for ``train_on``.

        The sample carries its own noise and no intensity scale, and can be pickled.
        The other parameters are those of ``fit``.
        """
        run = self._run(self._scan(data, mask, noise), self._estimator(self.fit_method))
        weighed = run.tissue_sample(size)
        if not weighed:
            raise ValueError("The mask holds no voxel that can be fitted.")
        return weighed.voxels.to(torch.device("cpu"))

    @torch.inference_mode(False)
    def train_on(self, samples: Sequence[Voxels]) -> Self:
        """Train one network on the ``training_sample`` of several scans."""
        device = choose_device(self.device)
        estimator = self._network().to(device)
        voxels = Voxels.join(samples).to(device)
        self._history = estimator.learn(voxels, progress=self.progress).cpu().numpy()
        self._trained = estimator.cpu()
        return self

    def train(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        noise: NoiseEstimate | None = None,
    ) -> Self:
        """Train the network without fitting; ``fit`` then applies it to any scan.

        The parameters are those of ``fit``. The model itself is returned.
        """
        self._network()
        return self.train_on([self.training_sample(data, mask, noise=noise)])

    def _network(self) -> Autoencoder:
        estimator = self._estimator(self.fit_method)
        if not isinstance(estimator, Autoencoder):
            raise ValueError('fit_method "mle" has no network to train, save or load.')
        return estimator

    def _description(self) -> dict[str, Any]:
        return {
            "model parameters": self.equation_type.names,
            "fit_method settings": self.fit_method,
            "loss settings": self.loss,
            "bounds": self.bounds,
            "b-values or directions": self._measurements[
                np.sort(self._groups)
            ].tolist(),
        }

    def save_network(self, path: str | PathLike[str]) -> None:
        """Store the trained network, and its prior, as a safetensors file."""
        if self._trained is None:
            self._network()
            raise ValueError("There is no trained network to save: call train first.")
        storage.save(path, self._trained, self._history, self._description())

    def load_network(self, path: str | PathLike[str]) -> Self:
        """Use a stored network, made for these b-values and settings, in ``fit``."""
        estimator = self._network()
        self._history = storage.load(path, estimator, self._description())
        self._trained = estimator
        return self

    def fit(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        noise: NoiseEstimate | None = None,
    ) -> Fit:
        """Fit every voxel. An untrained model trains on this data, and stays untrained.

        Parameters
        ----------
        data : array_like, shape (..., volumes)
            One voxel, a list of voxels or a volume, on any intensity scale.
        mask : array_like of the data's spatial shape, optional
            The voxels to fit; by default, all.
        noise : NoiseEstimate, optional
            From ``estimate_noise``, in place of the model's ``sigma`` and ``n_coils``.

        Returns
        -------
        NLCFit
        """
        scan = self._scan(data, mask, noise)
        method = self.fit_method
        if method == "variational" and not scan.noise_known:
            method = "mle"  # with no sigma, nothing says how far to trust a prior
        trained = self._trained if method == self.fit_method else None
        with torch.inference_mode(False), torch.no_grad():
            estimator = copy.deepcopy(trained or self._estimator(method))
            run = self._run(scan, estimator)
            history = run.prepare(train=trained is None)
            maps = run.maps()
        if not scan.noise_known:
            maps.std[scan.mask] = np.nan
        if np.ndim(data) == 1:
            maps = maps[(0,)]
        return self.fit_type(
            self, maps, scan.noise, self._history if trained else history
        )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
