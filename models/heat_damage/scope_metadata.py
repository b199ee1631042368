"""Parsing of the metadata around the samples of a text trace: the sample rate, the length and the units."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from seedline.models.heat_damage.options import SI_PREFIXES, parse_frequency
from seedline.models.heat_damage.trace import (
    MIN_UNITLESS_RATE_HZ,
    SIMULATED_MARKER,
)
from seedline.models.io.numeric_csv import NumericTable, NumericTableRow

_VALUE_PATTERN = (
    r"(?:[ \t_]*[(\[]?(?P<before>[^\s\d()\[\]=:;_.+-]+)[)\]]?)?[ \t=:;]*"  # a unit, as in `fs_khz` or `Rate (MS/s)`
    r"(?P<value>[+-]?\d(?:[\d.,]| \d{3})*(?:e[+-]?\d+)?)[ \t;]*(?P<after>[^\s\d,;=:()+-]*)"
)
_INTERVAL_KEYS = r"sampl(?:e|ing)[ _]?(?:interval|period)|[tx]inc|x?increment|delta[ _]?t|dt"
_RATE_KEYS = r"sampl(?:e|ing)[ _]?(?:rate|frequency)|fs"
_LENGTH_KEYS = r"record length|segmentsize|^points|number of data points"
_MINUTES_PATTERN = re.compile(r"(?<![^\W\d_])min(ute)?s?(?![^\W_])")
_PREFIX_NAMES = {"pico": "p", "nano": "n", "micro": "u", "milli": "m"}


class ScopeMetadata(NamedTuple):
    """The values that a file's header gives. Those that it lacks are None or have a neutral default."""

    interval_s: float | None
    time_unit_s: float | None
    start_s: float
    sample_count: int | None  # in each segment
    segment_count: int  # consecutive shots of LeCroy's sequence mode
    source_channel: str  # the channel, where no header names it
    simulated: bool


class _QuantityWithUnit(NamedTuple):
    value: float
    unit: str


def parse_scope_metadata(
    table: NumericTable, header_rows: Sequence[NumericTableRow], side_cells: Sequence[Sequence[str]]
) -> ScopeMetadata:
    """Parse the metadata in `header_rows` and in `side_cells`, which Tektronix puts left of the first samples."""
    lines = [row.cells for row in header_rows] + list(side_cells)
    for names, values in itertools.pairwise(header_rows):  # Rigol puts each value below its name
        lines += [
            [name, values.get_cell(index)]
            for index, name in enumerate(names.cells)
            if name.lower() in ("start", "increment")
        ]
    delimiter = " " if table.delimiter == " " else "\t"
    text = "\n".join(delimiter.join(cells) for cells in lines).lower()

    def find_quantity(key: str) -> _QuantityWithUnit | None:
        if match := re.search(rf"(?<![a-z])(?:{key})(?![a-z]){_VALUE_PATTERN}", text, re.MULTILINE):
            value = table.parse_cell(table.rows[0].line_number, match["value"].rstrip(".,").replace(" ", ""))
            if value is not None and math.isfinite(value):
                return _QuantityWithUnit(value, match["before"] or match["after"])
        return None

    start = find_quantity("start|t0|xorg")
    sample_count = find_quantity(_LENGTH_KEYS)
    segment_count = find_quantity("segments")
    time_unit_s = parse_unit_scale(re.findall(r"^(?:time|horizontal|x) ?units?\W+(\w+)", text, re.MULTILINE), "s")
    interval_s = _convert_to_seconds(find_quantity(_INTERVAL_KEYS), time_unit_s)
    source = re.search(r"^source\s(\w+)", text, re.MULTILINE)
    return ScopeMetadata(
        interval_s if interval_s and interval_s > 0 else _compute_period_s(find_quantity(_RATE_KEYS)),
        time_unit_s,
        _convert_to_seconds(start, time_unit_s) or 0.0,
        int(sample_count.value) if sample_count else None,
        max(int(segment_count.value), 1) if segment_count else 1,
        source[1].upper() if source else "",
        SIMULATED_MARKER.lower() in " ".join(text.split()),
    )


def parse_unit_scale(heading: Sequence[str], unit: str) -> float | None:
    """Return the scale of the unit `s` or `v` in a heading such as `Time (us)`, `t_ns` or `millivolts`, or None."""
    unit_names = {"s": "s|secs?|seconds?", "v": "v|volts?"}[unit]
    if unit == "s" and _MINUTES_PATTERN.search(" ".join(heading).lower()):
        return 60.0
    prefixes = "|".join((*_PREFIX_NAMES, *SI_PREFIXES))
    match = re.search(rf"(?<![^\W\d_])({prefixes}|\ufffd)(?:{unit_names})(?![^\W_])", " ".join(heading).lower())
    # µ does not survive Windows-1252.
    return SI_PREFIXES.get(_PREFIX_NAMES.get(match[1], match[1]), 1e-6) if match else None


def _convert_to_seconds(quantity: _QuantityWithUnit | None, time_unit_s: float | None) -> float | None:
    """Convert `quantity` to seconds. Without any unit, only a value below 1 is accepted, as oscilloscopes write it."""
    if quantity is None:
        return None
    unit_s = (
        parse_unit_scale([quantity.unit], "s")
        if quantity.unit
        else time_unit_s or (1.0 if quantity.value < 1 else None)
    )
    return quantity.value * unit_s if unit_s else None


def _compute_period_s(rate: _QuantityWithUnit | None) -> float | None:
    """Return the period of `rate`, or None unless its unit is known or its value is plausible in hertz."""
    if rate is None or (not rate.unit and rate.value < MIN_UNITLESS_RATE_HZ):
        return None
    try:
        return 1 / parse_frequency(f"{rate.value:.9e} {rate.unit}")
    except ValueError:
        return None
