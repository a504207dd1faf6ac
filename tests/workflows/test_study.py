import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from dipy_nlc.simulation import TISSUES, abdomen
from dipy_nlc.study.workers import open_workers
from dipy_nlc.workflows import cli

# Liver D, SNR, N and intensity scale.
COHORT = {
    "a": (1.0e-3, 40, 1, 1),
    "b": (1.0e-3, 60, 8, 1e3),
    "c": (1.1e-3, 40, 8, 1e-3),
    "d": (1.1e-3, 60, 1, 1),
    "e": (0.5e-3, 40, 4, 1),
}
STUDY = ("in/*/dwi.nii", "in/*/b", "--labels", "in/*/labels.nii", "--skip_report")


def simulate(folder, liver_d, snr, n_coils, scale, seed):
    tissues = {**TISSUES, "liver": TISSUES["liver"]._replace(D=liver_d)}
    case = abdomen(
        shape=(32, 32, 3), snr=snr, n_coils=n_coils, tissues=tissues, seed=seed
    )
    order = np.random.default_rng(seed).permutation(16)
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in (
        ("dwi", scale * case.data[..., order]),
        ("labels", case.labels),
    ):
        nib.save(nib.Nifti1Image(values, np.eye(4)), folder / f"{name}.nii")
    np.savetxt(folder / "b", case.bvals[order])
    return case.truth["D"][case.labels == 2].mean()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Return the folder of a study that ran serially, and its true liver D."""
    root = tmp_path_factory.mktemp("study")
    truth = {
        name: simulate(root / "in" / name, *values, seed)
        for seed, (name, values) in enumerate(COHORT.items())
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert cli.fit([*STUDY, "--out_dir", "serial"]) == 0
    return root, truth


@pytest.fixture
def study(finished, save, tmp_path):
    """Work in a copy of the finished study."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)


def table(folder, region="2", parameter="D"):
    with Path(folder, "regions.csv").open(newline="") as file:
        return {
            row["subject"]: float(row["mean"])
            for row in csv.DictReader(file)
            if (row["region"], row["parameter"]) == (region, parameter)
        }


def assert_same_as_serial(folder):
    paths = list(Path("serial").glob("*/*.nii.gz"))
    assert len(paths) == 13 * len(COHORT)
    for path in paths:
        other = nib.load(folder / path.relative_to("serial"))
        np.testing.assert_array_equal(other.dataobj, nib.load(path).dataobj, str(path))
    assert table(folder) == table("serial")


def redone(result):
    done = [line for line in result.out.splitlines() if " is done" in line]
    return {line.split()[1] for line in done}


def test_one_network_keeps_every_subjects_own_value(finished):
    root, truth = finished
    assert table(root / "serial") == pytest.approx(truth, rel=0.03)
    record = json.loads((root / "serial/study.json").read_text())
    [(network, members)] = record["networks"].items()
    assert members == list(COHORT)
    assert {path.name for path in (root / "serial").iterdir()} == {
        *(*COHORT, network, "regions.csv", "study.json")
    }


def test_parallel_jobs_give_the_same_maps(study, run):
    result = run("fit", *STUDY, "--n_jobs", 2, "--save_network", "kept.safetensors")
    assert_same_as_serial(result.folder)
    reloaded = run("fit", *STUDY, "--network", "kept.safetensors")
    assert "Sampling" not in reloaded.out
    assert_same_as_serial(reloaded.folder)


def test_resume_after_a_kill_gives_the_same_maps(study, run):
    script = "import sys; from dipy_nlc.workflows.cli import fit; sys.exit(fit())"
    command = [sys.executable, "-c", script, *STUDY, "--out_dir", "killed"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path("killed/b").glob("*")):
            time.sleep(0.002)
        process.kill()
    assert not Path("killed/regions.csv").exists()
    assert "--resume" in run("fit", *STUDY, out="killed").err
    result = run("fit", *STUDY, "--resume", out="killed")
    assert "Sampling" not in result.out
    assert "a" not in redone(result)
    assert_same_as_serial(result.folder)
    assert not list(Path("killed").rglob(".*"))


def test_resume_redoes_only_what_is_missing_or_changed(study, run):
    before = table("serial")
    os.utime("in/a/dwi.nii", (0, 0))
    assert redone(run("fit", *STUDY, "--resume", out="serial")) == set()
    Path("serial/b/D.nii.gz").unlink()
    Path("serial/c/D_std.nii.gz").write_bytes(b"cut")
    changed = simulate(Path("in/d"), 1.3e-3, 60, 1, 1, seed=9)
    added = simulate(Path("in/f"), 1.0e-3, 60, 1, 1, seed=10)
    result = run("fit", *STUDY, "--resume", out="serial")
    assert (redone(result), "Sampling" in result.out) == (set("bcdf"), False)
    after = table("serial")
    assert [after.pop("d"), after.pop("f")] == pytest.approx([changed, added], rel=0.03)
    assert after == {name: before[name] for name in "abce"}
    other = run("fit", *STUDY, "--resume", "--fit_method", "mle", out="serial")
    assert redone(other) == set("abcdef")


