"""The posterior of each voxel of an image, under a prior learned from its neighbours.

Rounds of linearising, pooling and predicting lead to a smooth estimate and a prior. The
posterior under that prior is exact. A last step gives back what the prior took.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dipy_nlc.estimators.adam import minimise
from dipy_nlc.estimators.devices import batch_voxels
from dipy_nlc.estimators.estimator import Estimate, Estimator
from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal, times
from dipy_nlc.estimators.linearised import Linearised, Posteriors
from dipy_nlc.estimators.local_prior import (
    LocalPrior,
    Mixture,
    NeighbourNetwork,
    under_scan_prior,
)
from dipy_nlc.estimators.pooling import (
    LEVELS,
    Lattice,
    Level,
    as_columns,
    as_rows,
    solve,
)
from dipy_nlc.estimators.posterior import posterior
from dipy_nlc.estimators.scatter import Weighed
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.models.standard import StandardScale

_ROUNDS = 4
_STEPS, _BATCH, _VOXELS_PER_STEP = 80, 512, 50  # of training, in each round
# On the standard scale:
_TEXTURE = 0.15  # the spread within a tissue, which caps one voxel's say
_LINEAR = 0.1  # how far a linearisation holds
_GIVE_BACK, _GIVE_BACK_STEPS, _GIVE_BACK_FIT = 0.045, 2, 0.5
_SHARING = 12  # how many neighbours share a voxel's motion


@dataclass(frozen=True)
class _Pools:
    """One round's linearised voxels, and their sums over neighbours."""

    voxels: Linearised
    levels: list[Level]
    centre: Tensor
    amplitude: Tensor
    sums: Tensor  # (levels, voxels, columns), without the voxel itself

    def mixture(self, network: NeighbourNetwork, sums: Tensor) -> Mixture:
        """Return the prior that some voxels' sums give."""
        fit, variance = solve(sums.flatten(0, 1), self.centre)
        fits, errors = (
            x.unflatten(1, (LEVELS, -1)).transpose(0, 1) for x in (fit, variance.sqrt())
        )
        return network(fits, errors, sums[..., -1].detach())


