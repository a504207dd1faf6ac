"""Which volumes of a scan are used, and at which b-values and directions."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from dipy.core.gradients import GradientTable, gradient_table
from numpy.typing import NDArray

from dipy_nlc.io.gradients import read_bvals, read_bvecs
from dipy_nlc.io.images import count_volumes
from dipy_nlc.io.paths import naming
from dipy_nlc.reconst.gradients import check_bvals, trace_gradient_table
from dipy_nlc.workflows.inputs import ScanOptions

_LOW_B = 50  # s/mm²; up to here, scanners often write no direction


@dataclass(frozen=True)
class Protocol:
    """The volumes that are used.

    Attributes
    ----------
    volumes : ndarray of int, shape (volumes,)
        Their places in the file.
    bvals : ndarray, shape (volumes,), or None
        In s/mm²; None without a b-value file.
    bvecs : ndarray, shape (volumes, 3), or None
        As written; None without a b-vector file.
    """

    volumes: NDArray[np.intp]
    bvals: NDArray[np.float64] | None = None
    bvecs: NDArray[np.float64] | None = None

    def gtab(self, *, directional: bool) -> GradientTable | None:
        """Return a table with the exact b-values, and real directions if asked."""
        if self.bvals is None:
            return None
        if not directional or self.bvecs is None or not self.bvecs.any():
            return trace_gradient_table(self.bvals)
        lengths = np.linalg.norm(self.bvecs, axis=1, keepdims=True)
        # DIPY would set b to 0 where the vector is zero.
        placeholders = np.tile([1.0, 0.0, 0.0], (len(lengths), 1))
        bvecs = np.divide(self.bvecs, lengths, out=placeholders, where=lengths > 0)
        return gradient_table(self.bvals, bvecs=bvecs, b0_threshold=0)


def read_protocol(files: Mapping[str, Path], options: ScanOptions) -> Protocol:
    """Read and check a subject's b-values and vectors, without reading its image."""
    count = count_volumes(files["dwi"])
    used = np.ones(count, bool)
    for index in options.exclude_volumes:
        if not -count <= index < count:
            raise ValueError(
                f"{files['dwi']}: has volumes 0 to {count - 1}, so --exclude_volumes "
                f"cannot name {index}."
            )
        used[index] = False
    if not used.any():
        raise ValueError(f"{files['dwi']}: --exclude_volumes leaves no volume.")
    if "bval" not in files:
        return Protocol(np.flatnonzero(used))
    bvals = read_bvals(files["bval"], count)
    with naming(files["bval"]):
        check_bvals(trace_gradient_table(bvals))
        if options.b_range:
            used &= _within(bvals, *options.b_range)
    volumes = np.flatnonzero(used)
    if "bvec" not in files:
        return Protocol(volumes, bvals[used])
    bvecs = read_bvecs(files["bvec"], count)[used]
    with naming(files["bvec"]):
        _check_vectors(bvecs, bvals[used], volumes)
    return Protocol(volumes, bvals[used], bvecs)


def _within(bvals: NDArray[np.float64], low: float, high: float) -> NDArray[np.bool_]:
    inside = (bvals >= low) & (bvals <= high)
    if np.unique(bvals[inside]).size < 2:
        raise ValueError(f"fewer than two b-values lie in --b_range {low:g} {high:g}.")
    near = bvals[~inside & (bvals >= 0.98 * low) & (bvals <= 1.02 * high)]
    if near.size:
        warnings.warn(
            f"b = {near[0]:g} lies just outside --b_range and is left out.",
            stacklevel=2,
        )
    return inside


def _check_vectors(
    bvecs: NDArray[np.float64], bvals: NDArray[np.float64], volumes: NDArray[np.intp]
) -> None:
    lengths = np.linalg.norm(bvecs, axis=1)
    weighted = bvals > _LOW_B
    # Converters give a derived image no vector, or an impossible one.
    undirected = weighted & ((lengths == 0) | (lengths > 1.5))
    if undirected.any() and np.any(weighted & ~undirected):
        listed = " ".join(map(str, volumes[undirected]))
        raise ValueError(
            f"volumes {listed} (counted from 0) have no direction though the others "
            "do, so they look like derived trace images. Leave them out with "
            f"--exclude_volumes {listed}, or give no b-vectors if they were measured."
        )
    if np.any(weighted & (lengths > 0) & (np.abs(lengths - 1) > 0.02)):
        warnings.warn(
            "Some b-vectors are not of unit length. If their length scales the "
            "b-value, write the scaled b-values; they are used as they stand.",
            stacklevel=2,
        )
