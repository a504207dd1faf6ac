"""Signal-to-noise ratio and g-factor of magnitude images."""

from dipy_nlc.snr.air import conventional, conventional_factor
from dipy_nlc.snr.comparison import Agreement, agreement, g_factor
from dipy_nlc.snr.floor import without_floor
from dipy_nlc.snr.measurement import Measurement, RegionSNR, measure
from dipy_nlc.snr.regions import find_object, place_signal_region
from dipy_nlc.snr.repeats import (
    against_averages,
    difference,
    difference_map,
    multiple_acquisition,
)

__all__ = [
    "Agreement",
    "Measurement",
    "RegionSNR",
    "against_averages",
    "agreement",
    "conventional",
    "conventional_factor",
    "difference",
    "difference_map",
    "find_object",
    "g_factor",
    "measure",
    "multiple_acquisition",
    "place_signal_region",
    "without_floor",
]
