"""One set of parameters for each region, from the pooled likelihood of its voxels."""

from dataclasses import replace

import torch
from torch import Tensor

from dipy_nlc.backend.batches import in_batches
from dipy_nlc.estimators.estimator import Estimate
from dipy_nlc.estimators.gaussian import Gaussian, cholesky, diagonal
from dipy_nlc.estimators.linearised import Linearised
from dipy_nlc.estimators.scoring import FLOOR_NUDGE, NEGLIGIBLE_GAIN
from dipy_nlc.estimators.weighed import Flags, Weighed
from dipy_nlc.models.directions import DirectionalEquation
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.models.standard import StandardScale

_MOST_STEPS = 60
_DAMPING, _LONGEST_STEP = 1.0, 0.5  # on the standard scale
_CORRUPT = 0.05  # of a voxel's median weight
_ENOUGH = 1e-3  # nats


def fit_regions(
    equation: ScalarEquation,
    weighed: Weighed,
    region: Tensor,
    unit: Tensor,
    overlap: Tensor,
) -> Estimate:
    """Fit each region, with every voxel's own S0 and noise, and no prior.

    Parameters
    ----------
    equation : ScalarEquation
    weighed : Weighed
        The voxels, with their own optima.
    region : Tensor of int, shape (voxels,)
        Each one's region, from 0 up, with none empty.
    unit : Tensor, shape (voxels,)
        Each one's unit, in that of its region's results.
    overlap : Tensor, shape (regions,)
        The factor by which correlated noise raises the variance of a region's mean.
    """
    scale, voxels, count = StandardScale(equation), weighed.voxels, len(overlap)

    def total(values: Tensor) -> Tensor:
        sums = values.new_zeros(*values.shape[:-1], count, dtype=torch.float64)
        return sums.index_add_(-1, region, values.double())

    def mean(values: Tensor) -> Tensor:
        return (total(values) / total(torch.ones_like(unit))).float()

    # Voxels that scatter may differ from the rest, as by their perfusion. So that they
    # are not left out, all share each volume's weight, but for their corrupt samples.
    is_sound = voxels.weights > _CORRUPT * voxels.weights.median(0).values
    voxels = replace(voxels, weights=mean(voxels.weights)[:, region] * is_sound)
    params = equation.constrain(weighed.fit.mean)
    log_S0, own = params[:1].log(), scale.values(params)
    point = mean(own)
    # Fibres turn within a region, so each voxel may depart from its anisotropy.
    turns = equation.forms.shape[1] if isinstance(equation, DirectionalEquation) else 0
    varies = (torch.arange(len(point), device=unit.device) >= len(point) - turns)[
        :, None
    ]
    offsets = (own - point[:, region]) * varies
    variance, pace, last = mean(offsets**2) + 1e-4, torch.ones_like(point[0]), 0 * point
    for _ in range(_MOST_STEPS):
        params = scale.params(log_S0, point[:, region] + offsets)
        found = in_batches(
            Linearised.at, scale, voxels, params, values=len(voxels.signals)
        )
        information, score = total(found.information), total(found.score)
        # What presses against its bound stays there, and must not steer the others.
        nudged = point + 1e-3 * score.sign().float()
        held = (
            scale.values(scale.params(log_S0[:, :1].expand(1, count), nudged)) - point
        ).abs() < 5e-4
        stiffness = diagonal(_DAMPING + 1e6 * held * information.diagonal().T)
        step = Gaussian(score, cholesky(information + stiffness)).times_covariance(
            score * ~held
        )
        gain = (step * score).sum(0) / 2
        if gain.max() < _ENOUGH:
            break
        # A step that turns back has overshot.
        pace = torch.where(
            (step * last).sum(0) < 0, pace / 2, (1.5 * pace).clamp_max(1)
        )
        last = (step * pace * (_LONGEST_STEP / step.abs().amax(0)).clamp_max(1)).float()
        moved = scale.values(scale.params(log_S0[:, :1].expand(1, count), point + last))
        log_S0 = found.log_S0 - (found.coupling * (moved - point)[:, region]).sum(0)
        precision = found.information.diagonal().T + 1 / variance[:, region]
        pull = found.score - offsets / variance[:, region]
        pull -= (found.information * (moved - point)[:, region]).sum(1)
        offsets = (offsets + pull / precision / 2) * varies
        variance, point = mean(offsets**2 + 1 / precision), moved

    predicted = equation.signal(params)
    expected, noise = voxels.moments(predicted)
    residuals = voxels.signals - expected
    # Motion and misfit that the region shares show in its pooled residuals.
    weights = voxels.weights * params[0] / noise
    shared = total(weights * residuals) ** 2 / total(weights * params[0]).clamp_min(
        1e-30
    )
    spare = len(predicted) - len(equation.centre)
    dispersion = torch.maximum(overlap, shared.sum(0) / max(spare, 1) * (spare > 0))
    typical = scale.params(mean(params[:1] * unit).log(), point)
    slopes = scale.slopes(typical)
    vague = (slopes / equation.vague_std(typical)[equation.rows])[1:] ** 2
    axes = Gaussian(score, cholesky(information / dispersion + diagonal(vague))).axes()
    change = (axes * mean(found.coupling)).sum(1, keepdim=True)
    errors = (torch.cat([change, axes], 1) ** 2).sum(0)
    errors[0] += dispersion / total(found.S0_information[0])
    std = torch.zeros_like(typical)
    std[equation.rows] = errors.sqrt().float() * slopes
    # The same samples, under a floor that is a little higher, press for other values.
    raised = replace(voxels, sigma=voxels.sigma * (1 + FLOOR_NUDGE))
    nudged_fit = in_batches(Linearised.at, scale, raised, params, values=len(predicted))
    pressure = total(nudged_fit.score) * (1 + FLOOR_NUDGE) ** 2 - score
    shift = (axes * (axes * pressure / dispersion).sum(1, keepdim=True)).sum(0)
    shift = torch.cat([-(shift * mean(found.coupling)).sum(0, keepdim=True), shift])
    floor_slope = torch.zeros_like(typical)
    floor_slope[equation.rows] = shift.float() * slopes / FLOOR_NUDGE
    flags = replace(
        Flags.none(gain),
        scattered=dispersion > 4 * overlap,
        unconverged=gain > NEGLIGIBLE_GAIN * dispersion,
    )
    density = voxels.log_likelihood(predicted) - len(predicted) * unit.log()
    return Estimate(
        typical,
        std,
        floor_slope,
        flags,
        equation.at_bound(typical),
        equation.undetermined(typical, std),
        mean((residuals * unit).square().mean(0)).sqrt(),
        total(density),
    )
