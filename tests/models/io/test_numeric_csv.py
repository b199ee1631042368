import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.errors import InputError
from seedline.models.io.numeric_csv import read_numeric_table


def read_numeric_rows(path):
    table = read_numeric_table(path)
    rows = [[table.parse_cell(row.line_number, cell) for cell in row.cells] for row in table.rows]
    return [row for row in rows if None not in row]


@given(
    st.lists(st.tuples(st.floats(-1e6, 1e6), st.floats(-1e6, 1e6)), min_size=4, max_size=9),
    st.sampled_from([(",", "."), (", ", "."), (";", ","), (";", "."), ("\t", ","), ("  ", "."), (" ", ",")]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "\ufeff", "Lot 7, tray 2\n"]),
)
def test_numbers_round_trip_in_every_format(tmp_path_factory, rows, marks, newline, title):
    delimiter, decimal = marks
    lines = [delimiter.join(f"{value:.17e}".replace(".", decimal) for value in row) for row in rows]
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes((title + newline.join(lines)).encode())
    assert read_numeric_rows(path) == [list(row) for row in rows]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("-0,25\n1,5\n2,75\n", [[-0.25], [1.5], [2.75]]),
        ("0,12\n1,7\n2,9\n", [[0, 12], [1, 7], [2, 9]]),
        ("day,count\n3,12\n1,7\n", [[3, 12], [1, 7]]),
        ("1.234,5;2\n1.234;0,5\n", [[1234.5, 2], [1234, 0.5]]),
        ('"1,234",0.5\n1.234,2\n', [[1234, 0.5], [1.234, 2]]),
    ],
)
def test_comma_meaning_is_inferred_from_content(tmp_path, text, numbers):
    (tmp_path / "table.csv").write_text(text)
    assert read_numeric_rows(tmp_path / "table.csv") == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [("3,12\n1,7\n", "one number or two"), ("1,234;5\n", "line 1: .*thousands"), (" \n,,\n", "empty"), ("\0", "UTF-8")],
)
def test_ambiguous_or_invalid_table_is_rejected(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_numeric_rows(tmp_path / "table.csv")
