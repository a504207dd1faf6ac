import csv
import runpy
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from dipy_nlc.simulation import add_noise, disc
from dipy_nlc.workflows.cli import gfactor, simulate, snr

OBJECT = disc((64, 64, 2))
SERIES = add_noise(np.stack([50 * OBJECT] * 6, axis=-1), 1, 2)
AFFINE = np.diag([2.0, 2, 5, 1])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values, affine=AFFINE):
    nib.save(nib.Nifti1Image(np.asarray(values, np.float32), affine), name)
    return name


def table(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_series_gives_numbers_maps_and_a_figure():
    assert snr([save("series.nii", SERIES)]) == 0
    (row,) = table("snr.csv")
    region = nib.load("snr_signal_regions.nii.gz").get_fdata() > 0
    for method in ("conventional", "difference", "multiple_acquisition"):
        assert float(row[f"snr_{method}"]) == pytest.approx(50, rel=0.03)
        image = nib.load(f"snr_{method}.nii.gz")
        np.testing.assert_array_equal(image.affine, AFFINE)
        assert np.median(image.get_fdata()[region]) == pytest.approx(50, rel=0.1)
    assert float(table("snr_averages.csv")[1]["snr"]) == pytest.approx(70.7, rel=0.03)
    assert Path("snr.png").read_bytes().startswith(b"\x89PNG")


def test_wildcards_and_drop_select_files_and_stale_maps_go():
    for number in range(3):
        save(f"rep{number}.nii", SERIES[..., number])
    Path("snr_multiple_acquisition.nii.gz").touch()
    assert snr(["rep*.nii", "--drop", 1, "--force"]) == 0
    (row,) = table("snr.csv")
    assert (row["repeats"], row["snr_multiple_acquisition"]) == ("2", "")
    assert not Path("snr_multiple_acquisition.nii.gz").exists()


def test_b_values_select_the_unweighted_volumes_only():
    bvals = np.array([0, 10, 0, 800, 0, 50])
    np.savetxt("dwi.bval", bvals)
    save("dwi.nii", SERIES * np.exp(-bvals * 0.002))
    labels = save("labels.nii", OBJECT * np.repeat([3, 5], 32)[:, None, None])
    assert snr(["dwi.nii", "dwi.bval", "--signal_mask", labels]) == 0
    rows = table("snr.csv")
    assert [(row["region"], row["repeats"]) for row in rows] == [("3", "3"), ("5", "3")]
    assert float(rows[1]["snr_difference"]) == pytest.approx(50, rel=0.04)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (snr, "a.nii a.nii", "identical"),
        (snr, "a.nii moved.nii", "another grid"),
        (snr, "a.nii cropped.nii", "another grid"),
        (snr, "a.nii --signal_mask empty.nii", "empty"),
        (snr, "a.nii --noise_mask empty.nii", "empty"),
        (snr, "empty.nii", "empty"),
        (snr, "a.nii b.nii --drop 2", "leaves none"),
        (gfactor, "a.nii b.nii", "one R for each"),
        (gfactor, "a.nii b.nii --accelerations 2 4", "include R = 1"),
        (gfactor, "a.nii b.nii --accelerations 1 2", "two repeats"),
        (gfactor, "a.nii a.nii --accelerations 1 2", "listed twice"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(capsys, command, arguments, message):
    save("a.nii", SERIES[..., 0])
    save("b.nii", SERIES[..., 1])
    save("moved.nii", SERIES[..., 1], AFFINE + np.eye(4, k=3) * 10)
    save("cropped.nii", SERIES[1:, ..., 1])
    save("empty.nii", 0 * OBJECT)
    assert command([*arguments.split(), "--out_dir", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("repeats", [2, 25])
def test_g_factor_of_simulated_series_matches_their_truth(repeats):
    settings = "--phantom disc --shape 72 60 1 --snr 150 --accelerations 1 3"
    assert simulate([*settings.split(), "--repeats", repeats]) == 0
    assert (
        gfactor(["repeats_R3.nii.gz", "repeats_R1.nii.gz", "--accelerations", 3, 1])
        == 0
    )
    region = nib.load("gfactor_regions.nii.gz").get_fdata() > 0
    truth = nib.load("truth_gfactor_R3.nii.gz").get_fdata()[region]
    measured = nib.load("gfactor_R3.nii.gz").get_fdata()[region]
    assert np.median(measured / truth) == pytest.approx(1, abs=0.05)
    row = table("gfactor.csv")[-1]
    assert float(row["g_difference"]) == pytest.approx(
        np.sqrt(np.mean(truth**2)), rel=0.07
    )


def test_a_lone_image_from_parallel_imaging_gets_no_conventional_number():
    Path("one.json").write_text('{"ParallelReductionFactorInPlane": 2}')
    assert snr([save("one.nii.gz", SERIES[..., 0])]) == 1
    (row,) = table("snr.csv")
    assert row["snr_conventional"] == ""
    assert "parallel imaging" in row["note"]


def test_real_sum_of_squares_repeats(real_data):
    assert snr([real_data / "sos_repeats/phantom_18rep.nii.gz", "--drop", 4]) == 0
    (row,) = table("snr.csv")
    reference = float(row["snr_multiple_acquisition"])
    assert float(row["snr_difference"]) == pytest.approx(reference, rel=0.05)
    assert float(row["noise_multiple_acquisition"]) == pytest.approx(3.76, rel=0.03)
    assert row["snr_conventional"] == ""
    assert "the repeats show" in row["note"]


def test_quick_study_draws_four_figures_and_its_denoiser_raises_snr():
    script = Path(__file__).parents[2] / "workflows/reproduce_snr_study.py"
    runpy.run_path(str(script))["main"](["--quick", "--out_dir", "."])
    assert len(list(Path().glob("snr_*.png"))) == 4
    by_factor = [
        float(row["multiple_acquisition"]) for row in table("snr_one_channel.csv")[:4]
    ]
    assert by_factor[0] == pytest.approx(10, rel=0.05)
    assert by_factor == sorted(by_factor)
    assert by_factor[-1] > 1.2 * by_factor[0]


@pytest.mark.parametrize("names", [("a/dwi.nii", "b/dwi.nii"), ("a/1.nii", "a/2.nii")])
def test_a_wildcard_does_not_pool_subjects(names, capsys):
    np.savetxt("dwi.bval", [0, 0, 0, 500, 500, 500])
    for name, order in zip(names, (1, -1), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        save(name, SERIES[..., ::order])
    assert snr(["*/*.nii", "dwi.bval"]) == 1
    assert "different subjects" in capsys.readouterr().err
    assert snr([*names, "dwi.bval"]) == 0


def test_swapped_accelerations_are_noticed(capsys):
    noisier = add_noise(np.stack([50 * OBJECT] * 6, axis=-1), 1.6, 2)
    files = save("full.nii", SERIES), save("fast.nii", noisier)
    for order, warned in (((1, 2), False), ((2, 1), True)):
        assert gfactor([*files, "--accelerations", *order, "--force"]) == 0
        assert ("order of the files" in capsys.readouterr().err) == warned
