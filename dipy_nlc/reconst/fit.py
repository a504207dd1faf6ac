"""The array-backed result that every model returns."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstFit
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.models.directions import DirectionalEquation
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.pipeline.result import Result
from dipy_nlc.pipeline.status import Status, flag_names, status_bits
from dipy_nlc.scan.acquisition import Acquisition
from dipy_nlc.scan.arrays import Mask

_UNFITTED = Status.BAD_DATA | Status.NO_SIGNAL | Status.AT_FLOOR | Status.NOT_CONVERGED


class NLCFit(ReconstFit):
    """Parameter maps, with their uncertainty and status.

    Each of ``names`` is an attribute. Maps have the data's spatial shape. They are 0
    outside the mask, and NaN where a voxel could not be fitted. Indexing a fit gives
    the fit of those voxels.

    Attributes
    ----------
    model : NLCModel
        The model that made the fit.
    model_params : ndarray, shape (..., parameters)
        The maps of ``names``, in that order.
    noise : NoiseEstimate
        The scan's noise. The "rician" and "mse" losses use only its sigma.
    motion : Motion or None
        What was found and undone in the whole scan. None if it was not sought.
    history : ndarray, shape (steps,)
        The network's training loss; empty without a network.
    settings : FitSettings
        The method, loss and device that were really used.
    verdict : Verdict or None
        Whether model and floor describe the scan; None for regions, and with no voxel
        fitted.
    labels : ndarray of int, or None
        From ``fit_regions``, the label of each entry.
    """

    def __init__(self, model: Any, result: Result) -> None:
        self.model, self._result, self._maps = model, result, result.maps
        self.noise, self.history = result.noise, result.history
        self.settings, self.verdict = result.settings, result.verdict
        self.labels, self.motion = result.labels, result.motion
        self.model_params = result.maps.params[..., : len(self.names)]

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        part = replace(
            self._result,
            maps=self._maps[index],
            noise=self.noise[index],
            labels=None if self.labels is None else self.labels[index],
        )
        return type(self)(self.model, part)

    def __getattr__(self, name: str) -> NDArray[np.float32]:
        # Unpickling asks for attributes before there are any.
        if "settings" not in vars(self) or name not in self.names:
            raise AttributeError(f"The fit has no attribute {name!r}.")
        return self.model_params[..., self.names.index(name)]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.names]

    @property
    def shape(self) -> tuple[int, ...]:
        """The data's spatial shape."""
        return self._maps.mask.shape

    @property
    def names(self) -> tuple[str, ...]:
        """The attributes that hold the main maps."""
        return tuple(self.settings.signal_model.maps)

    @property
    def units(self) -> dict[str, str]:
        """The unit of each map in ``names``."""
        return {name: p.unit for name, p in self.settings.signal_model.maps.items()}

    @property
    def std(self) -> dict[str, NDArray[np.float32]]:
        """The standard deviation of each map in ``names``; NaN if sigma is unknown."""
        return {name: self._maps.std[..., k] for k, name in enumerate(self.names)}

    @property
    def status(self) -> NDArray[np.unsignedinteger]:
        """Each voxel's sum of ``status_bits``."""
        return self._maps.status

    @property
    def status_bits(self) -> dict[str, int]:
        """The bits of ``Status``, and those of any parameters that it lacks."""
        return status_bits(self.settings.signal_model)

    @property
    def residual(self) -> NDArray[np.float32]:
        """The root mean square of measured less expected magnitudes, in image units."""
        return self._maps.residual

    @property
    def log_likelihood(self) -> NDArray[np.float32]:
        """The log-density of each voxel's samples at its parameters, unweighted."""
        return self._maps.log_likelihood

    @property
    def aic(self) -> NDArray[np.float32]:
        """Akaike's criterion, 2 (free parameters - log-likelihood); lower is better."""
        count = np.float32(self.settings.free_parameters)
        return 2 * (count * self.mask - self.log_likelihood)

    @property
    def mask(self) -> Mask:
        """The voxels that were fitted."""
        return self._maps.mask

    def flagged(self, name: str) -> Mask:
        """Mark where the map ``name`` is unfitted, at a bound or undetermined."""
        flags = flag_names(self.settings.signal_model.maps[name])
        own = sum(self.status_bits.get(flag, 0) for flag in flags)
        return self.status & (own | int(_UNFITTED)) != 0

    def predict(
        self, gtab: GradientTable | None = None, *, S0: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Predict noise-free signals, which lie below magnitudes at low SNR.

        Parameters
        ----------
        gtab : GradientTable, optional
            The measurements to predict; by default, the model's.
        S0 : float or array_like of the fit's shape, optional
            The unweighted signal; by default, the fitted one.

        Returns
        -------
        ndarray, shape (..., volumes)
        """
        S0 = self._maps.params[..., 0] if S0 is None else np.where(self.mask, S0, 0)
        gtab, forms = gtab or self.model.gtab, self.settings.anisotropy
        if forms.size and not getattr(gtab, "has_placeholders", False):
            acquisition = Acquisition.of(gtab)
            params = self._maps.params.astype(float)
            params[..., 0] = S0
            isotropic = ScalarEquation(self.settings.signal_model, acquisition.bvals)
            signals = DirectionalEquation(isotropic, acquisition.bvecs, forms).predict(
                params
            )
        else:
            signals = self.model.predict(self.model_params, gtab, S0=S0)
        return np.where(self.mask[..., None], signals, 0)

    def trace_weighted(self, bvals: ArrayLike) -> NDArray[np.float64]:
        """Compute noise-free images (..., b-values) that have no direction.

        ``bvals`` is in s/mm². A tensor gives its geometric mean over all directions.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            maps = np.stack(
                [getattr(self, name) for name in self.names], -1, dtype=float
            )
        signals = ScalarEquation(self.settings.signal_model, bvals).predict(maps)
        return np.where(self.mask[..., None], signals, 0)
