"""One model's work on one scan, from its estimator to its fit."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dipy_nlc.estimators.adaptation import adapt
from dipy_nlc.estimators.estimator import Estimator
from dipy_nlc.estimators.local_prior import NeighbourNetwork
from dipy_nlc.estimators.scatter import Weighed
from dipy_nlc.estimators.storage import Trained
from dipy_nlc.estimators.training import LEAST_VOXELS_FOR_PRIOR, train
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.directions import DirectionalEquation, with_directions
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst import run
from dipy_nlc.reconst.fit import FitSettings, NLCFit
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.reconst.regions import region_maps
from dipy_nlc.reconst.sample import sample_voxels
from dipy_nlc.reconst.status import Status
from dipy_nlc.reconst.verdict import MisfitWarning, judge

if TYPE_CHECKING:
    from dipy_nlc.reconst.model import NLCModel

_PROGRESS: dict[str, Any] = {
    "desc": "Fitting",
    "unit": "voxel",
    "leave": False,
    "delay": 1,
}
_CALLER = 6  # frames from ``voxels`` to the line that called the model's ``fit``
_LITTLE_SAY = 0.2
_UNKNOWN_SIGMA = (
    "Sigma is unknown, so the fit is plain least squares: the noise floor stays in, "
    "and there is no uncertainty (std is NaN). Give sigma, a noise_scan or a "
    "noise_mask if you can."
)


class Fitting:
    """A scan, and a new estimator that is given the scan's directions and scatter."""

    def __init__(
        self,
        model: "NLCModel[Any]",
        reader: VoxelReader,
        estimator: Estimator,
        method: str,
    ) -> None:
        self._model, self._reader, self._method = model, reader, method
        self._isotropic = estimator
        self._is_raw = estimator.network is not None and not model.refine
        equation = estimator.equation
        if isinstance(equation, ScalarEquation) and not (
            estimator.solver or self._is_raw
        ):
            bvecs = np.nan_to_num(model.gtab.bvecs)[reader.order]
            equation = with_directions(copy.deepcopy(equation).cpu(), bvecs)
            estimator = replace(estimator, equation=equation.to(estimator.device))
        if model.robust and reader.loss != "mse" and not estimator.solver:
            estimator = run.with_robust_weights(reader, estimator)
        self._estimator = estimator

    def sample(self, size: int) -> Weighed | None:
        """Return at most ``size`` voxels of tissue, weighed for scatter, or None."""
        found = run.weigh(
            self._reader, self._estimator, self._reader.tissue_sample(size)
        )
        return found[0] if found else None

    def without_directions(self, sample: Weighed) -> Voxels:
        """Return the voxels as if they were isotropic, for a network to learn from."""
        equation = self._estimator.equation
        if not isinstance(equation, DirectionalEquation):
            return sample.voxels
        return sample.voxels.without_gains(
            equation.gains(equation.constrain(sample.fit.mean))
        )

    def _taught(
        self, trained: Trained | None, sample: Weighed | None, *, brief: bool
    ) -> tuple[Estimator, torch.Tensor]:
        """Return the estimator trained and fitted to the scan, and its losses."""
        model, parts = self._model, self._isotropic
        history = torch.empty(0, dtype=torch.float32)
        if parts.network is None:
            return self._estimator, history
        if trained:
            trained.fill(parts)
            history = trained.history
        elif sample:
            voxels = self.without_directions(sample)
            parts, history = train(
                parts, voxels, model.seed, progress=model.progress, brief=brief
            )
        if self._is_raw:
            return replace(parts, solver=parts.raw_output), history
        prior = parts.prior and parts.prior.extended(self._estimator.equation)
        estimator = replace(self._estimator, network=parts.network, prior=prior)
        return adapt(estimator, sample) if sample and prior else estimator, history

    def _learn(
        self, trained: Trained | None, voxel_size: Sequence[float]
    ) -> tuple[Estimator, torch.Tensor, NeighbourNetwork | None]:
        """Return ``_taught``, and the neighbours' network if the scan can have one."""
        model, reader, parts = self._model, self._reader, self._isotropic
        adapts = parts.prior is not None and not self._is_raw
        learns = adapts or (parts.network is not None and not trained)
        sample = self.sample(run.TRAINING_VOXELS) if learns else None
        spatial = (
            adapts and model.neighbours and reader.is_image and not model.directional
        )
        if not (spatial and sample and len(sample) >= LEAST_VOXELS_FOR_PRIOR):
            return *self._taught(trained, sample, brief=False), None
        # The maps have converged long before a scan-wide prior that has little say.
        estimator, history = self._taught(trained, sample, brief=True)
        network, say = run.learn_neighbours(reader, estimator, voxel_size, model.seed)
        if say > _LITTLE_SAY and not trained:
            estimator, history = self._taught(None, sample, brief=False)
            network, _ = run.learn_neighbours(reader, estimator, voxel_size, model.seed)
        return estimator, history, network

    def voxels(self, trained: Trained | None, voxel_size: Sequence[float]) -> NLCFit:
        """Fit every voxel of the mask."""
        model, reader = self._model, self._reader
        estimator, history, network = self._learn(trained, voxel_size)
        maps = Maps.blank(reader.mask, estimator.equation, model.signal_model)
        total = int(np.count_nonzero(reader.mask))
        hidden = None if model.progress else True  # None shows it on a terminal only
        with tqdm(total=total, disable=hidden, **_PROGRESS) as bar:
            given = reader, estimator, maps, lambda count: bar.update(int(count))
            if network:
                results = run.with_neighbours(*given, network)
            else:
                results = run.voxel_by_voxel(*given)
            for index, unit, estimate in results:
                at_floor = ~reader.tissue[index]
                maps.store(
                    index, unit, estimate, at_floor, model.signal_model, reader.volumes
                )
        fit = self._fit(
            estimator, maps, reader.noise, history.cpu().numpy(), network is not None
        )
        if np.isfinite(maps.residual[maps.mask]).any():
            sample = sample_voxels(fit, reader.data, Status.AT_FLOOR | Status.OUTLIER)
            fit.verdict = judge(sample, len(sample.measured) / total)
            if fit.verdict.message:
                warnings.warn(fit.verdict.message, MisfitWarning, stacklevel=_CALLER)
        return fit

    def regions(self, labels: NDArray[np.int64]) -> NLCFit:
        """Fit each region as a whole."""
        reader, estimator = self._reader, self._estimator
        maps, values, middles = region_maps(
            reader, estimator, self._model.signal_model, labels
        )
        fit = self._fit(
            estimator, maps, reader.noise[middles], np.empty(0, np.float32), False
        )
        fit.labels = values
        return fit

    def _fit(
        self,
        estimator: Estimator,
        maps: Maps,
        noise: NoiseEstimate,
        history: NDArray[Any],
        neighbours: bool,
    ) -> NLCFit:
        model, reader = self._model, self._reader
        if not reader.noise_known:
            maps.without_sigma(reader.volumes)
            if model.loss != "mse" and np.isfinite(maps.residual[maps.mask]).any():
                warnings.warn(_UNKNOWN_SIGMA, stacklevel=_CALLER + 1)
        settings = FitSettings(
            signal_model=model.signal_model,
            fit_method=self._method,
            loss=reader.loss,
            device=str(estimator.device),
            robust=estimator.scatter is not None,
            neighbours=neighbours,
            anisotropy=getattr(estimator.equation, "forms", np.empty((5, 0))),
            free_parameters=len(estimator.equation.centre),
        )
        return model.fit_type(model, maps, noise, history, settings)
