"""The array-backed result that every model returns."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstFit
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.arrays import Mask
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.status import PARAMETER_BITS, Status

if TYPE_CHECKING:
    from dipy_nlc.reconst.model import NLCModel

UNITS = {"S0_predicted": "image units", "S0_hat": "image units"}
UNITS |= dict.fromkeys(["D", "D_star", "adc", "md"], "mm²/s")
UNITS |= dict.fromkeys(["perfusion_fraction", "fa"], "fraction")


class NLCFit(ReconstFit):
    """Parameter maps, with their uncertainty and status.

    Maps have the data's spatial shape. They are 0 outside the mask, and NaN where a
    voxel could not be fitted. Indexing a fit gives the fit of those voxels.

    Attributes
    ----------
    model : NLCModel
        The model that made the fit.
    noise : NoiseEstimate
        The scan's noise. The "rician" and "mse" losses use only its sigma.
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
        return (
            equation.double()
            .signal(rows)
            .T.numpy()
            .reshape(*self.shape, len(equation.bvals))
        )
