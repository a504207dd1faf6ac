"""Where a fit runs, and in what portions."""

import torch

from dipy_nlc.likelihood.chunks import chunk_elements


def choose_device(name: str) -> torch.device:
    """Return the device of that name, or for "auto" CUDA if there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device {name} is not available: PyTorch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices."
        )
    return device


def batch_voxels(device: torch.device, volumes: int) -> int:
    """Return how many voxels to fit at once."""
    return max(256, 4 * chunk_elements(device) // max(volumes, 16))
