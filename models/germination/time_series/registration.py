"""Registration of two images of a dish from the positions of its seeds alone.

Points are complex numbers, so a translation, rotation and scaling is `factor * point + shift`. Each hypothesis maps two
distant seeds onto a pair of reference seeds. The best hypotheses are refined on all seeds, and the lowest cost wins.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from seedline.models.arrays import Array

_BASELINE_COUNT = 8  # pairs of distant seeds from which hypotheses are generated
_MAX_PAIRS_PER_BASELINE = 2500
_PROBE_COUNT = 12  # points on which hypotheses are scored first
_SHORTLIST_SIZE = 60  # hypotheses of a baseline that are then scored on all points
_REFINED_COUNT = 6  # hypotheses of a baseline that are refined
_SCALE_TOLERANCE = 1.35  # the factor by which the spread of the seeds may misestimate the scale
_INLIER_DISTANCE = 0.35  # in seed spacings
_POSITION_NOISE = 0.02  # in seed spacings: the precision of a box's centre
# Costs are negative log likelihoods.
_COST_TOLERANCE = 10.0  # within which two transforms fit equally well
_REVERSAL_COST = 2.5  # of an ungerminated seed at the position of a germinated one


class SimilarityTransform(NamedTuple):
    """A rotation and scaling by the complex `factor`, followed by a translation by `shift`."""

    factor: complex = 1
    shift: complex = 0

    def transform_points(self, points: Array) -> Array:
        """Apply the transform to complex `points`."""
        return self.factor * points + self.shift


class ImageRegistration(NamedTuple):
    """The transform that maps an image's seeds onto the reference pattern, and the quality of the fit."""

    transform: SimilarityTransform
    inlier_count: int  # reference seeds onto which a point is mapped
    is_ambiguous: bool  # another transform fits equally well, as when a regular grid is rotated by 180 degrees


def compute_spacing(points: Array, default: float) -> float:
    """Return the median distance to the nearest neighbour, or `default` if there are fewer than two points."""
    if len(points) < 2:
        return default
    coordinates = _to_xy(points)
    return max(float(np.median(KDTree(coordinates).query(coordinates, k=2)[0][:, 1])), 1.0)


class ReferencePattern:
    """The positions and germination states of the seeds in earlier images."""

    def __init__(self, points: Array, germinated: Array, spacing_px: float) -> None:
        self.points = points
        self.spacing_px = spacing_px
        self._germinated = germinated
        self._tree = KDTree(_to_xy(points))

    def find_nearest(self, points: Array) -> tuple[Array, Array]:
        """Return each point's distance to the nearest reference seed, in seed spacings, and that seed's index."""
        distances, indices = self._tree.query(_to_xy(points))
        return distances / self.spacing_px, indices

    def compute_cost(self, points: Array) -> Array:
        """Return the robust misfit of `points`, summed over the last axis."""
        distances = np.minimum(self.find_nearest(points)[0], _INLIER_DISTANCE)
        costs: Array = np.log(distances**2 + _POSITION_NOISE**2).sum(axis=-1)
        return costs

    def count_reversals(self, ungerminated_points: Array) -> int:
        """Return how many of `ungerminated_points` lie at the position of a germinated reference seed."""
        distances, indices = self.find_nearest(ungerminated_points)
        return int(self._germinated[indices[distances < _INLIER_DISTANCE]].sum())

    def refine_transform(self, points: Array, transform: SimilarityTransform) -> SimilarityTransform:
        """Improve `transform` by weighted iterative closest point."""
        for _ in range(4):
            distances, indices = self.find_nearest(transform.transform_points(points))
            inlier_mask = distances < _INLIER_DISTANCE
            if len(set(indices[inlier_mask])) < 3:
                break
            weights = inlier_mask / (distances**2 + 0.1**2)  # 0 for an outlier, and low for a seed that has rolled
            targets = self.points[indices]
            source_mean = np.average(points, weights=weights)
            target_mean = np.average(targets, weights=weights)
            weighted_conjugates = weights * (points - source_mean).conj()
            factor = weighted_conjugates @ (targets - target_mean) / (weighted_conjugates @ (points - source_mean))
            transform = SimilarityTransform(factor, target_mean - factor * source_mean)
        return transform


