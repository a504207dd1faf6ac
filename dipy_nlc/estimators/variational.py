"""The variational estimator: a distribution per voxel, and a prior over tissue."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dipy_nlc.estimators.adaptation import DrawnVoxels, find_strays, maximise_evidence
from dipy_nlc.estimators.autoencoder import Autoencoder
from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.mle import Estimate, MaximumLikelihood
from dipy_nlc.estimators.posterior import draw, posterior
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.scatter import Scatter, Weighed
from dipy_nlc.estimators.scoring import (
    BROAD_POSTERIOR,
)
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.physics.equation import SignalEquation

LEAST_VOXELS_FOR_PRIOR = 500
_PLACEMENT_VOXELS = 10_000
# From the network's Gaussian and from the Laplace one, to fit the prior to a scan.
_DRAWS = (12, 4)
_STRAY_DRAWS = (16, 48)
_POINT_SETS = 4093


class Variational(Autoencoder):
    """An autoencoder that returns a distribution, trained with a prior over tissue."""

    objective = BROAD_POSTERIOR
    spread = True
    steps = 600
    batch_size = 256

    def __init__(
        self, equation: SignalEquation, groups: NDArray[np.intp], seed: int
    ) -> None:
        super().__init__(equation, groups, seed)
        self.prior = TissuePrior(equation)

    def learn(self, voxels: Voxels, *, progress: bool) -> Tensor:
        """Train the network, and the prior if there are enough voxels to teach it."""
        if len(voxels) < LEAST_VOXELS_FOR_PRIOR:
            self.prior.learned.fill_(False)
        else:
            self._place_prior(voxels)
        return super().learn(voxels, progress=progress)

    def _place_prior(self, voxels: Voxels) -> None:
        some = voxels[:: 1 + len(voxels) // _PLACEMENT_VOXELS]
        self.prior.learned.fill_(True)
        self.prior.place(self.weigh(some, None).fit, some.brightness)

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

    def _proposals(
        self, voxels: Voxels, laplace: Gaussian
    ) -> tuple[Gaussian, Gaussian]:
        own = self.network.gaussian(self.network.inputs(voxels))
        return own.widened(1.15), laplace  # a proposal must cover the tails

    def _draws(
        self, batch: Weighed, index: Tensor, counts: tuple[int, int]
    ) -> DrawnVoxels:
        """Return draws at random points, whose errors average out over voxels."""
        generator = torch.Generator().manual_seed(0)
        voxels, proposals = batch.voxels[index], []
        for q, count in zip(
            self._proposals(voxels, batch.fit[index]), counts, strict=True
        ):
            shape = (count // 2, len(q.mean), _POINT_SETS)
            sets = torch.randn(shape, generator=generator, dtype=torch.float32)
            half = sets.to(self.device)[..., index % _POINT_SETS]
            proposals.append((q, torch.cat([half, -half])))
        draws = draw(self.equation, voxels, proposals)
        return DrawnVoxels(draws.free, voxels.brightness, draws.log_weights)

    def adapt(self, sample: Weighed) -> None:
        """Fit the prior to these voxels of one scan, from where training left it.

        A prior shared unchanged between scans would shrink their differences.
        """
        count = len(sample.voxels)
        if count < LEAST_VOXELS_FOR_PRIOR:
            self.prior.learned.fill_(False)  # too few to show that the prior suits them
            return
        if not self.prior.learned:  # it was trained on too few
            self._place_prior(sample.voxels)
        size = batch_voxels(self.device, len(sample.voxels.signals))
        parts = torch.arange(count, device=self.device).split(size)
        evidence = DrawnVoxels.join(
            [self._draws(sample, part, _DRAWS) for part in parts]
        )
        stray, places = find_strays(self.prior, evidence)
        self.prior.add_components(places, count)
        # The network knows little of rare tissue, which therefore needs more draws.
        index = stray.nonzero()[: count // 10, 0]
        common = torch.ones_like(stray).index_fill(0, index, False)
        rare = [
            self._draws(sample, index[start : start + size], _STRAY_DRAWS)
            for start in range(0, len(index), size)
        ]
        maximise_evidence(self.prior, [evidence[common], *rare])

    def estimate(
        self, voxels: Voxels, scatter: Scatter | None, tissue: Tensor
    ) -> Estimate:
        """Return posterior means and standard deviations for a batch."""
        weighed = self.weigh(voxels, scatter)
        proposals = self._proposals(weighed.voxels, weighed.fit)
        moments = posterior(
            self.equation, weighed.voxels, self.prior, proposals, tissue
        )
        return self._describe(weighed, *moments)
