import csv
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dipy.io.peaks import load_pam
from dipy.reconst.dti import decompose_tensor, from_lower_triangular

from dipy_nlc import NLCIVIMModel, __version__, trace_gradient_table
from dipy_nlc.simulation import fibres

IVIM = ("S0_predicted", "perfusion_fraction", "D_star", "D")
ALWAYS = {"status.nii.gz", "residual.nii.gz", "fit_mask.nii.gz", "nlc.json"}
USUAL = ALWAYS | {"log_likelihood.nii.gz", "aic.nii.gz"}


def with_std(*names):
    return {f"{name}{end}.nii.gz" for name in names for end in ("", "_std")}


def test_the_default_fit_needs_only_a_scan_and_its_bvals(run, scan, phantom):
    result = run("fit", *scan)
    assert (result.status, result.err) == (0, "")
    assert result.files == with_std(*IVIM) | USUAL | {"report.html", "maps.png"}
    liver, D = phantom.labels == 2, result.map("D")
    assert D.dtype == np.float32
    assert D[liver].mean() == pytest.approx(phantom.truth["D"][liver].mean(), rel=0.05)
    assert np.mean((D > 0) == (phantom.labels > 0)) > 0.99
    record = result.json()
    assert record["format_version"] == 1
    assert record["bvals"] == phantom.bvals.tolist()
    assert record["units"]["D"] == "mm²/s"
    assert record["settings"]["fit_method"] == "variational"
    assert record["versions"]["dipy_nlc"] == __version__
    assert record["noise"]["source"] == "air"
    assert record["noise"]["sigma"] == pytest.approx(phantom.sigma, rel=0.05)
    assert str(Path.cwd()) not in (result.folder / "report.html").read_text()


def test_the_command_writes_what_the_model_returns(fit, scan, save, phantom):
    mask = phantom.labels == 2
    result = fit(*scan, save("m.nii", mask * 1.0), "--sigma", 25, "--n_coils", 4)
    model = NLCIVIMModel(trace_gradient_table(phantom.bvals), 25, 4, fit_method="mle")
    expected = model.fit(phantom.data, mask)
    for name in IVIM:
        np.testing.assert_array_equal(result.map(name), getattr(expected, name))
        np.testing.assert_array_equal(result.map(f"{name}_std"), expected.std[name])
    np.testing.assert_array_equal(result.map("status"), expected.status)
    np.testing.assert_array_equal(result.map("residual"), expected.residual)


def test_each_option_changes_the_result(fit, scan):
    scan = (*scan, "--model", "adc")
    usual = fit(*scan).map("adc")
    for option in ("--loss mse", "--loss rician", "--sigma 30", "--n_coils 1"):
        changed = fit(*scan, *option.split()).map("adc")
        assert np.abs(changed - usual).mean() > 0.002 * usual.mean(), option


@pytest.mark.parametrize("bounds", ["D=0.0012,0.002", "D 0.0012 0.002"])
def test_bounds_limit_the_map(fit, scan, bounds):
    D = fit(*scan, "--bounds", *bounds.split()).map("D")
    assert (D[D > 0].min(), D.max()) == pytest.approx((0.0012, 0.002), rel=0.01)


def test_choosing_volumes_equals_a_file_without_the_rest(fit, scan, save, phantom):
    adc = ("--model", "adc")
    kept = (phantom.bvals >= 50) & (phantom.bvals <= 800)
    trimmed = save("a.nii", phantom.data[..., kept]), save("a", phantom.bvals[kept])
    expected = fit(*trimmed, *adc).map("adc")
    for option in ("--b_range 50 800", "--exclude_volumes 0 1 2 3 4 14 -1"):
        result = fit(*scan, *adc, *option.split())
        np.testing.assert_array_equal(result.map("adc"), expected)
        assert result.json()["volumes"] == list(range(5, 14))
    assert fit(*scan, *adc).map("adc").mean() > 1.05 * expected.mean()
    assert "b = 800 lies just outside" in fit(*scan, *adc, "--b_range", 0, 795).err


def test_a_saved_network_gives_the_same_maps_and_another_seed_does_not(
    fit, scan, save, phantom
):
    options = ("--model", "adc", "--fit_method", "autoencoder")
    first = fit(*scan, *options, "--save_network", "nets/a.safetensors")
    again = fit(*scan, *options, "--network", "nets/a.safetensors", "--seed", 5)
    np.testing.assert_array_equal(again.map("adc"), first.map("adc"))
    assert np.any(fit(*scan, *options, "--seed", 5).map("adc") != first.map("adc"))

    other = save("other.bval", 2 * phantom.bvals)
    refused = fit(scan[0], other, *options, "--network", "nets/a.safetensors")
    assert "a.safetensors: the network was trained with other b-values" in refused.err
    Path("cut").write_bytes(Path("nets/a.safetensors").read_bytes()[:-9])
    assert "cut: the file is damaged" in fit(*scan, *options, "--network", "cut").err


