"""The prior over tissue that is learned from the scan."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor, nn

from dipy_nlc.physics.chunks import chunk_elements
from dipy_nlc.physics.equation import SignalEquation, decay

_COMPONENTS = 8
_BROAD_SHARE = 0.02
_LEAST_WIDTH = 0.1  # of the broad Gaussian's
_ADAPTATION_STEPS = 30
_STIFFNESS = 4.0  # against leaving the trained values, per unit squared


class TissuePrior(nn.Module):
    """A mixture of learned diagonal Gaussians and the equation's fixed, broad one.

    The broad one keeps rare tissue possible. S0 always follows it, since brightness
    says more about the coil than about the tissue.

    Parameters
    ----------
    equation : SignalEquation
        Gives the broad Gaussian, in whose units the others are measured.

    Attributes
    ----------
    learned : Tensor of bool
        If false, the prior is the broad Gaussian alone.
    """

    learned: Tensor
    _centre: Tensor
    _width: Tensor

    def __init__(self, equation: SignalEquation) -> None:
        super().__init__()
        self.register_buffer("_centre", equation.centre, persistent=False)
        self.register_buffer("_width", equation.width, persistent=False)
        self.register_buffer("learned", torch.tensor(True))
        self._size = size = len(equation.centre) - 1
        # A row holds a component's means, log widths and log weight.
        table = equation.centre.new_zeros(_COMPONENTS, 2 * size + 1)
        table[:, :size] = 0.6 * quasi_normal(2 * _COMPONENTS, size)[:_COMPONENTS]
        table[:, size:-1] = -0.7
        self.table = nn.Parameter(table)

    def _coefficients(self, table: Tensor) -> Tensor:
        """Return each component's log-density, as coefficients of ``_features``."""
        mean, log_width, logit = table.tensor_split([self._size, 2 * self._size], dim=1)
        precision = 1 / (_LEAST_WIDTH**2 + (2 * log_width).exp())
        constant = (precision.log() - precision * mean**2).sum(1, keepdim=True) / 2
        constant = constant + logit.log_softmax(0)
        constant = constant + torch.where(
            self.learned, math.log(1 / _BROAD_SHARE - 1), -1e3
        )
        learned = torch.cat([-precision / 2, precision * mean, constant], dim=1)
        broad = table.new_zeros(1, table.shape[1])
        broad[:, : self._size] = -0.5
        return torch.cat([broad, learned])

    def _features(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tissue's sufficient statistics, and S0's log-density."""
        S0, tissue = ((free - self._centre) / self._width).tensor_split([1], dim=-2)
        features = torch.cat([tissue * tissue, tissue, torch.ones_like(S0)], dim=-2)
        return features, -0.5 * (S0 * S0).squeeze(-2)

    def log_prob(self, free: Tensor) -> Tensor:
        """Return the log-density of (..., parameters, voxels), less a constant."""
        features, log_S0 = self._features(free)
        coefficients = self._coefficients(self.table)
        terms = torch.bmm(coefficients.expand(len(free), -1, -1), features)
        peak = terms.detach().amax(-2, keepdim=True)
        return decay(terms - peak).sum(-2).log() + peak.squeeze(-2) + log_S0

    def adapt(self, draws: Tensor, log_weights: Tensor) -> None:
        """Maximise the evidence of some voxels.

        Parameters
        ----------
        draws : Tensor, shape (draws, parameters, voxels)
            Samples of each voxel's free numbers.
        log_weights : Tensor, shape (draws, voxels)
            Their log-likelihood, less the log-density that they were drawn with.
        """
        features, log_S0 = self._features(draws)
        log_weights = log_weights + log_S0
        log_weights = log_weights - (log_weights + self.log_prob(draws)).amax(0)
        size = 4 * chunk_elements(draws.device) // (len(draws) * (len(self.table) + 1))
        chunks = [
            (part.transpose(0, 1).flatten(1), offset.contiguous())
            for part, offset in zip(
                features.split(size, dim=-1),
                log_weights.split(size, dim=-1),
                strict=True,
            )
        ]
        start = self.table.detach()
        unit = self._step_sizes(draws.shape[-1])

        def table_at(steps: NDArray[np.float64]) -> Tensor:
            return start + unit * start.new_tensor(steps).view_as(start)

        def loss_and_gradient(steps: NDArray[np.float64]) -> tuple[float, object]:
            table = table_at(steps).requires_grad_()
            with torch.enable_grad():
                coefficients = self._coefficients(table)
                penalty = _STIFFNESS * ((table - start) ** 2).sum() / 2
                evidence, moments = _evidence(coefficients.detach(), chunks)
                surrogate = penalty - (coefficients * moments).sum()
            (gradient,) = torch.autograd.grad(surrogate, table)
            slope = (gradient * unit).flatten().cpu().numpy().astype(float)
            return penalty.item() - evidence.item(), slope

        result = minimize(
            loss_and_gradient,
            np.zeros(start.numel()),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _ADAPTATION_STEPS, "maxcor": 30, "ftol": 0},
        )
        self.table.copy_(table_at(result.x))

    def _step_sizes(self, voxels: int) -> Tensor:
        """Return roughly each entry's standard error, to condition the search."""
        _, log_width, logit = self.table.tensor_split(
            [self._size, 2 * self._size], dim=1
        )
        width = (_LEAST_WIDTH**2 + (2 * log_width).exp()).sqrt()
        unit = torch.cat([width, torch.ones_like(width), torch.ones_like(logit)], dim=1)
        return (voxels * logit.softmax(0) / unit**2 + _STIFFNESS).rsqrt()


def _evidence(
    coefficients: Tensor, chunks: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the voxels' summed log-evidence, and its gradient in the coefficients."""
    evidence = coefficients.new_zeros(())
    moments = torch.zeros_like(coefficients)
    for features, log_weights in chunks:
        terms = decay(
            (coefficients @ features).view(-1, *log_weights.shape) + log_weights
        )
        total = terms.sum((0, 1))
        evidence = evidence + total.log().sum()
        moments += (terms / total).flatten(1) @ features.T
    return evidence, moments


def quasi_normal(count: int, size: int) -> Tensor:
    """Return fixed, even points with exactly the standard normal's first moments."""
    sobol = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
    half = torch.special.ndtri(sobol.draw(count // 2, dtype=torch.float64))
    points = torch.cat([half, -half])
    values, vectors = torch.linalg.eigh(points.T @ points / count)
    return (points @ (vectors * values.rsqrt()) @ vectors.T).float()
