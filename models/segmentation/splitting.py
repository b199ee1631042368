"""Splitting touching seeds at the concavities of their common contour.

Seeds are nearly convex, so two that touch form a pair of notches that face each other. A straight cut joins the pair.
This also separates seeds that lie side by side, which have no narrow neck. Seeds that touch at their tips may form
only one notch, and are cut from there across the neck.
"""

import cmath
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit, jit_no_refcount

_MIN_NOTCH_ANGLE_RAD = math.radians(38)  # by which the contour must turn inward
_MIN_PART_FRACTION = 0.2  # of a typical seed's area
_MIN_NECK_PART_FRACTION = 0.35  # the same for a cut from a single notch
_MAX_NECK_RATIO = 0.7  # the length of such a cut, relative to the square root of the smaller part's area
_MAX_CUT_CANDIDATES = 30
_MAX_SEEDS_PER_BLOB = 40  # a larger blob would take too long to split, and is rejected as one clump


class SplitRegion(NamedTuple):
    """One region that results from splitting a blob."""

    contour: Array  # the (x, y) of each pixel on it
    is_touching: bool
    is_clump: bool


def split_touching_seeds(mask: Array, typical_area_px: float, dust_area_px: float) -> Iterator[SplitRegion]:
    """Yield a region for each seed or unsplittable clump in `mask`. Holes inside a seed are part of it."""
    if cv2.countNonZero(mask) > _MAX_SEEDS_PER_BLOB * typical_area_px:
        for contour in _find_contours(mask, dust_area_px):
            yield SplitRegion(contour, is_touching=False, is_clump=True)
        return
    pending = [(contour, False) for contour in _find_contours(mask, dust_area_px)]
    while pending:
        contour, is_touching = pending.pop()
        area_px = cv2.contourArea(contour)
        notches, inward_angles = _find_notches(contour, math.sqrt(min(area_px, typical_area_px)))
        cut = _select_cut(contour, area_px, notches, inward_angles, typical_area_px)
        if cut is None:
            yield SplitRegion(contour, is_touching, is_clump=len(notches) > 0 and area_px > 1.7 * typical_area_px)
            continue
        for side in _split_contour(contour, *cut):
            # Intersecting with the mask removes the belt that a ring of seeds encloses.
            side_mask = cv2.fillPoly(np.zeros_like(mask), [side], (1,)) & mask
            parts = _find_contours(side_mask, max(dust_area_px, _MIN_PART_FRACTION * typical_area_px / 2))
            pending += [(part, True) for part in parts if cv2.contourArea(part) < 0.98 * area_px]


def _find_contours(mask: Array, min_area_px: float) -> list[Array]:
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    return [contour[:, 0] for contour in contours if cv2.contourArea(contour) + len(contour) / 2 >= min_area_px]


def _select_cut(
    contour: Array, area_px: float, notches: Array, inward_angles: Array, typical_area_px: float
) -> tuple[int, int] | None:
    """Return the contour indices of the closest two facing notches that have a seed on each side, or None."""
    relative_area = area_px / typical_area_px
    is_hairy_seed = len(notches) > 6 and relative_area < 1.7  # a single seed with hairs or a pappus
    if not len(notches):
        return None
    # The longest cut, relative to the size of the smaller part. What could be one seed is cut only at a thin neck.
    max_cut_ratio = 1.5 if relative_area > 1.35 else 0.6
    candidates = [] if is_hairy_seed else _list_cut_candidates(contour, notches, inward_angles)
    for _, first, second, length in sorted(candidates)[:_MAX_CUT_CANDIDATES]:
        smaller_area_px = min(-cv2.contourArea(side, oriented=True) for side in _split_contour(contour, first, second))
        if smaller_area_px >= max(_MIN_PART_FRACTION * typical_area_px, (length / max_cut_ratio) ** 2):
            return first, second
    min_part_area_px = _MIN_NECK_PART_FRACTION * typical_area_px
    first, second = _find_neck(contour, notches, inward_angles, min_part_area_px, min(max_cut_ratio, _MAX_NECK_RATIO))
    return (first, second) if first < second else None


