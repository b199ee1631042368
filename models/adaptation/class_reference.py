"""The typical appearance of each of a model's classes, and the labelling of seeds that are compared with it."""

from dataclasses import dataclass

import numpy as np

from seedline.models.adaptation.correction_fit import CorrectionFit, fit_correction
from seedline.models.arrays import Array
from seedline.models.decision import compute_unknown_log_odds, compute_unknown_threshold
from seedline.models.model_file import Model, ModelCard

UNKNOWN_LABEL = -1
_MIN_DOMINANT_FRACTION = 0.4


@dataclass(frozen=True, slots=True)
class ClassReference:
    """What a model's classes look like in one color mode."""

    classes: tuple[str, ...]
    features: Array | None  # one row of `measure_appearance` per class; None if the model file has none
    max_unknown_log_odds: float

    @classmethod
    def from_model(cls, model: Model[ModelCard], *, is_color: bool) -> "ClassReference":
        """Return the reference of `model` for color or for gray crops."""
        classes = model.card.classes
        features = None if model.appearance is None else model.appearance["colour" if is_color else "grey"]
        return cls(classes, features, compute_unknown_threshold(model.held_out, len(classes)))

    def assign_labels(self, logits: Array) -> Array:
        """Return the index of each seed's most probable class, or `UNKNOWN_LABEL`."""
        class_count = len(self.classes)
        is_unknown = compute_unknown_log_odds(logits, class_count) > self.max_unknown_log_odds
        return np.where(is_unknown, UNKNOWN_LABEL, logits[:, :class_count].argmax(axis=1))

    def fit_to_labels(self, features: Array, labels: Array, positions: Array | None = None) -> CorrectionFit:
        """Fit the correction that makes each seed look like the class in `labels`. Unknown objects are ignored.

        Each seed is compared with its own class, so a lot of another class is not corrected toward the accepted one.
        If one label dominates, only its seeds are used, because a weak model gives the other labels mostly to seeds of
        that same class. At least one label must be known.
        """
        assert self.features is not None
        is_used = labels != UNKNOWN_LABEL
        counts = np.bincount(labels[is_used])
        if counts.max() >= _MIN_DOMINANT_FRACTION * counts.sum():
            is_used = labels == counts.argmax()
        used_positions = None if positions is None else positions[is_used]
        return fit_correction(features[is_used], self.features[labels[is_used]], used_positions)

    def fit_to_classes(self, features: Array, class_indices: Array) -> CorrectionFit:
        """Fit the correction under the assumption that most seeds belong to the classes `class_indices`."""
        assert self.features is not None
        return fit_correction(features, np.broadcast_to(self.features[class_indices].mean(axis=0), features.shape))
