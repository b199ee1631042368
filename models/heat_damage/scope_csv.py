"""Traces in text files, as Keysight, Rigol, Tektronix and LeCroy oscilloscopes and spreadsheets save them.

One reader serves all vendors. The samples are the block of numeric columns that most rows share, whatever is above,
beside or below it.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.heat_damage.scope_metadata import ScopeMetadata, parse_scope_metadata, parse_unit_scale
from seedline.models.heat_damage.trace import (
    MIN_SAMPLE_COUNT,
    TraceFileData,
    check_sample_count,
    derive_time_base,
    is_increasing,
    is_same_rate,
    select_channels,
)
from seedline.models.io.numeric_csv import NumericTable, NumericTableRow, read_numeric_table
from seedline.models.io.tables import sample_evenly

_TIME_HEADING = re.compile(r"(time|t|zeit|temps|tiempo|x|x-axis|[a-zµμ]*seconds?|secs?|[pnuµμm]?s)(?![a-z\d])|time")
_INDEX_HEADING = re.compile(r"(index|idx|sequence|samples?|points?|n|no|nr|number)(?![a-z]| ?\d)")
_UNIT_HEADING = re.compile(r"[(\[].*[)\]]|(m|milli)?(v|volts?)", re.IGNORECASE)
_SIGNAL_HEADING = re.compile(r"ch(an(nel)?)? ?\d|ampl|volt")
_MALFORMED_NUMBER = re.compile(r"[+\-\u2212.]*\d[\d.,e+-]*|([+-]|#.+[!?]|#?n/?a|null)$", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_eE]")
_PANDAS_HEADER = ["", "0"]
_METADATA_ROW_COUNT = 40
_EDGE_ROW_COUNT = 8
_DIGIT_NORMALIZATION = str.maketrans("012345678+", "999999999-")


def read_text_trace(path: Path, channel: str | None) -> TraceFileData:
    """Read `channel` of a text file, with its time base if the file gives one."""
    table = read_numeric_table(path)
    columns, header_rows, rows = _find_sample_block(table)
    metadata = parse_scope_metadata(table, header_rows, [row.cells[: columns[0]] for row in rows[:_METADATA_ROW_COUNT]])
    if (
        len(columns) == 1
        and (first_values := table.parse_column(rows[:2], columns[0]))[0] == len(rows) - 4
        and 0 < first_values[1] < 1
    ):
        rows = rows[4:]
        metadata = metadata._replace(interval_s=first_values[1])  # Tektronix's Mathcad format has 4 header values
    _check_first_row(table, header_rows, columns, metadata)
    _check_not_truncated(table, rows, columns, metadata)
    check_sample_count(path, len(rows) // metadata.segment_count)
    headings = _parse_headings(table, header_rows, columns)
    time_column, index_column = _find_axis_columns(table, rows, headings)
    axis = index_column if time_column is None else time_column
    channels = [column for column in columns if column not in (time_column, index_column)]
    if not channels or headings[channels[0]][0].lower().startswith("time"):
        raise InputError(f"{path}: it has times, but no voltages. Save it again.")
    if axis is None:
        _check_no_empty_rows(table, rows)
    else:
        # Columns left of the axis identify the kernel, unless the axis is the last column.
        channels = [
            column for column in channels if column > axis and not _is_axis_duplicate(rows, column, axis)
        ] or channels
    names = [headings[column][0] for column in channels]
    selected = select_channels(path, names if names != [""] else [metadata.source_channel], channel)
    shots = [
        _parse_finite_column(table, rows, channels[index]) * (parse_unit_scale(headings[channels[index]], "v") or 1)
        for index in selected
    ]
    volts = np.reshape(shots, (len(selected) * metadata.segment_count, -1)).mean(axis=0)
    data = TraceFileData(volts, None)
    if axis is not None:
        rigol_unit_s = 1.0 if headings[axis][0] == "X" and names[0].startswith("CH") else None
        unit_s = (
            parse_unit_scale(headings[axis], "s") or metadata.time_unit_s or rigol_unit_s
            if axis == time_column
            else None
        )
        times = _parse_finite_column(table, rows[: len(volts)], axis)
        data = derive_time_base(volts, times, unit_s, lambda index: f"{path}, line {rows[index].line_number}")
        if (
            unit_s is None
            and data.interval_s
            and metadata.interval_s
            and _is_si_prefix_ratio(data.interval_s / metadata.interval_s)
        ):
            data = data._replace(
                interval_s=metadata.interval_s, start_s=data.start_s * metadata.interval_s / data.interval_s
            )
    if data.interval_s is None:
        data = data._replace(interval_s=metadata.interval_s, start_s=data.start_s or metadata.start_s)
    return data._replace(simulated=metadata.simulated)


def _is_si_prefix_ratio(ratio: float) -> bool:
    """Return whether `ratio` is a power of 1000.

    If so, the metadata gives the unit of the time column. Otherwise it gives the rate before decimation.
    """
    return is_same_rate(ratio, 1000.0 ** round(math.log(ratio, 1000)))


def _find_sample_block(table: NumericTable) -> tuple[list[int], list[NumericTableRow], list[NumericTableRow]]:
    """Return the indices of the numeric columns, the header rows and the sample rows."""

    def find_numeric_columns(row: NumericTableRow) -> set[int]:
        return {index for index, cell in enumerate(row.cells) if table.parse_cell(row.line_number, cell) is not None}

    rows = table.rows
    sample = list(filter(None, map(find_numeric_columns, sample_evenly(rows[len(rows) // 4 :]))))
    column_counts = Counter(column for row_columns in sample for column in row_columns)
    columns = sorted(column for column, count in column_counts.items() if 4 * count > len(sample))
    start = next(
        (index for index, row in enumerate(rows) if columns and find_numeric_columns(row).issuperset(columns)), None
    )
    if start is None:
        raise InputError(f"{table.path}: the file has no columns of numbers. It is truncated, or is not a trace.")
    if len(columns) > MIN_SAMPLE_COUNT > len(rows):
        raise InputError(f"{table.path}: the file is truncated, or its samples run along a row. Save them as a column.")
    if len(columns) > 1:  # keep a first channel that is mostly gaps, so that the second is not read in its place
        columns = sorted({*columns, *find_numeric_columns(rows[start]).intersection(range(*columns[:2]))})

    def is_sample(row: NumericTableRow) -> bool:
        """Return whether `row` is a sample, even a malformed one, which must not be skipped as a title or a total."""
        row_columns = find_numeric_columns(row).intersection(columns)
        has_no_letters = (
            bool(row_columns) and not _LETTER.search("".join(row.cells)) and row.cells[:2] != _PANDAS_HEADER
        )
        match_malformed = _MALFORMED_NUMBER.match if row_columns else _MALFORMED_NUMBER.fullmatch
        return columns[0] in row_columns or has_no_letters or bool(match_malformed(row.get_cell(columns[0])))

    end = len(rows)
    while not is_sample(rows[end - 1]):
        end -= 1
    while start and is_sample(rows[start - 1]):
        start -= 1
    block = rows[start:end]
    if (
        rows[0].get_cell(0) == "x-axis" and table.ends_with_newline
    ):  # Keysight leaves a few voltages empty at the screen's edges
        edges = {
            row.line_number
            for row in (*block[:_EDGE_ROW_COUNT], *block[-_EDGE_ROW_COUNT:])
            if len(row.cells) == 1 < len(columns)
        }
        complete_indices = [index for index, row in enumerate(block) if row.line_number not in edges]
        block = block[complete_indices[0] : complete_indices[-1] + 1]
    return columns, rows[:start], block


def _parse_headings(
    table: NumericTable, header_rows: Sequence[NumericTableRow], columns: Sequence[int]
) -> dict[int, tuple[str, str]]:
    """Return each column's name, and its unit if the units have their own row."""
    rows = [row for row in header_rows[-2:] if len(row.cells) > columns[-1]]
    if not rows or rows[-1] is not header_rows[-1]:
        return dict.fromkeys(columns, ("", ""))
    last = rows[-1]
    if len(last.cells) > len(
        table.rows[-1].cells
    ):  # in a space-delimited header, `#` and a bracketed unit are not columns
        last = last._replace(cells=re.split(r"\t(?![(\[])", "\t".join(last.cells).lstrip("#%\t")))
    if len(rows) == 2 and any(map(_UNIT_HEADING.fullmatch, last.cells)):
        return {column: (rows[0].get_cell(column).lstrip("#% "), last.get_cell(column)) for column in columns}
    return {column: (last.get_cell(column).lstrip("#% "), "") for column in columns}


