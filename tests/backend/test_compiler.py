"""Batches, fused or not, give the results of one whole computation."""

import numpy as np
import pytest
import torch

from dipy_nlc import NLCADCModel, NLCIVIMModel, NLCStretchedModel, trace_gradient_table
from dipy_nlc.backend import compiler, plan
from dipy_nlc.backend.batches import in_batches
from dipy_nlc.backend.plan import run_planned
from dipy_nlc.estimators.gaussian import Gaussian
from dipy_nlc.simulation import patient

pytestmark = pytest.mark.filterwarnings("ignore::dipy_nlc.MisfitWarning")
SCAN = patient(shape=(32, 32, 3))


@pytest.fixture(autouse=True)
def failures(monkeypatch):
    monkeypatch.setattr(compiler, "_failures", [])
    monkeypatch.setattr(plan, "_BATCH_PER_THREAD", 2**14)
    yield compiler._failures
    with pytest.raises(ValueError, match="scale"):  # the user's checks are still on
        torch.distributions.Normal(0.0, -1.0)


def fit(kind, scan=SCAN, scale=1, **options):
    model = kind(
        trace_gradient_table(scan.bvals), device="cpu", progress=False, **options
    )
    return model.fit(scan.data * scale, scan.labels > 0)


def change_in_std(found, expected, name):
    change = np.abs(getattr(found, name) - getattr(expected, name))[expected.mask]
    return change / expected.std[name][expected.mask]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("count", [1, 2, 1040, 1041, 5000])
def test_batches_are_joined_in_order_and_share_what_all_have(count, compiled):
    def scaled(gaussian, pair, name):
        return Gaussian(gaussian.mean * pair[0], gaussian.factor + pair[1]), name

    means = torch.arange(2.0 * count).view(2, count)
    given = (
        Gaussian(means, means.expand(2, 2, count)),
        (means[0], torch.ones(2, 1)),
        "a",
    )
    found, name = run_planned(
        lambda _: in_batches(scaled, *given, values=16), "cpu", compiled=compiled
    )
    assert name == "a"
    torch.testing.assert_close(vars(found), vars(scaled(*given)[0]))


def test_compiled_kernels_give_the_same_maps(failures):
    options = {"fit_method": "mle", "robust": False}
    eager, fused = (fit(NLCADCModel, compiled=x, **options) for x in (False, True))
    assert not failures
    assert np.quantile(change_in_std(fused, eager, "adc"), 0.999) < 0.02
    assert np.mean(fused.status == eager.status) > 0.999


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (NLCIVIMModel, {}),
        (NLCStretchedModel, {"fit_method": "mle", "fixed": {"alpha": 0.8}}),
    ],
)
def test_every_kernel_is_traced_whole(kind, options, failures, monkeypatch):
    """Tracing is quick, and is where our own code could stop the compiler."""
    monkeypatch.setattr(
        compiler,
        "_compiled",
        lambda f: torch.compile(f, fullgraph=True, dynamic=False, backend="eager"),
    )
    eager, traced = (fit(kind, compiled=x, **options) for x in (False, True))
    assert not failures
    for name in eager.names[1:2]:
        assert np.quantile(change_in_std(traced, eager, name), 0.9) < 0.1


def test_without_a_compiler_the_maps_are_the_eager_ones(failures, monkeypatch, caplog):
    def missing(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(
        compiler, "_compiled", lambda f: torch.compile(f, backend=missing)
    )
    with caplog.at_level("INFO", "dipy_nlc"):
        eager, other = (
            fit(NLCIVIMModel, fit_method="mle", compiled=x) for x in (False, True)
        )
    assert len(failures) == caplog.text.count("without torch.compile") == 1
    assert np.quantile(change_in_std(other, eager, "D"), 0.999) < 0.02
