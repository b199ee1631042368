"""Standardization, PCA and CCA, combined into one linear map from a kernel's features to a classifier's input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from sklearn.decomposition import PCA

from seedline.models.arrays import Array
from seedline.models.heat_damage.options import FusionMode
from seedline.models.heat_damage.trace_features import TraceFeatures

_RETAINED_VARIANCE = 0.97
_RIDGE = 3.0  # relative to a set's mean variance. Unregularized CCA fits noise, and is worse than one sensor.


class FeatureProjection(NamedTuple):
    """The standardization and the linear map that precede a classifier."""

    mean: Array
    deviation: Array
    matrix: Array  # for standard scores
    feature_counts: list[int]  # the number of features from each sensor

    def standardize_rows(self, rows: Array) -> Array:
        """Return the standard scores of `rows`."""
        return np.asarray((rows - self.mean) / self.deviation)


def fit_projection(sensor_rows: Sequence[Array], fusion: FusionMode) -> FeatureProjection:
    """Fit a projection whose output has a total variance of 1. `sensor_rows` has one array per sensor."""
    rows = np.hstack(sensor_rows).astype(np.float64)
    mean = rows.mean(axis=0)
    deviation = rows.std(axis=0)
    feature_counts = [features.shape[1] for features in sensor_rows]
    deviation[deviation < 1e-6] = 1
    scores = (rows - mean) / deviation
    by_sensor = np.split(scores, np.cumsum(feature_counts)[:-1], axis=1)
    axes = [compute_principal_axes(sensor_scores) for sensor_scores in by_sensor]
    if len(sensor_rows) == 2:
        canonical_pair = compute_canonical_axes(by_sensor[0] @ axes[0], by_sensor[1] @ axes[1], _RIDGE)
        axes = [
            _scale_to_unit_variance(sensor_scores, principal_axes @ canonical_axes)
            for sensor_scores, principal_axes, canonical_axes in zip(by_sensor, axes, canonical_pair, strict=True)
        ]
    matrix = block_diag(*axes) if fusion is FusionMode.CONCAT else np.vstack(axes)
    return FeatureProjection(mean, deviation, _scale_to_unit_variance(scores, matrix), feature_counts)


def _scale_to_unit_variance(scores: Array, matrix: Array) -> Array:
    return np.asarray(matrix / (np.sqrt((scores @ matrix).var(axis=0).sum()) or 1))


def compute_principal_axes(scores: Array) -> Array:
    """Return the principal axes of texture features, or the identity for the few features of a trace."""
    if scores.shape[1] <= len(TraceFeatures._fields) or scores.std() < 1e-6:
        return np.eye(scores.shape[1])
    return np.asarray(PCA(_RETAINED_VARIANCE, svd_solver="full").fit(scores).components_.T)


def compute_canonical_axes(first: Array, second: Array, ridge: float) -> tuple[Array, Array]:
    """Return the axes of each set by regularized CCA of centred data (Vinod 1976), the most correlated pair first."""
    whiten_first = _compute_whitening_matrix(first, ridge)
    whiten_second = _compute_whitening_matrix(second, ridge)
    left, _, right = np.linalg.svd((first @ whiten_first).T @ (second @ whiten_second), full_matrices=False)
    return whiten_first @ left, whiten_second @ right.T


def _compute_whitening_matrix(centred: Array, ridge: float) -> Array:
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.asarray(axes / np.sqrt(variances + ridge * (variances.mean() or 1)))
