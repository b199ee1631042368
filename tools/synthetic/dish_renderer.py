"""Rendering of simulated dishes as close and distant images, with the ground truth of each seed."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from seedline.models.arrays import ImageArray
from seedline.tools.synthetic.dish_model import (
    DISH_RADIUS_MM,
    FloatArray,
    SimulatedDish,
    SimulatedDishSeed,
    generate_dish,
)

DEFAULT_SIZE_PX = (1824, 1216)  # a third of a 20-megapixel camera's width and height
# The fraction of the image's shorter side that the dish fills.
_CLOSE_FILL_FRACTION = 0.94
_DISTANT_FILL_FRACTION = 0.45
_BOX_TO_COAT_RATIO = 1.3
_SUBPIXEL_BITS = 4  # for OpenCV's drawing functions
_ROOT_BGR = np.array([222, 236, 238])
_SPLIT_COAT_BGR = np.array([135, 200, 215])


@dataclass(frozen=True, slots=True)
class RenderedDish:
    """A BGR image of a dish, and each seed's box and state in the order of sowing."""

    pixels: ImageArray
    boxes: FloatArray  # left, top, right and bottom, around the seed coat
    germinated: NDArray[np.bool_]


def render_random_dishes(
    rng: np.random.Generator, count: int, size_px: tuple[int, int] = DEFAULT_SIZE_PX
) -> Iterator[RenderedDish]:
    """Yield `count` dishes of 50 seeds with random viability, 24 to 72 hours old, alternately close and distant."""
    for index in range(count):
        dish = generate_dish(rng, viability=rng.uniform(0.55, 1))
        fill_fraction = _DISTANT_FILL_FRACTION if index % 2 else _CLOSE_FILL_FRACTION
        yield render_dish(dish, rng.uniform(24, 72), rng, size_px, fill_fraction=fill_fraction)


def render_dish(
    dish: SimulatedDish,
    hours: float,
    rng: np.random.Generator,
    size_px: tuple[int, int] = DEFAULT_SIZE_PX,
    *,
    fill_fraction: float = _CLOSE_FILL_FRACTION,
    rotation_deg: float = 0.0,
) -> RenderedDish:
    """Render `dish` at `hours` after sowing, at a random position in view and rotated clockwise by `rotation_deg`."""
    px_per_mm = fill_fraction * min(size_px) / (2 * DISH_RADIUS_MM)
    margin_px = np.array(size_px) / 2 - DISH_RADIUS_MM * px_per_mm
    transform = cv2.getRotationMatrix2D((0, 0), -rotation_deg, px_per_mm).astype(np.float64)
    transform[:, 2] = np.array(size_px) / 2 + rng.uniform(-0.6, 0.6, 2) * margin_px
    canvas = _DishImage(np.empty((*size_px[::-1], 3), np.uint8), transform, px_per_mm)
    _draw_background(canvas, dish, rng)
    for seed in dish.seeds:
        _draw_root(canvas, seed.get_root_points_mm(hours), dish.paper_bgr)
    outlines = [_draw_coat(canvas, seed, dish.paper_bgr, is_split=hours >= seed.emergence_h) for seed in dish.seeds]
    low = np.array([outline.min(0) for outline in outlines]).reshape(-1, 2) + 0.5
    high = np.array([outline.max(0) for outline in outlines]).reshape(-1, 2) + 0.5
    padding = (high - low) * (_BOX_TO_COAT_RATIO - 1) / 2
    return RenderedDish(
        pixels=_apply_camera_effects(canvas.pixels, rng),
        boxes=np.hstack([low - padding, high + padding]),
        germinated=np.array([hours >= seed.emergence_h for seed in dish.seeds], bool),
    )


