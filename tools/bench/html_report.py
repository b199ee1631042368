"""A benchmark result as one self-contained HTML page."""

from seedline.tools.bench.assessment import build_result_rows, build_setup_rows, format_percentile
from seedline.tools.bench.results import (
    PERCENTILES,
    BeltMeasurement,
    BenchmarkResult,
    LatencyPlotData,
    RateSearch,
    ResourceUsage,
)
from seedline.tools.output.charts import Chart, Style, build_column_chart
from seedline.tools.output.html import load_template

_Column = list[tuple[float, Style]]


def render_html_report(result: BenchmarkResult) -> bytes:
    """Return `result` as a UTF-8 HTML page with inline charts."""
    measurement = result.measurement
    belt = measurement if isinstance(measurement, BeltMeasurement) else None
    html = load_template("bench.html", {"format_percentile": format_percentile}).render(
        result=result,
        belt=belt,
        percentiles=PERCENTILES,
        result_rows=build_result_rows(measurement),
        setup_rows=build_setup_rows(result),
        stage_charts=[
            (stage, _build_timeline_chart(data), _build_percentile_chart(data))
            for stage, data in measurement.plots.items()
        ],
        trial_chart=_build_trial_chart(belt.rate_searches) if belt and belt.rate_searches else None,
        resource_charts=_build_resource_charts(measurement.resources),
    )
    return html.encode(errors="replace")


def _build_timeline_chart(data: LatencyPlotData) -> Chart:
    columns: dict[int, _Column] = {
        index: [(max_ms, "secondary"), (median_ms, "primary")] for index, median_ms, max_ms in data.slices_ms
    }
    slice_count = max(columns) + 1
    labels = [(index, f"{index * data.slice_s:.3g} s") for index in range(0, slice_count, max(10, slice_count // 5))]
    return build_column_chart([columns.get(index, []) for index in range(slice_count)], labels, "ms")


def _build_percentile_chart(data: LatencyPlotData) -> Chart:
    labels = [
        (index + 0.5, "worst" if percent == 100 else f"{percent:g}")
        for index, (percent, _) in enumerate(data.percentiles_ms)
    ]
    return build_column_chart([[(duration_ms, "primary")] for _, duration_ms in data.percentiles_ms], labels, "ms")


def _build_trial_chart(searches: list[RateSearch]) -> Chart:
    trials = [trial for search in searches for trial in sorted(search.trials, key=lambda trial: trial.seeds_per_s)]
    columns: list[_Column] = [[(trial.max_latency_ms, "primary" if trial.passed else "danger")] for trial in trials]
    labels = [(index + 0.5, f"{trial.seeds_per_s:,.0f}") for index, trial in enumerate(trials)]
    return build_column_chart(columns, labels, "ms")


def _build_resource_charts(resources: ResourceUsage) -> list[tuple[str, Chart]]:
    charts = []
    for name, unit, series in (
        ("Memory", "MB", resources.memory_mb),
        ("Temperature", "°C", resources.temperature_c),
        ("Power", "W", resources.power_w),
    ):
        if series:
            columns: list[_Column] = [[(sample, "secondary")] for sample in series.samples]
            labels = [(0, "start"), (len(columns), "end")]
            charts.append((f"{name}, in {unit}", build_column_chart(columns, labels, unit)))
    return charts
