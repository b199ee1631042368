"""Detection of the seeds in a speckle frame, and estimation of the speckle size.

Detection uses a Gaussian filter, Canny edges, contours and minimum-area rectangles.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.segmentation.splitting import split_touching_seeds

MIN_SEED_CONTRAST = 2.0  # the minimum ratio of a seed's brightness to the tray's
_OUTLINE_LEVEL = 0.4  # the outline's level, as a fraction of the range from the tray's level to the seeds'
# Relative to the typical seed level.
_MIN_BRIGHT_SEED_RATIO = 0.7
_MIN_DARK_SEED_RATIO = 0.2  # anything darker is a reflection
_MIN_SOLIDITY = 0.75
_MAX_MAP_LENGTH_PX = 224  # the largest network input
_MAX_SEED_COUNT = 2000
# Speckle size estimation.
_MAX_LAG_PX = 16
_SHADING_WINDOW_PX = 49
_MAX_LINE_COUNT = 128


def estimate_speckle_size_px(image: Array) -> float:
    """Return the speckle size: the full width at half maximum of the image's autocovariance.

    It is averaged over rows and columns, after the shading has been divided out.
    """
    levels = image.astype(np.float32)
    lines = [oriented[:: -(-len(oriented) // _MAX_LINE_COUNT)] for oriented in (levels, levels.T)]
    return float(np.mean([_estimate_autocovariance_width_px(np.ascontiguousarray(oriented)) for oriented in lines]))


def _estimate_autocovariance_width_px(lines: Array) -> float:
    """Return the autocovariance width along `lines`, estimated from their variogram.

    A seed's outline is a step in each line, which has little effect on the differences between nearby pixels.
    """
    shading = cv2.blur(lines, (_SHADING_WINDOW_PX, 1)) + 1
    lags = np.arange(min(_MAX_LAG_PX, lines.shape[1] - 1) + 1)
    variogram = np.array(
        [np.mean(((lines[:, lag:] - lines[:, : -lag or None]) / shading[:, lag:]) ** 2) for lag in lags]
    )
    # The variogram is twice the variance minus twice the autocovariance. It reaches a plateau at one speckle size.
    plateau_lags = np.flatnonzero(np.diff(variogram) <= 0.25 * np.maximum.accumulate(np.diff(variogram)))
    rise = variogram[: plateau_lags[0] + 2] if len(plateau_lags) else variogram
    return 2 * float(np.interp(rise.max() / 2, np.maximum.accumulate(rise), lags[: len(rise)])) if rise.any() else 0.0


@dataclass(frozen=True)
class SeedRegion:
    """The convex outline of one detected seed."""

    hull: Array  # (x, y) vertices. Dark speckles indent a contour, but seeds are nearly convex
    is_clump: bool  # several seeds that could not be split
    touches_border: bool  # it may extend beyond the image

    @cached_property
    def box(self) -> tuple[slice, slice]:
        """The row and column slices of the bounding box."""
        left, top, width, height = cv2.boundingRect(self.hull)
        return slice(top, top + height), slice(left, left + width)

    @cached_property
    def mask(self) -> Array:
        """The boolean mask of the region within `box`."""
        rows, columns = self.box
        blank = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.uint8)
        return cv2.fillConvexPoly(blank, self.hull - (columns.start, rows.start), (1,)).astype(bool)

    @cached_property
    def area_px(self) -> int:
        """The number of pixels in `mask`."""
        return int(np.count_nonzero(self.mask))

    @cached_property
    def centre(self) -> tuple[float, float]:
        """The centroid, as (x, y)."""
        moments = cv2.moments(self.hull)
        return moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]

    @cached_property
    def rectangle(self) -> tuple[tuple[float, float], tuple[float, float], float]:
        """The minimum-area rectangle: its centre, its (length, width), and the angle of its long side in degrees."""
        (x, y), (length, width), degrees = cv2.minAreaRect(self.hull)
        if length < width:
            length, width = width, length
            degrees += 90
        return (x, y), (length + 1, width + 1), degrees % 180

    def build_aligned_map(self, values: Array) -> Array:
        """Return `values`, one per pixel of `mask`, as a median-filtered image cropped to `rectangle`.

        The image is rotated so that the long side is horizontal.
        """
        plane = np.zeros(self.mask.shape, np.float32)
        plane[self.mask] = values
        (x, y), (length, width), degrees = self.rectangle
        centre = (x - self.box[1].start, y - self.box[0].start)
        size = (math.ceil(length), math.ceil(width))
        transform = cv2.getRotationMatrix2D(centre, degrees, 1)
        transform[:, 2] += (np.array(size) - 1) / 2 - centre
        aligned = cv2.warpAffine(apply_median_filter(plane), transform, size)
        if length > _MAX_MAP_LENGTH_PX:
            size = _MAX_MAP_LENGTH_PX, math.ceil(width * _MAX_MAP_LENGTH_PX / length)
            aligned = cv2.resize(aligned, size, interpolation=cv2.INTER_AREA)
        return aligned


def apply_median_filter(values: Array) -> Array:
    """Return `values` after a 3x3 median filter, as float32."""
    return cv2.medianBlur(values.astype(np.float32, copy=False), 3)


def estimate_blur_px(image: Array) -> float:
    """Return the standard deviation of a Gaussian filter that removes the speckle from `image`."""
    return max(2.0, estimate_speckle_size_px(image))


def find_regions(image: Array, blur_px: float, typical_area_px: float | None = None) -> list[SeedRegion]:
    """Return the regions of bright seeds on a darker tray, in row-major order.

    Touching seeds are split where possible. `typical_area_px` defaults to the median area of the bright contours.
    """
    levels = image.astype(np.float32)
    tray_level, seed_level = _estimate_tray_and_seed_levels(levels, blur_px)
    contours = _find_contours(levels, blur_px, tray_level, seed_level)
    if not 0 < len(contours) <= _MAX_SEED_COUNT:
        return []
    is_bright = [_compute_mean_level(levels, contour) >= _MIN_BRIGHT_SEED_RATIO * seed_level for contour in contours]
    bright = list(itertools.compress(contours, is_bright)) or contours
    typical_area_px = typical_area_px or float(np.median([cv2.contourArea(contour) for contour in bright]))
    # A dark seed among bright ones is missed or fragmented, so erase the bright ones and search again.
    for thickness in (cv2.FILLED, round(4 * blur_px)):
        cv2.drawContours(levels, bright, -1, (tray_level,), thickness)
    if (dark_level := _estimate_tray_and_seed_levels(levels, blur_px)[1]) >= _MIN_DARK_SEED_RATIO * seed_level:
        dark = [
            candidate
            for candidate in _find_contours(levels, blur_px, tray_level, dark_level)
            if _is_dark_seed(candidate, typical_area_px, bright)
        ]
        contours = dark + [
            candidate
            for candidate in contours
            if not any(_contains_centroid(dark_contour, candidate) for dark_contour in dark)
        ]
    regions = []
    for contour in contours:
        mask, corner = _fill_contour(contour)
        for piece in split_touching_seeds(mask, typical_area_px, _compute_min_area_px(blur_px)):
            hull = cv2.convexHull((piece.contour + np.array(corner)).astype(np.int32))[:, 0]
            touches_border = bool(hull.min() == 0 or (hull.max(axis=0) + 1 == image.shape[::-1]).any())
            regions.append(SeedRegion(hull, piece.is_clump, touches_border))
    return _sort_row_major(regions, math.sqrt(typical_area_px))


def _find_contours(levels: Array, blur_px: float, tray_level: float, seed_level: float) -> list[Array]:
    if seed_level <= MIN_SEED_CONTRAST * max(tray_level, 1):  # at a level below 1, noise alone has that contrast
        return []
    # Clipping at both levels preserves the outlines for Canny, and removes most speckle on either side of them.
    smooth = cv2.GaussianBlur(levels, (0, 0), blur_px)
    clipped = cv2.convertScaleAbs(
        cv2.max(smooth - tray_level, 0.0), alpha=128 / (_OUTLINE_LEVEL * (seed_level - tray_level))
    )
    edges = cv2.Canny(clipped, 300 / blur_px, 700 / blur_px, L2gradient=True)
    # The threshold closes the gaps that a dim rim leaves in the edges. Opening removes edges that enclose nothing.
    mask = cv2.morphologyEx(((edges > 0) | (clipped >= 128)).astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [contour for contour in contours if cv2.contourArea(contour) >= _compute_min_area_px(blur_px)]


def _compute_min_area_px(blur_px: float) -> float:
    return (5 * blur_px) ** 2


def _fill_contour(contour: Array) -> tuple[Array, tuple[int, int]]:
    """Return the mask of `contour`, and the (x, y) of the mask's top-left corner."""
    left, top, width, height = cv2.boundingRect(contour)
    return cv2.fillPoly(np.zeros((height, width), np.uint8), [contour], (1,), offset=(-left, -top)), (left, top)


