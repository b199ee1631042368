"""Seeds cut out of their source images with an alpha channel, for compositing onto any belt."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.crop_format import CropFormat
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.segmenter import SegmentationResult
from seedline.models.segmentation.still_image import segment_still_image

_MAX_LENGTH_PX = 256  # finer than any crop, and small enough to keep a data set in memory


@dataclass(frozen=True, slots=True)
class SeedCutout:
    """One seed, horizontal and centered. Sizes are in pixels of its source image."""

    pixels: Array  # premultiplied blue, green and red, then alpha, as in a crop
    step_px: float  # the size of one of `pixels`
    length_px: float
    width_px: float
    area_px: float


def extract_image_cutouts(image: ImageArray) -> list[SeedCutout]:
    """Segment a still `image`, and return a cutout of each of its seeds."""
    return extract_cutouts(segment_still_image(image))


def extract_cutouts(segmentation: SegmentationResult) -> list[SeedCutout]:
    """Return a cutout of each blob of `segmentation` that is not a clump."""
    cutouts = []
    for blob in segmentation.blobs[~segmentation.blobs["clump"]].reshape(-1, 1):
        length, width, area = (float(blob[name][0]) for name in ("length", "width", "area"))
        step = max(1.0, length / _MAX_LENGTH_PX)
        crop_format = CropFormat(2 * math.ceil(0.8 * length / step + 2), 2 * math.ceil(width / step + 2), step)
        pixels = _trim_margins(extract_crops(segmentation, blob, crop_format, 1.0)[0])
        cutouts.append(SeedCutout(pixels, step, length, width, area))
    return cutouts


def _trim_margins(pixels: Array) -> Array:
    """Remove transparent margins equally from opposite sides, so that the centroid stays in the center."""
    rows, columns = pixels.shape[:2]
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(pixels[..., 3]))
    margin_x = max(min(left, columns - left - width) - 1, 0)
    margin_y = max(min(top, rows - top - height) - 1, 0)
    return pixels[margin_y : rows - margin_y, margin_x : columns - margin_x].copy()
