"""Loading of annotated images into memory-mapped pyramids, from which training tiles are sampled."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import AnnotatedImage, estimate_seed_size_px
from seedline.models.germination.detection.tiles import ImagePyramid
from seedline.models.training.dataset import ProgressCallback

_MAX_SEED_PX = 72  # no training view shows more detail, so an image with larger seeds is downscaled
_SALIENT_POINT_COUNT = 512


@dataclass(frozen=True, slots=True)
class TrainingDish:
    """An annotated image, downscaled by `scale`. Every length is in the downscaled image's pixels."""

    pyramid: ImagePyramid
    boxes: Array
    germinated: Array
    seed_px: float
    scale: float
    salient_points: Array  # where there is contrast at a seed's scale, such as on a seed, a droplet or a leaf


def load_dishes(images: Sequence[AnnotatedImage], progress: ProgressCallback) -> list[TrainingDish]:
    """Decode `images` into a memory-mapped temporary file, since hundreds of large images would not fit in memory."""
    median_seed_px = float(np.median([estimate_seed_size_px(image.boxes) for image in images if len(image.boxes)]))
    dishes = []
    try:
        with tempfile.TemporaryFile() as file:
            for image in images:
                seed_px = estimate_seed_size_px(image.boxes) if len(image.boxes) else median_seed_px
                dishes.append(_load_dish(image, seed_px))
                _spill_to_file(dishes[-1].pyramid, file)
                progress("Reading images", len(dishes) / len(images))
            pixels = np.asarray(np.memmap(file, np.uint8, "r"))
    except OSError as error:
        raise InputError(
            f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a directory with more free space."
        ) from None
    offset = 0
    for dish in dishes:
        for index, level in enumerate(dish.pyramid.levels):
            dish.pyramid.levels[index] = pixels[offset : offset + level.size].reshape(level.shape)
            offset += level.size
    return dishes


def _load_dish(image: AnnotatedImage, original_seed_px: float) -> TrainingDish:
    pixels = image.read_image()
    scale = min(1, _MAX_SEED_PX / original_seed_px)
    if scale < 1:
        pixels = np.atleast_3d(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    pyramid = ImagePyramid(pixels)
    seed_px = original_seed_px * scale
    salient_points = _sample_salient_points(pyramid, seed_px)
    return TrainingDish(pyramid, image.boxes * scale, image.germinated, seed_px, scale, salient_points)


def _spill_to_file(pyramid: ImagePyramid, file: IO[bytes]) -> None:
    """Append the pyramid's levels to `file`, and replace them with placeholders that keep only their shapes."""
    file.writelines(level.tobytes() for level in pyramid.levels)
    pyramid.levels[:] = [np.broadcast_to(np.uint8(0), level.shape) for level in pyramid.levels]


def _sample_salient_points(pyramid: ImagePyramid, seed_px: float) -> Array:
    level = int(np.clip(math.log2(seed_px / 4), 0, len(pyramid.levels) - 1))
    image = pyramid.levels[level].astype(np.float32)
    contrast = np.abs(cv2.GaussianBlur(image, (0, 0), 0.8) - cv2.GaussianBlur(image, (0, 0), 3)).sum(axis=2)
    weights = contrast.ravel().astype(float) ** 1.5 + 0.1
    indices = np.random.default_rng(0).choice(len(weights), _SALIENT_POINT_COUNT, p=weights / weights.sum())
    points: Array = (np.column_stack(np.unravel_index(indices, contrast.shape)[::-1]) + 0.5) * 2**level
    return points
