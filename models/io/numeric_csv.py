"""Delimited text with columns of numbers, whose delimiter and decimal mark are inferred without a header."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.io.tables import (
    AmbiguousNumberError,
    detect_decimal_mark,
    detect_delimiter,
    parse_number,
    read_text,
    sample_evenly,
    split_rows,
)


class NumericTableRow(NamedTuple):
    """A non-empty row. Its cells are stripped, and trailing empty cells are removed."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell at index `column`, or an empty string if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True, slots=True)
class NumericTable:
    """The non-empty rows of a text file, with the number format that was detected in it."""

    path: Path
    rows: list[NumericTableRow]
    delimiter: str
    decimal_mark: str | None  # None if no number determines it
    ends_with_newline: bool

    def make_error(self, line_number: int, message: str) -> InputError:
        """Return an InputError that names the file and `line_number`."""
        return InputError(f"{self.path}, line {line_number}: {message}")

    def parse_cell(self, line_number: int, cell: str) -> float | None:
        """Parse `cell` as a number, which may be NaN or infinite. Return None if it is not a number."""
        try:
            return parse_number(cell, self.decimal_mark)
        except AmbiguousNumberError as error:
            raise self.make_error(line_number, str(error)) from None

    def parse_column(self, rows: Sequence[NumericTableRow], column: int) -> Array:
        """Parse `column` of `rows`, with NaN for each cell that is not a number."""
        if self.decimal_mark == ".":
            with contextlib.suppress(ValueError, IndexError):  # fast path: NumPy parses the whole column
                return np.array([row.cells[column] for row in rows], np.float64)
        return np.array([self.parse_cell(row.line_number, row.get_cell(column)) for row in rows], np.float64)


def read_numeric_table(path: Path) -> NumericTable:
    """Read a UTF-8 file whose columns are delimited by commas, semicolons, tabs, bars or spaces."""
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path}: the file is not UTF-8 text. Save it as CSV in UTF-8.")
    lines = text.split("\n")
    delimiter = detect_delimiter(path, [line.strip() for line in sample_evenly(lines) if line.strip()])
    rows = []
    for line_number, cells in split_rows(path, text, delimiter):
        while not cells[-1]:
            cells.pop()
        rows.append(NumericTableRow(line_number, cells))
    if not rows:
        raise InputError(f"{path}: the file is empty. Save it again.")
    decimal_mark = detect_decimal_mark(cell for row in sample_evenly(rows) for cell in row.cells)
    return NumericTable(path, rows, delimiter, decimal_mark, ends_with_newline=not lines[-1].strip())
