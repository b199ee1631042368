"""The workflow of `seedline germination count`: counting the seeds in single images."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.germination.annotations.formats import BOX_TABLE_HEADER, format_box_rows
from seedline.models.germination.detection.boxes import Detections
from seedline.models.germination.statistics import GerminationCount
from seedline.models.io.output import (
    CsvRow,
    create_empty_directory,
    escape_csv_formula,
    open_binary_output,
    open_csv_output,
    open_json_output,
)
from seedline.tools.lab.germination import image_overlay
from seedline.tools.lab.germination.emergence import compute_emergence_percent, format_emergence, serialize_emergence
from seedline.tools.output.terminal import build_table, console, print_warning

SeedDetector = Callable[[ImageArray], Detections]

_CSV_HEADER = (
    "file",
    "seeds",
    "germinated",
    "ungerminated",
    "percent",
    "percent_low",
    "percent_high",
    "unsure",
    "note",
)
_MIN_CONFIDENT_PROBABILITY = 0.75
_MAX_ANNOTATED_SIDE_PX = 2736


@dataclass(frozen=True, slots=True)
class CountOutputs:
    """The paths that `count_images` writes to. None disables an output."""

    csv_path: Path | None = None
    json_path: Path | None = None
    boxes_path: Path | None = None
    annotated_directory: Path | None = None


class _ImageResult(NamedTuple):
    germination: GerminationCount  # named after the image's path
    low_confidence_count: int


def count_images(
    paths: Sequence[Path],
    images: Iterator[ImageArray],
    detect_seeds: SeedDetector,
    outputs: CountOutputs,
    expected_seed_count: int | None,
) -> None:
    """Count the seeds in `images`, which are decoded from `paths`. Write the `outputs`, and print a table."""
    annotated_names = _assign_annotated_names(paths)
    if outputs.annotated_directory:
        create_empty_directory(outputs.annotated_directory)
    results = []
    with (
        open_csv_output(outputs.csv_path, _CSV_HEADER) as write_counts,
        open_csv_output(outputs.boxes_path, BOX_TABLE_HEADER) as write_boxes,
        open_json_output(outputs.json_path) as write_json,
    ):
        for path, image in zip(paths, images, strict=True):
            detections = detect_seeds(image)
            count = GerminationCount(str(path), len(detections), int(detections.germinated.sum()))
            results.append(_ImageResult(count, int(_compute_low_confidence_mask(detections).sum())))
            write_counts([_format_csv_row(results[-1], expected_seed_count)])
            if outputs.boxes_path:
                relative_path = os.path.relpath(path, outputs.boxes_path.parent)
                write_boxes(format_box_rows(relative_path, detections.boxes, detections.germinated))
            if outputs.annotated_directory:
                with open_binary_output(outputs.annotated_directory / annotated_names[path]) as file:
                    file.write(image_overlay.encode_jpeg(_annotate_image(image, detections, count)))
        entries = [{"file": count.name, **serialize_emergence(count), "unsure": unsure} for count, unsure in results]
        write_json({"photographs": entries})
    _print_results(results, expected_seed_count)


def _format_csv_row(result: _ImageResult, expected_seed_count: int | None) -> CsvRow:
    name, seed_count, germinated_count = result.germination
    note = ""
    if not seed_count:
        note = "empty"
    elif expected_seed_count and expected_seed_count != seed_count:
        note = f"{expected_seed_count} were sown"
    return (
        escape_csv_formula(name),
        seed_count,
        germinated_count,
        seed_count - germinated_count,
        *compute_emergence_percent(result.germination),
        result.low_confidence_count,
        note,
    )


def _print_results(results: Sequence[_ImageResult], expected_seed_count: int | None) -> None:
    rows = [(*count, format_emergence(count), low_confidence_count) for count, low_confidence_count in results]
    console.print(build_table(("Image", "Seeds", "Germinated", "Radicle emergence", "Unsure"), rows))
    mismatches = [count.name for count, _ in results if count.seed_count != expected_seed_count]
    if expected_seed_count and mismatches:
        print_warning(
            f"{len(mismatches)} of the images do not show {expected_seed_count} seeds, such as {mismatches[0]}. "
            "Check them with --annotate."
        )


def _compute_low_confidence_mask(detections: Detections) -> Array:
    return np.abs(detections.p_germinated - 0.5) < _MIN_CONFIDENT_PROBABILITY - 0.5


def _annotate_image(image: ImageArray, detections: Detections, count: GerminationCount) -> ImageArray:
    low_confidence = _compute_low_confidence_mask(detections)
    annotated = image_overlay.draw_seed_markers(
        image, detections.boxes, detections.germinated, low_confidence, max_side_px=_MAX_ANNOTATED_SIDE_PX
    )
    if not count.seed_count:
        return image_overlay.add_caption(annotated, [("Empty: no seed was found", image_overlay.TEXT_BGR)])
    caption = [
        (f"Radicle emergence {format_emergence(count)}", image_overlay.TEXT_BGR),
        (f"{count.germinated_count} germinated", image_overlay.GERMINATED_BGR),
        (f"{count.seed_count - count.germinated_count} ungerminated", image_overlay.UNGERMINATED_BGR),
    ]
    if low_confidence.any():
        caption.append((f"{low_confidence.sum()} with low confidence", image_overlay.FLAGGED_BGR))
    return image_overlay.add_caption(annotated, caption)


def _assign_annotated_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each annotated image's relative path, which keeps the directories and any other suffix to be unique."""
    absolute_paths = {path: os.path.abspath(path) for path in paths}  # noqa: PTH100
    root = os.path.commonpath([Path(absolute).parent for absolute in absolute_paths.values()])
    return {
        path: os.path.relpath(absolute, root).removesuffix(".jpg") + ".counted.jpg"
        for path, absolute in absolute_paths.items()
    }
