"""The `seedline bench` command."""

from pathlib import Path
from typing import Annotated

import typer

from seedline.tools.cli.commands.demo import DemoSensors
from seedline.tools.cli.options import JsonFile, OptionalRecipeFile, PrecisionName, RuntimeName, validate_positive

_MAX_DURATION_S = 86_400


def run_benchmark(
    machine: Annotated[
        Path | None,
        typer.Argument(metavar="MACHINE", help="A machine profile, or a model by itself. Default: the demo's line."),
    ] = None,
    recipe: OptionalRecipeFile = None,
    duration_s: Annotated[
        float,
        typer.Option(
            "--seconds",
            metavar="N",
            callback=validate_positive,
            max=_MAX_DURATION_S,
            help="The duration of the real-time run.",
        ),
    ] = 10,
    tray: Annotated[
        DemoSensors | None, typer.Option(case_sensitive=False, help="Time the demo's tray station, with these sensors.")
    ] = None,
    seeds_per_s: Annotated[
        float | None,
        typer.Option(metavar="N", callback=validate_positive, help="The rate of synthetic seeds on the belt."),
    ] = None,
    link_ms: Annotated[
        float | None,
        typer.Option(
            metavar="MS", callback=validate_positive, max=100, help="Add this delay to each round trip to the valves."
        ),
    ] = None,
    runtime: Annotated[
        RuntimeName | None, typer.Option(case_sensitive=False, help="Override the profile's inference runtime.")
    ] = None,
    precision: Annotated[
        PrecisionName | None,
        typer.Option(case_sensitive=False, help="Override the profile's inference precision."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML report with charts.")] = None,
    json: JsonFile = None,
    compare: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="BEFORE AFTER", help="Only compare two JSON files. Exits with 1 if the second is worse."),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(metavar="PERCENT", callback=validate_positive, help="The largest change that --compare ignores."),
    ] = 25,
) -> None:
    """Measure whether this computer can run a line, and how fast. No valve, gate or laser is operated."""
    if compare:
        if any((machine, tray, seeds_per_s, link_ms, runtime, precision, html, json)):
            raise typer.BadParameter("--compare measures nothing, so it takes only --tolerance.")
        raise typer.Exit(_print_comparison(*compare, tolerance / 100))
    if tray and machine:
        raise typer.BadParameter("--tray is for the demo. A tray station's profile needs no option.")

    from seedline.models.io.output import open_binary_output, open_json_output
    from seedline.tools.bench.config import BenchmarkConfig
    from seedline.tools.bench.html_report import render_html_report
    from seedline.tools.bench.runner import prepare_benchmark
    from seedline.tools.bench.terminal_report import render_terminal_report
    from seedline.tools.config_files import get_tray_demo_paths
    from seedline.tools.output.terminal import console

    if tray:
        machine, recipe = get_tray_demo_paths(tray.value)
    benchmark = prepare_benchmark(
        machine,
        recipe,
        runtime=runtime.value if runtime else None,
        precision=precision.value if precision else None,
        output_paths=(html, json),
    )
    if (seeds_per_s or link_ms) and not benchmark.is_belt:
        raise typer.BadParameter("--seeds-per-s and --link-ms are for a belt.")
    with open_json_output(json) as write_json, open_binary_output(html) as html_file:
        result = benchmark.run(BenchmarkConfig(duration_s, seeds_per_s, link_ms or 0, report_progress=console.print))
        write_json(result.to_json())
        if html:
            html_file.write(render_html_report(result))
    console.print("", render_terminal_report(result), soft_wrap=False)


def _print_comparison(before_path: Path, after_path: Path, tolerance: float) -> int:
    """Compare two JSON results, and return the exit status."""
    from seedline.tools.bench import regression
    from seedline.tools.output.terminal import console

    comparison = regression.compare_files(before_path, after_path, tolerance)
    console.print(regression.render_comparison(comparison), soft_wrap=False)
    return 1 if comparison.regressions else 0
