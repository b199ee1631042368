"""The decision rule of both stations: acceptance thresholds from a model's held-out scores, and verdict reasons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InferenceError

# An object whose area is beyond the range of good seed by these factors is a fragment, a stone or an unsplit pair.
_MIN_AREA_FACTOR = 0.6
_MAX_AREA_FACTOR = 1.35
_MAX_SOURCE_LOSS_FACTOR = 3  # one source's counted loss is capped at this multiple of `good_loss`
_VIEWS_PER_SEED = 8
_MAX_EFFECTIVE_SEEDS_PER_SOURCE = 15
_UNKNOWN_BUDGET_FRACTION = 0.25  # of the remaining `good_loss`, spent on the test for unknown objects
_UNKNOWN_FALSE_POSITIVE_RATE = 0.005  # the fraction of known seed that `classify` and `evaluate` may call unknown
_OFF_TYPE_MARGIN = 1.5  # in log odds, above the highest-scoring off-types


class VerdictReason(str, Enum):
    """Why a seed was accepted or rejected. Only GOOD is accepted. The values are stored in records and CSV files."""

    GOOD = "good"
    OFF_TYPE = "off-type"
    LOW_CONFIDENCE = "unsure"  # the most probable class is accepted, but the score is below the threshold
    UNKNOWN = "unknown"  # of none of the model's classes
    SIZE = "size"
    CLUMP = "clump"
    EDGE = "edge"  # partly outside the image
    FEED_MISMATCH = "mismatch"  # it would be accepted, but the feed as a whole is not what the recipe expects
    UNCLASSIFIED = "unjudged"  # inference failed, or was skipped for lack of time


@dataclass(frozen=True, slots=True)
class AcceptanceThresholds:
    """The limits that a seed must meet to be accepted, and their expected effect on held-out seeds."""

    accepted_mask: Array  # one flag per logit: the classes, then the unknown logit if the model has one
    min_score: float  # in log odds
    max_unknown_log_odds: float  # infinite if the model has no unknown logit
    area_limits_mm2: tuple[float, float]
    expected_loss: float  # the fraction of held-out good seed that is rejected
    expected_removal: float | None  # the fraction of held-out off-types that is rejected
    effective_sample_sizes: tuple[float, float]  # the number of independent seeds behind those two fractions

    def is_within_size_limits(self, area_mm2: Array) -> Array:
        """Return a mask of the areas that are within `area_limits_mm2`."""
        return _is_within_limits(area_mm2, self.area_limits_mm2)

    def compute_scores(self, logits: Array) -> Array:
        """Return each seed's log odds of being in an accepted class, or -inf for an unknown object.

        Similar classes make `min_score` low. The separate limit keeps unknown objects from passing in that case.
        """
        return _compute_scores(logits, self.accepted_mask, self.max_unknown_log_odds)

    def compute_pass_mask(self, held_out: Array) -> Array:
        """Return a mask of the rows of `held_out` that would be accepted."""
        passes_shape = _passes_shape_checks(held_out, self.area_limits_mm2)
        return passes_shape & (self.compute_scores(held_out["logits"]) >= np.float64(self.min_score))


def compute_sigmoid(log_odds: Array) -> Array:
    """Convert `log_odds` to probabilities. The tanh form keeps the dtype and cannot overflow."""
    return np.asarray(0.5 + 0.5 * np.tanh(log_odds / 2))


def check_logits_finite(logits: Array) -> None:
    """Raise InferenceError if `logits` contains NaN or infinity."""
    if not np.isfinite(logits).all():
        raise InferenceError("The model gave scores that are not numbers (NaN or infinite). Train the model again.")


def get_sample_kind(reason: object, *, is_accepted: bool) -> Literal["accepted", "unsure", "rejected"]:
    """Return the category under which the records store a sample crop of a seed with this `reason`."""
    if is_accepted:
        return "accepted"
    return "unsure" if reason == VerdictReason.LOW_CONFIDENCE else "rejected"


def compute_accept_log_odds(logits: Array, accepted_mask: Array) -> Array:
    """Return the log odds that each seed belongs to one of the classes in `accepted_mask`."""
    accepted = np.logaddexp.reduce(logits[:, accepted_mask], axis=1, initial=-1e4)
    other = np.logaddexp.reduce(logits[:, ~accepted_mask], axis=1, initial=-1e4)
    return np.asarray(accepted - other)


def compute_unknown_log_odds(logits: Array, class_count: int) -> Array:
    """Return the log odds that each object belongs to none of the first `class_count` classes."""
    return -compute_accept_log_odds(logits, np.arange(logits.shape[1]) < class_count)


def compute_unknown_threshold(held_out: Array, class_count: int) -> float:
    """Return the log odds above which an object is unknown: at least 0, and above nearly all seeds of `held_out`."""
    # The lower bound keeps a single outlying view from setting the threshold when there are few seeds.
    fraction = max(_UNKNOWN_FALSE_POSITIVE_RATE, 0.5 / _compute_effective_sample_size(held_out))
    return _compute_unknown_quantile(held_out[~held_out["clump"]], class_count, fraction)


def compute_thresholds(held_out: Array, accepted_indices: Sequence[int], good_loss: float) -> AcceptanceThresholds:
    """Return the strictest useful thresholds at which all tests together reject `good_loss` of the good seed.

    A higher `good_loss` gives stricter thresholds.
    """
    accepted_mask = np.isin(np.arange(held_out["logits"].shape[1]), accepted_indices)
    is_good = accepted_mask[held_out["label"]]
    area_limits_mm2 = _compute_area_limits(held_out["area_mm2"][is_good & ~held_out["clump"]])
    passes_shape = _passes_shape_checks(held_out, area_limits_mm2)
    class_count = held_out["label"].max() + 1
    max_unknown_log_odds = math.inf
    if class_count < len(accepted_mask):
        remaining_loss = max(good_loss - np.mean(~passes_shape[is_good]), 0.0)
        max_unknown_log_odds = _compute_unknown_quantile(
            held_out[is_good & passes_shape], class_count, _UNKNOWN_BUDGET_FRACTION * remaining_loss
        )
    scores = np.where(passes_shape, _compute_scores(held_out["logits"], accepted_mask, max_unknown_log_odds), -np.inf)

    # Clumps, wrong sizes and unknown objects score -inf, so they use up `good_loss` before any finite score does.
    order = np.argsort(scores[is_good], kind="stable")
    good_scores = scores[is_good][order]
    losses = _compute_cumulative_losses(held_out["source"][is_good][order], good_loss)
    first_finite_index = int(np.argmax(np.isfinite(good_scores)))
    min_score = good_scores[max(int(np.searchsorted(losses, good_loss, "right")) - 1, first_finite_index)]
    off_type_scores = np.sort(scores[~is_good])
    good_sample_size = _compute_effective_sample_size(held_out[is_good])
    top_off_type_score = 0.0
    if len(off_type_scores):
        top_off_type_score = max(off_type_scores[int(0.999 * len(off_type_scores))], 0.0)
    if class_count == len(accepted_mask):
        # Without an unknown logit, a threshold far above all off-types would only reject good seed.
        min_score = min(min_score, top_off_type_score + _OFF_TYPE_MARGIN)
    elif good_sample_size * good_loss < 1:
        # The sample is too small to resolve `good_loss`: the next good seed may score below all of them.
        min_score = min(min_score, top_off_type_score)
    min_score = float(min_score)
    return AcceptanceThresholds(
        accepted_mask=accepted_mask,
        min_score=min_score,
        max_unknown_log_odds=max_unknown_log_odds,
        area_limits_mm2=area_limits_mm2,
        expected_loss=float(losses[np.searchsorted(good_scores, min_score)]),
        expected_removal=float(np.mean(off_type_scores < min_score)) if len(off_type_scores) else None,
        effective_sample_sizes=(good_sample_size, _compute_effective_sample_size(held_out[~is_good])),
    )


def classify_scores(
    logits: Array, classes: Sequence[str], thresholds: AcceptanceThresholds
) -> Iterator[tuple[VerdictReason, str, float]]:
    """Yield each seed's verdict reason, its most probable class, and its probability of being in an accepted class."""
    scores = thresholds.compute_scores(logits)
    top_indices = logits[:, : len(classes)].argmax(axis=1)
    columns = (
        top_indices,
        compute_sigmoid(scores),
        scores >= thresholds.min_score,
        compute_unknown_log_odds(logits, len(classes)) > 0,
        thresholds.accepted_mask[top_indices],
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for class_index, p_accept, meets_threshold, is_unknown, is_accepted_class in rows:
        if meets_threshold:
            reason = VerdictReason.GOOD
        elif is_unknown:
            reason = VerdictReason.UNKNOWN
        elif is_accepted_class:
            reason = VerdictReason.LOW_CONFIDENCE
        else:
            reason = VerdictReason.OFF_TYPE
        yield reason, classes[class_index], p_accept


def _compute_area_limits(good_areas_mm2: Array) -> tuple[float, float]:
    """Return the accepted range of areas. It is unbounded if the areas are NaN, because the model has no scale."""
    if not np.isfinite(good_areas_mm2).any():
        return 0.0, math.inf
    low_mm2, high_mm2 = np.percentile(good_areas_mm2, (0.5, 99.5))
    return _MIN_AREA_FACTOR * float(low_mm2), _MAX_AREA_FACTOR * float(high_mm2)


def _compute_cumulative_losses(sources: Array, good_loss: float) -> Array:
    """Return, for good seeds in ascending order of score, the loss if the threshold were at each seed's score.

    All seeds of one atypical source image can fail while it is held out, although the final network was trained on
    it. Unweighted, that source would set the threshold and let off-types pass in every other lot. So a source's total
    weight is capped at that of a median source, and its counted loss at `_MAX_SOURCE_LOSS_FACTOR` times `good_loss`.
    """
    _, source_indices, source_sizes = np.unique(sources, return_inverse=True, return_counts=True)
    source_starts = np.repeat(np.cumsum(source_sizes) - source_sizes, source_sizes)
    ranks_in_source = np.empty(len(source_indices), int)
    ranks_in_source[np.argsort(source_indices, kind="stable")] = np.arange(len(source_indices)) - source_starts
    weights = np.minimum(np.median(source_sizes[source_indices]) / source_sizes, 1)[source_indices]
    is_counted = ranks_in_source < _MAX_SOURCE_LOSS_FACTOR * good_loss * source_sizes[source_indices] + _VIEWS_PER_SEED
    counted_weights = np.where(is_counted, weights, 0.0)
    return np.asarray(np.concatenate([[0], np.cumsum(counted_weights[:-1])]) / weights.sum())


def _compute_effective_sample_size(held_out: Array) -> float:
    """Estimate the number of independent seeds: views of one seed count once, and one source's seeds are correlated."""
    view_counts = np.unique(held_out["source"], return_counts=True)[1]
    return float(np.clip(view_counts / _VIEWS_PER_SEED, 1, _MAX_EFFECTIVE_SEEDS_PER_SOURCE).sum())


def _compute_unknown_quantile(held_out: Array, class_count: int, fraction: float) -> float:
    """Return the unknown log odds that at most `fraction` of `held_out` exceeds, and at least 0."""
    log_odds = compute_unknown_log_odds(held_out["logits"], class_count)
    return float(np.quantile(log_odds, 1 - fraction, method="higher").clip(0))


def _compute_scores(logits: Array, accepted_mask: Array, max_unknown_log_odds: float) -> Array:
    is_unknown = compute_unknown_log_odds(logits, len(accepted_mask) - 1) > max_unknown_log_odds
    return np.where(is_unknown, -np.inf, compute_accept_log_odds(logits, accepted_mask))


def _passes_shape_checks(held_out: Array, area_limits_mm2: tuple[float, float]) -> Array:
    return np.asarray(~held_out["clump"] & _is_within_limits(held_out["area_mm2"], area_limits_mm2))


def _is_within_limits(areas: Array, limits: tuple[float, float]) -> Array:
    """Return a mask of the `areas` within `limits`. NaN, the area in a model without a scale, passes."""
    return ~((areas < limits[0]) | (areas > limits[1]))
