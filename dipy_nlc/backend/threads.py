"""NumPy's and SciPy's work on whole scans, in as many threads as PyTorch may use."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from dipy_nlc.backend.devices import CPU
from dipy_nlc.backend.plan import plan_for

Item = TypeVar("Item")
Result = TypeVar("Result")


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep OpenBLAS to one thread, as its idle ones spin and take PyTorch's cores."""
    return ThreadpoolController().select(internal_api="openblas").limit(limits=1)


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return the function's result for each item."""
    threads = min(torch.get_num_threads(), len(items))
    if threads < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def in_parts(function: Callable[[slice], object], count: int, values: int) -> None:
    """Call a function on slices that cover ``count`` rows of ``values`` each."""
    size = plan_for(CPU).batch_voxels(values)
    in_threads(function, [slice(k, k + size) for k in range(0, count, size)])


def filled(result: NDArray[Any], rows: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
    """Return ``result``, with each part of its first axis set to ``rows`` of it."""

    def fill(part: slice) -> None:
        result[part] = rows(part)

    in_parts(fill, len(result), int(np.prod(result.shape[1:])))
    return result
