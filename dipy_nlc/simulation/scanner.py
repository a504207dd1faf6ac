"""Repeated multi-coil acquisitions, simulated in k-space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import dft

from dipy_nlc.simulation.coils import channel_correlation, coil_sensitivities
from dipy_nlc.simulation.phantom import plane_coordinates, require_positive

BRIGHTNESS = 1000.0


@dataclass(frozen=True)
class RepeatedScan:
    """Repeats of one image, with the analytic truth.

    Attributes
    ----------
    data : ndarray, shape (x, y, z, repeats)
        Magnitudes, float32.
    complex_data : ndarray, shape (x, y, z, repeats), or None
        The images before their magnitude is taken; None after a sum of squares.
    signal : ndarray, shape (x, y, z)
        Noise-free magnitude.
    sigma : ndarray, shape (x, y, z)
        Standard deviation of the combined image, far above the noise floor.
    g_factor : ndarray, shape (x, y, z)
        Geometry factor; 1 without acceleration.
    """

    data: NDArray[np.float32]
    complex_data: NDArray[np.complex64] | None
    signal: NDArray[np.float64]
    sigma: NDArray[np.float64]
    g_factor: NDArray[np.float64]

    @property
    def snr(self) -> NDArray[np.float64]:
        """True SNR, shape (x, y, z)."""
        return self.signal / self.sigma

    @property
    def mask(self) -> NDArray[np.bool_]:
        """Where the object is, shape (x, y, z)."""
        return self.signal > 0


def disc(
    shape: Sequence[int] = (120, 120, 1), *, textured: bool = False
) -> NDArray[np.float64]:
    """Return a noise-free disc in air, to be scanned by `repeated_scan`.

    Parameters
    ----------
    shape : sequence of 3 ints
        Size of the grid.
    textured : bool
        Add ripples, a dark and a bright insert, and a row of fine bars.

    Returns
    -------
    ndarray
        0 in air and 1 in the disc; 0.4 to 1.6 if textured.
    """
    x, y = plane_coordinates(shape)
    image = np.ones(x.shape)
    if textured:
        image += 0.25 * np.sin(9 * x + 4 * y**2) * np.cos(7 * y - 3 * x)
        image[np.hypot(x + 0.3, y - 0.2) < 0.17] = 0.4
        image[np.hypot(x - 0.3, y - 0.2) < 0.12] = 1.6
        bars = (np.abs(x) < 0.4) & (np.abs(y + 0.35) < 0.1)
        image[bars] = 1 + 0.4 * np.sign(np.sin(60 * x[bars]))
    return image * (np.hypot(x, y) < 0.75)


def repeated_scan(
    image: ArrayLike | None = None,
    *,
    repeats: int = 50,
    snr: float = 40,
    n_coils: int = 8,
    reconstruction: str = "sos",
    acceleration: int = 1,
    correlation: float = 0,
    averages: int = 1,
    seed: int = 0,
) -> RepeatedScan:
    """Scan an object repeatedly with a ring of coils.

    Parameters
    ----------
    image : array_like, shape (x, y, z), optional
        The object; a uniform `disc` by default. A value of 1 is stored as 1000.
    repeats : int
        Number of acquisitions.
    snr : float
        SNR where the object is 1, for one unaccelerated average and
        uncorrelated channels.
    n_coils : int
        Number of channels.
    reconstruction : {"sos", "sense"}
        Root sum of squares, or SENSE with the true sensitivities and covariance.
    acceleration : int
        Every R-th line along y is acquired. Above 1 it needs SENSE.
    correlation : float
        Noise correlation of neighbouring channels, from 0 to below 1.
    averages : int
        Number of k-space averages in each repeat.
    seed : int
        Seed of the noise.

    Returns
    -------
    RepeatedScan
        The repeats, and the true signal, noise and g-factor.
    """
    signal = BRIGHTNESS * np.asarray(disc() if image is None else image, float)
    if signal.ndim != 3 or not np.all(np.isfinite(signal) & (signal >= 0)):
        raise ValueError("image must have three axes and finite values of 0 or more.")
    require_positive(snr=snr, averages=averages)
    _check_protocol(repeats, n_coils, reconstruction, acceleration, correlation)
    n_coils, acceleration, repeats = int(n_coils), int(acceleration), int(repeats)
    width, height, slices = signal.shape
    if height < 2 * acceleration:
        raise ValueError(f"{height} lines are too few for acceleration {acceleration}.")

    coils = coil_sensitivities((width, height), n_coils)
    covariance = channel_correlation(n_coils, correlation)
    covariance *= (BRIGHTNESS / snr) ** 2 / averages
    mixing = np.linalg.cholesky(covariance).T
    # The readout is fully sampled, so only the transform along y needs simulating.
    encode = dft(height, scale="sqrtn")[::acceleration]
    weights = coils.conj() @ np.linalg.inv(covariance)
    if reconstruction == "sense":
        information = (weights @ coils.mT) * (encode.conj().T @ encode)
        unfold = np.linalg.inv(information)
        sigma = np.sqrt(np.diagonal(unfold, axis1=1, axis2=2).real)
        unaccelerated = np.sum(weights * coils, axis=-1).real ** -0.5
        g_factor = sigma / (np.sqrt(acceleration) * unaccelerated)
    else:
        sigma = np.sqrt(np.sum((coils.conj() @ covariance) * coils, axis=-1).real)
        g_factor = np.ones_like(sigma)

    rng = np.random.default_rng(seed)
    images: NDArray[Any] = np.empty((*signal.shape, repeats), np.complex64)
    for z in range(slices):
        clean = encode @ (coils * signal[:, :, z, None])
        for repeat in range(repeats):
            real, imaginary = rng.standard_normal((2, *clean.shape)) @ mixing
            per_coil = encode.conj().T @ (clean + real + 1j * imaginary)
            if reconstruction == "sense":
                matched = np.sum(weights * per_coil, axis=-1, keepdims=True)
                images[:, :, z, repeat] = (unfold @ matched)[..., 0]
            else:
                images[:, :, z, repeat] = np.linalg.norm(per_coil, axis=-1)
    return RepeatedScan(
        data=np.abs(images),
        complex_data=images if reconstruction == "sense" else None,
        signal=signal,
        sigma=np.repeat(sigma[..., None], slices, axis=-1),
        g_factor=np.repeat(g_factor[..., None], slices, axis=-1),
    )


def _check_protocol(
    repeats: int,
    n_coils: int,
    reconstruction: str,
    acceleration: int,
    correlation: float,
) -> None:
    counts = {"repeats": repeats, "n_coils": n_coils, "acceleration": acceleration}
    for name, count in counts.items():
        if not (count >= 1 and float(count).is_integer()):
            raise ValueError(f"{name} must be a whole number from 1, not {count}.")
    if reconstruction not in ("sos", "sense"):
        raise ValueError(
            f"reconstruction must be 'sos' or 'sense', not {reconstruction!r}."
        )
    if acceleration > 1 and reconstruction == "sos":
        raise ValueError("A sum of squares cannot unfold: acceleration needs 'sense'.")
    if acceleration > n_coils:
        raise ValueError(
            f"acceleration {acceleration} needs at least that many coils, "
            f"not {n_coils:g}."
        )
    if not 0 <= correlation < 1:
        raise ValueError(f"correlation must be from 0 to below 1, not {correlation}.")
