"""The self-supervised autoencoder."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.mle import Estimate, MaximumLikelihood
from dipy_nlc.estimators.network import Network
from dipy_nlc.estimators.scatter import Weighed
from dipy_nlc.estimators.training import train
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.physics.equation import SignalEquation

_NOISE_POOL = 30_011  # a prime, so that a voxel meets new draws at each visit
_TRAINING_DRAWS = 8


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
        count, size = len(voxels), min(self.batch_size, 4 * len(voxels))
        steps = min(self.steps, 100 + count // 4)
        # Shuffled once, with its start repeated at its end, a batch is a mere slice.
        order = torch.randperm(count, generator=generator)
        voxels = voxels[order[torch.arange(count + size) % count].to(self.device)]
        shape = (_TRAINING_DRAWS, len(self.equation.centre), _NOISE_POOL + size)
        normal = torch.randn(shape, generator=generator, dtype=torch.float32)
        normal = normal.to(self.device)
        inputs = self.network.standardise(voxels)
        emphasis = self._emphasis(voxels)

        def loss_at(step: int) -> Tensor:
            batch = slice(step * size % count, step * size % count + size)
            noise = normal[..., step * size % _NOISE_POOL :][..., :size]
            loss = self._loss(voxels[batch], inputs[:, batch], noise)
            return (loss * emphasis[batch]).mean()

        history = train(list(self.parameters()), loss_at, steps, progress=progress)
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
        return torch.where(losses[0] <= losses[1], starts[0], starts[1])

    def raw_estimate(self, voxels: Voxels) -> Estimate:
        """Return the network's own output, with nothing done to it."""
        free = self._output(voxels)
        weighed = Weighed.plainly(voxels, Gaussian(free, free))
        return self._describe(weighed, self.equation.constrain(free))
