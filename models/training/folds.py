"""Stratified cross-validation folds that keep each source in one fold."""

import numpy as np

from seedline.models.arrays import Array

_RUNS_PER_FOLD = 4


def assign_folds(labels: Array, sources: Array, fold_count: int) -> Array:
    """Return each seed's fold index. Every class is spread evenly over as many folds as its sources allow.

    Sources with consecutive indices were usually photographed together and look alike, so they are assigned in runs.
    """
    source_folds = np.full(sources.max() + 1, -1)
    # Classes can share a source, so the class with the fewest sources is assigned first.
    for label in sorted(np.unique(labels), key=lambda label: len(np.unique(sources[labels == label]))):
        class_sources, seed_counts = np.unique(sources[labels == label], return_counts=True)
        is_assigned = source_folds[class_sources] >= 0  # because an earlier class shares the source
        fold_sizes = np.bincount(source_folds[class_sources[is_assigned]], seed_counts[is_assigned], fold_count)
        fold_sizes = fold_sizes.astype(float)
        for run in np.array_split(np.flatnonzero(~is_assigned), fold_count * _RUNS_PER_FOLD):
            smallest_fold = int(np.argmin(fold_sizes))
            source_folds[class_sources[run]] = smallest_fold
            fold_sizes[smallest_fold] += seed_counts[run].sum()
    seed_folds: Array = source_folds[sources]
    return seed_folds
