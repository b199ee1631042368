"""The `seedline calibrate` command group."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from seedline.tools.cli.options import JsonFile, MachineFile, RandomSeed

_STEP_SUMMARIES = {
    "focus": "Focus and exposure, with a live score.",
    "light": "Dark, white and empty-belt references, and colour balance.",
    "scale": "Scale, lens distortion and skew, from the printed target.",
    "belt": "The belt's speed and direction, and motion blur.",
    "valves": "Find dead, stuck and swapped valves.",
    "timing": "Find the valve bar, the valves' delay and the pulse length.",
    "mixture": "The final check: sort a known mixture.",
}

OptionalRecipe = Annotated[
    Path | None,
    typer.Argument(metavar="[RECIPE]", help="For the final check. Without one, every test seed is ejected."),
]
YesFlag = Annotated[
    bool, typer.Option("--yes", help="Accept every suggested answer. Only a simulated machine has them all.")
]


class _DefaultCommandGroup(TyperGroup):
    """A group that treats `seedline calibrate MACHINE` as `seedline calibrate all MACHINE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first_argument = args[0] if args else "--help"
        is_misspelt_step = first_argument.isalpha() and not Path(first_argument).exists()
        is_shorthand = first_argument not in (*self.commands, *ctx.help_option_names) and not is_misspelt_step
        return super().parse_args(ctx, ["all", *args] if is_shorthand else args)


app = typer.Typer(
    cls=_DefaultCommandGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Measure a machine and write its profile. `seedline calibrate MACHINE [RECIPE]` runs every step.",
)


def _register_step_command(name: str, summary: str, step_names: tuple[str, ...]) -> None:
    @app.command(name, help=summary)
    def run_steps(
        machine: MachineFile, recipe: OptionalRecipe = None, yes: YesFlag = False, json: JsonFile = None
    ) -> None:
        from seedline.tools.cli import calibration_runner

        raise typer.Exit(calibration_runner.run_calibration(machine, recipe, step_names, json, unattended=yes))


_register_step_command("all", "Run every step. The word `all` is optional.", ())
for _name, _summary in _STEP_SUMMARIES.items():
    _register_step_command(_name, _summary, (_name,))


@app.command("speckle")
def calibrate_speckle(machine: MachineFile, yes: YesFlag = False, json: JsonFile = None) -> None:
    """Calibrate a tray station's speckle size, exposure and noise floor."""
    from seedline.tools.cli import calibration_runner

    raise typer.Exit(calibration_runner.run_calibration(machine, None, ("speckle",), json, unattended=yes))


@app.command("check")
def check_drift(machine: MachineFile, yes: YesFlag = False, json: JsonFile = None) -> None:
    """Check for drift. Exits with 1 if there is any."""
    from seedline.tools.cli import calibration_runner

    raise typer.Exit(calibration_runner.run_drift_check(machine, json, unattended=yes))


@app.command("rollback")
def roll_back_profile(
    machine: MachineFile, yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False
) -> None:
    """Restore the profile from before the last save."""
    from seedline.tools.cli import calibration_runner

    calibration_runner.run_rollback(machine, unattended=yes)


@app.command("target")
def write_target(
    machine: MachineFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The PDF to write.")] = Path("target.pdf"),
) -> None:
    """Write the target to print, sized for this machine."""
    from seedline.tools.cli import calibration_runner

    calibration_runner.write_target(machine, out)


@app.command("fire")
def fire_valve(
    machine: MachineFile, valve: Annotated[int, typer.Argument(metavar="VALVE", help="The valve's index, from 0.")]
) -> None:
    """Pulse one valve three times, with the belt off."""
    from seedline.calibration import procedures

    procedures.fire_valve(machine, valve)
    typer.echo(f"Valve {valve} was fired.")


@app.command("rehearse")
def run_self_test(
    seed: RandomSeed = 0,
    chute_sensor: Annotated[bool, typer.Option("--chute-sensor", help="Add a sensor that counts rejects.")] = False,
    spread_ms: Annotated[
        float | None,
        typer.Option(
            min=0, max=2, metavar="MS", help="The spread of the valves' delays. Default: 1 with the sensor, else 0."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Keep the profile and the report here.")] = None,
    json: JsonFile = None,
) -> None:
    """Calibrate a simulated machine with hidden faults."""
    from seedline.tools.cli import calibration_runner

    if spread_ms is None:
        spread_ms = 1.0 if chute_sensor else 0.0
    raise typer.Exit(calibration_runner.run_self_test(seed, spread_ms, out, json, chute_sensor=chute_sensor))