def _compute_mean_level(levels: Array, contour: Array) -> float:
    mask, (left, top) = _fill_contour(contour)
    return cv2.mean(levels[top : top + mask.shape[0], left : left + mask.shape[1]], mask)[0]


def _is_dark_seed(contour: Array, typical_area_px: float, bright: list[Array]) -> bool:
    """Return whether `contour` is a seed, and not a bright seed's halo or the centre of the beam."""
    area_px = cv2.contourArea(contour)
    return (
        typical_area_px / 3 < area_px < 3 * typical_area_px
        and area_px > _MIN_SOLIDITY * cv2.contourArea(cv2.convexHull(contour))
        and not any(_contains_centroid(contour, other) for other in bright)
    )


def _contains_centroid(contour: Array, other: Array) -> bool:
    return cv2.pointPolygonTest(contour, other.mean(axis=(0, 1)).tolist(), False) >= 0


def _estimate_tray_and_seed_levels(levels: Array, blur_px: float) -> tuple[float, float]:
    """Return the grey levels of the tray and of the seeds, regardless of how much area each covers."""
    blocks = tuple(max(round(side / (4 * blur_px)), 1) for side in levels.shape[::-1])
    coarse = cv2.resize(levels, (blocks[0], blocks[1]), interpolation=cv2.INTER_AREA)
    darkest = np.percentile(coarse, 5)
    seed_level = np.median(coarse[coarse >= darkest + (coarse.max() - darkest) / 3])
    return float(np.median(coarse[coarse <= darkest + (seed_level - darkest) / 3])), float(seed_level)


def _sort_row_major(regions: list[SeedRegion], size_px: float) -> list[SeedRegion]:
    regions = sorted(regions, key=lambda region: region.centre[1])
    y_values = [region.centre[1] for region in regions]
    row_indices = np.cumsum(np.diff(y_values, prepend=y_values[:1]) > size_px / 2)
    return [regions[index] for index in np.lexsort(np.array([[region.centre[0] for region in regions], row_indices]))]
