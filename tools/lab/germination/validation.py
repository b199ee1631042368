"""Validation of a newly trained dish model: choosing the held-out images, scoring it, and printing the metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import GERMINATED, UNGERMINATED, AnnotatedImage
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.detector import DishDetector
from seedline.models.germination.detection.metrics import DetectionMetrics, compute_detection_metrics
from seedline.models.model_file import Model
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.tools.output.terminal import build_key_value_table, console, print_warning

_MIN_IMAGES_FOR_HOLD_OUT = 60  # from this many, a sixth is held out
_MAX_SCORED_TRAINING_IMAGES = 20
_MIN_DETECTION_SCORE = 0.01
_MIN_ACCEPTABLE_F1 = 0.7


@dataclass(frozen=True, slots=True)
class ValidationResult:
    """A dish model's metrics on `image_count` images, which are held out or else are training images."""

    image_count: int
    is_held_out: bool
    metrics: DetectionMetrics

    def to_json(self) -> dict[str, object]:
        """Return the JSON document of `seedline germination train`, which the model's provenance also stores."""
        metrics = self.metrics
        return {
            "photographs": self.image_count,
            "unseen": self.is_held_out,
            "ap50": metrics.ap50,
            "map50": metrics.map50,
            "map50_one_label": metrics.map50_one_label,
            "map50_95": metrics.map50_95,
            "precision": metrics.precision,
            "recall": metrics.recall,
            "f1": metrics.f1,
            "count_error": metrics.count_error,
            "percentage_error": metrics.percentage_error,
        }


def split_held_out(
    images: Sequence[AnnotatedImage], held_out: Sequence[AnnotatedImage], data_path: Path
) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Return the training images and the held-out images. `data_path` is for error messages.

    If `held_out` is empty and there are enough `images`, their first or last sixth is held out. The block is contiguous
    because images with neighbouring names often show the same dish.
    """
    if not held_out and len(images) >= _MIN_IMAGES_FOR_HOLD_OUT:
        block_size = len(images) // 6
        for block in (images[:block_size], images[-block_size:]):
            if not _find_missing_classes(block) and not _find_missing_classes(_exclude_images(images, block)):
                held_out = block
                break
    training_images = _exclude_images(images, held_out)
    if not training_images:
        raise InputError(f"{data_path}: --check names every image, which leaves none to train on. Name fewer.")
    if missing_classes := _find_missing_classes(training_images):
        raise InputError(
            f"{data_path}: no seed is labelled {' or '.join(missing_classes)}. "
            "Label both classes, and every seed in an image."
        )
    if held_out and not any(len(image.boxes) for image in held_out):
        raise InputError(f"{held_out[0].path}: no image of --check has a labelled seed. Add one that has.")
    return training_images, list(held_out)


def _exclude_images(images: Sequence[AnnotatedImage], excluded: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    excluded_paths = {image.path.resolve() for image in excluded}
    return [image for image in images if image.path.resolve() not in excluded_paths]


def _find_missing_classes(images: Sequence[AnnotatedImage]) -> list[str]:
    germinated = np.concatenate([image.germinated for image in images])
    return [name for name, mask in ((UNGERMINATED, ~germinated), (GERMINATED, germinated)) if not mask.any()]


def validate_model(
    model: Model[DishCard],
    training_images: Sequence[AnnotatedImage],
    held_out: Sequence[AnnotatedImage],
    progress: Callable[[str, float], None],
) -> ValidationResult:
    """Score the graph that `count` runs on a CPU, on `held_out` or, if that is empty, on some `training_images`."""
    non_empty = [image for image in training_images if len(image.boxes)]
    images = held_out or non_empty[:: math.ceil(len(non_empty) / _MAX_SCORED_TRAINING_IMAGES)]
    detector = DishDetector(model.card, open_cpu_runtime(model))
    detections = []
    for image in images:
        detections.append(detector.detect_seeds(image.read_image(), _MIN_DETECTION_SCORE))
        progress("Scoring", len(detections) / len(images))
    metrics = compute_detection_metrics(images, detections, model.card.threshold)
    return ValidationResult(len(images), is_held_out=bool(held_out), metrics=metrics)


def print_validation(result: ValidationResult) -> None:
    """Print the metrics, and a warning if they are poor."""
    metrics = result.metrics
    console.print(f"\nOn {result.image_count} {'held-out' if result.is_held_out else 'training'} images:")
    rows = [
        *((f"AP50, {class_name}", f"{ap:.3f}") for class_name, ap in metrics.ap50.items()),
        ("mAP50", f"{metrics.map50:.3f} ({metrics.map50_one_label:.3f} with only each seed's more probable class)"),
        ("mAP50-95", f"{metrics.map50_95:.3f}"),
        ("F1", f"{metrics.f1:.3f} (precision {metrics.precision:.3f}, recall {metrics.recall:.3f})"),
        ("Error of the count", f"{metrics.count_error:.1f} seeds per image"),
        ("Error of the percentage", f"{metrics.percentage_error:.1f} points"),
    ]
    console.print(build_key_value_table(rows))
    if not result.is_held_out:
        console.print("New dishes will score lower. To measure that, pass another labelled dish to --check.")
    if metrics.f1 < _MIN_ACCEPTABLE_F1:
        print_warning(
            f"This model is poor: its F1 is below {_MIN_ACCEPTABLE_F1}. "
            "Check that every seed has a box, label more dishes, or increase --effort."
        )
