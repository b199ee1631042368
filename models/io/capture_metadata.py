"""The metadata of class directories from `seedline capture`: their scale in capture.json, and their file names."""

import math
import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from seedline.models.errors import InputError
from seedline.models.io.output import open_json_output

METADATA_FILE_NAME = "capture.json"
_MIN_SOURCE_COUNT = 12
_MAX_SEEDS_PER_SOURCE = 50


class _CaptureMetadata(BaseModel):
    """The schema of capture.json. The field names are the stored keys, and must not change."""

    format: Literal[1] = 1
    mm_per_px: float = Field(gt=0, allow_inf_nan=False)


def read_capture_scale(class_directories: Iterable[Path]) -> float | None:
    """Return the common scale, in mm per pixel, of the directories that have a capture.json, or None if none has."""
    directories_by_scale: dict[float, Path] = {}
    for directory in class_directories:
        path = directory / METADATA_FILE_NAME
        if os.path.isfile(path):  # noqa: PTH113  # unlike Path.is_file, it returns False for an unreadable directory
            try:
                metadata = _CaptureMetadata.model_validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(f"{path}: it is damaged, or from a newer Seedline. Remove it.") from None
            directories_by_scale.setdefault(metadata.mm_per_px, directory)
    if len(directories_by_scale) > 1:
        (first_scale, first_directory), (second_scale, second_directory), *_ = directories_by_scale.items()
        raise InputError(
            f"{first_directory} has {first_scale:g} mm a pixel, but {second_directory} has {second_scale:g}. "
            "Capture them at one scale."
        )
    return next(iter(directories_by_scale), None)


def resolve_capture_scale(image_paths: Iterable[Path], mm_per_px: float | None) -> float | None:
    """Return the scale of `image_paths`: `mm_per_px` if given, otherwise the captured scale, otherwise None.

    Raise `InputError` if the two disagree, or if the scale of only some images is known.
    """
    directories = dict.fromkeys(path.parent for path in image_paths)
    captured_scale = read_capture_scale(directories)
    if captured_scale is None:
        return mm_per_px
    unscaled = [directory for directory in directories if not (directory / METADATA_FILE_NAME).exists()]
    captured_directory = next(directory for directory in directories if directory not in unscaled)
    prefix = f"{captured_directory} was captured at {captured_scale:g} mm a pixel"
    if mm_per_px and not math.isclose(mm_per_px, captured_scale, rel_tol=0.005):
        raise InputError(f"{prefix}, not {mm_per_px:g}. Leave out --mm-per-px, or capture it again at that scale.")
    if unscaled and not mm_per_px:
        raise InputError(f"{prefix}, but {unscaled[0]} has no known scale. If it has the same, give --mm-per-px.")
    return mm_per_px or captured_scale


def write_capture_scale(directory: Path, mm_per_px: float) -> None:
    """Write `mm_per_px` to the capture.json of `directory`."""
    with open_json_output(directory / METADATA_FILE_NAME) as write_json:
        write_json(_CaptureMetadata(mm_per_px=mm_per_px).model_dump())


def make_capture_paths(directory: Path, seed_count: int) -> Sequence[Path]:
    """Return new paths for `seed_count` seeds in capture order, named so that consecutive seeds share a source.

    Training recovers the source from the name with `get_source_name`.
    """
    timestamp = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S-%f")
    source_count = max(_MIN_SOURCE_COUNT, math.ceil(seed_count / _MAX_SEEDS_PER_SOURCE))
    return [
        directory / f"{timestamp}-part{index * source_count // seed_count + 1}_idx{index + 1}.png"
        for index in range(seed_count)
    ]
