"""From the arrays that a model is given to a checked scan with its noise."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.models.directions import with_directions
from dipy_nlc.models.equation import SignalEquation
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.noise.estimate import HiddenFloorWarning, estimate_noise
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.reconst.reader import VoxelReader
from dipy_nlc.scan.arrays import as_mask, as_series
from dipy_nlc.scan.checks import check_series

if TYPE_CHECKING:
    from dipy_nlc.reconst.model import NLCModel


def open_scan(
    model: "NLCModel[Any]",
    data: ArrayLike,
    mask: ArrayLike | None,
    noise: NoiseEstimate | None,
    equation: SignalEquation,
    groups: NDArray[np.intp],
) -> VoxelReader:
    """Check a scan, and return its reader, with the given or estimated noise."""
    series = as_series(data, len(groups))
    inside = np.atleast_1d(as_mask(mask, series.shape[:-1]))
    check_series(series, model.gtab)
    noise = _settle_noise(model, series, noise, equation)
    return VoxelReader(
        np.atleast_2d(series), inside, noise, model.gtab.bvals, groups, model.loss
    )


def _settle_noise(
    model: "NLCModel[Any]",
    series: NDArray[Any],
    noise: NoiseEstimate | None,
    equation: SignalEquation,
) -> NoiseEstimate:
    if noise is None:
        # Least squares leaves the floor in, whether or not it is found.
        action: Any = "ignore" if model.loss == "mse" else None
        with warnings.catch_warnings(action=action, category=HiddenFloorWarning):
            noise = estimate_noise(
                series, model.gtab, sigma=model.sigma, n_coils=model.n_coils
            )
    if noise.source == "tissue" and series.ndim < 3:
        if isinstance(equation, ScalarEquation):
            equation = with_directions(equation, np.nan_to_num(model.gtab.bvecs))
        # With no volume to spare, what looks like noise may be this model's own decay.
        if series.shape[-1] <= len(equation.centre):
            noise = replace(noise, base_sigma=np.nan, source="none")
    return noise.for_data(series.shape)
