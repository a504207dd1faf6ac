"""The decay that a cell's volumes would all show, had none of them lost signal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dipy_nlc.backend.batches import in_batches
from dipy_nlc.motion.cells import Cells
from dipy_nlc.motion.decays import decay_basis
from dipy_nlc.scan.acquisition import Acquisition

_MISFIT = 0.012  # of the signal, between a sound sample and its decay
_LEAST_COMPONENT = 3e-3  # of the signal at b = 0


def upper_envelope(
    cells: Cells, acquisition: Acquisition, limits: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return what the other sound volumes predict of each sample, and the error.

    After a first fit of all volumes, there is one more for each of ``limits``, without
    the samples that lay so many errors too low. Outside the tissue, both are NaN.
    """
    signal, variance = cells.in_tissue()
    unit = signal.amax(0).double()
    basis = unit.new_tensor(decay_basis(acquisition, _LEAST_COMPONENT))
    # With no gradient, no signal is lost.
    may_lose = unit.new_tensor(acquisition.bvals > 0)

    def fit(signal: Tensor, variance: Tensor) -> Tensor:
        signal, variance = signal.T, variance.T
        predicted, error = _left_out(basis, signal, variance, torch.ones_like(signal))
        for limit in limits:
            excess = may_lose * (signal - predicted) / error
            sound = (2 * (excess + limit)).sigmoid() + 1e-4
            predicted, error = _left_out(basis, signal, variance, sound)
        return torch.stack([predicted.T, error.T])

    variance = variance + (_MISFIT * signal) ** 2
    values = max(basis.shape[1] ** 2, len(basis))
    found = in_batches(fit, signal / unit, variance / unit**2, values=values)
    whole = cells.signal.new_full((2, *cells.signal.shape), torch.nan)
    whole[:, :, cells.is_tissue] = (found * unit).float()
    return whole[0], whole[1]


def _left_out(
    basis: Tensor, signal: Tensor, variance: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each of (cells, volumes) as the others predict it, and their error."""
    pairs = (basis[:, :, None] * basis[:, None]).flatten(1)
    # The brightest volume may lie well below the signal at b = 0.
    prior = torch.eye(basis.shape[1]).to(basis) / 4
    precision = weights / variance
    doubt = torch.linalg.inv((precision @ pairs).unflatten(1, prior.shape) + prior)
    fitted = (doubt @ ((precision * signal) @ basis)[..., None])[..., 0] @ basis.T
    spread = doubt.flatten(1) @ pairs.T
    from_others = (1 - precision * spread).clamp_min(1e-9)
    predicted = signal + (fitted - signal) / from_others
    return predicted, (variance + spread / from_others).sqrt()
