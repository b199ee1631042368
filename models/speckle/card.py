"""The model card of a speckle model, and the conversion of a seed's map to the model's input."""

from typing import Literal

import cv2
import numpy as np
from pydantic import ConfigDict, Field

from seedline.models.arrays import Array, ImageArray
from seedline.models.model_file import ModelCard
from seedline.models.speckle.map_file import SeedMaps
from seedline.models.speckle.map_types import MAX_FRAME_COUNT, MapKind


class SpeckleCard(ModelCard):
    """Describes the map that a speckle model classifies, and the conditions of its training data."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["speckle"] = Field(default="speckle", alias="kind")
    map_kind: MapKind = Field(alias="map")
    frame_count: int = Field(alias="frames", ge=2, le=MAX_FRAME_COUNT)
    fps: float = Field(alias="fps", gt=0)
    full_scale: float = Field(alias="full_scale", gt=0)  # the activity that is scaled to 255, the same for every seed
    brightness: float = Field(alias="brightness", gt=0)  # the median grey level of the training seeds
    area_px: float = Field(alias="area_px", gt=0)  # their median area, which distinguishes one seed from two
    size_px: int = Field(alias="size_px", ge=16, le=1024)
    pseudocolour: bool = Field(alias="pseudocolour")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of one model input."""
        return self.size_px, self.size_px, 4

    def accepts_inputs(self, samples: Array) -> bool:
        """Return whether `samples` is a batch of inputs of this card's type and shape."""
        return samples.dtype == np.uint8 and samples.shape[1:] == self.input_shape

    def build_model_input(self, seed: SeedMaps) -> Array:
        """Return the model's input for `seed`: three channels of activity and an alpha channel."""
        levels, alpha = self._scale_map(seed, self.size_px)
        return np.dstack([_apply_colour_map(levels, alpha) if self.pseudocolour else cv2.merge([levels] * 3), alpha])

    def render_thumbnail(self, seed: SeedMaps, size_px: int) -> ImageArray:
        """Return the seed's map as a square pseudocolour BGR image."""
        return _apply_colour_map(*self._scale_map(seed, size_px))

    def _scale_map(self, seed: SeedMaps, size_px: int) -> tuple[Array, Array]:
        levels = cv2.convertScaleAbs(seed.maps[self.map_kind, self.frame_count], alpha=255 / self.full_scale)
        return _resize_to_square(levels, size_px), _resize_to_square(seed.alpha, size_px)


def _resize_to_square(plane: Array, size_px: int) -> Array:
    side = max(plane.shape)
    top = (side - plane.shape[0]) // 2
    left = (side - plane.shape[1]) // 2
    square = np.zeros((side, side), np.uint8)
    square[top : top + plane.shape[0], left : left + plane.shape[1]] = plane
    return cv2.resize(square, (size_px, size_px), interpolation=cv2.INTER_AREA if side > size_px else cv2.INTER_LINEAR)


def _apply_colour_map(levels: Array, alpha: Array) -> ImageArray:
    return cv2.multiply(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.merge([alpha] * 3), scale=1 / 255)
