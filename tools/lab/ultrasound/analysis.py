"""The workflow of `seedline ultrasound`. Every file is read and validated before the first is analyzed."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from seedline.models.errors import InputError
from seedline.models.heat_damage.dataset import list_trace_files
from seedline.models.heat_damage.options import format_frequency
from seedline.models.heat_damage.trace import Trace, is_same_rate
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig, TraceFeatures, analyze_traces
from seedline.models.heat_damage.trace_io import read_trace
from seedline.models.io.output import (
    check_outputs_distinct,
    escape_csv_formula,
    open_binary_output,
    open_csv_output,
    open_json_output,
)
from seedline.tools.output.terminal import PLOT_SUFFIXES, build_table, console, print_warning, show_progress_bars

# The CSV columns and JSON keys. Those of the features are in the order of the fields of `TraceFeatures`.
COLUMNS = (
    "file",
    "samples",
    "sample_rate_hz",
    "peak_to_peak_v",
    "std_v",
    "crest_factor",
    "impulse_factor",
    "centroid_hz",
    "mean_square_frequency_hz2",
    "inverse_frequency_s",
    "frequency_std_hz",
    "high_band_energy_v2s",
    "low_band_energy_v2s",
    "envelope_mean_v",
)
_MIN_RETAINED_STD_FRACTION = 0.5  # a warning is printed if denoising retains less
_MAX_TOTAL_SAMPLE_COUNT = 200_000_000
_MAX_PRINTED_ROW_COUNT = 12


@dataclass(frozen=True, slots=True)
class TraceFileSettings:
    """How trace files are read and analyzed."""

    analysis_config: TraceAnalysisConfig
    sample_rate_hz: float | None = None  # for files that have none
    channel: str | None = None
    explicit_bands: Sequence[str] = ()  # for these bands, exceeding the Nyquist limit is an error and not a warning


@dataclass(frozen=True, slots=True)
class TraceResult:
    """The features of one trace file, rounded to six significant digits."""

    path: Path
    sample_count: int
    sample_rate_hz: float
    features: TraceFeatures

    def to_json(self) -> dict[str, object]:
        """Return the values by their name in `COLUMNS`, with None for a feature that is NaN."""
        return dict(zip(COLUMNS, (str(self.path), *self._list_numbers()), strict=True))

    def to_csv_row(self) -> list[str]:
        """Return the cells for `COLUMNS`, with an empty cell for a feature that is NaN."""
        cells = ("" if value is None else f"{value:.12g}" for value in self._list_numbers())
        return [escape_csv_formula(str(self.path)), *cells]

    def _list_numbers(self) -> list[float | None]:
        features = (None if math.isnan(value) else value for value in self.features)
        return [self.sample_count, self.sample_rate_hz, *features]


def analyze_trace_files(
    inputs: Sequence[Path],
    settings: TraceFileSettings,
    *,
    csv_path: Path | None = None,
    json_path: Path | None = None,
    plot_path: Path | None = None,
) -> None:
    """Compute the features of the trace files and directories in `inputs`, write the outputs and print a summary."""
    config = settings.analysis_config
    paths = [path for path in list_trace_files(inputs) if path in inputs or not _is_feature_table(path)]
    if not paths:
        raise InputError(f"{inputs[0]}: the directory holds only notes or tables of features, and no traces.")
    plot_paths = _list_plot_paths(paths, plot_path) if plot_path else []
    check_outputs_distinct([csv_path, json_path, *plot_paths], paths)
    results = []
    paths_by_warning: dict[str, list[Path]] = {}
    with (
        open_csv_output(csv_path, COLUMNS) as write_csv,
        open_json_output(json_path) as write_json,
        show_progress_bars() as progress,
    ):
        traces = _read_traces(paths, settings)
        progress("Analysing traces", 0)
        analyses = analyze_traces(traces, config)
        for index, (path, trace, analysis) in enumerate(zip(paths, traces, analyses, strict=True)):
            rounded_features = TraceFeatures(*(float(f"{value:.6g}") for value in analysis.features))
            results.append(TraceResult(path, len(trace.volts), trace.sample_rate_hz, rounded_features))
            for warning in _generate_warnings(trace, analysis.features, settings):
                paths_by_warning.setdefault(warning, []).append(path)
            if plot_paths:
                from seedline.tools.lab.ultrasound.plot import plot_trace

                with open_binary_output(plot_paths[index]) as file:
                    plot_trace(str(path), trace, analysis, config, file, plot_paths[index].suffix[1:].lower())
            progress("Analysing traces", len(results) / len(paths))
        write_csv(result.to_csv_row() for result in results)
        write_json({"traces": [result.to_json() for result in results]})
    header = "Trace", "Samples", "Rate", "Peak to peak", "Crest", "Centroid"
    console.print(build_table(header, map(_format_summary_row, results[:_MAX_PRINTED_ROW_COUNT])))
    for warning, (first_path, *other_paths) in paths_by_warning.items():
        location = f"{first_path} and {len(other_paths):,} more" if other_paths else first_path
        print_warning(f"{location}: {warning}")
    outputs = " and ".join(str(path) for path in (csv_path, json_path, plot_path) if path)
    total = f"{len(paths):,} traces" if len(paths) > 1 else "1 trace"
    console.print(f"{total}. Wrote {outputs}." if outputs else f"{total}. --csv FILE writes all eleven features.")


def _is_feature_table(path: Path) -> bool:
    """Return whether `path` is the CSV output of an earlier run, which may lie among the traces."""
    header = ",".join(COLUMNS[:3]).encode()
    if path.suffix.lower() != ".csv" or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _list_plot_paths(paths: Sequence[Path], plot_path: Path) -> list[Path]:
    if plot_path.suffix.lower() in PLOT_SUFFIXES:
        if len(paths) > 1:
            raise InputError(f"{plot_path}: one image cannot show {len(paths):,} traces. Give --plot a directory.")
        return [plot_path]
    common_directory = os.path.commonpath([path.resolve().parent for path in paths])
    return [plot_path / f"{path.resolve().relative_to(common_directory)}.png" for path in paths]


def _read_traces(paths: Sequence[Path], settings: TraceFileSettings) -> list[Trace]:
    config = settings.analysis_config
    traces = []
    total_sample_count = 0
    for path in paths:
        trace = read_trace(path, settings.sample_rate_hz, settings.channel)
        for band in config.find_bands_above_nyquist(trace.sample_rate_hz):
            if band in settings.explicit_bands:
                raise InputError(
                    f"{path}: {config.describe_nyquist_violation(trace.sample_rate_hz)}. Lower --{band}-band."
                )
        total_sample_count += len(trace.volts)
        if total_sample_count > _MAX_TOTAL_SAMPLE_COUNT:
            raise InputError(
                f"{path}: the traces up to this one exceed {_MAX_TOTAL_SAMPLE_COUNT:,} samples. Give fewer at a time."
            )
        traces.append(trace)
    return traces


def _generate_warnings(trace: Trace, features: TraceFeatures, settings: TraceFileSettings) -> Iterator[str]:
    if violation := settings.analysis_config.describe_nyquist_violation(trace.sample_rate_hz):
        yield f"{violation}, so that energy is left empty. --low-band and --high-band set other bands."
    if settings.sample_rate_hz and not is_same_rate(settings.sample_rate_hz, trace.sample_rate_hz):
        yield "the rate in the file is used instead of --sample-rate."
    if not features.std_v:
        yield "the trace is flat, so its ratios are left empty. --channel selects another channel."
    elif features.std_v < _MIN_RETAINED_STD_FRACTION * trace.volts.std():
        yield "most of the trace was removed as noise or drift. --raw keeps it."


def _format_summary_row(result: TraceResult) -> tuple[str, ...]:
    features = result.features
    is_flat = math.isnan(features.crest_factor)
    return (
        result.path.name,
        f"{result.sample_count:,}",
        format_frequency(result.sample_rate_hz),
        f"{features.peak_to_peak_v:.3g} V",
        "-" if is_flat else f"{features.crest_factor:.2f}",
        "-" if is_flat else format_frequency(float(f"{features.centroid_hz:.3g}")),
    )
