"""One round of linearising and pooling, and what the pools predict of each voxel."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from dipy_nlc.backend.batches import PerVoxel, in_batches
from dipy_nlc.backend.compiler import fused
from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal, inverse, times
from dipy_nlc.estimators.lattice import LEVELS, Lattice, Level, as_columns, solve
from dipy_nlc.estimators.linearised import Linearised, Posteriors
from dipy_nlc.estimators.local_prior import Mixture, NeighbourNetwork
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.standard import StandardScale

# On the standard scale:
TEXTURE = 0.15  # the spread within a tissue, which caps one voxel's say
_LINEAR = 0.1  # how far a linearisation holds


@fused
def linearise(
    scale: StandardScale, voxels: Voxels, params: Tensor
) -> tuple[Linearised, Tensor]:
    """Return the linearised voxels, and the log of each fitted curve's length.

    Unlike that of the mean signal, the noise of this amplitude says nothing of the
    parameters.
    """
    found = Linearised.at(scale, voxels, params)
    signal = scale.equation.signal(params) / params[0]
    precision = (voxels.sigma**-2).expand_as(signal)
    power = (precision * signal**2).sum(0) / precision.sum(0)
    return found, as_columns(power.log() / 2 + found.log_S0 + voxels.brightness)


@fused
def _offer(voxels: Linearised) -> Tensor:
    information, score = voxels.capped(TEXTURE)
    vector = score + times(information, voxels.point)
    return as_columns(information, vector, torch.ones_like(voxels.log_S0))


@fused
def _guide(sums: Tensor, amplitude: Tensor, centre: Tensor) -> Tensor:
    return as_columns(amplitude, *solve(sums, centre))


@dataclass(frozen=True)
class Pools(PerVoxel):
    """Linearised voxels, and their sums over neighbours, without the voxel itself.

    Attributes
    ----------
    voxels : Linearised
    centre : Tensor, shape (size, 1)
        The standard values that empty sums stand for.
    sums : list of Tensor, shape (columns, voxels)
        Up to each level: the information, the vector and the count.
    guides : list of Tensor
        Each voxel's own at each level. The first is its amplitude.
    """

    voxels: Linearised
    centre: Tensor
    sums: list[Tensor]
    guides: list[Tensor]

    def fits(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return what a ``NeighbourNetwork`` sees: the fits, errors and counts."""
        sums = torch.stack(self.sums, dim=1)
        fits, variances = solve(sums, self.centre[..., None])
        return fits.transpose(0, 1), variances.sqrt().transpose(0, 1), sums[-1].detach()


def pool(
    scale: StandardScale,
    voxels: Voxels,
    params: Tensor,
    lattice: Lattice,
    kernel: Tensor,
    centre: Tensor,
) -> tuple[Pools, list[Level]]:
    """Linearise at these parameters, and sum over neighbours, level by level."""

    def offers(voxels: Voxels, params: Tensor) -> tuple[Linearised, Tensor, Tensor]:
        found, amplitude = linearise(scale, voxels, params)
        return found, amplitude, _offer(found)

    def widen(
        number: int, cells: Tensor, own: Tensor, before: list[Tensor], offer: Tensor
    ) -> list[Tensor]:
        """Return the sums and, for the next level, the offer and the two guides."""
        total = sum(before, levels[number].ring(kernel[number], cells, own))
        if number + 1 == LEVELS:
            return [total]
        whole = offer + total
        return [total, whole, *(_guide(x, own[:1], centre) for x in (whole, total))]

    found, amplitude, offer = in_batches(
        offers, voxels, params, values=len(voxels.signals)
    )
    levels, guides = [Level(lattice, 0, offer, amplitude)], [amplitude]
    sums: list[Tensor] = []
    for number in range(LEVELS):
        own = lattice.cells, guides[-1], sums[-1:], offer
        total, *more = in_batches(
            partial(widen, number), *own, values=len(lattice.offsets)
        )
        sums.append(total)
        if more:
            levels.append(Level(lattice, number + 1, more[0], more[1]))
            guides.append(more[2])
    return Pools(found, centre, sums, guides), levels


@fused
def predict(
    network: NeighbourNetwork, pools: Pools, others: Posteriors
) -> tuple[Mixture, Posteriors]:
    """Return the prior and the linearised posterior, given those under the others."""
    mixture = network(*pools.fits())
    own = pools.voxels.under(mixture.mean, mixture.std)
    return mixture, own.and_also(others).mixed(mixture.all_log_weights())


@fused
def next_point(
    scale: StandardScale, voxels: Linearised, mixture: Mixture, found: Posteriors
) -> Tensor:
    """Return where to linearise next: at the prior's centre, if that is near.

    A point that followed the voxel's own noise would bias the sums.
    """
    centre = mixture.centre()
    rest = nn.functional.softshrink(found.mean[:, 0] - centre, _LINEAR)
    return voxels.params(scale, centre + rest)


@fused
def unconstrained(
    scale: StandardScale, voxels: Linearised, found: Posteriors
) -> Gaussian:
    """Return a linearised posterior in the unconstrained parameters."""
    mean, covariance = found.mean[:, 0], found.covariance[:, :, 0]
    std = covariance.diagonal().T.sqrt()
    # The middle of the part within the bounds, where a sigmoid still has a slope.
    ends = [scale.values(scale.params(voxels.log_S0, mean + x)) for x in (std, -std)]
    params = voxels.params(scale, (ends[0] + ends[1]) / 2)
    stretch = scale.stretch(params)
    coupling = torch.cat([torch.ones_like(voxels.log_S0), voxels.coupling * stretch])
    own = inverse(covariance)[0] * stretch * stretch[:, None]
    precision = (
        voxels.S0_information * coupling * coupling[:, None]
        + nn.functional.pad(own, (0, 0, 1, 0, 1, 0))
        + diagonal(0.5 / scale.equation.width**2)
    )
    return Gaussian(scale.equation.unconstrain(params), cholesky(precision))
