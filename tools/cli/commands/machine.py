"""The commands that operate a machine: `control`, `run`, `safe`, `serve`, `soak` and `sort`."""

import shlex
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.edge.gateway.actions import COMMAND_LINE_ACTIONS, MachineAction
from seedline.tools.cli.options import (
    JsonFile,
    MachineFile,
    OptionalMachineFile,
    OptionalRecipeFile,
    RecipeFile,
    VideoFile,
    validate_positive,
)

if TYPE_CHECKING:
    ControlAction = MachineAction
else:  # Typer takes an argument's choices from an enum, so it needs one with only these members
    ControlAction = Enum("ControlAction", {action.name: action.value for action in COMMAND_LINE_ACTIONS}, type=str)

_ACTION_HELP = (
    "`stop` runs the machine empty, `complete` also closes the lot, and `abort` turns everything off at once. "
    "`hold` pauses until `unhold`. `reset` follows an abort. `lot` and `recipe` change them at rest. "
    "`cleaned` confirms a clean-out, and `record` saves the latest frames."
)


def send_control_action(
    machine: MachineFile,
    action: Annotated[
        ControlAction, typer.Argument(metavar="[ACTION]", case_sensitive=False, help=_ACTION_HELP)
    ] = ControlAction.STATUS,
    value: Annotated[
        str | None, typer.Argument(metavar="[VALUE]", help="The lot's name, or the recipe's file.")
    ] = None,
    json: JsonFile = None,
) -> None:
    """Show or command a running machine."""
    from seedline.tools.runners import control_client

    if (value is not None) != (action in (ControlAction.OPEN_LOT, ControlAction.LOAD_RECIPE)):
        raise typer.BadParameter("`lot` and `recipe` take a value, and the other actions take none.")
    control_client.control_machine(machine, MachineAction(action.value), value, json)


def run_machine(
    machine: MachineFile,
    recipe: RecipeFile,
    lot: Annotated[
        str | None, typer.Option(metavar="NAME", help="Begins or continues this lot. Default: a new one.")
    ] = None,
    cleaned: Annotated[bool, typer.Option("--cleaned", help="Confirm that the last variety was cleaned out.")] = False,
    with_console: Annotated[bool, typer.Option("--console", help="Serve the web console while it runs.")] = False,
    json: JsonFile = None,
) -> None:
    """Sort a lot live, on a belt or a tray station, until a recording ends or Ctrl-C."""
    from seedline.tools.config_files import load_machine_config
    from seedline.tools.output.terminal import console
    from seedline.tools.runners.live import run_lot

    lot_name = run_lot(
        *load_machine_config(machine, recipe, json), json, lot, cleaned=cleaned, with_console=with_console
    )
    separator = ["--"] if lot_name.startswith("-") else []
    command = ["seedline", "report", str(machine), *separator, lot_name]
    console.print(f"\nFor the lot's report: {shlex.join(command)}")


def turn_outputs_off(machine: MachineFile) -> None:
    """Turn off every valve, laser and output of a machine that is not running."""
    from seedline.edge.devices.link_factory import make_outputs_safe
    from seedline.edge.settings.profile import load_profile_for_outputs

    make_outputs_safe(load_profile_for_outputs(machine))
    typer.echo("Every output is off.")


def serve_machine(machine: MachineFile, recipe: RecipeFile) -> None:
    """Run the machine as a service, with its web console. It starts in the Stopped state."""
    from seedline.tools.runners import daemon

    daemon.serve_machine(machine, recipe)


def run_soak_test(
    machine: OptionalMachineFile = None,
    recipe: OptionalRecipeFile = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1000, help="Sort this many in virtual time.")] = 500_000,
    minutes: Annotated[
        float | None, typer.Option(metavar="X", callback=validate_positive, help="Run live instead.")
    ] = None,
    json: JsonFile = None,
) -> None:
    """Run a simulated machine for a long time, and check that memory and latency stay flat."""
    from seedline.models.io.output import open_json_output
    from seedline.tools.config_files import load_belt_config_or_demo
    from seedline.tools.output.terminal import console, show_progress_bars
    from seedline.tools.runners import soak_test

    config = load_belt_config_or_demo(machine, recipe, json)
    with open_json_output(json) as write_json, show_progress_bars() as progress:
        progress("Soaking", 0)
        result = soak_test.run_soak_test(*config, seeds, minutes, lambda fraction: progress("Soaking", fraction))
        write_json(result.to_json())
    console.print(soak_test.format_soak_result(result))
    raise typer.Exit(1 if result.failures else 0)


def sort_offline(
    machine: MachineFile,
    recipe: RecipeFile,
    seeds: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV row for each seed.")] = None,
    pulses: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV row for each valve pulse.")] = None,
    video: VideoFile = None,
    json: JsonFile = None,
) -> None:
    """Sort a recording at full speed, without touching a device."""
    from seedline.edge.supervision.alarms import Alarm
    from seedline.models.io.output import open_json_output
    from seedline.tools.config_files import load_inspection_config
    from seedline.tools.output.terminal import console, print_warning
    from seedline.tools.runners.offline import sort_recording
    from seedline.tools.runners.run_formatting import format_run_result

    config = load_inspection_config(machine, recipe, seeds, pulses, video, json)
    with open_json_output(json) as write_json:
        result = sort_recording(*config, seeds, pulses, video, warn=print_warning)
        write_json(result.to_json())
    console.print(format_run_result(result))
    if not result.seed_count:
        print_warning("No seed was seen. Check that the seeds stand out from the belt, and belt.mm_per_px.")
    if result.feed_mismatch:
        print_warning(f"A running machine would hold. {Alarm.FEED_MISMATCH.format_message(result.feed_mismatch)}")
