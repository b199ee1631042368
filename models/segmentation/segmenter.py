"""Segmenting an image into one blob for each seed, without shadows and the marks of the belt."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit, jit_inline
from seedline.models.segmentation.achromatic_objects import analyze_component
from seedline.models.segmentation.background import BackgroundModel
from seedline.models.segmentation.blobs import (
    BLOB_DTYPE,
    DISCARDED_LABEL,
    FIRST_LABEL,
    SHADE_LABEL,
    label_blobs,
    set_ellipse_axes,
)
from seedline.models.segmentation.components import ComponentSummary
from seedline.models.segmentation.debris import discard_debris
from seedline.models.segmentation.foreground import MIN_CONTRAST, measure_contrast, update_bitmap
from seedline.models.segmentation.mark_removal import copy_component, remove_marks
from seedline.models.segmentation.run_length import compute_row_pitch, encode_runs
from seedline.models.segmentation.splitting import split_touching_seeds

MAX_BLOB_COUNT = 20_000


class SegmentationResult(NamedTuple):
    """The blobs of one image. `label_image` is the segmenter's buffer, and is valid only until its next call."""

    image: ImageArray
    background: BackgroundModel
    label_image: Array
    blobs: Array  # of BLOB_DTYPE

    @property
    def labels(self) -> Array:
        """Each pixel's label, or 0 on the background."""
        label_image = self.label_image[:, : self.image.shape[1]]
        return np.where(label_image < FIRST_LABEL, 0, label_image)


