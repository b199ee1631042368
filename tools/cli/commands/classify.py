"""`seedline classify`."""

from pathlib import Path
from typing import Annotated

import typer

from seedline.tools.cli.options import (
    InputScale,
    JsonFile,
    ModelFile,
    PrecisionName,
    PrecisionOption,
    RuntimeName,
    RuntimeOption,
)


def classify_image_files(
    model: ModelFile,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Image files, or directories of them.")],
    csv_path: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write a row for each seed.")] = None,
    json_path: JsonFile = None,
    annotation_directory: Annotated[
        Path | None,
        typer.Option("--annotate", metavar="DIRECTORY", help="Save each image here, with its seeds outlined."),
    ] = None,
    mm_per_px: InputScale = None,
    runtime: RuntimeOption = RuntimeName.AUTO,
    precision: PrecisionOption = PrecisionName.INT8,
) -> None:
    """Label the seeds in images, and count each class."""
    from contextlib import closing

    from seedline.models.adaptation.correction import NO_CORRECTION
    from seedline.models.classifier import ImageClassifier, resolve_image_scale
    from seedline.models.io.images import list_images
    from seedline.models.io.output import check_outputs_distinct, create_empty_directory, open_json_output
    from seedline.models.model_file import CropCard, read_model
    from seedline.models.runtimes.factory import open_runtime
    from seedline.tools.lab.sample_composition import MOSTLY_UNKNOWN_WARNING, record_predictions
    from seedline.tools.output.terminal import console, print_warning

    loaded_model = read_model(model, CropCard)
    classes = loaded_model.card.classes
    paths = list_images(images)
    mm_per_px = resolve_image_scale(loaded_model.card, paths, mm_per_px)
    check_outputs_distinct([csv_path, json_path], [model, *paths])
    if annotation_directory:
        create_empty_directory(annotation_directory)
    with (
        open_json_output(json_path) as write_json,
        closing(open_runtime(loaded_model, runtime.value, precision.value, print_warning, threads=0)) as inference,
    ):
        classifier = ImageClassifier(loaded_model, mm_per_px, inference)
        predictions = classifier.classify_images(paths)
        if annotation_directory:
            from seedline.tools.lab.image_overlay import save_annotated_images

            predictions = save_annotated_images(annotation_directory, paths, predictions, classes)
        composition = record_predictions(paths, predictions, classes, csv_path)
        write_json(composition.to_json() | {"runtime": inference.name, "correction": classifier.correction.to_json()})
    if composition.seed_count:
        console.print(composition.build_table())
    console.print(f"Runtime: {inference.name}")
    if classifier.correction != NO_CORRECTION:
        console.print(f"Color correction: {classifier.correction.format_summary()}")
    console.print(composition.format_totals())
    if composition.unknown_count > composition.seed_count / 2:
        print_warning(MOSTLY_UNKNOWN_WARNING)
