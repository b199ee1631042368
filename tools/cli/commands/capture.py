"""The `capture` command, which collects training data on a machine."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from seedline.models.errors import InputError
from seedline.models.speckle.map_types import MAX_FRAME_COUNT, MIN_FRAME_COUNT
from seedline.tools.cli.options import MachineFile, validate_positive


class TraySensor(str, Enum):
    """The values of `--sensor`."""

    SPECKLE = "speckle"
    ULTRASOUND = "ultrasound"


def capture_samples(
    machine: MachineFile,
    folder: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The class's directory, such as seeds/BC-15.")],
    seeds: Annotated[int, typer.Option(metavar="N", min=2, max=20_000, help="Stop after this many.")] = 1000,
    mm_per_px: Annotated[
        float | None,
        typer.Option(metavar="X", callback=validate_positive, help="Save at this scale, to match existing images."),
    ] = None,
    sensor: Annotated[
        TraySensor | None, typer.Option(case_sensitive=False, help="Which sensor of a tray station that has two.")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=MIN_FRAME_COUNT, max=MAX_FRAME_COUNT, help="Frames of speckle to record. Default: 512."
        ),
    ] = None,
) -> None:
    """Feed a sample and save its seeds as training data.

    Run one class at a time through a belt or a tray station. None of the sample is accepted.
    """
    from seedline.edge.settings.profile import load_inspection_profile
    from seedline.edge.settings.tray import TrayProfile
    from seedline.hardware.clock import MonotonicClock
    from seedline.tools.runners.belt_capture import check_writable

    profile = load_inspection_profile(machine)
    check_writable(folder)
    if isinstance(profile, TrayProfile):
        from seedline.tools.runners.tray_capture import capture_on_tray

        if mm_per_px:
            raise InputError("--mm-per-px goes only with a belt.")
        capture_on_tray(profile, folder, seeds, sensor.value if sensor else None, frames, MonotonicClock())
    else:
        from seedline.tools.runners.belt_capture import capture_on_belt

        if sensor or frames:
            raise InputError("--sensor and --frames go only with a tray station.")
        capture_on_belt(profile, folder, seeds, mm_per_px, MonotonicClock())
