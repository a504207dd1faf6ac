"""Other packages' motion correction and our own, each followed by our fit."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from clinical import REPEATED, cell, score, table
from numpy.typing import NDArray
from tables import Table

from dipy_nlc import correct_motion, estimate_noise
from dipy_nlc.simulation import Phantom, patient
from dipy_nlc.simulation.body import ivim_signal

SCAN = {"shape": (96, 96, 1), "bvals": REPEATED, "snr": 30}
MOVEMENTS = {"Breathing": {"breathing": 3}, "Restless": {"restless": 1}}


def _best_decays(images: NDArray, bvals: NDArray, **_: object) -> tuple[NDArray, ...]:
    """Fit IVIM on a grid, as mdreg's own fit of each pixel takes minutes."""
    axes = (
        np.linspace(0, 0.6, 13),
        np.geomspace(0.01, 0.15, 5),
        np.geomspace(4e-4, 4e-3, 30),
    )
    f, D_star, D = (axis.ravel() for axis in np.meshgrid(*axes))
    decays = ivim_signal(bvals, np.ones_like(D), D, f, D_star).astype(np.float32)
    decays /= np.linalg.norm(decays, axis=1, keepdims=True)
    sizes = images @ decays.T
    best = sizes.max(-1, keepdims=True)
    return best * decays[sizes.argmax(-1)], best


def with_mdreg(images: NDArray, bvals: NDArray) -> NDArray:
    """Register (x, y, volumes) to its IVIM fit, with mdreg's defaults."""
    import mdreg

    return mdreg.fit(images, fit_image={"func": _best_decays, "bvals": bvals})[0]


def with_elastix(images: NDArray, bvals: NDArray) -> NDArray:
    """Register (x, y, volumes) as a group, by the PCA metric, on a B-spline grid."""
    import itk

    stack = itk.image_from_array(np.ascontiguousarray(images.T))
    parameters = itk.ParameterObject.New()
    groupwise = parameters.GetDefaultParameterMap("groupwise", 3, 8.0)
    groupwise["Metric"] = ["PCAMetric2"]
    groupwise["UseZeroAverageDisplacementConstraint"] = ["true"]
    parameters.AddParameterMap(groupwise)
    found, _ = itk.elastix_registration_method(
        stack, stack, parameter_object=parameters
    )
    return itk.array_from_image(found).T


def _by_slice(register: Callable[..., NDArray], scan: Phantom) -> NDArray:
    slices = (register(x, scan.bvals) for x in np.moveaxis(scan.data, 2, 0))
    return np.stack(list(slices), axis=2).clip(0)


CORRECTIONS: dict[str, Callable[[Phantom], NDArray]] = {
    "None": lambda scan: scan.data,
    "dipy_nlc": lambda scan: correct_motion(scan.data, table(scan)),
    "mdreg": lambda scan: _by_slice(with_mdreg, scan),
    "elastix, groupwise": lambda scan: _by_slice(with_elastix, scan),
}


def motion() -> Table:
    """Score each correction by the fit that follows it, under the raw scan's noise."""
    yield ["Patient", "Correction", "RMSE of D/f/D*", "Organ D", "CPU seconds"]
    for movement, options in MOVEMENTS.items():
        scan = patient(**SCAN, **options)
        noise = estimate_noise(scan.data, table(scan))
        given = {"sigma": noise.base_sigma, "n_coils": noise.base_n_coils}
        for name, correct in CORRECTIONS.items():
            start = time.process_time()
            corrected = correct(scan)
            seconds = time.process_time() - start
            rmse, organ, _ = score(replace(scan, data=corrected), motion=False, **given)
            yield [movement, name, cell(rmse), cell(organ[0]), f"{seconds:.1f}"]
