"""The `seedline ultrasound` command."""

from pathlib import Path
from typing import Annotated

import typer

from seedline.tools.cli.options import JsonFile, expand_option_groups
from seedline.tools.cli.trace_options import TraceOptions


@expand_option_groups
def analyze_ultrasound(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACES...", help="CSV, text, WAV or .npy files, or directories.")
    ],
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row of features for each trace.")] = None,
    json: JsonFile = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Plot the trace, its modes and its spectrum: a .png, .svg or .pdf, or a directory."
        ),
    ] = None,
    *,
    options: TraceOptions,
) -> None:
    """Compute the features of laser-ultrasound traces, and plot them."""
    from seedline.tools.lab.ultrasound.analysis import TraceFileSettings, analyze_trace_files

    settings = TraceFileSettings(
        options.analysis_config, options.sample_rate_hz, options.channel, options.explicit_bands
    )
    analyze_trace_files(traces, settings, csv_path=csv, json_path=json, plot_path=plot)
