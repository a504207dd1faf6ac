"""What is done on the host in parts equals the whole."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dipy_nlc import NLCADCModel, trace_gradient_table
from dipy_nlc.backend import plan
from dipy_nlc.noise.region import local_mean
from dipy_nlc.scan import arrays
from dipy_nlc.simulation import patient


@pytest.mark.parametrize("order", "CF")
def test_threads_and_small_parts_give_the_same_maps(monkeypatch, order):
    scan = patient(shape=(40, 40, 3), perfusion=False)
    model = NLCADCModel(trace_gradient_table(scan.bvals), fit_method="loglinear")
    whole = model.fit(scan.data, scan.labels > 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(plan, "_BATCH_PER_THREAD", 1000)
    parted = model.fit(np.asarray(scan.data, order=order), scan.labels > 0)
    np.testing.assert_array_equal(parted.status, whole.status)
    np.testing.assert_allclose(parted.model_params, whole.model_params, rtol=1e-3)
    np.testing.assert_allclose(parted.log_likelihood, whole.log_likelihood, rtol=1e-3)


@given(st.integers(1, 400), st.integers(1, 400), st.floats(0, 1))
def test_batches_hold_each_voxel_once(block, size, share):
    mask = np.asfortranarray(np.random.default_rng(size).random((7, 9, 5)) < share)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_BLOCK", block)
        found = list(arrays.batches(mask, size))
    assert all(len(index[0]) == size for index in found[:-1])
    joined = np.hstack([np.empty((3, 0)), *found])
    np.testing.assert_array_equal(joined, np.nonzero(mask))


@given(st.sampled_from([3, 7, 21]), st.floats(0, 1))
def test_local_means_are_those_of_scipy(size, share):
    image, chance = np.random.default_rng(size).random((2, 12, 15, 2))
    mask, window = chance < share, np.ones((size, size, 1))
    total, count = (
        ndimage.convolve(x, window, mode="constant") for x in (image * mask, mask / 1)
    )
    count = count.clip(1)
    np.testing.assert_allclose(
        local_mean(image, mask, size), (total / count, count), atol=1e-12
    )
