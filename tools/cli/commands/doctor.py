"""The `seedline doctor` command."""

from pathlib import Path
from typing import Annotated

import typer

from seedline.tools.cli.options import JsonFile


def run_doctor(
    machine: Annotated[
        Path | None, typer.Argument(metavar="MACHINE", help="A profile, whose devices to check.")
    ] = None,
    recipe: Annotated[Path | None, typer.Argument(metavar="RECIPE", help="A recipe, whose model to check.")] = None,
    json: JsonFile = None,
) -> None:
    """Check this computer and its devices, and give a remedy for each failure."""
    from seedline.models.io.output import open_json_output
    from seedline.tools.doctor.context import HostSystem
    from seedline.tools.doctor.runner import format_check_result, format_summary, load_check_context, run_checks
    from seedline.tools.output.terminal import console

    context = load_check_context(HostSystem(), machine, recipe, json)
    results = []
    with open_json_output(json) as write_json:
        for result in run_checks(context):
            console.print(format_check_result(result))
            results.append(result)
        passed = all(result.status != "fail" for result in results)
        write_json({"passed": passed, "checks": [result.to_json() for result in results]})
    console.print(format_summary(results))
    if not passed:
        raise typer.Exit(1)
