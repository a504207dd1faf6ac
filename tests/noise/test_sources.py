"""Each source of evidence alone, against the simulation's truth."""

import numpy as np
import pytest
from scipy import ndimage, stats

from dipy_nlc.noise.correlation import acquired_pixel
from dipy_nlc.noise.evidence import Evidence
from dipy_nlc.noise.field import Readings, fit_field
from dipy_nlc.noise.plateaus import find_plateaus, read_plateau
from dipy_nlc.noise.slices import Slices
from dipy_nlc.noise.sources import from_tissue
from dipy_nlc.noise.voids import find_voids, read_void
from dipy_nlc.simulation import patient

SHAPE = (80, 80, 6)
HIGH_B = [0, 50, 100, 200, 500, 800, 1000, 1250, 1500, 2000, 2500, 3000]


def sliced(**options):
    scan = patient(**{"shape": SHAPE, "air": False, "seed": 5} | options)
    return scan, Slices.take(scan.data, scan.bvals)


def test_voids_are_the_bones_and_not_the_fat():
    scan, slices = sliced(fat=True, n_coils=8)
    voids = find_voids(slices)
    assert np.mean(scan.truth["S0"][slices.in_scan(voids.mask)] == 0) > 0.85
    mean = stats.chi.mean(16, scale=50)
    assert np.median(voids.level[voids.mask]) == pytest.approx(mean, rel=0.03)
    assert voids.profile.n_coils == pytest.approx(8, rel=0.15)


@pytest.mark.parametrize("complex_averages", [False, True])
def test_voids_show_each_step_of_averaging(complex_averages):
    averages = {100: 2, 600: 6}
    scan, slices = sliced(
        air=True, n_coils=4, averages=averages, complex_averages=complex_averages
    )
    profile = find_voids(slices).profile
    counts = np.select([scan.bvals >= 600, scan.bvals >= 100], [6, 2], 1)
    np.testing.assert_allclose(profile.variance_ratio, 1 / counts, rtol=0.04)
    floors = counts ** (-complex_averages / 2)
    np.testing.assert_allclose(profile.floor_ratio, floors, rtol=0.01)


def test_a_void_is_read_through_a_threshold():
    values = stats.chi.rvs(8, scale=10, size=(40, 40, 4, 6), random_state=1)
    slices = Slices.take(values * (values > np.median(values)), None)
    void = read_void(slices, slices.valid)
    assert void.level[void.mask].mean() == pytest.approx(values.mean(), rel=0.02)
    assert void.profile.n_coils == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("averages", [None, {400: 4, 800: 8}])
def test_a_body_without_bone_has_no_void(averages):
    assert find_voids(sliced(bones=False, n_coils=8, averages=averages)[1]) is None


def test_plateaus_lie_at_the_floor_and_not_in_the_fat():
    scan, slices = sliced(bones=False, fat=True, bvals=HIGH_B, snr=40, n_coils=4)
    plateaus = find_plateaus(slices, slices.valid)
    assert scan.labels[slices.in_scan(plateaus.mask)].all()
    level = plateaus.level[plateaus.mask].mean()
    assert level == pytest.approx(stats.chi.mean(8, scale=25), rel=0.04)


def test_tissue_that_still_falls_is_no_plateau():
    scan, slices = sliced(bones=False, snr=60)
    assert find_plateaus(slices, slices.valid) is None
    assert read_plateau(slices, slices.sample(scan.labels == 2)) is None


def test_the_scatter_alone_gives_the_floor_and_the_averages():
    options = {"bones": False, "n_coils": 8, "shape": (96, 96, 8)}
    scan, slices = sliced(averages={100: 2, 400: 4}, **options)
    noise = from_tissue(Evidence(slices, np.zeros((16, 3))))
    assert noise.mean_floor(-1) == pytest.approx(scan.truth["floor"].mean(), rel=0.07)
    counts = np.select([scan.bvals >= 400, scan.bvals >= 100], [4, 2], 1)
    np.testing.assert_allclose(noise.variance_ratio, 1 / counts, rtol=0.12)


@pytest.mark.parametrize("zero_fill", [1, 2, 3])
def test_the_correlation_is_that_of_the_zero_filling(zero_fill):
    _, slices = sliced(bones=False, snr=60, zero_fill=zero_fill)
    found = Evidence(slices, np.zeros((16, 3))).residuals.correlation
    expected = np.sinc(np.arange(1, 5) / zero_fill)
    np.testing.assert_allclose(found, [expected, expected], atol=0.07)
    assert acquired_pixel(found) == [zero_fill, zero_fill]


def test_the_map_takes_its_shape_from_the_scatter_and_its_scale_from_the_floor():
    rng, grid = np.random.default_rng(0), (60, 60, 4)
    places = rng.uniform(0, np.array(grid) - 1, (400, 3))
    x, y, _ = np.indices(grid)
    truth = np.log(10 + 8 * np.exp(-((x - 25) ** 2 + (y - 35) ** 2) / 400))
    at = ndimage.map_coordinates(truth, places.T, order=1)
    scatter = Readings(places, at + 0.4 + rng.normal(0, 0.03, 400), np.full(400, 0.03))
    floor = Readings(places[:5], at[:5], np.full(5, 0.01))
    field = fit_field(grid, floor, scatter, mismatch=0.01)
    assert np.abs(np.log(field.sigma) - truth).mean() < 0.03
    assert field.offset == pytest.approx(0.4, abs=0.04)