@dataclass(frozen=True, slots=True)
class _DishImage:
    """An image to draw on in the dish's coordinates."""

    pixels: ImageArray
    transform: FloatArray  # the 2x3 affine matrix from millimetres to pixels
    px_per_mm: float

    def to_px(self, points_mm: FloatArray) -> FloatArray:
        return points_mm @ self.transform[:, :2].T + self.transform[:, 2]

    def fill_polygon(self, outline_mm: FloatArray, bgr: FloatArray) -> None:
        cv2.fillPoly(self.pixels, [self._to_fixed_point(outline_mm)], bgr.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

    def draw_polyline(self, points_mm: FloatArray, width_mm: float, bgr: FloatArray) -> None:
        width_px = max(round(width_mm * self.px_per_mm), 1)
        points = self._to_fixed_point(points_mm)
        cv2.polylines(self.pixels, [points], False, bgr.tolist(), width_px, cv2.LINE_AA, _SUBPIXEL_BITS)

    def _to_fixed_point(self, points_mm: FloatArray) -> NDArray[np.int32]:
        return np.asarray((self.to_px(points_mm) * 2**_SUBPIXEL_BITS).round(), np.int32)


def _build_ellipse(
    centre_mm: FloatArray, half_axes_mm: FloatArray, heading_rad: float = 0.0, vertex_count: int = 24
) -> FloatArray:
    angles = np.linspace(0, 2 * np.pi, vertex_count + 1)
    outline = (half_axes_mm[0] * np.cos(angles) + 1j * half_axes_mm[1] * np.sin(angles)) * np.exp(1j * heading_rad)
    return np.asarray(centre_mm + np.stack([outline.real, outline.imag], 1))


def _draw_background(canvas: _DishImage, dish: SimulatedDish, rng: np.random.Generator) -> None:
    """Draw the bench, the dish and its paper."""
    bench_bgr = rng.uniform(40, 130) * rng.normal(1, 0.08, 3)
    cv2.rectangle(canvas.pixels, (0, 0), canvas.pixels.shape[1::-1], bench_bgr.tolist(), cv2.FILLED)
    rim = _build_ellipse(np.zeros(2), np.full(2, DISH_RADIUS_MM), vertex_count=180)
    canvas.fill_polygon(rim, dish.paper_bgr)
    texture_rng = np.random.default_rng(dish.texture_random_seed)
    for position in texture_rng.uniform(-29, 29, (260, 2)):
        fibre = position * 1.02 + texture_rng.normal(0, 0.6, (3, 2)).cumsum(0)
        canvas.draw_polyline(fibre, 0.1, dish.paper_bgr * texture_rng.normal(1, 0.04))
    for position in texture_rng.uniform(-29, 29, (12, 2)):
        dirt = _build_ellipse(position, texture_rng.uniform(0.08, 0.3, 2))
        canvas.fill_polygon(dirt, dish.paper_bgr * texture_rng.uniform(0.3, 0.8))
    for position in rng.uniform(-29, 29, (6, 2)):
        droplet = _build_ellipse(position, rng.uniform(0.6, 1.6) * rng.normal(1, 0.1, 2))
        canvas.fill_polygon(droplet, dish.paper_bgr * 0.92)
        canvas.draw_polyline(droplet[13:19], 0.12, dish.paper_bgr * 1.25)
    canvas.draw_polyline(rim, 1.4, dish.paper_bgr * 0.72)
    canvas.draw_polyline(rim, 0.35, dish.paper_bgr * 1.3)


def _draw_root(canvas: _DishImage, points_mm: FloatArray, paper_bgr: FloatArray) -> None:
    if not len(points_mm):
        return
    tangents = np.gradient(points_mm, axis=0)
    normals = tangents[:, ::-1] * (1, -1) / np.hypot(*tangents.T)[:, None]
    half_width_mm = np.minimum(np.linspace(0.3, 0.17, len(points_mm)), 0.08 + 0.09 * np.arange(len(points_mm))[::-1])
    for extra_mm, bgr in ((0.09, paper_bgr * 0.75), (0, _ROOT_BGR)):  # the shadow, and then the root
        offsets = normals * (half_width_mm + extra_mm)[:, None]
        canvas.fill_polygon(np.vstack([points_mm + offsets, (points_mm - offsets)[::-1]]), bgr)


def _draw_coat(canvas: _DishImage, seed: SimulatedDishSeed, paper_bgr: FloatArray, *, is_split: bool) -> FloatArray:
    """Draw the seed coat, and return its outline in pixels."""
    outline = _build_ellipse(seed.centre_mm, seed.half_axes_mm, seed.heading_rad)
    canvas.fill_polygon(outline + 0.14, paper_bgr * 0.62)
    for inset in np.linspace(0, 0.8, 5):
        ring = _build_ellipse(seed.centre_mm - 0.3 * inset, seed.half_axes_mm * (1 - inset), seed.heading_rad)
        canvas.fill_polygon(ring, seed.bgr * (0.75 + 0.8 * inset))
    if is_split:
        split = _build_ellipse(seed.root_path_mm[0], np.array([0.4, 0.27]), seed.heading_rad)
        canvas.fill_polygon(split, _SPLIT_COAT_BGR)
    return canvas.to_px(outline)


def _apply_camera_effects(pixels: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Apply uneven lighting, lens blur and sensor noise."""
    height, width = pixels.shape[:2]
    lighting = np.repeat(rng.uniform(180, 215, (3, 4, 1)), 3, 2).astype(np.uint8)
    lit = cv2.multiply(pixels, cv2.resize(lighting, (width, height)), scale=1 / 200)
    noise_tile = rng.normal(16, 3, (251, 251, 3)).clip(0, 32).astype(np.uint8)
    noise = cv2.copyMakeBorder(noise_tile, 0, height, 0, width, cv2.BORDER_WRAP)[:height, :width]
    return cv2.addWeighted(cv2.GaussianBlur(lit, (0, 0), rng.uniform(0.5, 0.9)), 1, noise, 1, -16)
