"""Procedurally rendered seeds: wheat and four contaminants. None is derived from a photograph."""

from dataclasses import dataclass

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image

MM_PER_PX = 0.05


@dataclass(frozen=True, slots=True)
class SeedSprite:
    """An image of one seed, centered on its centroid: premultiplied blue, green and red, then alpha."""

    label: str
    pixels: Image
    mm_per_px: float


@dataclass(frozen=True, slots=True)
class _SeedAppearance:
    length_mm: float
    width_mm: float
    bgr: tuple[int, int, int]
    taper_exponent: float  # 0.5 gives an ellipse, and a higher value gives pointed ends
    crease: float = 0.0
    wrinkles: float = 0.02
    mould: float = 0.0


SEED_CLASSES = {
    "wheat": _SeedAppearance(6.4, 3.2, (95, 165, 215), 0.47, crease=0.35),
    "mouldy": _SeedAppearance(6.4, 3.2, (95, 160, 205), 0.47, crease=0.35, mould=0.8),
    "shrivelled": _SeedAppearance(5.9, 2.4, (100, 150, 195), 0.6, crease=0.45, wrinkles=0.11),
    "wild-oat": _SeedAppearance(9.0, 2.2, (90, 140, 175), 0.9, crease=0.15, wrinkles=0.04),
    "vetch": _SeedAppearance(3.9, 3.6, (50, 65, 85), 0.5, wrinkles=0.08),
}


def render_seed(label: str, rng: np.random.Generator) -> SeedSprite:
    """Render a random seed of the class `label`, which is a key of `SEED_CLASSES`."""
    appearance = SEED_CLASSES[label]
    length_px, width_px = np.array([appearance.length_mm, appearance.width_mm]) * rng.normal(1, 0.06, 2) / MM_PER_PX
    rows = int(width_px * 1.25) + 4
    columns = int(length_px) + 4
    along = (np.arange(columns) - (columns - 1) / 2) / (length_px / 2)
    half_width = np.maximum(1 - along**2, 1e-4) ** appearance.taper_exponent * (1 + rng.normal(0, 0.05) * along)
    across = (np.arange(rows)[:, None] - (rows - 1) / 2) / (width_px / 2)
    across = across + rng.normal(0, 0.04) * (along**2 - 0.25)
    alpha = np.clip((half_width - np.abs(across)) * width_px / 2 + 0.5, 0, 1) * (np.abs(along) < 1)

    def sample_texture(feature_size_px: tuple[float, float]) -> Image:
        size = int(columns / feature_size_px[0]) + 2, int(rows / feature_size_px[1]) + 2
        return cv2.resize(rng.normal(0, 1, size[::-1]), (columns, rows), interpolation=cv2.INTER_CUBIC)

    shading = 0.68 + 0.32 * np.sqrt(np.maximum(1 - (across / half_width) ** 2, 0))
    shading *= 1 + appearance.wrinkles * sample_texture((14, 4)) + 0.02 * sample_texture((2, 2))
    if rng.random() < 0.6:  # the crease faces the camera
        shading *= 1 - appearance.crease * np.exp(-(((across - rng.normal(0, 0.12)) / 0.09) ** 2))
    color = shading[..., None] * appearance.bgr * rng.normal(1, 0.05) * rng.normal(1, 0.025, 3)
    if appearance.mould:
        mould_alpha = sample_texture((22, 18))
        mould_alpha = np.clip(
            (mould_alpha - np.quantile(mould_alpha[alpha > 0], rng.uniform(0.45, 0.9))) * 3, 0, appearance.mould
        )
        color += mould_alpha[..., None] * (shading[..., None] * (85, 105, 90) - color)
    pixels = np.dstack([color.clip(0, 255) * alpha[..., None], 255 * alpha])
    return SeedSprite(label, pixels.round().astype(np.uint8), MM_PER_PX)
