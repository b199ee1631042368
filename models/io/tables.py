"""Reading of delimited text in the dialects that spreadsheets and instruments write.

`read_table` reads a table with known column names, so its header identifies the delimiter. Numeric data may have no
header; `detect_delimiter` and `detect_decimal_mark` infer its dialect from the content. Both use `split_rows` and
`parse_number`.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from seedline.models.errors import InputError

T = TypeVar("T")

MAX_FILE_BYTES = 100 << 20
_NON_COMMA_DELIMITERS = "\t;|"
_HEADER_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30
_SAMPLE_SIZE = 400
_TOTAL_ROW_LABELS = frozenset({"total", "totals", "grandtotal", "sum"})
_OTHER_MARK = {".": ",", ",": "."}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,15}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_NUMBER_WITH_MARK = re.compile(r"[+\-\u2212]?\d*[.,][\d.,]*\d([eE][+-]?\d+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"[+\-\u2212]?\d+(,\d+)?([eE][+-]?\d+)?")
_CERTAIN_DECIMAL_COMMA = re.compile(r"-0,|.*,0\d|.*,\d*0[eE]")  # no pair of integers is written like this
_THOUSANDS_GROUPING = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d|[eE])") for mark in ",."}


class MissingHeaderError(InputError):
    """No row of a table names the required columns."""


class AmbiguousNumberError(ValueError):
    """A number such as 1,020, whose comma could be a decimal mark or a thousands separator."""


@dataclass(frozen=True, slots=True)
class TableRow:
    """One data row of a table that `read_table` has read."""

    location: str  # the file and line, for error messages
    cells: dict[str, str]  # by column name, for the requested columns that the table has
    delimiter: str

    def parse_number(self, column: str) -> float:
        """Parse the cell in `column` as a finite number without thousands separators, or raise InputError."""
        text = self.cells[column].replace("\N{MINUS SIGN}", "-")
        cell_mark = "," if "," in text else "."
        try:
            # In a comma-delimited table, a comma in a quoted number may also be a thousands separator.
            if _PLAIN_NUMBER.fullmatch(text):
                number = parse_number(text, None if self.delimiter == "," else cell_mark)
                if number is not None:
                    return number
        except AmbiguousNumberError as error:
            raise InputError(f"{self.location}: {error}") from None
        raise InputError(f"{self.location}: {column} is {text[:40]!r}, which is not a plain number. Correct it.")


def read_table(path: Path, columns: Mapping[str, Sequence[str]], *layouts: Collection[str]) -> list[TableRow]:
    """Return the rows below the header, which is the first row that has every column of one of the `layouts`.

    `columns` maps each requested column to its aliases, in order of preference. Case, spaces and punctuation in the
    header are ignored. Title rows, empty rows, repeated headers and rows of totals are skipped.
    """
    text = read_text(path)
    for delimiter in _HEADER_DELIMITERS:
        rows = split_rows(path, text, delimiter)
        for _, header in itertools.islice(rows, _MAX_TITLE_ROWS):
            column_indices = _find_column_indices(header, columns)
            if any(column_indices.keys() >= set(layout) for layout in layouts):
                return [
                    _build_row(f"{path}, line {line_number}", cells, len(header), column_indices, delimiter)
                    for line_number, cells in rows
                    if cells != header and _normalize_name(next(filter(None, cells))) not in _TOTAL_ROW_LABELS
                ]
    expected = " or ".join(f"({', '.join(layout)})" for layout in layouts)
    raise MissingHeaderError(
        f"{path}: no row names the columns {expected}. Add that header, and save it as CSV in UTF-8."
    )


def _find_column_indices(header: Sequence[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    header_keys = list(map(_normalize_name, header))
    indices = {}
    for column, aliases in columns.items():
        if matches := [key for key in map(_normalize_name, (column, *aliases)) if key in header_keys]:
            indices[column] = header_keys.index(matches[0])
    return indices


def _build_row(
    location: str, cells: Sequence[str], column_count: int, column_indices: Mapping[str, int], delimiter: str
) -> TableRow:
    if any(cells[column_count:]):
        raise InputError(f"{location}: it has more cells than the header. Put a cell that holds a delimiter in quotes.")
    named_cells = {column: cells[index] if index < len(cells) else "" for column, index in column_indices.items()}
    return TableRow(location, named_cells, delimiter)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most `MAX_FILE_BYTES`, without its byte order mark and with invalid bytes replaced."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: it is larger than {MAX_FILE_BYTES >> 20} MB. Split it.")
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror}.") from None


def split_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each non-empty row of `text`, which was read from `path`."""
    reader = csv.reader(
        io.StringIO(text.replace("\0", "\N{REPLACEMENT CHARACTER}")), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error:
        raise InputError(f"{path}, line {reader.line_num}: this is not CSV. Look for an open quotation mark.") from None


def parse_number(text: str, decimal_mark: str | None) -> float | None:
    """Parse `text` as a number, which may be NaN or infinite. Return None if it is not one.

    `decimal_mark` is "." or ",", and the other mark may separate thousands. If it is None, either may be the decimal
    mark, and text such as "1,020" raises AmbiguousNumberError.
    """
    number_text = text.replace("\N{MINUS SIGN}", "-")
    if decimal_mark is None and _THOUSANDS_GROUPING[","].fullmatch(number_text):
        raise AmbiguousNumberError(f"the comma in '{text}' could mark decimals or thousands. Use a decimal point.")
    thousands_mark = _OTHER_MARK[decimal_mark or "."]
    if thousands_mark in number_text and _THOUSANDS_GROUPING[thousands_mark].match(number_text):
        number_text = number_text.replace(thousands_mark, "")
    try:
        return float(number_text.replace(",", "."))
    except ValueError:
        return None


def detect_delimiter(path: Path, lines: Sequence[str]) -> str:
    """Infer the delimiter of numeric data from a sample of its stripped, non-empty `lines`.

    It is a tab, semicolon, bar, comma or space. If commas could be either delimiters or decimal marks, this raises
    InputError.
    """
    unquoted_lines = [re.sub(r'"[^"]*"', "text", line) for line in lines]

    def is_in_most_lines(character: str) -> bool:
        return 2 * sum(1 for line in unquoted_lines if character in line) >= max(len(lines), 1)

    if delimiter := next(filter(is_in_most_lines, _NON_COMMA_DELIMITERS), None):
        return delimiter
    numeric_lines = [line for line in unquoted_lines if all(map(_DECIMAL_COMMA_NUMBER.fullmatch, line.split()))]
    if 2 * len(numeric_lines) <= len(lines):
        return "," if is_in_most_lines(",") or not is_in_most_lines(" ") else " "
    if (
        is_in_most_lines(" ")
        or not all("," in line for line in numeric_lines)
        or any(map(_CERTAIN_DECIMAL_COMMA.match, numeric_lines))
    ):
        return " "  # any commas are decimal marks
    first_column = [int(line.split(",")[0].replace("\N{MINUS SIGN}", "-")) for line in numeric_lines]
    has_comma_in_header = sum(1 for line in unquoted_lines if "," in line) > len(numeric_lines)
    if has_comma_in_header or first_column == sorted(set(first_column)):  # an increasing column is an index
        return ","
    raise InputError(f"{path}: '{numeric_lines[0]}' could be one number or two. Add a header, or use a decimal point.")


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most of the unambiguous numbers in `cells` use, or None if there are none."""
    marks = []
    for cell in filter(_NUMBER_WITH_MARK.fullmatch, cells):
        last_mark = "," if cell.rfind(",") > cell.rfind(".") else "."
        if not _THOUSANDS_GROUPING[last_mark].fullmatch(cell):
            marks.append(last_mark)
    return max(".,", key=marks.count) if marks else None


def sample_evenly(items: Sequence[T]) -> list[T]:
    """Return the first items, which include any header, and a few hundred more from throughout `items`."""
    head_count = _SAMPLE_SIZE // 4
    return [*items[:head_count], *items[head_count :: len(items) // _SAMPLE_SIZE | 1]]
