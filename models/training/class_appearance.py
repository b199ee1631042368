"""Measuring what each class looks like in the training images, as the reference of the photometric correction."""

from collections.abc import Sequence

import cv2
import numpy as np

from seedline.models.adaptation.appearance import measure_appearance
from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.model_file import APPEARANCE_DTYPE
from seedline.models.segmentation.cutouts import SeedCutout

_MAX_SEEDS_PER_CLASS = 500
_FILL_FRACTION = 0.85  # as when a crop without a scale is extracted


def measure_class_appearance(
    cutouts: Sequence[SeedCutout], labels: Array, class_count: int, crop: CropFormat, photo_mm_per_px: float | None
) -> Array | None:
    """Return the table for `Model.appearance`, or None if a class has no seed that is large enough to measure."""
    table = np.zeros(class_count, APPEARANCE_DTYPE)
    for label in range(class_count):
        indices = np.flatnonzero(labels == label)
        if not len(indices):
            return None
        indices = indices[:: -(-len(indices) // _MAX_SEEDS_PER_CLASS)]
        crops = np.array([_resample_cutout(cutouts[index], crop, photo_mm_per_px) for index in indices.tolist()])
        grey_crops = crops.copy()
        grey_crops[..., :3] = (crops[..., :3] @ np.array([0.114, 0.587, 0.299], np.float32)).round()[..., None]
        for mode, mode_crops in (("colour", crops), ("grey", grey_crops)):
            features = measure_appearance(mode_crops)
            if np.isnan(features).all():
                return None
            table[mode][label] = np.nanmedian(features, axis=0)
    return table


def _resample_cutout(cutout: SeedCutout, crop: CropFormat, photo_mm_per_px: float | None) -> Array:
    """Return `cutout` at the scale of `crop`, in its center."""
    if crop.mm_per_px and photo_mm_per_px:
        zoom = photo_mm_per_px / crop.mm_per_px
    else:
        zoom = _FILL_FRACTION * min(crop.length_px / cutout.length_px, crop.width_px / cutout.width_px)
    size = [max(round(side_px * zoom * cutout.step_px), 1) for side_px in cutout.pixels.shape[1::-1]]
    pixels = cv2.resize(cutout.pixels, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)
    shift = np.array([[1, 0, (crop.length_px - size[0]) // 2], [0, 1, (crop.width_px - size[1]) // 2]], float)
    return cv2.warpAffine(pixels, shift, (crop.length_px, crop.width_px), flags=cv2.INTER_NEAREST)
