"""The `demo` command, which runs a simulated machine."""

from enum import Enum
from typing import Annotated

import typer

from seedline.tools.cli.options import JsonFile, RandomSeed, VideoFile, validate_positive

_DEFAULT_DURATION_S = 10
_VIDEO_DURATION_S = 1.5


class DemoSensors(str, Enum):
    """The values of `--tray`."""

    SPECKLE = "speckle"
    ULTRASOUND = "ultrasound"
    BOTH = "both"


_SORTING_CRITERIA = {
    DemoSensors.SPECKLE: "viability",
    DemoSensors.ULTRASOUND: "heat damage",
    DemoSensors.BOTH: "viability and heat damage",
}


def run_demo(
    seconds: Annotated[
        float | None, typer.Option(metavar="N", callback=validate_positive, help="How long to feed seeds. Default: 10.")
    ] = None,
    tray: Annotated[
        DemoSensors | None, typer.Option(case_sensitive=False, help="Run the tray station instead, with these sensors.")
    ] = None,
    with_console: Annotated[
        bool, typer.Option("--console", help="Open the web console, and run until Ctrl-C.")
    ] = False,
    video: VideoFile = None,
    seed: RandomSeed = 0,
    json: JsonFile = None,
) -> None:
    """Sort synthetic wheat on a simulated line, live over Modbus TCP, or simulated seeds on a tray station."""
    if tray and video:
        raise typer.BadParameter("--video shows a belt. To watch the tray station, use --console.")
    if with_console:
        if seconds or video or json:
            raise typer.BadParameter("--console runs until Ctrl-C, so it takes no --seconds, --video or --json.")
        from seedline.tools.runners.demo_console import run_demo_console

        run_demo_console(seed, tray.value if tray else None)
        return

    from seedline.tools.config_files import (
        DEMO_MACHINE,
        DEMO_RECIPE,
        get_tray_demo_paths,
        load_belt_config,
        load_machine_config,
        override_settings,
        use_temporary_records,
    )
    from seedline.tools.output.terminal import console, print_warning
    from seedline.tools.runners.live import run_lot
    from seedline.tools.runners.offline import sort_recording

    seconds = seconds or _DEFAULT_DURATION_S
    if tray:
        tray_profile, recipe = load_machine_config(*get_tray_demo_paths(tray.value), json)
        console.print(
            f"Sorting by {_SORTING_CRITERIA[tray]} on a simulated tray station, which is fed for {seconds:g} s.\n"
        )
        with use_temporary_records(
            override_settings(tray_profile, "simulation", seconds=seconds, random_seed=seed)
        ) as demo_profile:
            run_lot(demo_profile, recipe, json, "demo")
        return
    profile, recipe = load_belt_config(DEMO_MACHINE, DEMO_RECIPE, video, json)
    profile = override_settings(profile, "simulation", seconds=seconds, random_seed=seed)
    if video:  # the same seeds, sorted offline so that encoding cannot slow the live run
        sort_recording(
            override_settings(profile, "simulation", seconds=min(seconds, _VIDEO_DURATION_S)),
            recipe,
            video_path=video,
            warn=print_warning,
        )
        console.print(f"Saved the start of the run, in slow motion, to {video}.")
    console.print(f"Sorting wheat for {seconds:g} s on a simulated line, with its valves on Modbus TCP.\n")
    with use_temporary_records(profile) as demo_profile:
        run_lot(demo_profile, recipe, json, "demo")
