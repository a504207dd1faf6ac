"""How much to compute at once."""

from functools import cache

import torch

_ELEMENTS_PER_THREAD = 2**16
_MOST_CUDA_ELEMENTS = 2**24
_CUDA_BYTES_PER_ELEMENT = 1024  # all the temporaries of a fit, with room to spare


@cache
def _cuda_elements(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    fitting = min(_MOST_CUDA_ELEMENTS, free // _CUDA_BYTES_PER_ELEMENT)
    return max(_ELEMENTS_PER_THREAD, fitting)


def chunk_elements(device: torch.device) -> int:
    """Return the size of array that suits the CPU's caches or a GPU's free memory."""
    if device.type == "cuda":
        return _cuda_elements(device)
    return _ELEMENTS_PER_THREAD * torch.get_num_threads()
