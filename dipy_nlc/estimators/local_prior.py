"""The prior that a voxel's neighbours give it, beside the scan-wide one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dipy_nlc.backend.batches import PerVoxel
from dipy_nlc.backend.compiler import fused
from dipy_nlc.estimators.lattice import LEVELS
from dipy_nlc.estimators.linearised import Linearised, Posteriors
from dipy_nlc.estimators.network import perceptron, run_perceptron
from dipy_nlc.estimators.prior import TissuePrior
from dipy_nlc.models.standard import StandardScale

_HIDDEN = (32, 32)
_FIRST_LOG_WIDTHS = (-2.1, -1.3)  # one for each Gaussian
_FIRST_LOGITS = (1.0, 0.0, -1.0)  # of those, and of the scan-wide prior
_LEAST_WIDTH = 0.02
_LOG_BROAD_SHARE = math.log(0.005)
# The kernel's penalties before training: on a step, on amplitude and on the fits.
_STEP, _AMPLITUDE, _FIT = 0.3, 30.0, 0.2


@dataclass(frozen=True)
class Mixture(PerVoxel):
    """Diagonal Gaussians of (size, components, voxels), on the standard scale.

    ``log_weights`` has one more component, the scan-wide prior.
    """

    mean: Tensor
    std: Tensor
    log_weights: Tensor

    def all_log_weights(self) -> Tensor:
        """Return the log weights, followed by that of the broad prior."""
        return nn.functional.pad(self.log_weights, (0, 0, 0, 1), value=_LOG_BROAD_SHARE)

    def centre(self) -> Tensor:
        """Return the mean of the Gaussians, as (size, voxels)."""
        return (self.mean * self.log_weights[:-1].softmax(0)).sum(1)


class NeighbourNetwork(nn.Module):
    """The kernel that pools neighbours, and the layers that make a prior of the pools.

    Parameters
    ----------
    size : int
        The number of standard values.
    spacing : sequence of 3 floats
        The distance to a neighbour along each axis, in any unit.
    seed : int
        For the first weights.
    """

    def __init__(self, size: int, spacing: Sequence[float], seed: int) -> None:
        super().__init__()
        steps = [_STEP * min(length / min(spacing), 8) ** 1.5 for length in spacing]
        kernel = torch.tensor(
            [[*steps, _AMPLITUDE, _FIT]] * LEVELS, dtype=torch.float32
        )
        self.log_kernel = nn.Parameter(kernel.log())
        count = len(_FIRST_LOG_WIDTHS)
        inputs = (4 * LEVELS - 3) * size + LEVELS
        outputs = count * ((LEVELS + 2) * size + 1) + 1
        self.weights, self.biases = perceptron((inputs, *_HIDDEN, outputs), seed, 0.03)
        with torch.no_grad():
            self.biases[-1][: count + 1, 0] = torch.tensor(_FIRST_LOGITS)
            widths = torch.tensor(_FIRST_LOG_WIDTHS).repeat(size)
            self.biases[-1][-len(widths) :, 0] = widths

    def kernel(self) -> Tensor:
        """Return the penalties of ``Level.ring``, as (levels, 5, 1)."""
        return self.log_kernel.exp()[..., None]

    def forward(self, fits: Tensor, errors: Tensor, counts: Tensor) -> Mixture:
        """Return the prior, from fits and errors (levels, size, voxels), and counts."""
        return self.mixture(fits, errors, self.inputs(fits, errors, counts))

    @staticmethod
    def inputs(fits: Tensor, errors: Tensor, counts: Tensor) -> Tensor:
        """Return what the layers see, as (inputs, voxels)."""
        gaps = fits[:-1] - fits[1:]
        surprise = gaps.abs() / torch.hypot(errors[:-1], errors[1:])
        features = [
            errors.log() + 1.5,
            (3 * gaps).asinh(),
            surprise.log1p(),
            2 * fits[:-1],
        ]
        return torch.cat([torch.cat(features).flatten(0, 1), counts.log1p() / 2 - 1])

    def mixture(self, fits: Tensor, errors: Tensor, inputs: Tensor) -> Mixture:
        """Return the prior, given these inputs."""
        count, size = len(_FIRST_LOG_WIDTHS), fits.shape[1]
        outputs = run_perceptron(self.weights, self.biases, inputs)
        *blend, shift, log_width = outputs[count + 1 :].view(
            LEVELS + 2, size, count, -1
        )
        shares = torch.stack(blend).softmax(0)
        mean, error = ((shares * x[:, :, None]).sum(0) for x in (fits, errors))
        # Where single voxels say little, the evidence would let the width shrink to 0.
        std = torch.hypot(error, _LEAST_WIDTH + log_width.clamp_max(1).exp())
        return Mixture(mean + 0.3 * shift, std, outputs[: count + 1].log_softmax(0))


@fused
def under_scan_prior(
    prior: TissuePrior, scale: StandardScale, voxels: Linearised, brightness: Tensor
) -> tuple[Posteriors, Tensor]:
    """Return the posteriors under the scan-wide and the broad prior.

    The neighbours' prior has seen each voxel's amplitude. For a fair comparison, the
    evidence is conditional on it here too; its log-density is the second result.
    """
    equation, (mean, variance, log_weight) = scale.equation, prior.components()
    high, low = (
        scale.values(equation.constrain(equation.centre + equation.width * ends.T))[
            ..., None
        ]
        for ends in (mean + variance.sqrt(), mean - variance.sqrt())
    )
    centre, std = (high + low) / 2, ((high - low).abs() / 2).clamp_min(_LEAST_WIDTH)
    log_S0 = equation.centre[0] + equation.width[0] * mean[:, :1] - brightness
    spread, coupling = (
        equation.width[0] ** 2 * variance[:, :1],
        voxels.coupling[:, None],
    )
    excess = (
        voxels.log_S0 - log_S0 - (coupling * (centre - voxels.point[:, None])).sum(0)
    )
    total = spread + 1 / voxels.S0_information + ((coupling * std) ** 2).sum(0)
    amplitude = (log_weight - (total.log() + excess**2 / total) / 2).logsumexp(0)
    scan = voxels.under(centre, std, (log_S0, spread)).mixed(log_weight - amplitude)
    return scan.and_also(voxels.under(centre[:, -1:], std[:, -1:])), amplitude


@dataclass(frozen=True)
class LocalPrior(PerVoxel):
    """Each voxel's whole prior, over the unconstrained parameters.

    Attributes
    ----------
    scan : TissuePrior
    scale : StandardScale
    mixture : Mixture
    amplitude : Tensor, shape (voxels,)
        From ``under_scan_prior``.
    trust : Tensor, shape (voxels,)
        From 1, down to 0 for the scan-wide prior alone.
    """

    scan: TissuePrior
    scale: StandardScale
    mixture: Mixture
    amplitude: Tensor
    trust: Tensor

    def log_prob(self, free: Tensor, brightness: Tensor) -> Tensor:
        """Return the log-density of (draws, parameters, voxels), less a constant."""
        mean, std = self.mixture.mean, self.mixture.std
        log_weights, width = self.mixture.log_weights, self.scale.equation.width
        scan = self.scan.log_prob(free, brightness) - width[0].log() - self.amplitude
        params = self.scale.equation.constrain(free)
        errors = (
            self.scale.values(params)[:, :, None] - self.scale.arithmetic(mean, std)
        ) / std
        stretch = (self.scale.stretch(params) * width[1:]).log().sum(1, keepdim=True)
        local = stretch - (errors**2).sum(1) / 2 + (log_weights[:-1] - std.log().sum(0))
        broad = (
            _LOG_BROAD_SHARE
            - (self.scan.standardise(free, brightness)[:, 1:] ** 2).sum(1) / 2
        )
        terms = torch.stack([*local.unbind(1), scan + log_weights[-1], broad])
        peak = terms.amax(0)
        whole = (terms - peak).clamp_min(-40).exp().sum(0).log() + peak
        return torch.lerp(scan, whole, self.trust)