def test_broken_subjects_are_named_and_lose_their_stale_maps(study, run):
    Path("in/b/b").unlink()
    Path("in/d/dwi.nii").write_bytes(Path("in/d/dwi.nii").read_bytes()[:9000])
    nib.save(nib.Nifti1Image(np.zeros((3, 3, 3)), np.eye(4)), "in/e/labels.nii")
    result = run("fit", *STUDY, "--resume", out="serial")
    assert result.status == 1
    assert result.err.endswith("3 of 5 subjects failed: b, d, e.\n")
    for cause in ("no file of in/*/b", "truncated", "is empty"):
        assert cause in result.err
    assert list(table("serial")) == ["a", "c"]
    assert list(Path("serial/d").iterdir()) == [Path("serial/d/superseded")]


def test_other_bvalues_get_another_network(study, fit):
    np.savetxt("in/b/b", 2 * np.loadtxt("in/b/b"))
    pair = (
        "in/[ab]/dwi.nii",
        "in/*/b",
        "--model",
        "adc",
        "--fit_method",
        "autoencoder",
    )
    assert "2 sets of b-values" in fit(*pair, "--save_network", "n").err
    shared = fit(*pair)
    assert sorted(shared.json("study")["networks"].values()) == [["a"], ["b"]]
    assert "highest b-values run from 1000 to 2000" in shared.err
    separate = fit(*pair, "--separate_networks")
    assert separate.files == {"a", "b", "study.json"}
    assert separate.map("b/adc").mean() == pytest.approx(
        shared.map("b/adc").mean(), rel=0.02
    )


def test_a_cluster_that_loses_a_worker_gives_the_same_maps(study, run):
    distributed = pytest.importorskip("distributed")

    class KillOnce(distributed.WorkerPlugin):
        marker, maps = Path("killed").absolute(), Path("dask").absolute()

        def transition(self, key, start, finish, **_):
            if finish == "executing" and any(self.maps.glob("*/nlc.json")):
                try:
                    self.marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)

    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        with distributed.Client(cluster, set_as_default=False) as client:
            client.register_plugin(KillOnce())
        result = run(
            "fit", *STUDY, "--scheduler", cluster.scheduler_address, out="dask"
        )
    assert Path("killed").exists()
    assert_same_as_serial(result.folder)


def test_only_a_clusters_workers_need_the_device(study, run):
    assert "not available" in run("fit", *STUDY, "--device", "cuda:99").err
    options = "--device", "cuda:99", "--scheduler", "nonsense://"
    assert "Dask" in run("fit", *STUDY, *options).err  # past the plan, which is checked


def test_a_job_that_kills_its_process_stops_no_other():
    def job(number):
        return os._exit(1) if number == 1 else (number, torch.get_num_threads())

    with open_workers(2, None) as run_jobs:
        outcomes = dict(run_jobs(job, {"a": 0, "b": 1, "c": 2}))
    assert "died" in outcomes.pop("b").error
    assert {name: item.value for name, item in outcomes.items()} == {
        "a": (0, 1),
        "c": (2, 1),
    }


def test_the_volunteers_run_as_one_study(run, real_data):
    scans = real_data / "abdomen/volunteer"
    result = run(
        *("fit", f"{scans}*.nii.gz", f"{scans}*.bval", "--skip_report"),
        *("--labels", f"{scans}*_rois.nii.gz", "--label_names", "2=liver"),
    )
    D, f = (table(result.folder, "liver", name) for name in ("D", "perfusion_fraction"))
    assert list(D) == ["volunteer1", "volunteer2", "volunteer3"]
    assert all(0.7e-3 < value < 1.5e-3 for value in D.values())
    assert all(0.15 < value < 0.45 for value in f.values())


def test_the_cohort_example_finds_the_differences(tmp_path, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "workflows/cohort.py")
    options = ["--subjects", "5", "--shape", "40", "40", "3", "--skip_report"]
    monkeypatch.setattr(sys, "argv", [script, *options, "--out_dir", str(tmp_path)])
    runpy.run_path(script, run_name="__main__")
    out, err = capsys.readouterr()
    figures = np.array(re.findall(r"true (\S+)%, measured (\S+)%", out), float)
    np.testing.assert_allclose(figures, [[10, 10], [-50, -50]], atol=4)
    assert "sub-truncated failed" in err
    assert "Subjects to fit: 1; up to date: 4" in out


def test_resume_drops_no_finished_subject_unasked(study, run):
    before = table("serial")
    shutil.rmtree("in/e")
    refused = run("fit", *STUDY, "--resume", out="serial")
    assert (refused.status, table("serial")) == (1, before)
    assert "misses the finished subject e" in refused.err
    shutil.rmtree("serial/e")
    assert run("fit", *STUDY, "--resume", out="serial").status == 0
    assert set(table("serial")) == set("abcd")
