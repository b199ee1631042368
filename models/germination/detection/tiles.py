"""Extraction of the network's square input tiles from an image of any size, for both inference and training."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray

TILE_PX = 288
MARGIN_PX = 16  # a tile's border, which only gives context: seeds there are detected by the neighbouring tile
TILE_STEP_PX = TILE_PX - 2 * MARGIN_PX
PATCH_PX = 96  # a close-up of one seed
PATCHES_PER_TILE = (TILE_PX // PATCH_PX) ** 2
_MAX_PATCH_BOX_PX = 72
_MIN_LEVEL_ZOOM = 0.6  # below this, bilinear interpolation would skip pixels
_MIN_SEED_CONTRAST = 10  # grey levels between a seed and its background
_PADDING_BGR = (114, 114, 114)


class ImagePyramid:
    """An image at successively halved resolutions, so that extracting a view costs the same at any zoom."""

    def __init__(self, image: ImageArray) -> None:
        self.size = np.array(image.shape[1::-1])
        self.levels = [cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.shape[2] == 1 else image]
        while min(self.levels[-1].shape[:2]) >= 32:
            height, width = (side // 2 for side in self.levels[-1].shape[:2])
            even_sized = self.levels[-1][: 2 * height, : 2 * width]
            self.levels.append(cv2.resize(even_sized, (width, height), interpolation=cv2.INTER_AREA))

    def extract_view(self, centre: Array, transform: Array, side_px: int) -> ImageArray:
        """Return a square view around `centre`. The 2x2 matrix `transform` maps image offsets to view offsets."""
        level = self._select_level(math.sqrt(abs(np.linalg.det(transform))))
        inverse = np.linalg.inv(transform) / 2**level
        # In OpenCV, integer coordinates are pixel centres.
        origin = centre / 2**level - 0.5 - inverse @ np.full(2, (side_px - 1) / 2)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        matrix = np.column_stack([inverse, origin])
        return cv2.warpAffine(self.levels[level], matrix, (side_px, side_px), flags=flags, borderValue=_PADDING_BGR)

    def is_blank(self, centre: Array, zoom: float) -> bool:
        """Return whether the tile around `centre` has too little local contrast to contain a seed."""
        level = self._select_level(zoom / 3)
        low, high = ((centre + np.array([[-1], [1]]) * TILE_PX / 2 / zoom) / 2**level).clip(0).astype(int)
        region = self.levels[level][low[1] : high[1] + 1, low[0] : high[0] + 1]
        if not region.size:
            return True
        return bool(cv2.morphologyEx(region, cv2.MORPH_GRADIENT, np.ones((5, 5))).max() < _MIN_SEED_CONTRAST)

    def _select_level(self, zoom: float) -> int:
        return min(max(math.ceil(math.log2(_MIN_LEVEL_ZOOM / zoom)), 0), len(self.levels) - 1)


def compute_tile_centres(image_size: Array, zoom: float) -> Array:
    """Return tile centres such that each point of the image lies inside the margins of exactly one tile."""
    columns, rows = (np.arange(count) + 0.5 for count in np.ceil(image_size * zoom / TILE_STEP_PX - 1e-6))
    return np.stack(np.meshgrid(columns, rows), axis=2).reshape(-1, 2) * TILE_STEP_PX / zoom


def compute_patch_zooms(box_sizes: Array, zoom: float) -> Array:
    """Return each box's patch zoom: `zoom`, or less if the box includes a long root and would not fit."""
    zooms: Array = np.minimum(zoom, _MAX_PATCH_BOX_PX / box_sizes.max(axis=-1))
    return zooms


def build_mosaic(patches: Sequence[ImageArray]) -> ImageArray:
    """Arrange equal square `patches` into one tile in row-major order, repeating them if there are too few."""
    side_px = len(patches[0])
    per_row = TILE_PX // side_px
    stacked = np.stack([patches[index % len(patches)] for index in range(per_row**2)])
    return stacked.reshape(per_row, per_row, side_px, side_px, 3).swapaxes(1, 2).reshape(TILE_PX, TILE_PX, 3)


def compute_mosaic_centres(side_px: int) -> Array:
    """Return the centres of the squares of side `side_px` that fill a tile, in row-major order."""
    coordinates = np.arange(side_px / 2, TILE_PX, side_px)
    return np.stack(np.meshgrid(coordinates, coordinates), axis=2).reshape(-1, 2)
