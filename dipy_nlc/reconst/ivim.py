"""Intravoxel incoherent motion."""

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.physics.isotropic import IVIMEquation
from dipy_nlc.reconst.fit import NLCFit
from dipy_nlc.reconst.model import NLCModel


class NLCIVIMFit(NLCFit):
    """An IVIM fit. As in DIPY, ``model_params`` holds S0, f, D* and D."""

    @property
    def S0_predicted(self) -> NDArray[np.float32]:
        """The noise-free magnitude at b = 0, in image units."""
        return self.model_params[..., 0]

    @property
    def perfusion_fraction(self) -> NDArray[np.float32]:
        """The share f of the signal that comes from flowing blood."""
        return self.model_params[..., 1]

    @property
    def D_star(self) -> NDArray[np.float32]:
        """The pseudo-diffusion coefficient of the blood, in mm²/s."""
        return self.model_params[..., 2]

    @property
    def D(self) -> NDArray[np.float32]:
        """The diffusion coefficient of the tissue, in mm²/s."""
        return self.model_params[..., 3]


class NLCIVIMModel(NLCModel[NLCIVIMFit]):
    """S0 (f exp(-b D*) + (1 - f) exp(-b D)), with the parameters of ``NLCModel``.

    It needs three distinct b-values. By default, ``D`` is bounded by 0 and 0.005
    mm²/s, ``D_star`` by 0.005 and 0.2 mm²/s and ``perfusion_fraction`` by 0 and 1, and
    ``fit_method`` is "variational".
    """

    equation_type = IVIMEquation
    fit_type = NLCIVIMFit
    default_method = "variational"

    def _check_protocol(self, distinct_bvals: int) -> None:
        if distinct_bvals < 3:
            raise ValueError(
                "IVIM needs at least three distinct b-values, but there are two. Fit "
                "the ADC instead, with NLCADCModel or --model adc."
            )
