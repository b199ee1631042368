"""The interface of an inference runtime, and helpers that the runtimes share."""

import math
from typing import Literal, Protocol

import numpy as np

from seedline.models.arrays import Array

RuntimeChoice = Literal["auto", "onnxruntime", "tensorrt"]
Precision = Literal["int8", "fp16", "fp32"]
_MAX_BATCH_SIZE = 256
_MAX_BATCH_VALUES = 6 << 20


class Runtime(Protocol):
    """Executes one model's network."""

    @property
    def name(self) -> str:
        """The library, the device and the precision, for display."""

    def compute_logits(self, crops: Array) -> Array:
        """Return a row of class scores for each of one or more `crops`. Any thread may call it."""

    def close(self) -> None:
        """Release the runtime's threads and device memory."""


def compute_max_batch_size(shape: tuple[int, ...]) -> int:
    """Return how many inputs of `shape` a GPU engine takes in one batch: 256 seed crops, but fewer large images."""
    return max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_VALUES // math.prod(shape)))


def compute_softmax(logits: Array) -> Array:
    """Return the class probabilities for each row of `logits`."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities: Array = exponentials / exponentials.sum(axis=1, keepdims=True)
    return probabilities


def format_single_line(message: object) -> str:
    """Return a library's message on one line and without a final period, for use inside a sentence."""
    return " ".join(str(message).split()).rstrip(".")
