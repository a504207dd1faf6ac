import numpy as np
import pytest
import torch
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import from_lower_triangular
from dipy.reconst.ivim import ivim_prediction

from dipy_nlc.physics.isotropic import ADCEquation, IVIMEquation
from dipy_nlc.physics.tensor import TensorEquation

BVALS = np.array([0, 10, 30, 80, 200, 400, 800, 1000, 1000.0])
BVECS = np.random.default_rng(0).normal(size=(9, 3))
BVECS /= np.linalg.norm(BVECS, axis=1, keepdims=True)
EQUATIONS = [ADCEquation(BVALS), IVIMEquation(BVALS), TensorEquation(BVALS, BVECS)]


def draw(equation, count, spread=0.5):
    shape = (len(equation.centre), count)
    return torch.tensor(np.random.default_rng(1).normal(0, spread, shape))


@pytest.mark.parametrize("equation", EQUATIONS, ids=lambda e: type(e).__name__)
def test_jacobian_matches_autograd(equation):
    equation, free = equation.double(), draw(equation, 1)
    signal, jacobian = equation.linearise(equation.constrain(free))
    expected = torch.autograd.functional.jacobian(
        lambda x: equation.signal(equation.constrain(x)), free
    )
    torch.testing.assert_close(signal, equation.signal(equation.constrain(free)))
    torch.testing.assert_close(
        equation.pull_back(free, jacobian)[..., 0], expected.squeeze().T
    )


def test_ivim_matches_dipy():
    params = np.array([3.0, 0.2, 0.04, 0.0011])
    expected = ivim_prediction(params, gradient_table(BVALS, bvecs=BVECS))
    found = IVIMEquation(BVALS).signal(torch.tensor(params)[:, None])[:, 0]
    np.testing.assert_allclose(found, expected)


def test_any_free_numbers_respect_the_bounds():
    equation = IVIMEquation(BVALS, {"D": (1e-3, 2e-3)})
    _, f, D_star, D = equation.constrain(draw(equation, 1000, 20)).numpy()
    for values, limits in ((f, (0, 1)), (D_star, (0.005, 0.2)), (D, (1e-3, 2e-3))):
        np.testing.assert_allclose([values.min(), values.max()], limits, 1e-5, 1e-9)


def test_any_free_numbers_give_a_positive_definite_tensor():
    equation = TensorEquation(BVALS, BVECS)
    lower = equation.constrain(draw(equation, 1000, 2).float())[1:].T.double().numpy()
    assert np.linalg.eigvalsh(from_lower_triangular(lower)).min() > 0
