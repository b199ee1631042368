"""The marks on a worn belt: stains, scratches and a joint. The belt is a loop, so each mark recurs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image

_AREA_PER_MARK_MM2 = 400.0
_MAX_MARK_COUNT = 20_000
_SPRITE_COUNT = 120  # sprites are rendered once, and shared by the marks
_MAX_MARK_SIZE_MM = 30.0
_MAX_PX_PER_MM = 25.0  # at a higher magnification the marks keep their size in pixels, which bounds the memory
_JOINT_LENGTH_MM = 8.0  # along the belt
_DARK_STAIN_BGR = (10, 20, 30)
_DUST_STAIN_BGR = (140, 170, 190)
_SCRATCH_BGR = (235, 235, 235)


@dataclass(frozen=True, slots=True)
class BeltWearConfig:
    """The condition of the belt's surface."""

    opacity: float = 0.0  # the maximum, of a stain, a scratch or the joint
    glare: float = 0.0  # the maximum opacity of the white reflections on the joint
    loop_length_mm: float = 1500.0
    random_seed: int = 0


class BeltWear:
    """The marks on a belt that is `width_px` wide, as sprites with premultiplied blue, green and red, then alpha."""

    def __init__(self, config: BeltWearConfig, width_px: int, mm_per_px: float) -> None:
        rng = np.random.default_rng(config.random_seed)
        self._loop_length_mm = config.loop_length_mm
        px_per_mm = min(1 / mm_per_px, _MAX_PX_PER_MM)
        width_mm = width_px * mm_per_px
        self._sprites = [_render_joint(config, width_px, px_per_mm, rng)]
        self._x_mm = [width_mm / 2]
        if config.opacity:
            pool = [
                render(config.opacity * rng.uniform(0.4, 1), px_per_mm, rng)
                for render in (_render_stain, _render_scratch) * (_SPRITE_COUNT // 2)
            ]
            mark_count = min(round(width_mm * config.loop_length_mm / _AREA_PER_MARK_MM2), _MAX_MARK_COUNT)
            self._sprites += [pool[index % _SPRITE_COUNT] for index in range(mark_count)]
            self._x_mm += rng.uniform(0, width_mm, mark_count).tolist()
        self._loop_positions_mm = rng.uniform(0, config.loop_length_mm, len(self._sprites))

    def iterate_visible_marks(self, travel_mm: float, view_length_mm: float) -> Iterator[tuple[Image, float, float]]:
        """Yield the sprite, `x_mm` and `along_mm` of each mark near the view when the belt has traveled `travel_mm`."""
        margin_mm = _MAX_MARK_SIZE_MM / 2 + 0.2 * view_length_mm  # lens distortion widens the view
        along_mm = (self._loop_positions_mm + travel_mm + margin_mm) % self._loop_length_mm - margin_mm
        while len(indices := np.flatnonzero(along_mm < view_length_mm + margin_mm)):
            for index in indices:
                yield self._sprites[index], self._x_mm[index], float(along_mm[index])
            along_mm += self._loop_length_mm


def _render_stain(opacity: float, px_per_mm: float, rng: np.random.Generator) -> Image:
    """Render an irregular spot of oil or dust, from 2 to 16 mm in size."""
    rows, columns = (math.ceil(size_mm * px_per_mm) + 2 for size_mm in rng.uniform(3, 12) * rng.uniform(0.7, 1.35, 2))
    radius = np.hypot(np.linspace(-1, 1, rows)[:, None], np.linspace(-1, 1, columns))
    outline = 0.6 + 0.4 * _sample_texture((5, 5), rows, columns, rng)
    alpha = opacity * np.clip((outline - radius) / rng.uniform(0.1, 0.5), 0, 1)
    return _premultiply_color(_DARK_STAIN_BGR if rng.random() < 0.6 else _DUST_STAIN_BGR, alpha)


def _render_scratch(opacity: float, px_per_mm: float, rng: np.random.Generator) -> Image:
    """Render a thin, light line that runs approximately along the belt."""
    rows = math.ceil(rng.uniform(6, _MAX_MARK_SIZE_MM) * px_per_mm) + 2
    slope = rng.uniform(-0.25, 0.25)
    sigma_px = max(rng.uniform(0.08, 0.25) * px_per_mm, 0.5)
    columns = math.ceil(abs(slope) * rows + 6 * sigma_px)
    along_px = np.arange(rows)[:, None] - (rows - 1) / 2
    distance_px = np.arange(columns) - (columns - 1) / 2 - slope * along_px
    alpha = opacity * np.exp(-0.5 * (distance_px / sigma_px) ** 2) * (1 - (2 * along_px / rows) ** 4)
    return _premultiply_color(_SCRATCH_BGR, alpha)


def _render_joint(config: BeltWearConfig, columns: int, px_per_mm: float, rng: np.random.Generator) -> Image:
    """Render a dark seam across the belt, beside a glossy ridge that reflects the lamps in patches."""
    rows = math.ceil(_JOINT_LENGTH_MM * px_per_mm) + 2
    along = np.linspace(-1, 1, rows)[:, None]
    seam_alpha = config.opacity * np.exp(-(((along + 0.5) / 0.25) ** 4)) * np.ones(columns)
    gloss = _sample_texture((3, math.ceil(columns / px_per_mm / 4) + 1), rows, columns, rng)
    glare_alpha = config.glare * np.exp(-(((along - 0.3) / 0.45) ** 4)) * np.clip(4 * gloss - 1.6, 0, 1)
    return cv2.add(_premultiply_color(_DARK_STAIN_BGR, seam_alpha), _premultiply_color((255, 255, 255), glare_alpha))


def _sample_texture(grid_shape: tuple[int, int], rows: int, columns: int, rng: np.random.Generator) -> Image:
    """Return smooth noise from 0 to 1, interpolated from a random grid of `grid_shape`."""
    return cv2.resize(rng.random(grid_shape), (columns, rows), interpolation=cv2.INTER_CUBIC).clip(0, 1)


def _premultiply_color(bgr: tuple[int, int, int], alpha: Image) -> Image:
    return np.asarray(alpha[..., None] * (*bgr, 255)).round().astype(np.uint8)
