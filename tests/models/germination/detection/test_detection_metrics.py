"""Detection metrics, against pycocotools and against values computed directly."""

from pathlib import Path

import numpy as np
import pytest

from seedline.models.germination.detection.boxes import CLASSES, AnnotatedImage, Detections
from seedline.models.germination.detection.metrics import compute_detection_metrics


def generate_example(rng):
    """Return an annotated image, and detections that miss, shift, duplicate and misclassify some of its boxes."""
    corners = rng.uniform(0, 200, (rng.integers(0, 30), 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 40, corners.shape)])
    truth = AnnotatedImage(Path(), boxes, rng.random(len(boxes)) < 0.6)
    source_indices = rng.integers(0, max(len(boxes), 1), len(boxes) * 3 // 2)
    scores = np.sort(rng.random(len(source_indices)).round(1))[::-1]
    p_germinated = (truth.germinated[source_indices] + rng.normal(0, 0.3, len(source_indices))).clip(0, 1)
    return truth, Detections(boxes[source_indices] + rng.uniform(-5, 5, (len(source_indices), 4)), scores, p_germinated)


@pytest.mark.peers
@pytest.mark.parametrize("one_label", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_average_precision_matches_pycocotools(seed, one_label):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng = np.random.default_rng(seed)
    ground_truth, all_detections = zip(*(generate_example(rng) for _ in range(8)), strict=True)

    def generate_coco_entries(image, seeds):
        for box, state in zip(seeds.boxes, seeds.germinated, strict=True):
            yield {"image_id": image, "category_id": int(state), "bbox": [*box[:2], *(box[2:] - box[:2])]}

    annotations = [entry for image, truth in enumerate(ground_truth) for entry in generate_coco_entries(image, truth)]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(ground_truth))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [entry | {"id": index + 1, "area": 1, "iscrowd": 0} for index, entry in enumerate(annotations)],
    }
    coco.createIndex()
    results = [
        entry | {"category_id": state, "score": score * (probability if state else 1 - probability)}
        for image, detections in enumerate(all_detections)
        for entry, score, probability in zip(
            generate_coco_entries(image, detections), detections.scores, detections.p_germinated, strict=True
        )
        for state in ([entry["category_id"]] if one_label else [0, 1])
    ]
    reference = COCOeval(coco, coco.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    precision = reference.eval["precision"][..., 0, -1]

    metrics = compute_detection_metrics(ground_truth, all_detections)
    if one_label:
        assert metrics.map50_one_label == pytest.approx(precision[0].mean(), abs=1e-9)
        return
    assert [metrics.ap50[name] for name in CLASSES] == pytest.approx(precision[0].mean(axis=0), abs=1e-9)
    assert (metrics.map50, metrics.map50_95) == pytest.approx((precision[0].mean(), precision.mean()), abs=1e-9)


def test_f1_and_count_errors_use_only_detections_above_threshold():
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10.0]])
    truth = AnnotatedImage(Path(), boxes, np.array([True, True, True, False]))
    detections = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.1]), np.array([1, 1, 0, 0.0]))
    metrics = compute_detection_metrics([truth], [detections], threshold=0.5)
    assert (metrics.precision, metrics.recall, metrics.f1) == pytest.approx((2 / 3, 2 / 4, 4 / 7))
    assert (metrics.count_error, metrics.percentage_error) == pytest.approx((1, 75 - 200 / 3))
    assert metrics.ap50["ungerminated"] == pytest.approx(0.5)


def test_class_without_labelled_seeds_has_no_average_precision():
    boxes = np.array([[0, 0, 10, 10.0]])
    metrics = compute_detection_metrics(
        [AnnotatedImage(Path(), boxes, np.array([True]))], [Detections(boxes, np.ones(1), np.ones(1))]
    )
    assert metrics.ap50 == {"germinated": 1}
    assert metrics.map50_95 == 1
