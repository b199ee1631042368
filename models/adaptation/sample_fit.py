"""Fitting the photometric correction to a sample of still images, whose classes are not known in advance."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from seedline.models.adaptation.appearance import measure_appearance
from seedline.models.adaptation.class_reference import UNKNOWN_LABEL, ClassReference
from seedline.models.adaptation.correction import NO_CORRECTION, PhotometricCorrection
from seedline.models.adaptation.crop_correction import correct_crops
from seedline.models.arrays import Array
from seedline.models.model_file import Model, ModelCard
from seedline.models.runtimes.base import Runtime, compute_softmax

ImageT = TypeVar("ImageT")
ResultT = TypeVar("ResultT")

MAX_SAMPLE_SIZE = 200
_SAMPLED_IMAGE_COUNTS = (8, MAX_SAMPLE_SIZE)  # the larger sample is read only if the smaller has too few seeds
_MIN_SAMPLE_SIZE = 20  # fewer seeds do not separate the camera from their own colors
_SEARCH_SAMPLE_SIZE = 48
_MAX_SEARCHED_CLASSES = 8
_REFINEMENT_COUNT = 2
_MIN_CORRECTION = 0.06  # a smaller one is as likely to reflect the seeds as the camera
_MIN_RECOGNIZED_FRACTION = 0.75


def fit_sample_correction(model: Model[ModelCard], runtime: Runtime, image_crops: list[Array]) -> PhotometricCorrection:
    """Return the correction under which the single seeds in `image_crops` look most like the classes of `model`.

    Seeds that already look like their predicted classes get none. Neither do seeds that no correction within the limits
    makes recognizable, because they are probably of another kind.
    """
    if model.appearance is None or sum(map(len, image_crops)) < _MIN_SAMPLE_SIZE:
        return NO_CORRECTION
    crops = _select_evenly(np.concatenate(image_crops), MAX_SAMPLE_SIZE)
    features = measure_appearance(crops)
    is_grey = (crops[..., :1] == crops[..., 1:3]).all(axis=(1, 2, 3))
    is_usable = np.isfinite(features[:, 0])
    if np.count_nonzero(is_usable) < _MIN_SAMPLE_SIZE or is_grey.any() != is_grey.all():
        return NO_CORRECTION
    crops = crops[is_usable]
    features = features[is_usable]
    reference = ClassReference.from_model(model, is_color=not is_grey.all())

    def refine_correction(correction: PhotometricCorrection) -> PhotometricCorrection | None:
        labels = reference.assign_labels(runtime.compute_logits(correct_crops(crops, correction)))
        if np.mean(labels != UNKNOWN_LABEL) < _MIN_RECOGNIZED_FRACTION:
            return None
        fit = reference.fit_to_labels(features, labels)
        return None if fit.exceeded_limit else fit.correction

    first_fit = refine_correction(NO_CORRECTION)
    if first_fit and first_fit.compute_distance(NO_CORRECTION) < _MIN_CORRECTION:
        return NO_CORRECTION
    correction: PhotometricCorrection | None = first_fit
    if not (first_fit and first_fit.is_near(NO_CORRECTION)):
        correction = _search_correction(reference, runtime, _select_evenly(crops, _SEARCH_SAMPLE_SIZE), features)
    for _ in range(_REFINEMENT_COUNT):
        correction = correction and refine_correction(correction)
    return correction or NO_CORRECTION


def _search_correction(
    reference: ClassReference, runtime: Runtime, crops: Array, features: Array
) -> PhotometricCorrection | None:
    """Assume that the seeds are a mixture, or one class in turn. Return the correction that the model fits best."""
    indices = np.arange(len(reference.classes))
    assumptions = [indices, *indices[:, None]] if len(indices) <= _MAX_SEARCHED_CLASSES else [indices]
    fits = [reference.fit_to_classes(features, class_indices) for class_indices in assumptions]

    def compute_confidence(correction: PhotometricCorrection) -> float:
        probabilities = compute_softmax(runtime.compute_logits(correct_crops(crops, correction)))
        return float(probabilities[:, : len(indices)].max(axis=1).mean())

    return max((fit.correction for fit in fits if not fit.exceeded_limit), key=compute_confidence, default=None)


def _select_evenly(rows: Array, max_count: int) -> Array:
    return rows if len(rows) <= max_count else rows[np.arange(max_count) * len(rows) // max_count]


def read_sampled_images(
    images: Sequence[ImageT],
    read_images: Callable[[Sequence[ImageT]], Iterator[ResultT]],
    get_single_crops: Callable[[ResultT], Array],
) -> tuple[list[Array], Iterator[ResultT]]:
    """Return the crops of a sample that is spread over all `images`, and the results of `read_images` for all of them.

    The sample is read at once, and the other images as the results are consumed. No image is read twice.
    """
    sampled: dict[int, ResultT] = {}
    crops: list[Array] = []
    for image_count in _SAMPLED_IMAGE_COUNTS:
        if sum(map(len, crops)) < MAX_SAMPLE_SIZE:
            spread = _select_evenly(np.arange(len(images)), image_count).tolist()
            indices = [index for index in spread if index not in sampled]
            sampled.update(zip(indices, read_images([images[index] for index in indices]), strict=True))
            crops = [get_single_crops(sampled[index]) for index in sorted(sampled)]
    others = read_images([image for index, image in enumerate(images) if index not in sampled])
    return crops, (sampled.pop(index) if index in sampled else next(others) for index in range(len(images)))
