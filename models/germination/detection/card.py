"""The model card of a dish model."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from seedline.models.arrays import Array
from seedline.models.germination.detection.boxes import CLASSES
from seedline.models.germination.detection.tiles import TILE_PX
from seedline.models.model_file import ModelCard


class AnchorBox(BaseModel):
    """A prior box, from which every cell of the feature map with stride `stride_px` regresses a seed's box."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    stride_px: Literal[8, 16, 32]
    width_px: PositiveFloat
    height_px: PositiveFloat


class DishCard(ModelCard):
    """The card of a model whose graphs take tiles and give the logits that `decoding.py` describes.

    The aliases are the keys in the model file, and must not change.
    """

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)

    kind: Literal["dish"] = "dish"
    classes: tuple[str, ...] = CLASSES
    anchors: tuple[AnchorBox, ...] = Field(min_length=1)
    patch_seed_px: PositiveFloat = Field(alias="look_px")  # a seed's size in a patch
    min_seed_px: PositiveFloat = Field(alias="least_seed_px")  # a seed's size in the most distant training image
    min_seed_fraction: PositiveFloat = Field(alias="least_seed_share")  # the same, over the image's longer side
    threshold: float = Field(0.5, gt=0, lt=1)  # the lowest score at which a seed is counted

    def accepts_inputs(self, samples: Array) -> bool:
        """Return whether `samples` is a batch of 8-bit colour tiles."""
        return samples.dtype == np.uint8 and samples.shape[1:] == (TILE_PX, TILE_PX, 3)
