"""Loading of annotated images: file discovery, matching of labels to images, and validation."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError, WarningCallback
from seedline.models.germination.annotations.formats import (
    read_box_table,
    read_coco,
    read_voc,
    read_yolo,
    read_yolo_class_names,
)
from seedline.models.germination.annotations.image_index import ImageIndex
from seedline.models.germination.annotations.label_mapping import DEFAULT_LABEL_MAPPING, LabelMapping
from seedline.models.germination.annotations.types import BoxAnnotation, ImageAnnotations
from seedline.models.germination.detection.boxes import AnnotatedImage
from seedline.models.germination.exif import read_upright_size_px
from seedline.models.io.images import IMAGE_SUFFIXES
from seedline.models.io.listing import FileType, list_files

_DATASET_FILES = FileType(IMAGE_SUFFIXES | {".txt", ".xml", ".json", ".csv", ".tsv"}, "images or labels")
_DATASET_SUBDIRECTORY = re.compile(
    r"(jpeg)?images?|imgs?|photos|labels?|annotations|(train|val|valid|test)\d*", re.IGNORECASE
)
_MAX_PARENT_LEVELS = 3
_READERS_BY_SUFFIX = {".xml": read_voc, ".json": read_coco, ".csv": read_box_table, ".tsv": read_box_table}
_MAX_OVERHANG_PX = 2.0  # how far rounding may put a box outside its image


def load_annotations(
    paths: Sequence[Path], label_mapping: LabelMapping = DEFAULT_LABEL_MAPPING, warn: WarningCallback = lambda _: None
) -> list[AnnotatedImage]:
    """Load the annotated images under `paths`: data set directories, their subdirectories, label files or images.

    An image that no label file mentions is skipped with a warning. One that is mentioned with no box is an empty dish.
    """
    loaded: dict[Path, tuple[ImageAnnotations, AnnotatedImage]] = {}
    for path in paths:
        for image_path, annotations in _find_annotated_images(path, warn):
            image = _build_annotated_image(image_path, annotations, label_mapping)
            first_annotations, first_image = loaded.setdefault(image_path.resolve(), (annotations, image))
            if sorted(first_image.germinated) != sorted(image.germinated):
                raise InputError(
                    f"{annotations.label_file}: it disagrees with {first_annotations.label_file} about {image_path}. "
                    "Remove one of them."
                )
    if crowds := [box.location for annotations, _ in loaded.values() for box in annotations.boxes if box.is_crowd]:
        warn(f"Masked out {len(crowds)} boxes that are marked iscrowd, such as {crowds[0]}.")
    return [image for _, image in loaded.values()]


def _find_annotated_images(path: Path, warn: WarningCallback) -> list[tuple[Path, ImageAnnotations]]:
    """Return the (image, annotations) pairs of which the image or the label file is under `path`."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or directory.")
    if path.suffix.lower() in (".yaml", ".yml"):
        path = path.parent
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100

    def is_requested(file: Path) -> bool:
        return Path(os.path.abspath(file)).is_relative_to(absolute_path)  # noqa: PTH100

    missing: list[str] = []
    for files in _iter_search_scopes(path):
        index = ImageIndex(files)
        pairs = []
        missing = []
        for image_path, annotations in index.match_annotations(list(_read_label_files(files, index, is_requested))):
            if image_path and (is_requested(image_path) or is_requested(annotations.label_file)):
                pairs.append((image_path, annotations))
            elif is_requested(annotations.label_file):
                name = annotations.image_names[-1] or annotations.image_names[0]
                missing.append(f"{name} in {annotations.label_file}")
        if pairs:
            if missing:
                warn(f"Skipped {len(missing)} labelled images that are missing, such as {missing[0]}.")
            if unlabelled := sorted(set(filter(is_requested, index.paths)) - {image_path for image_path, _ in pairs}):
                warn(f"Skipped {len(unlabelled)} images that have no labels, such as {unlabelled[0]}.")
            return pairs
    if missing:
        raise InputError(f"{path}: every labelled image is missing, such as {missing[0]}. Put them beside the labels.")
    raise InputError(
        f"{path}: no image with labels was found. Provide YOLO, Pascal VOC or COCO labels, "
        "or a CSV file with the columns image, label, xmin, ymin, xmax, ymax."
    )


