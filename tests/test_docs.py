"""The manual's examples run, page by page, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]


def examples(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = {page.name: pattern.findall(page.read_text("utf-8")) for page in PAGES}
    return {name: "".join(blocks) for name, blocks in found.items() if blocks}


@pytest.mark.filterwarnings(
    "ignore:The (mono-exponential|gamma) model does not describe"
)
@pytest.mark.parametrize("page", examples("python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(examples("python")[page], page, "exec"), names)
    assert (
        any(getattr(x, "__module__", "").startswith("dipy_nlc") for x in names.values())
        or "snr" in names
    )


@pytest.mark.parametrize(
    ("page", "result"), [("first-fit.md", "adc/adc.nii.gz"), ("noise.md", "D.nii.gz")]
)
def test_commands_that_bring_their_own_data_run(page, result, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["bash", "-ec", examples("bash")[page]],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        check=True,
    )
    assert (tmp_path / result).exists()
