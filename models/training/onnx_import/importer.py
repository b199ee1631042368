"""Conversion of an external ONNX network and labelled images to a model that the line can run."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.classifier import crop_seeds
from seedline.models.errors import InputError
from seedline.models.io.images import list_class_images, map_images
from seedline.models.io.listing import find_class_index
from seedline.models.model_file import FLOAT_GRAPH, CropCard, Model, build_provenance
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.belt_rendering import concatenate_views, render_views
from seedline.models.training.class_appearance import measure_class_appearance
from seedline.models.training.class_balancing import MAX_VIEWS_PER_SEED, require_every_class, sample_balanced
from seedline.models.training.dataset import ImageDataset, ProgressCallback, read_image_dataset
from seedline.models.training.folds import assign_folds
from seedline.models.training.graphs.ood_detection import (
    add_unknown_score,
    compute_embeddings,
    compute_ood_scores_by_fold,
    fit_mahalanobis_model,
)
from seedline.models.training.model_builder import build_view_held_out, select_sample_crops
from seedline.models.training.onnx_import.crop_adapter import (
    SeedPose,
    build_crop_graph,
    measure_seed_pose,
    select_framing,
)
from seedline.models.training.onnx_import.network import ExternalNetwork, read_external_network
from seedline.models.training.onnx_import.preprocessing import InputPreprocessing, predict_labels, suggest_options

SIGNIFICANT_ACCURACY_DROP = 0.05  # in accuracy
_MAX_PROBE_IMAGE_COUNT = 300
_MAX_OPTION_SEARCH_IMAGE_COUNT = 90
_VIEW_COUNT = 2400
_FOLD_COUNT = 4


@dataclass(frozen=True, slots=True)
class ImportConfig:
    """What the user states about an external network and its images."""

    class_names: Sequence[str] | None  # in the order of the network's outputs; None for the directories' order
    input_size: tuple[int, int] | None  # rows and columns; None if the network fixes them
    preprocessing: InputPreprocessing
    photo_mm_per_px: float | None


class ImportResult(NamedTuple):
    """An imported model, with the network's accuracy before and after the crop adapter."""

    model: Model[CropCard]
    image_accuracy: float  # on full images, with the network's own preprocessing
    crop_accuracy: float  # on the same images, cropped as `classify` crops them


class _NetworkProbeResult(NamedTuple):
    accuracy: float
    poses: list[SeedPose]  # of the images that show one seed
    scale_factors: Array  # of the same images


