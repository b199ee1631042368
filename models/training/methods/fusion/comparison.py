"""The heat-damage paper's three tables: ultrasound alone, texture alone, and the two fused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedShuffleSplit

from seedline.models.arrays import Array
from seedline.models.heat_damage.comparison_result import ClassSubset, FusionComparisonCell, FusionVariant
from seedline.models.heat_damage.dataset import KernelDataset
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    TextureDescriptor,
    TraceFeatureSet,
)
from seedline.models.training.methods.fusion.train import (
    compute_balanced_accuracy,
    compute_texture_rows,
    compute_trace_rows,
    fit_pipeline,
)

_TEST_FRACTION = 0.25


class FusionComparisonConfig(NamedTuple):
    """The settings that all cells of a comparison share."""

    features: TraceFeatureSet
    repeat_count: int  # of random splits
    shuffle_labels: bool  # if True, a test accuracy above chance indicates a leak
    seed: int


def compare_fusion_variants(
    dataset: KernelDataset,
    class_subsets: Sequence[ClassSubset],
    selected_subset: ClassSubset | None,
    config: FusionComparisonConfig,
    progress: Callable[[float], None],
) -> list[FusionComparisonCell]:
    """Return the cells of the three tables.

    Table 1 covers all `class_subsets`. Tables 2 and 3 use `selected_subset` or, as in the paper, the subset with the
    highest training accuracy.
    """
    trace_rows = compute_trace_rows(dataset, config.features)
    descriptors = TextureDescriptor.ALL.components if dataset.patches else []
    trace_subsets = class_subsets if len(trace_rows) else []
    fusion_modes = list(FusionMode) if len(trace_rows) else []
    cell_count = len(FusionClassifierType) * (len(trace_subsets) + len(descriptors) * (1 + len(fusion_modes)))
    cells: list[FusionComparisonCell] = []

    def add_cells(variant: FusionVariant, sensor_rows: Sequence[Array]) -> None:
        for classifier_type in FusionClassifierType:
            cells.append(_evaluate_variant(variant, classifier_type, sensor_rows, dataset.labels, config))
            progress(len(cells) / cell_count)

    for subset in trace_subsets:
        add_cells(FusionVariant(1, subset), [trace_rows])
    if selected_subset is None:
        svm_cells = [cell for cell in cells if cell.classifier_type is FusionClassifierType.SVM]
        best_cell = max(svm_cells, key=lambda cell: cell.training_accuracy, default=None)
        selected_subset = best_cell.variant.class_subset if best_cell else class_subsets[-1]
    for descriptor in descriptors:
        texture_rows = compute_texture_rows(dataset, descriptor)
        add_cells(FusionVariant(2, selected_subset, descriptor), [texture_rows])
        for fusion in fusion_modes:
            add_cells(FusionVariant(3, selected_subset, descriptor, fusion), [trace_rows, texture_rows])
    return cells


def _evaluate_variant(
    variant: FusionVariant,
    classifier_type: FusionClassifierType,
    sensor_rows: Sequence[Array],
    all_labels: Array,
    config: FusionComparisonConfig,
) -> FusionComparisonCell:
    """Average the accuracies over random 3:1 splits, which are the same for every cell of a class subset."""
    is_member = np.isin(all_labels, variant.class_subset)
    member_rows = [rows[is_member] for rows in sensor_rows]
    labels = np.unique(all_labels[is_member], return_inverse=True)[1]
    if config.shuffle_labels:
        labels = np.random.default_rng(config.seed).permutation(labels)
    splitter = StratifiedShuffleSplit(config.repeat_count, test_size=_TEST_FRACTION, random_state=config.seed)
    fusion = variant.fusion or FusionMode.CONCAT
    accuracies = []
    for training_indices, test_indices in splitter.split(labels, labels):
        training_rows = [rows[training_indices] for rows in member_rows]
        test_rows = [rows[test_indices] for rows in member_rows]
        fitted = fit_pipeline(training_rows, labels[training_indices], fusion, classifier_type, config.seed)
        training_accuracy = compute_balanced_accuracy(fitted.compute_logits(training_rows), labels[training_indices])
        test_accuracy = compute_balanced_accuracy(fitted.compute_logits(test_rows), labels[test_indices])
        accuracies.append((training_accuracy, test_accuracy))
    return FusionComparisonCell(variant, classifier_type, *np.mean(accuracies, axis=0).tolist())
