"""`python -m benchmarks`: compare Seedline's speed with that of its peers."""

from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import seedline
from benchmarks.comparison import format_comparisons
from seedline.models.io.output import open_json_output
from seedline.tools.cli.options import JsonFile
from seedline.tools.config_files import DEMO_RECIPE
from seedline.tools.output.terminal import console, print_warning


class BenchmarkName(str, Enum):
    """The modules of this package that define `run_comparisons`."""

    BELT = "belt"
    CLASSIFIER = "classifier"
    SPECKLE = "speckle"
    ULTRASOUND = "ultrasound"


def main(
    names: Annotated[list[BenchmarkName] | None, typer.Argument(help="Default: all.")] = None,
    recipe: Annotated[Path, typer.Option(metavar="FILE", help="For belt and classifier.")] = DEMO_RECIPE,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="How often each side is timed.")] = 3,
    json: JsonFile = None,
) -> None:
    """Time Seedline against its peers."""
    comparisons = []
    try:
        loaded_recipe = seedline.load_recipe(recipe)
        with open_json_output(json) as write_json:
            for name in names or BenchmarkName:
                console.print(f"Timing {name.value}")
                arguments = (loaded_recipe,) if name in (BenchmarkName.BELT, BenchmarkName.CLASSIFIER) else ()
                comparisons += import_module(f"benchmarks.{name.value}").run_comparisons(*arguments, rounds)
            write_json({"format": 1, "races": [comparison.to_json() for comparison in comparisons]})
    except seedline.InputError as error:
        print_warning(str(error))
        raise typer.Exit(2) from None
    except ModuleNotFoundError as error:
        print_warning(f"{error}. Install the train and peers extras.")
        raise typer.Exit(2) from None
    console.print(format_comparisons(comparisons))


if __name__ == "__main__":
    typer.run(main)
