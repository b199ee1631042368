"""An acceptance threshold that follows one lot's scores, so that the lot loses `good_loss` of its good seed.

A model's held-out scores describe an average lot. A particular lot scores higher or lower, and a fixed threshold would
then waste its allowance or exceed it. The lot's scores have no labels, so they are split at `floor`, the score at which
`MAX_REMOVAL_DROP` more of the held-out off-types would pass. Above the floor, nearly every seed is good and is counted.
Below it, the number of good seeds is extrapolated from the held-out distribution.
"""

from dataclasses import dataclass

import numpy as np

from seedline.models.arrays import Array
from seedline.models.decision import AcceptanceThresholds, compute_accept_log_odds

MAX_REMOVAL_DROP = 0.05
MAX_SCORE_COUNT = 4000
_MIN_SCORE_COUNT = 100
_MIN_EXPECTED_LOSSES = 3  # good seeds below the threshold, without which the lot cannot resolve `good_loss`
_TAIL_FRACTION = 0.15  # of held-out good seed, just above the floor; the lot's density there scales the extrapolation
_MAX_OFF_TYPE_CREDIT = 0.5  # of `good_loss`; limits the extra loss if the lot's off-types score lower than expected
_ALLOWANCE_FRACTION = 0.85  # of `good_loss`; the rest is a margin for the error of the estimate
_TAIL_SHIFT_FACTOR = 2.0  # the lower tail of a lot moves about this many times as far as its median


@dataclass(frozen=True, slots=True)
class ThresholdFollower:
    """Computes a lot's threshold from its scores, within limits that a model's held-out scores set."""

    good_loss: float
    nominal: float  # the threshold from the held-out scores alone
    floor: float  # the lowest permitted threshold
    good_scores: Array  # held-out, in ascending order
    off_type_scores: Array

    @classmethod
    def from_held_out(cls, held_out: Array, thresholds: AcceptanceThresholds, good_loss: float) -> "ThresholdFollower":
        """Build the follower for `thresholds`, which were computed from `held_out` and `good_loss`."""
        rows = held_out[~held_out["clump"]]
        scores = compute_accept_log_odds(rows["logits"], thresholds.accepted_mask).astype(float)
        is_good = thresholds.accepted_mask[rows["label"]]
        off_type_scores = np.sort(scores[~is_good])
        # A model of good seed alone does not show what a lower threshold would let pass.
        floor = thresholds.min_score
        if len(off_type_scores):
            index = np.searchsorted(off_type_scores, floor) - MAX_REMOVAL_DROP * len(off_type_scores)
            floor = min(floor, float(off_type_scores[max(int(index), 0)]))
        return cls(good_loss, thresholds.min_score, floor, np.sort(scores[is_good]), off_type_scores)

    def compute_threshold(self, lot_scores: Array) -> float:
        """Return the threshold for a lot with `lot_scores`, or `nominal` if there are too few of them.

        A seed that another test rejected must have a score of at most `floor`, so that it counts toward the loss.
        """
        scores = np.sort(lot_scores)
        passing = scores[np.searchsorted(scores, self.floor) :]
        if len(passing) < _MIN_SCORE_COUNT or len(passing) * self.good_loss < _MIN_EXPECTED_LOSSES:
            return self.nominal
        failing_count = len(scores) - len(passing)
        good_failing_count = min(self._extrapolate_good_failures(passing), failing_count)
        removal_at_floor = float(_compute_fraction_below(self.off_type_scores, self.floor))
        off_type_count = (failing_count - good_failing_count) / max(removal_at_floor, 0.5)
        allowance = _ALLOWANCE_FRACTION * self.good_loss * max(len(scores) - off_type_count, 0)
        candidates = passing[: int((1 + _MAX_OFF_TYPE_CREDIT) * allowance) + 1]
        off_types_below = off_type_count * (
            _compute_fraction_below(self.off_type_scores, candidates) - removal_at_floor
        )
        losses = good_failing_count + np.arange(1, len(candidates) + 1) - off_types_below
        (affordable_indices,) = np.nonzero(losses <= allowance)
        threshold = candidates[affordable_indices[-1]] if len(affordable_indices) else self.floor
        # An unseen look-alike variety adds a tail of low scores too. So the threshold falls only if the median does.
        median_shift = passing[len(passing) // 2] - self._get_passing_quantile(0.5)
        return float(max(threshold, self.floor, self.nominal + _TAIL_SHIFT_FACTOR * min(median_shift, 0)))

    def estimate_removal_drop(self, threshold: float) -> float:
        """Return the fraction of off-types that pass at `threshold` but not at `nominal`."""
        removals = _compute_fraction_below(self.off_type_scores, np.array([self.nominal, threshold]))
        return max(float(removals[0] - removals[1]), 0.0)

    def _extrapolate_good_failures(self, passing: Array) -> float:
        """Estimate the number of the lot's good seeds below the floor, from the ascending scores of those above."""
        held_out_loss = float(_compute_fraction_below(self.good_scores, self.floor))
        tail_count = np.searchsorted(passing, self._get_passing_quantile(_TAIL_FRACTION))
        return float(tail_count / _TAIL_FRACTION * held_out_loss / max(1 - held_out_loss, 0.5))

    def _get_passing_quantile(self, fraction: float) -> float:
        """Return a quantile of the held-out good scores that reach the floor."""
        start = min(int(np.searchsorted(self.good_scores, self.floor)), len(self.good_scores) - 1)
        return float(self.good_scores[start + int(fraction * (len(self.good_scores) - start))])


def _compute_fraction_below(sorted_scores: Array, limits: Array | float) -> Array:
    return np.asarray(np.searchsorted(sorted_scores, limits) / max(len(sorted_scores), 1))
