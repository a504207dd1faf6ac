"""Trace-weighted phantoms for the ADC and IVIM models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_nlc.simulation.phantom import (
    Phantom,
    add_noise,
    plane_coordinates,
    require_positive,
)

ADC_BVALS = np.linspace(0, 1000, 10)
IVIM_BVALS = np.array([0, 10, 20, 30, 50, 80, 100, 200, 400, 800.0])
BODY_BVALS = np.array(
    [0, 0, 10, 20, 30, 50, 75, 100, 150, 250, 400, 600, 800, 800, 1000, 1000.0]
)
LOWEST_AVERAGED_B = 400


class Tissue(NamedTuple):
    """One tissue of `abdomen`.

    ``S0`` is relative, ``D`` and ``D_star`` are in mm²/s, and ``ellipse`` is the
    centre (x, y) and the two half-axes in a slice that spans -1 to 1.
    """

    S0: float
    D: float
    f: float
    D_star: float
    ellipse: tuple[float, float, float, float]


TISSUES = {
    "muscle": Tissue(0.55, 1.47e-3, 0.10, 0.031, (0.0, 0.0, 0.86, 0.72)),
    "liver": Tissue(0.80, 1.09e-3, 0.23, 0.070, (-0.36, -0.08, 0.38, 0.44)),
    "kidney": Tissue(1.40, 1.89e-3, 0.19, 0.041, (0.40, 0.32, 0.20, 0.22)),
    "pancreas": Tissue(1.00, 1.41e-3, 0.20, 0.025, (0.36, -0.22, 0.26, 0.14)),
    "fluid": Tissue(1.80, 3.00e-3, 0.01, 0.020, (0.02, 0.48, 0.10, 0.10)),
    "lesion": Tissue(0.80, 0.70e-3, 0.08, 0.020, (-0.40, -0.10, 0.07, 0.07)),
}


def uniform(
    model: str,
    *,
    voxels: int = 100_000,
    snr: float = 10,
    n_coils: float = 2,
    seed: int = 0,
) -> Phantom:
    """Simulate voxels whose parameters are drawn uniformly, without air.

    Parameters
    ----------
    model : {"adc", "ivim"}
        Signal equation. Each has its own ten b-values.
    voxels : int
        Number of voxels.
    snr : float
        SNR of one coil: its S0 is 1 and sigma is ``1 / snr``.
    n_coils : float
        Number of coils.
    seed : int
        Seed of the parameters and the noise.

    Returns
    -------
    Phantom
        Data of shape (voxels, 10). The truth holds ``S0`` and ``D``, and for IVIM
        ``f`` and ``D_star``.
    """
    if model not in ("adc", "ivim"):
        raise ValueError(f"model must be 'adc' or 'ivim', not {model!r}.")
    require_positive(voxels=voxels, snr=snr, n_coils=n_coils)
    rng = np.random.default_rng(seed)
    truth = {
        "S0": np.full(voxels, np.sqrt(n_coils)),
        "D": rng.uniform(0.4e-3, 2e-3, voxels),
    }
    if model == "ivim":
        truth["f"] = rng.uniform(0.1, 0.5, voxels)
        truth["D_star"] = rng.uniform(0.01, 0.15, voxels)
    bvals = (IVIM_BVALS if model == "ivim" else ADC_BVALS).copy()
    data = add_noise(ivim_signal(bvals, **truth), 1 / snr, n_coils, rng)
    return Phantom(data, bvals, 1 / snr, n_coils, truth)


def abdomen(
    *,
    shape: Sequence[int] = (96, 96, 8),
    snr: float = 20,
    n_coils: float = 8,
    seed: int = 0,
    tissues: Mapping[str, Tissue] = TISSUES,
    peak: float = 1,
    averages: int = 1,
    kurtosis: float = 0,
) -> Phantom:
    """Simulate an IVIM scan of a slab with air, shading and 10% spread per tissue.

    Parameters
    ----------
    shape : sequence of 3 ints
        Size of the grid.
    snr : float
        Combined S0 of a tissue of relative S0 = 1, over sigma.
    n_coils : float
        Number of coils.
    seed : int
        Seed of the parameters and the noise.
    tissues : mapping of str to Tissue
        Painted in order, and labelled from 1.
    peak : float
        Sigma rises smoothly to this multiple at the centre, as a g-factor does.
    averages : int
        Volumes with b >= 400 s/mm² are the mean of this many magnitude images.
    kurtosis : float
        Bends the decay of every tissue but ``"fluid"``.

    Returns
    -------
    Phantom
        Sixteen volumes, b = 0 to 1000 s/mm². The truth holds ``S0``, ``D``, ``f``
        and ``D_star``. ``sigma`` is a map unless ``peak`` is 1.
    """
    require_positive(snr=snr, n_coils=n_coils, peak=peak, averages=averages)
    if not 0 <= kurtosis < np.inf:
        raise ValueError(f"kurtosis must be finite and at least 0, not {kurtosis}.")
    rng = np.random.default_rng(seed)
    x, y = plane_coordinates(shape)
    labels = np.zeros(x.shape, np.uint8)
    means = np.zeros((*x.shape, 4))
    bend = np.zeros(x.shape)
    for label, (name, tissue) in enumerate(tissues.items(), start=1):
        centre_x, centre_y, half_x, half_y = tissue[4]
        inside = np.hypot((x - centre_x) / half_x, (y - centre_y) / half_y) < 1
        labels[inside] = label
        means[inside] = tissue[:4]
        bend[inside] = 0 if name == "fluid" else kurtosis
    S0, D, f, D_star = np.moveaxis(means * rng.lognormal(0, 0.1, means.shape), -1, 0)
    shading = 1000 * (1 + 0.25 * y)
    truth = {"S0": S0 * shading, "D": D, "f": np.minimum(f, 1), "D_star": D_star}

    signal = ivim_signal(BODY_BVALS, **truth, K=bend)
    sigma_map = 1000 / snr * (1 + (peak - 1) * np.exp(-(x**2 + y**2) / 0.3))
    data = add_noise(signal, sigma_map[..., None], n_coils, rng)
    averaged = BODY_BVALS >= LOWEST_AVERAGED_B
    for _ in range(averages - 1):
        data[..., averaged] += add_noise(
            signal[..., averaged], sigma_map[..., None], n_coils, rng
        )
    data[..., averaged] /= averages
    sigma = 1000 / snr if peak == 1 else sigma_map
    return Phantom(data, BODY_BVALS.copy(), sigma, n_coils, truth, labels)


def ivim_signal(
    bvals: NDArray[np.float64],
    S0: ArrayLike,
    D: ArrayLike,
    f: ArrayLike = 0,
    D_star: ArrayLike = 0,
    K: ArrayLike = 0,
) -> NDArray[np.float64]:
    """Return the decay at ``bvals``, as (..., volumes)."""
    # Written apart from `models`, so that a slip there cannot hide in the truth.
    slow, fast = np.multiply.outer(D, bvals), np.multiply.outer(D_star, bvals)
    tissue = np.exp(np.expand_dims(K, -1) * slow**2 / 6 - slow)
    blood = np.expand_dims(f, -1)
    return np.expand_dims(S0, -1) * (blood * np.exp(-fast) + (1 - blood) * tissue)
