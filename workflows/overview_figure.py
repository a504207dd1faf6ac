"""Draw the README's picture: a simulated patient, and two fits of it."""

import argparse

from matplotlib.figure import Figure

from dipy_nlc import NLCIVIMModel, trace_gradient_table
from dipy_nlc.simulation import patient


def main() -> None:
    """Fit with the noise estimated, and save D and f beside the truth."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the PNG file to write")
    picture = parser.parse_args().picture
    scan = patient()
    gtab = trace_gradient_table(scan.bvals)
    body = scan.labels > 0
    maps = {"Truth": (scan.truth["D"] * body, scan.truth["f"] * body)}
    for name, options in {
        "Least squares": {"loss": "mse", "fit_method": "mle"},
        "dipy_nlc": {},
    }.items():
        fit = NLCIVIMModel(gtab, **options).fit(scan.data, body)
        maps[name] = (fit.D, fit.perfusion_fraction)

    figure = Figure(figsize=(13, 2.2), layout="constrained")
    scales = [("D, 10⁻³ mm²/s", 1000, 3, "viridis"), ("f", 1, 0.4, "magma")]
    for k, row in enumerate(figure.subplots(1, 6).reshape(2, 3)):
        label, factor, top, colours = scales[k]
        for axes, (name, pair) in zip(row, maps.items(), strict=True):
            shown = factor * pair[k][4:-4, 7:-7, 4].T
            image = axes.imshow(shown, vmin=0, vmax=top, cmap=colours)
            axes.set(title=name, xticks=[], yticks=[])
        figure.colorbar(image, ax=row, label=label, shrink=0.75, pad=0.02)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
