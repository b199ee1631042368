"""Segmenting a still image, for which neither the empty background nor the seed size is given.

The background is estimated on a grid of cells, each sampled from one pixel of the image. Grids have the channel axis
first, because NumPy is much faster with that layout.
"""

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.segmentation.background import BackgroundModel, build_grid_background, build_uniform_background
from seedline.models.segmentation.segmenter import SegmentationResult, Segmenter, compute_typical_area

DEBRIS_AREA_FRACTION = 0.12  # of a typical seed's area; a smaller object is debris
_MIN_DUST_AREA_PX = 40
_MIN_BORDER_AREA_FRACTION = 0.6  # a smaller object at the border is part of a seed outside the image

_MAX_GRID_CELLS = 128  # along the longer side, unless the seeds are small and crowded
_MAX_GRID_REFINEMENTS = 3
_MIN_SMOOTH_FRACTION = 0.25
_MIN_WIDE_IMAGE_PX = 400  # a smaller image may be a tight crop, whose seed touches its border
_BLUR_WINDOWS = (41, 21, 11, 7, 5, 3, 3)  # in cells, over which the illumination is averaged in successive passes
_MIN_EDGE_LEVEL = 10  # in gray levels, between neighboring cells
_MIN_FOREGROUND_DISTANCE = 12  # in gray levels, from the background
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def segment_still_image(image: ImageArray) -> SegmentationResult:
    """Find the seeds of `image` in row-major order, without debris and without seeds that the border cuts off."""
    height, width = image.shape[:2]
    dust_area_px = max(_MIN_DUST_AREA_PX, height * width / 50_000)
    segmentation = Segmenter(height, width).segment_image(image, estimate_still_background(image), dust_area_px)
    blobs = segmentation.blobs
    if not len(blobs) or (len(blobs) == 1 and _is_centered(blobs[0], width, height)):
        return segmentation
    at_left_or_right = (blobs["left"] == 0) | (blobs["right"] == width)
    at_top_or_bottom = (blobs["top"] == 0) | (blobs["bottom"] == height)
    # The one seed of a tight crop touches the border. Anything else that does is often a shadow or the table.
    is_reliable = ~(at_left_or_right | at_top_or_bottom) | _is_centered(blobs, width, height)
    typical_area_px = compute_typical_area(blobs["area"][is_reliable] if is_reliable.any() else blobs["area"])
    relative_areas = blobs["area"] / typical_area_px
    is_border_seed = (
        (relative_areas >= _MIN_BORDER_AREA_FRACTION) & (relative_areas < 2) & (at_left_or_right != at_top_or_bottom)
    )
    blobs = blobs[np.where(is_reliable, relative_areas >= DEBRIS_AREA_FRACTION, is_border_seed)]
    return segmentation._replace(blobs=blobs[np.lexsort((blobs["x"], blobs["y"]))])


def estimate_still_background(image: ImageArray) -> BackgroundModel:
    """Estimate the background of `image`, starting from the color of its border and following the light inward."""
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]).T.astype(np.float32, order="C")
    color = _compute_quantile(border, 0.5)
    median_distance = float(_compute_quantile(_compute_norms(border - color[:, None]), 0.5))
    shift = (max(image.shape[:2]) // _MAX_GRID_CELLS).bit_length()
    coarsest_shift = shift
    is_smooth: Array = np.zeros((1, 1), bool)
    if min(image.shape[:2]) >= _MIN_WIDE_IMAGE_PX:
        shift, is_smooth = _find_smooth_background(image, border, coarsest_shift)
    cells = _sample_cells(image, shift)
    residuals = cells - color[:, None, None]
    distances = _compute_norms(residuals)
    is_background = is_smooth | (distances <= max(3 * median_distance, _MIN_FOREGROUND_DISTANCE))
    if np.count_nonzero(is_background) <= distances.size / 2:  # too little background to estimate uneven light from
        return build_uniform_background(color, image.shape[1], _estimate_noise(distances, median_distance) / 1.5)
    for window in _BLUR_WINDOWS:
        is_background = is_smooth | (distances <= max(4 * median_distance, _MIN_FOREGROUND_DISTANCE))
        mask = cv2.erode(is_background.astype(np.float32), _NEIGHBORHOOD)
        size = ((window << (coarsest_shift - shift)) | 1,) * 2
        weights = cv2.blur(mask, size) + 0.02
        for channel in residuals:
            channel -= cv2.blur(channel * mask, size) / weights  # noqa: PLW2901
        distances = _compute_norms(residuals)
        median_distance = float(_compute_quantile(distances.ravel(), 0.5))
    background = cells - residuals
    colors = np.moveaxis(background.clip(0, 255).round(), 0, 2)
    noise = _estimate_noise(distances, median_distance)
    return build_grid_background(colors, background.mean(axis=0), (shift, shift), image.shape[1], noise)


def _is_centered(blobs: Array, width: int, height: int) -> Array:
    return np.asarray((abs(blobs["x"] / width - 0.5) < 0.25) & (abs(blobs["y"] / height - 0.5) < 0.25))


def _find_smooth_background(image: ImageArray, border: Array, coarsest_shift: int) -> tuple[int, Array]:
    """Return the log2 of the cell size, and a mask of the cells that the border reaches without crossing an edge.

    The border shows how much the background changes from cell to cell. If most cells change far more, they are so
    large that seed edges cross them, and the cell size is halved.
    """
    for shift in range(coarsest_shift, max(coarsest_shift - _MAX_GRID_REFINEMENTS, 0) - 1, -1):
        border_gradient = _compute_quantile(np.abs(border[:, 1 << shift :] - border[:, : -1 << shift]).max(axis=0), 0.5)
        blurred = (cv2.blur(channel, (2, 2)) for channel in _sample_cells(image, shift))
        gradients = np.max(
            [cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, _NEIGHBORHOOD) for channel in blurred], axis=0
        )
        max_gradient = max(3 * float(border_gradient), _MIN_EDGE_LEVEL)
        if np.mean(gradients <= max_gradient) >= _MIN_SMOOTH_FRACTION:
            break
    median_gradient = float(_compute_quantile(gradients.ravel(), 0.5))
    is_flat = gradients < max(2.5 * min(median_gradient, max_gradient), _MIN_EDGE_LEVEL)
    regions = cv2.connectedComponents(is_flat.view(np.uint8), connectivity=4)[1]
    border_labels = np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]]).astype(int)
    background_labels = np.flatnonzero(np.bincount(border_labels)[1:] > 0.3 * len(border_labels)) + 1
    return shift, np.isin(regions, background_labels)


def _estimate_noise(distances: Array, median_distance: float) -> float:
    """Return a noise level that also covers stains and shadows, which are faint relative to the image's seeds."""
    return max(median_distance, min(float(_compute_quantile(distances.ravel(), 0.998)) / 16, 8))


def _sample_cells(image: ImageArray, shift: int) -> Array:
    return image[:: 1 << shift, :: 1 << shift].transpose(2, 0, 1).astype(np.float32, order="C")


def _compute_norms(colors: Array) -> Array:
    return np.asarray(np.sqrt(np.square(colors).sum(axis=0)))


def _compute_quantile(values: Array, fraction: float) -> Array:
    """Return a quantile along the last axis. `np.quantile` takes longer than decoding a small image."""
    rank = int(fraction * values.shape[-1])
    return np.partition(values, rank)[..., rank]
