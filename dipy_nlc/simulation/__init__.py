"""Phantoms with known truth."""

from dipy_nlc.simulation.body import TISSUES, Tissue, abdomen, uniform
from dipy_nlc.simulation.phantom import Phantom, add_noise
from dipy_nlc.simulation.white_matter import crossing_fibres, fibres

__all__ = [
    "TISSUES",
    "Phantom",
    "Tissue",
    "abdomen",
    "add_noise",
    "crossing_fibres",
    "fibres",
    "uniform",
]
