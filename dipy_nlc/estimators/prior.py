"""The prior over tissue that is learned from the scan."""

import math
import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2
from scipy.optimize import minimize
from torch import Tensor, nn

from dipy_nlc.physics.chunks import chunk_elements
from dipy_nlc.physics.equation import SignalEquation, column, decay

_COMPONENTS = 8
_ADDED_COMPONENTS = 3
_LEAST_STRAYS = 20
_BROAD_SHARE = 0.02
_COMMON = 0.1  # a component's share
_FIRST_WIDTH = 0.22
_LEAST_WIDTH = 0.1  # of the broad Gaussian's
_LEAST_S0_WIDTH = 0.01
_ADAPTATION_STEPS = 30
_STIFFNESS = 4.0  # against leaving the trained values, per unit squared


class TissuePrior(nn.Module):
    """A mixture of learned diagonal Gaussians and the equation's fixed, broad one.

    The broad one keeps rare tissue possible. S0 is measured against the scan's typical
    brightness, so that one prior can serve scans on different intensity scales.

    Parameters
    ----------
    equation : SignalEquation
        Gives the broad Gaussian, in whose units the others are measured.

    Attributes
    ----------
    learned : Tensor of bool, shape (parameters,)
        The parameters that follow the learned Gaussians; the others stay broad.
    """

    learned: Tensor
    _centre: Tensor
    _width: Tensor
    _least: Tensor

    def __init__(self, equation: SignalEquation) -> None:
        super().__init__()
        self._size = size = len(equation.centre)
        least = column([_LEAST_S0_WIDTH, *[_LEAST_WIDTH] * (size - 1)]).T
        self.register_buffer("_centre", equation.centre, persistent=False)
        self.register_buffer("_width", equation.width, persistent=False)
        self.register_buffer("_least", least, persistent=False)
        self.register_buffer("learned", torch.ones(size, dtype=torch.bool))
        # A row holds a component's means, log widths and log weight.
        self.table = nn.Parameter(least.new_zeros(_COMPONENTS, 2 * size + 1))

    def _standardise(self, free: Tensor, brightness: Tensor) -> Tensor:
        offset = nn.functional.pad(brightness, (0, 0, 0, self._size - 1)) - self._centre
        return (free + offset) / self._width

    def _clusters(self, values: Tensor, count: int, voxels: int) -> Tensor:
        """Return table rows for clusters of standardised (parameters, voxels)."""
        # The data pin S0 down best, so it tells tissues apart best.
        emphasis = np.r_[3.0, np.ones(self._size - 1)]
        rng = np.random.default_rng(0)
        points = values.T.cpu().numpy() * emphasis + rng.normal(0, 1e-3, values.T.shape)
        with warnings.catch_warnings(action="ignore"):  # an empty cluster does no harm
            centres, labels = kmeans2(points, count, 20, minit="++", rng=rng)
        shares = (np.bincount(labels, minlength=count) + 1) / voxels
        widths = np.tile(np.log(_FIRST_WIDTH / emphasis), (count, 1))
        return values.new_tensor(np.c_[centres / emphasis, widths, np.log(shares)])

    @torch.no_grad()
    def place(self, free: Tensor, brightness: Tensor) -> None:
        """Start the components at clusters of rough fits (parameters, voxels)."""
        values = self._standardise(free, brightness)
        self.table.copy_(self._clusters(values, _COMPONENTS, values.shape[1]))

    def _unpack(self, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the components' means, variances and log weights."""
        mean, log_width, logit = table.tensor_split([self._size, 2 * self._size], dim=1)
        variance = torch.where(self.learned, self._least**2 + (2 * log_width).exp(), 1)
        return mean * self.learned, variance, logit.log_softmax(0)

    def _coefficients(self, table: Tensor) -> Tensor:
        """Return each component's log-density, as coefficients of ``_features``."""
        mean, variance, log_weight = self._unpack(table)
        constant = log_weight - (variance.log() + mean**2 / variance).sum(1, True) / 2
        constant = constant + math.log(1 / _BROAD_SHARE - 1)
        learned = torch.cat([-0.5 / variance, mean / variance, constant], dim=1)
        broad = table.new_zeros(1, table.shape[1])
        broad[:, : self._size] = -0.5
        return torch.cat([broad, learned])

    def _features(self, free: Tensor, brightness: Tensor) -> Tensor:
        """Return the Gaussians' sufficient statistics."""
        values = self._standardise(free, brightness)
        return torch.cat([values * values, values, torch.ones_like(free[:, :1])], dim=1)

    def log_prob(self, free: Tensor, brightness: Tensor) -> Tensor:
        """Return the log-density of (draws, parameters, voxels), less a constant."""
        coefficients = self._coefficients(self.table)
        size = 2 * chunk_elements(free.device) // (len(coefficients) * free.shape[-1])
        log_probs = []
        for part in free.split(max(1, size)):
            features = self._features(part, brightness)
            terms = torch.bmm(coefficients.expand(len(part), -1, -1), features)
            peak = terms.detach().amax(1, keepdim=True)
            log_probs.append(decay(terms.sub_(peak)).sum(1).log() + peak[:, 0])
        return torch.cat(log_probs)

    def adapt(self, batches: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Maximise the evidence of some voxels.

        Each batch holds draws of their free numbers (draws, parameters, voxels), their
        brightness, and the draws' log-likelihood less their log-density.
        """
        chunks, strays = [], []
        for free, brightness, log_weights in batches:
            peak = (log_weights + self.log_prob(free, brightness)).amax(0)
            size = 4 * chunk_elements(free.device) // (len(free) * _COMPONENTS)
            features = self._features(free, brightness).transpose(0, 1).split(size, -1)
            offsets = (log_weights - peak).split(size, -1)
            for part, offset in zip(features, offsets, strict=True):
                chunks.append((part.flatten(1), offset.contiguous()))
                strays.append(self._strays(*chunks[-1]))
        voxels = sum(offset.shape[1] for _, offset in chunks)
        self._add_components(torch.cat(strays, dim=1), voxels)
        start = self.table.detach()
        unit = self._step_sizes(voxels)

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
        # Rare tissue gets the benefit of the doubt, or its noisiest voxels would pass
        # for common tissue and bias its mean.
        log_weight = self._unpack(self.table)[2][:, 0]
        self.table[:, -1] = log_weight + (math.log(_COMMON) - log_weight).clamp_min(0) / 2

    def _strays(self, features: Tensor, log_weights: Tensor) -> Tensor:
        """Return the standardised means of voxels that the broad Gaussian explains."""
        shares, _ = _responsibilities(
            self._coefficients(self.table), features, log_weights
        )
        values = features[self._size : -1].view(-1, *log_weights.shape)
        return (values * shares.sum(0)).sum(1)[:, shares[0].sum(0) > 0.5]

    def _add_components(self, strays: Tensor, voxels: int) -> None:
        """Give components to tissue that was too rare for training to notice."""
        count = min(_ADDED_COMPONENTS, strays.shape[1] // _LEAST_STRAYS)
        if count:
            table = torch.cat([self.table[:, :-1], self._unpack(self.table)[2]], dim=1)
            self.table.data = torch.cat([table, self._clusters(strays, count, voxels)])

    def _step_sizes(self, voxels: int) -> Tensor:
        """Return roughly each entry's standard error, to condition the search."""
        _, variance, log_weight = self._unpack(self.table)
        others = variance.new_ones(len(variance), self._size + 1)
        information = torch.cat([1 / variance, others], dim=1) * log_weight.exp()
        return (voxels * information + _STIFFNESS).rsqrt()


def _responsibilities(
    coefficients: Tensor, features: Tensor, log_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return shares of (components, draws, voxels), and each voxel's evidence."""
    terms = decay((coefficients @ features).view(-1, *log_weights.shape).add_(log_weights))
    evidence = terms.sum((0, 1))
    return terms.div_(evidence), evidence


def _evidence(
    coefficients: Tensor, chunks: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the voxels' summed log-evidence, and its gradient in the coefficients."""
    total = coefficients.new_zeros(())
    moments = torch.zeros_like(coefficients)
    for features, log_weights in chunks:
        shares, evidence = _responsibilities(coefficients, features, log_weights)
        total = total + evidence.log().sum()
        moments += shares.flatten(1) @ features.T
    return total, moments
