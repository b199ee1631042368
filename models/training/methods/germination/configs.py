"""Training configurations for dish models: the default method, for a few images, and the YOLO-SGD paper's."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import nn

from seedline.models.arrays import Array
from seedline.models.germination.detection.card import AnchorBox
from seedline.models.germination.detection.decoding import CELL_FIELD_COUNT
from seedline.models.germination.detection.detector import SCAN_SEED_PX
from seedline.models.germination.detection.scale_prior import MIN_SEED_PX
from seedline.models.training.methods.germination.networks import QuickNetwork
from seedline.models.training.methods.germination.tile_sampler import AugmentationConfig
from seedline.models.training.methods.germination.yolo_sgd import YoloSgd
from seedline.models.training.nn.backbones import load_resnet_18

_WARM_UP_FRACTION = 0.05
_ANCHOR_SAMPLE_COUNT = 2000


class DetectorMethod(Protocol):
    """A detector's architecture and hyperparameters. `progress` is the fraction of the steps that have been taken."""

    name: ClassVar[str]
    default_step_count: ClassVar[int]
    augmentation: ClassVar[AugmentationConfig]

    def build_network(self) -> nn.Module:
        """Return a new network that has the submodules `backbone` and `heads`."""

    def compute_anchors(self, relative_sizes: Array, patch_seed_px: float) -> tuple[AnchorBox, ...]:
        """Return anchors for the labelled boxes, whose (width, height) in seed sizes are `relative_sizes`."""

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        """Return an optimizer for `network`, set to its peak learning rates."""

    def compute_learning_rate_factor(self, progress: float) -> float:
        """Return the fraction of the peak learning rate to use at `progress`."""

    def is_backbone_frozen(self, progress: float) -> bool:
        """Return whether the network's `backbone` is frozen at `progress`."""

    def to_provenance(self) -> dict[str, object]:
        """Return the settings to record in the model card, under their stored keys."""


@dataclass(frozen=True, slots=True)
class QuickMethod:
    """The default method, which fine-tunes part of an ImageNet ResNet-18 with strong augmentation."""

    name: ClassVar[str] = "quick"
    default_step_count: ClassVar[int] = 1200
    augmentation: ClassVar[AugmentationConfig] = AugmentationConfig(
        rotation_deg=45,
        saturation=0.35,
        brightness=0.3,
        noise=4,
        flips=True,
        colour_cast=0.1,
        contrast=0.3,
        stretch=0.1,
        blur_px=1.2,
        paint_probability=0.65,
    )

    def build_network(self) -> nn.Module:
        """Return a `QuickNetwork` with ImageNet weights."""
        return QuickNetwork(load_resnet_18(num_classes=0))

    def compute_anchors(self, relative_sizes: Array, patch_seed_px: float) -> tuple[AnchorBox, ...]:
        """Return one square anchor, at the geometric mean of a box's sizes in the scan and in a patch."""
        side_px = float(np.median(relative_sizes) * math.sqrt(SCAN_SEED_PX * patch_seed_px))
        return (AnchorBox(stride_px=8, width_px=side_px, height_px=side_px),)

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        """Return AdamW, with a lower learning rate for the pretrained stages."""
        parameters = dict(network.named_parameters())
        pretrained = [name for name in parameters if name.startswith(("fine.", "coarse."))]
        groups = [
            {"params": [parameters[name] for name in pretrained], "lr": 6e-4},
            {"params": [parameters[name] for name in parameters if name not in pretrained], "lr": 3e-3},
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)

    def compute_learning_rate_factor(self, progress: float) -> float:
        """Return a linear warm-up, followed by a linear decay to 0."""
        return min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))

    def is_backbone_frozen(self, progress: float) -> bool:  # noqa: ARG002
        """Return True: the backbone's edge and colour features are generic, and would take a third of the time."""
        return True

    def to_provenance(self) -> dict[str, object]:
        """Return no settings, since this method has none."""
        return {}


@dataclass(frozen=True, slots=True)
class YoloSgdMethod:
    """YOLO-SGD, with the paper's augmentation, optimizer and freezing. `YoloSgd` describes the first five fields."""

    width: float = 1.0
    depth: float = 1.0
    involution: bool = True
    evc: bool = True
    scp: bool = True
    frozen_fraction: float = 0.4  # of the steps, at the end, in which the backbone is frozen

    name: ClassVar[str] = "yolo-sgd"
    default_step_count: ClassVar[int] = 3000
    augmentation: ClassVar[AugmentationConfig] = AugmentationConfig(
        rotation_deg=15, saturation=0.35, brightness=0.25, noise=3.5
    )

    def build_network(self) -> nn.Module:
        """Return a randomly initialized `YoloSgd` with three anchors on each feature map."""
        return YoloSgd(
            3 * CELL_FIELD_COUNT, self.width, self.depth, involution=self.involution, evc=self.evc, scp=self.scp
        )

    def compute_anchors(self, relative_sizes: Array, patch_seed_px: float) -> tuple[AnchorBox, ...]:
        """Return nine k-means clusters of the box sizes in tiles. The smallest three go to the finest feature map."""
        rng = np.random.default_rng(0)
        log_relative_sizes = np.log(rng.choice(relative_sizes, _ANCHOR_SAMPLE_COUNT))
        log_seed_px = rng.uniform(math.log(MIN_SEED_PX), math.log(1.3 * patch_seed_px), (_ANCHOR_SAMPLE_COUNT, 1))
        centroids = np.exp(kmeans2(log_relative_sizes + log_seed_px, 9, minit="++", seed=rng)[0])
        sizes_by_stride = centroids[centroids.prod(axis=1).argsort()].reshape(3, 3, 2)
        return tuple(
            AnchorBox.model_validate({"stride_px": stride, "width_px": width, "height_px": height})
            for stride, sizes in zip((8, 16, 32), sizes_by_stride, strict=True)
            for width, height in sizes
        )

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        """Return SGD with Nesterov momentum."""
        return torch.optim.SGD(network.parameters(), 0.02, momentum=0.9, weight_decay=5e-4, nesterov=True)

    def compute_learning_rate_factor(self, progress: float) -> float:
        """Return a linear warm-up, followed by a cosine decay by a factor of 100, as in the paper."""
        return min(progress / _WARM_UP_FRACTION, 0.01 + 0.99 * math.cos(progress * math.pi / 2) ** 2)

    def is_backbone_frozen(self, progress: float) -> bool:
        """Return True for the last steps. The paper freezes the first steps, but its backbone is pretrained."""
        return progress > 1 - self.frozen_fraction

    def to_provenance(self) -> dict[str, object]:
        """Return the settings, named after their command-line options."""
        return {
            "width": self.width,
            "depth": self.depth,
            "involution": self.involution,
            "evc": self.evc,
            "scp": self.scp,
            "frozen": self.frozen_fraction,
        }


@dataclass(frozen=True, slots=True)
class DetectorTrainingConfig:
    """Every setting that, together with the data, determines a trained dish model."""

    method: DetectorMethod = field(default_factory=QuickMethod)
    effort: float = 1.0  # multiplies the method's number of steps
    random_seed: int = 0

    @property
    def step_count(self) -> int:
        """The number of optimizer steps."""
        return max(round(self.method.default_step_count * self.effort), 1)