def _find_axis_columns(
    table: NumericTable, rows: Sequence[NumericTableRow], headings: dict[int, tuple[str, str]]
) -> tuple[int | None, int | None]:
    """Return the time column and the index column, identified by their headings or their values."""
    time_column = None
    index_column = None
    for position, (column, heading) in enumerate(headings.items() if len(headings) > 1 else ()):
        has_time_name, has_index_name = (
            any(pattern.match(text.lower()) for text in heading) for pattern in (_TIME_HEADING, _INDEX_HEADING)
        )
        values = table.parse_column(sample_evenly(rows), column)
        is_next = time_column is None and position == (0 if index_column is None else 1)
        is_leading_axis = (
            is_next
            and position < len(headings) - 1
            and not _SIGNAL_HEADING.match(heading[0].lower())
            and is_increasing(values)
        )
        is_rigol_index = heading[0] == "X"  # Rigol's X is an index, whatever its unit row says
        has_unit_steps = np.median(np.diff(values[:30])) == 1 and (is_rigol_index or not parse_unit_scale(heading, "s"))
        if index_column is None and has_unit_steps and (has_index_name or has_time_name or is_leading_axis):
            index_column = column
        elif time_column is None and (has_time_name or is_leading_axis):
            time_column = column
    return time_column, index_column


