"""Repeat the study of losses for sum-of-squares images (ISMRM 2024, abstract 1766).

Networks are trained on simulated voxels and scored on unseen ones. Writes three
figures and a table, and prints the table as Markdown.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dipy_nlc import NLCADCModel, NLCIVIMModel, NoncentralChi, trace_gradient_table
from dipy_nlc.io.tables import write_table
from dipy_nlc.models.scalar import ScalarEquation
from dipy_nlc.simulation import Phantom, add_noise, uniform
from nlc_study_figures import BOUND, SCORES, plot_scores

Floats = NDArray[np.float64]
Row = dict[str, Any]

MODELS: dict[str, Any] = {"adc": NLCADCModel, "ivim": NLCIVIMModel}
# Each parameter's title and its name in the truth, in the order of `model_params`.
PARAMETERS = {
    "adc": {"S0": "S0", "ADC": "D"},
    "ivim": {"S0": "S0", "f": "f", "D*": "D_star", "D": "D"},
}
COIL_COUNTS = (2, 10)
RANGE_BINS = 10
AIR_SAMPLES = 10_000


class Method(NamedTuple):
    """How a network is trained."""

    loss: str
    fit_method: str = "autoencoder"
    sigma_from_air: bool = False


METHODS = {
    "MSE": Method("mse"),
    "NLR": Method("rician"),
    "NLR, air sigma": Method("rician", sigma_from_air=True),
    "NLC": Method("nlc"),
    "NLC, variational": Method("nlc", "variational"),
}


@dataclass(frozen=True)
class Protocol:
    """How much to simulate."""

    training_voxels: int = 100_000
    unseen_voxels: int = 100_000
    snrs: tuple[int, ...] = (10, 30)


QUICK = Protocol(500, 2000, (10,))


def rayleigh_sigma(phantom: Phantom, seed: int) -> float:
    """Return the sigma that air shows to someone who takes it for one coil's."""
    air = add_noise(np.zeros(AIR_SAMPLES), phantom.sigma, phantom.n_coils, seed)
    return float(np.sqrt(np.mean(air**2) / 2))


def estimate(
    model: str, method: Method, training: Phantom, unseen: Phantom, seed: int
) -> Floats:
    """Train on one phantom, and return (parameters, voxels) of the other."""
    noise = (training.sigma, training.n_coils)
    if method.sigma_from_air:
        noise = (rayleigh_sigma(training, seed), 1)
    fitter = MODELS[model](
        trace_gradient_table(training.bvals),
        *noise,
        loss=method.loss,
        fit_method=method.fit_method,
        refine=method.fit_method == "variational",
        robust=False,
        progress=False,
        seed=seed,
    )
    with warnings.catch_warnings():
        if method.sigma_from_air:
            warnings.filterwarnings("ignore", "The given sigma contradicts the data")
        sample = fitter.training_sample(training.data, size=len(training.data))
        return fitter.train_on([sample]).fit(unseen.data).model_params.T


def fisher_information(signals: Floats, n_coils: float) -> Floats:
    """Return what one magnitude tells of each noise-free signal, where sigma is 1.

    This is the mean squared score, by Gauss-Legendre quadrature. It rises from 0 at
    no signal to 1, the value for Gaussian noise.
    """
    nodes, weights = np.polynomial.legendre.leggauss(96)
    centre = np.sqrt(signals**2 + 2 * n_coils)[:, None]
    low, high = np.maximum(centre - 9, 0), centre + 9
    magnitudes = torch.from_numpy(low + (high - low) * (nodes + 1) / 2)
    signal = torch.tensor(signals)[:, None].repeat(1, len(nodes)).requires_grad_()
    log_density = NoncentralChi(signal, 1.0, n_coils).log_prob(magnitudes)
    (score,) = torch.autograd.grad(log_density.sum(), signal)
    integrand = (log_density.detach().exp() * score**2).numpy()
    return (integrand * (high - low) / 2) @ weights


def cramer_rao_variances(model: str, phantom: Phantom) -> Floats:
    """Return the least variance of an unbiased estimate, as (parameters, voxels)."""
    equation = ScalarEquation(MODELS[model].signal_model, phantom.bvals).double()
    linearised = equation.linearise(torch.from_numpy(true_params(model, phantom)))
    signals, jacobian = (np.stack(list(part)) / phantom.sigma for part in linearised)
    grid = np.linspace(signals.min(), signals.max(), 1000)
    information = np.interp(signals, grid, fisher_information(grid, phantom.n_coils))
    matrices = np.einsum("pbv,bv,qbv->vpq", jacobian, information, jacobian)
    return np.einsum("vpp->pv", np.linalg.inv(matrices))


