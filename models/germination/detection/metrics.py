"""Detection metrics: AP, mAP and F1 as COCO defines them, and the errors of the counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seedline.models.arrays import Array
from seedline.models.germination.detection.boxes import (
    GERMINATED,
    UNGERMINATED,
    AnnotatedImage,
    Detections,
    compute_iou_matrix,
)

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclass(frozen=True, slots=True)
class DetectionMetrics:
    """A detector's metrics on a set of images.

    A class with no labelled seed has no AP, and is left out of the means. A mean of no values is NaN.
    """

    ap50: dict[str, float]  # by class
    map50: float
    map50_one_label: float  # with each detection ranked only under its more probable class
    map50_95: float
    # Precision, recall and F1 are of the counted detections of both classes, at an IoU threshold of 0.5.
    precision: float
    recall: float
    f1: float
    count_error: float  # mean absolute error, in seeds per image
    percentage_error: float  # mean absolute error of radicle emergence, in percentage points


def compute_detection_metrics(
    ground_truth: Sequence[AnnotatedImage], detections: Sequence[Detections], threshold: float = 0.0
) -> DetectionMetrics:
    """Compare each image's `detections` with its `ground_truth`.

    AP uses all detections, so include the low-confidence ones. It ranks each under both classes, by the probability
    that it is a seed of that class, and has no limit of 100 detections per image as COCO's default does. The other
    metrics count only the detections that score at least `threshold`.
    """
    all_pairs = list(zip(ground_truth, detections, strict=True))
    counted_pairs = [(truth, predicted[predicted.scores >= threshold]) for truth, predicted in all_pairs]
    aps_by_class = {}
    one_label_ap50s = []
    true_positive_count = 0
    for class_name, germinated in ((UNGERMINATED, False), (GERMINATED, True)):
        if class_count := sum(int((truth.germinated == germinated).sum()) for truth in ground_truth):
            hits = _rank_hits(all_pairs, germinated, one_label=False)
            aps_by_class[class_name] = _compute_average_precisions(hits, class_count)
            one_label_hits = _rank_hits(all_pairs, germinated, one_label=True)
            one_label_ap50s.append(_compute_average_precisions(one_label_hits, class_count)[0])
            true_positive_count += int(_rank_hits(counted_pairs, germinated, one_label=True)[0].sum())
    seed_count = sum(len(truth.boxes) for truth in ground_truth)
    prediction_count = sum(len(predicted) for _, predicted in counted_pairs)
    percentage_errors = [
        100 * abs(truth.germinated.mean() - predicted.germinated.sum() / max(len(predicted), 1))
        for truth, predicted in counted_pairs
        if len(truth.boxes)
    ]
    return DetectionMetrics(
        ap50={class_name: float(aps[0]) for class_name, aps in aps_by_class.items()},
        map50=_compute_mean([aps[0] for aps in aps_by_class.values()]),
        map50_one_label=_compute_mean(one_label_ap50s),
        map50_95=_compute_mean([aps.mean() for aps in aps_by_class.values()]),
        precision=true_positive_count / max(prediction_count, 1),
        recall=true_positive_count / max(seed_count, 1),
        f1=2 * true_positive_count / max(seed_count + prediction_count, 1),
        count_error=_compute_mean([abs(len(predicted) - len(truth.boxes)) for truth, predicted in counted_pairs]),
        percentage_error=_compute_mean(percentage_errors),
    )


def _rank_hits(pairs: Sequence[tuple[AnnotatedImage, Detections]], germinated: bool, *, one_label: bool) -> Array:
    """Return the true-positive mask of one class: a row for each IoU threshold, columns by descending confidence."""
    hits = []
    confidences = []
    for truth, detections in pairs:
        selected = detections[detections.germinated == germinated] if one_label else detections
        confidence = selected.scores * (selected.p_germinated if germinated else 1 - selected.p_germinated)
        order = np.argsort(-confidence, kind="stable")
        ious = compute_iou_matrix(selected.boxes[order], truth.boxes[truth.germinated == germinated])
        hits.append(_match_detections(ious))
        confidences.append(confidence[order])
    return np.hstack(hits)[:, np.argsort(-np.concatenate(confidences), kind="stable")]


def _match_detections(ious: Array) -> Array:
    """Greedily match each detection (a row of `ious`) to the unmatched ground-truth box with the highest IoU."""
    hits = np.zeros((len(_IOU_THRESHOLDS), len(ious)), bool)
    unmatched = np.ones((len(_IOU_THRESHOLDS), ious.shape[1]), bool)
    for index in np.flatnonzero((ious >= _IOU_THRESHOLDS[0]).any(axis=1)):
        # The mask zeroes matched boxes. The order is reversed because COCO breaks ties in favour of the last box.
        available_ious = ious[index, ::-1] * unmatched
        hits[:, index] = available_ious.max(axis=1) >= _IOU_THRESHOLDS
        unmatched[hits[:, index], available_ious.argmax(axis=1)[hits[:, index]]] = False
    return hits


def _compute_average_precisions(hits: Array, ground_truth_count: int) -> Array:
    aps = []
    for true_positives in hits.cumsum(axis=1):
        precisions = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        aps.append(envelope[np.searchsorted(true_positives / ground_truth_count, _RECALL_LEVELS)].mean())
    return np.array(aps)


def _compute_mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else float("nan")
