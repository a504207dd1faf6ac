"""The array-backed result that every model returns."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstFit
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.estimators.mle import Estimate
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.noise.voxels import Index, Mask
from dipy_nlc.reconst.status import PARAMETER_BITS, Status

if TYPE_CHECKING:
    from dipy_nlc.reconst.model import NLCModel

UNITS = {"S0_predicted": "image units", "S0_hat": "image units"}
UNITS |= dict.fromkeys(["D", "D_star", "adc", "md"], "mm²/s")
UNITS |= dict.fromkeys(["perfusion_fraction", "fa"], "fraction")


def _rows(values: torch.Tensor, unit: NDArray[Any]) -> NDArray[Any]:
    """Return (parameters, voxels) with a row for each voxel, and S0 in image units."""
    array = values.cpu().numpy()
    return np.column_stack([array[0] * unit, *array[1:]])


@dataclass(frozen=True)
class Maps:
    """The arrays behind a fit. ``params`` and ``std`` have one more, last, axis."""

    params: NDArray[np.float32]
    std: NDArray[np.float32]
    status: NDArray[np.uint16]
    residual: NDArray[np.float32]
    mask: Mask

    @classmethod
    def blank(cls, mask: Mask, parameters: int, names: int) -> "Maps":
        """Return maps that are NaN inside the mask, and 0 outside."""
        residual = np.where(mask, np.float32("nan"), np.float32(0))
        params, std = (residual[..., None].repeat(n, -1) for n in (parameters, names))
        return cls(params, std, np.zeros(mask.shape, np.uint16), residual, mask)

    def store(
        self,
        index: Index,
        unit: NDArray[Any],
        estimate: Estimate,
        names: tuple[str, ...],
    ) -> None:
        """Enter a batch's results, whose S0 is in units of ``unit``."""
        self.params[index] = _rows(estimate.params, unit)
        self.std[index] = _rows(estimate.std, unit)
        self.residual[index] = estimate.residual.cpu().numpy() * unit
        marks = [estimate.scattered[None], estimate.corrupt[None]]
        marks += [estimate.at_bound, estimate.undetermined]
        bits = [Status.EXCESS_SCATTER, Status.OUTLIER]
        bits += [PARAMETER_BITS[name][kind] for kind in (0, 1) for name in names]
        self.status[index] |= np.array(bits, np.uint16) @ torch.cat(marks).cpu().numpy()

    def blend(
        self, index: Index, unit: NDArray[Any], estimate: Estimate, share: NDArray[Any]
    ) -> None:
        """Move stored results by ``share`` towards those under the broad prior."""
        for target, values in (
            (self.params, estimate.params),
            (self.std, estimate.std),
        ):
            target[index] += share[:, None] * (_rows(values, unit) - target[index])
        residual = estimate.residual.cpu().numpy() * unit
        self.residual[index] += share * (residual - self.residual[index])
        self.status[index] |= (share > 0.5) * np.uint16(Status.UNLIKE_SCAN)

    def __getitem__(self, index: tuple[Any, ...]) -> "Maps":
        arrays = [getattr(self, field.name) for field in fields(self)]
        last = [(slice(None),) * (array.ndim - self.mask.ndim) for array in arrays]
        return Maps(*(a[index + rest] for a, rest in zip(arrays, last, strict=True)))


class NLCFit(ReconstFit):
    """Parameter maps, with their uncertainty and status.

    Maps have the data's spatial shape. They are 0 outside the mask, and NaN where a
    voxel could not be fitted. Indexing a fit gives the fit of those voxels.

    Attributes
    ----------
    model : NLCModel
        The model that made the fit.
    noise : NoiseEstimate
        The noise that it assumed.
    history : ndarray, shape (steps,)
        The network's training loss; empty for "mle".
    """

    def __init__(
        self,
        model: "NLCModel[Any]",
        maps: Maps,
        noise: NoiseEstimate,
        history: NDArray[Any],
    ) -> None:
        self.model = model
        self.noise = noise
        self.history = history
        self._maps = maps
        self.model_params = maps.params

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        return type(self)(
            self.model, self._maps[index], self.noise[index], self.history
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The data's spatial shape."""
        return self._maps.mask.shape

    @property
    def names(self) -> tuple[str, ...]:
        """The attributes that hold the main maps."""
        return self.model.equation_type.names

    @property
    def units(self) -> dict[str, str]:
        """The unit of each map in ``names``."""
        return {name: UNITS[name] for name in self.names}

    @property
    def std(self) -> dict[str, NDArray[np.float32]]:
        """The standard deviation of each map in ``names``; NaN if sigma is unknown."""
        return {name: self._maps.std[..., k] for k, name in enumerate(self.names)}

    @property
    def status(self) -> NDArray[np.uint16]:
        """Each voxel's bits of ``Status``."""
        return self._maps.status

    @property
    def residual(self) -> NDArray[np.float32]:
        """The root mean square of measured less expected magnitudes, in image units."""
        return self._maps.residual

    @property
    def mask(self) -> Mask:
        """The voxels that were fitted."""
        return self._maps.mask

    def flagged(self, name: str) -> Mask:
        """Mark where the map ``name`` is unfitted, at a bound or undetermined."""
        unfitted = Status.BAD_DATA | Status.NO_SIGNAL | Status.AT_FLOOR
        return self.status & int(sum(PARAMETER_BITS[name]) | unfitted) != 0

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
        params = self._maps.params.astype(float)
        if S0 is not None:
            params[..., 0] = np.where(self.mask, S0, 0)
        equation = self.model.equation_for(self.model.gtab if gtab is None else gtab)
        rows = torch.from_numpy(params.reshape(-1, params.shape[-1]).T)
        return equation.double().signal(rows).T.numpy().reshape(*self.shape, -1)
