import csv
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

SCRIPT = Path(__file__).parents[1] / "workflows/reproduce_nlc_study.py"
BOUND = "Cramér-Rao bound"


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


# One test, so that parallel workers do not each repeat the run.
def test_quick_study_shows_what_the_floor_does_to_each_loss(script, tmp_path, capsys):
    script.main(["--quick", "--out_dir", str(tmp_path)])

    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert figures == {"nlc_adc", "nlc_ivim_n2", "nlc_ivim_n10"}
    with (tmp_path / "nlc_scores.csv").open(encoding="utf-8") as file:
        rows = {
            (row["model"], row["parameter"], int(row["n_coils"]), row["method"]): row
            for row in csv.DictReader(file)
        }

    def score(name, *key):
        return float(rows[key][name])

    for diffusivity in (("adc", "ADC", 10), ("ivim", "D", 10)):
        mse, rician, from_air, nlc = (
            score("bias", *diffusivity, method)
            for method in ("MSE", "NLR", "NLR, air sigma", "NLC")
        )
        assert max(mse, rician) < from_air - 2
        assert from_air < -2
        assert abs(nlc) < 2

    for parameter in ("S0", "ADC"):
        sd, bound = (score("sd", "adc", parameter, 10, m) for m in ("NLC", BOUND))
        assert sd == pytest.approx(bound, rel=0.1)

    for parameter in ("D", "f", "D*"):
        key = ("ivim", parameter, 2)
        assert score("rmse", *key, "NLC, variational") < 0.9 * score(
            "rmse", *key, "NLC"
        )

    printed = capsys.readouterr().out.splitlines()
    nlc_line = next(line for line in printed if line.startswith("| 10 | 10 | NLC |"))
    assert f"| {score('bias', 'adc', 'ADC', 10, 'NLC'):+.1f} / " in nlc_line


@pytest.mark.parametrize("n_coils", [1, 2, 10])
def test_fisher_information_is_that_of_scipys_law(script, n_coils):
    signals, step = np.array([0.5, 2.0, 6.0, 30.0]), 1e-4

    def information(signal):
        distribution, above, below = (
            stats.ncx2(2 * n_coils, (signal + shift) ** 2) for shift in (0, step, -step)
        )
        powers = np.linspace(*distribution.ppf([1e-9, 1 - 1e-9]), 20_000)
        score = (above.logpdf(powers) - below.logpdf(powers)) / (2 * step)
        return np.trapezoid(distribution.pdf(powers) * score**2, powers)

    expected = [information(signal) for signal in signals]
    found = script.fisher_information(signals, n_coils)
    np.testing.assert_allclose(found, expected, rtol=2e-3)
