"""Bounding boxes of seeds: annotations, detections and their geometry.

A box is left, top, right and bottom, in pixels of the upright image. Pixel corners have integer coordinates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.io.images import read_image

UNGERMINATED = "ungerminated"
GERMINATED = "germinated"
CLASSES = (UNGERMINATED, GERMINATED)


@dataclass(frozen=True, slots=True)
class AnnotatedImage:
    """An image file and the ground-truth box and class of each seed in it."""

    path: Path
    boxes: Array  # float, one row for each seed
    germinated: Array  # bool
    crowd_boxes: Array = field(default_factory=lambda: np.zeros((0, 4)))  # around seeds with no box of their own

    def read_image(self) -> ImageArray:
        """Read the image with its crowd boxes masked out, because those are neither targets nor background."""
        image = read_image(self.path)
        if len(self.crowd_boxes):
            mask = np.zeros(image.shape[:2], bool)
            for boxes, is_masked in ((self.crowd_boxes, True), (self.boxes, False)):
                for left, top, right, bottom in boxes.round().astype(int):
                    mask[top:bottom, left:right] = is_masked
            image[mask] = np.median(image[::8, ::8], axis=(0, 1))
        return image


@dataclass(frozen=True, slots=True)
class Detections:
    """Detected seeds of both classes, with one row for each. A detector returns them in descending order of score."""

    boxes: Array
    scores: Array  # the probability that the box holds a seed
    p_germinated: Array  # the probability that it has germinated, given that it is a seed

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: Array) -> "Detections":
        return Detections(self.boxes[selection], self.scores[selection], self.p_germinated[selection])

    @property
    def germinated(self) -> Array:
        """The mask of the seeds whose more probable class is germinated."""
        return self.p_germinated >= 0.5


def concatenate_detections(parts: Sequence[Detections]) -> Detections:
    """Concatenate `parts` in order. An empty sequence gives no detections."""
    return Detections(
        np.concatenate([np.zeros((0, 4)), *(part.boxes for part in parts)]),
        np.concatenate([[], *(part.scores for part in parts)]),
        np.concatenate([[], *(part.p_germinated for part in parts)]),
    )


def build_boxes(centres: Array, sizes: Array) -> Array:
    """Return boxes from rows of (x, y) `centres` and (width, height) `sizes`."""
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def estimate_seed_size_px(boxes: Array) -> float:
    """Return the side of a typical seed's box. It uses the smaller boxes, because larger ones may include roots."""
    return float(np.quantile(np.sqrt(compute_box_sizes(boxes).prod(axis=1)), 0.3))


def compute_box_centres(boxes: Array) -> Array:
    """Return the (x, y) centre of each box."""
    centres: Array = (boxes[:, :2] + boxes[:, 2:]) / 2
    return centres


def compute_box_sizes(boxes: Array) -> Array:
    """Return the (width, height) of each box."""
    sizes: Array = boxes[:, 2:] - boxes[:, :2]
    return sizes


def compute_iou_matrix(first: Array, second: Array) -> Array:
    """Return the intersection over union, with a row for each box of `first` and a column for each of `second`."""
    overlap = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    intersection = overlap.clip(0).prod(axis=2)
    union = compute_box_sizes(first).prod(axis=1)[:, None] + compute_box_sizes(second).prod(axis=1) - intersection
    ious: Array = intersection / np.maximum(union, 1e-9)
    return ious
