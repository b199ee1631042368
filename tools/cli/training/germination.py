"""The command `seedline germination train`."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from seedline.models.errors import InputError
from seedline.tools.cli.options import Effort, JsonFile, ModelOutputFile, RandomSeed, require_train_extra

GerminatedLabels = Annotated[
    list[str] | None,
    typer.Option("--germinated", metavar="LABEL", help="A label for germinated seeds. May be repeated."),
]
UngerminatedLabels = Annotated[
    list[str] | None,
    typer.Option("--ungerminated", metavar="LABEL", help="A label for ungerminated seeds. May be repeated."),
]
IgnoredLabels = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="LABEL", help="A label for objects that are not seeds. May be repeated."),
]


class DetectorMethodName(str, Enum):
    """The values of --method."""

    QUICK = "quick"
    YOLO_SGD = "yolo-sgd"


def _declare_yolo_flag(name: str, module: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=f"YOLO-SGD: use {module}. On by default.", show_default=False)


def _declare_yolo_number(minimum: float, maximum: float, description: str) -> Any:
    return typer.Option(metavar="X", min=minimum, max=maximum, help=f"YOLO-SGD: {description}")


def train_dish_model(
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA...", help="Images with YOLO, Pascal VOC, COCO or CSV labels.")
    ],
    out: ModelOutputFile,
    *,
    held_out_paths: Annotated[
        list[Path] | None,
        typer.Option("--check", metavar="DATA", help="Labelled images to score on and not train on. May be repeated."),
    ] = None,
    method: Annotated[
        DetectorMethodName, typer.Option(help="quick is designed for a few dishes and no GPU.")
    ] = DetectorMethodName.QUICK,
    effort: Effort = 1.0,
    seed: RandomSeed = 0,
    json: JsonFile = None,
    germinated: GerminatedLabels = None,
    ungerminated: UngerminatedLabels = None,
    ignored: IgnoredLabels = None,
    width: Annotated[float | None, _declare_yolo_number(0.05, 2, "multiplies the channels. Default: 1.")] = None,
    depth: Annotated[float | None, _declare_yolo_number(0.25, 2, "multiplies the layers. Default: 1.")] = None,
    frozen: Annotated[
        float | None, _declare_yolo_number(0, 1, "freeze the backbone for this last fraction of steps. Default: 0.4.")
    ] = None,
    involution: Annotated[bool | None, _declare_yolo_flag("involution", "involution in the stem")] = None,
    evc: Annotated[bool | None, _declare_yolo_flag("evc", "the explicit visual centre")] = None,
    scp: Annotated[bool | None, _declare_yolo_flag("scp", "the spatial context pyramid")] = None,
) -> None:
    """Train a model to detect germinated and ungerminated seeds. After an interruption, the same command resumes."""
    from seedline.models.germination.annotations.label_mapping import LabelMapping
    from seedline.models.germination.annotations.loader import load_annotations
    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_json_output
    from seedline.models.model_file import write_model
    from seedline.tools.lab.germination.validation import print_validation, split_held_out, validate_model
    from seedline.tools.output.terminal import console, print_warning, show_progress_bars

    options = {"width": width, "depth": depth, "frozen": frozen, "involution": involution, "evc": evc, "scp": scp}
    yolo_settings: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if yolo_settings and method is DetectorMethodName.QUICK:
        raise InputError(f"--{next(iter(yolo_settings))} is an option of YOLO-SGD. Add --method yolo-sgd, or omit it.")
    if frozen is not None:
        yolo_settings["frozen_fraction"] = yolo_settings.pop("frozen")
    require_train_extra()
    held_out_paths = held_out_paths or []
    label_mapping = LabelMapping(tuple(germinated or ()), tuple(ungerminated or ()), tuple(ignored or ()))
    training_images, held_out = split_held_out(
        load_annotations(data, label_mapping, print_warning),
        load_annotations(held_out_paths, label_mapping, print_warning),
        data[0],
    )
    image_paths = [image.path for image in (*training_images, *held_out)]
    check_outputs_distinct([out, json], [*data, *held_out_paths, *image_paths])

    with open_json_output(json) as write_json:
        from seedline.models.training.methods.germination.configs import (
            DetectorTrainingConfig,
            QuickMethod,
            YoloSgdMethod,
        )
        from seedline.models.training.methods.germination.train import train_detector
        from seedline.models.training.nn.checkpoint import open_checkpoint_store

        config = DetectorTrainingConfig(
            method=QuickMethod() if method is DetectorMethodName.QUICK else YoloSgdMethod(**yolo_settings),
            effort=effort,
            random_seed=seed,
        )
        seed_count = sum(len(image.boxes) for image in training_images)
        germinated_count = sum(image.germinated.sum() for image in training_images)
        with (
            open_checkpoint_store(out) as checkpoints,
            open_binary_output(out) as file,
            show_progress_bars() as progress,
        ):
            console.print(
                f"Training on {len(training_images)} images: {seed_count} seeds, {germinated_count} of them germinated."
            )
            model = train_detector(training_images, config, progress, checkpoints)
            validation = validate_model(model, training_images, held_out, progress)
            model.card.provenance["scores"] = validation.to_json()
            write_model(model, file)
        write_json(validation.to_json())
    print_validation(validation)
    console.print(f"\nWrote {out}.")
