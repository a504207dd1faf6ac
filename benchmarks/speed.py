"""Time the fits beside other packages', and write the tables of doc/speed.md.

    python benchmarks/speed.py [million growth small correction loss gpu]

Large fits run in processes of their own. Run nothing else meanwhile. The table "small"
needs IVIM-NET, from benchmarks/requirements.txt, and "gpu" needs CUDA.
"""

import io
import multiprocessing
import os
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tables
import torch
from peer_fitters import OURS, PEERS, Task
from scipy import special
from tables import Table

from dipy_nlc import NLCIVIMModel, NLCLoss, correct_noise_floor, trace_gradient_table
from dipy_nlc.simulation import abdomen, patient

METHODS = ("variational", "mle")
SAMPLES = 10**6


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest of some runs, with their messages hidden."""
    times, hidden = [], io.StringIO()
    for _ in range(repeats):
        with (
            redirect_stdout(hidden),
            redirect_stderr(hidden),
            warnings.catch_warnings(action="ignore"),
        ):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return min(times)


class Timing(NamedTuple):
    """Each fit's seconds in one process, and its peak MB: in all, and beyond arrays."""

    voxels: int
    seconds: list[float]
    peak: float
    working: float


def _load_scan(path: Path) -> list[np.ndarray]:
    with np.load(path) as arrays:
        return [arrays[name] for name in ("data", "mask", "bvals")]