class Neighbourhood:
    """Weighed voxels in their places, and the estimator whose prior is scan-wide."""

    def __init__(
        self, estimator: Estimator, weighed: Weighed, lattice: Lattice
    ) -> None:
        assert isinstance(estimator.equation, ScalarEquation)
        assert estimator.prior is not None
        self._estimator, self._weighed, self._lattice = estimator, weighed, lattice
        self._equation, self._prior = estimator.equation, estimator.prior
        self._scale = StandardScale(estimator.equation)
        size = batch_voxels(estimator.device, len(weighed.voxels.signals)) // 2
        count = len(lattice)
        self._parts = [slice(k, min(k + size, count)) for k in range(0, count, size)]

    def _each(self, compute: Callable[[slice], Any], axis: int = -1) -> Any:
        """Compute a tensor, or a sequence of them, in batches that suit the device."""
        results = [compute(part) for part in self._parts]
        if isinstance(results[0], Tensor):
            return torch.cat(results, axis)
        return [torch.cat(parts, axis) for parts in zip(*results, strict=True)]

    def _linearise(self, params: Tensor) -> Linearised:
        voxels = self._weighed.voxels
        return Linearised.join(
            [Linearised.at(self._scale, voxels[k], params[:, k]) for k in self._parts]
        )

    def _start(self, part: slice) -> Tensor:
        """Return the first network's guess, which is far smoother than the optimum."""
        own = self._weighed[part]
        return self._equation.constrain(
            self._estimator.proposals(own.voxels, own.fit)[0].mean
        )

    def _amplitude(self, params: Tensor, log_S0: Tensor, part: slice) -> Tensor:
        """Return the log of the fitted curve's length.

        Unlike that of the mean signal, its noise says nothing of the parameters.
        """
        voxels = self._weighed.voxels[part]
        signal = self._equation.signal(params[:, part]) / params[0, part]
        precision = (voxels.sigma**-2).expand_as(signal)
        power = (precision * signal**2).sum(0) / precision.sum(0)
        return power.log() / 2 + log_S0[:, part] + voxels.brightness

    def _ring(self, level: Level, kernel: Tensor) -> Tensor:
        ring = self._each(lambda part: level.ring(self._lattice, kernel, part), 0)
        return nn.functional.pad(ring, (0, 0, 0, 1))

    def _pool(self, params: Tensor, kernel: Tensor) -> _Pools:
        voxels = self._linearise(params)
        amplitude = self._each(
            lambda part: self._amplitude(params, voxels.log_S0, part)
        )
        information, score = self._each(lambda part: voxels[part].capped(_TEXTURE))
        vector = score + times(information, voxels.point)
        rows = as_rows(information, vector, torch.ones_like(amplitude))
        centre = self._scale.values(self._typical)

        def guide(sums: Tensor) -> Tensor:
            return as_columns(
                amplitude, *self._each(lambda part: solve(sums[part], centre))
            )

        levels = [Level(0, rows, *[as_columns(amplitude)] * 2)]
        sums: list[Tensor] = []
        for number in range(LEVELS):
            sums.append(
                self._ring(levels[-1], kernel[number]) + (sums[-1] if sums else 0)
            )
            if number + 1 < LEVELS:
                whole = rows + sums[-1]
                levels.append(Level(number + 1, whole, guide(sums[-1]), guide(whole)))
        return _Pools(voxels, levels, centre, amplitude, torch.stack(sums))

    @property
    def _typical(self) -> Tensor:
        """The parameters at the scan-wide prior's mean."""
        mean, _, log_weight = self._prior.components()
        mean = (mean * log_weight.exp()).sum(0)[:, None]
        return self._equation.constrain(
            self._equation.centre + self._equation.width * mean
        )

    def _under_scan_prior(
        self, voxels: Linearised, part: slice
    ) -> tuple[Posteriors, Tensor]:
        brightness = self._weighed.voxels.brightness[:, part]
        return under_scan_prior(self._prior, self._scale, voxels[part], brightness)

    def _predict(
        self, network: NeighbourNetwork, pools: _Pools, part: slice
    ) -> tuple[Mixture, Posteriors, Tensor]:
        """Return the prior, the linearised posterior and the amplitude's density."""
        mixture = pools.mixture(network, pools.sums[:, part])
        others, amplitude = self._under_scan_prior(pools.voxels, part)
        own = pools.voxels[part].under(mixture.mean, mixture.std)
        return mixture, own.and_also(others).mixed(mixture.all_log_weights()), amplitude

    def _next(self, network: NeighbourNetwork, pools: _Pools) -> Tensor:
        """Return where to linearise next: at the prior's centre, if that is near.

        A point that followed the voxel's own noise would bias the sums.
        """

        def point(part: slice) -> Tensor:
            mixture, found, _ = self._predict(network, pools, part)
            centre = mixture.centre()
            rest = nn.functional.softshrink(found.mean[:, 0] - centre, _LINEAR)
            return pools.voxels[part].params(self._scale, centre + rest)

        return self._each(point)

    def learn(self, network: NeighbourNetwork, seed: int) -> NeighbourNetwork:
        """Return the network trained on each voxel's evidence under its own prior."""
        network, params = copy.deepcopy(network), self._each(self._start)
        generator, count = torch.Generator().manual_seed(seed), len(self._lattice)
        steps = min(_STEPS, count // _VOXELS_PER_STEP)
        pools = self._pool(params, network.log_kernel.exp())
        for _ in range(_ROUNDS - 1):
            pools = self._pool(self._next(network, pools), network.log_kernel.exp())
            batches = torch.randint(count, (steps, _BATCH), generator=generator)
            self._train(network, pools, batches.to(params.device))
        return network

    def _train(self, network: NeighbourNetwork, pools: _Pools, batches: Tensor) -> None:
        others = self._each(
            lambda k: self._under_scan_prior(pools.voxels, k)[0].evidence
        )

        def loss_at(step: int) -> Tensor:
            index, kernel = batches[step], network.log_kernel.exp()
            rings = [
                x.ring(self._lattice, kernel[x.number], index) for x in pools.levels
            ]
            mean, std, _ = mixture = pools.mixture(
                network, torch.stack(rings).cumsum(0)
            )
            log_weights = mixture.all_log_weights()
            # The evidence has the gradient of the expected log prior, which is cheaper.
            with torch.no_grad():
                own = pools.voxels[index].under(mean, std)
                shares = (
                    torch.cat([own.evidence, others[:, index]]) + log_weights
                ).softmax(0)
                variance = own.covariance.diagonal().permute(2, 0, 1)
            misfit = (
                ((own.mean - mean) ** 2 + variance) / (2 * std**2) + std.log()
            ).sum(0)
            return (
                (shares[: len(misfit)] * misfit).sum(0) - (shares * log_weights).sum(0)
            ).mean()

        minimise(list(network.parameters()), loss_at, len(batches), progress=False)

    def estimates(
        self, network: NeighbourNetwork, tissue: Tensor
    ) -> Iterator[tuple[slice, Estimate]]:
        """Yield the results batch by batch; ``tissue`` marks what is not air."""
        kernel = network.log_kernel.exp()
        params = self._each(self._start)
        for _ in range(_ROUNDS - 2):
            params = self._next(network, self._pool(params, kernel))
        pools = self._pool(params, kernel)
        trust = self._trust(pools.levels[0], params, kernel[0])
        mean, std = self._each(
            lambda k: self._posterior(network, pools, trust, tissue, k)
        )
        params = self._give_back(mean, std, pools.amplitude, trust, kernel)
        std = torch.hypot(std, params - mean)
        for part in self._parts:
            own, found = self._weighed[part], params[:, part]
            unusual = self._prior.is_unusual(
                self._equation.unconstrain(found), own.voxels.brightness
            )
            marks = torch.cat([own.marks, (unusual & tissue[part])[None]])
            yield (
                part,
                Estimate.at(
                    self._equation,
                    own.voxels,
                    marks,
                    found,
                    std[:, part],
                    is_posterior=True,
                ),
            )

    def _trust(self, level: Level, params: Tensor, kernel: Tensor) -> Tensor:
        """Return the share of the neighbours' say that is not their common motion."""

        def scatter(part: slice) -> Tensor:
            power = self._equation.signal(params[:, part]) ** 2
            return 1 - (self._weighed.voxels.weights[:, part] * power).sum(
                0
            ) / power.sum(0)

        share = self._each(scatter)
        rows = as_rows(share, torch.ones_like(share))
        total, count = (rows + self._ring(replace(level, rows=rows), kernel))[:-1].T
        return 1 / (1 + _SHARING * total / count)

    def _posterior(
        self,
        network: NeighbourNetwork,
        pools: _Pools,
        trust: Tensor,
        tissue: Tensor,
        part: slice,
    ) -> list[Tensor]:
        mixture, found, amplitude = self._predict(network, pools, part)
        prior = LocalPrior(self._prior, self._scale, mixture, amplitude, trust[part])
        own = self._weighed[part]
        guess = self._unconstrained(pools.voxels[part], found).widened(1.15)
        proposals = [guess, *self._estimator.proposals(own.voxels, own.fit)]
        return posterior(self._equation, own.voxels, prior, proposals, tissue[part])

    def _unconstrained(self, voxels: Linearised, found: Posteriors) -> Gaussian:
        """Return a linearised posterior in the unconstrained parameters."""
        scale, mean, covariance = (
            self._scale,
            found.mean[:, 0],
            found.covariance[:, :, 0],
        )
        std = covariance.diagonal().T.sqrt()
        # The middle of the part within the bounds, where a sigmoid still has a slope.
        ends = [
            scale.values(scale.params(voxels.log_S0, mean + x)) for x in (std, -std)
        ]
        params = voxels.params(scale, (ends[0] + ends[1]) / 2)
        stretch = scale.stretch(params)
        coupling = torch.cat(
            [torch.ones_like(voxels.log_S0), voxels.coupling * stretch]
        )
        precision = voxels.S0_information * coupling * coupling[:, None]
        inverse = Gaussian(mean, cholesky(covariance)).covariance()
        precision[1:, 1:] += inverse * stretch * stretch[:, None]
        precision += diagonal(0.5 / self._equation.width**2)
        return Gaussian(self._equation.unconstrain(params), cholesky(precision))

    def _give_back(
        self,
        params: Tensor,
        std: Tensor,
        amplitude: Tensor,
        trust: Tensor,
        kernel: Tensor,
    ) -> Tensor:
        """Step along the score that is left around each voxel, the voxel included."""
        errors = (std[self._equation.rows] / self._scale.slopes(params))[1:]
        guide = as_columns(amplitude, self._scale.values(params), errors**2)
        kernel = nn.functional.pad(kernel[:, :-1], (0, 1), value=_GIVE_BACK_FIT)
        still = torch.zeros_like(errors[:, :1])

        def step(params: Tensor) -> Tensor:
            voxels = self._linearise(params)
            capped = self._each(lambda part: voxels[part].capped(_TEXTURE))
            rows = as_rows(*(trust * part for part in capped))
            for number in range(LEVELS - 1):
                rows = rows + self._ring(
                    Level(number, rows, guide, guide), kernel[number]
                )
            point = voxels.point + self._each(
                lambda k: solve(rows[k], still, _GIVE_BACK)[0]
            )
            return self._each(lambda k: voxels[k].params(self._scale, point[:, k]))

        for _ in range(_GIVE_BACK_STEPS):
            params = step(params)
        return params
