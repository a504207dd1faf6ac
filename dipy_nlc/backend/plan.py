"""How much to compute at once, and whether to compile. Only this module decides."""

import gc
import logging
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from dipy_nlc.backend.devices import (
    CPU,
    DeviceWarning,
    choose_device,
    is_out_of_memory,
    memory_share,
)

Result = TypeVar("Result")

# On a CPU, a batch should stay in the caches, and a portion near 1 GB.
_BATCH_PER_THREAD, _CPU_PORTION = 2**17, 2**25
_LARGEST_BATCH, _SMALLEST_BATCH = 2**24, 2**14
_PORTION_IN_BATCHES = 64
_BYTES_PER_VALUE = 2560  # of a batch: its temporaries and its portion, with a margin
_WORTH_COMPILING = {"cpu": 3 * 10**6, "cuda": 5 * 10**7}  # voxels


@dataclass(frozen=True)
class Plan:
    """The sizes in which one device works.

    Attributes
    ----------
    device : torch.device
    batch : int
        The values in one array of one computation.
    portion : int
        The values that are held for the part of a scan that is being fitted.
    compiled : bool
        Whether computations on batches are fused by ``torch.compile``.
    """

    device: torch.device
    batch: int
    portion: int
    compiled: bool = False

    @classmethod
    def of(cls, device: torch.device, compiled: bool = False) -> "Plan":
        """Return the sizes that suit a CPU's caches, or a GPU's free memory."""
        if device.type != "cuda":
            batch = _BATCH_PER_THREAD * torch.get_num_threads()
            return cls(device, batch, _CPU_PORTION, compiled)
        # With a power of two, the free memory of the day seldom needs new kernels.
        batch = 2 ** (memory_share(device) // _BYTES_PER_VALUE).bit_length() // 2
        batch = min(max(batch, _SMALLEST_BATCH), _LARGEST_BATCH)
        return cls(device, batch, batch * _PORTION_IN_BATCHES, compiled)

    @property
    def steps_between_waits(self) -> int:
        """How many steps an iteration takes before it asks which voxels are done."""
        return 2 if self.device.type == "cpu" else 6

    def batch_voxels(self, values: int) -> int:
        """Return the voxels in a batch, if its arrays hold this many values of each."""
        # Whole vectors, but rows no power of two apart, which would share cache sets.
        return 16 * (self.batch // (16 * max(values, 16)) | 1)

    def portion_voxels(self, values: int) -> int:
        """Return the voxels in a portion, if it holds this many values of each."""
        return max(self.portion // values, 1)


_current: ContextVar[Plan | None] = ContextVar("plan", default=None)


def plan_for(device: torch.device) -> Plan:
    """Return the plan of the work that is running on this device."""
    plan = _current.get()
    return plan if plan and plan.device == device else Plan.of(device)


def repays_compiling(voxels: int, device: torch.device) -> bool:
    """Return whether fitting this many saves the time that loading kernels takes."""
    return voxels >= _WORTH_COMPILING[device.type]


def run_planned(
    work: Callable[[torch.device], Result],
    device_name: str,
    voxels: int = 0,
    compiled: bool | None = None,
) -> Result:
    """Do some work on a device, and again in halves while a GPU's memory runs out.

    Parameters
    ----------
    work : callable
        Takes the device.
    device_name : str
        With "auto", the CPU is the last resort.
    voxels : int, optional
        How many there are to fit.
    compiled : bool, optional
        By default, whether that many repay the compiler's start-up.
    """

    def first_plan(device: torch.device) -> Plan:
        large = repays_compiling(voxels, device)
        return Plan.of(device, large if compiled is None else compiled)

    plan = first_plan(choose_device(device_name))
    if plan.compiled:
        logging.getLogger(__name__).info(
            "Using torch.compile, which the first time takes some minutes."
        )
    while True:
        token = _current.set(plan)
        try:
            with torch.inference_mode(False), torch.no_grad():
                return work(plan.device)
        except RuntimeError as error:
            # Until this block ends, the traceback holds on to the tensors.
            if not is_out_of_memory(error):
                raise
        finally:
            _current.reset(token)
        gc.collect()
        torch.cuda.empty_cache()
        full = f"{plan.device} has too little free memory"
        if plan.batch > _SMALLEST_BATCH:
            # Each new size would need new kernels.
            plan = replace(
                plan, batch=plan.batch // 2, portion=plan.portion // 2, compiled=False
            )
        elif device_name == "auto" and plan.device != CPU:
            warnings.warn(f"Using the CPU, as {full}.", DeviceWarning, stacklevel=2)
            plan = first_plan(CPU)
        else:
            raise MemoryError(f'{full}. Free some, or use the device "cpu".')
