"""The speckle paper's training schedule and ten-fold validation, for ResNet-W and its baseline networks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.folds import assign_folds
from seedline.models.training.metrics import ClassificationMetrics
from seedline.models.training.nn.augmentation import augment_speckle_map
from seedline.models.training.nn.backbones import TransferNetwork, build_stages
from seedline.models.training.nn.checkpoint import NO_CHECKPOINTS, CheckpointStore
from seedline.models.training.nn.fine_tuning import (
    FineTuningData,
    evaluate_logits,
    find_best_epoch,
    fine_tune_network,
    predict_logits,
)
from seedline.models.training.options import BackboneArchitecture

FOLD_COUNT = 10
_MIN_FOLD_COUNT = 3  # one each for training, validation and testing
_LEARNING_RATE = 1e-3
_VGG_RATE_FACTOR = 0.02  # VGG16 has no batch norm, and its ReLUs die at the full rate
_PLATEAU_EPOCHS = 3
_PLATEAU_FACTOR = 0.5
_LABEL_SMOOTHING = 0.1
_FOCAL_EXPONENT = 2.0


@dataclass(frozen=True, slots=True)
class ResNetWSchedule:
    """The speckle paper's `TrainingSchedule`."""

    architecture: BackboneArchitecture = BackboneArchitecture.RESNET_W
    frozen_stages: int = 3  # the stem and two residual stages, which are the paper's 25 layers
    epochs: int = 30
    patience: int = 15
    seed: int = 0
    pretrained: bool = True

    def count_frozen_stages(self, _history: Sequence[ClassificationMetrics], /) -> int:
        """Return `frozen_stages`, in every epoch."""
        return self.frozen_stages

    def compute_learning_rates(self, history: Sequence[ClassificationMetrics]) -> tuple[float, float]:
        """Halve the rates each time that validation F1 has not improved for more than `_PLATEAU_EPOCHS` epochs."""
        rate = _LEARNING_RATE
        best_f1 = -1.0
        stale_epochs = 0
        for metrics in history:
            stale_epochs = 0 if metrics.f1 > best_f1 else stale_epochs + 1
            best_f1 = max(best_f1, metrics.f1)
            if stale_epochs > _PLATEAU_EPOCHS:
                rate *= _PLATEAU_FACTOR
                stale_epochs = 0
        return rate * (_VGG_RATE_FACTOR if self.architecture is BackboneArchitecture.VGG16 else 1), rate

    def augment_crops(self, crops: Array, rng: np.random.Generator) -> Array:
        """Apply `augment_speckle_map` to each crop."""
        return np.stack([augment_speckle_map(crop, rng) for crop in crops])

    def compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the focal loss with label smoothing, which gives less weight to confidently correct seeds."""
        smoothed = torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=_LABEL_SMOOTHING)
        error_probability = 1 - logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
        return (error_probability.pow(_FOCAL_EXPONENT) * smoothed).mean()

    def compute_selection_metric(self, metrics: ClassificationMetrics) -> tuple[float, ...]:
        """Rank epochs by F1, and then by lower loss."""
        return metrics.f1, -metrics.loss


class FoldSplit(NamedTuple):
    """The crop indices of one cross-validation round."""

    training: Array
    validation: Array
    test: Array


@dataclass(frozen=True, slots=True)
class FoldTraining:
    """The network and the results of one cross-validation round."""

    network: TransferNetwork
    split: FoldSplit
    test_logits: Array
    test_metrics: ClassificationMetrics
    best_epoch: int  # from 1
    history: list[ClassificationMetrics]  # the validation metrics of each epoch


def cross_validate(
    crops: Array,
    labels: Array,
    schedule: ResNetWSchedule,
    progress: ProgressCallback,
    checkpoints: CheckpointStore = NO_CHECKPOINTS,
    sources: Array | None = None,
) -> Iterator[FoldTraining]:
    """Lazily train and yield one network per test fold. Crops with the same `sources` value stay in one fold."""
    splits = rotate_folds(labels, np.arange(len(labels)) if sources is None else sources, schedule.seed)
    for number, split in enumerate(splits, 1):
        torch.manual_seed(schedule.seed)
        stages = build_stages(schedule.architecture, pretrained=schedule.pretrained)
        network = TransferNetwork(stages, int(labels.max()) + 1)
        data = FineTuningData(crops, labels, split.training, split.validation)
        title = f"Training {schedule.architecture.value}, fold {number} of {len(splits)}"
        checkpoint = checkpoints.get_checkpoint(schedule, *data)
        history = fine_tune_network(network, schedule, data, partial(progress, title), checkpoint)
        logits = predict_logits(network, crops[split.test])
        metrics = evaluate_logits(schedule, logits, labels[split.test])
        yield FoldTraining(network, split, logits, metrics, find_best_epoch(schedule, history), history)


def rotate_folds(labels: Array, sources: Array, seed: int) -> list[FoldSplit]:
    """Return one 7:2:1 split per fold. There are fewer than ten folds if that is needed to have every class in each."""
    sources = np.unique(sources, return_inverse=True)[1]
    shuffled_sources = np.random.default_rng(seed).permutation(sources.max() + 1)[sources]
    for fold_count in range(FOLD_COUNT, _MIN_FOLD_COUNT - 1, -1):
        folds = assign_folds(labels, shuffled_sources, fold_count)
        if all(len(np.unique(folds[labels == label])) == fold_count for label in np.unique(labels)):
            break
    else:
        raise InputError(
            f"Each class needs seeds from {_MIN_FOLD_COUNT} recordings or more: for training, validation and testing. "
            f"The full validation needs {FOLD_COUNT}."
        )
    validation_fold_count = round(0.2 * fold_count)
    splits = []
    for test_fold in range(fold_count):
        offsets = (folds - test_fold) % fold_count
        splits.append(
            FoldSplit(
                training=np.flatnonzero(offsets > validation_fold_count),
                validation=np.flatnonzero((offsets > 0) & (offsets <= validation_fold_count)),
                test=np.flatnonzero(offsets == 0),
            )
        )
    return splits
