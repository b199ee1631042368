"""The `vgg16` method: the species paper's transfer learning. With ResNet-50 it is the rice paper's baseline."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.errors import InputError
from seedline.models.model_file import CropCard, Model
from seedline.models.parallel import map_in_threads
from seedline.models.training.belt_rendering import RenderedViews, concatenate_views
from seedline.models.training.class_balancing import (
    MAX_VIEWS_PER_SEED,
    RenderBatch,
    plan_render_batches,
    relabel_one_vs_rest,
    require_every_class,
    sample_balanced,
)
from seedline.models.training.configs import TransferConfig
from seedline.models.training.dataset import ImageDataset, ProgressCallback
from seedline.models.training.folds import assign_folds
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.ood_detection import fit_mahalanobis_model
from seedline.models.training.graphs.quantization import Int8Extractor
from seedline.models.training.metrics import ClassificationMetrics
from seedline.models.training.model_builder import (
    TrainedClassifier,
    build_crop_model,
    build_view_held_out,
    fit_crop_format,
)
from seedline.models.training.nn.augmentation import augment_seed_crop
from seedline.models.training.nn.backbones import STAGE_COUNT, TransferNetwork, build_stages
from seedline.models.training.nn.checkpoint import CheckpointStore
from seedline.models.training.nn.device import get_training_device
from seedline.models.training.nn.fine_tuning import FineTuningData, find_best_epoch, fine_tune_network
from seedline.models.training.options import BackboneArchitecture

_FULL_EPOCHS = 100  # as in the paper
_CPU_EPOCHS = 10
_CPU_VIEWS_PER_EPOCH = 320
_FOLD_COUNT = 5  # one fold is the validation set
_VIEWS_PER_SEED = 10  # in an epoch
_DENSE_WIDTH = 256
_INITIAL_RATE = 1e-3
_FINAL_RATE = 1e-4
# Each backbone's learning rate, relative to the head's.
_BACKBONE_RATE_FACTORS = {
    BackboneArchitecture.VGG16: 0.03,
    BackboneArchitecture.RESNET_50: 0.5,
}
_MAX_TRAINING_CROP_BYTES = 1 << 30
_MIN_VALIDATION_VIEWS_PER_CLASS = 8
_HELD_OUT_VIEW_RANGE = (400, 2000)
_CALIBRATION_VIEW_COUNT = 24

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TwoPhaseSchedule:
    """A `TrainingSchedule` that trains the head for `frozen_epochs` and then all layers, with a decaying rate."""

    architecture: BackboneArchitecture
    epochs: int
    frozen_epochs: int
    max_views_per_epoch: int | None = None
    has_scale: bool = False  # if True, augmentation preserves the seed's size
    seed: int = 0

    @property
    def patience(self) -> int:
        """All epochs, which disables early stopping."""
        return self.epochs

    def count_frozen_stages(self, history: Sequence[ClassificationMetrics]) -> int:
        """Freeze the whole backbone during the first `frozen_epochs`, and nothing afterwards."""
        return STAGE_COUNT if len(history) < self.frozen_epochs else 0

    def compute_learning_rates(self, history: Sequence[ClassificationMetrics]) -> tuple[float, float]:
        """Decay the rates exponentially over all epochs."""
        rate = _INITIAL_RATE * (_FINAL_RATE / _INITIAL_RATE) ** (len(history) / self.epochs)
        return rate * _BACKBONE_RATE_FACTORS[self.architecture], rate

    def augment_crops(self, crops: Array, rng: np.random.Generator) -> Array:
        """Apply `augment_seed_crop` to each crop."""
        return np.stack([augment_seed_crop(crop, rng, preserve_size=self.has_scale) for crop in crops])

    def compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the cross-entropy."""
        return torch.nn.functional.cross_entropy(logits, labels)

    def compute_selection_metric(self, metrics: ClassificationMetrics) -> tuple[float, ...]:
        """Rank epochs by lower loss."""
        return (-metrics.loss,)


