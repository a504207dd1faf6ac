"""The three estimators. Each fits any signal equation."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.network import Network
from dipy_nlc.estimators.posterior import draw, posterior
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.scoring import (
    BROAD_POSTERIOR,
    LIKELIHOOD,
    fisher_std,
    optimise,
)
from dipy_nlc.estimators.training import train
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.physics.equation import SignalEquation

LEAST_VOXELS_FOR_PRIOR = 500
_PLACEMENT_VOXELS = 10_000
_TRAINING_DRAWS = 8
_ADAPTATION_DRAWS = (12, 4)


@dataclass(frozen=True)
class Estimate:
    """Results for a batch, with voxels on the last axis and S0 in the batch's units."""

    params: Tensor
    std: Tensor
    at_bound: Tensor
    undetermined: Tensor
    scattered: Tensor
    corrupt: Tensor
    residual: Tensor
    pull: Tensor  # the standardised residual, along the ways a signal can change


class MaximumLikelihood(nn.Module):
    """Fisher scoring of every voxel on its own, from the best point of a grid.

    Parameters
    ----------
    equation : SignalEquation
        What to fit.
    """

    objective = LIKELIHOOD
    _changes: Tensor

    def __init__(self, equation: SignalEquation) -> None:
        super().__init__()
        self.equation = equation
        _, jacobian = equation.linearise(equation.constrain(equation.centre))
        changes = torch.linalg.qr(jacobian[..., 0].T).Q.T
        self.register_buffer("_changes", changes, persistent=False)

    @property
    def device(self) -> torch.device:
        """Where the estimator computes."""
        return self.equation.centre.device

    def _start(self, voxels: Voxels) -> Tensor:
        return self.equation.guess(voxels.without_floor())

    @torch.no_grad()
    def weigh(self, voxels: Voxels, scatter: Scatter | None) -> Weighed:
        """Fit the voxels, and allow for their scatter unless that is None."""
        fit = optimise(self.equation, voxels, self._start(voxels), self.objective)
        if scatter is None:
            return _unweighed(voxels, fit)
        return scatter.weigh(self.equation, voxels, fit, self.objective)

    def estimate(
        self, voxels: Voxels, scatter: Scatter | None, tissue: Tensor
    ) -> Estimate:
        """Return the results for a batch, in which ``tissue`` marks what is not air."""
        weighed = self.weigh(voxels, scatter)
        return self._describe(weighed, self.equation.constrain(weighed.fit.mean))

    def _describe(
        self, weighed: Weighed, params: Tensor, std: Tensor | None = None, signal: Tensor | None = None
    ) -> Estimate:
        equation, voxels = self.equation, weighed.voxels
        data_std = fisher_std(equation, voxels, params)
        expected, variance = voxels.moments(equation.signal(params))
        residuals = voxels.signals - expected
        pulls = residuals if signal is None else voxels.signals - voxels.moments(signal)[0]
        return Estimate(
            params=params,
            std=data_std if std is None else std,
            at_bound=equation.at_bound(params),
            undetermined=equation.undetermined(params, data_std),
            scattered=weighed.scattered,
            corrupt=weighed.corrupt,
            residual=(residuals**2).mean(0).sqrt(),
            pull=self._changes @ (pulls * (voxels.weights / variance).sqrt()),
        )


def _unweighed(voxels: Voxels, fit: Gaussian) -> Weighed:
    never = torch.zeros_like(voxels.signals[0], dtype=torch.bool)
    return Weighed(voxels, fit, never, never)


