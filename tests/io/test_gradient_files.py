import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipy_nlc.io.gradients import read_bvals, read_bvecs

BVALS = [0, 12.5, 200, 1000]


def written(folder, content, name="dwi.bval"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        "0 12.5 200 1000",
        "0\r12.5\r200\r1000\r",
        "\ufeff0;12.5;200;1000;\r\n;;;;\r\n",
        "b-values of scan 3\n\n0, 12.5, 200, 1000,\n",
        "b (s/mm²)\n0\n12.5\n200\n1000\n".encode("cp1252"),
        '"b"\n"0"\n"12.5"\n"200"\n"1000"\n',
        "# converted\n0.0e+00\t1.25E1\t2e2\t1.e3 # four\n",
        "[0, 12.5, 200, 1000]",
        "0\u00a012.5\u00a0200\u00a01000",
    ],
)
def test_bvals_as_people_save_them(tmp_path, content):
    path = written(tmp_path, content, "sub.01_BVALS.CSV")
    assert read_bvals(path, 4).tolist() == BVALS


@given(
    bvals=st.lists(st.floats(0, 2e4), min_size=2, max_size=30),
    separator=st.sampled_from([" ", "  ", "\t", ",", ", ", ";", "\n", "\r\n", ";\r\n"]),
    style=st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", '"{!r}"']),
    head=st.sampled_from(["", "\ufeff", "b values\n", "\ufeffScan 2 of 3\r\n", "\n\n"]),
    trailing=st.booleans(),
    tail=st.sampled_from(["", "\n", "\r\n\r\n", " \n \n"]),
)
def test_any_layout_gives_the_same_bvals(
    tmp_path_factory, bvals, separator, style, head, trailing, tail
):
    text = separator.join(map(style.format, bvals)) + separator * trailing
    path = written(tmp_path_factory.getbasetemp(), head + text + tail)
    assert read_bvals(path, len(bvals)).tolist() == bvals


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0 200 1000", "3 b-values, but the image has 4 volumes.$"),
        ("0 12,5 200 1000", "5 b-values.*decimal commas"),
        ("0\n12,5\n200\n1000", "one row or one column.*decimal commas"),
        ("0;12.5;200;1,000", "thousands separators"),
        ("0,,200,1000", "3 b-values"),
        ("0 1 0 0\n0 0 1 0\n0 0 0 1", "b-vector file"),
        ("0\n12.5\n2OO\n1000", "'2OO' on line 3"),
        ("0 nan 200 1000", "finite"),
        ("0 -5 200 1000", "negative"),
        ("", "no b-values"),
        ("0 12.5 200 1000".encode("utf-16"), "UTF-8"),
        ("0 " * 600_000, "too large"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_bvals_name_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"dwi.bval: .*{cause}"):
        read_bvals(written(tmp_path, content), 4)


@pytest.mark.parametrize(
    "content",
    [
        "nan 1 0 0.6\nNaN 0 -1 0\nnan 0 0 0.8\n",
        "x,y,z\n0,0,0\n1,0,0\n0,\N{MINUS SIGN}1,0\n.6,0,.8\n",
    ],
)
def test_bvecs_in_either_layout(tmp_path, content):
    expected = [[0, 0, 0], [1, 0, 0], [0, -1, 0], [0.6, 0, 0.8]]
    assert read_bvecs(written(tmp_path, content), 4).tolist() == expected


def test_three_by_three_has_one_column_per_volume(tmp_path):
    path = written(tmp_path, "0 1 0.6\n0 0 0.8\n0 0 0\n")
    np.testing.assert_array_equal(read_bvecs(path, 3)[2], [0.6, 0.8, 0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0;1;0;0,6\n0;0;1;0\n0;0;0;0,8\n", "decimal commas"),
        ("Z,Y,X\n0,0,0\n1,0,0\n0,1,0\n0,0,1\n", "order x, y, z"),
    ],
)
def test_bvecs_that_would_be_misread_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"dwi.bvec: .*{cause}"):
        read_bvecs(written(tmp_path, content, "dwi.bvec"), 4)
