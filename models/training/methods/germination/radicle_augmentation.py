"""Augmentation that paints a radicle on an ungerminated seed, or a negative example that only resembles one.

A few dishes seldom show the first day of germination, which is where counts go wrong. Showing the same seed with and
without a radicle also teaches that the seed's colour and its dish do not predict its class.
"""

from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.germination.detection.boxes import compute_box_centres, compute_box_sizes

_MIN_CONTRAST = 12  # in grey levels, between a seed and its background
# The resolution of the polar image in which the edge is found.
_ANGLE_COUNT = 24
_RADIUS_COUNT = 32


class EdgePoint(NamedTuple):
    """A point on a seed's edge, and the properties of the seed that painting needs."""

    position: Array
    outward_rad: float
    seed_radius_px: float
    coat_bgr: Array
    background_bgr: Array


class _RadicleStroke(NamedTuple):
    path: Array
    radii_px: Array  # at each point of the path
    whiteness: Array  # at each point, from 0 (the colour of the coat) to 1


def sample_edge_point(image: ImageArray, box: Array, rng: np.random.Generator) -> EdgePoint | None:
    """Return a random point on the edge of the seed in `box`, or None if the edge is unclear.

    The edge is found by colour, because a box may be tight or loose.
    """
    centre = compute_box_centres(box[None])[0] - 0.5
    max_radius = compute_box_sizes(box[None]).max() * 0.7
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(image, (_RADIUS_COUNT, _ANGLE_COUNT), tuple(centre), max_radius, flags).astype(float)
    coat = np.median(polar[:, :6], axis=(0, 1))
    background = np.median(polar[:, -5:], axis=(0, 1))
    if np.linalg.norm(coat - background) < _MIN_CONTRAST:
        return None
    coat_similarity = (polar - background) @ (coat - background) / np.square(coat - background).sum()
    radii = (coat_similarity - 0.5).cumsum(axis=1).argmax(axis=1) * max_radius / _RADIUS_COUNT
    median_radius = float(np.median(radii))
    angle_index = rng.integers(_ANGLE_COUNT)
    if median_radius < 4 or not 0.6 < radii[angle_index] / median_radius < 1.6:
        return None
    angle = 2 * np.pi * angle_index / _ANGLE_COUNT
    return EdgePoint(centre + radii[angle_index] * _to_unit_vectors(angle), angle, median_radius, coat, background)


def paint_radicle(image: ImageArray, edge: EdgePoint, rng: np.random.Generator) -> Array:
    """Paint a short radicle that grows out of `edge`, and return the points of its path."""
    length = edge.seed_radius_px * (0.2 + np.exp(rng.uniform(np.log(0.4), np.log(1.8))))
    start = edge.position - edge.seed_radius_px * rng.uniform(0.1, 0.25) * _to_unit_vectors(edge.outward_rad)
    path = start + _build_arc(length, edge.outward_rad + rng.normal(0, 0.4), rng.normal(0, 0.7), 14)
    whiteness = np.linspace(0, rng.uniform(2, 8), len(path)) + rng.uniform(0, 0.6)
    _paint_stroke(
        image, _RadicleStroke(path, _sample_root_radii(edge, len(path), rng), whiteness.clip(0, 1)), edge, rng
    )
    return path


def paint_passing_root(image: ImageArray, edge: EdgePoint, rng: np.random.Generator) -> None:
    """Paint another seed's root, which touches or nearly touches `edge` and continues in both directions."""
    nearest_point = edge.position + edge.seed_radius_px * rng.uniform(0.1, 0.7) * _to_unit_vectors(edge.outward_rad)
    bend = rng.uniform(-0.3, 1.2)
    left, right = (
        _build_arc(edge.seed_radius_px * rng.uniform(2.5, 4.5), edge.outward_rad + sign * np.pi / 2, -sign * bend, 20)
        for sign in (1, -1)
    )
    path = nearest_point + np.vstack([left[::-1], [0, 0], right])[:: rng.choice((-1, 1))]
    _paint_stroke(image, _RadicleStroke(path, _sample_root_radii(edge, len(path), rng), np.ones(len(path))), edge, rng)


def paint_coat_tip(image: ImageArray, edge: EdgePoint, rng: np.random.Generator) -> None:
    """Paint a pointed tip of the seed coat, which many seeds have. Only its colour distinguishes it from a radicle."""
    start = edge.position - 0.35 * edge.seed_radius_px * _to_unit_vectors(edge.outward_rad)
    length = edge.seed_radius_px * rng.uniform(0.35, 0.75)
    path = start + _build_arc(length, edge.outward_rad + rng.normal(0, 0.4), 0, 8)
    radii_px = edge.seed_radius_px * np.linspace(rng.uniform(0.3, 0.6), rng.uniform(0.08, 0.25), len(path))
    _paint_stroke(image, _RadicleStroke(path, radii_px, np.zeros(len(path))), edge, rng)


def _sample_root_radii(edge: EdgePoint, point_count: int, rng: np.random.Generator) -> Array:
    return edge.seed_radius_px * rng.uniform(0.16, 0.3) * np.linspace(1, rng.uniform(0.5, 1), point_count)


def _to_unit_vectors(angles_rad: Array | float) -> Array:
    return np.stack([np.cos(angles_rad), np.sin(angles_rad)], axis=-1)


def _build_arc(length: float, heading_rad: float, bend_rad: float, point_count: int) -> Array:
    directions = _to_unit_vectors(heading_rad + np.linspace(0, bend_rad, point_count))
    path: Array = directions.cumsum(axis=0) * length / point_count
    return path


def _paint_stroke(image: ImageArray, stroke: _RadicleStroke, edge: EdgePoint, rng: np.random.Generator) -> None:
    """Composite a round, tapering stroke with a faint shadow onto `image`, in place."""
    path, radii, whiteness = stroke
    min_white = min(245, max(edge.coat_bgr.max() * 0.95, edge.background_bgr.max() * 1.12))
    tint = 1 - rng.uniform(0, 0.2) * np.array([1, 0.25, rng.uniform(0, 0.3)])
    white = (min_white + (250 - min_white) * rng.random() ** 2) * tint
    low = np.clip(path.min(axis=0) - radii[0] - 4, 0, len(image) - 1).astype(int)
    high = np.clip(path.max(axis=0) + radii[0] + 5, low + 1, len(image)).astype(int)
    rows, columns = np.ogrid[low[1] : high[1], low[0] : high[0]]
    # The signed distance of each pixel inside the disc around each point of the path.
    depths = radii - np.sqrt((columns[..., None] - path[:, 0]) ** 2 + (rows[..., None] - path[:, 1]) ** 2)
    depth = depths.max(axis=2, keepdims=True)
    blend = whiteness[depths.argmax(axis=2)][..., None]
    alpha = np.clip(0.5 + depth / rng.uniform(1, 2.2), 0, 1) * rng.uniform(0.8, 1)
    colour = (edge.coat_bgr + (white - edge.coat_bgr) * blend) * (0.88 + 0.12 * np.clip(depth / radii[0] * 1.5, 0, 1))
    shadow = 1 - rng.uniform(0, 0.15) * np.clip(1 + depth / 3, 0, 1) * blend
    region = image[low[1] : high[1], low[0] : high[0]]
    region[:] = (region * shadow * (1 - alpha) + colour * alpha).clip(0, 255)
