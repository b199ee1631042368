"""`seedline train --method compact`, the default."""

from typing import Annotated

import typer

from seedline.models.training.options import WeightInitialization
from seedline.tools.cli.options import DataDirectories, Effort, ModelOutputFile, RandomSeed, TrainingScale


def train_compact_model(
    data: DataDirectories,
    output_path: ModelOutputFile,
    mm_per_px: TrainingScale = None,
    good_only: Annotated[
        bool, typer.Option("--good-only", help="Train on one class, and reject whatever is unlike it.")
    ] = False,
    initialization: Annotated[
        WeightInitialization,
        typer.Option("--start", case_sensitive=False, help="auto is imagenet for a few seeds. scratch runs faster."),
    ] = WeightInitialization.AUTO,
    effort: Effort = 1.0,
    seed: RandomSeed = 0,
) -> None:
    """Train a classifier on images of seeds, and write an INT8 model. Run it again to resume."""
    from seedline.models.training.configs import CompactConfig
    from seedline.tools.cli.training.image_training import run_image_training

    config = CompactConfig(
        mm_per_px=mm_per_px, good_only=good_only, initialization=initialization, effort=effort, seed=seed
    )
    run_image_training(data, output_path, config)
