"""The `seedline draw` command."""

from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from seedline.models.errors import InputError
from seedline.models.speckle.map_types import MAX_FRAME_COUNT, MIN_FRAME_COUNT
from seedline.tools.cli.options import RandomSeed


class SyntheticDataKind(str, Enum):
    """The kinds of data that `seedline draw` can generate."""

    BELT = "belt"
    SPECKLE = "speckle"
    FUSION = "fusion"
    DISHES = "dishes"
    GERMINATION_TEST = "germination-test"


_GENERATORS = {  # the module and function that write the data, and the default count
    SyntheticDataKind.BELT: ("seedline.tools.synthetic.belt", "write_seed_images", 600),
    SyntheticDataKind.SPECKLE: ("seedline.tools.synthetic.speckle", "write_speckle_maps", 300),
    SyntheticDataKind.FUSION: ("seedline.tools.synthetic.maize", "write_maize_kernels", 240),
    SyntheticDataKind.DISHES: ("seedline.tools.synthetic.dishes", "write_labelled_dishes", 12),
    SyntheticDataKind.GERMINATION_TEST: ("seedline.tools.synthetic.dishes", "write_dish_time_series", 8),
}


def generate_synthetic_data(
    output_directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="A new directory.")],
    data_kind: Annotated[
        SyntheticDataKind,
        typer.Option(
            "--for",
            case_sensitive=False,
            help="Seeds for the belt, speckle maps, kernels for heat damage, dishes, or dishes over days.",
        ),
    ] = SyntheticDataKind.BELT,
    count: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=100_000, help="Seeds of each class, or dishes.")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(metavar="N", min=MIN_FRAME_COUNT, max=MAX_FRAME_COUNT, help="For speckle. Default: 512."),
    ] = None,
    seed: RandomSeed = 1,
) -> None:
    """Make simulated data to train on, or to try a command with."""
    import numpy as np

    from seedline.models.io.output import create_empty_directory

    if frames and data_kind is not SyntheticDataKind.SPECKLE:
        raise InputError("--frames applies only to --for speckle.")
    create_empty_directory(output_directory)
    module_name, function_name, default_count = _GENERATORS[data_kind]
    write_data = getattr(import_module(module_name), function_name)
    message = write_data(
        output_directory, count or default_count, np.random.default_rng(seed), *([frames] if frames else [])
    )
    typer.echo(message or f"Drew {count or default_count} dishes.")
