"""The modified Bessel function of the first kind, for any real order above -1.

PyTorch offers orders 0 and 1 only. Debye's uniform expansion (DLMF 10.41) is taken at
a raised order, where it is accurate for every argument, and the recurrence then steps
down to the order wanted. Stepping down adds only positive numbers, so it is stable,
and nothing branches on the argument.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.polynomial.polynomial import polyder
from torch import Tensor

from dipy_nlc.backend.batches import PerVoxel

# The raised order that n Debye terms need, by n, for an error of 1e-4 in the logarithm.
_SINGLE_PRECISION_ORDERS = {2: 7.0, 3: 4.0, 4: 3.0}
_DOUBLE_PRECISION_ORDERS = {4: 30.0}  # and for 1e-9
_DEBYE_TERMS = 4


@dataclass(frozen=True)
class _Expansion:
    """The steps down from the raised order, and Debye's polynomials u_k(p).

    ``table`` holds the coefficient of p**power in u_k, by [power, k], and then that in
    its derivative.
    """

    steps: int
    table: Tensor


@cache
@torch.inference_mode(False)
def _debye_table(terms: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    p = Polynomial([0.0, 1.0])
    polynomial = Polynomial([1.0])
    table = np.zeros((3 * terms + 1, terms + 1))
    for k in range(terms + 1):
        table[: len(polynomial.coef), k] = polynomial.coef
        polynomial = (
            p**2 * (1 - p**2) * polynomial.deriv() / 2
            + ((1 - 5 * p**2) * polynomial).integ() / 8
        )
    return torch.tensor(np.r_[table, polyder(table)], dtype=dtype, device=device)


@dataclass(frozen=True)
class ScaledBessel(PerVoxel):
    """J(z) = I_order(z) exp(-z) / z**order, which is finite and positive at z = 0."""

    order: Tensor
    _expansion: _Expansion

    @classmethod
    def of(cls, order: Tensor, least_order: float = -1.0) -> "ScaledBessel":
        """Return the function of some orders.

        Parameters
        ----------
        order : Tensor
            Above -1. It broadcasts against z, and sets the precision and the device.
        least_order : float
            A lower limit on ``order``. High orders need fewer steps, and reading the
            limit from the tensor would stall a GPU.
        """
        double = order.dtype == torch.float64
        orders = _DOUBLE_PRECISION_ORDERS if double else _SINGLE_PRECISION_ORDERS
        terms = min([n for n in orders if least_order >= orders[n]] + [_DEBYE_TERMS])
        steps = max(0, math.ceil(orders[terms] - least_order))
        table = _debye_table(terms, order.dtype, order.device)
        return cls(order, _Expansion(steps, table))

    def to(self, device: torch.device) -> "ScaledBessel":
        """Return the same function on ``device``."""
        expansion = replace(self._expansion, table=self._expansion.table.to(device))
        return ScaledBessel(self.order.to(device), expansion)

    def log(self, z: Tensor) -> Tensor:
        """Return log J(z) for z >= 0, differentiable in z and in the order."""
        if z.requires_grad and torch.is_grad_enabled() and not self.order.requires_grad:
            return _LogWithKnownSlope.apply(z, self)[0]
        return self._evaluate(z, with_ratio=False)[0]

    def log_and_ratio(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return log J(z), and I_(order + 1)(z) / I_order(z), which rises to 1."""
        log, ratio = self._evaluate(z, with_ratio=True)
        return log, ratio

    def _evaluate(self, z: Tensor, *, with_ratio: bool) -> list[Tensor]:
        steps, table = self._expansion.steps, self._expansion.table
        raised, terms = self.order + steps, table.shape[1]
        powers = torch.stack([raised**-k for k in range(terms)])
        coefficients = torch.tensordot(table, powers, 1).unbind()
        z_squared, squared = z * z, raised * raised
        root = (z_squared + squared).sqrt_()
        p = raised / root
        shifted = root + raised
        scale = _horner(coefficients[: 3 * terms - 2], p)
        if with_ratio or steps:
            # The ratio over z, from the derivative of the expansion.
            bend = _horner(coefficients[3 * terms - 2 :], p)
            bend = bend.mul_(p).div_(scale).add_(0.5)
            shrink = shifted.reciprocal()
            reduced = torch.addcdiv(shrink, bend, root * root, value=-1)
            for step in range(steps):
                growth = torch.addcmul(2 * (raised - step), z_squared, reduced)
                reduced = growth.reciprocal()
                scale = (scale * growth).mul_(shrink)
        log = (scale * scale).div_(root).log_().sub_(math.log(2 * math.pi)).mul_(0.5)
        log.addcmul_(self.order, shifted.log(), value=-1)
        log.addcdiv_(squared, root + z)
        return [log, z * reduced] if with_ratio else [log]


def _horner(coefficients: Sequence[Tensor], x: Tensor) -> Tensor:
    total = (x * coefficients[-1]).add_(coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        # Reusing the array keeps it in the cache.
        reuse = None if total.requires_grad else total
        total = torch.addcmul(coefficient, total, x, out=reuse)
    return total


class _LogWithKnownSlope(torch.autograd.Function):
    """log J, whose derivative, the ratio less one, comes with its value."""

    @staticmethod
    def forward(z: Tensor, bessel: ScaledBessel) -> tuple[Tensor, Tensor]:
        return bessel.log_and_ratio(z)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        z, ctx.bessel = inputs
        ctx.save_for_backward(z, output[1])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, _: None
    ) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        z, ratio = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative will follow
            ratio = ctx.bessel.log_and_ratio(z)[1]
        return (gradient * (ratio - 1)).sum_to_size(z.shape), None
