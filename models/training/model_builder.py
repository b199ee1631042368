"""The steps that all methods for seed images share: choosing the crop format, and assembling the model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.evaluation.fingerprints import compute_fingerprints
from seedline.models.model_file import CropCard, Model, build_held_out, build_provenance
from seedline.models.training.belt_rendering import RenderedViews
from seedline.models.training.class_appearance import measure_class_appearance
from seedline.models.training.class_balancing import rank_within_class
from seedline.models.training.dataset import ImageDataset
from seedline.models.training.graphs.ood_detection import MahalanobisModel, add_unknown_score
from seedline.models.training.graphs.quantization import make_disagreement_metric, quantize_graph

_SAMPLE_COUNT = 10
_CROP_MARGIN_FACTOR = 1.12


class TrainedClassifier(NamedTuple):
    """The output of a method's own training, before the unknown score is added and the graph is quantized."""

    graph: bytes  # float ONNX, with one logit per class
    crop: CropFormat
    ood_model: MahalanobisModel
    held_out: Array  # from `build_view_held_out`
    calibration_views: RenderedViews  # for quantization


def compute_crop_size(dataset: ImageDataset) -> tuple[float, float]:
    """Return the length and width that contain 99.5% of the seeds, with a margin.

    The unit is image pixels if `dataset` has a scale, and otherwise the seed's own length.
    """
    sizes = np.array([(cutout.length_px, cutout.width_px) for cutout in dataset.cutouts])
    length, width = _CROP_MARGIN_FACTOR * np.percentile(
        sizes if dataset.mm_per_px else sizes / sizes[:, :1], 99.5, axis=0
    )
    return float(length), float(width)


def fit_crop_format(dataset: ImageDataset, length_px: int, width_px: int) -> CropFormat:
    """Return a crop format of `length_px` by `width_px`, at the scale at which the seeds of `dataset` fit into it."""
    length, width = compute_crop_size(dataset)
    image_px_per_crop_px = max(length / length_px, width / width_px)
    mm_per_px = dataset.mm_per_px and float(f"{image_px_per_crop_px * dataset.mm_per_px:.3g}")
    return CropFormat(length_px, width_px, mm_per_px, dataset.is_color)


def build_view_held_out(
    dataset: ImageDataset, crop: CropFormat, views: RenderedViews, logits: Array, ood_scores: Array
) -> Array:
    """Return the held-out table of `views`, with the raw `ood_scores` as the last logit.

    `logits` and `ood_scores` must come from models that were not fitted on the sources of `views`.
    """
    return build_held_out(
        np.column_stack([logits, ood_scores]),
        dataset.labels[views.seed_index],
        dataset.sources[views.seed_index],
        is_grey=views.is_grey,
        is_clump=views.is_clump,
        area_mm2=views.area_px * (crop.mm_per_px or math.nan) ** 2,
    )


def select_sample_crops(crops: Array, labels: Array) -> Array:
    """Select a model's sample inputs from each class in turn, so that their logits differ widely."""
    return crops[np.argsort(rank_within_class(labels), kind="stable")[:_SAMPLE_COUNT]]


def build_crop_model(
    method: str, dataset: ImageDataset, classifier: TrainedClassifier, provenance: Mapping[str, object]
) -> Model[CropCard]:
    """Add the unknown score to `classifier`, quantize it, and return the complete model.

    `provenance` holds the method's own entries for the card, by stored key.
    """
    graph, held_out = add_unknown_score(classifier.graph, classifier.ood_model, classifier.held_out)
    calibration = classifier.calibration_views
    quantized = quantize_graph(graph, calibration.crops, make_disagreement_metric(len(dataset.classes)))
    card = CropCard(
        method=method,
        classes=dataset.classes,
        crop=classifier.crop,
        photo_mm_per_px=dataset.mm_per_px,
        provenance=build_provenance(
            **provenance,
            photographs=dataset.image_count,
            seeds=np.bincount(dataset.labels).tolist(),
            quantization=quantized.metadata,
        ),
    )
    samples = select_sample_crops(calibration.crops, dataset.labels[calibration.seed_index])
    appearance = measure_class_appearance(
        dataset.cutouts, dataset.labels, len(dataset.classes), classifier.crop, dataset.mm_per_px
    )
    return Model(
        card, quantized.graphs, held_out, samples, compute_fingerprints(dataset.cutouts), appearance=appearance
    )
