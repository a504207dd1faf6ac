"""Negative log-likelihood losses for magnitude images."""

import numpy as np
import torch
from torch import Tensor, nn

from dipy_nlc.physics.distribution import as_tensors, log_density

# A stored zero means "too dark to store", and the density has no finite log there.
_ZERO_IN_SIGMAS = 0.01


class NLCLoss(nn.Module):
    """The negative log-likelihood of magnitudes under the non-central chi law.

    Call it as ``loss(predicted, measured)``, both in image units. The sign of
    ``predicted`` is ignored. A measurement of 0 or less counts as ``sigma / 100``.

    Parameters
    ----------
    sigma : float, array or Tensor
        The standard deviation of one real channel of one coil, in image units. It
        broadcasts against the data. Pass a ``torch.nn.Parameter`` to learn it.
    n_coils : float, array or Tensor
        The effective number of coils, a positive real number. It broadcasts, and can
        be learned, like ``sigma``.
    reduction : {"mean", "sum", "none"}, optional
        How the losses of the samples are combined.
    """

    sigma: Tensor | float
    n_coils: Tensor | float

    def __init__(
        self, sigma: Tensor | float, n_coils: Tensor | float, reduction: str = "mean"
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be mean, sum or none, not {reduction!r}.")
        self.reduction = reduction
        self._register_positive("sigma", sigma)
        self._register_positive("n_coils", n_coils)

    def _register_positive(self, name: str, value: Tensor | float) -> None:
        tensor = value if isinstance(value, Tensor) else torch.tensor(np.array(value))
        if not tensor.is_meta and not ((tensor > 0) & tensor.isfinite()).all():
            raise ValueError(f"{name} must be positive and finite.")
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        elif isinstance(value, Tensor) or tensor.ndim:
            self.register_buffer(name, tensor)
        else:
            setattr(self, name, float(value))

    def forward(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """Return the loss of noise-free ``predicted`` given ``measured`` magnitudes."""
        predicted, measured, sigma = as_tensors(predicted, measured, self.sigma)
        measured = torch.where(
            measured <= 0, _ZERO_IN_SIGMAS * sigma.detach(), measured
        )
        log_prob = log_density(measured, predicted.abs(), sigma, self.n_coils)
        if self.reduction == "none":
            return -log_prob
        return -(log_prob.mean() if self.reduction == "mean" else log_prob.sum())


class RicianLoss(NLCLoss):
    """The negative log-likelihood of single-coil magnitudes.

    Parameters
    ----------
    sigma : float, array or Tensor
        The standard deviation of one real channel, in image units.
    reduction : {"mean", "sum", "none"}, optional
        How the losses of the samples are combined.
    """

    def __init__(self, sigma: Tensor | float, reduction: str = "mean") -> None:
        super().__init__(sigma, 1.0, reduction)
