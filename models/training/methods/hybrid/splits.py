"""Train/test splits in which no source and no seed is on both sides. This module does not import torch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.evaluation.fingerprints import compute_fingerprints, match_fingerprints
from seedline.models.io.listing import find_class_index
from seedline.models.training.class_balancing import require_every_class, sample_balanced
from seedline.models.training.dataset import ImageDataset
from seedline.models.training.folds import assign_folds


class DatasetSplit(NamedTuple):
    """A data set with the seed indices of its training and test sides."""

    dataset: ImageDataset
    training: Array
    test: Array
    excluded_count: int = 0  # test seeds that were dropped because the training side has them too


def split_by_source(dataset: ImageDataset) -> DatasetSplit:
    """Split `dataset` by source in the rice paper's ratio: two thirds for training and one third for testing."""
    is_test = assign_folds(dataset.labels, dataset.sources, 3) == 0
    split = DatasetSplit(dataset, np.flatnonzero(~is_test), np.flatnonzero(is_test))
    require_every_class(dataset, split.training, split.test)
    return split


def split_with_test_set(training_set: ImageDataset, test_set: ImageDataset) -> DatasetSplit:
    """Combine two data sets with the same classes, excluding test seeds whose source or fingerprint is in training."""
    if training_set.mm_per_px and test_set.mm_per_px not in (None, training_set.mm_per_px):
        raise InputError(
            f"--check: it was captured at {test_set.mm_per_px:g} mm a pixel, and DATA at {training_set.mm_per_px:g}. "
            "Capture both at one scale."
        )
    is_shared = np.isin(test_set.source_names, training_set.source_names)[test_set.sources]
    is_shared |= match_fingerprints(compute_fingerprints(test_set.cutouts), compute_fingerprints(training_set.cutouts))
    test_labels = np.array([find_class_index(name, training_set.classes) for name in test_set.classes])[test_set.labels]
    missing_labels = np.setdiff1d(test_labels, test_labels[~is_shared])
    if len(missing_labels):
        raise InputError(
            f"--check: every seed of '{training_set.classes[missing_labels[0]]}' is also in the training data. "
            "Give other images."
        )
    combined = replace(
        training_set,
        cutouts=training_set.cutouts + test_set.cutouts,
        labels=np.concatenate([training_set.labels, test_labels]),
        sources=np.concatenate([training_set.sources, test_set.sources + len(training_set.source_names)]),
        source_names=training_set.source_names + test_set.source_names,
    )
    training_count = len(training_set.labels)
    test = training_count + np.flatnonzero(~is_shared)
    return DatasetSplit(combined, np.arange(training_count), test, int(is_shared.sum()))


def subsample_split(split: DatasetSplit, max_per_class: int, rng: np.random.Generator) -> DatasetSplit:
    """Keep at most `max_per_class` seeds of each class on each side, and drop all other seeds from the data set."""
    dataset = split.dataset
    count = max_per_class * len(dataset.classes)
    training = sample_balanced(dataset.labels, split.training, count, 1, rng)
    test = sample_balanced(dataset.labels, split.test, count, 1, rng)
    selected = np.concatenate([training, test])
    subset = replace(
        dataset,
        cutouts=[dataset.cutouts[index] for index in selected],
        labels=dataset.labels[selected],
        sources=dataset.sources[selected],
    )
    return DatasetSplit(subset, np.arange(len(training)), np.arange(len(training), len(selected)), split.excluded_count)
