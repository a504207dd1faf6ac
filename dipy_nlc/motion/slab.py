"""Some slices of a scan on a device, with their noise and their weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dipy_nlc.likelihood.moments import floor_mean
from dipy_nlc.noise.correlation import acquired_pixel
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.scan.arrays import sample
from dipy_nlc.scan.saturation import clipping_level

_SAMPLE_VOXELS = 20_000
_MARGIN = 3
_SPIKE = 50  # times the brightest tissue


class Run(NamedTuple):
    """Some slices of a scan, from ``start`` to before ``stop``."""

    start: int
    stop: int

    @property
    def own(self) -> slice:
        """Their place in the scan."""
        return slice(self.start, self.stop)

    @property
    def padded(self) -> slice:
        """The same with a margin, into which their tissue may have moved."""
        return slice(max(self.start - _MARGIN, 0), self.stop + _MARGIN)

    @property
    def within(self) -> slice:
        """Their place among the padded ones."""
        return slice(self.start - self.padded.start, self.stop - self.padded.start)


@dataclass(frozen=True)
class Slab:
    """The arrays that each step of a correction reads, and changes in place.

    Attributes
    ----------
    run : Run
        Which slices these are.
    images : Tensor, shape (volumes, slices, x, y)
        In units of ``unit``.
    weights : Tensor, of the same shape
        What each sample counts for.
    seen : Tensor of bool, shape (slices, x, y)
        False where the scan is blank or corrupt. Images and weights are 0 there.
    is_corrupt : Tensor of bool, shape (slices, x, y)
        Where a sample is NaN, infinite or a spike, which resampling would spread.
    unit : float
        About the brightest signal.
    noise_level : Tensor, shape (slices, x, y)
        The base sigma.
    sigma_factors, floor_factors : Tensor, shape (volumes, 1, 1, 1)
        Each volume's sigma and mean floor over that.
    pixels : list of 2 floats
        How many were acquired along x and y, before any interpolation.
    """

    run: Run
    images: Tensor
    weights: Tensor
    seen: Tensor
    is_corrupt: Tensor
    unit: float
    noise_level: Tensor
    sigma_factors: Tensor
    floor_factors: Tensor
    pixels: list[float]

    @classmethod
    def read(
        cls,
        run: Run,
        data: NDArray[Any],
        given: NDArray[np.float16] | None,
        noise: NoiseEstimate,
        device: torch.device,
    ) -> "Slab":
        """Return a padded run of (x, y, slices, volumes), with any given weights."""
        data, noise = data[:, :, run.padded], noise[:, :, run.padded]
        glimpse = np.abs(data[sample(np.ones(data.shape[:3], bool), _SAMPLE_VOXELS)])
        glimpse = glimpse[np.isfinite(glimpse) & (glimpse > 0)]
        unit = float(np.quantile(glimpse, 0.99)) if glimpse.size else 1.0

        def tensor(values: NDArray[Any], unit: float = 1) -> Tensor:
            with np.errstate(over="ignore"):
                scaled = np.asarray(values / unit, np.float32)
            turned = torch.from_numpy(scaled).movedim((0, 1, 2), (-2, -1, -3))
            return turned.to(device).contiguous()

        images = tensor(data, unit)
        largest = images.abs().amax(0)
        is_corrupt = ~(largest < _SPIKE)
        seen = (largest > 0) & ~is_corrupt
        weights = seen.expand_as(images).float()
        if given is not None:
            weights *= tensor(given[:, :, run.padded])
        elif (ceiling := clipping_level(data)) is not None:
            weights.masked_fill_(tensor(data >= ceiling) > 0, 0)
        if noise.zero_level:
            images.masked_fill_(images == 0, noise.zero_level / unit)
        images.masked_fill_(~seen, 0)
        factors = noise.factors()
        on_sigma, on_coils = np.ones((2, len(images))) if factors is None else factors
        on_floor = on_sigma * floor_mean(np.mean(noise.base_n_coils) * on_coils)
        return cls(
            run,
            images,
            weights,
            seen,
            is_corrupt,
            unit,
            tensor(np.broadcast_to(noise.base_sigma, data.shape[:3]), unit),
            images.new_tensor(on_sigma).view(-1, 1, 1, 1),
            images.new_tensor(on_floor * noise.has_floor).view(-1, 1, 1, 1),
            np.divide(data.shape[:2], acquired_pixel(noise.correlation)).tolist(),
        )
