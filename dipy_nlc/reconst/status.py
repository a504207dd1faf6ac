"""What the status map says of each voxel."""

from enum import IntFlag


class Status(IntFlag):
    """Bits of a fit's ``status`` map. 0 is a clean fit, or a voxel outside the mask.

    The bits for D also serve for the ADC and the mean diffusivity, and those for f
    also serve for the fractional anisotropy.
    """

    BAD_DATA = 1
    """A sample is NaN or infinite. The maps are NaN."""
    NO_SIGNAL = 2
    """The samples are all zero, or have no positive mean. The maps are NaN."""
    AT_FLOOR = 4
    """Even at the lowest b, the signal does not stand clear of the noise."""
    EXCESS_SCATTER = 8
    """The samples scatter more than noise does, and ``std`` is wider for it."""
    OUTLIER = 16
    """A corrupt sample was left out."""
    D_AT_BOUND = 32
    D_UNDETERMINED = 64
    F_AT_BOUND = 128
    F_UNDETERMINED = 256
    D_STAR_AT_BOUND = 512
    D_STAR_UNDETERMINED = 1024
    S0_UNDETERMINED = 2048
    UNLIKE_SCAN = 4096
    """The learned prior misled in this region, so the broad one was used."""


_S0 = (Status(0), Status.S0_UNDETERMINED)
_D = (Status.D_AT_BOUND, Status.D_UNDETERMINED)
_F = (Status.F_AT_BOUND, Status.F_UNDETERMINED)

PARAMETER_BITS = {
    "S0_predicted": _S0,
    "S0_hat": _S0,
    "D": _D,
    "adc": _D,
    "md": _D,
    "perfusion_fraction": _F,
    "fa": _F,
    "D_star": (Status.D_STAR_AT_BOUND, Status.D_STAR_UNDETERMINED),
}
"""Each map's bits for "at a bound" and "undetermined"."""
