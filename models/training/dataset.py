"""Loading class directories of images as seed cutouts, each with its class and source."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.errors import InputError
from seedline.models.io.capture_metadata import resolve_capture_scale
from seedline.models.io.images import list_class_images, map_images
from seedline.models.segmentation.cutouts import SeedCutout, extract_image_cutouts

MAX_SEEDS = 24_000  # the training steps would not sample more than this
MAX_CLASSES = 500
_CROP_NUMBER_PATTERN = re.compile(r"(?<=.)_idx\d+.*$", re.IGNORECASE)

ItemT = TypeVar("ItemT")
ProgressCallback = Callable[[str, float], None]
"""Receives the title of a task and its completed fraction."""


@dataclass(frozen=True, slots=True)
class ImageDataset:
    """Seed cutouts with their labels. A source is the original photograph that a seed comes from."""

    classes: tuple[str, ...]
    cutouts: list[SeedCutout]
    labels: Array  # for each cutout, an index into `classes`
    sources: Array  # for each cutout, an index into `source_names`; within a class, sources are in name order
    source_names: list[str]
    is_color: bool  # every class has colour images; otherwise the presence of colour would identify a class
    image_count: int
    empty_images: list[Path]  # in which no seed was found
    mm_per_px: float | None = None  # of the images


def read_image_dataset(
    directories: Sequence[Path],
    progress: ProgressCallback,
    mm_per_px: float | None = None,
    *,
    good_only: bool = False,
    for_testing: bool = False,
) -> ImageDataset:
    """Cut the seeds out of the images in `directories`, which are class directories or their parents.

    `mm_per_px` defaults to the scale that `seedline capture` recorded. `good_only` requires exactly one class instead
    of two or more. `for_testing` allows a class with a single source.
    """
    all_paths = list_class_images(directories)
    _check_class_count(directories[0], list(all_paths), good_only=good_only)
    mm_per_px = resolve_capture_scale(chain(*all_paths.values()), mm_per_px)
    max_seeds_per_class = MAX_SEEDS // len(all_paths)
    selected_paths = {name: _subsample_evenly(paths, max_seeds_per_class) for name, paths in all_paths.items()}
    image_count = sum(map(len, selected_paths.values()))
    read_count = 0
    color_classes = set()
    cutouts: list[SeedCutout] = []
    labels: list[int] = []
    sources: list[int] = []
    source_indices: dict[str, int] = {}
    first_occurrences: dict[bytes, tuple[str, Path]] = {}  # class name and path, by image digest
    empty_images = []
    for label, (class_name, paths) in enumerate(selected_paths.items()):
        class_sources = set()
        for path, (digest, channel_count, image_cutouts) in zip(paths, map_images(_analyze_image, paths), strict=True):
            read_count += 1
            progress("Reading images", read_count / image_count)
            first_class_name, first_path = first_occurrences.setdefault(digest, (class_name, path))
            if not image_cutouts:
                empty_images.append(path)
            elif first_class_name != class_name:
                raise InputError(f"{path} is the same image as {first_path}, which is in another class. Remove one.")
            elif first_path == path:  # a duplicate could fall on the other side of the validation split
                selected_cutouts = _subsample_evenly(image_cutouts, max(max_seeds_per_class // len(paths), 1))
                source = source_indices.setdefault(get_source_name(path), len(source_indices))
                class_sources.add(source)
                cutouts += selected_cutouts
                labels += [label] * len(selected_cutouts)
                sources += [source] * len(selected_cutouts)
                if channel_count == 3:
                    color_classes.add(class_name)
        _check_source_count(class_name, paths[0].parent, len(class_sources), for_testing=for_testing)
    return ImageDataset(
        tuple(selected_paths),
        cutouts,
        np.array(labels),
        np.array(sources),
        source_names=list(source_indices),
        is_color=len(color_classes) == len(selected_paths),
        image_count=image_count,
        empty_images=empty_images,
        mm_per_px=mm_per_px,
    )


def get_source_name(path: Path) -> str:
    """Return the name of an image's source: `dsc12` for `DSC12_idx3.jpg` in any directory, otherwise the path."""
    stem, substitution_count = _CROP_NUMBER_PATTERN.subn("", path.stem)
    return stem.lower() if substitution_count else str(path)


def _analyze_image(image: ImageArray) -> tuple[bytes, int, list[SeedCutout]]:
    """Return the digest, the channel count and the cutouts of `image`."""
    return hashlib.sha256(image.data).digest(), image.shape[2], extract_image_cutouts(image)


def _subsample_evenly(items: list[ItemT], max_count: int) -> list[ItemT]:
    if len(items) <= max_count:
        return items
    return [items[index * len(items) // max_count] for index in range(max_count)]


def _check_class_count(directory: Path, classes: Sequence[str], *, good_only: bool) -> None:
    if len(classes) < 2 and not good_only:
        raise InputError(
            f"{directory}: this is one class, '{classes[0]}'. Training needs two or more class directories. "
            "To train on good seed alone, use the compact method with --good-only."
        )
    if len(classes) > 1 and good_only:
        raise InputError(f"{directory}: --good-only takes one class, but there are several: {', '.join(classes)}.")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{directory}: {len(classes):,} classes are more than the limit of {MAX_CLASSES}.")


def _check_source_count(class_name: str, directory: Path, source_count: int, *, for_testing: bool) -> None:
    if source_count == 0:
        raise InputError(
            f"{directory}: no seed was found in the images of '{class_name}'. "
            "Seeds must lie on a plain background of another colour."
        )
    if source_count == 1 and not for_testing:
        raise InputError(
            f"{directory}: all seeds of '{class_name}' come from one photograph, which leaves none to test on. "
            "Add at least one more; ten or more give a stable threshold."
        )