class Autoencoder(MaximumLikelihood):
    """A network trained to predict the signals that it is given, through the equation.

    Scoring then finishes each voxel, since at high SNR the network's own error exceeds
    the noise.

    Parameters
    ----------
    equation : SignalEquation
        What to fit.
    groups : ndarray of int, shape (volumes,)
        Which volumes are repeats; see ``Network``.
    seed : int
        For the first weights and the batches.
    """

    spread: ClassVar[bool] = False
    steps: ClassVar[int] = 1200
    batch_size: ClassVar[int] = 512

    def __init__(
        self, equation: SignalEquation, groups: NDArray[np.intp], seed: int
    ) -> None:
        super().__init__(equation)
        self.seed = seed
        self.network = Network(groups, equation.centre, spread=self.spread, seed=seed)

    def learn(self, voxels: Voxels, *, progress: bool) -> Tensor:
        """Train on some voxels, and return the loss per sample at each step."""
        generator = torch.Generator().manual_seed(self.seed)
        steps = min(self.steps, 100 + len(voxels) // 4)
        size = min(self.batch_size, 4 * len(voxels))
        device = voxels.signals.device
        batches = torch.randint(len(voxels), (steps, size), generator=generator)
        shape = (_TRAINING_DRAWS, len(self.equation.centre), len(voxels))
        normal = torch.randn(shape, generator=generator, dtype=torch.float32).to(device)
        inputs = self.network.standardise(voxels)
        emphasis = self._emphasis(voxels)

        def loss_of(batch: Tensor) -> Tensor:
            loss = self._loss(
                voxels[batch], inputs[:, batch], normal[..., batch.flip(0)]
            )
            return (loss * emphasis[batch]).mean()

        parameters = list(self.parameters())
        history = train(parameters, loss_of, batches.to(device), progress=progress)
        return history / len(voxels.signals)

    @staticmethod
    def _emphasis(voxels: Voxels) -> Tensor:
        """Keep the voxels of highest SNR, whose loss is steepest, from taking over."""
        precision = (voxels.weights / voxels.sigma**2).mean(0)
        return (4 * precision.sort().values[len(voxels) // 2] / precision).clamp_max(1)

    def _loss(self, voxels: Voxels, inputs: Tensor, normal: Tensor) -> Tensor:
        params = self.equation.constrain(self.network(inputs))
        return voxels.loss(self.equation.signal(params))

    def _output(self, voxels: Voxels) -> Tensor:
        return self.network(self.network.inputs(voxels))[: len(self.equation.centre)]

    def _start(self, voxels: Voxels) -> Tensor:
        """Return the network's output, or the grid's point where that fits better."""
        equation = self.equation
        starts = torch.stack(
            [self._output(voxels).clamp(-6, 6), super()._start(voxels)]
        )
        losses = voxels.loss(equation.signal(equation.constrain(starts)))
        return torch.where(losses[0] <= losses[1], *starts)

    def raw_estimate(self, voxels: Voxels) -> Estimate:
        """Return the network's own output, with nothing done to it."""
        free = self._output(voxels)
        weighed = _unweighed(voxels, Gaussian(free, free))
        return self._describe(weighed, self.equation.constrain(free))


class Variational(Autoencoder):
    """An autoencoder that returns a distribution, trained with a prior over tissue."""

    objective = BROAD_POSTERIOR
    spread = True
    steps = 800
    batch_size = 256

    def __init__(
        self, equation: SignalEquation, groups: NDArray[np.intp], seed: int
    ) -> None:
        super().__init__(equation, groups, seed)
        self.prior = TissuePrior(equation)

    def learn(self, voxels: Voxels, *, progress: bool) -> Tensor:
        """Train the network, and the prior if there are enough voxels to teach it."""
        if len(voxels) < LEAST_VOXELS_FOR_PRIOR:
            self.prior.learned[:] = False
        else:
            some = voxels[:: 1 + len(voxels) // _PLACEMENT_VOXELS]
            self.prior.place(self.weigh(some, None).fit.mean, some.brightness)
        return super().learn(voxels, progress=progress)

    def _loss(self, voxels: Voxels, inputs: Tensor, normal: Tensor) -> Tensor:
        """Return the importance-weighted bound on the negative log-evidence."""
        proposal = self.network.gaussian(inputs)
        free = proposal.mean + proposal.offsets(normal)
        loss = voxels.loss(self.equation.signal(self.equation.constrain(free)))
        log_proposal = proposal.log_peak() - 0.5 * (normal * normal).sum(-2)
        log_prior = self.prior.log_prob(free, voxels.brightness)
        return -(log_prior - loss - log_proposal).logsumexp(0)

    def _start(self, voxels: Voxels) -> Tensor:
        return MaximumLikelihood._start(self, voxels)

    def _proposals(self, weighed: Weighed) -> tuple[Gaussian, Gaussian]:
        own = self.network.gaussian(self.network.inputs(weighed.voxels))
        return own.widened(1.15), weighed.fit  # a proposal must cover the tails

    def adapt(self, batches: list[Weighed]) -> None:
        """Fit the prior to these voxels of one scan, from where training left it.

        A prior shared unchanged between scans would shrink their differences.
        """
        if sum(len(batch.voxels) for batch in batches) < LEAST_VOXELS_FOR_PRIOR:
            self.prior.learned[0] = False  # so few do not show the typical brightness
            return
        generator = torch.Generator().manual_seed(0)
        parts = []
        for batch in batches:
            proposals = []
            for q, count in zip(self._proposals(batch), _ADAPTATION_DRAWS, strict=True):
                shape = (count // 2, *q.mean.shape)
                half = torch.randn(shape, generator=generator, dtype=torch.float32)
                proposals.append((q, torch.cat([half, -half]).to(self.device)))
            draws = draw(self.equation, batch.voxels, proposals)
            parts.append((draws.free, batch.voxels.brightness, draws.log_weights))
        self.prior.adapt(parts)

    def estimate(
        self, voxels: Voxels, scatter: Scatter | None, tissue: Tensor
    ) -> Estimate:
        """Return posterior means and standard deviations for a batch."""
        weighed = self.weigh(voxels, scatter)
        proposals = self._proposals(weighed)
        moments = posterior(
            self.equation, weighed.voxels, self.prior, proposals, tissue
        )
        return self._describe(weighed, *moments)
