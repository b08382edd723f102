import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jslt.workflows.columns import read_column


@pytest.fixture
def read(tmp_path):
    def read(content, *column, **options):
        (path := tmp_path / "data.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        values, missing = read_column(path, *column, **options)
        return values.tolist(), missing

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1234.5\n-2\n0.25",
        "\ufeffmass\r\n1234.5\r\n\r\n-2\r\n.25\r\n",
        "Survey 2024\n\n# by hand\nmass\n1.2345E+3\n−2\n 0.25 \n",
        "mass\n1234,5\n-2\n0,25\n",
        "Survey;;\nname;mass;\na;1.234,5;\nb;-2;\nc;0,25;\nTotal;1.232,75;\n",
        'name,mass\n"a, b","1,234.5"\nb,-2\nc,0.25\n',
        '"","mass"\n"1",1234.5\n"2",-2\n"3",0.25\n',
        "name\tmass\na\t1 234.5\nb\t-2\nc\t0.25\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_values(read, text):
    assert read(text) == ([1234.5, -2, 0.25], 0)


def test_columns_by_heading_or_position_with_missing_cells_counted(read):
    text = "a,B\n1,NA\n2,5\n3,\n4,6\n"
    assert read(text, "b") == read(text, "2") == ([5, 6], 2)
    assert read("x\n9,172\n", decimal=".") == ([9172], 0)
    assert read("é\n1\n".encode("utf-16"), encoding="utf-16") == ([1], 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "Choose one column.*'a', 'b'"),
        ("x\n9,172\n9,350\n", "line 2, the comma may mark"),
        ("x\ninf\n2\n", "Line 2 has 'inf'"),
        ("x\nabout 3\n2\n", "Line 2 has 'about 3'"),
        ("x\n2\n#DIV/0!\n", "Line 3 has '#DIV/0!'"),
        ("x\n2\n1e999\n", "not a finite"),
        ("n,x\na,1\nb,2\nc,3,5\n", "Line 4 has 3 cells"),
        ("", "no cell"),
        (b"\xe9\n1\n", "--encoding"),
    ],
)
def test_doubt_gets_a_message(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_any_floats_come_back(tmp_path_factory, values):
    np.savetxt(path := tmp_path_factory.mktemp("csv") / "data.csv", values)
    assert read_column(path)[0].tolist() == values
