"""Finding the objects of the belt's own hue in a component that also contains shadows, scratches or the joint.

Such an object, for example a gray stone on a white belt or any seed in a monochrome image, is recognized by its shape:
it is wider than a scratch and than the joint, and a good part of its contour is a sharp edge.
"""

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.segmentation.blobs import SHADE_LABEL
from seedline.models.segmentation.components import ComponentSummary
from seedline.models.segmentation.mark_removal import compute_min_edge_count

_SCRATCH_RADIUS_PX = 2  # in multiples of the edge spacing; a narrower line is a scratch
_MIN_JOINT_ASPECT_RATIO = 20
_JOINT_THICKNESS_TOLERANCE = 0.15
_MIN_SHARP_FRACTION = 0.3  # of the contour of an object
_MIN_LONE_SHARP_FRACTION = 0.12
_SQUARE = np.ones((3, 3), np.uint8)


def analyze_component(patches: Array, summary: ComponentSummary, dust_area_px: float) -> Array:
    """Return the contrast of the objects in a component's bounding box, and `SHADE_LABEL` elsewhere.

    `patches` is the result of `copy_component`.
    """
    contrast, residuals, edge_levels = patches
    labels = np.where(residuals > 0, residuals, np.uint16(SHADE_LABEL))
    edge_count = cv2.countNonZero(edge_levels)
    has_edges = edge_count >= compute_min_edge_count(dust_area_px)
    # Without chroma and edges, as in a defocused monochrome image, everything wide enough counts as an object.
    contour_level = int(0.7 * cv2.sumElems(edge_levels)[0] / edge_count) if has_edges else 0
    mask = (contrast > contour_level).view(np.uint8)
    radius_px = max(_SCRATCH_RADIUS_PX * summary.spacing_px, _measure_joint_radius_px(mask))
    # Without a colored seed or a long line to explain them, even a few sharp edges belong to an object.
    is_lone = summary.is_compact and cv2.countNonZero(residuals) < dust_area_px
    min_sharp_fraction = _MIN_LONE_SHARP_FRACTION if is_lone else _MIN_SHARP_FRACTION
    if summary.has_chroma:
        mask &= 1 - _open_mask((residuals > 0).view(np.uint8), _SCRATCH_RADIUS_PX * summary.spacing_px)
    for contour in cv2.findContours(_open_mask(mask, radius_px), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
        if cv2.contourArea(contour) < dust_area_px / 2:
            continue
        left, top, width, height = cv2.boundingRect(contour)
        left = max(left - 2, 0)
        top = max(top - 2, 0)
        box = np.s_[top : top + height + 4, left : left + width + 4]
        region = cv2.fillPoly(np.zeros_like(mask[box]), [contour], (1,), offset=(-left, -top))
        is_near = cv2.dilate(region, _SQUARE, iterations=2).view(bool)
        is_deep = cv2.erode(region, _SQUARE, iterations=2 * summary.spacing_px).view(bool)
        # An edge is about two samples wide, and is marked in every second row.
        edge_length_px = np.count_nonzero(edge_levels[box][is_near & ~is_deep]) / summary.spacing_px
        if not has_edges or edge_length_px >= min_sharp_fraction * len(contour):
            is_object = is_near & (contrast[box] > contour_level)
            labels[box][is_object] = contrast[box][is_object]
    return labels


def _measure_joint_radius_px(mask: Array) -> int:
    """Return the radius of a disc that just does not fit in the long, uniform band of `mask`, or 0 if it has none."""
    thicknesses = cv2.reduce(mask, int(mask.shape[0] > mask.shape[1]), cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    thickness_px = int(np.sort(thicknesses)[len(thicknesses) * 2 // 5])
    is_in_band = np.abs(thicknesses - thickness_px) <= _JOINT_THICKNESS_TOLERANCE * thickness_px + 1
    is_joint = np.count_nonzero(is_in_band) >= max(_MIN_JOINT_ASPECT_RATIO * thickness_px, 0.4 * len(thicknesses))
    return round(0.55 * thickness_px) + 1 if is_joint else 0


def _open_mask(mask: Array, radius_px: int) -> Array:
    """Return the part of `mask` that discs of `radius_px` can cover."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius_px + 1,) * 2)
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, disc, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