def _iter_search_scopes(path: Path) -> Iterator[list[Path]]:
    """Yield growing lists of files: those under `path`, and then also those of each parent directory in turn.

    A parent contributes its own files and its conventional subdirectories, such as labels/ beside images/.
    """
    files = _list_dataset_files(path) if path.is_dir() else [path]
    yield files
    for _ in range(_MAX_PARENT_LEVELS):
        if path.absolute().parent == path.absolute():
            return
        path = path / ".." if path.name in ("", "..") else path.parent
        files = list(files)
        for entry in sorted(path.glob("[!.]*")):
            if _DATASET_SUBDIRECTORY.fullmatch(entry.name):
                files += _list_dataset_files(entry)
            elif entry.is_file():
                files.append(entry)
        files = list({os.path.abspath(file): file for file in files}.values())  # noqa: PTH100
        yield files


def _list_dataset_files(directory: Path) -> list[Path]:
    try:
        return list_files([directory], _DATASET_FILES)
    except InputError:  # the directory has no such files
        return []


def _read_label_files(
    files: Iterable[Path], index: ImageIndex, is_requested: Callable[[Path], bool]
) -> Iterator[ImageAnnotations]:
    read_class_names = cache(read_yolo_class_names)
    for path in files:
        suffix = path.suffix.lower()
        if suffix in _READERS_BY_SUFFIX:
            yield from _READERS_BY_SUFFIX[suffix](path)
        elif suffix == ".txt":
            image_path = index.find_image(path.stem, path)
            if image_path and (is_requested(path) or is_requested(image_path)):
                yield read_yolo(path, read_class_names(path.parent))


def _build_annotated_image(path: Path, annotations: ImageAnnotations, label_mapping: LabelMapping) -> AnnotatedImage:
    """Validate `annotations` against the image at `path`, and convert them to pixels and classes."""
    size_px = read_upright_size_px(path)
    if annotations.size_px and tuple(annotations.size_px) != size_px:
        width, height = annotations.size_px
        raise InputError(
            f"{annotations.label_file}: it is for an image of {width:g}x{height:g} pixels, but {path} has "
            f"{size_px[0]}x{size_px[1]}. Use the image as it was labelled, neither scaled nor rotated."
        )

    def convert_boxes(boxes: Iterable[BoxAnnotation]) -> Array:
        boxes_px = [_convert_box_to_px(box, path, size_px, is_normalized=annotations.is_normalized) for box in boxes]
        return np.array(boxes_px).reshape(-1, 4)

    seeds = [
        (box, is_germinated)
        for box in annotations.boxes
        if not box.is_crowd and (is_germinated := label_mapping.resolve_label(box.label, box.location)) is not None
    ]
    return AnnotatedImage(
        path,
        boxes=convert_boxes(box for box, _ in seeds),
        germinated=np.array([is_germinated for _, is_germinated in seeds], bool),
        crowd_boxes=convert_boxes(box for box in annotations.boxes if box.is_crowd),
    )


def _convert_box_to_px(
    annotation: BoxAnnotation, path: Path, size_px: tuple[int, int], *, is_normalized: bool
) -> Array:
    limits = np.array(size_px * 2, float)
    box = np.array(annotation.box) * (limits if is_normalized else 1)
    clipped: Array = box.clip(0, limits)
    subject = f"{annotation.location}: the box from ({box[0]:.6g}, {box[1]:.6g}) to ({box[2]:.6g}, {box[3]:.6g})"
    if np.abs(box - clipped).max() > _MAX_OVERHANG_PX:
        raise InputError(
            f"{subject} extends outside {path.name}, which has {size_px[0]}x{size_px[1]} pixels. Correct it."
        )
    if (clipped[2:] - clipped[:2]).min() < 1:
        raise InputError(f"{subject} is less than a pixel wide or high. Correct it, or remove it.")
    return clipped
