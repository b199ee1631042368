"""Adaptation to a stream of seeds: the photometric correction, the threshold, and a check that the feed is plausible.

The correction is refitted from the recent seeds, each compared with the class that the model gave it. That follows slow
changes, and cannot turn one class into another. A camera that differs greatly from the training images gives no usable
labels, so at the start of a lot the adapter may also search: it assumes that most seeds are the accepted ones, and then
goes on from the labels. It does not search if the seeds already look like another class under the present correction.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from seedline.models.adaptation.appearance import FEATURE_COUNT
from seedline.models.adaptation.class_reference import UNKNOWN_LABEL, ClassReference
from seedline.models.adaptation.correction import NO_CORRECTION, PhotometricCorrection
from seedline.models.adaptation.correction_fit import CorrectionFit
from seedline.models.adaptation.lot_threshold import MAX_SCORE_COUNT, ThresholdFollower
from seedline.models.arrays import Array

_MAX_OBSERVATION_COUNT = 1000
_MIN_FIT_SEED_COUNT = 24
_MAX_REFIT_INTERVAL = 100  # in seeds
_SEARCH_SEED_COUNTS = (12, 48)  # needed for the first and for the second search of a lot
_SETTLED_SEED_COUNT = 100
_MIN_RECOGNIZED_FRACTION = 0.75
_MAX_FRAGMENT_FRACTION = 0.75  # a feed with more undersized objects is another crop, or has the wrong scale
_FRAGMENT_LABEL = UNKNOWN_LABEL - 1
_FEED_CHECK_SEED_COUNTS = (60, 200)  # the fewest and the most recent seeds on which the feed is checked

# The columns of `AdaptationState.observations`, after the features.
_POSITION = FEATURE_COUNT
_LABEL = FEATURE_COUNT + 1
OBSERVATION_COLUMN_COUNT = FEATURE_COUNT + 2


@dataclass(slots=True)
class AdaptationState:
    """What has been learned about the camera and the lot. Only `correction` outlives the lot."""

    correction: PhotometricCorrection = NO_CORRECTION
    observations: Array = field(default_factory=lambda: np.empty((0, OBSERVATION_COLUMN_COUNT)))  # of recent seeds
    scores: Array = field(default_factory=lambda: np.empty(0))
    threshold: float | None = None  # None until the first refit
    search_count: int = 0
    is_settled: bool = False  # the correction fits the feed, so it is no longer searched for
    pending_count: int = 0  # of seeds since the last refit
    exceeded_limit: str | None = None
    feed_mismatch: str | None = None  # why the feed cannot be the recipe's; no seed is accepted while it is set


@dataclass(frozen=True, slots=True)
class LotAdapter:
    """Updates an `AdaptationState` for one model and recipe."""

    reference: ClassReference
    follower: ThresholdFollower
    accepted_indices: Array
    min_expected_fraction: float  # a feed with a smaller fraction of the accepted classes is a mismatch

    def record_seeds(
        self,
        state: AdaptationState,
        features: Array,
        positions: Array,
        logits: Array,
        is_accepted: Array,
        is_fragment: Array,
    ) -> None:
        """Add single, complete objects to `state`, with their uncorrected `features` and their corrected `logits`.

        `is_fragment` marks the objects that are too small to be accepted. Their appearance and labels are not used.
        """
        # A weak model mislabels many seeds that it accepts. Without them, the rest would be a biased sample.
        accepted_labels = self.accepted_indices[logits[:, self.accepted_indices].argmax(axis=1)]
        labels = np.where(is_accepted, accepted_labels, self.reference.assign_labels(logits))
        labels[is_fragment] = _FRAGMENT_LABEL
        rows = np.column_stack([np.where(is_fragment[:, None], np.nan, features), positions, labels])
        state.observations = np.concatenate([state.observations, rows])[-_MAX_OBSERVATION_COUNT:]
        state.pending_count += len(rows)

    def record_scores(self, state: AdaptationState, scores: Array, is_vetoed: Array) -> None:
        """Add `scores` to `state`. `is_vetoed` marks the seeds that are rejected whatever their score."""
        scores = np.where(is_vetoed, np.minimum(scores, self.follower.floor), scores)
        state.scores = np.concatenate([state.scores, scores])[-MAX_SCORE_COUNT:]

    def refit_if_due(self, state: AdaptationState) -> None:
        """Update the correction, the threshold and the feed check, if enough seeds have been recorded since."""
        seed_count = len(state.observations)
        if state.pending_count < min(max(seed_count // 4, _SEARCH_SEED_COUNTS[0]), _MAX_REFIT_INTERVAL):
            return
        state.pending_count = 0
        if self.reference.features is not None:
            self._refit_correction(state)
        state.threshold = self.follower.compute_threshold(state.scores)
        state.feed_mismatch = self._describe_mismatch(state)
        state.is_settled |= len(state.observations) >= _SETTLED_SEED_COUNT and not state.feed_mismatch

    def _refit_correction(self, state: AdaptationState) -> None:
        rows = state.observations[np.isfinite(state.observations[:, 0])]
        features = rows[:, :FEATURE_COUNT]
        labels = rows[:, _LABEL].astype(int)
        known_count = int(np.count_nonzero(labels != UNKNOWN_LABEL))
        fit = self.reference.fit_to_labels(features, labels, rows[:, _POSITION]) if known_count else None
        is_recognized = known_count >= _MIN_RECOGNIZED_FRACTION * len(rows)
        is_explained = fit is not None and is_recognized and fit.correction.is_near(state.correction)
        can_search = not state.is_settled and state.search_count < len(_SEARCH_SEED_COUNTS)
        if can_search and not is_explained and self._count_expected(rows) < len(rows) / 2:
            # Recognized seeds may be a wrong lot, and a fit to only a few of them is too noisy to exclude that.
            if len(rows) >= max(_SEARCH_SEED_COUNTS[state.search_count], _MIN_FIT_SEED_COUNT if is_recognized else 0):
                self._search_correction(state, features, is_recognized=is_recognized)
        elif fit and (known_count >= _MIN_FIT_SEED_COUNT or not is_explained) and 2 * known_count >= len(rows):
            if not fit.correction.is_near(state.correction):
                state.scores = state.scores[:0]
            _adopt_fit(state, fit)

    def _search_correction(self, state: AdaptationState, features: Array, *, is_recognized: bool) -> None:
        """Adopt the correction under which `features` are the accepted classes, unless another class is likelier."""
        state.search_count += 1
        fit = self.reference.fit_to_classes(features, self.accepted_indices)
        if not (is_recognized and fit.exceeded_limit):
            _adopt_fit(state, fit)
            state.observations = state.observations[:0]  # their labels and scores are from the old correction
            state.scores = state.scores[:0]

    def _count_expected(self, rows: Array) -> int:
        """Return the number of observations in `rows` that are labelled as an accepted class."""
        return int(np.count_nonzero(rows[:, _LABEL, None] == self.accepted_indices))

    def _describe_mismatch(self, state: AdaptationState) -> str | None:
        """Return why the recent seeds cannot be a lot of the accepted classes, or None if they can."""
        rows = state.observations[-_FEED_CHECK_SEED_COUNTS[1] :]
        if len(rows) < _FEED_CHECK_SEED_COUNTS[0]:
            return None
        if state.exceeded_limit:
            return f"The seeds would need a correction for {state.exceeded_limit}, which is beyond its limits."
        is_fragment = rows[:, _LABEL] == _FRAGMENT_LABEL
        if is_fragment.mean() > _MAX_FRAGMENT_FRACTION:
            return f"{is_fragment.sum()} of the last {len(rows)} objects are too small to be the accepted seeds."
        rows = rows[~is_fragment]
        if self._count_expected(rows) / len(rows) >= self.min_expected_fraction:
            return None
        counts = np.bincount(rows[:, _LABEL].astype(int) - UNKNOWN_LABEL)
        label = int(counts.argmax()) + UNKNOWN_LABEL
        classes = self.reference.classes
        description = "are unlike every class of the model" if label == UNKNOWN_LABEL else f"look like {classes[label]}"
        accepted = ", ".join(classes[index] for index in self.accepted_indices)
        percentage = math.floor(100 * counts.max() / len(rows))
        return f"{percentage}% of the last {len(rows)} seeds {description}, and the recipe accepts {accepted}."


def _adopt_fit(state: AdaptationState, fit: CorrectionFit) -> None:
    state.correction = fit.correction
    state.exceeded_limit = fit.exceeded_limit
