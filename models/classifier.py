"""Classification of the seeds in still images."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.adaptation.correction import NO_CORRECTION
from seedline.models.adaptation.crop_correction import correct_crops
from seedline.models.adaptation.sample_fit import fit_sample_correction, read_sampled_images
from seedline.models.arrays import Array, ImageArray
from seedline.models.decision import compute_sigmoid, compute_unknown_log_odds, compute_unknown_threshold
from seedline.models.errors import InputError
from seedline.models.io.capture_metadata import resolve_capture_scale
from seedline.models.io.images import list_images, map_images
from seedline.models.io.listing import PathLike
from seedline.models.model_file import CropCard, Model, ModelCard
from seedline.models.parallel import group_into_batches
from seedline.models.runtimes.base import Runtime, compute_softmax
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.still_image import segment_still_image

_GEOMETRY_FIELDS = "x", "y", "length", "width", "angle", "clump"  # blob fields, in the order of `SeedPrediction`
_MIN_CONFIDENCE = 0.8  # a seed whose most likely class has a lower probability is also classified in its mirror images
_MIRROR_AXES = (1,), (2,), (1, 2)


class SeedPrediction(NamedTuple):
    """The predicted class and the position of one seed in an image."""

    image_index: int  # among all classified images, after directories are expanded
    path: Path | None  # None for an image that was given as an array
    label: str  # the most likely class, also for an unknown object
    probabilities: list[float]  # in the order of the model's classes; they add up to 1
    unknown_probability: float  # that the object belongs to none of the classes
    is_unknown: bool
    x_px: float
    y_px: float
    length_px: float
    width_px: float
    angle_rad: float
    is_clump: bool  # touching seeds that could not be split


class _CroppedImage(NamedTuple):
    crops: Array
    is_clump: Array
    geometry: list[tuple[float, float, float, float, float, bool]]  # the _GEOMETRY_FIELDS of each crop


class ImageClassifier:
    """Finds and classifies the seeds in images with one model.

    `mm_per_px` is the scale of the images, and defaults to that of the training images. `runtime` defaults to ONNX
    Runtime on the CPU. The caller closes a runtime that it passes.
    """

    def __init__(self, model: Model[ModelCard], mm_per_px: float | None = None, runtime: Runtime | None = None) -> None:
        self._card = _require_crop_card(model)
        self._model = model
        self.correction = NO_CORRECTION  # as fitted by the latest call of `classify_images`
        self._mm_per_px = mm_per_px
        self._runtime = runtime or open_cpu_runtime(model)
        self._unknown_threshold = compute_unknown_threshold(model.held_out, len(model.card.classes))

    def classify_images(self, images: Sequence[Path | Array]) -> Iterator[list[SeedPrediction]]:
        """Yield the predictions for each of `images`, which are file paths or uint8 BGR or grey arrays.

        One photometric correction is fitted to a sample of all `images`, and applied to each.
        Images are decoded and segmented in parallel. Only the calling thread uses the runtime.
        """
        sample, cropped_images = read_sampled_images(
            images, partial(map_images, self._crop_image), lambda cropped: cropped.crops[~cropped.is_clump]
        )
        self.correction = fit_sample_correction(self._model, self._runtime, sample)
        for batch in group_into_batches(enumerate(cropped_images), lambda item: len(item[1].crops)):
            scores = self._score_crops(np.concatenate([cropped.crops for _, cropped in batch]))
            for index, cropped in batch:
                path = image if isinstance(image := images[index], Path) else None
                yield [SeedPrediction._make((index, path, *next(scores), *geometry)) for geometry in cropped.geometry]

    def _crop_image(self, image: ImageArray) -> _CroppedImage:
        blobs, crops = crop_seeds(image, self._card, self._mm_per_px)
        return _CroppedImage(
            crops, blobs["clump"], list(zip(*(blobs[field].tolist() for field in _GEOMETRY_FIELDS), strict=True))
        )

    def _score_crops(self, crops: Array) -> Iterator[tuple[str, list[float], float, bool]]:
        """Return each crop's label, class probabilities, unknown probability and unknown flag."""
        if not len(crops):
            return iter(())
        classes = self._card.classes
        crops = correct_crops(crops, self.correction)
        logits = self._runtime.compute_logits(crops)
        probabilities = compute_mirrored_probabilities(self._runtime, crops, logits[:, : len(classes)])
        unknown_log_odds = compute_unknown_log_odds(logits, len(classes))
        return zip(
            [classes[index] for index in probabilities.argmax(axis=1)],
            probabilities.tolist(),
            compute_sigmoid(unknown_log_odds.astype(float)).tolist(),
            (unknown_log_odds > self._unknown_threshold).tolist(),
            strict=True,
        )


