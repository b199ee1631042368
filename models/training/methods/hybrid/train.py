"""The `hybrid` method: frozen ImageNet features and a linear classifier, exported as one network.

The backbone is not trained, so one forward pass gives the features for every fold.
"""

from collections.abc import Sequence

import numpy as np
from torch import nn

from seedline.models.arrays import Array
from seedline.models.model_file import CropCard, Model
from seedline.models.parallel import map_in_threads
from seedline.models.training.belt_rendering import RenderedViews, concatenate_views
from seedline.models.training.class_balancing import (
    MAX_VIEWS_PER_SEED,
    RenderBatch,
    plan_render_batches,
    relabel_one_vs_rest,
    require_every_class,
)
from seedline.models.training.configs import HybridConfig
from seedline.models.training.dataset import ImageDataset, ProgressCallback
from seedline.models.training.folds import assign_folds
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.ood_detection import compute_ood_scores_by_fold, fit_mahalanobis_model
from seedline.models.training.methods.hybrid.classifiers import fit_linear_models
from seedline.models.training.methods.hybrid.features import (
    CALIBRATION_CROP_COUNT,
    CROP_SIZE_PX,
    FeatureExtractor,
    QuantizedFeatures,
)
from seedline.models.training.metrics import fit_temperature
from seedline.models.training.model_builder import (
    TrainedClassifier,
    build_crop_model,
    build_view_held_out,
    fit_crop_format,
)
from seedline.models.training.nn.checkpoint import CheckpointStore
from seedline.models.training.options import ClassifierType

_FOLD_COUNT = 4


def train(
    dataset: ImageDataset,
    config: HybridConfig,
    progress: ProgressCallback,
    checkpoints: CheckpointStore,  # noqa: ARG001  # there is no iterative training to resume
) -> Model[CropCard]:
    """Fit `config.classifier` on the features of `config.block`."""
    rng = np.random.default_rng(config.seed)
    all_seeds = np.arange(len(dataset.labels))
    # Folds are assigned before relabelling, so that each fold contains every one of the other varieties.
    seed_folds = assign_folds(dataset.labels, dataset.sources, _FOLD_COUNT)
    dataset = relabel_one_vs_rest(dataset, config.variety)
    crop = fit_crop_format(dataset, *CROP_SIZE_PX)

    progress("Quantizing the backbone", 0)
    calibration_batches = plan_render_batches(dataset, all_seeds, CALIBRATION_CROP_COUNT, MAX_VIEWS_PER_SEED, crop, rng)
    calibration_views = concatenate_views(batch.render_views(dataset) for batch in calibration_batches)
    extractor = FeatureExtractor([config.block], calibration_views.crops)
    progress("Quantizing the backbone", 1)
    batches = list(plan_render_batches(dataset, all_seeds, config.max_view_count, MAX_VIEWS_PER_SEED, crop, rng))
    views, embeddings, features = _extract_view_features(extractor, batches, dataset, progress)

    title = f"Fitting {config.classifier.name} on {len(views.seed_index):,} views"
    progress(title, 0)
    labels = dataset.labels[views.seed_index]
    folds = seed_folds[views.seed_index]
    layer, logits = _fit_classifier(config.classifier, features, dataset, views, folds)
    del features
    progress(title, 1)

    progress("Quantizing the model", 0)
    is_single = ~views.is_clump
    ood_model = fit_mahalanobis_model(
        embeddings[is_single], labels[is_single], views.is_grey[is_single], len(all_seeds)
    )
    ood_scores = compute_ood_scores_by_fold(embeddings, logits, labels, views.is_grey, folds, len(all_seeds))
    classifier = TrainedClassifier(
        graph=export_float_graph(extractor.build_network(layer), crop.shape),
        crop=crop,
        ood_model=ood_model,
        held_out=build_view_held_out(dataset, crop, views, logits, ood_scores),
        calibration_views=calibration_views,
    )
    provenance = {
        "features": config.block.value,
        "head": config.classifier.value,
        "variety": config.variety and dataset.classes[0],
        "views": config.max_view_count,
        "seed": config.seed,
    }
    model = build_crop_model("hybrid", dataset, classifier, provenance)
    progress("Quantizing the model", 1)
    return model


def _extract_view_features(
    extractor: FeatureExtractor, batches: Sequence[RenderBatch], dataset: ImageDataset, progress: ProgressCallback
) -> tuple[RenderedViews, Array, QuantizedFeatures]:
    """Render `batches`. Return the views (without their crops, to save memory), their embeddings and their features."""

    def process_batch(batch: RenderBatch) -> tuple[RenderedViews, Array, Array] | None:
        views = batch.render_views(dataset)
        if not len(views.seed_index):
            return None
        embeddings, [codes] = extractor.extract_features(views.crops)
        return views._replace(crops=np.empty((len(codes), 0))), embeddings, codes

    [features] = extractor.allocate_features(sum(len(batch.seed_indices) for batch in batches))
    row_count = 0
    view_parts = []
    embedding_parts = []
    for views, embeddings, codes in filter(None, map_in_threads(process_batch, batches)):
        features.codes[row_count : row_count + len(codes)] = codes
        row_count += len(codes)
        view_parts.append(views)
        embedding_parts.append(embeddings)
        progress("Rendering views and extracting features", len(view_parts) / len(batches))
    filled_features = QuantizedFeatures(features.codes[:row_count], features.scale)
    return concatenate_views(view_parts), np.concatenate(embedding_parts), filled_features


def _fit_classifier(
    classifier: ClassifierType, features: QuantizedFeatures, dataset: ImageDataset, views: RenderedViews, folds: Array
) -> tuple[nn.Linear, Array]:
    """Return the layer fitted on all views, and each view's cross-validated logits. Both are calibrated to log odds."""
    labels = dataset.labels[views.seed_index]
    is_single = ~views.is_clump
    fold_masks = [folds == fold for fold in np.unique(folds)]
    training_sets = [np.flatnonzero(is_single), *(np.flatnonzero(is_single & ~mask) for mask in fold_masks)]
    require_every_class(dataset, *(views.seed_index[rows] for rows in training_sets))
    gram, divisor = features.compute_gram_matrix()
    final_model, *fold_models = fit_linear_models(classifier, gram, labels, training_sets)
    logits = np.empty((len(labels), len(dataset.classes)))
    for mask, fold_model in zip(fold_masks, fold_models, strict=True):
        logits[mask] = fold_model.compute_logits(gram)[mask]
    is_typical = (views.is_grey != dataset.is_color) & is_single
    factor = fit_temperature(logits[is_typical], labels[is_typical])
    layer = features.build_linear_layer(factor / divisor * final_model.coefficients, factor * final_model.bias)
    return layer, factor * logits
