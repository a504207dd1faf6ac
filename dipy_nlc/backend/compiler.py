"""Functions that ``torch.compile`` may fuse, and that run without it too."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from dipy_nlc.backend.devices import is_out_of_memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPTIONS: Any = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "assert_indirect_indexing": False,
}

_MOST_FORMS = 64  # of one function, for different models, protocols and noise

_fusing = ContextVar("fusing", default=False)
_failures: list[str] = []


def can_compile() -> bool:
    """Return False once the compiler has failed in this process."""
    return not _failures


@contextmanager
def fusing(wanted: bool) -> Iterator[None]:
    """Let ``fused`` functions use their compiled forms, or not."""
    token = _fusing.set(wanted)
    try:
        yield
    finally:
        _fusing.reset(token)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)


@contextmanager
def _contained() -> Iterator[None]:
    """Keep the compiler's warnings, and its changes to PyTorch, from the caller."""
    validates = Distribution._validate_args  # its first use turns this off for good
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch._dynamo.config.patch(cache_size_limit=_MOST_FORMS),
        ):
            yield
    finally:
        Distribution.set_default_validate_args(validates)


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a pure function of tensors, which is compiled while ``fusing``."""

    @wraps(function)
    def either(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not _fusing.get() or _failures:
            return function(*args, **kwargs)
        try:
            with _contained():
                return _compiled(function)(*args, **kwargs)
        except Exception as error:  # no compiler, or an equation that it cannot trace
            if is_out_of_memory(error):
                raise
            result = function(*args, **kwargs)
            _failures.append(str(error).strip().partition("\n")[0])
            logging.getLogger(__name__).info(
                "Going on without torch.compile, which failed: %s", _failures[0]
            )
            return result

    return either


def any_length(tensor: Tensor, axis: int) -> Tensor:
    """Return the tensor, marked so that another length needs no new kernel."""
    if _fusing.get():
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def slopes_of(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return the gradient of the sum of a function's values."""
    if torch.compiler.is_compiling():  # elsewhere torch.func takes a second to import
        return torch.func.grad(lambda x: function(x).sum())(point)
    point = point.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(function(point).sum(), point)[0]
