"""Finding each slice's displacement, from coarse to fine, and judging the result."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dipy_nlc.motion.bands import Band
from dipy_nlc.motion.decays import Smoother, decay_basis
from dipy_nlc.motion.filters import reduced
from dipy_nlc.motion.modes import Modes, Pull
from dipy_nlc.motion.slab import Slab
from dipy_nlc.scan.acquisition import Acquisition

# The pixels across the field of view, and the steps that are taken with them.
_GLANCE = (48, 2)
_COARSE = ((16, 10), (28, 5))
_FINE = ((52, 5), (112, 4))
_JUDGED = 32
_NODES = 32
_TOLERANCE = 0.3  # so loose that a displacement which follows b is not taken for decay
_FEWEST_SLICES = 4  # for motion through them
# Root mean squares, in acquired pixels and in slices. Contrast alone can mimic less.
_LEAST = 0.1
_MIMICKED = 2 / 3  # of a displacement that follows b
# Slices were not aligned if they moved this far, and one in twenty is still unlike.
_FAR_SHIFT, _FAR_RISE, _ALIKE = 1.0, 0.5, 0.9


def register(slab: Slab, acquisition: Acquisition) -> tuple[Modes | None, bool]:
    """Return a slab's motion, if it is worth undoing, and whether it is too large."""
    images = slab.images
    # Eddy currents follow the direction, so no anisotropy may explain them.
    smoother = Smoother(Acquisition(acquisition.bvals), _TOLERANCE, images.device)
    axes = 3 if images.shape[1] >= _FEWEST_SLICES else 2

    def refined(
        modes: Modes, band: Band, steps: int, *, reshape: bool = True
    ) -> tuple[Modes, float, float]:
        for _ in range(steps):
            pull = band.pull(modes)
            modes = modes.refitted(pull, reshape=reshape and bool(modes.amounts.any()))
        return modes, *_extent(_discounted(modes, acquisition), pull, slab)

    band = Band(slab, _GLANCE[0], smoother)
    by_b = torch.tensor(acquisition.bvals, device=images.device).argsort(stable=True)
    has_jumped = band.has_jump(by_b)
    modes = Modes.affine(images, reduced(images.shape[-2:], _NODES // 2), axes)
    modes, shift, rise = refined(modes, band, _GLANCE[1], reshape=False)
    # The less alike the volumes are, the more motion their contrast can mimic.
    least = _LEAST * (3 - 2 * band.correlations(modes).mean().item())
    if max(shift, rise) < least and not has_jumped:
        return None, False

    modes = Modes.affine(images, reduced(images.shape[-2:], _NODES), axes)
    for longest, steps in _COARSE:
        modes, *_ = refined(modes.revived(), Band(slab, longest, smoother), steps)
    for longest, steps in _FINE:
        modes, shift, rise = refined(
            modes.revived(), Band(slab, longest, smoother), steps
        )
        if rise < least:
            modes = modes.within_slices()
    if max(shift, rise) < least and not has_jumped:
        return None, False
    band = Band(slab, _JUDGED, smoother)
    band.pull(modes)  # its maps need a first round
    correlations = band.correlations(modes)
    is_far = shift > _FAR_SHIFT or rise > _FAR_RISE
    is_unlike = is_far and not _are_alike(correlations, acquisition)
    return modes, is_unlike or band.has_jump(by_b)


def _discounted(modes: Modes, acquisition: Acquisition) -> Modes:
    """Return the modes with less of what all slices show alike, as a function of b.

    Contrast mimics such motion: at high b, an edge beside fat lies elsewhere.
    """
    basis = modes.amounts.new_tensor(decay_basis(Acquisition(acquisition.bvals), 0.1))
    following = basis @ basis.pinverse() @ modes.amounts.mean(1)
    return replace(modes, amounts=modes.amounts - _MIMICKED * following[:, None])


def _extent(modes: Modes, pull: Pull, slab: Slab) -> tuple[float, float]:
    """Return the rms shift and rise, where the images can show them."""
    weight = pull.information.diagonal(dim1=2, dim2=3).movedim(-1, 2)
    but_axes = (0, 1, 3, 4)
    squares = (modes.fields() ** 2 * weight).sum(but_axes)
    x, y, *rise = (squares / weight.sum(but_axes).clamp_min(1e-20)).sqrt().tolist()
    return math.hypot(x * slab.pixels[0], y * slab.pixels[1]) / 2, sum(rise)


def _are_alike(correlations: Tensor, acquisition: Acquisition) -> bool:
    """Return whether the slices agree at low b, where noise and contrast let them."""
    low = correlations[torch.from_numpy(acquisition.bvals <= acquisition.bvals.mean())]
    # An empty slice is like nothing, in every volume.
    relative = (low / low.amax(0))[:, low.amax(0) > 0.5]
    return bool(relative.numel() and relative.quantile(0.05) > _ALIKE)
