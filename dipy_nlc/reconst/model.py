"""What every model shares: check, mask, scale, and call an estimator."""

import copy
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstModel
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.estimators.adaptation import adapt
from dipy_nlc.estimators.devices import choose_device
from dipy_nlc.estimators.estimator import Estimator, Solver
from dipy_nlc.estimators.network import Network
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.storage import DAMAGED, Trained
from dipy_nlc.estimators.training import train
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.bounds import check_fixed, complete_bounds
from dipy_nlc.models.description import SignalModel
from dipy_nlc.models.equation import SignalEquation
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.noise.estimate import HiddenFloorWarning, estimate_noise
from dipy_nlc.noise.given import check_values
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst import run
from dipy_nlc.reconst.fit import FitSettings, NLCFit
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import as_mask, as_series
from dipy_nlc.scan.checks import check_series
from dipy_nlc.scan.gradients import AcquisitionError, check_bvals

LOSSES = ("nlc", "rician", "mse")
NETWORK_METHODS = ("variational", "autoencoder")
FIT_METHODS = (*NETWORK_METHODS, "mle")
_TAKEN = {*dir(NLCFit), "b", "model", "model_params", "noise", "history", "settings"}
_COUNTS = dict(enumerate(["two", "three", "four", "five", "six"], start=2))
_UNKNOWN_SIGMA = (
    "Sigma is unknown, so the fit is plain least squares: the noise floor stays in, "
    "and there is no uncertainty (std is NaN). Give sigma, a noise_scan or a "
    "noise_mask if you can."
)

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
    signal_model : SignalModel, optional
        Your own equation. A subclass may set it as a class attribute instead.
    loss : {"nlc", "rician", "mse"}, optional
        "rician" assumes one coil, and "mse" is plain least squares.
    fit_method : {"variational", "autoencoder", "mle"}, optional
        By default "variational", unless the model or its stored network says otherwise.
    bounds : mapping, optional
        (low, high) by the fit's attribute name, with diffusivities in mm²/s.
    fixed : mapping, optional
        Values to hold, by the same names.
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

    signal_model: SignalModel
    fit_type: type[NLCFit] = NLCFit
    fit_methods: ClassVar[tuple[str, ...]] = FIT_METHODS
    default_method: ClassVar[str] = "variational"
    directional: ClassVar[bool] = False

    def __init__(
        self,
        gtab: GradientTable,
        sigma: ArrayLike | None = None,
        n_coils: ArrayLike | None = None,
        *,
        signal_model: SignalModel | None = None,
        loss: str = "nlc",
        fit_method: str | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        fixed: Mapping[str, float] | None = None,
        device: str = "auto",
        seed: int = 0,
        robust: bool = True,
        refine: bool = True,
        progress: bool = True,
    ) -> None:
        super().__init__(gtab)
        if signal_model is not None:
            if hasattr(self, "signal_model"):
                raise ValueError("This model has its equation; give yours to NLCModel.")
            self.signal_model = signal_model
        if not isinstance(getattr(self, "signal_model", None), SignalModel):
            raise ValueError("NLCModel needs a SignalModel, as signal_model.")
        if taken := _TAKEN.intersection(self.signal_model.maps):
            raise ValueError(
                f"A fit has its own {taken.pop()!r}; rename that parameter."
            )
        self._asked_method = fit_method
        self.loss = loss
        self.fit_method = self.default_method if fit_method is None else fit_method
        _check_choice("loss", loss, LOSSES)
        _check_choice("fit_method", self.fit_method, self.fit_methods)
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        for name, value in (("sigma", sigma), ("n_coils", n_coils)):
            if value is not None:
                check_values(name, value)
        if not all(isinstance(x, Mapping | None) for x in (bounds, fixed)):
            raise ValueError(
                "bounds and fixed must be dictionaries, by parameter name."
            )
        choose_device(device)
        check_bvals(gtab)
        self.sigma, self.n_coils = sigma, n_coils
        self.device, self.seed = str(device), int(seed)
        self.robust, self.refine, self.progress = robust, refine, progress
        self._acquisition = Acquisition.of(gtab)
        self._groups = self._acquisition.repeats(directional=self.directional)
        order = np.argsort(self._groups)
        self._table = self._acquisition.table(directional=self.directional)[order]
        self._asked_bounds, self.fixed = dict(bounds or {}), dict(fixed or {})
        self._choices = self._signal_models()
        self.signal_model = self._choices[0]
        self.fixed = check_fixed(self.signal_model, self.fixed)
        self._equation(self._table)
        self._check_protocol()
        self._trained: Trained | None = None

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Each parameter's limits, with the defaults filled in."""
        if self.directional:
            return {}
        return complete_bounds(self.signal_model, self._asked_bounds)

    def _signal_models(self) -> Sequence[SignalModel]:
        """Return the equation to fit, then others that a stored network may bring."""
        return [self.signal_model]

    def _predicting(self, count: int) -> SignalModel:
        """Return the equation that this many parameters belong to."""
        return self.signal_model

    def _check_protocol(self) -> None:
        """Refuse measurements from which the parameters cannot be found."""
        model, shells = self.signal_model, self._acquisition.shells.max() + 1
        # The fastest compartment may have gone by the first weighted volume.
        free_rate = bool(model.ordered) and model.ordered[-1] not in self.fixed
        needed = len(model.maps) - len(self.fixed) - free_rate
        if shells < needed:
            raise AcquisitionError(
                f"The {model.name} needs at least {_COUNTS.get(needed, needed)} "
                f"distinct b-values, but there are {_COUNTS.get(shells, shells)}. Fit "
                "the ADC instead, with NLCADCModel or --model adc."
            )

    def _equation(self, table: NDArray[Any]) -> SignalEquation:
        return ScalarEquation(self.signal_model, table[:, 0], self.bounds, self.fixed)

    def _solver(self, equation: Any) -> Solver:
        """Return the solver of the model's conventional method."""
        raise NotImplementedError

    def _estimator(self, method: str) -> Estimator:
        device = choose_device(self.device)
        equation = self._equation(self._table).to(device)
        if method not in NETWORK_METHODS:
            solver = None if method == "mle" else self._solver(equation)
            return Estimator(equation, solver=solver)
        spread, groups = method == "variational", np.sort(self._groups)
        network = Network(groups, equation.centre, spread=spread, seed=self.seed)
        prior = TissuePrior(equation).to(device) if spread else None
        return Estimator(equation, network.to(device), prior)

    def _prepare(
        self, data: ArrayLike, mask: Any, noise: NoiseEstimate | None
    ) -> tuple[VoxelReader, Estimator, str]:
        """Return a checked scan, and the estimator and the method that can fit it."""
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
        spare = series.shape[-1] > len(self._equation(self._table).centre)
        if noise.source == "tissue" and series.ndim < 3 and not spare:
            noise = replace(noise, base_sigma=np.nan, source="none")
        reader = VoxelReader(
            *(np.atleast_2d(series), np.atleast_1d(mask), noise.for_data(series.shape)),
            *(self.gtab.bvals, self._groups, self.loss),
        )
        method = self.fit_method
        if method == "variational" and not reader.noise_known:
            method = "mle"  # with no sigma, nothing says how far to trust a prior
        estimator = self._estimator(method)
        if self.robust and reader.loss != "mse" and not estimator.solver:
            estimator = run.with_robust_weights(reader, estimator)
        return reader, estimator, method

    @torch.inference_mode(False)
    def training_sample(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        noise: NoiseEstimate | None = None,
        size: int = run.TRAINING_VOXELS,
    ) -> Voxels:
        """Return at most ``size`` of a scan's tissue voxels, for ``train_on``.

        The sample carries its own noise and no intensity scale, and can be pickled.
        The other parameters are those of ``fit``.
        """
        reader, estimator, _ = self._prepare(data, mask, noise)
        weighed = run.weighed_sample(reader, estimator, size)
        if not weighed:
            raise ValueError("The mask holds no voxel that can be fitted.")
        return weighed.voxels.to(torch.device("cpu"))

    @torch.inference_mode(False)
    def train_on(self, samples: Sequence[Voxels]) -> Self:
        """Train one network on the ``training_sample`` of several scans."""
        self._require_network()
        estimator = self._estimator(self.fit_method)
        voxels = Voxels.join(samples).to(estimator.device)
        trained = train(estimator, voxels, self.seed, progress=self.progress)
        self._trained = Trained.of(*trained, self._description())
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
        self._require_network()
        return self.train_on([self.training_sample(data, mask, noise=noise)])

    def _require_network(self) -> None:
        if self.fit_method not in NETWORK_METHODS:
            raise ValueError(
                f'fit_method "{self.fit_method}" has no network to train, save or load.'
            )

    def _description(self) -> dict[str, Any]:
        description = {
            "model parameters": list(self.signal_model.maps),
            "fit_method settings": self.fit_method,
            "loss settings": self.loss,
            "bounds": self.bounds,
            "fixed values": self.fixed,
            "b-values or directions": self._table.tolist(),
        }
        return json.loads(json.dumps(description))

    def save_network(self, path: str | PathLike[str]) -> None:
        """Store the trained network, and its prior, as a safetensors file."""
        self._require_network()
        if self._trained is None:
            raise ValueError("There is no trained network to save: call train first.")
        self._trained.save(path)

    def load_network(self, path: str | PathLike[str]) -> Self:
        """Use a stored network, made for these b-values and settings, in ``fit``.

        It brings its own method and equation, unless the model was given them.
        """
        if self._asked_method is not None:
            self._require_network()
        trained, wanted = Trained.load(path), copy.copy(self)
        stored = trained.trained_for
        if (
            self._asked_method is None
            and stored.get("fit_method settings") in NETWORK_METHODS
        ):
            wanted.fit_method = stored["fit_method settings"]
        for model in self._choices:
            if list(model.maps) == stored.get("model parameters"):
                wanted.signal_model = model
        for name, value in wanted._description().items():
            if stored.get(name) != value:
                raise ValueError(f"{path}: the network was trained with other {name}.")
        try:
            trained.fill(wanted._estimator(wanted.fit_method))
        except RuntimeError as error:
            raise ValueError(f"{path}: {DAMAGED}") from error
        self.signal_model, self.fit_method = wanted.signal_model, wanted.fit_method
        self._trained = trained
        return self

    def predict(
        self,
        params: ArrayLike,
        gtab: GradientTable | None = None,
        *,
        S0: ArrayLike | None = None,
    ) -> NDArray[np.float64]:
        """Predict noise-free signals.

        Parameters
        ----------
        params : array_like, shape (..., parameters)
            As in a fit's ``model_params``: S0 first, and diffusivities in mm²/s.
        gtab : GradientTable, optional
            The measurements to predict; by default, the model's.
        S0 : float or array_like, optional
            Takes the place of the first parameter.

        Returns
        -------
        ndarray, shape (..., volumes)
        """
        params = np.array(params, float, ndmin=1)
        model = self._predicting(params.shape[-1])
        if params.shape[-1] != len(model.maps):
            raise ValueError(
                f"params must hold {', '.join(model.maps)} on its last axis."
            )
        if S0 is not None:
            params[..., 0] = S0
        return ScalarEquation(model, (gtab or self.gtab).bvals).predict(params)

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
        with torch.inference_mode(False), torch.no_grad():
            reader, estimator, method = self._prepare(data, mask, noise)
            estimator, history = self._teach(reader, estimator)
            maps = run.fit_voxels(
                reader, estimator, self.signal_model, progress=self.progress
            )
        if not reader.noise_known:
            maps.without_sigma(reader.volumes)
            if self.loss != "mse" and np.isfinite(maps.residual[maps.mask]).any():
                warnings.warn(_UNKNOWN_SIGMA, stacklevel=2)
        settings = FitSettings(
            signal_model=self.signal_model,
            fit_method=method,
            loss=reader.loss,
            device=str(estimator.device),
            robust=estimator.scatter is not None and estimator.solver is None,
            free_parameters=len(estimator.equation.centre),
        )
        maps = maps[(0,)] if np.ndim(data) == 1 else maps
        return cast(Fit, self.fit_type(self, maps, reader.noise, history, settings))

    def _teach(
        self, reader: VoxelReader, estimator: Estimator
    ) -> tuple[Estimator, NDArray[np.float32]]:
        """Return the estimator trained and fitted to a scan, and its training loss."""
        history, trained = torch.empty(0, dtype=torch.float32), self._trained
        if estimator.network is None:
            return estimator, history.numpy()
        if trained:
            trained.fill(estimator)
            history = trained.history
        adapts = estimator.prior is not None and self.refine
        if adapts or not trained:
            sample = run.weighed_sample(reader, estimator, run.TRAINING_VOXELS)
            if sample and not trained:
                estimator, history = train(
                    estimator, sample.voxels, self.seed, progress=self.progress
                )
            if sample and adapts:
                estimator = adapt(estimator, sample)
        if not self.refine:
            estimator = replace(estimator, solver=estimator.raw_output)
        return estimator, history.cpu().numpy()


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
