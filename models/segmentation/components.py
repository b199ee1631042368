"""Measurements on one connected component of the foreground, from which `mark_removal.py` decides what it is."""

import math
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit_inline, jit_no_refcount, to_int64
from seedline.models.segmentation.background import UNITY_GAIN, BackgroundModel
from seedline.models.segmentation.blobs import get_contrast
from seedline.models.segmentation.pixel_features import (
    OUTER_RADIUS,
    PLATEAU_RADIUS,
    compute_residual_parameters,
    is_clearly_chromatic,
    is_step_edge,
    measure_chroma_residuals,
)

_MIN_CHROMA_BELT_LEVEL = 70  # the norm of the belt's color; a darker belt has no measurable hue
_SEED_SIZE_PER_SPACING_PX = 45.0  # edges are sampled at a wider spacing in larger seeds
_MAX_COMPACT_ELONGATION = 12.0  # the squared diagonal of the bounding box, divided by the area
_SHADE_SAMPLE_RUN_COUNT = 16
_SHADE_SAMPLE_INSET_PX = 2  # from the end of a run
_EDGE_SAMPLE_RUN_COUNT = 16


class ComponentSummary(NamedTuple):
    """The size, extent and background of one component. `right` and `bottom` are exclusive."""

    area_px: int
    left: int
    top: int
    right: int
    bottom: int
    is_compact: bool  # False for a line, with or without seeds on it
    belt_level: float  # the norm of the belt's color, on the scale of a contrast
    has_chroma: bool  # whether the chroma residual can be measured
    spacing_px: int  # between the samples of an edge


@jit_inline
def locate_run(runs: Array, run: int, pitch: int) -> tuple[int, int, int]:
    """Return the row of a run, its first column, and the column after its last."""
    y, left = divmod(np.uint32(runs[run, 0]), np.uint32(pitch))
    return to_int64(y), to_int64(left), to_int64(left) + runs[run, 1] - runs[run, 0]


