"""The heat-damage paper's classifiers: a back-propagation network, an SVM, and an SVM tuned by a particle swarm."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier

from seedline.models.arrays import Array
from seedline.models.heat_damage.options import FusionClassifierType
from seedline.models.training.metrics import fit_temperature
from seedline.models.training.svm import fit_one_vs_rest_svm

_HIDDEN_UNIT_COUNT = 12
_MOMENTUM = 0.95
_MAX_EPOCH_COUNT = 1000
_PARTICLE_COUNT = 20
_INERTIA = 1.0
_ACCELERATION = 2.0
_LOG_RANGE = -1.0, 2.0  # of C and of gamma: 0.1 to 100
_MAX_SWARM_ITERATIONS = 30
_MAX_STALLED_ITERATIONS = 4
_MAX_VELOCITY = 0.6  # with an inertia of 1, only this limit keeps the swarm from diverging
_LOG_GRID_STEP = 0.25  # in decades. A finer grid changes no verdict, and each point costs three fits.
_INNER_FOLD_COUNT = 3
_MAX_TUNING_ROWS_PER_CLASS = 300


class ClassifierWeights(NamedTuple):
    """The weights of a classifier with one hidden layer.

    Its scores are f(x @ hidden_weights + hidden_bias) @ output_weights + output_bias. For the network, f is tanh. For
    an SVM, f(z) is exp(z - gamma |x|²), which makes each hidden unit the RBF kernel of one support vector.
    """

    hidden_weights: Array
    hidden_bias: Array
    output_weights: Array
    output_bias: Array
    gamma: float | None = None
    penalty: float | None = None  # the SVM's C


def fit_classifier(classifier_type: FusionClassifierType, rows: Array, labels: Array, seed: int) -> ClassifierWeights:
    """Fit a classifier whose scores are log odds under equal class priors. `rows` have a total variance of 1."""
    if classifier_type is FusionClassifierType.BP:
        return _fit_mlp(rows, labels, seed)
    rng = np.random.default_rng(seed)
    tuning_indices = np.concatenate(
        [
            rng.permutation(np.flatnonzero(labels == class_index))[:_MAX_TUNING_ROWS_PER_CLASS]
            for class_index in np.unique(labels)
        ]
    )
    splits = list(StratifiedKFold(_INNER_FOLD_COUNT).split(tuning_indices, labels[tuning_indices]))

    @cache
    def compute_held_out_scores(log_penalty: float, log_gamma: float) -> Array:
        scores = np.empty((len(tuning_indices), labels.max() + 1))
        for train_indices, test_indices in splits:
            svm = _fit_svm(
                rows[tuning_indices[train_indices]],
                labels[tuning_indices[train_indices]],
                10**log_penalty,
                10**log_gamma,
            )
            scores[test_indices] = _compute_svm_scores(svm, rows[tuning_indices[test_indices]])
        return scores

    def compute_fitness(position: Array) -> float:
        """Return the class-balanced mean of clipped margins. Accuracy is piecewise constant, which stalls a swarm."""
        scores = compute_held_out_scores(*position.tolist())
        is_true_class = np.eye(labels.max() + 1, dtype=bool)[labels[tuning_indices]]
        margins = scores[is_true_class] - np.where(is_true_class, -np.inf, scores).max(axis=1)
        return float(
            np.average(margins.clip(-0.5, 0.5), weights=1 / np.bincount(labels[tuning_indices])[labels[tuning_indices]])
        )

    with config_context(assume_finite=True, skip_parameter_validation=True):
        position = (
            run_particle_swarm(compute_fitness, rng).tolist()
            if classifier_type is FusionClassifierType.PSO_SVM
            else [0.0, 0.0]
        )
        svm = _fit_svm(rows, labels, 10 ** position[0], 10 ** position[1])
        logit_scale = fit_temperature(compute_held_out_scores(*position), labels[tuning_indices])
    return svm._replace(output_weights=logit_scale * svm.output_weights, output_bias=logit_scale * svm.output_bias)


def run_particle_swarm(compute_fitness: Callable[[Array], float], rng: np.random.Generator) -> Array:
    """Return the fittest (log C, log gamma) that the swarm finds. The first particle starts at the untuned SVM."""

    def snap_to_grid(positions: Array) -> Array:
        return np.asarray(np.round(positions / _LOG_GRID_STEP) * _LOG_GRID_STEP)

    positions = np.vstack([[0, 0], rng.uniform(*_LOG_RANGE, (_PARTICLE_COUNT - 1, 2))])
    velocities = rng.uniform(-_MAX_VELOCITY, _MAX_VELOCITY, positions.shape)
    best_positions = positions.copy()
    best_fitness = np.full(_PARTICLE_COUNT, -np.inf)
    stalled_count = 0
    for _ in range(_MAX_SWARM_ITERATIONS):
        fitness = np.array([compute_fitness(position) for position in snap_to_grid(positions)])
        stalled_count = 0 if fitness.max() > best_fitness.max() else stalled_count + 1
        has_improved = fitness > best_fitness
        best_positions[has_improved] = positions[has_improved]
        best_fitness[has_improved] = fitness[has_improved]
        if stalled_count == _MAX_STALLED_ITERATIONS:
            break
        accelerations = _ACCELERATION * rng.random((2, *positions.shape))
        velocities = (
            _INERTIA * velocities
            + accelerations[0] * (best_positions - positions)
            + accelerations[1] * (best_positions[best_fitness.argmax()] - positions)
        )
        velocities = velocities.clip(-_MAX_VELOCITY, _MAX_VELOCITY)
        positions = (positions + velocities).clip(*_LOG_RANGE)
    return snap_to_grid(best_positions[best_fitness.argmax()])


def _compute_svm_scores(svm: ClassifierWeights, rows: Array) -> Array:
    kernels = np.exp(rows @ svm.hidden_weights + svm.hidden_bias - svm.gamma * (rows**2).sum(axis=1, keepdims=True))
    return np.asarray(kernels @ svm.output_weights + svm.output_bias)


def _fit_svm(rows: Array, labels: Array, penalty: float, gamma: float) -> ClassifierWeights:
    weights, bias = _expand_binary_output(*fit_one_vs_rest_svm(rows, labels, C=penalty, gamma=gamma))
    is_support_vector = weights.any(axis=1)
    return ClassifierWeights(
        2 * gamma * rows[is_support_vector].T,
        -gamma * (rows[is_support_vector] ** 2).sum(axis=1),
        weights[is_support_vector],
        bias,
        gamma,
        penalty,
    )


def _fit_mlp(rows: Array, labels: Array, seed: int) -> ClassifierWeights:
    network = MLPClassifier(
        (_HIDDEN_UNIT_COUNT,),
        "tanh",
        solver="sgd",
        alpha=0.05,
        batch_size=len(rows),
        learning_rate_init=0.1,
        momentum=_MOMENTUM,
        max_iter=_MAX_EPOCH_COUNT,
        n_iter_no_change=30,
        random_state=seed,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the paper has the same iteration limit
        network.fit(rows, labels)
    output_weights, bias = _expand_binary_output(network.coefs_[1], network.intercepts_[1])
    return ClassifierWeights(
        network.coefs_[0], network.intercepts_[0], output_weights, bias - np.log(np.bincount(labels) / len(labels))
    )


def _expand_binary_output(weights: Array, bias: Array) -> tuple[Array, Array]:
    """Return one output per class. A binary classifier has only one, the log odds of the second class."""
    return (weights, bias) if len(bias) > 1 else (weights * (0, 1), bias * (0, 1))
