"""The arrays that a fit fills, batch by batch."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc.estimators.estimator import Estimate
from dipy_nlc.models.description import SignalModel
from dipy_nlc.models.equation import SignalEquation
from dipy_nlc.reconst.status import Status, flag_names, status_bits
from dipy_nlc.scan.arrays import Index, Mask


def _rows(values: torch.Tensor, unit: NDArray[Any]) -> NDArray[Any]:
    """Return (parameters, voxels) with a row for each voxel, and S0 in image units."""
    rows = torch.stack(values.unbind(), dim=1).cpu().numpy()
    rows[:, 0] = np.minimum(rows[:, 0] * unit, np.finfo(np.float32).max)
    return rows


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
        blank = np.ascontiguousarray(np.where(mask, np.float32("nan"), np.float32(0)))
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
        at_floor: Mask,
        model: SignalModel,
        samples: int | NDArray[Any],
    ) -> None:
        """Enter some voxels' results, whose signals are in units of ``unit``."""
        flat, count = np.ravel_multi_index(index, self.mask.shape), len(model.maps)
        names = ["EXCESS_SCATTER", "OUTLIER", "NOT_CONVERGED", "UNLIKE_SCAN"]
        for kind in (0, 1):
            names += [flag_names(p)[kind] for p in model.maps.values()]
            names += [""] * (len(estimate.std) - count)
        bits = status_bits(model)
        marked = torch.zeros_like(estimate.residual, dtype=torch.int64)
        for name, row in zip(names, estimate.marks, strict=True):
            marked |= row * bits.get(name, 0)
        density = estimate.log_likelihood.cpu().numpy() - samples * np.log(unit)
        for array, values in (
            (self.params, _rows(estimate.params, unit)),
            (self.std, _rows(estimate.std[:count], unit)),
            (self.residual, estimate.residual.cpu().numpy() * unit),
            (self.log_likelihood, density),
            (self.status, marked.cpu().numpy() | at_floor * Status.AT_FLOOR.value),
        ):
            array.reshape(-1, *values.shape[1:])[flat] = values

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
