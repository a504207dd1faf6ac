"""Training the neighbours' network on each voxel's evidence under its own prior.

In all of these, ``others`` is the log-evidence under the scan-wide and the broad prior,
and ``batches`` the (steps, size) numbers of the voxels to learn from.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from dipy_nlc.backend.batches import select
from dipy_nlc.estimators.adam import minimise
from dipy_nlc.estimators.lattice import Lattice, Level
from dipy_nlc.estimators.linearised import Linearised
from dipy_nlc.estimators.local_prior import Mixture, NeighbourNetwork
from dipy_nlc.estimators.pools import Pools


def _loss(mixture: Mixture, voxels: Linearised, others: Tensor) -> Tensor:
    """Return less the expected log prior, which has the evidence's gradient."""
    mean, std, log_weights = mixture.mean, mixture.std, mixture.all_log_weights()
    with torch.no_grad():
        own = voxels.under(mean, std)
        shares = (torch.cat([own.evidence, others]) + log_weights).softmax(0)
        variance = own.covariance.diagonal().permute(2, 0, 1)
    misfit = (((own.mean - mean) ** 2 + variance) / (2 * std**2) + std.log()).sum(0)
    return (
        (shares[: len(misfit)] * misfit).sum(0) - (shares * log_weights).sum(0)
    ).mean()


def train_layers(
    network: NeighbourNetwork, pools: Pools, others: Tensor, batches: Tensor
) -> None:
    """Train the layers alone, on these pools."""
    fits = pools.fits()
    everything = (*fits, network.inputs(*fits), pools.voxels, others)

    def loss_at(step: int) -> Tensor:
        means, errors, _, inputs, voxels, evidence = select(everything, batches[step])
        return _loss(network.mixture(means, errors, inputs), voxels, evidence)

    layers = [*network.weights, *network.biases]
    minimise(layers, loss_at, len(batches), progress=False)


def train_with_kernel(
    network: NeighbourNetwork,
    pools: Pools,
    others: Tensor,
    batches: Tensor,
    levels: list[Level],
    lattice: Lattice,
) -> None:
    """Train the kernel too, for which each step must pool its voxels anew."""
    everything = replace(pools, sums=[]), others, lattice.cells

    def loss_at(step: int) -> Tensor:
        batch, evidence, cells = select(everything, batches[step])
        each = zip(levels, network.kernel(), batch.guides, strict=True)
        rings = (level.ring(kernel, cells, own) for level, kernel, own in each)
        fits = replace(batch, sums=list(accumulate(rings))).fits()
        return _loss(network(*fits), batch.voxels, evidence)

    minimise(list(network.parameters()), loss_at, len(batches), progress=False)