@jit
def _find_neck(
    contour: Array, notches: Array, inward_angles: Array, min_part_area_px: float, max_ratio: float
) -> tuple[int, int]:
    """Return the ascending contour indices of the narrowest neck at a notch, or (0, 0) if there is none."""
    count = len(contour)
    swept_areas = np.zeros(count + 1)  # by the line from the origin to the contour, up to each index
    for index in range(count):
        swept_areas[index + 1] = swept_areas[index] + _compute_triangle_area(contour, index, (index + 1) % count)
    best_ratio = max_ratio
    neck = 0, 0
    for notch in notches:
        for index in range(count):
            first = min(notch, index)
            second = max(notch, index)
            area_px = swept_areas[second] - swept_areas[first] + _compute_triangle_area(contour, second, first)
            smaller_area_px = min(area_px, swept_areas[count] - area_px)
            length, angle = cmath.polar(_compute_chord(contour, notch, index))
            is_inward = length < 4 or math.cos(angle - inward_angles[notch]) > 0.3
            if is_inward and smaller_area_px >= min_part_area_px and length < best_ratio * math.sqrt(smaller_area_px):
                best_ratio = length / math.sqrt(smaller_area_px)
                neck = first, second
    return neck


@jit_no_refcount
def _compute_triangle_area(contour: Array, start: int, end: int) -> float:
    """Return the area between the origin and two contour points, which is positive in the direction of tracing."""
    return float(contour[end, 0] * contour[start, 1] - contour[start, 0] * contour[end, 1]) / 2


def _find_notches(contour: Array, size_px: float) -> tuple[Array, Array]:
    """Return the indices at which `contour` turns sharply inward, and the inward direction at every contour point."""
    radius = max(3, round(size_px / 6))
    turn_angles, inward_angles = np.zeros((2, len(contour)))
    if len(contour) >= 6 * radius:
        _measure_turns(contour, radius, turn_angles, inward_angles)
    notches: list[int] = []
    while turn_angles[sharpest := int(turn_angles.argmax())] > _MIN_NOTCH_ANGLE_RAD:  # non-maximum suppression
        notches.append(sharpest)
        turn_angles.put(range(sharpest - radius, sharpest + radius + 1), 0, mode="wrap")
    return np.array(sorted(notches), int), inward_angles


@jit_no_refcount
def _measure_turns(contour: Array, radius: int, turn_angles: Array, inward_angles: Array) -> None:
    for index in range(len(contour)):
        before = _compute_chord(contour, index - radius, index)
        after = _compute_chord(contour, index, (index + radius) % len(contour))
        # OpenCV traces an outer contour counterclockwise on the screen, so a notch is a positive turn.
        # At the end of a slit the contour reverses, and the sign of that turn is arbitrary.
        turn = cmath.phase(after * before.conjugate())
        turn_angles[index] = math.pi if turn < -3.0 else turn
        inward_angles[index] = cmath.phase(before) + (turn_angles[index] - math.pi) / 2


@jit
def _list_cut_candidates(contour: Array, notches: Array, inward_angles: Array) -> list[tuple[float, int, int, float]]:
    """Return the cost, the two contour indices and the length of each cut between two facing notches."""
    candidates = []
    for first in notches:
        for second in notches:
            length, angle = cmath.polar(_compute_chord(contour, first, second))
            alignment = (
                1
                if length < 4
                else min(math.cos(angle - inward_angles[first]), -math.cos(angle - inward_angles[second]))
            )
            if first < second and alignment > 0.3:
                candidates.append((length * (2 - alignment), first, second, length))
    return candidates


@jit_no_refcount
def _compute_chord(contour: Array, start: int, end: int) -> complex:
    return complex(contour[end, 0] - contour[start, 0], contour[end, 1] - contour[start, 1])


def _split_contour(contour: Array, first: int, second: int) -> tuple[Array, Array]:
    return contour[first : second + 1], np.concatenate([contour[second:], contour[: first + 1]])
