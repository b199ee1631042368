"""The `speckle` method: a classifier of activity maps, cross-validated by recording."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.evaluation.fingerprints import compute_exact_fingerprints
from seedline.models.model_file import Model, build_held_out, build_provenance
from seedline.models.speckle.card import SpeckleCard
from seedline.models.speckle.dataset import SpeckleDataset
from seedline.models.training.configs import SpeckleConfig
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.quantization import make_disagreement_metric, quantize_graph
from seedline.models.training.methods.speckle.dataset import select_map_spec
from seedline.models.training.methods.speckle.resnet_w import ResNetWSchedule, cross_validate, rotate_folds
from seedline.models.training.metrics import ClassificationMetrics, compute_classification_metrics
from seedline.models.training.model_builder import select_sample_crops
from seedline.models.training.nn.checkpoint import CheckpointStore
from seedline.models.training.nn.compact_network import build_compact_network
from seedline.models.training.nn.compact_trainer import BATCH_SIZE, TrainingTask, fit_networks
from seedline.models.training.nn.fine_tuning import predict_logits
from seedline.models.training.options import BackboneArchitecture, SpeckleNetwork

_COMPACT_SIZE_PX = 48
_PRETRAINED_SIZE_PX = 224
# Activity is a local feature, so deeper layers would only fit the speckle pattern.
_COMPACT_LAYERS = ((16, 4, 2), (32, 3, 2), (32, 3, 1), (64, 3, 2))
_COMPACT_EPOCHS = 8  # with more, the network overfits each seed's speckle pattern
_COMPACT_STEP_RANGE = (100, 2000)
_FULL_SCALE_HEADROOM = 1.25  # above the 99th percentile of activity
_MAX_CALIBRATION_CROPS = 256
_MAX_CALIBRATION_PIXELS = 3_200_000


class FoldResult(NamedTuple):
    """The test result of one fold."""

    test_indices: Array
    logits: Array
    metrics: ClassificationMetrics
    best_epoch: int | None  # None for the compact network, which has no early stopping


class _TrainedFold(NamedTuple):
    result: FoldResult
    network: nn.Module
    validation_f1: float


def train(
    dataset: SpeckleDataset, config: SpeckleConfig, progress: ProgressCallback, checkpoints: CheckpointStore
) -> Model[SpeckleCard]:
    """Train a speckle model. See `train_with_fold_results`."""
    return train_with_fold_results(dataset, config, progress, checkpoints)[0]


def train_with_fold_results(
    dataset: SpeckleDataset, config: SpeckleConfig, progress: ProgressCallback, checkpoints: CheckpointStore
) -> tuple[Model[SpeckleCard], list[FoldResult]]:
    """Cross-validate `config`, and return the model with the result of each fold.

    The compact network is then trained on all seeds. Of a pretrained network, the fold with the best validation F1
    becomes the model.
    """
    card, crops = _prepare_inputs(dataset, config)
    results = []
    network = None
    best_f1 = -1.0
    for fold in _train_folds(dataset, crops, config, progress, checkpoints):
        results.append(fold.result)
        if fold.validation_f1 > best_f1:
            network = fold.network
            best_f1 = fold.validation_f1
    if config.network is SpeckleNetwork.COMPACT:
        [network] = _fit_compact_networks(dataset, crops, {"on all seeds": np.arange(len(crops))}, config, progress)
    assert network is not None

    progress("Quantizing", 0)
    calibration_count = min(_MAX_CALIBRATION_CROPS, _MAX_CALIBRATION_PIXELS // card.size_px**2)
    calibration_crops = crops[np.random.default_rng(config.seed).permutation(len(crops))[:calibration_count]]
    graph = export_float_graph(network, card.input_shape)
    quantized = quantize_graph(graph, calibration_crops, make_disagreement_metric(len(dataset.classes)))
    progress("Quantizing", 1)

    tested = np.concatenate([result.test_indices for result in results])
    held_out = build_held_out(np.concatenate([result.logits for result in results]), dataset.labels[tested], tested)
    provenance = build_provenance(
        seeds=np.bincount(dataset.labels).tolist(),
        recordings=int(dataset.recording_indices.max()) + 1,
        folds=len(results),
        random_seed=config.seed,
        quantization=quantized.metadata,
    )
    card = card.model_copy(update={"provenance": provenance})
    samples = select_sample_crops(crops, dataset.labels)
    return Model(card, quantized.graphs, held_out, samples, compute_exact_fingerprints(crops)), results


def cross_validate_config(
    dataset: SpeckleDataset, config: SpeckleConfig, progress: ProgressCallback, checkpoints: CheckpointStore
) -> list[FoldResult]:
    """Return the result of each fold for `config`, without building a model."""
    crops = _prepare_inputs(dataset, config)[1]
    return [fold.result for fold in _train_folds(dataset, crops, config, progress, checkpoints)]


def _prepare_inputs(dataset: SpeckleDataset, config: SpeckleConfig) -> tuple[SpeckleCard, Array]:
    """Return the card, without provenance, and the network input of every seed."""
    map_kind, frame_count = select_map_spec(dataset, config.map_kind, config.frame_count)
    seeds = dataset.read_maps(map_kind, frame_count)
    peaks = [np.percentile(seed.maps[map_kind, frame_count], 99) for seed in seeds]
    full_scale = _FULL_SCALE_HEADROOM * float(np.percentile(peaks, 99))
    if not full_scale:
        raise InputError(f"{dataset.paths[0].parent}: these maps show no activity at all. Check the recordings.")
    is_pretrained = config.network is not SpeckleNetwork.COMPACT
    card = SpeckleCard(
        method=config.network.value,
        classes=dataset.classes,
        simulated=dataset.simulated,
        provenance={},
        map_kind=map_kind,
        frame_count=frame_count,
        fps=dataset.fps,
        full_scale=full_scale,
        brightness=dataset.brightness,
        area_px=dataset.area_px,
        size_px=config.size_px or (_PRETRAINED_SIZE_PX if is_pretrained else _COMPACT_SIZE_PX),
        pseudocolour=is_pretrained,  # a colour map exposes the absolute activity level to ImageNet features
    )
    return card, np.stack([card.build_model_input(seed) for seed in seeds])


def _train_folds(
    dataset: SpeckleDataset,
    crops: Array,
    config: SpeckleConfig,
    progress: ProgressCallback,
    checkpoints: CheckpointStore,
) -> Iterator[_TrainedFold]:
    if config.network is not SpeckleNetwork.COMPACT:
        schedule = ResNetWSchedule(
            architecture=BackboneArchitecture(config.network.value),
            frozen_stages=config.frozen_stages,
            epochs=config.epochs,
            patience=config.patience,
            seed=config.seed,
        )
        folds = cross_validate(crops, dataset.labels, schedule, progress, checkpoints, dataset.recording_indices)
        for fold in islice(folds, config.fold_count):
            result = FoldResult(fold.split.test, fold.test_logits, fold.test_metrics, fold.best_epoch)
            yield _TrainedFold(result, fold.network, fold.history[fold.best_epoch - 1].f1)
        return
    # The compact network has no early stopping, so it also trains on the validation folds.
    splits = rotate_folds(dataset.labels, dataset.recording_indices, config.seed)[: config.fold_count]
    training_sets = {
        f"without fold {number}": np.concatenate([split.training, split.validation])
        for number, split in enumerate(splits, 1)
    }
    networks = _fit_compact_networks(dataset, crops, training_sets, config, progress)
    for network, split in zip(networks, splits, strict=True):
        logits = predict_logits(network, crops[split.test])
        labels = dataset.labels[split.test]
        loss = nn.functional.cross_entropy(torch.from_numpy(logits), torch.from_numpy(labels))
        metrics = compute_classification_metrics(logits, labels, float(loss))
        yield _TrainedFold(FoldResult(split.test, logits, metrics, None), network, 0.0)


def _fit_compact_networks(
    dataset: SpeckleDataset,
    crops: Array,
    training_sets: Mapping[str, Array],
    config: SpeckleConfig,
    progress: ProgressCallback,
) -> list[nn.Sequential]:
    """Train one network for each of `training_sets`, which maps a progress title to crop indices."""
    base_step_count = float(np.clip(_COMPACT_EPOCHS * len(crops) / BATCH_SIZE, *_COMPACT_STEP_RANGE))
    step_count = max(round(config.effort * base_step_count), _COMPACT_STEP_RANGE[0] // 2)
    tasks = [TrainingTask(f"Training {title}", indices, step_count) for title, indices in training_sets.items()]
    torch.manual_seed(config.seed)
    networks = [build_compact_network(len(dataset.classes), _COMPACT_LAYERS) for _ in tasks]
    jobs = list(zip(networks, tasks, strict=True))
    fit_networks(jobs, crops, dataset.labels, np.random.default_rng(config.seed), progress)
    return networks
