"""The training target of each grid cell, and the detection loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from seedline.models.arrays import Array
from seedline.models.germination.detection.boxes import compute_box_centres, compute_box_sizes
from seedline.models.germination.detection.decoding import (
    CELL_FIELD_COUNT,
    GERMINATED_INDEX,
    OBJECTNESS_INDEX,
    OFFSET_SLICE,
    SIZE_SLICE,
    AnchorGrid,
)
from seedline.models.training.methods.germination.tile_sampler import TrainingTile

# Radii are distances from a box's centre, in box sizes.
_POSITIVE_RADIUS = 0.17  # cells within it must detect the seed
_IGNORE_RADIUS = 0.33  # cells within it may detect the seed
_SMALL_BOX_IGNORE_RADIUS = 0.24
_MIN_BOX_STRIDES = 3.6  # a smaller box is treated as this large, so that it cannot fall between cells
_MAX_ANCHOR_RATIO = 4  # an anchor matches boxes whose sides are within this factor of its own
_ANNOTATION_PROBABILITY = 0.9  # that a seed has a box. This bounds the loss from a seed that was overlooked.
_CLASS_LOSS_WEIGHT = 1.5
_BOX_LOSS_WEIGHT = 2.0


class CellTargets(NamedTuple):
    """The loss weights and target values for one tile. Each array has one row for each grid cell."""

    positive_weights: Array
    negative_weights: Array
    box_weights: Array
    class_weights: Array
    germinated: Array
    offsets: Array  # x and y, in strides
    sizes: Array  # width and height, in strides


def build_targets(tile: TrainingTile, grid: AnchorGrid) -> CellTargets:
    """Assign each cell of `grid` to the nearest seed in `tile`, and return its targets."""
    if not len(tile.boxes):
        zeros = np.zeros(len(grid.centres))
        placeholders = np.ones((len(grid.centres), 2))
        return CellTargets(
            positive_weights=zeros,
            negative_weights=zeros + 1,
            box_weights=zeros,
            class_weights=zeros,
            germinated=zeros,
            offsets=placeholders,
            sizes=placeholders,
        )
    centres = compute_box_centres(tile.boxes)
    sizes = compute_box_sizes(tile.boxes)
    dx, dy = (
        (centres[:, axis] - grid.centres[:, axis, None]) / np.maximum(sizes[:, axis], _MIN_BOX_STRIDES * grid.strides)
        for axis in (0, 1)
    )
    squared_distances = dx**2 + dy**2
    seed_indices = squared_distances.argmin(axis=1)
    distances = np.sqrt(squared_distances.min(axis=1))
    is_required = tile.detection_mask[seed_indices]
    anchor_matches = _match_anchors(grid.anchors, sizes, seed_indices)
    is_near = is_required & anchor_matches & (distances <= _IGNORE_RADIUS)
    is_small = sizes[seed_indices].max(axis=1) <= 3 * grid.strides[:, 0]
    is_far = distances > np.select([~is_required, is_small], [0.5, _SMALL_BOX_IGNORE_RADIUS], _IGNORE_RADIUS)

    def normalize_per_seed(mask: Array) -> Array:
        """Return weights that are 0 outside `mask` and sum to 1 for each seed, however many cells it has."""
        weights: Array = mask / np.bincount(seed_indices, mask).clip(1)[seed_indices]
        return weights

    return CellTargets(
        positive_weights=is_near & (distances <= _POSITIVE_RADIUS),
        negative_weights=is_far | ~anchor_matches,
        box_weights=normalize_per_seed(is_near),
        class_weights=normalize_per_seed(is_near & tile.classification_mask[seed_indices]),
        germinated=tile.germinated[seed_indices],
        offsets=(centres[seed_indices] - grid.centres) / grid.strides,
        sizes=sizes[seed_indices] / grid.strides,
    )


def _match_anchors(anchors: Array, sizes: Array, seed_indices: Array) -> Array:
    """Return whether each cell's anchor matches its seed's size. A box that matches no anchor gets the closest."""
    log_ratios = np.abs(np.log(sizes[seed_indices] / anchors)).max(axis=1)
    min_log_ratios = np.full(len(sizes), np.inf)
    np.minimum.at(min_log_ratios, seed_indices, log_ratios)
    matches: Array = log_ratios <= np.maximum(min_log_ratios[seed_indices], math.log(_MAX_ANCHOR_RATIO))
    return matches


def compute_detection_loss(logits: torch.Tensor, targets: Sequence[CellTargets], grid: AnchorGrid) -> torch.Tensor:
    """Return the weighted sum of the objectness, class and box losses for a batch of tiles."""

    def to_tensor(array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(logits.device, torch.float32)

    positive_weights, negative_weights, box_weights, class_weights, germinated, offsets, sizes = (
        to_tensor(np.stack(arrays)) for arrays in zip(*targets, strict=True)
    )
    cells = logits.float().reshape(len(logits), -1, CELL_FIELD_COUNT)
    objectness_loss = -(
        positive_weights * logsigmoid(cells[..., OBJECTNESS_INDEX])
        + negative_weights * torch.log1p(-_ANNOTATION_PROBABILITY * cells[..., OBJECTNESS_INDEX].sigmoid())
    ).sum()
    class_loss = binary_cross_entropy_with_logits(
        cells[..., GERMINATED_INDEX], germinated, class_weights, reduction="sum"
    )
    has_box = box_weights > 0
    predicted_sizes = to_tensor(grid.anchors / grid.strides) * cells[..., SIZE_SLICE].clamp(-4, 4).exp()
    ious = compute_complete_iou(
        cells[..., OFFSET_SLICE][has_box], predicted_sizes[has_box], offsets[has_box], sizes[has_box]
    )
    box_loss = box_weights[has_box] @ (1 - ious)
    return (
        objectness_loss / positive_weights.sum().clamp(20)
        + _CLASS_LOSS_WEIGHT * class_loss / class_weights.sum().clamp(4)
        + _BOX_LOSS_WEIGHT * box_loss / box_weights.sum().clamp(4)
    )


def compute_complete_iou(
    centres: torch.Tensor, sizes: torch.Tensor, true_centres: torch.Tensor, true_sizes: torch.Tensor
) -> torch.Tensor:
    """Return the IoU minus penalties for centre distance and aspect ratio (Zheng and others, Distance-IoU Loss)."""
    low = centres - sizes / 2
    high = centres + sizes / 2
    true_low = true_centres - true_sizes / 2
    true_high = true_centres + true_sizes / 2
    intersection = (high.minimum(true_high) - low.maximum(true_low)).clamp(0).prod(1)
    iou = intersection / (sizes.prod(1) + true_sizes.prod(1) - intersection)
    squared_diagonal = (high.maximum(true_high) - low.minimum(true_low)).square().sum(1)
    aspect_error = (2 / math.pi * (torch.atan2(*sizes.T) - torch.atan2(*true_sizes.T))).square()
    distance_penalty = (centres - true_centres).square().sum(1) / squared_diagonal
    return iou - distance_penalty - (aspect_error / (1 - iou + aspect_error + 1e-7)).detach() * aspect_error
