"""The HTML form of a lot report, and its charts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache

import jinja2

from seedline.edge.records.interval_counts import DIVERTED, SIZE_STEP_MM
from seedline.edge.records.reader import RunRecord, StoredCrop
from seedline.edge.records.timeline import AlarmGroup, LotTimeline
from seedline.edge.reports.formatting import (
    format_count,
    format_duration,
    format_percent,
    format_purity_interval,
    format_quantity,
    format_timestamp,
)
from seedline.edge.reports.lot_statistics import LaneStatistics, LotStatistics, SizeDistribution
from seedline.edge.tray.sensors.base import MeasurementFailure
from seedline.models.decision import VerdictReason
from seedline.tools.output.charts import AxisTick, Chart, ChartBar, EventStrip, Style, compute_axis_ticks, round_up_step
from seedline.tools.output.html import load_template

_REASON_DESCRIPTIONS = {
    VerdictReason.GOOD.value: "Met the standard",
    VerdictReason.OFF_TYPE.value: "Most like another class",
    VerdictReason.LOW_CONFIDENCE.value: "Like good seed, but not enough",
    VerdictReason.UNKNOWN.value: "Like nothing that the model was trained on",
    VerdictReason.SIZE.value: "Too small or too large",
    VerdictReason.CLUMP.value: "Seeds that could not be separated",
    VerdictReason.EDGE.value: "Partly out of view",
    VerdictReason.FEED_MISMATCH.value: "Like good seed, in a feed that did not match the recipe",
    VerdictReason.UNCLASSIFIED.value: "The model gave no answer in time",
    MeasurementFailure.DOUBLE.value: "Two seeds in one pocket",
    MeasurementFailure.UNMEASURED.value: "No measurement could be trusted",
    DIVERTED: "Good seed, sent aside during a fault or a stop",
}
_DISPOSITION_STYLES: dict[str, Style] = {"accepted": "primary", "ejected": "secondary", "missed": "danger"}
_DAY_S = 86400
_TICK_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400, 21600, 43200)
_MAX_TICK_COUNT = 7
_MAX_LANE_TICK_COUNT = 20


def render_lot_html(statistics: LotStatistics, gallery: Mapping[str, Sequence[StoredCrop]]) -> str:
    """Render a lot's `statistics` and its `gallery` of crops as a self-contained HTML document."""
    bins = statistics.timeline.bins
    timeline_seed_count = sum(time_bin.accepted + time_bin.ejected + time_bin.missed for time_bin in bins)
    return _load_lot_template().render(
        statistics=statistics,
        lot=statistics.lot,
        gallery=gallery,
        reason_descriptions=_REASON_DESCRIPTIONS,
        timeline_chart=_build_timeline_chart(statistics.timeline, statistics.runs, statistics.alarms) if bins else None,
        pruned_seed_count=statistics.lot.seen - timeline_seed_count,
        lane_chart=_build_lane_chart(statistics.lanes) if statistics.lanes else None,
        size_charts=[(size, _build_size_chart(size)) for size in statistics.sizes],
    )


@cache
def _load_lot_template() -> jinja2.Template:
    return load_template(
        "lot_report.html",
        {
            "quantity": format_quantity,
            "duration": format_duration,
            "timestamp": format_timestamp,
            "count_of": format_count,
            "purity_interval": format_purity_interval,
        },
    )


