import json
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from dipy_nlc.simulation import abdomen
from dipy_nlc.workflows import cli


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path

    def map(self, name):
        assert self.status == 0, self.err
        return np.asarray(nib.load(self.folder / f"{name}.nii.gz").dataobj)

    def json(self, name="nlc"):
        return json.loads((self.folder / f"{name}.json").read_text())

    @property
    def files(self):
        return {path.name for path in self.folder.iterdir()}


@pytest.fixture(scope="session")
def phantom():
    return abdomen(shape=(32, 32, 2), snr=40, n_coils=4)


@pytest.fixture(scope="session")
def abdomen_at():
    """Return a function that simulates the abdomen at only some of its b-values."""

    def simulate(bvals, **options):
        case = abdomen(**options)
        volumes = [case.bvals.tolist().index(b) for b in bvals]
        return replace(case, data=case.data[..., volumes], bvals=case.bvals[volumes])

    return simulate


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Work in an empty folder; return a function that saves an image or numbers."""
    monkeypatch.chdir(tmp_path)

    def write(name, values):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if ".nii" in name:
            nib.save(nib.Nifti1Image(values, np.diag([3.0, 3, 6, 1])), name)
        else:
            np.savetxt(name, np.atleast_2d(values), fmt="%.10g")
        return name

    return write


@pytest.fixture
def scan(save, phantom):
    return save("dwi.nii.gz", phantom.data), save("dwi.bval", phantom.bvals)


@pytest.fixture
def run(save, capsys):
    """Return a function that runs a command in this process, into a new folder."""
    folders = (f"out{number}" for number in range(1000))

    def command(name, *arguments, out=None):
        folder = out or next(folders)
        status = getattr(cli, name)([*arguments, "--out_dir", folder])
        return Result(status, *capsys.readouterr(), Path(folder))

    return command


@pytest.fixture
def fit(run):
    """Return the quickest fit command; later options override its own."""
    quick = ("--fit_method", "mle", "--skip_report")
    return lambda *arguments, **options: run("fit", *quick, *arguments, **options)