def train(
    dataset: ImageDataset, config: TransferConfig, progress: ProgressCallback, checkpoints: CheckpointStore
) -> Model[CropCard]:
    """Fine-tune `config.backbone`, with a fifth of the sources held out for validation."""
    schedule = _build_schedule(dataset, config)
    rng = np.random.default_rng(config.seed)
    is_validation_seed = assign_folds(dataset.labels, dataset.sources, _FOLD_COUNT) == 0
    training_seeds = np.flatnonzero(~is_validation_seed)
    validation_seeds = np.flatnonzero(is_validation_seed)
    dataset = relabel_one_vs_rest(dataset, config.variety)
    require_every_class(dataset, training_seeds, validation_seeds)
    width_px, length_px = sorted(config.crop_size_px)  # a seed's long axis is horizontal in a crop
    crop = fit_crop_format(dataset, length_px, width_px)
    torch.manual_seed(config.seed)
    network = TransferNetwork(build_stages(schedule.architecture), len(dataset.classes), _DENSE_WIDTH)

    full_epoch_size = _VIEWS_PER_SEED * len(training_seeds)
    epoch_size = min(full_epoch_size, schedule.max_views_per_epoch or full_epoch_size)
    pool_size = min(full_epoch_size, epoch_size * schedule.epochs, _MAX_TRAINING_CROP_BYTES // math.prod(crop.shape))
    held_out_count = int(np.clip(epoch_size, *_HELD_OUT_VIEW_RANGE))
    batches = [
        *plan_render_batches(dataset, training_seeds, pool_size, pool_size, crop, rng),
        *plan_render_batches(dataset, validation_seeds, held_out_count, MAX_VIEWS_PER_SEED, crop, rng),
    ]
    views = concatenate_views(_render_batches(batches, dataset, progress))
    labels = dataset.labels[views.seed_index]
    is_held_out = is_validation_seed[views.seed_index]
    training = np.flatnonzero(~is_held_out & ~views.is_clump)
    candidates = np.flatnonzero(is_held_out & ~views.is_clump & (views.is_grey != crop.is_color))
    require_every_class(dataset, views.seed_index[training], views.seed_index[candidates])
    validation_count = max(epoch_size // 4, _MIN_VALIDATION_VIEWS_PER_CLASS * len(dataset.classes))
    validation = sample_balanced(labels, candidates, validation_count, 1, rng)

    data = FineTuningData(views.crops, labels, training, validation, epoch_size)
    title = f"Training {schedule.architecture.value} for {schedule.epochs} epochs of {epoch_size:,} views"
    checkpoint = checkpoints.get_checkpoint(schedule, *data)
    history = fine_tune_network(network, schedule, data, partial(progress, title), checkpoint)

    progress("Testing and quantizing", 0)
    reference = views.select_rows(sample_balanced(labels, training, held_out_count, 1, rng))
    graph = export_float_graph(network, crop.shape)
    classifier = _score_held_out_views(graph, dataset, crop, reference, views.select_rows(is_held_out))
    progress("Testing and quantizing", 0.7)
    provenance = {
        "network": schedule.architecture.value,
        "crop_px": [length_px, width_px],
        "sized": schedule.has_scale,
        "variety": config.variety and dataset.classes[0],
        "epochs": schedule.epochs,
        "frozen_epochs": schedule.frozen_epochs,
        "epoch_views": schedule.max_views_per_epoch,
        "seed": config.seed,
        "best_epoch": find_best_epoch(schedule, history),
        "history": [metrics.to_json() for metrics in history],
    }
    model = build_crop_model("vgg16", dataset, classifier, provenance)
    progress("Testing and quantizing", 1)
    return model


def _build_schedule(dataset: ImageDataset, config: TransferConfig) -> TwoPhaseSchedule:
    """Resolve the defaults of `config`, which depend on whether there is a GPU."""
    epochs = config.epochs or _FULL_EPOCHS
    max_views_per_epoch = config.max_views_per_epoch
    if not config.epochs and get_training_device().type == "cpu":
        epochs = _CPU_EPOCHS
        max_views_per_epoch = max_views_per_epoch or _CPU_VIEWS_PER_EPOCH
        _logger.warning(
            "There is no GPU, so the schedule is short. The full one, --epochs %d, may take days.", _FULL_EPOCHS
        )
    frozen_epochs = math.ceil(epochs / 5) if config.frozen_epochs is None else config.frozen_epochs
    if frozen_epochs > epochs:
        raise InputError(
            f"--frozen-epochs: {frozen_epochs} is more than the {epochs} epochs in all. Increase --epochs."
        )
    return TwoPhaseSchedule(
        architecture=BackboneArchitecture(config.backbone.value),
        epochs=epochs,
        frozen_epochs=frozen_epochs,
        max_views_per_epoch=max_views_per_epoch,
        has_scale=bool(dataset.mm_per_px),
        seed=config.seed,
    )


def _render_batches(
    batches: Sequence[RenderBatch], dataset: ImageDataset, progress: ProgressCallback
) -> Iterator[RenderedViews]:
    for number, batch in enumerate(batches, 1):
        yield batch.render_views(dataset)
        progress("Rendering views", number / len(batches))


def _score_held_out_views(
    graph: bytes, dataset: ImageDataset, crop: CropFormat, reference: RenderedViews, test: RenderedViews
) -> TrainedClassifier:
    """Fit the Mahalanobis model on `reference` and score `test`, both in INT8 as on the sorter."""
    calibration_views = reference.select_rows(slice(_CALIBRATION_VIEW_COUNT))
    extractor = Int8Extractor(graph, calibration_views.crops)
    (reference_embeddings, _), (embeddings, logits) = map_in_threads(extractor, (reference.crops, test.crops))
    logits += extractor.output_offsets
    reference_labels = dataset.labels[reference.seed_index]
    ood_model = fit_mahalanobis_model(reference_embeddings, reference_labels, reference.is_grey, len(dataset.labels))
    ood_scores = ood_model.compute_ood_scores(embeddings, logits, test.is_grey)
    held_out = build_view_held_out(dataset, crop, test, logits, ood_scores)
    return TrainedClassifier(graph, crop, ood_model, held_out, calibration_views)
