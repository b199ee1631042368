"""Calibration tiles and an error metric for quantizing a dish model."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array
from seedline.models.decision import compute_sigmoid
from seedline.models.errors import InputError
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.decoding import (
    CELL_FIELD_COUNT,
    GERMINATED_INDEX,
    OBJECTNESS_INDEX,
)
from seedline.models.germination.detection.detector import DishDetector
from seedline.models.io.images import read_image
from seedline.models.runtimes.base import Runtime

MAX_DISAGREEMENT_RATE = 0.04  # of single cells. A seed's result averages several cells and patches, so it errs less.
_MAX_IMAGE_COUNT = 8


def collect_calibration_tiles(
    card: DishCard, runtime: Runtime, paths: Sequence[Path], max_tile_count: int = 32
) -> Array:
    """Run the detector on the unlabelled images at `paths`, and return a sample of its tiles that contain seeds."""
    recorder = _TileRecordingRuntime(runtime)
    for path in paths[:: math.ceil(len(paths) / _MAX_IMAGE_COUNT)]:
        DishDetector(card, recorder).detect_seeds(read_image(path))
    if not recorder.tiles:
        raise InputError(f"{paths[0]}: the model finds no seed there. Use images like those that it was trained on.")
    tiles = sorted(recorder.tiles, key=lambda tile: tile.sum())  # threads recorded them in arbitrary order
    return np.stack(tiles[:: math.ceil(len(tiles) / max_tile_count)])


def compute_disagreement_rate(float_logits: Array, quantized_logits: Array) -> float:
    """Return the expected fraction of the cells' detections that quantization loses, adds or reclassifies."""
    before = compute_sigmoid(float_logits.reshape(-1, CELL_FIELD_COUNT))
    after = compute_sigmoid(quantized_logits.reshape(-1, CELL_FIELD_COUNT))
    changes = np.abs(before - after)
    weights = np.maximum(before[:, OBJECTNESS_INDEX], after[:, OBJECTNESS_INDEX])
    weights[weights < min(0.5, weights.max())] = 0
    cell_changes = np.maximum(changes[:, OBJECTNESS_INDEX], changes[:, GERMINATED_INDEX])
    return float(weights @ cell_changes / max(weights.sum(), 1))


class _TileRecordingRuntime:
    """Wraps a runtime, and records each tile in which it detects a seed."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.name = runtime.name
        self.tiles: list[Array] = []

    def compute_logits(self, crops: Array) -> Array:
        logits = self._runtime.compute_logits(crops)
        self.tiles.extend(crops[logits[:, OBJECTNESS_INDEX::CELL_FIELD_COUNT].max(axis=1) > 0])
        return logits

    def close(self) -> None:
        pass
