"""The multilayer perceptron that maps a voxel's signals to its parameters."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.estimators.voxels import Voxels

_HIDDEN = (64, 64, 64)
_OTHER_FEATURES = 4
_LEAST_SPREAD = 0.02


def perceptron(
    sizes: Sequence[int], seed: int, last_scale: float
) -> tuple[nn.ParameterList, nn.ParameterList]:
    """Return the first weights and biases of layers, without the global generator."""
    generator = torch.Generator().manual_seed(seed)
    weights = [
        torch.empty(b, a, dtype=torch.float32).normal_(0, a**-0.5, generator=generator)
        for a, b in pairwise(sizes)
    ]
    weights[-1] *= last_scale
    biases = [weight.new_zeros(len(weight), 1) for weight in weights]
    return nn.ParameterList(weights), nn.ParameterList(biases)


def run_perceptron(weights: nn.Module, biases: nn.Module, values: Tensor) -> Tensor:
    """Return the (outputs, voxels) of SiLU layers and a last, linear one."""
    *hidden, (weight, bias) = zip(
        weights.parameters(), biases.parameters(), strict=True
    )
    for hidden_weight, hidden_bias in hidden:
        values = nn.functional.silu(torch.addmm(hidden_bias, hidden_weight, values))
    return torch.addmm(bias, weight, values)


class Network(nn.Module):
    """Three SiLU layers that return unconstrained values, or a Gaussian over them.

    Parameters
    ----------
    groups : ndarray of int, shape (volumes,)
        Equal for repeats of one measurement, and rising with b. Repeats enter as their
        mean, so that their order is immaterial.
    centre : Tensor, shape (parameters, 1)
        The unconstrained values that the untrained network returns.
    spread : bool
        Whether it also returns a covariance.
    seed : int
        For the first weights.
    """

    _members: Tensor
    _placement: Tensor
    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self, groups: NDArray[np.intp], centre: Tensor, *, spread: bool, seed: int
    ) -> None:
        super().__init__()
        members = torch.tensor(
            np.unique(groups)[:, None] == groups, dtype=torch.float32
        )
        self._size = size = len(centre)
        rows, columns = np.tril_indices(size, -1)
        placement = np.eye(size * size, dtype=np.float32)[:, rows * size + columns]
        inputs = len(members) + _OTHER_FEATURES
        outputs = 2 * size + len(rows) if spread else size
        self.register_buffer("_members", members, persistent=False)
        self.register_buffer("_placement", torch.tensor(placement), persistent=False)
        self.register_buffer("input_mean", members.new_zeros(inputs, 1))
        self.register_buffer("input_std", members.new_ones(inputs, 1))
        self.weights, self.biases = perceptron((inputs, *_HIDDEN, outputs), seed, 0.1)
        self.biases[-1].data[:size] = centre.cpu()

    def inputs(self, voxels: Voxels) -> Tensor:
        """Return the signals, their noise at low and high b, floor and brightness."""
        weights = voxels.weights.clamp_min(1e-6)
        signals = self._members @ (voxels.signals * weights) / (self._members @ weights)
        precision = weights / voxels.sigma**2
        middle = len(precision) // 2
        levels = [
            -0.5 * part.mean(0).log() for part in precision.tensor_split([middle])
        ]
        floor = (voxels.sigma * (2 * voxels.n_coils).sqrt()).mean(0)
        features = torch.cat(
            [signals.clamp(-1, 3), torch.stack([*levels, floor]), voxels.brightness]
        )
        return ((features - self.input_mean) / self.input_std).clamp(-10, 10)

    def standardise(self, voxels: Voxels) -> Tensor:
        """Scale the inputs to these voxels, and return theirs."""
        std, mean = torch.std_mean(self.inputs(voxels), 1, keepdim=True, correction=0)
        self.input_mean += mean * self.input_std
        self.input_std = (self.input_std * std).clamp_min(_LEAST_SPREAD)
        return self.inputs(voxels)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (outputs, voxels) of the last layer."""
        return run_perceptron(self.weights, self.biases, inputs)

    def output(self, voxels: Voxels) -> Tensor:
        """Return the voxels' unconstrained parameters."""
        return self(self.inputs(voxels))[: self._size]

    def gaussian(self, inputs: Tensor) -> Gaussian:
        """Return the distribution over each voxel's unconstrained values."""
        size = self._size
        mean, log_scale, shear = self(inputs).tensor_split([size, 2 * size])
        identity = torch.eye(size, device=mean.device, dtype=mean.dtype)[..., None]
        unit = (self._placement @ shear).view(size, size, -1) + identity
        scale = (log_scale + math.log(4)).clamp(-2, 9).exp()
        return Gaussian(mean.clamp(-12, 12), unit * scale[:, None])
