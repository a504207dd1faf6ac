"""DICOM folders, from headers that are written here."""

import gzip
import itertools
import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from dipy_nlc.io.converter import converted
from dipy_nlc.io.dicom import choose_series, describe

PATIENT = "Quillfeather_8675309_19570412"
SECRETS = ("quillfeather", "8675309", "19570412", "1957-04-12", "20240229", "2024-02")
SIEMENS, GE = "SIEMENS", "GE MEDICAL SYSTEMS"
ADC = ("DERIVED", "PRIMARY", "DIFFUSION", "ADC")
TRACE = ("DERIVED", "PRIMARY", "DIFFUSION", "TRACEW")
AXES = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
BVALS = [0, 20, 400, 800]


def export(folder, number, bvals, data=None, vectors=None, maker=SIEMENS, **tags):
    """Write a series as a scanner does, one file for each slice and volume."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    data = np.ones((4, 4, 3, len(bvals))) if data is None else data
    header = {
        "SOPClassUID": uid.MRImageStorage,
        "StudyInstanceUID": "1.2.20240229",
        "SeriesInstanceUID": uid.generate_uid(),
        "PatientName": "Quillfeather^Ada",
        "PatientID": "8675309",
        "PatientBirthDate": "19570412",
        "StudyDate": "20240229",
        "ImageComments": "Quillfeather",
        "SeriesDescription": "dwi Quillfeather",
        "ProtocolName": "dwi",
        "Modality": "MR",
        "Manufacturer": maker,
        "SeriesNumber": number,
        "ImageType": ("ORIGINAL", "PRIMARY", "DIFFUSION", "NONE"),
        "EchoTime": 60,
        "RepetitionTime": 3000,
        "PatientPosition": "HFS",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [2, 2],
        "SliceThickness": 5,
    } | tags
    places = itertools.product(range(len(bvals)), range(data.shape[2]))
    for instance, (volume, z) in enumerate(places, start=1):
        file, b = Dataset(), bvals[volume]
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        file.update(header | {"ImageType": list(header["ImageType"])})
        file.InstanceNumber, file.ImagePositionPatient = instance, [-9, -9, 5 * z]
        if b is not None:
            file.DiffusionBValue = float(b)
        if b is not None and maker == SIEMENS:
            block = file.private_block(0x19, "SIEMENS MR HEADER", create=True)
            block.add_new(0x0C, "IS", b)
        if b is not None and maker == GE:
            block = file.private_block(0x43, "GEMS_PARM_01", create=True)
            block.add_new(0x39, "IS", [b, 8, 0, 0])
        if vectors:
            file.DiffusionGradientOrientation = list(map(float, vectors[volume]))
        pixels = data[:, ::-1, z, volume].T.round().astype(np.uint16)
        file.set_pixel_data(pixels, "MONOCHROME2", 16)
        name = f"{PATIENT}.{header['SeriesInstanceUID'][-6:]}.{instance:03}"
        file.save_as(Path(folder, name), enforce_file_format=True)


def taken(folder, *numbers):
    with converted(Path(folder)) as found:
        choice = choose_series(found, numbers, bvals_given=False)
    return describe(choice.parts), choice


@pytest.fixture(scope="module")
def case(abdomen_at):
    return abdomen_at(BVALS, shape=(24, 20, 3), snr=40, n_coils=4)


@pytest.fixture
def adc(fit):
    return lambda *words, **options: fit(*words, "--model", "adc", **options)


def test_a_split_acquisition_gives_the_maps_of_its_nifti(adc, save, case):
    for volume, b in enumerate(BVALS):
        # A scanner may store each series on its own scale.
        slope = 1 / (1 + volume)
        data = case.data[..., [volume]].round() / slope
        export(f"in/{b}", 5 + volume, [b], data, RescaleSlope=f"{slope:.12f}")
    export("in/adc", 9, [0], case.data[..., :1], ImageType=ADC)
    export("in/calc", 10, [1400], case.data[..., :1], SeriesDescription="cDWI b1400")
    export(
        "in/t2", 2, [None], SeriesDescription="T2", ProtocolName="T2", ImageType=("M",)
    )
    Path("in/README").write_text("not DICOM")
    result = adc("in")
    assert "took series 5, 6, 7, 8 (24 x 20 x 3 x 4, b = 0 20 400 800" in result.out
    assert "left out as derived: series 9, series 10." in result.out
    plain = adc(save("a.nii", case.data.round()), save("a.bval", BVALS))
    np.testing.assert_allclose(result.map("adc"), plain.map("adc"), atol=1e-6)
    assert result.files == plain.files


@pytest.mark.parametrize("maker", [SIEMENS, GE, "Philips", "Canon"])
def test_every_maker_gives_the_b_values_of_trace_images(tmp_path, maker):
    export(tmp_path / "whole", 3, BVALS, maker=maker)
    assert "b = 0 20 400 800" in taken(tmp_path / "whole")[0]
    for number, b in enumerate(BVALS, start=1):
        export(tmp_path / "split", number, [b], maker=maker)
    assert "b = 0 20 400 800" in taken(tmp_path / "split")[0]


def test_several_acquisitions_are_listed_and_series_chooses(tmp_path):
    for number, b in enumerate([0, 800, 0, 800], start=1):
        export(tmp_path, number, [b])
    export(tmp_path, 7, [50, 1000])
    with pytest.raises(ValueError, match=r"3 .*--series: series 1, 2 .*3, 4 .*50 1000"):
        taken(tmp_path)
    assert taken(tmp_path, 4)[0].startswith("series 3, 4 ")
    assert taken(tmp_path, 1, 7)[0].startswith("series 1, 7 ")
    with pytest.raises(ValueError, match="no series 9"):
        taken(tmp_path, 9)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"EchoTime": 75}, "echo time"),
        ({"PixelSpacing": [3, 3]}, "voxel grid"),
        ({"ImageType": (*TRACE, "NORM")}, "intensity correction"),
        ({"StudyInstanceUID": "1.2.3", "StudyDate": "20200101"}, "examinations"),
    ],
)
def test_series_that_differ_are_not_joined(adc, tags, cause):
    export("in", 1, [0])
    export("in", 2, [800], **tags)
    assert "no acquisition with two b-values" in adc("in").err
    assert cause in adc("in", "--series", 1, 2).err


def test_series_on_different_scales_are_not_joined(adc):
    export("in", 1, [0, 500], np.full((4, 4, 3, 2), 100))
    export("in", 2, [0, 1000], np.full((4, 4, 3, 2), 130))
    assert "1.3 times as bright" in adc("in", "--series", 1, 2).err


def test_directions_are_preferred_to_their_trace(run, case):
    data = np.concatenate([case.data[..., :1], *[case.data[..., 3:]] * 4], -1)
    data = data + np.random.default_rng(0).uniform(0, 30, data.shape)
    export("in", 1, [0, *[800] * 4], data, [*AXES, AXES[0]])
    export("in", 2, [0, 800], data[..., :2], ImageType=TRACE)
    result = run("correct", "in", "--skip_denoising", "--sigma", 25, "--n_coils", 4)
    assert "derived: series 2, 1 of its volumes" in result.out
    vectors = np.loadtxt(result.folder / "dwi_corrected.bvec")
    np.testing.assert_array_equal(vectors.T, np.multiply(AXES, [1, -1, 1]))


def test_philips_trace_volumes_are_left_out(tmp_path):
    export(tmp_path, 301, [0, *[800] * 4], None, [*AXES, AXES[0]], "Philips")
    assert "4 x 4 x 3 x 4, b = 0 800" in taken(tmp_path, 301)[0]


def test_a_study_of_folders_resumes(adc, case):
    export("in/sub-01", 3, BVALS, case.data)
    assert adc("in/*", out="maps").json("study")["subjects"] == ["sub-01"]
    assert "to fit: 0; up to date: 1" in adc("in/*", "--resume", out="maps").out


def test_a_series_without_b_values_is_named_and_takes_a_file(adc, save, case):
    export("in", 12, [None] * 4, case.data)
    assert "series 12 (24 x 20 x 3 x 4, no b-values" in adc("in").err
    assert adc("in", save("b.txt", BVALS), "--series", 12).json()["bvals"] == BVALS
    export("part", 4, [0, None, 800])
    assert "series 4 (4 x 4 x 3 x 3, no b-values" in adc("part").err


@pytest.mark.parametrize("lost", [[4], [2, 7, 12, 17], [0, 1, 6, 7, 14]])
def test_a_series_with_missing_files_is_refused(tmp_path, lost):
    export(tmp_path, 3, BVALS, np.ones((4, 4, 5, 4)))
    files = sorted(tmp_path.iterdir())
    for index in lost:
        files[index].unlink()
    with pytest.raises(ValueError, match=r"series 3 \(incomplete"):
        taken(tmp_path)
    export(tmp_path, 4, BVALS)
    with pytest.raises(ValueError, match="choose one with --series"):
        taken(tmp_path)


def test_nothing_of_the_patient_reaches_an_output(run, case, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    Path("scratch").mkdir()
    export(f"in/{PATIENT}/DICOM", 3, BVALS, case.data)
    export(f"in/{PATIENT}_2/DICOM", 3, [None])
    shutil.copytree(f"in/{PATIENT}", "in/sub-07")
    affine = [[-2, 0, 0, 9], [0, 2, 0, -29], [0, 0, 5, 0], [0, 0, 0, 1]]
    for folder, label in itertools.product(Path("in").iterdir(), (1, 2)):
        region = (case.labels == label).astype(np.uint8)[:, 1:]
        path = folder / f"{folder.name}_organ{label}.nii"
        nib.save(nib.Nifti1Image(region, np.array(affine, float)), path)
    options = "--model", "adc", "--fit_method", "mle", "--log_level", "DEBUG"
    quick, own = (*options, "--skip_report"), f"in/{PATIENT}"
    study = run("fit", "in/*/DICOM", "--labels", "in/*/*.nii", *quick)
    single = run(
        *("fit", f"{own}/DICOM", "--labels", f"{own}/*.nii", *options),
        *("--log_file", "out0/run.log"),
        out=f"{own}/maps",
    )
    mistake = run("fit", f"{own}/DICOM", "--labels", f"{own}/none.nii", *quick)
    assert (study.status, single.status, mistake.status) == (1, 0, 1)
    assert study.json("study")["subjects"] == [single.json()["subject"], "sub-07"]
    assert {row["region"] for row in single.json()["regions"]} == {"organ1", "organ2"}
    texts = [x.out + x.err for x in (study, single, mistake)]
    for folder in (study.folder, single.folder):
        for path in folder.rglob("*"):
            content = path.read_bytes() if path.is_file() else b""
            content = gzip.decompress(content) if path.suffix == ".gz" else content
            texts += [str(path.relative_to(folder)), content.decode("latin-1")]
    assert not [x for x in SECRETS for text in texts if x in text.lower()]
    assert not [*Path("scratch").iterdir(), *Path().rglob(".scan-cache")]


@pytest.mark.parametrize(
    ("name", "bvals"),
    [
        ("siemens_nist", [0, 500, 1000, 1500, 2000]),
        ("ge", [0, *[1000] * 6]),
        ("philips_trace", [0, 40, 273, 800]),
        ("philips_enhanced", [1300, 1300, 1300, 0]),
    ],
)
def test_real_exports(real_data, name, bvals):
    with converted(real_data / "dicom" / name) as found:
        [part] = choose_series(found, (), bvals_given=False).parts
        assert part.bvals.tolist() == bvals
        if name == "siemens_nist":
            ours, known = map(nib.load, (part.path, real_data / "nist/rep1.nii.gz"))
            np.testing.assert_array_equal(ours.dataobj, known.dataobj)
            np.testing.assert_array_equal(ours.affine, known.affine)
