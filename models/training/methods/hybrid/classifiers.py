"""The six classifiers of the rice paper. All but k nearest neighbours weight the classes equally.

A seed has up to 48,384 features, far more than there are seeds. The weights of logistic regression and of a linear SVM
are then a linear combination of the training rows, so both are fitted in dual form, on the Gram matrix. That gives the
same solution in seconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import compute_sample_weight

from seedline.models.arrays import Array
from seedline.models.training.options import ClassifierType
from seedline.models.training.svm import fit_one_vs_rest_svm

REGULARIZATION_C = 100.0  # for features with a mean squared norm of 1
_NEIGHBOUR_COUNT = 5
_TREE_CLASSIFIERS = {
    ClassifierType.DT: DecisionTreeClassifier,
    ClassifierType.ET: ExtraTreesClassifier,
    ClassifierType.RF: RandomForestClassifier,
}
_GRADIENT_TOLERANCE = 0.5  # relative to the weights' norm; a closer fit changes fewer verdicts than INT8 does
_MAX_ITERATIONS = 1000
_LINE_SEARCH_ITERATIONS = 4


class DualLinearModel(NamedTuple):
    """A linear classifier whose weights are a linear combination of the data set's feature rows."""

    coefficients: Array  # (classes, rows)
    bias: Array

    def compute_logits(self, gram_rows: Array) -> Array:
        """Return the logits of the seeds whose dot products with all rows are `gram_rows`."""
        return np.asarray(gram_rows @ self.coefficients.T.astype(gram_rows.dtype) + self.bias)


class FeatureTable(NamedTuple):
    """The features of all seeds in both forms that the classifiers use."""

    codes: Array  # int8, one row per seed
    gram: Array


def fit_linear_models(
    classifier: ClassifierType, gram: Array, labels: Array, training_sets: Sequence[Array]
) -> list[DualLinearModel]:
    """Fit logistic regression or a linear SVM on each of `training_sets`, which are arrays of row indices."""
    if classifier is ClassifierType.SVM:
        return [_fit_svm(gram, labels, rows) for rows in training_sets]
    sample_weights = np.zeros((len(training_sets), len(labels)))
    for weights, rows in zip(sample_weights, training_sets, strict=True):
        weights[rows] = REGULARIZATION_C * compute_sample_weight("balanced", labels[rows])
    return list(map(DualLinearModel, *_fit_logistic_regression(gram, labels, sample_weights)))


def fit_and_predict(
    classifier: ClassifierType, features: FeatureTable, training: Array, labels: Array, test: Array, seed: int
) -> Array:
    """Fit `classifier` on the rows `training`, whose classes are `labels`, and predict the rows `test`."""
    codes, gram = features
    if classifier in _TREE_CLASSIFIERS:
        training_codes = codes[training]
        varying_columns = np.flatnonzero(training_codes.min(axis=0) < training_codes.max(axis=0))
        trees = _TREE_CLASSIFIERS[classifier](class_weight="balanced", random_state=seed)
        trees.fit(training_codes.T[varying_columns].astype(np.float32).T, labels)  # column-major, as trees read it
        return np.asarray(trees.predict(codes[np.ix_(test, varying_columns)]))
    if classifier is ClassifierType.KNN:
        neighbours = KNeighborsClassifier(min(_NEIGHBOUR_COUNT, np.bincount(labels).min()), metric="precomputed")
        neighbours.fit(_compute_distances(gram, training, training), labels)
        return np.asarray(neighbours.predict(_compute_distances(gram, test, training)))
    [model] = fit_linear_models(classifier, gram[np.ix_(training, training)], labels, [np.arange(len(training))])
    return np.asarray(model.compute_logits(gram[np.ix_(test, training)]).argmax(axis=1))


