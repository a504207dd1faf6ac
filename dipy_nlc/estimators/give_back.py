"""Giving back what a prior took, so that local means agree with the data."""

import torch
from torch import Tensor, nn

from dipy_nlc.backend.batches import in_batches
from dipy_nlc.backend.compiler import fused
from dipy_nlc.estimators.lattice import LEVELS, Lattice, Level, as_columns, solve
from dipy_nlc.estimators.linearised import Linearised
from dipy_nlc.estimators.pools import TEXTURE, linearise
from dipy_nlc.estimators.voxels import Voxels
from dipy_nlc.models.standard import StandardScale

_STEPS = 2
_SPREAD = 0.045  # of one step, on the standard scale
_FIT_PENALTY = 0.5


@fused
def _offer(voxels: Linearised, trust: Tensor) -> Tensor:
    return trust * as_columns(*voxels.capped(TEXTURE))


@fused
def _stepped(scale: StandardScale, voxels: Linearised, sums: Tensor) -> Tensor:
    step, _ = solve(sums, torch.zeros_like(voxels.point), _SPREAD)
    return voxels.params(scale, voxels.point + step)


def give_back(
    scale: StandardScale,
    voxels: Voxels,
    params: Tensor,
    std: Tensor,
    amplitude: Tensor,
    trust: Tensor,
    lattice: Lattice,
    kernel: Tensor,
) -> Tensor:
    """Step along the score that is left around each voxel, the voxel included.

    ``params`` and ``std`` are the posterior's, and the rest is that of the pools.
    """
    errors = (std[scale.equation.rows] / scale.slopes(params))[1:]
    guide = as_columns(amplitude, scale.values(params), errors**2)
    kernel = nn.functional.pad(kernel[:, :-1], (0, 0, 0, 1), value=_FIT_PENALTY)

    def offers(
        voxels: Voxels, params: Tensor, trust: Tensor
    ) -> tuple[Linearised, Tensor]:
        found, _ = linearise(scale, voxels, params)
        return found, _offer(found, trust)

    for _ in range(_STEPS):
        found, sums = in_batches(
            offers, voxels, params, trust, values=len(voxels.signals)
        )
        for number in range(LEVELS - 1):
            ring, own = Level(lattice, number, sums, guide).ring, (lattice.cells, guide)
            sums += in_batches(ring, kernel[number], *own, values=len(lattice.offsets))
        params = in_batches(_stepped, scale, found, sums, values=len(sums))
    return params
