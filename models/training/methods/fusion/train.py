"""Training of a heat-damage model on ultrasound traces, infrared images or both.

Every parameter is fitted in `fit_pipeline`, from the rows that it receives alone, so cross-validation has no leak.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.evaluation.fingerprints import compute_exact_fingerprints
from seedline.models.heat_damage.card import FusionCard, InfraredImageFormat, TraceFormat, compute_trace_row
from seedline.models.heat_damage.dataset import KernelDataset
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    SensorSelection,
    TextureDescriptor,
    TraceFeatureSet,
)
from seedline.models.heat_damage.texture_features import compute_texture_features
from seedline.models.model_file import FLOAT_GRAPH, Model, build_held_out, build_provenance
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.folds import assign_folds
from seedline.models.training.methods.fusion.classifiers import ClassifierWeights, fit_classifier
from seedline.models.training.methods.fusion.config import FusionConfig
from seedline.models.training.methods.fusion.graph import build_fusion_graph
from seedline.models.training.methods.fusion.projection import fit_projection

if TYPE_CHECKING:  # it imports torch
    from seedline.models.training.nn.checkpoint import CheckpointStore

_FOLD_COUNT = 5
_SAMPLE_INPUT_COUNT = 10


class FittedClassifier(NamedTuple):
    """A projection and a classifier as an ONNX graph, and the classifier's weights."""

    graph: bytes
    weights: ClassifierWeights

    def compute_logits(self, sensor_rows: Sequence[Array]) -> Array:
        """Run the graph on `sensor_rows`, which has one array of features per sensor."""
        return OnnxRuntime(self.graph, "FP32").compute_logits(np.hstack(sensor_rows))


def train(
    dataset: KernelDataset,
    config: FusionConfig,
    progress: Callable[[str, float], None],
    checkpoints: "CheckpointStore | None" = None,  # noqa: ARG001
) -> Model[FusionCard]:
    """Cross-validate and fit a fusion model. It trains in seconds, so `checkpoints` is not used."""
    rows_by_sensor = {
        SensorSelection.TRACES.value: compute_trace_rows(dataset, config.features),
        SensorSelection.IMAGES.value: compute_texture_rows(dataset, config.texture),
    }
    sensor_rows = [rows for rows in rows_by_sensor.values() if len(rows)]
    labels = dataset.labels
    logits = _cross_validate(sensor_rows, labels, config, lambda fraction: progress("Training", 0.8 * fraction))
    fitted = fit_pipeline(sensor_rows, labels, config.fusion, config.classifier, config.seed)
    is_fused = len(sensor_rows) > 1
    single_sensor_accuracies = _measure_single_sensor_accuracies(rows_by_sensor, labels, config) if is_fused else {}
    progress("Training", 1)
    provenance = build_provenance(
        seeds=np.bincount(labels).tolist(),
        classifier=config.classifier.value,
        fusion=config.fusion.value if is_fused else None,
        dimensions=len(fitted.weights.hidden_weights),
        svm={"C": fitted.weights.penalty, "gamma": fitted.weights.gamma} if fitted.weights.gamma else None,
        accuracy=compute_balanced_accuracy(logits, labels),
        accuracy_alone=single_sensor_accuracies,
        seed=config.seed,
    )
    inputs = np.hstack(sensor_rows)
    return Model(
        _build_card(dataset, config, provenance),
        {FLOAT_GRAPH: fitted.graph},
        build_held_out(logits, labels, np.arange(len(labels))),
        inputs[np.linspace(0, len(labels) - 1, _SAMPLE_INPUT_COUNT).astype(int)],
        compute_exact_fingerprints(inputs),
    )


def compute_trace_rows(dataset: KernelDataset, feature_set: TraceFeatureSet) -> Array:
    """Return one row of trace features per kernel, or an empty array if there are no traces."""
    return np.array([compute_trace_row(features, feature_set) for features in dataset.features], np.float32)


def compute_texture_rows(dataset: KernelDataset, descriptor: TextureDescriptor) -> Array:
    """Return one row of texture features per kernel, or an empty array if there are no images."""
    return np.array([compute_texture_features(patch, descriptor) for patch in dataset.patches], np.float32)


def fit_pipeline(
    sensor_rows: Sequence[Array], labels: Array, fusion: FusionMode, classifier_type: FusionClassifierType, seed: int
) -> FittedClassifier:
    """Fit the projection and the classifier on `sensor_rows`, which has one array of features per sensor."""
    projection = fit_projection(sensor_rows, fusion)
    rows = np.hstack(sensor_rows)
    weights = fit_classifier(classifier_type, projection.standardize_rows(rows) @ projection.matrix, labels, seed)
    return FittedClassifier(build_fusion_graph(projection, weights, rows), weights)


def compute_balanced_accuracy(logits: Array, labels: Array) -> float:
    """Return the mean recall of the classes, so that always predicting the largest class scores chance."""
    is_correct = logits[:, :-1].argmax(axis=1) == labels
    return float(np.mean(np.bincount(labels, is_correct) / np.bincount(labels)))


def _measure_single_sensor_accuracies(
    rows_by_sensor: dict[str, Array], labels: Array, config: FusionConfig
) -> dict[str, float]:
    """Cross-validate each sensor alone. The swarm is skipped to save time."""
    if config.classifier is FusionClassifierType.PSO_SVM:
        config = config.model_copy(update={"classifier": FusionClassifierType.SVM})
    return {
        sensor: compute_balanced_accuracy(_cross_validate([rows], labels, config, lambda _: None), labels)
        for sensor, rows in rows_by_sensor.items()
    }


def _cross_validate(
    sensor_rows: Sequence[Array], labels: Array, config: FusionConfig, progress: Callable[[float], None]
) -> Array:
    """Return each kernel's logits from a model that was fitted and tuned without it."""
    folds = assign_folds(labels, np.arange(len(labels)), _FOLD_COUNT)
    logits = np.empty((len(labels), labels.max() + 2), np.float32)
    for fold in range(_FOLD_COUNT):
        is_test = folds == fold
        training_rows = [rows[~is_test] for rows in sensor_rows]
        fitted = fit_pipeline(training_rows, labels[~is_test], config.fusion, config.classifier, config.seed)
        logits[is_test] = fitted.compute_logits([rows[is_test] for rows in sensor_rows])
        progress((fold + 1) / _FOLD_COUNT)
    return logits


def _build_card(dataset: KernelDataset, config: FusionConfig, provenance: dict[str, object]) -> FusionCard:
    trace_format = None
    if reference := dataset.reference_trace:
        trace_format = TraceFormat(
            sample_rate_hz=reference.sample_rate_hz,
            sample_count=len(reference.volts),
            start_s=reference.start_s,
            min_peak_to_peak_v=min(features.peak_to_peak_v for features in dataset.features),
            channel=dataset.channel,
            analysis_config=dataset.analysis_config,
            feature_set=config.features,
        )
    image_format = None
    if dataset.patches:
        image_format = InfraredImageFormat(texture=config.texture, kernel_area_px=dataset.kernel_area_px)
    return FusionCard(
        method="fusion",
        classes=dataset.classes,
        simulated=dataset.simulated,
        provenance=provenance,
        trace=trace_format,
        image=image_format,
    )