@jit_no_refcount
def summarize_component(
    background: BackgroundModel, pitch: int, runs: Array, component: Array, is_color: bool, seed_area_px: float
) -> ComponentSummary:
    """Describe the component that consists of the `runs` with the indices `component`."""
    area_px = 0
    top, left, right = locate_run(runs, component[0], pitch)
    bottom = top
    for run in component:
        y, start, end = locate_run(runs, run, pitch)
        area_px += end - start
        left = min(left, start)
        right = max(right, end)
        top = min(top, y)
        bottom = max(bottom, y + 1)
    belt = background.bands[((top + bottom) // 2) >> background.band_shift, :, (left + right) // 2]
    belt_norm = math.sqrt(float(belt[0]) ** 2 + float(belt[1]) ** 2 + float(belt[2]) ** 2)
    has_chroma = is_color and belt_norm > _MIN_CHROMA_BELT_LEVEL
    spacing_px = max(1, int(math.sqrt(min(area_px, seed_area_px)) / _SEED_SIZE_PER_SPACING_PX))
    is_compact = (right - left) ** 2 + (bottom - top) ** 2 < _MAX_COMPACT_ELONGATION * area_px
    belt_level = belt_norm * belt[3] / UNITY_GAIN
    return ComponentSummary(area_px, left, top, right, bottom, is_compact, belt_level, has_chroma, spacing_px)


@jit_no_refcount
def exceeds_contrast(label_image: Array, runs: Array, component: Array, max_contrast: float) -> bool:
    """Return whether any pixel of the component has more than `max_contrast`."""
    contrasts = label_image.reshape(-1)
    for run in component:
        for index in range(runs[run, 0], runs[run, 1]):
            if contrasts[np.uintp(index)] > max_contrast:
                return True
    return False


@jit_no_refcount
def measure_shade_fraction(
    image: ImageArray, background: BackgroundModel, label_image: Array, runs: Array, component: Array, residuals: Array
) -> float:
    """Return the fraction of samples just inside the contour that have no chroma residual."""
    parameters = compute_residual_parameters(background)
    lines = image.reshape(len(image), -1)
    sample_count = 0
    shade_count = 0
    stride = len(component) // _SHADE_SAMPLE_RUN_COUNT | 1
    for run in component[stride // 2 :: stride]:
        y, start, end = locate_run(runs, run, label_image.shape[1])
        band = background.bands[y >> background.band_shift]
        inset_px = min(_SHADE_SAMPLE_INSET_PX, (end - start) // 2)
        for x in (start + inset_px, end - 1 - inset_px):
            sample_count += 1
            if not is_clearly_chromatic(lines[y], band, x, label_image[y, x], parameters):
                measure_chroma_residuals(lines[y], band, label_image[y], x, x + 1, parameters, residuals[y])
                shade_count += residuals[y, x] == 0
    return shade_count / sample_count


@jit_no_refcount
def measure_sharp_fraction(
    image: ImageArray, pitch: int, runs: Array, component: Array, spacing_px: int, min_step_level: float
) -> float:
    """Return the fraction of sampled run ends that lie at a sharp edge, or 1 if all are at the image's border."""
    margin_px = OUTER_RADIUS * spacing_px
    sample_count = 0
    sharp_count = 0
    for run in component[:: len(component) // _EDGE_SAMPLE_RUN_COUNT | 1]:
        y, start, end = locate_run(runs, run, pitch)
        for end_x, dx in ((start, spacing_px), (end - 1, -spacing_px)):
            if not margin_px <= end_x < image.shape[1] - margin_px:
                continue
            sample_count += 1
            for index in range(9):  # three positions along the run, and three directions at each
                x = end_x + index // 3 * dx
                dy = (index % 3 - 1) * spacing_px
                if start <= x < end and is_step_edge(image, y, x, dy, 0 if dy else dx, min_step_level):
                    # Across a thin line, the plateau would lie on the belt on the other side of the edge.
                    sharp_count += dy == 0 or end - start > PLATEAU_RADIUS * spacing_px
                    break
    return sharp_count / sample_count if sample_count else 1.0


@jit_no_refcount
def fill_residuals(
    image: ImageArray, background: BackgroundModel, label_image: Array, runs: Array, component: Array, residuals: Array
) -> int:
    """Store the chroma residual of each of the component's pixels in `residuals`. Return how many are not 0."""
    count = 0
    parameters = compute_residual_parameters(background)
    lines = image.reshape(len(image), -1)
    for run in component:
        y, start, end = locate_run(runs, run, label_image.shape[1])
        band = background.bands[y >> background.band_shift]
        measure_chroma_residuals(lines[y], band, label_image[y], start, end, parameters, residuals[y])
        row = residuals[y, start:end]
        for x in range(len(row)):
            count += row[x] > 0
    return count


@jit_no_refcount
def find_achromatic_edges(
    image: ImageArray,
    label_image: Array,
    runs: Array,
    component: Array,
    spacing_px: int,
    min_step_level: float,
    planes: Array,
) -> int:
    """Count the component's pixels on a sharp edge that has no chroma residual on either side, in every second row.

    `planes[0]` holds the residuals. `planes[1]` receives the contrast halfway up the edge for the counted pixels, and 0
    for the component's others.
    """
    pitch = label_image.shape[1]
    contrasts = label_image.reshape(-1)
    flat_residuals = planes[0].reshape(-1)
    edge_levels = planes[1]
    min_rise = int(min_step_level / 3)
    count = 0
    for run in component:
        y, start, end = locate_run(runs, run, pitch)
        edge_levels[y, start:end] = 0
        if y % 2 or not PLATEAU_RADIUS * spacing_px <= y < len(label_image) - PLATEAU_RADIUS * spacing_px - 1:
            continue
        for x in range(start, end):
            index = y * pitch + x
            if flat_residuals[np.uintp(index)]:
                continue
            for dy, dx in ((0, spacing_px), (spacing_px, 0)):
                stride = dy * pitch + dx
                rise = _read_contrast(contrasts, index + stride) - _read_contrast(contrasts, index - stride)
                sign = 1 if rise > 0 else -1
                inner = _read_contrast(contrasts, index + sign * OUTER_RADIUS * stride)
                outer = _read_contrast(contrasts, index - sign * OUTER_RADIUS * stride)
                if abs(rise) < max(min_rise, (inner - outer) // 2) or inner <= outer:
                    continue
                is_achromatic = True
                for radius in (-OUTER_RADIUS, -1, 1, OUTER_RADIUS, PLATEAU_RADIUS):
                    sample = index + sign * radius * stride
                    is_achromatic &= _read_contrast(contrasts, sample) * flat_residuals[np.uintp(sample)] == 0
                if is_achromatic and is_step_edge(image, y, x, sign * dy, sign * dx, min_step_level):
                    edge_levels[y, x] = (inner + outer + 1) // 2
                    count += 1
                    break
    return count


@jit_inline
def _read_contrast(contrasts: Array, index: int) -> int:
    return get_contrast(contrasts[np.uintp(index)])
