"""The `compact` method, with cross-validated scores for every seed of the data set.

Accuracy varies widely between source photographs, so a threshold from a few held-out photographs would be unstable.
Instead, one network is trained per fold and scores the seeds of that fold, which covers every source. The final
network continues from the first fold's, on all seeds.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.errors import InputError
from seedline.models.model_file import CropCard, Model
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.training.belt_rendering import SEEDS_PER_FRAME, RenderedViews, concatenate_views, render_views
from seedline.models.training.class_balancing import MAX_VIEWS_PER_SEED, rank_within_class, require_every_class
from seedline.models.training.configs import CompactConfig
from seedline.models.training.dataset import ImageDataset, ProgressCallback
from seedline.models.training.folds import assign_folds
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.ood_detection import compute_embeddings, fit_mahalanobis_model
from seedline.models.training.methods.compact.design import choose_crop_format, fit_augmentation, has_large_seeds
from seedline.models.training.methods.compact.few_shot import FrozenBackbone, fit_linear_heads
from seedline.models.training.methods.compact.from_scratch import fit_compact_networks
from seedline.models.training.model_builder import (
    TrainedClassifier,
    build_crop_model,
    build_view_held_out,
)
from seedline.models.training.nn.checkpoint import CheckpointStore
from seedline.models.training.nn.compact_trainer import BATCH_SIZE, TrainingTask
from seedline.models.training.nn.device import get_training_device, has_fast_bfloat16
from seedline.models.training.options import WeightInitialization

_FOLD_COUNT = 4
_MAX_FEW_SHOT_SEEDS = 40  # per class on average; up to this, ImageNet features beat training from scratch
_EPOCHS = 90
_STEP_COUNT_RANGE = (1000, 7000)  # for the final network, before `effort` is applied
_MAX_FINE_STEP_FRACTION = 0.6  # of the highest step count, for the fine network, whose steps take longer
_MIN_STEP_COUNT = 200  # at any effort; with fewer, the final network differs too much from those of the folds
_FOLD_STEP_FRACTION = 0.5
_MAX_RECALL_DROP = 0.1

_MAX_TRAINING_VIEWS = 48_000
_FEW_SHOT_TRAINING_VIEWS = 2400
_TEST_VIEWS = 12_000
_OOD_REFERENCE_VIEWS = 8000
_CALIBRATION_VIEWS = 512
_MIN_VIEWS_PER_CLASS = 64
_MIN_BELT_COUNT = 8

_logger = logging.getLogger(__name__)


class _ViewSets(NamedTuple):
    """The views that the method uses. For a colour model, `test` and `ood_reference` include grey views."""

    training: RenderedViews
    test: RenderedViews  # each is scored by a network that was not trained on its source
    ood_reference: RenderedViews  # single seeds, on which the Mahalanobis model is fitted


def train(
    dataset: ImageDataset, config: CompactConfig, progress: ProgressCallback, checkpoints: CheckpointStore
) -> Model[CropCard]:
    """Train the compact network from scratch, or fit a linear head on frozen ImageNet features."""
    backbone = _load_backbone(dataset, config)
    rng = np.random.default_rng(config.seed)
    crop = choose_crop_format(dataset)
    step_count = _choose_step_count(dataset, config.effort)
    view_count = _FEW_SHOT_TRAINING_VIEWS if backbone else min(_MAX_TRAINING_VIEWS, round(step_count * BATCH_SIZE / 4))
    view_sets = _render_view_sets(dataset, crop, view_count, rng, progress, is_few_shot=backbone is not None)
    training, test, reference = view_sets
    folds = assign_folds(dataset.labels, dataset.sources, _FOLD_COUNT)
    reference_seeds = reference.seed_index[reference.is_grey != crop.is_color]
    require_every_class(dataset, *(reference_seeds[folds[reference_seeds] != fold] for fold in np.unique(folds)))
    for is_grey in {True, not crop.is_color}:
        require_every_class(dataset, test.seed_index[(test.is_grey == is_grey) & ~test.is_clump])

    tasks = [TrainingTask("Training on all seeds", np.flatnonzero(~training.is_clump), step_count)]
    for fold in np.unique(folds):
        crop_indices = np.flatnonzero((folds != fold)[training.seed_index] & ~training.is_clump)
        fold_step_count = round(_FOLD_STEP_FRACTION * step_count)
        tasks.append(TrainingTask(f"Training without fold {fold + 1}", crop_indices, fold_step_count))
    torch.manual_seed(config.seed)
    if backbone:
        networks = fit_linear_heads(backbone, tasks, training.crops, dataset.labels[training.seed_index], progress)
    else:
        augmentation = fit_augmentation(dataset, training)
        tasks = [task._replace(augmentation=augmentation) for task in tasks]
        networks = fit_compact_networks(dataset, tasks, training, rng, progress, checkpoints)

    graph, *fold_graphs = (export_float_graph(network, crop.shape) for network in networks)
    embeddings = compute_embeddings(graph, reference.crops)[0]
    shared_embeddings = embeddings if backbone else None  # a frozen backbone gives the same embeddings in every fold
    fold_rows: list[Array] = []
    for fold, fold_graph in zip(np.unique(folds), fold_graphs, strict=True):
        progress("Scoring the folds", len(fold_rows) / len(fold_graphs))
        fold_rows.append(_score_fold(dataset, crop, view_sets, folds == fold, fold_graph, shared_embeddings))
    progress("Scoring the folds", 1)

    reference_labels = dataset.labels[reference.seed_index]
    classifier = TrainedClassifier(
        graph=graph,
        crop=crop,
        ood_model=fit_mahalanobis_model(embeddings, reference_labels, reference.is_grey, len(dataset.labels)),
        held_out=np.concatenate(fold_rows),
        calibration_views=training.select_rows(rng.choice(tasks[0].crop_indices, _CALIBRATION_VIEWS)),
    )
    provenance = {
        "start": "imagenet" if backbone else "scratch",
        "steps": 0 if backbone else step_count,
        "random_seed": config.seed,
    }
    model = build_crop_model("compact", dataset, classifier, provenance)
    if not backbone:
        _check_convergence(model, dataset, test.select_rows(test.is_grey != crop.is_color))
    return model


def _load_backbone(dataset: ImageDataset, config: CompactConfig) -> FrozenBackbone | None:
    """Return the ImageNet backbone if `config` selects it, or None to train from scratch."""
    if config.good_only or config.initialization is WeightInitialization.IMAGENET:
        return FrozenBackbone()
    has_few_seeds = len(dataset.labels) <= _MAX_FEW_SHOT_SEEDS * len(dataset.classes)
    if config.initialization is WeightInitialization.AUTO and has_few_seeds:
        try:
            return FrozenBackbone()
        except InputError as error:
            _logger.warning("Training from scratch, which is less accurate on so few seeds. %s", error)
    return None


def _choose_step_count(dataset: ImageDataset, effort: float) -> int:
    min_step_count = _STEP_COUNT_RANGE[0]
    max_step_count = _STEP_COUNT_RANGE[1] * (_MAX_FINE_STEP_FRACTION if has_large_seeds(dataset) else 1)
    if not has_fast_bfloat16(get_training_device()):
        max_step_count /= 2
    step_count = float(np.clip(_EPOCHS * len(dataset.labels) / BATCH_SIZE, min_step_count, max_step_count))
    return max(round(effort * step_count), _MIN_STEP_COUNT)


def _render_view_sets(
    dataset: ImageDataset,
    crop: CropFormat,
    training_view_count: int,
    rng: np.random.Generator,
    progress: ProgressCallback,
    *,
    is_few_shot: bool,
) -> _ViewSets:
    def render_set(
        title: str, crop: CropFormat, view_count: int, max_repeats: int, *, has_artifacts: bool = False
    ) -> RenderedViews:
        min_repeats = np.ceil(_MIN_VIEWS_PER_CLASS / np.bincount(dataset.labels))[dataset.labels]
        repeats = np.maximum(min_repeats, round(view_count / len(dataset.labels))).clip(max=max_repeats)
        rounds = [np.flatnonzero(repeats > index) for index in range(int(repeats.max()))]
        seed_indices = rng.permutation(np.concatenate(rounds))
        # Each frame has one belt colour, so a small set is split to get enough different belts.
        parts = np.array_split(
            seed_indices, _MIN_BELT_COUNT if len(seed_indices) < _MIN_BELT_COUNT * SEEDS_PER_FRAME else 1
        )
        report_progress = partial(progress, title)
        return concatenate_views(
            render_views(
                dataset.cutouts, part, crop, dataset.mm_per_px, rng, report_progress, has_artifacts=has_artifacts
            )
            for part in parts
        )

    training = render_set("Rendering training views", crop, training_view_count, 1000, has_artifacts=not is_few_shot)
    test = render_set("Rendering test views", crop, _TEST_VIEWS, MAX_VIEWS_PER_SEED)
    is_early = np.arange(len(training.seed_index)) < _OOD_REFERENCE_VIEWS
    is_early_in_class = rank_within_class(dataset.labels[training.seed_index]) < _MIN_VIEWS_PER_CLASS
    reference = training.select_rows(is_early | is_early_in_class)
    if crop.is_color:
        grey = render_set("Rendering grey views", replace(crop, is_color=False), _TEST_VIEWS // 2, 4)
        test = concatenate_views([test, grey])
        reference = concatenate_views([reference, grey.select_rows(slice(_OOD_REFERENCE_VIEWS // 3))])
    return _ViewSets(training, test, reference.select_rows(~reference.is_clump))


def _score_fold(
    dataset: ImageDataset,
    crop: CropFormat,
    view_sets: _ViewSets,
    in_fold: Array,
    graph: bytes,
    shared_embeddings: Array | None,
) -> Array:
    """Return the held-out rows of the seeds in the mask `in_fold`, using a `graph` that was trained without them."""
    test = view_sets.test.select_rows(in_fold[view_sets.test.seed_index])
    is_outside = ~in_fold[view_sets.ood_reference.seed_index]
    reference = view_sets.ood_reference.select_rows(is_outside)
    if shared_embeddings is None:
        reference_embeddings = compute_embeddings(graph, reference.crops)[0]
    else:
        reference_embeddings = shared_embeddings[is_outside]
    reference_labels = dataset.labels[reference.seed_index]
    ood_model = fit_mahalanobis_model(reference_embeddings, reference_labels, reference.is_grey, len(dataset.labels))
    embeddings, logits = compute_embeddings(graph, test.crops)
    ood_scores = ood_model.compute_ood_scores(embeddings, logits, test.is_grey)
    return build_view_held_out(dataset, crop, test, logits, ood_scores)


def _check_convergence(model: Model[CropCard], dataset: ImageDataset, test_views: RenderedViews) -> None:
    """Raise `InputError` if the final network is clearly worse than the folds' networks on the same views.

    The held-out scores, and so the threshold, would then not describe the final network.
    """

    def compute_recalls(logits: Array, labels: Array) -> Array:
        return np.asarray(np.bincount(labels, logits[:, :-1].argmax(axis=1) == labels) / np.bincount(labels).clip(1))

    rows = model.held_out[model.held_out["grey"] != dataset.is_color]
    fold_recalls = compute_recalls(rows["logits"], rows["label"])
    final_logits = open_cpu_runtime(model).compute_logits(test_views.crops)
    final_recalls = compute_recalls(final_logits, dataset.labels[test_views.seed_index])
    worst = int((fold_recalls - final_recalls).argmax())
    if fold_recalls[worst] - final_recalls[worst] > _MAX_RECALL_DROP:
        raise InputError(
            f"Training did not converge for class '{dataset.classes[worst]}': final recall {final_recalls[worst]:.2f} "
            f"is more than {_MAX_RECALL_DROP} below cross-validation recall {fold_recalls[worst]:.2f}. "
            "Increase --effort."
        )
