"""The tray station's implementation of `seedline capture`."""

import shlex
from collections import Counter
from contextlib import closing
from datetime import datetime
from pathlib import Path

from seedline.edge.reports.formatting import format_count
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.tray.sample_capture import TraySampleCapture
from seedline.edge.tray.sensors.base import MeasurementFailure
from seedline.hardware.clock import Clock
from seedline.models.errors import InputError
from seedline.models.speckle.map_types import DEFAULT_FRAME_COUNT
from seedline.tools.output.terminal import catch_stop_signals, console, print_warning, show_progress_bars

_METHOD_BY_SENSOR = {"speckle": "speckle", "ultrasound": "fusion"}


def capture_on_tray(
    profile: TrayProfile,
    output_directory: Path,
    seed_count: int,
    sensor_name: str | None,
    frame_count: int | None,
    clock: Clock,
) -> None:
    """Capture up to `seed_count` seeds into `output_directory`, and print a summary.

    Each seed is saved as soon as it is measured, so a fault loses none.
    """
    sensor_name = _select_sensor(profile, sensor_name)
    if frame_count and sensor_name != "speckle":
        raise InputError("--frames applies only to the speckle sensor.")
    timestamp = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S-%f")
    saved_count = 0
    failure_counts = Counter[MeasurementFailure]()
    with catch_stop_signals() as should_stop:
        capture = TraySampleCapture(
            profile, sensor_name, frame_count or DEFAULT_FRAME_COUNT, should_stop, print_warning
        )
        entries = capture.capture_seeds(seed_count, clock)
        try:
            with show_progress_bars() as progress, closing(entries):
                progress("Capturing. Ctrl-C ends it", 0)
                for entry in entries:
                    if isinstance(entry, MeasurementFailure):
                        failure_counts[entry] += 1
                    else:
                        entry(output_directory / f"{timestamp}-{saved_count + 1}")
                        saved_count += 1
                        progress("Capturing. Ctrl-C ends it", saved_count / seed_count)
        finally:
            if saved_count:
                console.print(f"Saved {format_count(saved_count, 'seed')} in {output_directory}.")
    if failure_counts:
        skipped = ", ".join(f"{count:,} {failure.value}" for failure, count in failure_counts.items())
        console.print(f"Pockets skipped: {skipped}.")
    if not saved_count:
        raise InputError(
            f"{profile.path}: no single seed was measured. Fill the hopper, or check the {sensor_name} section."
        )
    command = [
        "seedline",
        "train",
        str(output_directory.parent),
        "--method",
        _METHOD_BY_SENSOR[sensor_name],
        "--out",
        "new.model",
    ]
    console.print(f"With every class captured, run: {shlex.join(command)}")


def _select_sensor(profile: TrayProfile, requested: str | None) -> str:
    if requested is None and len(profile.sensors) > 1:
        raise InputError(f"{profile.path} has two sensors. Select one with --sensor {' or '.join(profile.sensors)}.")
    if requested and requested not in profile.sensors:
        raise profile.make_error(requested, "there is no such section. Add it, or omit --sensor.")
    return requested or next(iter(profile.sensors))