def compute_mirrored_probabilities(runtime: Runtime, crops: Array, class_logits: Array) -> Array:
    """Return the softmax of `class_logits`, which are first averaged over the mirror images of each uncertain crop."""
    probabilities = compute_softmax(class_logits)
    is_uncertain = probabilities.max(axis=1) < _MIN_CONFIDENCE
    if is_uncertain.any():
        mirrored = np.concatenate([np.flip(crops[is_uncertain], axes) for axes in _MIRROR_AXES])
        mirrored_logits = runtime.compute_logits(np.ascontiguousarray(mirrored))[:, : class_logits.shape[1]]
        views = [class_logits[is_uncertain], *np.split(mirrored_logits, len(_MIRROR_AXES))]
        probabilities[is_uncertain] = compute_softmax(np.mean(views, axis=0))
    return probabilities


def classify_images(
    model: Model[ModelCard],
    images: PathLike | Array | Iterable[PathLike | Array],
    *,
    mm_per_px: float | None = None,
    runtime: Runtime | None = None,
) -> list[SeedPrediction]:
    """Find and classify the seeds in `images`, and return one prediction per seed, in image order.

    An image is a file path or a uint8 BGR or grey array. A directory stands for all images below it. `mm_per_px`
    defaults to the scale that `seedline capture` recorded, or else to that of the training images. `runtime` defaults
    to ONNX Runtime on the CPU.
    """
    card = _require_crop_card(model)
    if (
        not isinstance(images, Iterable)
        or isinstance(images, str)
        or (isinstance(images, np.ndarray) and images.ndim < 4)
    ):
        images = [images]
    inputs: list[Path | Array] = []
    for index, image in enumerate(images):
        if not isinstance(image, str | os.PathLike | np.ndarray):
            raise InputError(f"images[{index}] must be a path or a NumPy array, not {type(image).__name__}.")
        inputs += [image] if isinstance(image, np.ndarray) else list_images([Path(image)])
    scale = resolve_image_scale(card, (image for image in inputs if isinstance(image, Path)), mm_per_px)
    return [seed for seeds in ImageClassifier(model, scale, runtime).classify_images(inputs) for seed in seeds]


def resolve_image_scale(card: CropCard, image_paths: Iterable[Path], mm_per_px: float | None) -> float | None:
    """Return `mm_per_px`, or else the captured scale, or else the training scale. None if the model ignores size."""
    if mm_per_px is not None and not 0 < mm_per_px < math.inf:
        raise InputError(f"mm_per_px: {mm_per_px} is not a positive finite number.")
    if not card.crop.mm_per_px:
        return None
    return resolve_capture_scale(image_paths, mm_per_px) or card.photo_mm_per_px


def crop_seeds(image: ImageArray, card: CropCard, mm_per_px: float | None) -> tuple[Array, Array]:
    """Segment `image`, and return its blobs and their crops in the format of `card`."""
    segmentation = segment_still_image(image)
    crops = extract_crops(segmentation, segmentation.blobs, card.crop, mm_per_px or card.photo_mm_per_px)
    return segmentation.blobs, crops


def _require_crop_card(model: Model[ModelCard]) -> CropCard:
    if not isinstance(model.card, CropCard):
        raise InputError(f"This is a {model.card.kind} model, and classifying images needs a photograph model.")
    return model.card