def _fit_svm(gram: Array, labels: Array, rows: Array) -> DualLinearModel:
    # libsvm needs float64. This is the largest array, so it is filled row by row to avoid a temporary copy.
    training_gram = np.empty((len(rows), len(rows)))
    for gram_row, index in zip(training_gram, rows, strict=True):
        gram_row[:] = gram[index, rows]
    weights, bias = fit_one_vs_rest_svm(training_gram, labels[rows], C=REGULARIZATION_C, kernel="precomputed")
    coefficients = np.zeros((labels.max() + 1, len(labels)))
    coefficients[-len(bias) :, rows] = weights.T  # with two classes, class 0 keeps a logit of 0
    return DualLinearModel(coefficients, np.pad(bias, (len(coefficients) - len(bias), 0)))


def _compute_distances(gram: Array, rows: Array, columns: Array) -> Array:
    squared_norms = gram.diagonal()
    squared_distances = squared_norms[rows, None] + squared_norms[columns] - 2 * gram[np.ix_(rows, columns)]
    return np.asarray(np.sqrt(np.maximum(squared_distances, 0)))


def _fit_logistic_regression(gram: Array, labels: Array, sample_weights: Array) -> tuple[Array, Array]:
    """Minimize half the squared weight norm plus the weighted cross-entropy, for several folds at once.

    `sample_weights` has the shape (folds, rows). Return the dual coefficients (folds, classes, rows) and the biases
    (folds, classes). The bias is the weight of an extra feature that is 1 for every row.

    The gradient is also a combination of the rows, so conjugate gradients can work on the dual coefficients with one
    product with `gram` per iteration. That product dominates the time, and all folds share it.
    """
    targets = np.arange(labels.max() + 1)[:, None] == labels
    weights = sample_weights[:, None]
    coefficients, logits, direction, direction_logits, previous_gradient = np.zeros((5, len(weights), *targets.shape))
    previous_squared_norm = np.full((len(weights), 1, 1), np.inf)
    for _ in range(_MAX_ITERATIONS):
        gradient = coefficients + weights * (_compute_softmax(logits) - targets)
        flat_gradient = gradient.reshape(-1, len(labels)).astype(gram.dtype)
        gradient_logits = (flat_gradient @ gram).reshape(gradient.shape) + gradient.sum(axis=2, keepdims=True)
        squared_norm = _dot_per_fold(gradient, gradient_logits)
        if (squared_norm <= _GRADIENT_TOLERANCE**2 * _dot_per_fold(coefficients, logits) + 1e-9).all():
            break
        # The Polak-Ribiere update.
        beta = np.maximum(_dot_per_fold(gradient - previous_gradient, gradient_logits) / previous_squared_norm, 0)
        direction = beta * direction - gradient
        direction_logits = beta * direction_logits - gradient_logits
        slope = _dot_per_fold(coefficients - weights * targets, direction_logits)
        curvature = _dot_per_fold(direction, direction_logits)
        step = _search_step_length(slope, curvature, logits, direction_logits, weights)
        coefficients = coefficients + step * direction
        logits = logits + step * direction_logits
        previous_gradient = gradient
        previous_squared_norm = np.maximum(squared_norm, 1e-30)
    return coefficients, coefficients.sum(axis=2)


def _search_step_length(slope: Array, curvature: Array, logits: Array, direction: Array, weights: Array) -> Array:
    """Run a bracketed Newton line search. `slope` and `curvature` exclude the softmax term, which is added here."""
    step = np.zeros_like(slope)
    low = np.zeros_like(slope)
    high = np.full_like(slope, np.inf)
    for _ in range(_LINE_SEARCH_ITERATIONS):
        weighted_direction = _compute_softmax(logits + step * direction) * direction
        mean = weighted_direction.sum(axis=1, keepdims=True)
        variance = (weighted_direction * direction).sum(axis=1, keepdims=True) - mean**2
        first_derivative = slope + step * curvature + _dot_per_fold(weights, mean)
        second_derivative = curvature + _dot_per_fold(weights, variance)
        low = np.where(first_derivative < 0, step, low)
        high = np.where(first_derivative < 0, high, step)
        step = step - first_derivative / np.maximum(second_derivative, 1e-30)
        step = np.where((low <= step) & (step <= high), step, (low + high) / 2)
    return step


def _compute_softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _dot_per_fold(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("fcs,fcs->f", first, second)[:, None, None])
