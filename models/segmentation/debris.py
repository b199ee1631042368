"""Discarding the blobs that are larger than dust, but too thin or too translucent to be seeds."""

import math

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.segmentation.background import BackgroundModel, compute_shadow_tolerance

# Areas are multiples of the dust area, and widths are multiples of its square root.
_MAX_DEBRIS_WIDTH = 1.7  # that of the largest round flake
_MAX_HAIR_AREA = 3.0
_MAX_HAIR_WIDTH = 0.6
_MAX_FLAKE_AREA = 2.0
_MAX_SCRATCH_WIDTH = 1.1
_MIN_SCRATCH_ASPECT_RATIO = 7.0
_MAX_SCRATCH_CONTRAST = 90.0  # in gray levels


def discard_debris(image: ImageArray, background: BackgroundModel, blobs: Array, dust_area_px: float) -> Array:
    """Return `blobs` without hairs, faint light scratches, and small flakes through which a colored belt shows."""
    # This runs on every frame, so one comparison selects the few blobs that can be debris.
    indices = np.flatnonzero(blobs["width"] < _MAX_DEBRIS_WIDTH * math.sqrt(dust_area_px)).tolist()
    debris_indices = [index for index in indices if _is_debris(image, background, blobs[index], dust_area_px)]
    is_kept = np.ones(len(blobs), bool)
    is_kept[debris_indices] = False
    return blobs.compress(is_kept)


def _is_debris(image: ImageArray, background: BackgroundModel, blob: np.void, dust_area_px: float) -> bool:
    area = blob["area"] / dust_area_px
    width = blob["width"] / math.sqrt(dust_area_px)
    if area <= _MAX_HAIR_AREA and width <= _MAX_HAIR_WIDTH:
        return True
    x = int(blob["x"])
    y = int(blob["y"])
    if width < _MAX_SCRATCH_WIDTH and blob["length"] > _MIN_SCRATCH_ASPECT_RATIO * blob["width"]:
        excess = image[y, x] - background.light_level * background.bands[y >> background.band_shift, :3, x]
        return bool(excess.min() > 0 and np.linalg.norm(excess) < _MAX_SCRATCH_CONTRAST)
    if area < _MAX_FLAKE_AREA and background.shadow_tolerance and image.shape[2] == 3:
        blue, green, red, _ = cv2.mean(image[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3])
        return compute_shadow_tolerance(blue, green, red) > 0
    return False
