import nibabel as nib
import numpy as np
import pytest
from scipy import stats

from dipy_nlc import snr
from dipy_nlc.simulation import add_noise, disc, repeated_scan

INSIDE = disc((96, 96, 3)) > 0


def scan_disc(level, n_coils, repeats=20, seed=0):
    signal = np.repeat(level * INSIDE[..., None], repeats, axis=-1)
    return add_noise(signal, 1, n_coils, seed)


def by_every_method(data, n_coils):
    return {
        "conventional": snr.conventional(data[..., 0], INSIDE, ~INSIDE, n_coils),
        "difference": snr.difference(data[..., 0], data[..., 1], INSIDE),
        "multiple_acquisition": snr.multiple_acquisition(data, INSIDE),
    }


@pytest.mark.parametrize("n_coils", [0.5, 1, 2.5, 8, 64])
def test_factor_is_the_standard_deviation_of_the_chi_law(n_coils):
    assert snr.conventional_factor(n_coils) == pytest.approx(
        stats.chi(2 * n_coils).std()
    )


@pytest.mark.parametrize("n_coils", [1, 8])
def test_methods_match_the_truth_and_each_other(n_coils):
    levels = [30, 60, 120]
    found = [by_every_method(scan_disc(s, n_coils, seed=s), n_coils) for s in levels]
    reference = [row["multiple_acquisition"] for row in found]
    for method in found[0]:
        values = [row[method] for row in found]
        np.testing.assert_allclose(values, levels, rtol=0.03)
        assert snr.agreement(reference, values).slope == pytest.approx(1, abs=0.03)


def test_the_floor_raises_low_snr_and_can_be_removed():
    for method, found in by_every_method(scan_disc(6, 8), 8).items():
        assert found > 7
        assert snr.without_floor(found, 8, method=method) == pytest.approx(6, rel=0.03)


@pytest.mark.parametrize("n_coils", [0.6, 8, 128])
def test_floor_correction_inverts_scipys_law(n_coils):
    distribution = stats.ncx2(2 * n_coils, 12**2)
    mean = distribution.expect(
        np.sqrt, lb=distribution.ppf(1e-12), ub=distribution.isf(1e-12)
    )
    readings = [0, mean / np.sqrt(distribution.mean() - mean**2), 5000]
    corrected = snr.without_floor(readings, n_coils, method="difference")
    np.testing.assert_allclose(corrected, [0, 12, 5000], rtol=1e-3)


def test_stored_integers_follow_the_definitions_without_overflow():
    data = np.random.default_rng(0).normal(50_000, 400, (6, 5, 4)).astype(np.uint16)
    exact = data.astype(float)
    first, second = exact[..., 0], exact[..., 1]
    expected = np.mean(first + second) / (np.sqrt(2) * np.std(first - second, ddof=1))
    mask = np.full((6, 5), 255, np.uint8)
    assert snr.difference(data[..., 0], data[..., 1], mask) == pytest.approx(expected)
    np.testing.assert_allclose(
        snr.multiple_acquisition(data), 1 / stats.variation(exact, axis=-1, ddof=1)
    )


def test_labels_give_a_number_each():
    labels = INSIDE * np.where(np.arange(96) < 48, 2, 7)[:, None, None]
    data = add_noise(np.stack([15 * labels] * 3, axis=-1), 1)
    expected = pytest.approx({2: 30, 7: 105}, rel=0.03)
    assert snr.conventional(data[..., 0], labels, ~INSIDE) == expected
    assert snr.difference(data[..., 0], data[..., 1], labels) == expected
    assert snr.multiple_acquisition(data, labels) == expected


def test_local_map_is_the_difference_method_in_each_window():
    data = scan_disc(40, 1, repeats=2)
    data[50, 50, 1, 0] = np.nan
    data[:5] = 0
    local = snr.difference_map(data[..., 0], data[..., 1], 5)
    window = np.zeros_like(INSIDE)
    window[47:52, 48:53, 1] = True
    window[50, 50, 1] = False
    assert local[49, 50, 1] == pytest.approx(
        snr.difference(data[..., 0], data[..., 1], window)
    )
    assert np.isnan(local[:5]).all()
    assert np.isnan(local[5:]).sum() == 1
    assert np.nanmedian(snr.multiple_acquisition(data)[INSIDE]) == pytest.approx(
        40, rel=0.03
    )


def test_snr_grows_with_the_root_of_the_averages():
    curve = snr.against_averages(scan_disc(50, 1), INSIDE, [1, 4, 9])
    assert curve == pytest.approx({1: 50, 4: 100, 9: 150}, rel=0.02)


