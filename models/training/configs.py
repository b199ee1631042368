"""The validated, immutable settings of the training methods. This module does not import torch.

A field has the default and the limits of the corresponding option of `seedline train`.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

from seedline.models.errors import InputError
from seedline.models.speckle.map_types import MapKind
from seedline.models.training.options import (
    BackboneBlock,
    ClassifierType,
    SpeckleNetwork,
    TransferBackbone,
    WeightInitialization,
)

_Effort = Annotated[float, Field(ge=0.01, le=100)]
_SidePx = Annotated[int, Field(ge=32, le=512)]


class TrainingConfig(BaseModel):
    """The base class of every method's settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    seed: int = Field(default=0, ge=0)  # for the random number generators


class ImageTrainingConfig(TrainingConfig):
    """The settings that all methods for seed images share."""

    mm_per_px: float | None = Field(default=None, gt=0, allow_inf_nan=False)  # if unknown, the model ignores size


class CompactConfig(ImageTrainingConfig):
    """The settings of the compact method."""

    good_only: bool = False  # train on one class, and reject whatever is unlike it
    initialization: WeightInitialization = WeightInitialization.AUTO
    effort: _Effort = 1.0  # multiplies the number of training steps

    @model_validator(mode="after")
    def _check_initialization(self) -> "CompactConfig":
        if self.good_only and self.initialization is WeightInitialization.SCRATCH:
            raise InputError(
                "--good-only needs ImageNet features, because a network cannot be trained on one class. "
                "Leave out --start scratch."
            )
        return self


class HybridConfig(ImageTrainingConfig):
    """The settings of the hybrid method."""

    block: BackboneBlock = BackboneBlock.VGG16_3
    classifier: ClassifierType = ClassifierType.LR
    variety: str | None = None  # train this class against all others together
    max_view_count: int = Field(default=6000, ge=1, le=20_000)  # of colour views

    @model_validator(mode="after")
    def _check_classifier(self) -> "HybridConfig":
        if self.classifier not in (ClassifierType.LR, ClassifierType.SVM):
            raise InputError(
                f"--classifier: the sorter cannot run {self.classifier.name}, which is only for `seedline compare`. "
                "Use lr or svm."
            )
        return self


class TransferConfig(ImageTrainingConfig):
    """The settings of the vgg16 method."""

    backbone: TransferBackbone = TransferBackbone.VGG16
    crop_size_px: tuple[_SidePx, _SidePx] = (224, 224)  # the longer side is the crop's length
    variety: str | None = None  # train this class against all others together
    epochs: int | None = Field(default=None, ge=1, le=10_000)  # default: 100 on a GPU, and 10 short ones on a CPU
    frozen_epochs: int | None = Field(default=None, ge=0)  # default: a fifth of the epochs
    max_views_per_epoch: int | None = Field(default=None, ge=8)  # default: ten per seed


class SpeckleConfig(TrainingConfig):
    """The settings of the speckle method."""

    network: SpeckleNetwork = SpeckleNetwork.COMPACT
    map_kind: MapKind | None = None  # default: the first kind that every seed has
    frame_count: int | None = None  # default: the largest that every seed has
    size_px: _SidePx | None = None  # of the network's input; default: 48 if compact, otherwise 224
    fold_count: int = Field(default=10, ge=1, le=10)  # how many of the ten folds are tested
    effort: _Effort = 1.0  # multiplies the compact network's training steps
    # For the pretrained networks only:
    frozen_stages: int = Field(default=3, ge=0, le=5)
    epochs: int = Field(default=30, ge=1, le=1000)
    patience: int = Field(default=15, ge=1)  # epochs without improvement before early stopping
