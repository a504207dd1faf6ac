"""The diffusion tensor."""

from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable
from dipy.core.sphere import Sphere
from dipy.reconst.dti import TensorFit, decompose_tensor, from_lower_triangular
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.physics.tensor import TensorEquation
from dipy_nlc.reconst.fit import NLCFit
from dipy_nlc.reconst.maps import Maps
from dipy_nlc.reconst.model import NLCModel


class NLCTensorFit(NLCFit, TensorFit):
    """A DIPY ``TensorFit``, with the uncertainty of ``S0_hat``, ``md`` and ``fa``.

    As in DIPY, ``model_params`` holds three eigenvalues and nine eigenvector entries.
    """

    def __init__(
        self,
        model: NLCModel[Any],
        maps: Maps,
        noise: NoiseEstimate,
        history: NDArray[Any],
    ) -> None:
        super().__init__(model, maps, noise, history)
        lower = maps.params[..., 1:].reshape(-1, 6).astype(float)
        fitted = lower[:, 0] > 0
        eigen = lower[:, :1].repeat(12, axis=1)
        if fitted.any():
            values, vectors = decompose_tensor(from_lower_triangular(lower[fitted]))
            eigen[fitted] = np.column_stack([values, vectors.reshape(-1, 9)])
        self.model_params = eigen.reshape(*self.shape, 12)
        self.model_S0 = maps.params[..., 0]

    def odf(self, sphere: Sphere) -> NDArray[np.float64]:
        """Return DIPY's ODF, with 0 for no fit, as NaN crashes its peak finder."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.nan_to_num(super().odf(sphere))

    def predict(
        self,
        gtab: GradientTable | None = None,
        *,
        S0: ArrayLike | None = None,
        step: int | None = None,
    ) -> NDArray[np.float64]:
        """Predict noise-free signals; ``step``, from ``TensorFit``, has no effect."""
        return super().predict(gtab, S0=S0)


class NLCTensorModel(NLCModel[NLCTensorFit]):
    """A positive-definite diffusion tensor, with the parameters of ``NLCModel``.

    It needs six independent directions, and takes no ``bounds``: the mean diffusivity
    is at most 0.005 mm²/s. The tensor is in the frame of ``gtab.bvecs``, and
    ``fit_method`` is "mle" by default.
    """

    equation_type = TensorEquation
    fit_type = NLCTensorFit
    default_method = "mle"

    def _check_protocol(self, distinct_bvals: int) -> None:
        protocol = self._protocol(self.gtab)
        directions = protocol[protocol[:, 0] > 0, 1:]
        products = (directions[:, :, None] * directions[:, None]).reshape(-1, 9)
        if np.linalg.matrix_rank(products, tol=1e-2) < 6:
            raise ValueError(
                "A tensor needs b-vectors in at least six independent directions. For "
                "trace-weighted data, fit the ADC or IVIM instead."
            )

    def _protocol(self, gtab: GradientTable) -> NDArray[np.float64]:
        bvals = np.asarray(gtab.bvals, float)[:, None]
        return np.hstack([bvals, np.where(bvals > 0, np.nan_to_num(gtab.bvecs), 0)])

    def _equation(self, protocol: NDArray[np.float64]) -> TensorEquation:
        return TensorEquation(protocol[:, 0], protocol[:, 1:])
