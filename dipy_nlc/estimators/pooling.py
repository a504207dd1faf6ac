"""Sums of linearised likelihoods over each voxel's neighbours, at three scales.

Each level adds 26 neighbours at twice the stride, and each of those brings its own sum
from the level before. So the window doubles, and never reaches back to the voxel.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal, times

LEVELS = 3
REACH = 2**LEVELS - 1
_ALIKE = 0.05  # standard values that differ by less are the same tissue


class Lattice:
    """Where some voxels lie, and which are each one's neighbours.

    Parameters
    ----------
    places : Tensor of int, shape (3, voxels)
        Their indices in the image.
    sources : Tensor of bool, shape (voxels,)
        Those that serve as neighbours.
    pixel : sequence of 3 ints
        How many voxels apart the noise is independent. Nearer ones are passed over.
    """

    def __init__(self, places: Tensor, sources: Tensor, pixel: tuple[int, ...]) -> None:
        steps, count = places.new_tensor(pixel), places.shape[1]
        margin = steps * 2 ** (LEVELS - 1)
        places = places.T - places.amin(1)
        extent = places.amax(0) + 1
        extent[0].clamp_(min=2)  # even a lone voxel needs places for neighbours
        margin = margin * (extent > 1)
        shape = (extent + 2 * margin).tolist()
        strides = places.new_tensor([shape[1] * shape[2], shape[2], 1])
        axes = [(-1, 0, 1) if size > 1 else (0,) for size in extent.tolist()]
        offsets = places.new_tensor([step for step in product(*axes) if any(step)])
        self.axes = offsets.abs().float()
        self._offsets = (offsets * steps * strides).sum(1)
        self._flat = ((places + margin) * strides).sum(1)
        size = shape[0] * shape[1] * shape[2]
        self._grid = torch.full((size,), count, dtype=torch.int32, device=places.device)
        self._grid[self._flat[sources]] = sources.nonzero()[:, 0].int()

    def __len__(self) -> int:
        return len(self._flat)

    def neighbours(self, level: int, index: Tensor | slice) -> Tensor:
        """Return (voxels, neighbours), in which ``len(self)`` stands for none."""
        return self._grid.take(self._flat[index, None] + self._offsets * 2**level)


def as_columns(*parts: Tensor) -> Tensor:
    """Return tensors (..., voxels) as a column for each voxel, and a last of 0."""
    columns = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
    # A voxel that has overflowed must not pass that on.
    return nn.functional.pad(columns.nan_to_num(0, 0, 0), (0, 1))


def as_rows(*parts: Tensor) -> Tensor:
    """Return ``as_columns`` transposed, which is quicker to sum over neighbours."""
    return as_columns(*parts).T.contiguous()


def solve(sums: Tensor, centre: Tensor, spread: float = 1) -> tuple[Tensor, Tensor]:
    """Return the fit and its variances, from rows of summed information and vector.

    A Gaussian around ``centre``, of shape (size, 1), holds what they leave open.
    """
    size, columns = len(centre), sums.T.contiguous()
    stiffness = torch.full_like(centre, spread**-2)
    information = columns[: size**2].view(size, size, -1) + diagonal(stiffness)
    vector = columns[size**2 : size**2 + size] + stiffness * centre
    with torch.no_grad():
        covariance = Gaussian(vector, cholesky(information)).covariance()
        fit = times(covariance, vector)
    if sums.requires_grad:  # a step of no length, which carries the derivative
        fit = fit + times(covariance, vector - times(information, fit))
    return fit, covariance.diagonal().T


@dataclass(frozen=True)
class Level:
    """What each voxel offers to its neighbours at one stride, and how alike they are.

    Attributes
    ----------
    number : int
    rows : Tensor, shape (voxels + 1, columns)
        What is summed.
    own, theirs : Tensor, shape (1 + 2 * size, voxels + 1)
        The log amplitude, a fit and its variances: of each voxel as the centre, and as
        a neighbour.
    """

    number: int
    rows: Tensor
    own: Tensor
    theirs: Tensor

    def weights(
        self, lattice: Lattice, kernel: Tensor, index: Tensor | slice
    ) -> tuple[Tensor, Tensor]:
        """Return the neighbours and their weights, as (voxels, neighbours).

        ``kernel`` holds the penalties on a step along each axis, on the squared
        difference in log amplitude, and on that between the fits in their errors.
        """
        neighbours = lattice.neighbours(self.number, index)
        flat, own, size = (
            neighbours.flatten(),
            self.own[:, index, None],
            len(self.own) // 2,
        )
        theirs = [row.index_select(0, flat).view_as(neighbours) for row in self.theirs]
        distance = lattice.axes @ kernel[:3] + kernel[3] * (theirs[0] - own[0]) ** 2
        if size:
            gaps = sum(
                (theirs[k] - own[k]).square_()
                / (theirs[k + size] + (own[k + size] + _ALIKE**2))
                for k in range(1, size + 1)
            )
            distance = distance + kernel[4] * gaps
        return neighbours, (-distance.clamp_max(30)).exp()

    def ring(self, lattice: Lattice, kernel: Tensor, index: Tensor | slice) -> Tensor:
        """Return the weighted sum of the neighbours' rows, as (voxels, columns)."""
        neighbours, weights = self.weights(lattice, kernel, index)
        return nn.functional.embedding_bag(
            neighbours, self.rows, per_sample_weights=weights, mode="sum"
        )
