"""Repeat the study of SNR methods under learned denoising (ISMRM abstract 4047).

The vendor's network is not public. A small one, trained here, stands in for it.
Writes four figures and three tables.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

import snr_study_figures as snr_study
from dipy_nlc import snr
from dipy_nlc.io.tables import write_table
from dipy_nlc.simulation import RepeatedScan, disc, repeated_scan

FACTORS = {
    "Fourier": 0,
    "Denoised 0.3": 0.3,
    "Denoised 0.5": 0.5,
    "Denoised 0.75": 0.75,
}
METHODS = ("conventional", "difference", "multiple_acquisition")
Row = dict[str, Any]


@dataclass(frozen=True)
class Protocol:
    """How much to simulate."""

    size: int = 120
    repeats: int = 50
    training_steps: int = 2000
    levels: tuple[int, ...] = (10, 20, 40, 80)
    averages: tuple[int, ...] = (1, 2, 4, 8, 16)
    accelerations: tuple[int, ...] = (1, 2, 3, 4, 5)


QUICK = Protocol(48, 8, 150, (10, 40), (1, 4), (1, 2))


class NoiseNetwork(nn.Module):
    """Predicts an image's noise. With no biases, it works at any intensity scale."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for channels, reach in ((1, 1), (width, 2), (width, 3), (width, 2)):
            layers.append(nn.Conv2d(channels, width, 3, 1, reach, reach, bias=False))
            layers.append(nn.LeakyReLU())
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 1, 3, 1, 1, bias=False))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the noise of real images of shape (batch, 1, x, y)."""
        smooth = nn.functional.avg_pool2d(images, 5, 1, 2, count_include_pad=False)
        return self.layers(images - smooth)


def train_network(steps: int, seed: int) -> NoiseNetwork:
    """Train on random shapes and ripples; the network never sees the phantoms."""
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = NoiseNetwork()
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        fields = rng.normal(size=(3, 12, 1, 32, 32))
        fields = ndimage.gaussian_filter(fields, rng.uniform(2, 7), axes=(-2, -1))
        outline, insert, ripples = fields / fields.std()
        inside = (
            1 + 0.5 * (insert > 0.7) + rng.uniform(0, 0.15, (12, 1, 1, 1)) * ripples
        )
        levels = np.exp(rng.uniform(np.log(3), np.log(100), (12, 1, 1, 1)))
        clean = torch.tensor(levels * (outline > -0.5) * inside, dtype=torch.float32)
        noise = torch.tensor(rng.normal(size=clean.shape), dtype=torch.float32)
        loss = nn.functional.smooth_l1_loss(network(clean + noise), noise)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network


@torch.no_grad()
def reconstruct(scan: RepeatedScan, network: NoiseNetwork) -> dict[str, np.ndarray]:
    """Return magnitudes with each factor's share of the predicted noise removed."""
    noise = np.zeros_like(scan.complex_data)
    for repeat in range(noise.shape[-1]):
        image = scan.complex_data[:, :, 0, repeat]
        parts = torch.from_numpy(np.stack([image.real, image.imag]))
        real, imaginary = network(parts[:, None])[:, 0].numpy()
        noise[:, :, 0, repeat] = real + 1j * imaginary
    return {name: abs(scan.complex_data - f * noise) for name, f in FACTORS.items()}


def measure(data: np.ndarray, scan: RepeatedScan, n_coils: int = 1) -> Row:
    """Apply each method as a user would: to one image, one pair or all repeats."""
    step = np.ones((3, 3, 1), bool)
    region = ndimage.binary_erosion(scan.mask, step, 3)
    air = ~ndimage.binary_dilation(scan.mask, step, 3)
    signal = scan.signal[region]
    error = data[region] - signal[:, None]
    return {
        "conventional": snr.conventional(data[..., 0], region, air, n_coils),
        "difference": snr.difference(data[..., 0], data[..., 1], region),
        "multiple_acquisition": snr.multiple_acquisition(data, region),
        "true_fourier": signal.mean() / np.sqrt(np.mean(scan.sigma[region] ** 2)),
        # Unlike SNR, this counts the detail that a denoiser removes from every repeat.
        "signal_to_error": signal.mean() / np.sqrt(np.mean(error**2)),
    }


