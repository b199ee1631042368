"""`seedline train --method vgg16`."""

from typing import Annotated

import typer

from seedline.models.training.options import TransferBackbone
from seedline.tools.cli.options import (
    DataDirectories,
    ModelOutputFile,
    RandomSeed,
    TrainingScale,
    Variety,
    parse_size_px,
    resolve_class_name,
)

_SIDE_RANGE_PX = 32, 512


def train_transfer_model(
    data: DataDirectories,
    output_path: ModelOutputFile,
    mm_per_px: TrainingScale = None,
    backbone: Annotated[
        TransferBackbone, typer.Option("--network", case_sensitive=False, help="The ImageNet network to start from.")
    ] = TransferBackbone.VGG16,
    crop_size: Annotated[
        str, typer.Option("--crop", metavar="LENGTHxWIDTH", help="The network's input size, in pixels.")
    ] = "224x224",
    variety: Variety = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10_000,
            help="The number of epochs. Default: 100 on a GPU, and 10 short ones without.",
        ),
    ] = None,
    frozen_epochs: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The first epochs, which train only the new layers. Default: a fifth."),
    ] = None,
    max_views_per_epoch: Annotated[
        int | None,
        typer.Option(
            "--epoch-views", metavar="N", min=8, help="The maximum rendered views per epoch. Default: ten per seed."
        ),
    ] = None,
    seed: RandomSeed = 0,
) -> None:
    """Fine-tune an ImageNet network on images of seeds, and write an INT8 model. Run it again to resume."""
    from seedline.models.io.images import list_class_images
    from seedline.models.training.configs import TransferConfig
    from seedline.tools.cli.training.image_training import run_image_training

    config = TransferConfig(
        mm_per_px=mm_per_px,
        backbone=backbone,
        crop_size_px=parse_size_px("--crop", crop_size, *_SIDE_RANGE_PX),
        variety=None if variety is None else resolve_class_name(variety, list_class_images(data)),
        epochs=epochs,
        frozen_epochs=frozen_epochs,
        max_views_per_epoch=max_views_per_epoch,
        seed=seed,
    )
    run_image_training(data, output_path, config)
