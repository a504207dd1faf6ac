import numpy as np
import pytest
from dipy.core.gradients import gradient_table

from dipy_nlc import NLCADCModel, NLCIVIMModel, NLCTensorModel, trace_gradient_table
from dipy_nlc.simulation import add_noise, fibres, patient

BVALS = np.tile([0, 20, 50, 100, 400, 800], 3)
GTAB = trace_gradient_table(BVALS)
OPTIONS = {"shape": (48, 48, 4), "bvals": BVALS, "snr": 30}


def rmse(scan, values):
    return np.sqrt(np.mean((values - scan.truth["D"])[scan.labels > 0] ** 2))


def test_a_moving_patient_is_fitted_nearly_as_a_still_one():
    model = NLCIVIMModel(GTAB, progress=False)
    still, moving = patient(**OPTIONS), patient(**OPTIONS, breathing=2, pulsation=0.3)
    twin, fit = (model.fit(scan.data, scan.labels > 0) for scan in (still, moving))
    assert twin.motion.applied == ()
    assert fit.motion.applied == ("in-plane", "losses")
    assert rmse(moving, fit.D) < 1.5 * rmse(still, twin.D)
    is_covered = np.abs(fit.D - moving.truth["D"]) < 1.96 * fit.std["D"]
    assert is_covered[fit.mask].mean() > 0.85


def test_a_still_scan_gives_the_same_maps_with_and_without_the_search():
    still = patient(**OPTIONS)
    sought, skipped = (
        NLCIVIMModel(GTAB, fit_method="mle", motion=motion).fit(still.data)
        for motion in (True, False)
    )
    assert skipped.motion is None
    assert np.array_equal(sought.model_params, skipped.model_params)


@pytest.mark.parametrize("method", ["mle", "loglinear", "regions"])
def test_losses_reach_every_method(method):
    bvals = np.tile([50, 400, 800], 8)
    scan = patient(**OPTIONS | {"bvals": bvals}, perfusion=False, pulsation=0.35)
    liver, gtab = scan.labels == 2, trace_gradient_table(bvals)
    if method == "regions":
        adc = NLCADCModel(gtab).fit_regions(scan.data, liver).adc
    else:
        adc = NLCADCModel(gtab, fit_method=method).fit(scan.data, liver).adc[liver]
    assert adc.mean() == pytest.approx(scan.truth["D"][liver].mean(), rel=0.03)


def test_the_conventional_fit_is_not_corrected():
    scan = patient(**OPTIONS, perfusion=False, breathing=2)
    liver = scan.labels == 2
    fit = NLCADCModel(GTAB, fit_method="loglinear", loss="mse").fit(scan.data, liver)
    slopes = np.polyfit(BVALS, np.log(scan.data[liver]).T, 1)[0]
    assert fit.motion is None
    assert fit.adc[liver] == pytest.approx(-slopes, rel=1e-3)


def test_dropouts_do_not_reach_a_tensor():
    scan = fibres(shape=(24, 24, 4), snr=1e6)
    weighted = np.flatnonzero(scan.bvals > 0)
    gain = np.ones((4, len(scan.bvals)))
    gain[1, weighted[::9]] = 0.3
    gtab, sigma = gradient_table(scan.bvals, bvecs=scan.bvecs), scan.data.max() / 60
    model = NLCTensorModel(gtab, sigma, 1, fit_method="mle", robust=False)
    sound, hit = (
        model.fit(add_noise(scan.data * g, sigma, 1, np.random.default_rng(0)))
        for g in (1, gain)
    )
    tissue = scan.labels[..., 1] > 0
    means = [fit.md[..., 1][tissue].mean() for fit in (sound, hit)]
    assert means[1] == pytest.approx(means[0], rel=0.02)


def test_regions_take_the_motion_of_an_earlier_fit_of_their_scan_only():
    scan, model = patient(**OPTIONS, breathing=2), NLCIVIMModel(GTAB, fit_method="mle")
    first = model.fit_regions(scan.data, scan.labels)
    again = model.fit_regions(scan.data, scan.labels, motion=first.motion)
    assert np.array_equal(again.D, first.D)
    with pytest.raises(ValueError, match="motion belongs to data of another shape"):
        model.fit_regions(scan.data[:40], scan.labels[:40], motion=first.motion)
