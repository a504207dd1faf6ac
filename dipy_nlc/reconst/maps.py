"""The arrays that a fit fills, batch by batch."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.estimators.estimator import Estimate
from dipy_nlc.models.description import SignalModel
from dipy_nlc.models.equation import SignalEquation
from dipy_nlc.reconst.status import flag_names, status_bits
from dipy_nlc.scan.arrays import Index, Mask


def _rows(values: torch.Tensor, unit: NDArray[Any]) -> NDArray[Any]:
    """Return (parameters, voxels) with a row for each voxel, and S0 in image units."""
    array = values.cpu().numpy()
    S0 = np.minimum(array[0] * unit, np.finfo(np.float32).max)
    return np.column_stack([S0, *array[1:]])


@dataclass(frozen=True)
class Maps:
    """The arrays behind a fit. ``params`` and ``std`` have one more, last, axis.

    After the model's own, ``params`` holds any weights of anisotropy.
    """

    params: NDArray[np.float32]
    std: NDArray[np.float32]
    status: NDArray[np.unsignedinteger]
    residual: NDArray[np.float32]
    log_likelihood: NDArray[np.float32]
    mask: Mask

    @classmethod
    def blank(cls, mask: Mask, equation: SignalEquation, model: SignalModel) -> "Maps":
        """Return maps that are NaN inside the mask, and 0 outside."""
        parameters = len(equation.constrain(equation.centre))
        blank = np.where(mask, np.float32("nan"), np.float32(0))
        params, std = (
            blank[..., None].repeat(n, -1) for n in (parameters, len(model.maps))
        )
        status = np.zeros(
            mask.shape, np.min_scalar_type(max(status_bits(model).values()))
        )
        return cls(params, std, status, blank, blank.copy(), mask)

    def store(
        self,
        index: Index,
        unit: NDArray[Any],
        estimate: Estimate,
        model: SignalModel,
        samples: int | NDArray[Any],
    ) -> None:
        """Enter a batch's results, whose signals are in units of ``unit``."""
        self.params[index] = _rows(estimate.params, unit)
        self.std[index] = _rows(estimate.std[: len(model.maps)], unit)
        self.residual[index] = estimate.residual.cpu().numpy() * unit
        density = estimate.log_likelihood.cpu().numpy()
        self.log_likelihood[index] = density - samples * np.log(unit)
        names = ["EXCESS_SCATTER", "OUTLIER", "NOT_CONVERGED", "UNLIKE_SCAN"]
        names += [flag_names(p)[kind] for kind in (0, 1) for p in model.maps.values()]
        bits = status_bits(model)
        values = np.array([bits.get(name, 0) for name in names], self.status.dtype)
        general, *own = np.split(
            estimate.marks.cpu().numpy(), [4, 4 + len(estimate.std)]
        )
        marked = values[:, None] * np.vstack(
            [general, *(x[: len(model.maps)] for x in own)]
        )
        self.status[index] |= np.bitwise_or.reduce(marked)

    def without_sigma(self, volumes: int) -> None:
        """Blank the uncertainty, and take each voxel's residual for its sigma."""
        self.std[self.mask] = np.nan
        spread = np.maximum(self.residual[self.mask], np.finfo(np.float32).tiny)
        self.log_likelihood[self.mask] = -volumes * (
            np.log(spread) + (np.log(2 * np.pi) + 1) / 2
        )

    def __getitem__(self, index: tuple[Any, ...]) -> "Maps":
        arrays = [getattr(self, field.name) for field in fields(self)]
        last = [(slice(None),) * (array.ndim - self.mask.ndim) for array in arrays]
        return Maps(*(a[index + rest] for a, rest in zip(arrays, last, strict=True)))