def _is_axis_duplicate(rows: Sequence[NumericTableRow], column: int, axis: int) -> bool:
    """Return whether `column` repeats `axis`. Tektronix writes a time column for each channel."""
    return all(row.get_cell(column) == row.get_cell(axis) for row in rows[:_METADATA_ROW_COUNT])


def _parse_finite_column(table: NumericTable, rows: Sequence[NumericTableRow], column: int) -> Array:
    values = table.parse_column(rows, column)
    if not (is_finite := np.isfinite(values)).all():
        raise _make_gap_error(table, rows[int(is_finite.argmin())], column)
    return values


def _make_gap_error(table: NumericTable, row: NumericTableRow, column: int) -> InputError:
    cause = f"{row.get_cell(column)[:20]!r} is not a number" if row.get_cell(column) else "a value is missing"
    return table.make_error(row.line_number, f"there is a gap: {cause}. Save the trace again.")


def _check_first_row(
    table: NumericTable, header_rows: Sequence[NumericTableRow], columns: Sequence[int], metadata: ScopeMetadata
) -> None:
    """Raise InputError if the last header row is a sample with text in its first cell, hiding the real header."""
    if not header_rows or len(columns) < 2 or _is_axis_heading(header_rows[-1].get_cell(columns[0])):
        return
    row = header_rows[-1]
    values = [table.parse_cell(row.line_number, row.get_cell(column)) for column in columns[1:]]
    if len(header_rows) > 1:
        heading = header_rows[-2]
        is_sample = len(heading.cells) > columns[-1] and any(
            _is_axis_heading(heading.get_cell(column)) for column in columns
        )
    else:
        is_sample = not (metadata.interval_s or metadata.sample_count) and any(value and value % 1 for value in values)
    if is_sample and None not in values:
        raise _make_gap_error(table, row, columns[0])


def _is_axis_heading(heading: str) -> bool:
    name = heading.lstrip("#% ").lower()
    return bool(_TIME_HEADING.match(name) or _INDEX_HEADING.match(name)) and not re.search(r"\d", name)


def _check_not_truncated(
    table: NumericTable, rows: Sequence[NumericTableRow], columns: Sequence[int], metadata: ScopeMetadata
) -> None:
    if metadata.sample_count and len(rows) < metadata.sample_count * metadata.segment_count:
        expected_count = metadata.sample_count * metadata.segment_count
        raise InputError(
            f"{table.path}: the file is truncated: it has {len(rows):,} of {expected_count:,} samples. Save it again."
        )
    if len(rows) % metadata.segment_count:
        raise InputError(f"{table.path}: its {metadata.segment_count} segments differ in length. Save it again.")
    if not table.ends_with_newline and rows[-1] is table.rows[-1]:
        last = _get_number_format(rows[-1].get_cell(columns[-1]))
        others = {_get_number_format(row.get_cell(columns[-1])) for row in rows[-2000:-1]}
        if len(rows[-1].cells) <= columns[-1] or (
            last not in others and any(other.startswith(last) for other in others)
        ):
            raise table.make_error(
                rows[-1].line_number,
                "the file is truncated. Save it again, or end this line with a newline if it is complete.",
            )


def _get_number_format(cell: str) -> str:
    """Return the format of a number's tail. `-31.25E-03` and `7.50E+00` match, and `-31.2` gives a prefix of theirs."""
    return cell.translate(_DIGIT_NORMALIZATION).lstrip("-9")


def _check_no_empty_rows(table: NumericTable, rows: Sequence[NumericTableRow]) -> None:
    steps = np.diff([row.line_number for row in rows])
    if steps.max() > steps.min():
        raise table.make_error(
            rows[int(steps.argmax())].line_number + 1,
            "with no times in the file, this empty row could be a gap. Remove it if no sample is missing.",
        )
