"""The ADC and IVIM signal equations."""

from types import MappingProxyType

import torch
from torch import Tensor

from dipy_nlc.physics.equation import Bounded, BoundedEquation, decay

_DIFFUSIVITY = Bounded(0.0, 0.005, typical=1.3e-3, width=1.1)
_PERFUSION_B = 200  # s/mm², by which the perfusion signal has gone
_LEAST_FRACTION = 0.01


class ADCEquation(BoundedEquation):
    """S0 exp(-b ADC)."""

    names = ("S0_predicted", "adc")
    defaults = MappingProxyType({"adc": _DIFFUSIVITY})

    def _grid_points(self) -> tuple[int, ...]:
        return (16,)

    def signal(self, params: Tensor) -> Tensor:
        """Return the noise-free signals."""
        S0, adc = params.split(1, dim=-2)
        return S0 * decay(-self.bvals * adc)

    def linearise(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signals and their Jacobian."""
        signal = self.signal(params)
        return signal, torch.stack([signal / params[0], -self.bvals * signal])


class IVIMEquation(BoundedEquation):
    """S0 (f exp(-b D*) + (1 - f) exp(-b D)), with parameters in DIPY's order."""

    names = ("S0_predicted", "perfusion_fraction", "D_star", "D")
    defaults = MappingProxyType(
        {
            "perfusion_fraction": Bounded(0.0, 1.0, typical=0.13, width=1.5),
            "D_star": Bounded(0.005, 0.2, typical=0.035, width=1.05, logarithmic=True),
            "D": _DIFFUSIVITY,
        }
    )

    def _samples_perfusion(self) -> Tensor:
        return ((self.bvals > 0) & (self.bvals < _PERFUSION_B)).any()

    def _grid_points(self) -> tuple[int, ...]:
        # Where any D* fits as well, a slow one would take over part of D's decay.
        return (5, 3 if self._samples_perfusion() else 1, 9)

    def signal(self, params: Tensor) -> Tensor:
        """Return the noise-free signals."""
        S0, f, D_star, D = params.split(1, dim=-2)
        blood = S0 * f
        tissue = (S0 - blood) * decay(-self.bvals * D)
        return torch.addcmul(tissue, blood, decay(-self.bvals * D_star))

    def linearise(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signals and their Jacobian."""
        S0, f, D_star, D = params
        fast, slow = decay(-self.bvals * D_star), decay(-self.bvals * D)
        blood, tissue = S0 * f * fast, S0 * (1 - f) * slow
        signal = blood + tissue
        return signal, torch.stack(
            [signal / S0, S0 * (fast - slow), -self.bvals * blood, -self.bvals * tissue]
        )

    def undetermined(self, params: Tensor, std: Tensor) -> Tensor:
        """Also mark D* where there is no perfusion, or no b-value that shows it."""
        marks = super().undetermined(params, std)
        sampled = self._samples_perfusion()
        marks[2] |= ~sampled | (params[1] < std[1].clamp_min(_LEAST_FRACTION))
        return marks