def test_agreement_on_a_worked_example():
    found = snr.agreement([1, 2, 3, np.nan], [2, 4, 9, 1])
    assert (found.slope, found.intercept) == pytest.approx((3.5, -2))
    assert found.r_squared == pytest.approx(49 / 52)
    assert (found.bias, found.count) == (3, 3)
    assert found.limits == pytest.approx((3 - 1.96 * 7**0.5, 3 + 1.96 * 7**0.5))


@pytest.mark.parametrize("r", [2, 3, 4])
def test_g_factor_and_difference_method_hold_under_sense(r):
    settings = {"snr": 150, "n_coils": 16, "correlation": 0.2, "repeats": 20}
    settings |= {"image": disc((60, 48, 1)), "reconstruction": "sense"}
    full = repeated_scan(**settings, seed=1)
    fast = repeated_scan(**settings, acceleration=r, seed=r)
    maps = [snr.multiple_acquisition(scan.data) for scan in (full, fast)]
    ratio = snr.g_factor(*maps, r) / fast.g_factor
    assert np.median(ratio[fast.mask]) == pytest.approx(1, abs=0.05)
    pair = snr.difference(fast.data[..., 0], fast.data[..., 1], fast.mask)
    assert pair == pytest.approx(
        snr.multiple_acquisition(fast.data, fast.mask), rel=0.05
    )


def test_coarse_rounding_is_not_mistaken_for_zeroed_air():
    image = np.round(1.5 * scan_disc(40, 1, repeats=1)[..., 0])
    assert np.mean(image[~INSIDE] == 0) > 0.04
    assert snr.conventional(image, INSIDE, ~INSIDE) == pytest.approx(40, rel=0.08)


A, B = np.moveaxis(scan_disc(40, 1, repeats=2), -1, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: snr.difference(A, A, INSIDE), "identical"),
        (lambda: snr.difference(A, np.where(INSIDE, A + 3, B), INSIDE), "constant"),
        (
            lambda: snr.multiple_acquisition(np.stack([A, B, A], -1)),
            "1 and 3 are identical",
        ),
        (lambda: snr.multiple_acquisition(A[..., None]), "two repeats"),
        (lambda: snr.difference(A, B[1:], INSIDE), "grids do not match"),
        (lambda: snr.difference(A, B, INSIDE[1:]), "grids do not match"),
        (lambda: snr.g_factor(A, B[1:], 2), "grids do not match"),
        (lambda: snr.g_factor(A, B, 0.5), "at least 1"),
        (lambda: snr.difference(A, B, 0 * INSIDE), "mask is empty"),
        (lambda: snr.difference(A, B, 0.5 * INSIDE), "whole labels"),
        (lambda: snr.difference(A * np.nan, B, INSIDE), "NaN"),
        (lambda: snr.difference(A + 1j, B, INSIDE), "complex"),
        (lambda: snr.difference_map(A, B, 4), "odd"),
        (lambda: snr.conventional(A, INSIDE, 0 * INSIDE), "noise_mask is empty"),
        (lambda: snr.conventional(A, INSIDE, INSIDE), "overlap"),
        (lambda: snr.conventional(A * INSIDE, INSIDE, ~INSIDE), "zeroed"),
        (lambda: snr.conventional(A * (A > 0.6), INSIDE, ~INSIDE), "zeroed"),
        (lambda: snr.conventional(A - 1, INSIDE, ~INSIDE), "negative"),
        (lambda: snr.conventional(np.ceil(A / 3), INSIDE, ~INSIDE), "too coarsely"),
        (
            lambda: snr.against_averages(np.stack([A, B], -1), INSIDE, [2]),
            "allow 1 to 1",
        ),
        (lambda: snr.agreement([1, 1], [2, 3]), "two different"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_ge_pair_gives_the_published_value(real_data):
    pair = nib.load(real_data / "snr_pairs/ge.nii.gz").dataobj[78:178, 78:178, 0]
    found = snr.difference(pair[..., 0], pair[..., 1], np.ones((100, 100)))
    assert found == pytest.approx(183.9, rel=0.02)


def test_siemens_pair_gives_the_published_value(real_data):
    pair = nib.load(real_data / "snr_pairs/siemens.nii.gz").get_fdata()
    x, y, _ = (
        np.argwhere(snr.find_object(pair[..., 0])).mean(axis=0).round().astype(int)
    )
    labels = np.zeros(pair.shape[:3])
    offsets = [(0, 0), (-40, -40), (-40, 40), (40, -40), (40, 40)]
    for label, (dx, dy) in enumerate(offsets, start=1):
        labels[x + dx - 10 : x + dx + 10, y + dy - 10 : y + dy + 10] = label
    found = snr.difference(pair[..., 0], pair[..., 1], labels)
    assert np.mean(list(found.values())) == pytest.approx(218.3, rel=0.03)
