import numpy as np
import pytest
from dipy.core.gradients import gradient_table

from dipy_nlc import NLCTensorModel, plot_fit, snr
from dipy_nlc.report.slices import View
from dipy_nlc.report.snr import plot_g_factors, plot_measurement
from dipy_nlc.simulation import add_noise, disc, fibres


@pytest.mark.parametrize("axes", [[0, 1, 2, 3], [1, 0, 2, 3]])
@pytest.mark.parametrize("flip", [1, -1])
def test_snr_figures_are_oriented_as_the_maps_are(axes, flip):
    affine = np.diag([2.0 * flip, 3, 5, 1])[:, axes]
    result = snr.measure(add_noise(np.stack([50 * disc((64, 48, 1))] * 3, -1), 1, 2))
    view = View.of(affine, None)
    for figure in (
        plot_measurement(result, affine=affine),
        plot_g_factors(result, {2: result.image}, affine=affine),
    ):
        panel = figure.axes[0]
        expected = view.cut(np.sqrt(result.image), 0)
        np.testing.assert_allclose(panel.images[0].get_array(), expected)
        assert panel.get_aspect() == view.aspect


def test_the_scale_of_fa_ends_at_one():
    scan = fibres(shape=(2, 2, 1))
    model = NLCTensorModel(gradient_table(scan.bvals, bvecs=scan.bvecs), 1, 1)
    stick = 1000 * np.exp(-scan.bvals * (1e-4 + 2e-3 * scan.bvecs[:, 0] ** 2))
    fit = model.fit(add_noise(np.tile(stick, (4, 4, 1, 1)), 1, 1))
    image = plot_fit(fit).axes[2].images[0]
    assert (image.get_clim(), image.colorbar.extend) == ((0, 1), "neither")
