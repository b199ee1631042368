"""The rice paper's comparison: each backbone block with each classifier, for each variety against the rest."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.parallel import map_in_threads
from seedline.models.segmentation.cutouts import SeedCutout
from seedline.models.training.class_balancing import sample_balanced
from seedline.models.training.dataset import ImageDataset, ProgressCallback
from seedline.models.training.methods.hybrid.classifiers import FeatureTable, fit_and_predict
from seedline.models.training.methods.hybrid.features import (
    CALIBRATION_CROP_COUNT,
    CROP_SIZE_PX,
    FeatureExtractor,
    QuantizedFeatures,
    group_by_backbone,
)
from seedline.models.training.methods.hybrid.splits import DatasetSplit
from seedline.models.training.model_builder import fit_crop_format
from seedline.models.training.options import BackboneBlock, ClassifierType

_BATCH_SIZE = 32
_MAX_PARALLEL_FITS = 4


@dataclass(frozen=True, slots=True)
class ComparisonConfig:
    """The combinations to compare."""

    blocks: Sequence[BackboneBlock]
    classifiers: Sequence[ClassifierType]
    varieties: Sequence[str | None]  # each is tested against the rest; None tests all classes at once
    seed: int


class ComparisonResult(NamedTuple):
    """The test result of one combination."""

    block: BackboneBlock
    variety: str | None
    classifier: ClassifierType
    accuracy: float  # the mean of the classes' recalls
    duration_s: float  # of fitting and testing, without feature extraction

    def to_json(self) -> dict[str, object]:
        """Return an element of `results` in `seedline compare --json`."""
        return {
            "features": self.block.value,
            "variety": self.variety,
            "head": self.classifier.value,
            "accuracy": self.accuracy,
            "seconds": self.duration_s,
        }


class _ClassificationTask(NamedTuple):
    training: Array  # seed indices
    labels: Array  # of every seed


def run_comparison(
    split: DatasetSplit, config: ComparisonConfig, progress: ProgressCallback
) -> Iterator[list[ComparisonResult]]:
    """Yield the results of each block in turn. Each backbone is run once, for all of its blocks."""
    dataset = split.dataset
    seed_count = len(dataset.labels)
    rng = np.random.default_rng(config.seed)
    crop = fit_crop_format(dataset, *CROP_SIZE_PX)

    def build_crops(seed_indices: Array) -> Array:
        return np.stack([_crop_cutout(dataset.cutouts[index], crop, dataset.mm_per_px) for index in seed_indices])

    def extract_codes(extractor: FeatureExtractor, seed_indices: Array) -> list[Array]:
        return extractor.extract_features(build_crops(seed_indices))[1]

    tasks = {variety: _build_task(dataset, split.training, variety, rng) for variety in config.varieties}
    for blocks in group_by_backbone(config.blocks):
        title = f"Extracting the features {', '.join(block.value for block in blocks)}"
        progress(title, 0)
        calibration_indices = sample_balanced(dataset.labels, split.training, CALIBRATION_CROP_COUNT, 1, rng)
        extractor = FeatureExtractor(blocks, build_crops(calibration_indices))
        features = dict(zip(blocks, extractor.allocate_features(seed_count), strict=True))
        batches = np.array_split(np.arange(seed_count), math.ceil(seed_count / _BATCH_SIZE))
        for batch, codes in zip(batches, map_in_threads(partial(extract_codes, extractor), batches), strict=True):
            for block, block_codes in zip(blocks, codes, strict=True):
                features[block].codes[batch] = block_codes
            progress(title, (batch[-1] + 1) / seed_count)
        for block in blocks:
            title = f"Fitting on {block.value}"
            progress(title, 0)
            results = []
            for result in _test_classifiers(block, features.pop(block), tasks, split.test, config):
                results.append(result)
                progress(title, len(results) / len(tasks) / len(config.classifiers))
            yield results


def _build_task(
    dataset: ImageDataset, training: Array, variety: str | None, rng: np.random.Generator
) -> _ClassificationTask:
    """For a variety, train on its seeds and an equal number of other seeds."""
    if variety is None:
        return _ClassificationTask(training, dataset.labels)
    labels = (dataset.labels != dataset.classes.index(variety)).astype(int)
    return _ClassificationTask(sample_balanced(labels, training, 2 * np.sum(labels[training] == 0), 1, rng), labels)


def _test_classifiers(
    block: BackboneBlock,
    features: QuantizedFeatures,
    tasks: Mapping[str | None, _ClassificationTask],
    test: Array,
    config: ComparisonConfig,
) -> Iterator[ComparisonResult]:
    table = FeatureTable(features.codes, features.compute_gram_matrix()[0])

    def test_combination(combination: tuple[str | None, ClassifierType]) -> ComparisonResult:
        variety, classifier = combination
        training, labels = tasks[variety]
        start_s = time.perf_counter()
        is_correct = fit_and_predict(classifier, table, training, labels[training], test, config.seed) == labels[test]
        recalls = np.bincount(labels[test], is_correct) / np.bincount(labels[test])
        return ComparisonResult(block, variety, classifier, float(recalls.mean()), time.perf_counter() - start_s)

    combinations = [(variety, classifier) for variety in tasks for classifier in config.classifiers]
    return map_in_threads(test_combination, combinations, max_workers=_MAX_PARALLEL_FITS)


def _crop_cutout(cutout: SeedCutout, crop: CropFormat, photo_mm_per_px: float | None) -> Array:
    """Scale and centre `cutout` in a crop, without the blur and noise of belt rendering."""
    if crop.mm_per_px and photo_mm_per_px:
        zoom = cutout.step_px * photo_mm_per_px / crop.mm_per_px
    else:
        zoom = cutout.step_px * 0.9 * min(crop.length_px / cutout.length_px, crop.width_px / cutout.width_px)
    size = np.maximum(np.round(zoom * np.array(cutout.pixels.shape[1::-1])), 1).astype(int)
    pixels = cv2.resize(cutout.pixels, size.tolist(), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)
    crop_size = crop.length_px, crop.width_px
    return cv2.warpAffine(pixels, np.column_stack([np.eye(2), (crop_size - size) // 2]), crop_size)
