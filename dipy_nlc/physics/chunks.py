"""How much to compute at once."""

import torch

_ELEMENTS_PER_THREAD = 2**16
_CUDA_BYTES_PER_ELEMENT = 512  # all the temporaries of a fit, with room to spare


def chunk_elements(device: torch.device) -> int:
    """Return the size of array that suits the CPU's caches or a GPU's free memory."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return max(_ELEMENTS_PER_THREAD, min(2**26, free // _CUDA_BYTES_PER_ELEMENT))
    return _ELEMENTS_PER_THREAD * torch.get_num_threads()
