"""The `seedline speckle` command."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from seedline.models.errors import InputError
from seedline.models.speckle.map_types import MAX_FRAME_COUNT, MapKind
from seedline.tools.cli.options import JsonFile, validate_positive


class ColourChannel(str, Enum):
    """A value of `--channel`."""

    RED = "red"
    GREEN = "green"
    BLUE = "blue"


def analyze_speckle(
    path: Annotated[
        Path, typer.Argument(metavar="STACK", help="A video, a directory of frames, a multi-page TIFF or a .npy stack.")
    ],
    map_kind: Annotated[MapKind, typer.Option("--method", case_sensitive=False, help="The kind of map.")] = MapKind.WGD,
    map_path: Annotated[
        Path | None, typer.Option("--out", metavar="MAP.npy", help="Write the unfiltered map of the full frame.")
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Plot that map in colour: a .png, .svg or .pdf.")
    ] = None,
    colour_max: Annotated[
        float | None,
        typer.Option("--top", metavar="X", callback=validate_positive, help="The maximum of the plot's colour bar."),
    ] = None,
    csv_path: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write a row for each seed.")] = None,
    json: JsonFile = None,
    seed_directory: Annotated[
        Path | None,
        typer.Option("--seeds", metavar="DIRECTORY", help="Add each seed's maps to a class directory, for training."),
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(metavar="X", callback=validate_positive, help="The camera's frame rate, which --seeds needs."),
    ] = None,
    despite_faults: Annotated[
        bool, typer.Option("--despite-faults", help="Let --seeds store seeds from a recording that has faults.")
    ] = False,
    channel: Annotated[
        ColourChannel | None,
        typer.Option(case_sensitive=False, help="The laser's colour, in colour frames. Default: red."),
    ] = None,
    max_frames: Annotated[
        int | None,
        typer.Option("--frames", metavar="N", min=2, max=MAX_FRAME_COUNT, help="Use only the first N frames."),
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(metavar="N", min=8, max=16, help="The camera's bit depth. Default: from the first frame."),
    ] = None,
) -> None:
    """Compute activity maps from a laser speckle recording. Without an output file, print a table of its seeds."""
    import numpy as np

    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_csv_output, open_json_output
    from seedline.tools.lab.speckle import summary
    from seedline.tools.lab.speckle.analysis import analyze_recording, store_seed_maps

    check_outputs_distinct([map_path, plot_path, csv_path, json, seed_directory], [path])
    _check_output_paths(path, map_path, plot_path)
    if seed_directory and not fps:
        raise InputError("--seeds needs --fps, the recording's frame rate, because activity depends on it.")
    should_print_table = not (map_path or plot_path or csv_path or json or seed_directory)
    with (
        open_binary_output(map_path) as map_file,
        open_binary_output(plot_path) as plot_file,
        open_csv_output(csv_path, summary.CSV_COLUMNS) as write_csv,
        open_json_output(json) as write_json,
    ):
        detect_seeds = bool(plot_path or csv_path or json or seed_directory or should_print_table)
        analysis = analyze_recording(
            path,
            channel=channel.value if channel else None,
            max_frames=max_frames,
            bits=bits,
            map_kind=map_kind if map_path or plot_path else None,
            detect_seeds=detect_seeds,
        )
        if seed_directory and analysis.faults and not despite_faults:
            raise InputError(f"{path}: {analysis.faults[0]} To store its seeds anyway, add --despite-faults.")
        stored_count = store_seed_maps(analysis, seed_directory, fps) if seed_directory and fps else None
        results = summary.summarize_analysis(analysis, with_seeds=bool(csv_path or json or should_print_table))
        write_csv(seed.to_row() for seed in results.seeds or ())
        write_json(results.to_json())
        if map_path and analysis.full_frame_map is not None:
            np.save(map_file, analysis.full_frame_map)
        if plot_path:
            from seedline.tools.lab.speckle.plot import plot_activity_map

            plot_activity_map(analysis, colour_max, plot_file, plot_path.suffix[1:].lower())
    summary.print_summary(results, with_table=should_print_table)
    if written := [str(file) for file in (map_path, plot_path, csv_path, json) if file]:
        typer.echo(f"Wrote {' and '.join(written)}.")
    if seed_directory:
        typer.echo(
            f"Stored {stored_count} of {len(analysis.measurement.regions)} seeds in {seed_directory}. "
            "Seeds with a fault are skipped."
        )


def _check_output_paths(path: Path, map_path: Path | None, plot_path: Path | None) -> None:
    from seedline.tools.output.terminal import PLOT_SUFFIXES

    if plot_path and plot_path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{plot_path}: a plot's name must end in {', '.join(PLOT_SUFFIXES)}.")
    if plot_path and plot_path.resolve().parent == path.resolve():
        raise InputError(f"{plot_path}: a plot among the frames would be read as a frame. Use another directory.")
    if map_path and map_path.suffix.lower() not in ("", ".npy"):
        raise InputError(
            f"{map_path}: --out writes the map as a .npy file. Use --plot for an image, and --csv for a table."
        )