class Study:
    """The three experiments, on a uniform and a textured phantom."""

    def __init__(self, protocol: Protocol, seed: int, out_dir: Path) -> None:
        self.protocol, self.out_dir = protocol, out_dir
        self.seeds: Iterator[int] = count(1000 * seed)
        self.network = train_network(protocol.training_steps, next(self.seeds))
        shape = (protocol.size, protocol.size, 1)
        self.phantoms = {"Uniform": disc(shape), "Textured": disc(shape, textured=True)}

    def scan(self, image: np.ndarray, **settings: Any) -> RepeatedScan:
        """Acquire the repeats of one series, with noise of its own."""
        repeats, seed = self.protocol.repeats, next(self.seeds)
        return repeated_scan(image, repeats=repeats, seed=seed, **settings)

    def accuracy(self) -> None:
        """Compare the methods with the truth, on four slices of sums of squares."""
        image = np.repeat(self.phantoms["Uniform"], 4, axis=-1)
        rows = []
        for n_coils, level in product((1, 8), self.protocol.levels):
            scan = self.scan(image, snr=level, n_coils=n_coils)
            found = measure(scan.data, scan, n_coils)
            for method in METHODS:
                corrected = snr.without_floor(found[method], n_coils, method=method)
                found[f"{method}_without_floor"] = float(corrected)
            rows.append({"n_coils": n_coils, **found})
        self.write("snr_accuracy.csv", rows)
        for n_coils in (1, 8):
            print_agreement(f"N = {n_coils}", select(rows, n_coils=n_coils))

    def one_channel(self) -> None:
        """Vary the signal level, and at the lowest level the number of averages."""
        lowest, *higher = self.protocol.levels
        series = [(lowest, averages) for averages in self.protocol.averages]
        series += [(level, 1) for level in higher]
        rows, maps = [], {name: {} for name in self.phantoms}
        for phantom, (level, averages) in product(self.phantoms, series):
            settings = {"snr": level, "averages": averages, "n_coils": 1}
            scan = self.scan(self.phantoms[phantom], reconstruction="sense", **settings)
            for name, data in reconstruct(scan, self.network).items():
                keys = {"phantom": phantom, "level": level, "averages": averages}
                rows.append({**keys, "reconstruction": name, **measure(data, scan)})
                if level == higher[0]:
                    maps[phantom][name] = in_object(
                        snr.multiple_acquisition(data), scan
                    )
        self.write("snr_one_channel.csv", rows)
        groups = {
            "Fourier": select(rows, reconstruction="Fourier"),
            "Denoised": [row for row in rows if row["reconstruction"] != "Fourier"],
        }
        for name, group in groups.items():
            print_agreement(name, group)
        curves = {
            phantom: {
                name: select(rows, phantom=phantom, level=lowest, reconstruction=name)
                for name in FACTORS
            }
            for phantom in self.phantoms
        }
        self.draw("snr_maps.png", snr_study.plot_map_grid(maps, "SNR", scale_by="row"))
        self.draw("snr_agreement.png", snr_study.plot_method_agreement(groups))
        self.draw("snr_averages.png", snr_study.plot_averages(curves))

    def parallel_imaging(self) -> None:
        """Accelerate 32 correlated channels, and compare g with the analytic map."""
        settings = {"snr": 100, "n_coils": 32, "correlation": 0.2}
        rows, maps, unaccelerated = [], {"Analytic": {}}, {}
        for phantom, r in product(self.phantoms, self.protocol.accelerations):
            image = self.phantoms[phantom]
            scan = self.scan(image, reconstruction="sense", acceleration=r, **settings)
            analytic = in_object(scan.g_factor, scan)
            for name, data in reconstruct(scan, self.network).items():
                snr_map = in_object(snr.multiple_acquisition(data), scan)
                row = {"phantom": phantom, "acceleration": r, "reconstruction": name}
                row |= measure(data, scan)
                rows.append(row)
                if r == 1:
                    unaccelerated[name] = snr_map
                    continue
                g_map = snr.g_factor(unaccelerated[name], snr_map, r)
                row["g_analytic"] = np.nanmedian(analytic)
                row["g_measured"] = np.nanmedian(g_map)
                row["g_ratio"] = np.nanmedian(g_map / analytic)
                row["g_r_squared"] = snr.agreement(analytic, g_map).r_squared
                if phantom == "Uniform" and name in ("Fourier", "Denoised 0.75"):
                    maps["Analytic"][f"R = {r}"] = analytic
                    maps.setdefault(name, {})[f"R = {r}"] = g_map
        self.write("snr_parallel_imaging.csv", rows)
        self.draw(
            "snr_gfactor.png", snr_study.plot_map_grid(maps, "g", scale_by="column")
        )

    def write(self, name: str, rows: list[Row]) -> None:
        """Save a table."""
        write_table(self.out_dir / name, list(rows[-1]), rows)

    def draw(self, name: str, figure: Any) -> None:
        """Save a figure."""
        figure.savefig(self.out_dir / name, dpi=75)


def in_object(values: np.ndarray, scan: RepeatedScan) -> np.ndarray:
    """Return the slice of a map, with NaN in air."""
    return np.where(scan.mask, values, np.nan)[:, :, 0]


def select(rows: list[Row], **wanted: Any) -> list[Row]:
    """Return the rows that have these values."""
    return [row for row in rows if wanted.items() <= row.items()]


def print_agreement(title: str, rows: list[Row]) -> None:
    """Print how both region methods agree with the repeats."""
    for method in METHODS[:2]:
        fit = snr.agreement(
            [r["multiple_acquisition"] for r in rows], [r[method] for r in rows]
        )
        print(
            f"{title}, {method}: slope {fit.slope:.3f}, intercept {fit.intercept:.2f}, "
            f"r^2 {fit.r_squared:.4f}, bias {fit.bias:.2f}, "
            f"limits {fit.limits[0]:.2f} to {fit.limits[1]:.2f}"
        )


def main(argv: list[str] | None = None) -> None:
    """Run the study."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out_dir", type=Path, default=Path("snr_study"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a rough run of seconds")
    options = parser.parse_args(argv)
    options.out_dir.mkdir(parents=True, exist_ok=True)
    study = Study(QUICK if options.quick else Protocol(), options.seed, options.out_dir)
    study.accuracy()
    study.one_channel()
    study.parallel_imaging()
    print(f"Figures and tables are in {options.out_dir}")


if __name__ == "__main__":
    main()
