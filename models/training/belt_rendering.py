"""Rendering of training seeds as a sorter's camera would see them.

Each seed is composited onto belts of many colours, at a random angle and sometimes touching a neighbour, with random
blur, noise and resolution. The sorter's own segmentation and cropping code then produces the crop. The network is
therefore trained on the sorter's outlines and splits, and never sees the background of a photograph.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.segmentation.background import build_uniform_background
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.cutouts import SeedCutout
from seedline.models.segmentation.segmenter import Segmenter

SEEDS_PER_FRAME = 16
_TOUCHING_FRACTION = 0.06
_GAP_PX = 6  # between seeds in a frame
_MIN_VISIBLE_FRACTION = 0.8  # of a seed's area
_NOISE_PERIOD = 10_007  # a prime, so that the rows of a frame get different noise
_MAX_MOTION_BLUR_PX = 3.0  # in camera pixels; at most 3, the size of the kernel
_MAX_SHADOW_DEPTH = 0.12
_SHADOW_SIGMA_PX = 2.5
_MAX_SHADOW_OFFSET_PX = 6


class RenderedViews(NamedTuple):
    """Rendered crops and their properties, with one entry per view in each array."""

    crops: Array
    seed_index: Array  # the index of the view's cutout
    area_px: Array  # in crop pixels, if the crop format has a scale
    is_clump: Array  # the seed could not be split from its neighbour
    is_grey: Array  # rendered for a mono camera

    def select_rows(self, rows: Array | slice) -> "RenderedViews":
        """Return the views that `rows` selects: a mask, an index array or a slice."""
        return RenderedViews(*(column[rows] for column in self))


@dataclass(frozen=True, slots=True)
class _CameraConditions:
    belt_bgr: Array
    zoom: float  # camera pixels per crop pixel
    blur_sigma_px: float
    noise_sigma: float
    is_grey: bool
    motion_blur_px: float = 0.0  # the distance that the belt moves during the exposure
    shadow_depth: float = 0.0  # the fraction of the belt's light that is lost in a seed's shadow
    is_bayer: bool = False


def concatenate_views(parts: Iterable[RenderedViews]) -> RenderedViews:
    """Join several sets of views into one."""
    return RenderedViews(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def render_views(
    cutouts: Sequence[SeedCutout],
    seed_indices: Array,
    crop: CropFormat,
    photo_mm_per_px: float | None,
    rng: np.random.Generator,
    progress: Callable[[float], None],
    *,
    has_artifacts: bool = False,
) -> RenderedViews:
    """Render one view for each of `seed_indices`, omitting seeds that cannot be segmented from their random belt.

    `has_artifacts` adds shadows, motion blur or demosaicing to some frames. Views that set a threshold should not have
    them, because the few worst frames would loosen it.
    """
    parts = []
    for start in range(0, len(seed_indices), SEEDS_PER_FRAME):
        frame_indices = seed_indices[start : start + SEEDS_PER_FRAME]
        camera = _sample_camera_conditions(rng, is_grey=not crop.is_color)
        if has_artifacts:
            camera = _sample_artifacts(camera, rng)
        views = _render_frame([cutouts[index] for index in frame_indices], camera, crop, photo_mm_per_px, rng)
        parts.append(views._replace(seed_index=frame_indices[views.seed_index]))
        progress((start + len(frame_indices)) / len(seed_indices))
    return concatenate_views(parts)


def _sample_camera_conditions(rng: np.random.Generator, *, is_grey: bool) -> _CameraConditions:
    belt_colors = [
        rng.uniform(170, 235) + rng.uniform(-20, 10, 3),  # pale
        rng.uniform(5, 40) + rng.uniform(-4, 4, 3),  # black
        rng.uniform((170, 30, 0), (255, 130, 50)),  # blue
        rng.uniform(0, 255, 3),  # any
    ]
    belt_bgr = belt_colors[rng.choice(4, p=(0.4, 0.2, 0.25, 0.15))]
    zoom = rng.uniform(0.85, 1.3) if rng.random() < 0.7 else math.exp(rng.uniform(-0.7, 0.7))
    blur_sigma_px = rng.uniform(0.3, 0.9) if rng.random() < 0.35 else 0.0
    return _CameraConditions(belt_bgr, zoom, blur_sigma_px, rng.uniform(0.5, 3), is_grey)


def _sample_artifacts(camera: _CameraConditions, rng: np.random.Generator) -> _CameraConditions:
    """Return `camera` with random motion blur, shadows and demosaicing."""
    return replace(
        camera,
        motion_blur_px=rng.uniform(1, _MAX_MOTION_BLUR_PX) if rng.random() < 0.2 else 0.0,
        shadow_depth=rng.uniform(0, _MAX_SHADOW_DEPTH) if rng.random() < 0.15 else 0.0,
        is_bayer=rng.random() < 0.25 and not camera.is_grey,
    )


def _render_frame(
    cutouts: Sequence[SeedCutout],
    camera: _CameraConditions,
    crop: CropFormat,
    photo_mm_per_px: float | None,
    rng: np.random.Generator,
) -> RenderedViews:
    """Render `cutouts` in one frame, then segment and crop that frame."""
    sprites = []
    for cutout in cutouts:
        if crop.mm_per_px and photo_mm_per_px:
            zoom = photo_mm_per_px / crop.mm_per_px
        else:
            zoom = 0.85 * min(crop.length_px / cutout.length_px, crop.width_px / cutout.width_px)
        sprites.append(_scale_and_rotate(cutout.pixels, zoom * camera.zoom * cutout.step_px, rng))
    scene, centres, areas = _composite_in_row(sprites, camera, rng)
    frame, belt_color = _apply_camera_effects(scene, camera, rng)
    segmentation = Segmenter(*frame.shape[:2]).segment_image(
        frame,
        build_uniform_background(belt_color, frame.shape[1], camera.noise_sigma),
        max(min(areas) / 8, 4),
        float(np.median(areas)),
    )

    # Match each seed to the nearest blob whose bounding box contains its centre.
    blobs = segmentation.blobs
    x, y = np.array(centres).T[..., None]
    contains = (blobs["left"] <= x) & (x <= blobs["right"]) & (blobs["top"] <= y) & (y <= blobs["bottom"])
    distances = np.where(contains, np.hypot(blobs["x"] - x, blobs["y"] - y), np.inf)
    matched = np.flatnonzero(contains.any(axis=1))
    blobs = blobs[distances[matched].argmin(axis=1)] if len(matched) else blobs[:0]
    # A real sorter does not use a belt that hides the seeds, so such views are unrepresentative.
    is_visible = blobs["area"] > _MIN_VISIBLE_FRACTION * np.array(areas)[matched]
    blobs = blobs[is_visible]
    return RenderedViews(
        crops=extract_crops(segmentation, blobs, replace(crop, is_color=True), (crop.mm_per_px or 0) / camera.zoom),
        seed_index=matched[is_visible],
        area_px=blobs["area"] / camera.zoom**2,
        is_clump=blobs["clump"],
        is_grey=np.full(len(blobs), camera.is_grey),
    )


def _composite_in_row(
    sprites: Sequence[Array], camera: _CameraConditions, rng: np.random.Generator
) -> tuple[Array, list[tuple[float, float]], list[float]]:
    """Composite premultiplied BGRA `sprites` side by side. Return the image, and each sprite's centre and area."""
    height = max(len(sprite) for sprite in sprites) + 8
    width = sum(sprite.shape[1] + _GAP_PX for sprite in sprites) + _GAP_PX
    scene = np.empty((height, width, 3), np.uint8)
    scene[:] = camera.belt_bgr.round()
    scene_alpha = np.zeros((height, width), np.uint8)
    centres = []
    areas = []
    right = 0
    for sprite in sprites:
        top = (height - len(sprite)) // 2
        alpha = np.ascontiguousarray(sprite[..., 3])
        left = right + _GAP_PX
        if right and rng.random() < _TOUCHING_FRACTION / 2:  # each contact makes two seeds touch
            left = _find_touching_position(scene_alpha[top : top + len(sprite)], alpha, left)
        region = np.s_[top : top + len(sprite), left : left + sprite.shape[1]]
        background = cv2.multiply(scene[region], cv2.cvtColor(255 - alpha, cv2.COLOR_GRAY2BGR), scale=1 / 255)
        scene[region] = cv2.add(background, cv2.cvtColor(sprite, cv2.COLOR_BGRA2BGR))
        scene_alpha[region] |= alpha
        moments = cv2.moments(alpha)
        mass = max(moments["m00"], 1)
        centres.append((left + moments["m10"] / mass + 0.5, top + moments["m01"] / mass + 0.5))
        areas.append(mass / 255)
        right = max(right, left + sprite.shape[1])
    if camera.shadow_depth:
        scene = _add_shadows(scene, scene_alpha, camera, rng)
    return scene, centres, areas


