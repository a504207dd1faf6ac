import csv
import json

import numpy as np
import pytest

from dipy_nlc.io.outputs import check_outputs, set_aside, whole_outputs
from dipy_nlc.io.sidecars import read_sidecar, write_sidecar
from dipy_nlc.io.tables import write_table


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_an_error_leaves_the_earlier_outputs_as_they_were(tmp_path):
    (tmp_path / "a").write_text("old")

    def write_half():
        with whole_outputs({"a": tmp_path / "a", "b": tmp_path / "b"}) as partial:
            partial["a"].write_text("new")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert contents(tmp_path) == {"a": "old"}


def test_outputs_appear_together_and_a_killed_runs_remains_go(tmp_path):
    (tmp_path / ".partial-0123abcd-a").write_text("half")
    with whole_outputs({"a": tmp_path / "a", "b": tmp_path / "b"}) as partial:
        for path in partial.values():
            path.write_text("new")
        assert not (tmp_path / "a").exists()
    assert contents(tmp_path) == {"a": "new", "b": "new"}


def test_force_never_covers_an_input_under_another_name(tmp_path):
    (tmp_path / "dwi").write_text("scan")
    (tmp_path / "link").symlink_to(tmp_path, target_is_directory=True)
    with pytest.raises(ValueError, match="is an input"):
        check_outputs([tmp_path / "link/dwi"], inputs=[tmp_path / "dwi"], force=True)


def test_nothing_outside_the_folder_is_set_aside(tmp_path):
    (tmp_path / "out").mkdir()
    paths = [tmp_path / "out/map", tmp_path / "out/../other"]
    for path in paths:
        path.write_text("old")
    assert set_aside(paths, tmp_path / "out") == [tmp_path / "out/superseded/map"]
    assert (tmp_path / "other").exists()


def test_sidecars_are_strict_json_with_a_version(tmp_path):
    path = tmp_path / "a.json"
    write_sidecar(path, {"sigma": np.float32("nan"), "b": np.arange(2)})
    record = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (record["format_version"], record["sigma"], record["b"]) == (1, None, [0, 1])
    path.write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        read_sidecar(path)


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@sum", "'@sum"),
        ("-x", "'-x"),
        ("a;=1+1", "a;'=1+1"),
        ("007", "'007"),
        ("3-4", "'3-4"),
        ("12", "12"),
        ('Müller, "K"', 'Müller, "K"'),
        (-1.5e-3, "-0.0015"),
        (-2, "-2"),
        (float("nan"), ""),
    ],
)
def test_text_stays_text_and_numbers_stay_numbers(tmp_path, value, cell):
    write_table(tmp_path / "t.csv", ["a", "b"], [{"a": value, "b": 1}])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["a", "b"], [cell, "1"]]


def test_what_was_set_aside_is_never_overwritten(tmp_path):
    moved = []
    for text in "abc":
        (tmp_path / "map").write_text(text)
        moved += set_aside([tmp_path / "map"], tmp_path)
    assert [path.read_text() for path in moved] == list("abc")
