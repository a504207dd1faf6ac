import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dipy_nlc import NLCADCModel, NLCIVIMModel, trace_gradient_table
from dipy_nlc.simulation import uniform

PHANTOM = uniform("ivim", voxels=600)


def model(bvals=PHANTOM.bvals, kind=NLCIVIMModel, **options):
    gtab = trace_gradient_table(bvals)
    return kind(gtab, PHANTOM.sigma, PHANTOM.n_coils, progress=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "network.safetensors"
    trained = model().train(PHANTOM.data)
    trained.save_network(path)
    return path, trained.fit(PHANTOM.data)


def test_a_reloaded_network_gives_the_same_maps_in_any_volume_order(saved):
    path, expected = saved
    found = model(PHANTOM.bvals[::-1]).load_network(path).fit(PHANTOM.data[:, ::-1])
    np.testing.assert_array_equal(found.model_params, expected.model_params)
    np.testing.assert_array_equal(found.history, expected.history)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bvals": PHANTOM.bvals * 1.1}, "other b-values"),
        ({"bounds": {"D": (0, 0.004)}}, "other bounds"),
        ({"fit_method": "autoencoder"}, "other fit_method"),
        ({"kind": NLCADCModel}, "other model"),
        ({"fit_method": "mle"}, "has no network"),
    ],
)
def test_a_network_for_something_else_is_refused(saved, options, cause):
    with pytest.raises(ValueError, match=cause):
        model(**options).load_network(saved[0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-100],
        lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:],
        lambda b: b"",
    ],
    ids=["truncated", "one bit", "empty"],
)
def test_a_damaged_file_is_refused(saved, tmp_path, damage):
    path = tmp_path / "damaged"
    path.write_bytes(damage(saved[0].read_bytes()))
    with pytest.raises(ValueError, match="is damaged"):
        model().load_network(path)


def test_a_later_format_is_refused(saved, tmp_path):
    with safe_open(saved[0], "np") as file:
        header = json.loads(file.metadata()["dipy_nlc"]) | {"format_version": 2}
    save_file(load_file(saved[0]), tmp_path / "later", {"dipy_nlc": json.dumps(header)})
    with pytest.raises(ValueError, match="format version 2"):
        model().load_network(tmp_path / "later")


def test_an_untrained_model_has_nothing_to_save(tmp_path):
    with pytest.raises(ValueError, match="call train first"):
        model().save_network(tmp_path / "network")