def _add_shadows(scene: Array, scene_alpha: Array, camera: _CameraConditions, rng: np.random.Generator) -> Array:
    """Darken the belt under a blurred and randomly shifted copy of `scene_alpha`."""
    shift = np.column_stack([np.eye(2), rng.uniform(-_MAX_SHADOW_OFFSET_PX, _MAX_SHADOW_OFFSET_PX, 2)])
    shadow = cv2.GaussianBlur(cv2.warpAffine(scene_alpha, shift, scene_alpha.shape[::-1]), (0, 0), _SHADOW_SIGMA_PX)
    visible_shadow = cv2.multiply(shadow, 255 - scene_alpha, scale=1 / 255)
    lost_light = (np.arange(256)[:, None] / 255 * camera.shadow_depth * camera.belt_bgr).round().astype(np.uint8)
    return cv2.subtract(scene, cv2.LUT(cv2.cvtColor(visible_shadow, cv2.COLOR_GRAY2BGR), lost_light[None]))


def _scale_and_rotate(pixels: Array, zoom: float, rng: np.random.Generator) -> Array:
    """Scale a cutout by `zoom`, rotate it by a random angle, and trim it to its bounding box."""
    row_count, column_count = pixels.shape[:2]
    size = max(round(column_count * zoom), 1), max(round(row_count * zoom), 1)
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)
    angle = rng.uniform(0, 2 * math.pi)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = rotation * (column_count * zoom / size[0], row_count * zoom / size[1])  # corrects the rounding of `size`
    output_size = np.ceil(np.abs(linear) @ size).astype(int) + 2
    shift = (output_size - 1) / 2 - linear @ (np.array(size) - 1) / 2 + rng.uniform(-0.5, 0.5, 2)
    rotated = cv2.warpAffine(resized, np.column_stack([linear, shift]), output_size.tolist(), flags=cv2.INTER_CUBIC)
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(rotated[..., 3]))
    return rotated[top : top + max(height, 1), left : left + max(width, 1)]


