"""The typed result of an evaluation, and its representation in `seedline evaluate --json`."""

from dataclasses import dataclass
from pathlib import Path

from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.statistics import Proportion


@dataclass(frozen=True, slots=True)
class OperatingPoint:
    """What the sorter would do to the test seeds if a recipe accepted one class with this `good_loss`."""

    good_loss: float
    loss: Proportion | None  # of the accepted class, the fraction that is rejected
    removal: Proportion | None  # of all other seeds, the fraction that is rejected
    purity: Proportion | None  # of the accepted seeds, the fraction that belongs to the class

    def to_json(self) -> dict[str, object]:
        """Return an element of `purity_against_loss`."""
        return {
            "good_loss": self.good_loss,
            "loss": _serialize_proportion(self.loss),
            "removal": _serialize_proportion(self.removal),
            "purity": _serialize_proportion(self.purity),
        }


@dataclass(frozen=True, slots=True)
class ClassMetrics:
    """The results for one class of the model. A proportion is None if its denominator is 0."""

    seed_count: int
    precision: Proportion | None
    recall: Proportion | None
    unknown_rate: Proportion | None  # the fraction of its seeds that are reported as unknown objects
    auc: float | None
    roc_points: list[list[float]]  # [false positive rate, true positive rate]
    operating_points: list[OperatingPoint]

    def to_json(self) -> dict[str, object]:
        """Return a value of `classes`."""
        return {
            "seeds": self.seed_count,
            "precision": _serialize_proportion(self.precision),
            "recall": _serialize_proportion(self.recall),
            "taken_for_unknown": _serialize_proportion(self.unknown_rate),
            "auc": self.auc,
            "roc": self.roc_points,
            "purity_against_loss": [point.to_json() for point in self.operating_points],
        }


@dataclass(frozen=True, slots=True)
class UnknownClassMetrics:
    """The results for a directory that matches no class of the model."""

    seed_count: int
    unknown_rate: Proportion | None

    def to_json(self) -> dict[str, object]:
        """Return a value of `other_folders`."""
        return {"seeds": self.seed_count, "taken_for_unknown": _serialize_proportion(self.unknown_rate)}


@dataclass(frozen=True, slots=True)
class ConfusionMatrix:
    """Seed counts by true label (rows) and predicted class (columns)."""

    row_names: tuple[str, ...]
    column_names: tuple[str, ...]
    counts: list[list[int]]


@dataclass(frozen=True, slots=True)
class Misclassification:
    """A seed that was given the wrong label."""

    path: Path
    seed_number: int  # within its file, from 1
    true_class: str
    predicted_class: str
    probability: float  # of `predicted_class`

    def to_json(self) -> dict[str, object]:
        """Return an element of `worst_mistakes`."""
        return {
            "file": str(self.path),
            "seed": self.seed_number,
            "class": self.true_class,
            "label": self.predicted_class,
            "p": self.probability,
        }


@dataclass(frozen=True, slots=True)
class TrainingOverlap:
    """The test seeds that the model was trained on, as detected by their fingerprints."""

    is_checked: bool  # False if the model has no fingerprints
    seed_count: int
    is_excluded: bool  # whether they are left out of the other results
    paths: list[Path]


@dataclass(frozen=True, slots=True)
class EvaluationResult:
    """The results of testing a model on labelled data."""

    model_digest: str
    runtime_name: str
    is_simulated: bool  # the model or the data
    file_count: int
    seed_count: int
    accuracy: Proportion | None
    has_unknown_score: bool
    classes: dict[str, ClassMetrics]
    unknown_classes: dict[str, UnknownClassMetrics]
    confusion: ConfusionMatrix
    worst_errors: list[Misclassification]  # the most confident first
    training_overlap: TrainingOverlap
    empty_files: list[Path]  # in which no seed was found
    correction: PhotometricCorrection  # that was applied to every image

    def to_json(self) -> dict[str, object]:
        """Return the document that `seedline evaluate --json` writes."""
        return {
            "format": 1,
            "model_sha256": self.model_digest,
            "files": self.file_count,
            "correction": self.correction.to_json(),
            "seeds": self.seed_count,
            "accuracy": _serialize_proportion(self.accuracy),
            "scores_unknowns": self.has_unknown_score,
            "classes": {name: metrics.to_json() for name, metrics in self.classes.items()},
            "other_folders": {name: metrics.to_json() for name, metrics in self.unknown_classes.items()},
            "confusion": {
                "rows": self.confusion.row_names,
                "columns": self.confusion.column_names,
                "seeds": self.confusion.counts,
            },
            "worst_mistakes": [error.to_json() for error in self.worst_errors],
            "duplicates": {
                "checked": self.training_overlap.is_checked,
                "seeds": self.training_overlap.seed_count,
                "left_out": self.training_overlap.is_excluded,
                "files": list(map(str, self.training_overlap.paths)),
            },
            "without_seed": list(map(str, self.empty_files)),
            "runtime": self.runtime_name,
            "simulated": self.is_simulated,
        }


def _serialize_proportion(proportion: Proportion | None) -> dict[str, float] | None:
    return proportion.to_json() if proportion else None