def true_params(model: str, phantom: Phantom) -> Floats:
    """Return the truth as (parameters, voxels)."""
    return np.array([phantom.truth[name] for name in PARAMETERS[model].values()])


def along_range(values: Floats, name: str, phantom: Phantom) -> list[Floats]:
    """Split values into bins of a parameter, in percent of its mean true value.

    Being relative, the scores of the combined S0 are also those of one coil's.
    """
    position = phantom.truth["D" if name == "S0" else name]  # S0 does not vary
    percent = 100 * values / phantom.truth[name].mean()
    return np.array_split(percent[np.argsort(position)], RANGE_BINS)


def summarise(**scores: list[Any]) -> Row:
    """Return each score's mean over the bins, and its standard deviation."""
    row: Row = {}
    for name, by_bin in scores.items():
        row |= {name: np.mean(by_bin), f"{name}_spread": np.std(by_bin)}
    return row


def rms(values: Floats) -> float:
    """Return the root mean square."""
    return float(np.sqrt(np.mean(values**2)))


def experiment(
    model: str, n_coils: int, snr: int, protocol: Protocol, seed: int
) -> Iterator[Row]:
    """Yield a row of scores for each method and parameter, and then the bounds."""
    noise: Row = {"n_coils": n_coils, "snr": snr}
    training = uniform(model, voxels=protocol.training_voxels, seed=2 * seed, **noise)
    unseen = uniform(model, voxels=protocol.unseen_voxels, seed=2 * seed + 1, **noise)
    parameters = PARAMETERS[model].items()
    for title, method in METHODS.items():
        found = estimate(model, method, training, unseen, seed)
        errors = found - true_params(model, unseen)
        for (parameter, name), error in zip(parameters, errors, strict=True):
            bins = along_range(error, name, unseen)
            scores = summarise(
                bias=[part.mean() for part in bins],
                sd=[part.std() for part in bins],
                rmse=[rms(part) for part in bins],
            )
            yield noise | {"method": title, "parameter": parameter} | scores
    bounds = np.sqrt(cramer_rao_variances(model, unseen))
    for (parameter, name), bound in zip(parameters, bounds, strict=True):
        scores = summarise(sd=[rms(part) for part in along_range(bound, name, unseen)])
        yield noise | {"method": BOUND, "parameter": parameter} | scores


def markdown(rows: list[Row]) -> str:
    """Return one model's scores, with bias / SD / RMSE in each cell."""
    cells: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        key = (str(row["n_coils"]), str(row["snr"]), row["method"])
        if row["method"] == BOUND:
            text = f"SD {row['sd']:.1f}"
        else:
            text = f"{row['bias']:+.1f} / {row['sd']:.1f} / {row['rmse']:.1f}"
        cells.setdefault(key, []).append(text)
    header = ["N", "SNR", "Method", *dict.fromkeys(row["parameter"] for row in rows)]
    lines = [header, ["---"] * len(header)]
    lines += [[*key, *texts] for key, texts in cells.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: list[str] | None = None) -> None:
    """Run the study."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out_dir", type=Path, default=Path("nlc_study"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a rough run of seconds")
    options = parser.parse_args(argv)
    options.out_dir.mkdir(parents=True, exist_ok=True)
    protocol = QUICK if options.quick else Protocol()

    results: dict[str, list[Row]] = {}
    for model in MODELS:
        results[model] = [
            {"model": model, **row}
            for n_coils, snr in product(COIL_COUNTS, protocol.snrs)
            for row in experiment(model, n_coils, snr, protocol, options.seed)
        ]
        print(f"{model.upper()}: {' / '.join(SCORES.values())}, in percent\n")
        print(markdown(results[model]), end="\n\n", flush=True)

    rows = results["adc"] + results["ivim"]
    write_table(options.out_dir / "nlc_scores.csv", list(rows[0]), rows)
    figures = {"adc": results["adc"]}
    for n in COIL_COUNTS:
        figures[f"ivim_n{n}"] = [row for row in results["ivim"] if row["n_coils"] == n]
    for name, shown in figures.items():
        plot_scores(shown).savefig(options.out_dir / f"nlc_{name}.png", dpi=75)
    print(f"Figures and the table are in {options.out_dir}")


if __name__ == "__main__":
    main()