def _find_touching_position(scene_alpha: Array, sprite_alpha: Array, left: int) -> int:
    """Decrease the column `left` until the sprite overlaps an opaque pixel of the scene."""
    is_opaque = sprite_alpha > 127
    while left > 2 and not (scene_alpha[:, left : left + sprite_alpha.shape[1]][is_opaque] > 127).any():
        left -= 1
    return left


def _apply_camera_effects(scene: Array, camera: _CameraConditions, rng: np.random.Generator) -> tuple[Array, Array]:
    """Apply grey conversion, blur, noise and demosaicing. Return the frame, and the belt's colour in it."""
    belt_color = camera.belt_bgr.round().astype(np.uint8)
    if camera.is_grey:
        scene = cv2.cvtColor(scene, cv2.COLOR_BGR2GRAY)
        belt_color = cv2.cvtColor(belt_color[None, None], cv2.COLOR_BGR2GRAY)[0, 0]
    if camera.motion_blur_px:
        side_weight = (camera.motion_blur_px - 1) / 2
        scene = cv2.filter2D(scene, -1, np.array([[side_weight], [1], [side_weight]]) / camera.motion_blur_px)
    if camera.blur_sigma_px:
        scene = cv2.GaussianBlur(scene, (0, 0), camera.blur_sigma_px)
    noise = rng.normal(0, camera.noise_sigma, _NOISE_PERIOD).round().astype(np.int8)
    frame = cv2.add(scene, np.resize(noise, scene.shape), dtype=cv2.CV_8U)
    if camera.is_bayer:
        frame = _resample_through_bayer_filter(frame)
    return frame.reshape(*scene.shape[:2], -1), belt_color


def _resample_through_bayer_filter(frame: Array) -> Array:
    """Keep one colour of each pixel of the BGR `frame`, and interpolate the other two bilinearly."""
    mosaic = cv2.extractChannel(frame, 1)
    mosaic[0::2, 0::2] = frame[0::2, 0::2, 0]
    mosaic[1::2, 1::2] = frame[1::2, 1::2, 2]
    return cv2.cvtColor(mosaic, cv2.COLOR_BayerRG2BGR)  # OpenCV names a pattern by its second row and column
