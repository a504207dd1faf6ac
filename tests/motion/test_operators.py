import numpy as np
import pytest
import torch
from scipy import ndimage

from dipy_nlc.motion.drift import find_drift
from dipy_nlc.motion.filters import blurred, doubled
from dipy_nlc.motion.smoothness import Smoothness
from dipy_nlc.motion.warping import Heights, inverted, moved
from dipy_nlc.scan.acquisition import Acquisition


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_blurring_agrees_with_scipy_away_from_the_edges():
    image = normal(40, 30)
    expected = ndimage.gaussian_filter(image.numpy(), 1.5, truncate=5)
    assert np.allclose(blurred(image, 1.5)[8:-8, 8:-8], expected[8:-8, 8:-8], atol=1e-4)


def test_a_wave_is_moved_by_part_of_a_voxel_without_loss():
    def wave(shift):
        return (1.5 * (torch.arange(40.0) + shift)).sin()[:, None].expand(1, 1, 40, 24)

    field = torch.zeros(1, 1, 2, 40, 24)
    field[:, :, 0] = 0.4 * 2 / 40
    found = moved(doubled(wave(0)), field, "bicubic")
    assert (found - wave(0.4))[..., 8:-8, :].abs().max() < 0.04


def test_an_inverted_field_undoes_the_first():
    field = blurred(normal(1, 1, 2, 32, 32), 5)
    inverse = inverted(field)
    assert (moved(field[:, :, 0], inverse) + inverse[:, :, 0]).abs().max() < 1e-3


def test_spreading_is_the_transpose_of_reading():
    heights, stack = Heights(normal(2, 6, 3, 4, 5)), normal(2, 6, 4, 5, seed=1)
    samples = normal(2, 6, 4, 5, seed=2)
    read = (heights.read(stack) * heights.inside * samples).sum()
    assert torch.isclose(read, (stack * heights.spread(samples)).sum(), atol=1e-3)


def test_the_weights_of_a_shape_give_it_back():
    prior = Smoothness(torch.tensor([[0.1, 2.0]]), torch.Size([3, 8, 6]))
    weights = normal(1, 2, 3, 8, 6)
    assert torch.allclose(prior.weights(prior.shapes(weights)), weights, atol=1e-2)


def test_a_curved_drift_is_followed_and_mere_scatter_is_not():
    bvals = np.tile([0, 400, 800.0], 8)
    time, decay = np.linspace(0, 1, len(bvals)), np.exp(-bvals * 1e-3)
    gains = 1 - 0.07 * time + 0.03 * time**2
    found = find_drift(decay * gains, Acquisition(bvals))
    assert found == pytest.approx(gains, abs=0.003)
    uneven = np.where(np.arange(len(bvals)) % 2, 1.05, 0.95)
    assert (find_drift(decay * uneven, Acquisition(bvals)) == 1).all()
