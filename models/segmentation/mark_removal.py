"""Removing shadows, stains, scratches, glare and the belt's joint from the contrast image, before blobs are labeled.

Each connected component is sampled along its contour. Most are seeds with nothing attached, and stay unchanged. In the
others, only the pixels with a chroma residual keep a contrast. Those that also have sharp edges without a residual may
contain an object of the belt's hue, and are left to `achromatic_objects.py`.
"""

import math

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit, jit_no_refcount
from seedline.models.segmentation.background import BackgroundModel
from seedline.models.segmentation.blobs import SHADE_LABEL
from seedline.models.segmentation.components import (
    ComponentSummary,
    exceeds_contrast,
    fill_residuals,
    find_achromatic_edges,
    locate_run,
    measure_shade_fraction,
    measure_sharp_fraction,
    summarize_component,
)
from seedline.models.segmentation.pixel_features import compute_min_step_level
from seedline.models.segmentation.run_length import collect_component, link_runs

# These four are fractions of a component's contour.
_MAX_CLEAN_SHADE_FRACTION = 0.05
_MIN_CLEAN_SHARP_FRACTION = 0.88
_MIN_BLURRED_SHARP_FRACTION = 0.4  # at twice the sample spacing
_MAX_MARK_SHARP_FRACTION = 0.15
_MAX_MARK_CONTRAST_FRACTION = 0.27  # of the belt's level; a component with more contrast is never discarded as soft
_MIN_MARK_REFERENCE_LEVEL = 200.0  # replaces the level of a darker belt in that limit

_KEEP = 0
_DISCARD = 1
_KEEP_CHROMATIC = 2
_DEFER = 3


@jit
def remove_marks(
    image: ImageArray,
    background: BackgroundModel,
    label_image: Array,
    runs: Array,
    dust_area_px: float,
    seed_area_px: float,
    planes: Array,
) -> tuple[bool, list[tuple[ComponentSummary, Array]]]:
    """Replace the contrast of marks in `label_image` by `SHADE_LABEL`. Return whether any changed, and a list.

    The list has the summary and the runs of each component that is deferred to `analyze_component`. Its contrast is
    unchanged, and its chroma residuals and edge levels are in the two `planes`.
    """
    pitch = label_image.shape[1]
    links = link_runs(runs, pitch)
    visited = np.zeros(len(runs), np.bool_)
    members = np.empty(len(runs), np.uint32)
    has_changed = False
    deferred = []
    for run in range(len(runs)):
        if visited[run]:
            continue
        component = members[: collect_component(runs, links, pitch, run, visited, members)]
        summary = summarize_component(background, pitch, runs, component, image.shape[2] == 3, seed_area_px)
        if summary.area_px < dust_area_px:
            continue
        action = _select_action(image, background, label_image, runs, component, summary, dust_area_px, planes)
        if action == _DEFER:
            deferred.append((summary, component.copy()))
        elif action != _KEEP:
            _label_shade(label_image, runs, component, planes[0], action == _KEEP_CHROMATIC)
            has_changed = True
    return has_changed, deferred


@jit_no_refcount
def _select_action(
    image: ImageArray,
    background: BackgroundModel,
    label_image: Array,
    runs: Array,
    component: Array,
    summary: ComponentSummary,
    dust_area_px: float,
    planes: Array,
) -> int:
    """Return what to do with a component, using the cheapest measurements that decide it."""
    pitch = label_image.shape[1]
    residuals = planes[0]
    is_compact = summary.is_compact
    max_mark_contrast = _MAX_MARK_CONTRAST_FRACTION * max(summary.belt_level, _MIN_MARK_REFERENCE_LEVEL)
    is_faint = not exceeds_contrast(label_image, runs, component, max_mark_contrast)
    is_clean = is_compact
    if summary.has_chroma:
        shade_fraction = measure_shade_fraction(image, background, label_image, runs, component, residuals)
        is_clean = shade_fraction < _MAX_CLEAN_SHADE_FRACTION
    if is_clean and not is_faint:
        return _KEEP

    spacing_px = summary.spacing_px
    min_step_level = compute_min_step_level(background, image.shape[2] == 3)
    sharp_fraction = measure_sharp_fraction(image, pitch, runs, component, spacing_px, min_step_level)
    is_soft = is_faint and sharp_fraction < _MAX_MARK_SHARP_FRACTION
    # No seed has the hue of a blue or green belt, so there the color alone decides.
    is_colored_belt = summary.has_chroma and background.shadow_tolerance > 0
    is_outlined = not is_colored_belt and is_compact and sharp_fraction > _MIN_CLEAN_SHARP_FRACTION
    if is_outlined or (is_clean and not is_soft):
        return _KEEP
    if is_soft and is_colored_belt:
        return _DISCARD

    min_edge_count = compute_min_edge_count(dust_area_px)
    if is_soft or not summary.has_chroma:
        for run in component:
            y, start, end = locate_run(runs, run, pitch)
            residuals[y, start:end] = 0  # so that edges of any color are counted
        edge_count = find_achromatic_edges(image, label_image, runs, component, spacing_px, min_step_level, planes)
        if is_faint and edge_count < min_edge_count:
            return _DISCARD
        if not summary.has_chroma:
            return _DEFER
    chromatic_area_px = fill_residuals(image, background, label_image, runs, component, residuals)
    if is_colored_belt:
        return _KEEP_CHROMATIC
    if is_compact and not is_faint and chromatic_area_px < dust_area_px:  # it may be a gray object out of focus
        blurred_fraction = measure_sharp_fraction(image, pitch, runs, component, 2 * spacing_px, min_step_level)
        if blurred_fraction > _MIN_BLURRED_SHARP_FRACTION:
            return _KEEP
    edge_count = find_achromatic_edges(image, label_image, runs, component, spacing_px, min_step_level, planes)
    return _DEFER if edge_count >= min_edge_count else _KEEP_CHROMATIC


@jit_no_refcount
def compute_min_edge_count(dust_area_px: float) -> float:
    """Return the count of `find_achromatic_edges` for about a third of the contour of the smallest object."""
    return max(5.0, math.sqrt(dust_area_px))


@jit_no_refcount
def _label_shade(label_image: Array, runs: Array, component: Array, residuals: Array, keeps_chromatic: bool) -> None:
    """Label a component as shade. With `keeps_chromatic`, a pixel with a chroma residual gets that as its contrast."""
    for run in component:
        y, start, end = locate_run(runs, run, label_image.shape[1])
        levels = residuals[y, start:end]
        output = label_image[y, start:end]
        for x in range(len(output)):
            output[x] = levels[x] if keeps_chromatic and levels[x] else SHADE_LABEL


@jit
def copy_component(
    label_image: Array, runs: Array, component: Array, summary: ComponentSummary, planes: Array
) -> Array:
    """Return the contrast and the two `planes` in a deferred component's bounding box, with 0 outside it."""
    patches = np.zeros((3, summary.bottom - summary.top, summary.right - summary.left), np.uint8)
    for run in component:
        y, start, end = locate_run(runs, run, label_image.shape[1])
        for x in range(start, end):
            patches[0, y - summary.top, x - summary.left] = label_image[y, x]
            patches[1, y - summary.top, x - summary.left] = planes[0, y, x]
            patches[2, y - summary.top, x - summary.left] = planes[1, y, x]
    return patches