class Segmenter:
    """Segments images of one size, with buffers that are allocated once."""

    def __init__(self, height: int, width: int) -> None:
        pitch = compute_row_pitch(width)
        self._size = height, width
        self._label_image = np.zeros((height, pitch), np.uint16)
        self._planes = np.zeros((2, height, pitch), np.uint8)
        self._bitmap = np.empty((height, pitch // 8), np.uint8)
        self._edge_buffer = np.empty(self._label_image.size, np.int32)
        self._blobs = np.empty(MAX_BLOB_COUNT, BLOB_DTYPE)

    def segment_image(
        self, image: ImageArray, background: BackgroundModel, dust_area_px: float, typical_area_px: float | None = None
    ) -> SegmentationResult:
        """Find the objects that are larger than `dust_area_px`, and split those that touch.

        `typical_area_px`, the area of one seed, guides the splitting. If it is None, it is estimated from the image.
        """
        # The kernels do no bounds checking.
        rows, columns = self._size
        assert image.shape[:2] == (rows, columns)
        assert background.bands.shape[2] == columns
        assert background.flat_field.shape == background.bands.shape[::2]
        assert len(background.bands) << background.band_shift >= rows
        image = np.ascontiguousarray(image).view()
        image.flags.writeable = False  # like a memory-mapped recording, so that one compiled signature serves both
        count = self._label_objects(image, background, float(dust_area_px), float(typical_area_px or image.size))
        blobs = discard_debris(image, background, self._blobs[:count], dust_area_px)
        blobs = self._split_blobs(blobs, FIRST_LABEL + count, typical_area_px, dust_area_px)
        return SegmentationResult(image, background, self._label_image, blobs)

    def _label_objects(
        self, image: ImageArray, background: BackgroundModel, dust_area_px: float, seed_area_px: float
    ) -> int:
        """Fill the label image and the blob table, without the belt's marks. Return the number of blobs."""
        label_image = self._label_image
        buffers = label_image, self._bitmap, self._edge_buffer, self._blobs
        count, runs, deferred = _find_blobs(image, background, dust_area_px, seed_area_px, self._planes, *buffers)
        if not deferred:
            return count
        for summary, component in deferred:
            patches = copy_component(label_image, runs, component, summary, self._planes)
            patch = label_image[summary.top : summary.bottom, summary.left : summary.right]
            np.copyto(patch, analyze_component(patches, summary, dust_area_px), where=patches[0] > 0)
        return _label_remaining_blobs(background, dust_area_px, *buffers)

    def _split_blobs(self, blobs: Array, next_label: int, typical_area_px: float | None, dust_area_px: float) -> Array:
        """Analyze the contours of the few blobs that are not clearly one seed, and replace them by their parts."""
        areas = blobs["area"]
        is_elliptical = areas > 0.965 * math.pi / 4 * blobs["length"] * blobs["width"]
        if typical_area_px is None:  # in a crowded image, the single seeds give the size, if there are enough
            has_single_seeds = is_elliptical.sum() >= 10 and areas[is_elliptical].sum() > 0.1 * areas.sum()
            reference_areas = areas[is_elliptical] if has_single_seeds else areas
            typical_area_px = compute_typical_area(reference_areas) if len(areas) else 0
        is_ambiguous = (
            blobs["hollow"] | (areas > 1.5 * typical_area_px) | (~is_elliptical & (areas > 0.9 * typical_area_px))
        )
        if not np.count_nonzero(is_ambiguous):
            return blobs
        tables = [blobs.compress(~is_ambiguous)]
        for blob in blobs.compress(is_ambiguous):
            label, left, top, right, bottom = (int(blob[name]) for name in ("label", "left", "top", "right", "bottom"))
            patch = self._label_image[top:bottom, left:right]
            mask = patch == label
            patch[mask] = DISCARDED_LABEL
            for region in split_touching_seeds(mask.view(np.uint8), typical_area_px, dust_area_px):
                region_mask = cv2.fillPoly(np.zeros(patch.shape, np.uint8), [region.contour], (1,))
                patch[region_mask.view(bool)] = next_label
                part = _measure_mask(region_mask, left, top)
                part["label"] = next_label
                part["touching"] = region.is_touching
                part["clump"] = region.is_clump
                tables.append(part)
                next_label = min(next_label + 1, SHADE_LABEL - 1)
        return np.concatenate(tables, dtype=BLOB_DTYPE)


def compute_typical_area(areas: Array) -> float:
    """Return the area-weighted median of `areas`, which many small pieces of debris barely affect."""
    sorted_areas = np.sort(areas)
    cumulative_areas = np.cumsum(sorted_areas)
    return float(sorted_areas[np.searchsorted(cumulative_areas, cumulative_areas[-1] / 2)])


@jit
def _find_blobs(
    image: ImageArray,
    background: BackgroundModel,
    dust_area_px: float,
    seed_area_px: float,
    planes: Array,
    label_image: Array,
    bitmap: Array,
    edge_buffer: Array,
    blobs: Array,
) -> tuple[int, Array, list[tuple[ComponentSummary, Array]]]:
    """Fill `blobs`. Return their count, the foreground's runs, and the components that `remove_marks` deferred.

    Normally all pixel work is in this one call, so the GIL stays released throughout. If any component is
    deferred, nothing is labeled yet.
    """
    measure_contrast(image, background, label_image, bitmap)
    runs = encode_runs(bitmap, edge_buffer)
    has_changed, deferred = remove_marks(image, background, label_image, runs, dust_area_px, seed_area_px, planes)
    if len(deferred):
        count = 0
    elif has_changed:
        count = _label_remaining_blobs(background, dust_area_px, label_image, bitmap, edge_buffer, blobs)
    else:
        count = label_blobs(label_image, runs, _compute_min_peak(background), dust_area_px, blobs)
    return count, runs, deferred


@jit
def _label_remaining_blobs(
    background: BackgroundModel,
    dust_area_px: float,
    label_image: Array,
    bitmap: Array,
    edge_buffer: Array,
    blobs: Array,
) -> int:
    """Fill `blobs` from the foreground that is not labeled as shade, and return their count."""
    update_bitmap(label_image, bitmap)
    runs = encode_runs(bitmap, edge_buffer)
    return label_blobs(label_image, runs, _compute_min_peak(background), dust_area_px, blobs)


@jit_inline
def _compute_min_peak(background: BackgroundModel) -> float:
    return 1.5 * max(MIN_CONTRAST, background.noise_threshold)


def _measure_mask(mask: Array, left: int, top: int) -> Array:
    """Return a one-row blob table for `mask`, whose corner is at (`left`, `top`) in the image."""
    moments = cv2.moments(mask, binaryImage=True)
    area = moments["m00"]
    x, y, width, height = cv2.boundingRect(mask)
    blob = np.zeros(1, BLOB_DTYPE)
    blob["x"] = left + moments["m10"] / area + 0.5
    blob["y"] = top + moments["m01"] / area + 0.5
    blob["area"] = area
    blob["left"] = left + x
    blob["top"] = top + y
    blob["right"] = left + x + width
    blob["bottom"] = top + y + height
    set_ellipse_axes(blob, moments["mu20"] / area + 1 / 12, moments["mu11"] / area, moments["mu02"] / area + 1 / 12)
    return blob