def _time_fits(scan: Path, fits: int, options: dict[str, Any]) -> Timing:
    data, mask, bvals = _load_scan(scan)
    model = NLCIVIMModel(trace_gradient_table(bvals), progress=False, **options)
    held = []

    def fit() -> None:
        found = model.fit(data, mask)
        maps = found.status, found.residual, found.log_likelihood, *found.std.values()
        held.append(sum(x.nbytes for x in (data, mask, found.model_params, *maps)))

    times = [seconds(fit) for _ in range(fits)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Timing(int(mask.sum()), times, peak / 1e6, (peak - held[0]) / 1e6)


def in_new_process(call: Callable[..., Any], *args: Any) -> Any:
    """Return a call's result from a process of its own, so that its memory is too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *args).result()


def time_fits(scan: Path, fits: int, **options: Any) -> Timing:
    """Fit a scan several times in a new process, with the noise estimated."""
    return in_new_process(_time_fits, scan, fits, {"device": "cpu"} | options)


def _save_scan(path: Path, large: bool) -> None:
    phantom = abdomen(shape=(256, 256, 32))
    data, mask = phantom.data, phantom.labels > 0
    if large:
        places = np.ix_(
            *(np.arange(n) % k for n, k in zip((512, 512, 80), mask.shape, strict=True))
        )
        data, mask = data[places], mask[places]
    np.savez(path, data=data, mask=mask, bvals=phantom.bvals)


@contextmanager
def large_scan(*, ten_million: bool = False) -> Iterator[Path]:
    """Yield the file of an abdomen with a million voxels of tissue, or of ten."""
    with TemporaryDirectory() as folder:
        in_new_process(_save_scan, Path(folder, "scan.npz"), ten_million)
        yield Path(folder, "scan.npz")


@contextmanager
def empty_compile_cache() -> Iterator[None]:
    """Let new processes start from no compiled kernel."""
    with (
        TemporaryDirectory() as folder,
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
    ):
        yield


def dipy_seconds_per_voxel() -> float:
    """Return the pace of DIPY's IVIM fit, in the same tissue."""
    phantom = abdomen()
    some = (phantom.labels > 0) & (
        np.random.default_rng(0).random(phantom.labels.shape) < 0.03
    )
    return (
        seconds(partial(PEERS["dipy"].fit, Task(phantom.data, some, phantom.bvals)), 2)
        / some.sum()
    )


def million() -> Table:
    """Time a million voxels with each state of the compiler."""
    yield [
        "Method",
        "Eager, s",
        "Cold cache",
        "Warm cache",
        "Later fits",
        "Times DIPY",
        "Peak MB",
    ]
    with large_scan() as scan:
        for method in METHODS:
            eager = time_fits(scan, 1, fit_method=method, compiled=False)
            with empty_compile_cache():
                cold, warm = (
                    time_fits(scan, n, fit_method=method, compiled=True) for n in (1, 3)
                )
            first, later = warm.seconds[0], min(warm.seconds[1:])
            dipy = dipy_seconds_per_voxel() * warm.voxels
            times = (f"{x:.1f}" for x in (*eager.seconds, *cold.seconds, first, later))
            ratios = f"{dipy / first:.0f}, later {dipy / later:.0f}"
            yield [method, *times, ratios, f"{max(cold.peak, warm.peak):.0f}"]


def growth() -> Table:
    """Compare ten million voxels with one, in a new process with a warm cache."""
    yield ["Method", "Voxels", "µs a voxel", "MB beyond data and maps"]
    with large_scan() as small, large_scan(ten_million=True) as large:
        for method in METHODS:
            time_fits(small, 1, fit_method=method, compiled=True)
            for scan in (small, large):
                found = time_fits(scan, 1, fit_method=method, compiled=True)
                pace = 1e6 * found.seconds[0] / found.voxels
                yield [
                    method,
                    f"{found.voxels:,}",
                    f"{pace:.1f}",
                    f"{found.working:.0f}",
                ]


def small() -> Table:
    """Time the default fit beside IVIM-NET's; slices are the median of five."""
    yield ["Scan", "Voxels", "Default, s", "IVIM-NET, s"]
    for name, shape, count in (
        ("One slice", (100, 100, 1), 5),
        ("Eight", (96, 96, 8), 1),
    ):
        scans = [patient(shape=shape, seed=seed) for seed in range(count)]
        tasks = [Task(scan.data, scan.labels > 0, scan.bvals) for scan in scans]
        times = [
            [seconds(partial(x.fit, task)) for x in (OURS["unaided"], PEERS["ivimnet"])]
            for task in tasks
        ]
        yield [
            name,
            f"{tasks[0].mask.sum():,}",
            *(f"{x:.1f}" for x in np.median(times, 0)),
        ]


def correction() -> Table:
    """Time ``correct_noise_floor`` on 48 x 48 x 16 voxels."""
    yield ["Volumes", "Seconds"]
    for volumes in (30, 300):
        scan = patient(shape=(48, 48, 16), bvals=np.linspace(0, 1000, volumes))
        correct = partial(
            correct_noise_floor, scan.data, trace_gradient_table(scan.bvals)
        )
        yield [str(volumes), f"{seconds(correct):.1f}"]


def _time_losses(n_coils: int) -> list[float]:
    rng = np.random.default_rng(0)
    v = rng.uniform(0.5, 30, SAMPLES).astype(np.float32)
    m = np.sqrt(rng.noncentral_chisquare(2 * n_coils, v**2)).astype(np.float32)
    predicted, measured = torch.tensor(v, requires_grad=True), torch.tensor(m)
    nlc = NLCLoss(1.0, n_coils)

    def with_scipy() -> object:
        bessel = special.ive(n_coils - 1, m * v)
        log_prob = n_coils * np.log(m / v) + np.log(v * bessel) - (m - v) ** 2 / 2
        return -log_prob.mean(), v - m * special.ive(n_coils, m * v) / bessel

    def rician() -> object:
        bessel = torch.special.i0e(measured * predicted).log()
        value = ((measured - predicted) ** 2 / 2 - measured.log() - bessel).mean()
        return torch.autograd.grad(value, predicted)

    def ours() -> object:
        return torch.autograd.grad(nlc(predicted, measured), predicted)

    return [seconds(ours, 20), seconds(with_scipy, 3), seconds(rician, 20)]


def loss() -> Table:
    """Time our loss, SciPy's and a Rician one, with their gradients."""
    yield ["N", "`NLCLoss`, ms", "SciPy `ive`", "Rician on `i0e`"]
    for n_coils in (1, 8):
        yield [str(n_coils), *(f"{1000 * x:.0f}" for x in _time_losses(n_coils))]


def _time_gpu(small: Path, large: Path, method: str) -> list[float]:
    data, mask, bvals = _load_scan(small)
    gtab = trace_gradient_table(bvals)
    model = NLCIVIMModel(gtab, fit_method=method, progress=False, device="cuda")
    times = [seconds(partial(model.fit, data, mask)) for _ in range(2)]
    data, mask, _ = _load_scan(large)
    times += [seconds(partial(model.fit, data, mask))]
    return [*times, torch.cuda.max_memory_allocated() / 1e9]


def gpu() -> Table:
    """Time a million voxels twice and then ten million, in one new process."""
    yield ["Method", "10⁶ voxels, s", "Again", "10⁷", "GPU's GB"]
    with large_scan() as small, large_scan(ten_million=True) as large:
        for method in METHODS:
            found = in_new_process(_time_gpu, small, large, method)
            yield [method, *(f"{x:.1f}" for x in found)]


if __name__ == "__main__":
    on_gpu = [gpu] if torch.cuda.is_available() else []
    tables.main(__doc__, million, growth, small, correction, loss, *on_gpu)
