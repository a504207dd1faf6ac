"""A whole scan on the host, which a step of the correction changes slab by slab."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dipy_nlc.motion.slab import Slab
from dipy_nlc.noise.result import NoiseEstimate

Found = TypeVar("Found")

# A slab holds about this many samples, but no fewer slices, and a margin.
_SAMPLES, _SLICES, _MARGIN = 2**24, 12, 3
_LEAST_WEIGHT = 1e-3  # so that no voxel is left without any


def as_floats(data: NDArray[Any]) -> NDArray[np.floating]:
    """Return a copy that can hold corrected values."""
    return data.astype(np.result_type(data, np.float32), order="C")


@dataclass(frozen=True)
class Series:
    """Samples of (x, y, slices, volumes), and their weights once any were changed."""

    data: NDArray[Any]
    weights: NDArray[np.float16] | None = None

    def changed_by(
        self,
        step: Callable[[Slab], Found | None],
        noise: NoiseEstimate,
        device: torch.device,
    ) -> tuple["Series", list[tuple[slice, slice, Found]]]:
        """Take a step, which changes a slab and says how, or else returns None.

        Returns the new series and, for each slab that changed, its own slices in the
        scan and in itself, and what the step said.
        """
        found: list[tuple[slice, slice, Found]] = []
        new = self
        for core, padded, within in _slabs(self.data.shape):
            weights = None if self.weights is None else self.weights[:, :, padded]
            own = self.data[:, :, padded], weights, noise[:, :, padded]
            slab = Slab.read(*own, device)
            if (said := step(slab)) is None:
                continue
            if noise.has_floor:
                slab.images.clamp_min_(0)
            new = new if found else self._copy()
            new._store(slab, core, within)
            found.append((core, within, said))
        return new, found

    def _copy(self) -> "Series":
        weights = np.ones(self.data.shape, np.float16)
        if self.weights is not None:
            weights[:] = self.weights
        return Series(as_floats(self.data), weights)

    def _store(self, slab: Slab, core: slice, within: slice) -> None:
        """Enter a slab's samples. Corrupt voxels stay, for the fit to flag them."""
        assert self.weights is not None
        is_sound = _on_host(~slab.is_corrupt[None, within])
        images, unit = _on_host(slab.images[:, within]), self.data.dtype.type(slab.unit)
        np.multiply(images, unit, out=self.data[:, :, core], where=is_sound)
        weights = slab.weights[:, within].clamp_min(_LEAST_WEIGHT).half()
        np.copyto(self.weights[:, :, core], _on_host(weights), where=is_sound)


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice, slice]]:
    """Yield runs of slices, the same with a margin, and the first within the second."""
    width, height, slices, volumes = shape
    most = max(_SAMPLES // (width * height * volumes), _SLICES)
    for run in np.array_split(range(slices), -(-slices // most)):
        start, stop = int(run[0]), int(run[-1]) + 1
        first = max(start - _MARGIN, 0)
        padded = slice(first, stop + _MARGIN)
        yield slice(start, stop), padded, slice(start - first, stop - first)


def _on_host(images: Tensor) -> NDArray[Any]:
    return images.permute(2, 3, 1, 0).contiguous().cpu().numpy()
