"""Time the loss, the fits and the noise estimate, and measure their memory.

    python benchmarks/speed.py [--device cuda] [--largest 1000000]

Each fit runs in a process of its own. Run nothing else meanwhile.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from scipy import special

from dipy_nlc import NLCIVIMModel, NLCLoss, estimate_noise, trace_gradient_table
from dipy_nlc.simulation import abdomen

SAMPLES = 10**6


def best_time(call: Callable[[], object], repeats: int) -> float:
    """Return the shortest of several runs, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def time_losses(n_coils: int) -> list[float]:
    """Return the times of our loss, SciPy's and a Rician one, with their gradients."""
    rng = np.random.default_rng(0)
    v = rng.uniform(0.5, 30, SAMPLES).astype(np.float32)
    m = np.sqrt(rng.noncentral_chisquare(2 * n_coils, v**2)).astype(np.float32)
    predicted, measured = torch.tensor(v, requires_grad=True), torch.tensor(m)
    loss = NLCLoss(1.0, n_coils)

    def with_scipy() -> object:
        bessel = special.ive(n_coils - 1, m * v)
        log_prob = n_coils * np.log(m / v) + np.log(v * bessel) - (m - v) ** 2 / 2
        return -log_prob.mean(), v - m * special.ive(n_coils, m * v) / bessel

    def rician() -> object:
        bessel = torch.special.i0e(measured * predicted).log()
        value = ((measured - predicted) ** 2 / 2 - measured.log() - bessel).mean()
        return torch.autograd.grad(value, predicted)

    def ours() -> object:
        return torch.autograd.grad(loss(predicted, measured), predicted)

    return [best_time(ours, 20), best_time(with_scipy, 3), best_time(rician, 20)]


def time_fit(method: str, voxels: int, device: str) -> tuple[float, int, int]:
    """Fit a volume of tissue; return seconds, peak bytes, and the arrays' bytes."""
    phantom = abdomen()
    tissue = phantom.data[phantom.labels > 0]
    data = np.empty((voxels // 10**4, 100, 100, tissue.shape[1]), np.float32)
    rng = np.random.default_rng(0)
    for slab in data:
        slab[:] = tissue[rng.integers(len(tissue), size=slab.shape[:2])]
    gtab = trace_gradient_table(phantom.bvals)
    model = NLCIVIMModel(
        gtab,
        phantom.sigma,
        phantom.n_coils,
        fit_method=method,
        device=device,
        progress=False,
    )
    start = time.perf_counter()
    fit = model.fit(data)
    seconds = time.perf_counter() - start
    maps = [fit.model_params, *fit.std.values(), fit.status, fit.residual, fit.mask]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, peak, sum(array.nbytes for array in (data, *maps))


def time_abdomen(shape: tuple[int, int, int], air: bool, fit: bool) -> float:
    """Return the time of the default fit with the noise given, or of estimating it."""
    phantom = abdomen(shape=shape)
    body, gtab = phantom.labels > 0, trace_gradient_table(phantom.bvals)
    data = phantom.data if air else phantom.data * body[..., None]
    model = NLCIVIMModel(gtab, phantom.sigma, phantom.n_coils, progress=False)
    return best_time(
        lambda: model.fit(data, body) if fit else estimate_noise(data, gtab), 3
    )


def main() -> None:
    """Print the three tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--largest", type=int, default=10**7, help="voxels")
    options = parser.parse_args()

    print("| Method | Voxels | Seconds | Peak MB | Beyond data and maps, MB |")
    print("| --- | --- | --- | --- | --- |")
    fresh = multiprocessing.get_context("spawn")
    for method in ("variational", "autoencoder", "mle"):
        largest = options.largest if method == "variational" else 10**6
        for voxels in sorted({10**6, largest}):
            with ProcessPoolExecutor(1, fresh) as pool:
                job = pool.submit(time_fit, method, voxels, options.device)
                seconds, peak, held = job.result()
            cells = f"{seconds:.1f} | {peak / 1e6:.0f} | {(peak - held) / 1e6:.0f}"
            print(f"| {method} | {voxels:,} | {cells} |", flush=True)

    print("\n| N | `NLCLoss`, ms | SciPy `ive`, ms | Rician on `i0e`, ms |")
    print("| --- | --- | --- | --- |")
    for n_coils in (1, 2, 8):
        cells = " | ".join(f"{1000 * seconds:.0f}" for seconds in time_losses(n_coils))
        print(f"| {n_coils} | {cells} |")

    print("\n| Abdomen | Default fit, s | Noise with air, s | Noise without air, s |")
    print("| --- | --- | --- | --- |")
    for shape in ((96, 96, 8), (192, 192, 16)):
        runs = ((True, True), (True, False), (False, False))
        cells = " | ".join(f"{time_abdomen(shape, *run):.1f}" for run in runs)
        print(f"| {shape} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