def import_network(
    path: Path,
    directories: Sequence[Path],
    config: ImportConfig,
    progress: ProgressCallback,
) -> ImportResult:
    """Convert the ONNX network at `path` to a model, and validate it on the images in `directories`."""
    preprocessing = config.preprocessing
    network = read_external_network(path, config.input_size)
    class_images = list_class_images(directories)
    rng = np.random.default_rng(0)
    classes = tuple(config.class_names or class_images)
    _check_dimensions(path, network, preprocessing, classes)
    label_by_name = _map_directories_to_labels(class_images, classes, directories[0])
    images_per_class = -(-_MAX_PROBE_IMAGE_COUNT // len(classes))
    probe_items = [
        (image_paths[index], label_by_name[name])
        for name, image_paths in class_images.items()
        for index in rng.permutation(len(image_paths))[:images_per_class]
    ]
    paths, true_labels = zip(*(probe_items[position] for position in rng.permutation(len(probe_items))), strict=True)
    progress("Testing the network", 0)
    probe = _probe_network(path, network, preprocessing, paths, np.array(true_labels), classes)
    progress("Testing the network", 1)

    dataset = read_image_dataset(directories, progress, config.photo_mm_per_px)
    dataset = replace(
        dataset, classes=classes, labels=np.array([label_by_name[name] for name in dataset.classes])[dataset.labels]
    )
    is_color = dataset.is_color and network.input_shape[0] > 1
    framing = select_framing(
        probe.poses, probe.scale_factors, network.input_shape[1:], dataset.mm_per_px, is_color=is_color
    )
    provenance = build_provenance(
        network=path.name,
        network_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        preprocessing=asdict(preprocessing),
        background_bgr=framing.background,
        photographs=dataset.image_count,
        seeds=np.bincount(dataset.labels).tolist(),
    )
    card = CropCard(
        method="export", classes=classes, crop=framing.crop, photo_mm_per_px=dataset.mm_per_px, provenance=provenance
    )
    graph = build_crop_graph(network, preprocessing, framing)
    accuracy = _measure_crop_accuracy(card, graph, paths, true_labels)
    if framing.size_is_lost and accuracy < probe.accuracy - SIGNIFICANT_ACCURACY_DROP:
        raise InputError(
            f"{path}: the network depends on seed size, "
            f"and without a scale its accuracy falls from {probe.accuracy:.0%} "
            f"to {accuracy:.0%}. Give the photographs' scale with --mm-per-px."
        )
    return ImportResult(_build_validated_model(card, graph, dataset, rng, progress), probe.accuracy, accuracy)


def _probe_network(
    path: Path,
    network: ExternalNetwork,
    preprocessing: InputPreprocessing,
    paths: Sequence[Path],
    labels: Array,
    classes: Sequence[str],
) -> _NetworkProbeResult:
    """Run the network on full images, and raise InputError if the images or `preprocessing` do not match it."""

    def analyze_image(image: ImageArray) -> tuple[SeedPose | None, Array, ImageArray]:
        return (
            measure_seed_pose(image),
            preprocessing.compute_scale_factors(image, network.input_shape[1:]),
            preprocessing.resize_image(image, network.input_shape[1:]),
        )

    poses, scale_factors, resized_images = zip(*map_images(analyze_image, paths), strict=True)
    single_seed_indices = [index for index, pose in enumerate(poses) if pose]
    if len(single_seed_indices) < len(paths) / 2:
        raise InputError(
            f"{paths[poses.index(None)]}: this and most other photographs do not show one seed on a plain background. "
            "Give photographs like those that the network was trained on, with one seed each."
        )
    if suggestion := suggest_options(
        network,
        preprocessing,
        np.array(resized_images[:_MAX_OPTION_SEARCH_IMAGE_COUNT]),
        labels[:_MAX_OPTION_SEARCH_IMAGE_COUNT],
        classes,
    ):
        options, accuracy = suggestion
        raise InputError(
            f"{path}: the options do not match the network. Its accuracy is {accuracy:.0%} with: {options}"
        )
    predictions = [predict_labels(network, preprocessing, resized_image[None])[0] for resized_image in resized_images]
    return _NetworkProbeResult(
        float(np.mean(predictions == labels)), list(filter(None, poses)), np.array(scale_factors)[single_seed_indices]
    )


def _check_dimensions(
    path: Path, network: ExternalNetwork, preprocessing: InputPreprocessing, classes: Sequence[str]
) -> None:
    if len(classes) != network.class_count:
        raise InputError(
            f"{path}: it scores {network.class_count} classes, but {len(classes)} were given: {', '.join(classes)}. "
            "Each class needs a directory of images."
        )
    for option, values in (("--mean", preprocessing.mean), ("--std", preprocessing.std)):
        if len(values) not in (1, network.input_shape[0]):
            raise InputError(
                f"{option}: give one number, or one for each of the network's {network.input_shape[0]} channels."
            )


def _map_directories_to_labels(
    class_images: dict[str, list[Path]], classes: Sequence[str], directory: Path
) -> dict[str, int]:
    labels = {name: label for name in class_images if (label := find_class_index(name, classes)) is not None}
    if len(labels) != len(class_images) or len(set(labels.values())) != len(classes):
        raise InputError(
            f"{directory}: its subdirectories are {', '.join(class_images)}, but the classes are {', '.join(classes)}. "
            "Give one directory for each class, so that the line's threshold can be set."
        )
    return labels


def _build_validated_model(
    card: CropCard, graph: bytes, dataset: ImageDataset, rng: np.random.Generator, progress: ProgressCallback
) -> Model[CropCard]:
    """Add the unknown score to `graph`, and score rendered views of the seeds, from which thresholds are set."""
    parts = []
    for divisor, grey in enumerate(sorted({not card.crop.is_color, True}), 1):
        seeds = sample_balanced(
            dataset.labels, np.arange(len(dataset.labels)), _VIEW_COUNT // divisor, MAX_VIEWS_PER_SEED, rng
        )
        report_progress = partial(progress, "Rendering views for a mono camera" if grey else "Rendering views on belts")
        parts.append(
            render_views(
                dataset.cutouts, seeds, replace(card.crop, is_color=not grey), dataset.mm_per_px, rng, report_progress
            )
        )
        require_every_class(dataset, parts[-1].seed_index[~parts[-1].is_clump])
    views = concatenate_views(parts)
    labels = dataset.labels[views.seed_index]
    folds = assign_folds(dataset.labels, dataset.sources, _FOLD_COUNT)[views.seed_index]
    progress("Scoring views", 0)
    embedding, logits = compute_embeddings(graph, views.crops)
    progress("Scoring views", 1)
    ood_scores = compute_ood_scores_by_fold(embedding, logits, labels, views.is_grey, folds, len(dataset.labels))
    ood_model = fit_mahalanobis_model(embedding, labels, views.is_grey, len(dataset.labels))
    graph, rows = add_unknown_score(
        graph, ood_model, build_view_held_out(dataset, card.crop, views, logits, ood_scores)
    )
    appearance = measure_class_appearance(
        dataset.cutouts, dataset.labels, len(card.classes), card.crop, dataset.mm_per_px
    )
    return Model(card, {FLOAT_GRAPH: graph}, rows, select_sample_crops(views.crops, labels), appearance=appearance)


def _measure_crop_accuracy(card: CropCard, graph: bytes, paths: Sequence[Path], labels: Sequence[int]) -> float:
    runtime = OnnxRuntime(graph, "FP32")

    def predict_label(image: ImageArray) -> int:
        blobs, crops = crop_seeds(image, card, None)
        return int(runtime.compute_logits(crops[[blobs["area"].argmax()]]).argmax()) if len(blobs) else -1

    return float(np.mean(list(map_images(predict_label, paths)) == np.array(labels)))
