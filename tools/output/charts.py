"""Chart layout for the HTML reports. The macros in `templates/chart.html` render a `Chart` as inline SVG.

Every coordinate is a percentage of the plot area, measured from its bottom left corner. A chart can therefore stretch
with the page while its text keeps its size.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Style = Literal["primary", "secondary", "warning", "danger"]  # CSS classes in report.css: green, grey, amber and red

_Y_INTERVAL_COUNT = 4  # the most intervals between the ticks of a y axis
_MAX_COLUMN_WIDTH = 8  # percent


class AxisTick(NamedTuple):
    """A label at `position` along an axis."""

    position: float
    label: str


class ChartBar(NamedTuple):
    """A filled rectangle."""

    left: float
    width: float
    bottom: float
    height: float
    style: Style
    tooltip: str = ""


class ChartPoint(NamedTuple):
    """A vertex of a `ChartLine`. Its tooltip appears only if the line has markers."""

    x: float
    y: float
    tooltip: str = ""


class ChartLine(NamedTuple):
    """A polyline, optionally with a circular marker at each point."""

    points: Sequence[ChartPoint]
    style: Style = "primary"
    has_markers: bool = False


class EventStrip(NamedTuple):
    """A labelled row of event marks below the plot area, on the same x axis."""

    label: str
    bars: Sequence[ChartBar]


class Chart(NamedTuple):
    """The shapes and axis ticks of one chart. Later shapes are drawn over earlier ones."""

    bars: Sequence[ChartBar] = ()
    x_ticks: Sequence[AxisTick] = ()
    y_ticks: Sequence[AxisTick] = ()
    strips: Sequence[EventStrip] = ()
    lines: Sequence[ChartLine] = ()


def compute_axis_ticks(max_value: float) -> tuple[float, list[float]]:
    """Return the upper limit of an axis from 0 that includes `max_value`, and its tick values at round steps."""
    max_value = max_value or 1
    step = round_up_step(max_value / _Y_INTERVAL_COUNT)
    step_count = math.ceil(max_value / step)
    return step_count * step, [index * step for index in range(step_count + 1)]


def round_up_step(min_step: float) -> float:
    """Return the smallest value of the form 1, 2 or 5 times a power of ten that is at least `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)


def build_even_ticks(labels: Sequence[str]) -> list[AxisTick]:
    """Return ticks for two or more `labels`, evenly spaced from the start of an axis to its end."""
    return [AxisTick(100 * index / (len(labels) - 1), label) for index, label in enumerate(labels)]


def build_column_chart(
    columns: Sequence[Sequence[tuple[float, Style]]], x_labels: Iterable[tuple[float, str]], unit: str
) -> Chart:
    """Lay out evenly spaced columns on a y axis that fits them.

    Each column is a sequence of (value, style) bars. They all start at 0, and later bars are drawn over earlier ones.
    `x_labels` are (position, label) pairs, with the position in columns: 0.5 is the centre of the first column.
    `unit` follows the value in each bar's tooltip.
    """
    y_max, y_values = compute_axis_ticks(max(value for column in columns for value, _ in column))
    pitch = 100 / len(columns)
    margin = max(0.1 * pitch, (pitch - _MAX_COLUMN_WIDTH) / 2)
    bars = [
        ChartBar(
            left=index * pitch + margin,
            width=pitch - 2 * margin,
            bottom=0,
            height=100 * max(value, 0) / y_max,
            style=style,
            tooltip=f"{value:,g} {unit}",
        )
        for index, column in enumerate(columns)
        for value, style in column
    ]
    return Chart(
        bars=bars,
        x_ticks=[AxisTick(position * pitch, label) for position, label in x_labels],
        y_ticks=[AxisTick(100 * value / y_max, f"{value:,g}") for value in y_values],
    )
