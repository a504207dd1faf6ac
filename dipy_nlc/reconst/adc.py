"""The apparent diffusion coefficient."""

import numpy as np
from numpy.typing import NDArray

from dipy_nlc.physics.isotropic import ADCEquation
from dipy_nlc.reconst.fit import NLCFit
from dipy_nlc.reconst.model import NLCModel


class NLCADCFit(NLCFit):
    """An ADC fit. ``model_params`` holds S0 and the ADC on its last axis."""

    @property
    def S0_predicted(self) -> NDArray[np.float32]:
        """The noise-free magnitude at b = 0, in image units."""
        return self.model_params[..., 0]

    @property
    def adc(self) -> NDArray[np.float32]:
        """The apparent diffusion coefficient, in mm²/s."""
        return self.model_params[..., 1]


class NLCADCModel(NLCModel[NLCADCFit]):
    """S0 exp(-b ADC), with the parameters of ``NLCModel``.

    It needs two distinct b-values. The ADC is bounded by 0 and 0.005 mm²/s unless
    ``bounds`` says otherwise, and ``fit_method`` is "autoencoder" by default.
    """

    equation_type = ADCEquation
    fit_type = NLCADCFit
    default_method = "autoencoder"
