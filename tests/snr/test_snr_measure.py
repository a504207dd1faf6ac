import numpy as np
import pytest
from scipy import ndimage

from dipy_nlc import snr
from dipy_nlc.simulation import add_noise, disc, repeated_scan

OBJECT = disc((80, 80, 2))
AIR = OBJECT == 0


def scan(repeats, n_coils=4, sigma=1.0, image=50 * OBJECT):
    signal = np.repeat(image[..., None], repeats, axis=-1)
    return add_noise(signal, np.expand_dims(sigma, -1), n_coils)


def only_region(*args, **kwargs):
    (region,) = snr.measure(*args, **kwargs).regions.values()
    return region


@pytest.mark.parametrize(("repeats", "methods"), [(1, 1), (2, 2), (6, 3)])
def test_every_possible_method_runs_without_being_given_regions(repeats, methods):
    result = snr.measure(scan(repeats))
    assert list(result.regions[1].snr.values()) == pytest.approx(
        [50] * methods, rel=0.05
    )
    assert len(result.maps) == methods
    assert result.n_coils == pytest.approx(4, rel=0.15)


def test_regions_avoid_edges_and_ghosts():
    body = np.pad(disc((50, 50, 2)), ((15, 15), (15, 15), (0, 0)))
    body[36:44, 36:44] = 2
    ghost = 0.04 * np.roll(body, 40, axis=1)
    result = snr.measure(scan(4, image=200 * (body + ghost)))
    step = (3, 3, 1)
    at_edge = ndimage.maximum_filter(body, step) > ndimage.minimum_filter(body, step)
    assert not result.labels[at_edge | (body == 0)].any()
    assert np.mean((ghost + body)[result.air] > 0) < 0.01
    assert result.regions[1].noise["conventional"] == pytest.approx(1, rel=0.05)


def test_an_image_without_air_still_gets_the_repeat_methods():
    region = only_region(scan(3, image=np.full((40, 40, 2), 50.0)))
    assert region.snr == pytest.approx(
        {"difference": 50, "multiple_acquisition": 50}, rel=0.04
    )


def test_zeroed_air_withholds_the_conventional_number():
    region = only_region(scan(2) * OBJECT[..., None])
    assert list(region.snr) == ["difference"]
    assert "zeroed" in region.notes[0]


@pytest.mark.parametrize("sigma_in_object", [0.7, 1.3])
def test_air_unlike_the_object_withholds_it(sigma_in_object):
    result = snr.measure(scan(2, sigma=np.where(AIR, 1, sigma_in_object)), None, AIR)
    assert list(result.regions[1].snr) == list(result.maps) == ["difference"]
    assert "the repeats show" in result.regions[1].notes[0]


def test_sense_withholds_it():
    data = repeated_scan(
        OBJECT, repeats=3, snr=150, reconstruction="sense", acceleration=4
    ).data
    assert "conventional" not in only_region(data).snr


def test_the_floor_is_noted_and_not_taken_for_uneven_noise():
    region = only_region(scan(8, n_coils=32, image=5 * OBJECT), ~AIR, AIR)
    assert "conventional" in region.snr
    assert "without it the SNR is about 5." in region.notes[0]


def test_drift_is_noted():
    region = only_region(scan(8) * np.linspace(1.04, 1, 8), ~AIR, AIR)
    assert "drifts" in region.notes[0]
    assert region.snr["difference"] == pytest.approx(50, rel=0.03)


def test_a_single_voxel_label_does_not_spoil_the_others():
    labels = OBJECT.copy()
    labels[40, 40, 0] = 2
    regions = snr.measure(scan(2), labels, AIR).regions
    assert "difference" in regions[1].snr
    assert "difference" not in regions[2].snr


def test_volumes_of_different_contrast_are_refused():
    with pytest.raises(ValueError, match="not repeats"):
        snr.measure(scan(2) * [1, 0.6])


@pytest.mark.parametrize(("level", "n_coils"), [(5, 1), (12, 8), (20, 32)])
def test_air_is_found_beside_a_dim_object(level, n_coils):
    result = snr.measure(scan(1, n_coils, image=level * OBJECT))
    assert result.regions[1].noise["conventional"] == pytest.approx(1, rel=0.08)
    assert not result.air[~AIR].any()


def test_dim_tissue_round_a_bright_organ_is_not_taken_for_air():
    assert only_region(scan(1, image=30 + 40 * OBJECT)).snr == {}
