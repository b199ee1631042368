"""A benchmark result, formatted for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from seedline.tools.bench.assessment import build_result_rows, build_setup_rows, format_percentile
from seedline.tools.bench.belt.valve_timing import render_valve_table
from seedline.tools.bench.gpu import render_gpu_comparison
from seedline.tools.bench.results import PERCENTILES, BeltMeasurement, BenchmarkResult
from seedline.tools.output.terminal import build_key_value_table, build_table


def render_terminal_report(result: BenchmarkResult) -> Group:
    """Return the tables, warnings and verdict of `result` as one Rich renderable."""
    measurement = result.measurement
    latency_rows = (
        (stage, *(format_percentile(summary, name) for name in PERCENTILES), f"{summary.sample_count:,}")
        for stage, summary in measurement.latency_summaries.items()
    )
    sections: list[RenderableType] = [
        build_key_value_table(build_setup_rows(result) + build_result_rows(measurement)),
        build_table(("ms", *(f"{name} " for name in PERCENTILES), "samples"), latency_rows),
    ]
    if result.gpu:
        sections.append(render_gpu_comparison(result.gpu))
    if isinstance(measurement, BeltMeasurement) and measurement.valve_drivers:
        sections.append(render_valve_table(measurement.valve_drivers))
    sections += [Text(warning, "yellow") for warning in result.warnings]
    headline, *details = result.verdict
    return Group(*sections, "", Text(headline, "bold"), *map(Text, details))
