"""The result types of `seedline compare --method fusion`, which need no training library."""

from collections.abc import Sequence
from typing import NamedTuple

from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    TextureDescriptor,
)

ClassSubset = tuple[int, ...]
"""The indices of the classes that a classifier distinguishes."""


class FusionVariant(NamedTuple):
    """The classes and features of a group of cells. Table 1 has no texture, and only table 3 has a fusion mode."""

    table_number: int
    class_subset: ClassSubset
    texture: TextureDescriptor | None = None
    fusion: FusionMode | None = None

    def format_classes(self, class_names: Sequence[str]) -> str:
        """Return the names of `class_subset`, such as `burnt against sound`."""
        return " against ".join(class_names[label] for label in self.class_subset)


class FusionComparisonCell(NamedTuple):
    """The accuracies of one classifier on one variant, averaged over the random splits."""

    variant: FusionVariant
    classifier_type: FusionClassifierType
    training_accuracy: float
    test_accuracy: float

    def to_json(self, class_names: Sequence[str]) -> dict[str, object]:
        """Return this cell with the keys of `seedline compare --json`."""
        return {
            "table": self.variant.table_number,
            "classes": self.variant.format_classes(class_names),
            "texture": self.variant.texture,
            "fusion": self.variant.fusion,
            "head": self.classifier_type,
            "training": self.training_accuracy,
            "test": self.test_accuracy,
        }