def register_points(
    points: Array, germinated: Array, pattern: ReferencePattern, previous: SimilarityTransform
) -> ImageRegistration:
    """Find the transform that maps `points` onto `pattern`. Among equal fits, take the nearest to `previous`."""

    def compute_fit_cost(transform: SimilarityTransform) -> Array:
        reversal_count = pattern.count_reversals(transform.transform_points(points[~germinated]))
        return pattern.compute_cost(transform.transform_points(points)) + _REVERSAL_COST * reversal_count

    def compute_distance_px(first: SimilarityTransform, second: SimilarityTransform) -> float:
        return float(np.abs(first.transform_points(points) - second.transform_points(points)).mean())

    recentred = SimilarityTransform(previous.factor, pattern.points.mean() - previous.factor * points.mean())
    hypotheses = [previous, recentred, *_generate_hypotheses(points, pattern)]
    fits = [pattern.refine_transform(points, hypothesis) for hypothesis in hypotheses]
    costs = np.array([compute_fit_cost(fit) for fit in fits])
    max_cost = costs.min() + min(_COST_TOLERANCE, len(points))
    good_fits = [fits[index] for index in costs.argsort() if costs[index] <= max_cost]
    nearest_fit = min(good_fits, key=lambda fit: compute_distance_px(fit, previous))
    equivalent_fits = [fit for fit in good_fits if compute_distance_px(fit, nearest_fit) < pattern.spacing_px / 2]
    best_fit = equivalent_fits[0]
    distances, indices = pattern.find_nearest(best_fit.transform_points(points))
    has_moved = compute_distance_px(best_fit, previous) > pattern.spacing_px / 2
    return ImageRegistration(
        best_fit,
        inlier_count=len(set(indices[distances < _INLIER_DISTANCE])),
        is_ambiguous=has_moved and len(equivalent_fits) < len(good_fits),
    )


def _generate_hypotheses(points: Array, pattern: ReferencePattern) -> list[SimilarityTransform]:
    if min(len(points), len(pattern.points)) < 2:
        return []
    scale = _compute_spread(pattern.points) / _compute_spread(points)
    pair_vectors = (pattern.points[None] - pattern.points[:, None]).ravel()
    log_lengths = np.log(np.abs(pair_vectors) + 1e-9)
    # On a regular grid, only the outermost points reveal a shift by one spacing.
    probes = points[np.abs(points - points.mean()).argsort()[-_PROBE_COUNT:]]
    rng = np.random.default_rng(0)
    hypotheses: list[SimilarityTransform] = []
    for start in rng.permutation(points)[:_BASELINE_COUNT]:
        farthest_points = points[np.abs(points - start).argsort()[-max(len(points) // 4, 1) :]]
        baseline = rng.choice(farthest_points) - start
        length_errors = np.abs(log_lengths - np.log(abs(baseline) * scale + 1e-9))
        pair_indices = np.flatnonzero(length_errors < np.log(_SCALE_TOLERANCE))
        pair_indices = pair_indices[length_errors[pair_indices].argsort()[:_MAX_PAIRS_PER_BASELINE]]
        factors = pair_vectors[pair_indices] / baseline
        shifts = pattern.points[pair_indices // len(pattern.points)] - factors * start
        for test_points, retained_count in ((probes, _SHORTLIST_SIZE), (points, _REFINED_COUNT)):
            best = pattern.compute_cost(factors[:, None] * test_points + shifts[:, None]).argsort()[:retained_count]
            factors = factors[best]
            shifts = shifts[best]
        hypotheses += map(SimilarityTransform, factors, shifts)
    return hypotheses


def _compute_spread(points: Array) -> float:
    return max(float(np.quantile(np.abs(points - points.mean()), 0.7)), 1.0)


def _to_xy(points: Array) -> Array:
    return np.stack([points.real, points.imag], axis=-1)
