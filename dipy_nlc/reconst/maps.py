"""The arrays that a fit fills, batch by batch."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.arrays import Index, Mask
from dipy_nlc.estimators.mle import Estimate
from dipy_nlc.reconst.status import PARAMETER_BITS, Status


def _rows(values: torch.Tensor, unit: NDArray[Any]) -> NDArray[Any]:
    """Return (parameters, voxels) with a row for each voxel, and S0 in image units."""
    array = values.cpu().numpy()
    return np.column_stack([array[0] * unit, *array[1:]])


@dataclass(frozen=True)
class Maps:
    """The arrays behind a fit. ``params`` and ``std`` have one more, last, axis."""

    params: NDArray[np.float32]
    std: NDArray[np.float32]
    status: NDArray[np.uint16]
    residual: NDArray[np.float32]
    mask: Mask

    @classmethod
    def blank(cls, mask: Mask, parameters: int, names: int) -> "Maps":
        """Return maps that are NaN inside the mask, and 0 outside."""
        residual = np.where(mask, np.float32("nan"), np.float32(0))
        params, std = (residual[..., None].repeat(n, -1) for n in (parameters, names))
        return cls(params, std, np.zeros(mask.shape, np.uint16), residual, mask)

    def store(
        self,
        index: Index,
        unit: NDArray[Any],
        estimate: Estimate,
        names: tuple[str, ...],
    ) -> None:
        """Enter a batch's results, whose S0 is in units of ``unit``."""
        self.params[index] = _rows(estimate.params, unit)
        self.std[index] = _rows(estimate.std, unit)
        self.residual[index] = estimate.residual.cpu().numpy() * unit
        marks = [estimate.scattered[None], estimate.corrupt[None]]
        marks += [estimate.at_bound, estimate.undetermined]
        bits = [Status.EXCESS_SCATTER, Status.OUTLIER]
        bits += [PARAMETER_BITS[name][kind] for kind in (0, 1) for name in names]
        self.status[index] |= np.array(bits, np.uint16) @ torch.cat(marks).cpu().numpy()

    def blend(
        self, index: Index, unit: NDArray[Any], estimate: Estimate, share: NDArray[Any]
    ) -> None:
        """Move stored results by ``share`` towards those under the broad prior."""
        for target, values in (
            (self.params, estimate.params),
            (self.std, estimate.std),
        ):
            target[index] += share[:, None] * (_rows(values, unit) - target[index])
        residual = estimate.residual.cpu().numpy() * unit
        self.residual[index] += share * (residual - self.residual[index])
        self.status[index] |= (share > 0.5) * np.uint16(Status.UNLIKE_SCAN)

    def __getitem__(self, index: tuple[Any, ...]) -> "Maps":
        arrays = [getattr(self, field.name) for field in fields(self)]
        last = [(slice(None),) * (array.ndim - self.mask.ndim) for array in arrays]
        return Maps(*(a[index + rest] for a, rest in zip(arrays, last, strict=True)))