def test_maps_can_be_chosen_and_renamed(fit, scan):
    result = fit(*scan, "--save_metrics", "D", "D_star", "--out_D", "slow.nii.gz")
    assert result.files == with_std("slow", "D_star") | ALWAYS


def test_force_replaces_and_sets_stale_maps_aside(fit, scan):
    first = fit(*scan)
    D = first.map("D")
    (first.folder / "notes.txt").touch()
    refused = fit(*scan, "--model", "adc", out=first.folder)
    assert refused.status == 1
    assert "--force" in refused.err
    forced = fit(*scan, "--model", "adc", "--force", out=first.folder)
    others = {"notes.txt", "superseded"}
    assert forced.files == with_std("adc", "S0_predicted") | USUAL | others
    assert "superseded" in forced.err
    np.testing.assert_array_equal(forced.map("superseded/D"), D)


def test_the_table_describes_each_region(fit, scan, save, phantom):
    mask = (phantom.labels > 0) & (phantom.labels != 3)
    result = fit(
        *(*scan, save("mask.nii", mask * 1.0)),
        *("--labels", save("labels.nii", phantom.labels), "--label_names", "2==liver"),
    )
    with (result.folder / "regions.csv").open(newline="") as file:
        rows = {(row["region"], row["parameter"]): row for row in csv.DictReader(file)}
    liver = phantom.labels == 2
    row, values = rows["'=liver", "D_star"], result.map("D_star")[liver]
    bits = result.json()["status_bits"]
    flags = bits["D_STAR_AT_BOUND"] | bits["D_STAR_UNDETERMINED"]
    expected = {
        "voxels": liver.sum(),
        "mean": values.mean(),
        "median": np.median(values),
        "spread": values.std(ddof=1),
        "share_flagged": np.mean(result.map("status")[liver] & flags != 0),
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, 1e-5)
    assert (row["subject"], row["unit"]) == ("dwi", "mm^2/s")
    assert (rows["3", "D"]["voxels"], rows["3", "D"]["mean"]) == ("0", "")


def test_the_tensor_has_dipys_files_and_frame(fit, save):
    case = fibres(shape=(20, 20, 2), snr=40)
    files = save("d.nii", case.data), save("b", case.bvals), save("v", case.bvecs.T)
    result = fit(*files, "--model", "dti")
    plain = ("rd", "ad", "ga", "rgb", "mode", "evecs", "evals", "tensors")
    expected = {f"{name}.nii.gz" for name in plain} | {"peaks.pam5"}
    assert result.files == expected | with_std("fa", "md", "s0") | USUAL
    ring = case.labels == 1
    assert result.map("fa")[ring].mean() == pytest.approx(0.799, abs=0.015)
    assert np.isfinite(result.map("mode")).all()
    peaks = load_pam(result.folder / "peaks.pam5").peak_dirs[..., 0, :]
    fsl = from_lower_triangular(result.map("tensors")[..., [0, 1, 3, 2, 4, 5]])
    for vectors in (result.map("evecs"), peaks[..., None], decompose_tensor(fsl)[1]):
        cosines = np.sum(vectors[..., 0] * case.truth["axis"], axis=-1)[ring]
        assert np.abs(cosines).min() > 0.99

    nifti = fit(*files, "--model", "dti", "--nifti_tensor", "--save_metrics", "tensor")
    image = nib.load(nifti.folder / "tensors.nii.gz")
    assert image.header.get_intent()[0] == "symmetric matrix"
    np.testing.assert_array_equal(from_lower_triangular(image.dataobj[:, :, :, 0]), fsl)


def test_nist_vials_once_the_adc_map_is_excluded(fit, real_data):
    folder = real_data / "nist"
    files = [folder / f"rep1_as_converted.{end}" for end in ("nii.gz", "bval", "bvec")]
    arguments = (*files, folder / "vials.nii.gz", "--model", "adc")
    assert "--exclude_volumes 5" in fit(*arguments).err
    adc = fit(*arguments, "--exclude_volumes", 5).map("adc")
    vials = np.asarray(nib.load(folder / "vials.nii.gz").dataobj)
    table = np.loadtxt(folder / "vials.csv", delimiter=",", skiprows=1)
    means = [1e6 * adc[vials == label].mean() for label in table[:, 0]]
    np.testing.assert_allclose(means, table[:, 3], rtol=0.03)
