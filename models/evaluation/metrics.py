"""Accuracy, ROC curves and purity against loss, computed from a model's predictions on labelled data."""

from collections.abc import Callable, Iterable

import numpy as np

from seedline.models.arrays import Array
from seedline.models.decision import (
    compute_accept_log_odds,
    compute_thresholds,
    compute_unknown_log_odds,
    compute_unknown_threshold,
)
from seedline.models.evaluation.inputs import open_input_source
from seedline.models.evaluation.predictions import DatasetPredictions, predict_labelled_inputs
from seedline.models.evaluation.results import (
    ClassMetrics,
    ConfusionMatrix,
    EvaluationResult,
    Misclassification,
    OperatingPoint,
    TrainingOverlap,
    UnknownClassMetrics,
)
from seedline.models.io.listing import PathLike, to_path_list
from seedline.models.model_file import Model, ModelCard
from seedline.models.runtimes.base import Runtime, compute_softmax
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.statistics import Proportion, estimate_proportion

GOOD_LOSSES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_MAX_ERROR_COUNT = 24
_MAX_ROC_POINTS = 200
_MIN_UNSEEN_FRACTION = 0.1  # with fewer unseen seeds, the data is taken to be the training set itself


def evaluate_model(
    model: Model[ModelCard],
    data: PathLike | Iterable[PathLike],
    *,
    mm_per_px: float | None = None,
    runtime: Runtime | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> EvaluationResult:
    """Test a photograph, speckle or fusion model on `data`: class directories, or their parent directories.

    `mm_per_px` defaults to the scale that `seedline capture` recorded, or else to that of the training images.
    `runtime` defaults to ONNX Runtime on the CPU. `progress` receives the completed fraction.
    """
    source = open_input_source("model", model.card, to_path_list(data), mm_per_px)
    return compute_metrics(model, predict_labelled_inputs(model, source, runtime or open_cpu_runtime(model), progress))


def compute_metrics(model: Model[ModelCard], predictions: DatasetPredictions) -> EvaluationResult:
    """Compute every evaluation result from the `predictions` of `model`."""
    classes = model.card.classes
    class_count = len(classes)
    rows = predictions.rows[select_evaluated_seeds(predictions, class_count)]
    labels = rows["label"]
    unknown_threshold = compute_unknown_threshold(model.held_out, class_count)
    is_unknown = compute_unknown_log_odds(rows["logits"], class_count) > unknown_threshold
    confusion = np.zeros((len(predictions.label_names), class_count), int)
    np.add.at(confusion, (labels, rows["logits"][:, :class_count].argmax(axis=1)), 1)
    class_confusion = confusion[:class_count]

    def compute_class_metrics(label: int) -> ClassMetrics:
        in_class = labels == label
        scores = compute_accept_log_odds(rows["logits"], np.arange(model.score_count) == label)
        auc, roc_points = compute_roc_curve(scores, in_class)
        return ClassMetrics(
            seed_count=int(in_class.sum()),
            precision=estimate_proportion(int(class_confusion[label, label]), int(class_confusion[:, label].sum())),
            recall=estimate_proportion(int(class_confusion[label, label]), int(in_class.sum())),
            unknown_rate=_estimate_true_fraction(is_unknown[in_class]),
            auc=auc,
            roc_points=roc_points,
            operating_points=_compute_operating_points(model.held_out, rows, label),
        )

    overlap_sources = np.unique(predictions.rows["source"][predictions.is_training_seed])
    return EvaluationResult(
        model_digest=model.digest,
        runtime_name=predictions.runtime_name,
        is_simulated=predictions.is_simulated,
        file_count=len(predictions.paths),
        seed_count=len(rows),
        accuracy=estimate_proportion(int(class_confusion.trace()), int(class_confusion.sum())),
        has_unknown_score=model.score_count > class_count,
        classes={name: compute_class_metrics(label) for label, name in enumerate(classes)},
        unknown_classes={
            name: UnknownClassMetrics(int(in_class.sum()), _estimate_true_fraction(is_unknown[in_class]))
            for label, name in enumerate(predictions.label_names)
            if label >= class_count and (in_class := labels == label).any()
        },
        confusion=ConfusionMatrix(predictions.label_names, classes, confusion.tolist()),
        worst_errors=[
            _describe_error(predictions, index, class_count) for index in select_worst_errors(predictions, class_count)
        ],
        training_overlap=TrainingOverlap(
            is_checked=model.fingerprints is not None,
            seed_count=int(predictions.is_training_seed.sum()),
            is_excluded=len(rows) < len(predictions.rows),
            paths=[predictions.paths[source] for source in overlap_sources],
        ),
        empty_files=predictions.empty_files,
        correction=predictions.correction,
    )


def compute_roc_curve(scores: Array, is_positive: Array) -> tuple[float | None, list[list[float]]]:
    """Return the area under the ROC curve, and a subset of its [false positive rate, true positive rate] points.

    Return `(None, [])` unless there are both positives and negatives.
    """
    if is_positive.all() or not is_positive.any():
        return None, []
    ranks = np.unique(-scores, return_inverse=True)[1]
    false_rates, true_rates = (
        np.append(0, np.bincount(ranks, mask).cumsum() / mask.sum()) for mask in (~is_positive, is_positive)
    )
    area = float(np.diff(false_rates) @ (true_rates[1:] + true_rates[:-1]) / 2)
    # The points are spaced logarithmically, because a sorter operates at low false positive rates.
    ends = np.searchsorted(false_rates, np.append(0, np.geomspace(1e-4, 1, _MAX_ROC_POINTS // 2)), "right") - 1
    selected = np.unique([0, *ends, *np.minimum(ends + 1, len(false_rates) - 1)])
    return area, np.column_stack([false_rates, true_rates])[selected].round(5).tolist()


def select_evaluated_seeds(predictions: DatasetPredictions, class_count: int) -> Array:
    """Return the indices of the rows to evaluate: all but the training seeds, unless nearly all are training seeds."""
    has_class = predictions.rows["label"] < class_count
    is_training_set = np.mean(~predictions.is_training_seed[has_class]) < _MIN_UNSEEN_FRACTION
    return np.flatnonzero(~predictions.is_training_seed | is_training_set)


def select_worst_errors(predictions: DatasetPredictions, class_count: int) -> list[int]:
    """Return the row indices of the misclassified seeds with the highest confidence, in descending order."""
    indices = select_evaluated_seeds(predictions, class_count)
    indices = indices[predictions.rows["label"][indices] < class_count]
    logits = predictions.rows["logits"][indices, :class_count]
    is_wrong = logits.argmax(axis=1) != predictions.rows["label"][indices]
    confidence = compute_softmax(logits.astype(float)).max(axis=1)
    return list(map(int, indices[is_wrong][np.argsort(-confidence[is_wrong], kind="stable")[:_MAX_ERROR_COUNT]]))


def select_typical_seeds(predictions: DatasetPredictions, class_count: int) -> list[int]:
    """Return the row indices of each class's correctly labelled seeds at the 1/3 and 2/3 quantiles of its logit."""
    indices = select_evaluated_seeds(predictions, class_count)
    logits = predictions.rows["logits"][indices, :class_count]
    labels = predictions.rows["label"][indices]
    selected = []
    for label in range(class_count):
        is_correct = (labels == label) & (logits.argmax(axis=1) == label)
        if ranked := indices[is_correct][np.argsort(logits[is_correct, label])].tolist():
            selected += [ranked[rank] for rank in sorted({len(ranked) // 3, 2 * len(ranked) // 3})]
    return selected


def _describe_error(predictions: DatasetPredictions, row_index: int, class_count: int) -> Misclassification:
    row = predictions.rows[row_index]
    probabilities = compute_softmax(row["logits"][None, :class_count])[0]
    return Misclassification(
        path=predictions.paths[row["source"]],
        seed_number=predictions.get_index_in_file(row_index) + 1,
        true_class=predictions.label_names[row["label"]],
        predicted_class=predictions.label_names[probabilities.argmax()],
        probability=round(float(probabilities.max()), 5),
    )


def _compute_operating_points(held_out: Array, rows: Array, accepted_label: int) -> list[OperatingPoint]:
    """Apply the sorter's own thresholds for `accepted_label` to `rows`, at each of `GOOD_LOSSES`."""
    is_good = rows["label"] == accepted_label
    same_camera_rows = held_out[held_out["grey"] == rows["grey"].all()]
    if len(same_camera_rows):
        held_out = same_camera_rows
    if not (is_good.any() and (held_out["label"] == accepted_label).any()):
        return []
    points = []
    for good_loss in GOOD_LOSSES:
        is_accepted = compute_thresholds(held_out, [accepted_label], good_loss).compute_pass_mask(rows)
        points.append(
            OperatingPoint(
                good_loss=good_loss,
                loss=_estimate_true_fraction(~is_accepted[is_good]),
                removal=_estimate_true_fraction(~is_accepted[~is_good]),
                purity=_estimate_true_fraction(is_good[is_accepted]),
            )
        )
    return points


def _estimate_true_fraction(mask: Array) -> Proportion | None:
    return estimate_proportion(int(mask.sum()), len(mask))
