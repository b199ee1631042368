"""Classification metrics as the papers report them, and temperature scaling."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from seedline.models.arrays import Array

_LOGIT_SCALE_BOUNDS = (0.05, 50.0)


class ClassificationMetrics(NamedTuple):
    """Validation metrics. Precision, recall and F1 are macro averages over the classes that are present."""

    loss: float
    accuracy: float
    precision: float
    recall: float
    f1: float

    def to_json(self) -> dict[str, float]:
        """Return the object that represents these metrics in a model's provenance and in JSON output."""
        return {
            "loss": self.loss,
            "accuracy": self.accuracy,
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
        }


def compute_classification_metrics(logits: Array, labels: Array, loss: float) -> ClassificationMetrics:
    """Compare the argmax of `logits` with `labels`. `loss` is copied into the result."""
    from sklearn.metrics import precision_recall_fscore_support  # slow to import, and the compact method has no use

    predicted = logits.argmax(axis=1)
    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, predicted, labels=np.unique(labels), average="macro", zero_division=0
    )
    return ClassificationMetrics(loss, float(np.mean(predicted == labels)), float(precision), float(recall), float(f1))


def fit_temperature(logits: Array, labels: Array) -> float:
    """Return the inverse temperature: the factor that calibrates held-out `logits` to log odds, for equal priors.

    The targets are smoothed as in Platt scaling: n correct seeds of a class only show an error rate of about 1 / n.
    """
    class_sizes = np.bincount(labels)[labels, None]
    targets = (np.eye(logits.shape[1])[labels] * class_sizes + 1 / logits.shape[1]) / (class_sizes + 1)
    result = minimize_scalar(
        lambda factor: -np.sum(targets / class_sizes * log_softmax(factor * logits, axis=1)), bounds=_LOGIT_SCALE_BOUNDS
    )
    return float(result.x)