def _build_timeline_chart(timeline: LotTimeline, runs: list[RunRecord], alarms: list[AlarmGroup]) -> Chart:
    """Lay out stacked bars of seeds per second, above strips for alarms, missed seeds and uninspected time."""
    step_s = timeline.step_s
    bins = timeline.bins
    start_s = bins[0].time
    span_s = bins[-1].time + step_s - start_s
    width = 100 * step_s / span_s
    # Rates are over the running time, or a bin in which a run began or ended would show a false dip. The lower bounds
    # keep a very short running time from showing a false spike.
    durations_s = [max(_compute_running_s(runs, row.time, row.time + step_s), step_s / 2, 1) for row in bins]
    timed_bins = list(zip(bins, durations_s, strict=True))
    max_rate = max((row.accepted + row.ejected + row.missed) / duration_s for row, duration_s in timed_bins)
    y_max, y_values = compute_axis_ticks(max_rate)
    bars = []
    for row, duration_s in timed_bins:
        left = 100 * (row.time - start_s) / span_s
        bottom = 0.0
        for disposition, count in (("accepted", row.accepted), ("ejected", row.ejected), ("missed", row.missed)):
            if count:
                height = 100 * count / duration_s / y_max
                tooltip = f"{format_timestamp(row.time)}: {count:,} {disposition}"
                bars.append(ChartBar(left, width, bottom, height, _DISPOSITION_STYLES[disposition], tooltip))
                bottom += height

    def build_strip(label: str, style: Style, intervals_s: Iterable[tuple[float, float]]) -> EventStrip:
        bin_indices: set[int] = set()
        for interval_s in intervals_s:
            first, last = (int((time_s - start_s) // step_s) for time_s in interval_s)
            bin_indices.update(range(max(first, 0), min(last + 1, span_s // step_s)))
        return EventStrip(label, [ChartBar(index * width, width, 0, 100, style) for index in sorted(bin_indices)])

    alarm_intervals = (interval for group in alarms for interval in group.intervals)
    strips = [
        build_strip(
            "Alarm", "warning", ((alarm.raised_s, alarm.raised_s + alarm.duration_s) for alarm in alarm_intervals)
        ),
        build_strip("Missed", "danger", ((row.time, row.time) for row in bins if row.missed)),
        build_strip("Outage", "danger", ((row.time, row.time) for row in bins if row.uninspected_s)),
    ]
    return Chart(
        bars=bars,
        x_ticks=_build_time_ticks(start_s, span_s),
        y_ticks=[AxisTick(100 * value / y_max, f"{value:,.10g}") for value in y_values],
        strips=[strip for strip in strips if strip.bars],
    )


def _build_size_chart(size: SizeDistribution) -> Chart:
    start_mm = size.histogram[0][0] - 1.5 * SIZE_STEP_MM
    span_mm = size.histogram[-1][0] + 1.5 * SIZE_STEP_MM - start_mm
    total_count = sum(count for _, count in size.histogram)
    y_max, y_values = compute_axis_ticks(max(count for _, count in size.histogram) / total_count)
    width = 100 * SIZE_STEP_MM / span_mm
    bars = [
        ChartBar(
            left=100 * (size_mm - start_mm) / span_mm - width / 2,
            width=width,
            bottom=0,
            height=100 * count / total_count / y_max,
            style="primary",
            tooltip=f"{size_mm} mm: {count:,}",
        )
        for size_mm, count in size.histogram
    ]
    step_mm = round_up_step(span_mm / _MAX_TICK_COUNT)
    tick_indices = range(math.ceil(start_mm / step_mm), int((start_mm + span_mm) / step_mm) + 1)
    x_ticks = [AxisTick(100 * (index * step_mm - start_mm) / span_mm, f"{index * step_mm:g}") for index in tick_indices]
    return Chart(bars, x_ticks, _build_percent_ticks(y_max, y_values))


def _build_lane_chart(lanes: list[LaneStatistics]) -> Chart:
    valves = range(lanes[0].valve, lanes[-1].valve + 1)
    pitch = 100 / len(valves)
    y_max, y_values = compute_axis_ticks(max(lane.reject_fraction for lane in lanes))
    bars = [
        ChartBar(
            left=(lane.valve - valves.start + 0.15) * pitch,
            width=0.7 * pitch,
            bottom=0,
            height=100 * lane.reject_fraction / y_max,
            style="warning" if lane.is_outlier else "secondary",
            tooltip=f"Valve {lane.valve}: {format_percent(lane.reject_fraction)} of {lane.seed_count:,}",
        )
        for lane in lanes
    ]
    tick_step = math.ceil(round_up_step(len(valves) / _MAX_LANE_TICK_COUNT))
    x_ticks = [
        AxisTick((index + 0.5) * pitch, str(valve)) for index, valve in enumerate(valves) if valve % tick_step == 0
    ]
    return Chart(bars, x_ticks, _build_percent_ticks(y_max, y_values))


def _compute_running_s(runs: list[RunRecord], start_s: float, end_s: float) -> float:
    return sum(max(min(run.until, end_s) - max(run.started, start_s), 0) for run in runs)


def _build_time_ticks(start_s: int, span_s: int) -> list[AxisTick]:
    """Return ticks at round local times."""
    min_step_s = span_s / _MAX_TICK_COUNT
    step_s = next((step_s for step_s in _TICK_STEPS_S if step_s >= min_step_s), math.ceil(min_step_s / _DAY_S) * _DAY_S)
    time_format = _select_time_format(step_s)
    utc_offset = datetime.fromtimestamp(start_s).astimezone().utcoffset()
    first_tick_s = start_s + -(start_s + int(utc_offset.total_seconds() if utc_offset else 0)) % step_s
    return [
        AxisTick(100 * (time_s - start_s) / span_s, format_timestamp(time_s, time_format))
        for time_s in range(first_tick_s, start_s + span_s, step_s)
    ]


def _select_time_format(step_s: int) -> str:
    if step_s < 60:
        return "%H:%M:%S"
    if step_s <= 14400:
        return "%H:%M"
    return "%a %H:%M" if step_s < _DAY_S else "%d %b"


def _build_percent_ticks(y_max: float, fractions: list[float]) -> list[AxisTick]:
    return [AxisTick(100 * fraction / y_max, f"{100 * fraction:g}%") for fraction in fractions]
