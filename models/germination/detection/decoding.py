"""Decoding of the network's output for one tile.

The output is one row of logits. For each anchor, and within it for each grid cell in row-major order, it has six
values: the objectness logit, the germination logit, the box centre's offset from the cell's centre in strides (x, y),
and the logarithm of the box size relative to the anchor's (width, height).
"""

from collections.abc import Sequence

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.decision import compute_sigmoid
from seedline.models.germination.detection.boxes import Detections, build_boxes, compute_box_sizes
from seedline.models.germination.detection.card import AnchorBox
from seedline.models.germination.detection.tiles import compute_mosaic_centres

CELL_FIELD_COUNT = 6
OBJECTNESS_INDEX = 0
GERMINATED_INDEX = 1
OFFSET_SLICE = slice(2, 4)
SIZE_SLICE = slice(4, 6)
_NMS_IOU_THRESHOLD = 0.45


class AnchorGrid:
    """The grid cells of a tile, for all anchors. `centres`, `strides` and `anchors` have one row for each cell."""

    def __init__(self, anchors: Sequence[AnchorBox]) -> None:
        centres_by_anchor = [compute_mosaic_centres(anchor.stride_px) for anchor in anchors]
        shapes = np.array([(anchor.stride_px, anchor.width_px, anchor.height_px) for anchor in anchors])
        shapes = shapes.repeat([len(centres) for centres in centres_by_anchor], axis=0)
        self.centres = np.concatenate(centres_by_anchor)
        self.strides = shapes[:, :1]
        self.anchors = shapes[:, 1:]
        self.logit_count = CELL_FIELD_COUNT * len(self.centres)

    def decode_logits(self, logits: Array) -> Detections:
        """Return every cell's prediction for one tile, in cell order and in the tile's pixels."""
        cells = logits.reshape(-1, CELL_FIELD_COUNT).astype(float)
        probabilities = compute_sigmoid(cells[:, :2])
        centres = self.centres + cells[:, OFFSET_SLICE] * self.strides
        boxes = build_boxes(centres, self.anchors * np.exp(cells[:, SIZE_SLICE].clip(-4, 4)))
        return Detections(boxes, probabilities[:, OBJECTNESS_INDEX], probabilities[:, GERMINATED_INDEX])


def suppress_duplicates(detections: Detections) -> Detections:
    """Apply class-agnostic non-maximum suppression, and return the result in descending order of score."""
    rectangles = np.hstack([detections.boxes[:, :2], compute_box_sizes(detections.boxes)])
    indices = cv2.dnn.NMSBoxes(rectangles.tolist(), detections.scores.tolist(), 0, _NMS_IOU_THRESHOLD)
    return detections[np.array(indices, int).ravel()]
