"""The posterior of each voxel of an image, under a prior learned from its neighbours.

Rounds of linearising, pooling and predicting lead to a smooth estimate and a prior. The
posterior under that prior is exact. A last step gives back what the prior took.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dipy_nlc.backend.batches import in_batches, select
from dipy_nlc.backend.compiler import fused
from dipy_nlc.estimators.estimator import Estimate, Estimator
from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.give_back import give_back
from dipy_nlc.estimators.lattice import Lattice, Level, as_columns
from dipy_nlc.estimators.linearised import Posteriors
from dipy_nlc.estimators.local_prior import (
    LocalPrior,
    Mixture,
    NeighbourNetwork,
    under_scan_prior,
)
from dipy_nlc.estimators.local_training import train_layers, train_with_kernel
from dipy_nlc.estimators.pools import Pools, next_point, pool, predict, unconstrained
from dipy_nlc.estimators.posterior import posterior
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.estimators.scatter import Weighed
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.models.standard import StandardScale

# The most steps in each round of training, and whether they move the kernel too.
_LESSONS = ((30, True), (40, True), (160, False))
_FIRST_ROUNDS = 2  # after one, the start's bias still shows in organ means
_BATCH = 1024
_VOXELS_FOR_ALL_STEPS = 15_000  # fewer voxels have less to teach, as their root
_SHARING = 12  # how many neighbours share a voxel's motion
_PREDICTION_VALUES = 32


class Neighbourhood:
    """Weighed voxels in their places, and the estimator whose prior is scan-wide."""

    def __init__(
        self, estimator: Estimator, weighed: Weighed, lattice: Lattice
    ) -> None:
        assert isinstance(estimator.equation, ScalarEquation)
        assert estimator.prior is not None
        self._weighed, self._voxels, self._lattice = weighed, weighed.voxels, lattice
        self._equation, self._prior = estimator.equation, estimator.prior
        self._scale = StandardScale(estimator.equation)
        self._proposals = estimator.proposals(weighed.voxels, weighed.fit)
        mean, _, log_weight = self._prior.components()
        typical = (mean * log_weight.exp()).sum(0)[:, None]
        self._centre = self._scale.values(
            self._equation.constrain(
                self._equation.centre + self._equation.width * typical
            )
        )

    def _start(self) -> Tensor:
        """Return the first network's guess, which is far smoother than the optimum."""
        return self._equation.constrain(self._proposals[0].mean)

    def _pool(
        self, network: NeighbourNetwork, params: Tensor
    ) -> tuple[Pools, list[Level]]:
        return pool(
            self._scale,
            self._voxels,
            params,
            self._lattice,
            network.kernel(),
            self._centre,
        )

    def _predict(
        self, network: NeighbourNetwork, pools: Pools, brightness: Tensor
    ) -> tuple[Mixture, Posteriors, Tensor]:
        """Return a batch's prior, linearised posterior and density of the amplitude."""
        others, amplitude = under_scan_prior(
            self._prior, self._scale, pools.voxels, brightness
        )
        return *predict(network, pools, others), amplitude

    def _next(self, network: NeighbourNetwork, pools: Pools) -> Tensor:
        def point(pools: Pools, brightness: Tensor) -> Tensor:
            mixture, found, _ = self._predict(network, pools, brightness)
            return next_point(self._scale, pools.voxels, mixture, found)

        own = replace(pools, guides=[]), self._voxels.brightness
        return in_batches(point, *own, values=_PREDICTION_VALUES)

    def learn(
        self, network: NeighbourNetwork, seed: int
    ) -> tuple[NeighbourNetwork, float]:
        """Return the network trained on each voxel's evidence under its own prior.

        The second result is the share of the voxels' prior that stays scan-wide.
        """
        network, count = copy.deepcopy(network), len(self._voxels)
        generator = torch.Generator().manual_seed(seed)
        pools, _ = self._pool(network, self._start())
        for most, with_kernel in _LESSONS:
            params = self._next(network, pools)
            pools, levels = self._pool(network, params)
            steps = math.ceil(most * min(1, count / _VOXELS_FOR_ALL_STEPS) ** 0.5)
            batches = torch.randint(count, (steps, _BATCH), generator=generator)
            others = in_batches(
                lambda *own: (
                    under_scan_prior(self._prior, self._scale, *own)[0].evidence
                ),
                pools.voxels,
                self._voxels.brightness,
                values=_PREDICTION_VALUES,
            )
            batches = batches.to(others.device)
            if with_kernel:
                train_with_kernel(
                    network, pools, others, batches, levels, self._lattice
                )
            else:
                train_layers(network, pools, others, batches)
        local = network(*pools.fits()).log_weights[:-1].exp().sum(0)
        trust = self._trust(params, pools.guides[0], network.kernel()[0])
        return network, 1 - (trust * local).mean().item()

    def estimate(
        self,
        network: NeighbourNetwork,
        tissue: Tensor,
        wanted: Tensor,
        advance: Callable[[float], object],
    ) -> Estimate:
        """Return the results of the voxels whose numbers are ``wanted``.

        ``tissue`` marks what is not air, and ``advance`` is told each share done.
        """
        params = self._start()
        for _ in range(_FIRST_ROUNDS):
            params = self._next(network, self._pool(network, params)[0])
            advance(0.35 / _FIRST_ROUNDS)
        prior, guess, amplitude = self._local_prior(network, params)
        advance(0.2)
        proposals = [guess.widened(1.15), *self._proposals]
        mean, std = posterior(self._equation, self._voxels, prior, proposals, tissue)
        advance(0.3)
        given = mean, std, amplitude, prior.trust
        params = give_back(
            self._scale, self._voxels, *given, self._lattice, network.kernel()
        )
        voxels, marks, tissue, params, std = select(
            (
                self._voxels,
                self._weighed.marks,
                tissue,
                params,
                torch.hypot(std, params - mean),
            ),
            wanted,
        )
        own = self._equation, params, voxels.brightness
        unusual = in_batches(_is_unusual, self._prior, *own, values=len(params))
        marks = torch.cat([marks, (unusual & tissue)[None]])
        advance(0.15)
        return Estimate.at(
            self._equation, voxels, marks, params, std, is_posterior=True
        )

    def _local_prior(
        self, network: NeighbourNetwork, params: Tensor
    ) -> tuple[LocalPrior, Gaussian, Tensor]:
        """Return the last round's prior, guess at the posterior and amplitude."""

        def last(pools: Pools, brightness: Tensor) -> tuple[Mixture, Tensor, Gaussian]:
            mixture, found, density = self._predict(network, pools, brightness)
            return mixture, density, unconstrained(self._scale, pools.voxels, found)

        pools, _ = self._pool(network, params)
        own, amplitude = (
            (replace(pools, guides=[]), self._voxels.brightness),
            pools.guides[0],
        )
        mixture, density, guess = in_batches(last, *own, values=_PREDICTION_VALUES)
        trust = self._trust(params, amplitude, network.kernel()[0])
        return (
            LocalPrior(self._prior, self._scale, mixture, density, trust),
            guess,
            amplitude,
        )

    def _trust(self, params: Tensor, amplitude: Tensor, kernel: Tensor) -> Tensor:
        """Return the share of the neighbours' say that is not their common motion."""
        lattice, weights = self._lattice, self._voxels.weights
        offer = in_batches(
            _scattered, self._equation, weights, params, values=len(weights)
        )
        level = Level(lattice, 0, offer, amplitude)
        total, count = offer + in_batches(
            level.ring, kernel, lattice.cells, amplitude, values=len(lattice.offsets)
        )
        return 1 / (1 + _SHARING * total / count)


@fused
def _scattered(equation: ScalarEquation, weights: Tensor, params: Tensor) -> Tensor:
    """Return the share of each voxel's say that its scatter takes, and a count of 1."""
    power = equation.signal(params) ** 2
    share = 1 - (weights * power).sum(0) / power.sum(0)
    return as_columns(share, torch.ones_like(share))


@fused
def _is_unusual(
    prior: TissuePrior, equation: ScalarEquation, params: Tensor, brightness: Tensor
) -> Tensor:
    return prior.is_unusual(equation.unconstrain(params), brightness)
