"""Pairing the tracks of earlier frames with the detections of a new frame."""

import math
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit

_MAX_STATIONARY_TRAVEL_MM = 0.15
_GATE_STANDARD_DEVIATIONS = 4.0
# The limits of the part of a gate that grows with the belt's travel, as fractions of that travel.
_MIN_LATERAL_GATE = 0.02
_MIN_ALONG_GATE = 0.03
_MAX_GATE = 0.25
_VARIANCE_WINDOW_PAIR_COUNT = 100

TrackMatches = dict[int, int]
"""The index of a detection, by the index of its track."""


class VelocityVariance(NamedTuple):
    """The variance of the seeds' velocities from one frame to the next, relative to the squared belt speed."""

    lateral: float = 1e-4
    along: float = 1e-4


class MatchCandidates(NamedTuple):
    """Every pair of a track and a detection within its lateral gate, with one array element per pair."""

    track_indices: Array  # ascending
    detection_indices: Array
    speed_mm_s: Array  # this and `lateral_speed_mm_s` are what the pair implies, if it is one seed
    lateral_speed_mm_s: Array
    speed_tolerance_mm_s: Array  # the allowed difference between that speed and the belt's
    dissimilarity: Array  # in lateral position and area; at 1 or more, the pair is not one seed
    is_stationary: Array

    def select_best(self, speed_mm_s: float) -> Array:
        """Return the indices of the pairs that best fit `speed_mm_s`, greedily using each track and detection once."""
        order = _rank_pairs(self.dissimilarity, self.speed_mm_s, self.speed_tolerance_mm_s, float(speed_mm_s))
        return _select_disjoint_pairs(order, self.track_indices, self.detection_indices)

    def extend_selection(self, selected: Array, is_eligible: Array) -> Array:
        """Return `selected`, followed by the eligible pairs of the remaining tracks and detections by similarity."""
        eligible = np.flatnonzero(is_eligible & (self.dissimilarity < 1))
        order = np.concatenate([selected, eligible[self.dissimilarity[eligible].argsort()]])
        return _select_disjoint_pairs(order, self.track_indices, self.detection_indices)

    def update_variance(self, variance: VelocityVariance, selected: Array, speed_mm_s: float) -> VelocityVariance:
        """Return `variance`, blended with the velocities of the `selected` pairs and limited by the widest gate."""
        sums = _sum_squared_velocities(selected, self.lateral_speed_mm_s, self.speed_mm_s, float(speed_mm_s))
        pair_count = _VARIANCE_WINDOW_PAIR_COUNT + len(selected)
        max_variance = (_MAX_GATE / _GATE_STANDARD_DEVIATIONS) ** 2
        return VelocityVariance(
            min((_VARIANCE_WINDOW_PAIR_COUNT * variance.lateral + sums[0]) / pair_count, max_variance),
            min((_VARIANCE_WINDOW_PAIR_COUNT * variance.along + sums[1]) / pair_count, max_variance),
        )

    def get_matches(self, selection: Array) -> TrackMatches:
        """Return the pairs that `selection`, an index array or a mask, selects."""
        track_indices = self.track_indices[selection].tolist()
        return dict(zip(track_indices, self.detection_indices[selection].tolist(), strict=True))


def find_match_candidates(
    tracks: Array, detections: Array, speed_mm_s: float, variance: VelocityVariance
) -> MatchCandidates:
    """Pair each track with the detections within its lateral gate. The gates widen with `variance`.

    Both tables have the rows x, along, area, time and lateral speed.
    """
    x_order = detections[0].argsort()
    lateral_gate = max(_GATE_STANDARD_DEVIATIONS * math.sqrt(variance.lateral), _MIN_LATERAL_GATE)
    along_gate = max(_GATE_STANDARD_DEVIATIONS * math.sqrt(variance.along), _MIN_ALONG_GATE)
    return MatchCandidates(
        *_compare_pairs(
            tracks, detections, x_order, detections[0, x_order], float(speed_mm_s), lateral_gate, along_gate
        )
    )


def find_modal_speed(speeds: Array) -> float:
    """Return the median of the 3% wide window that contains the most `speeds`."""
    sorted_speeds = np.sort(speeds)
    window_ends = np.searchsorted(sorted_speeds, 1.03 * sorted_speeds)
    start = int(np.argmax(window_ends - np.arange(len(sorted_speeds))))
    return float(np.median(sorted_speeds[start : window_ends[start]]))


@jit
def _compare_pairs(
    tracks: Array,
    detections: Array,
    x_order: Array,
    sorted_x_mm: Array,
    speed_mm_s: float,
    lateral_gate: float,
    along_gate: float,
) -> tuple[Array, ...]:
    """Return the fields of `MatchCandidates`. The first pass counts the pairs, and the second fills them in."""
    bounds = np.empty((tracks.shape[1], 2), np.int64)
    tolerances_mm = np.empty(tracks.shape[1])
    now_s = detections[3, 0]
    pair_count = 0
    for track in range(len(bounds)):
        elapsed_s = now_s - tracks[3, track]
        predicted_x_mm = tracks[0, track] + tracks[4, track] * elapsed_s
        tolerances_mm[track] = 0.3 * math.sqrt(tracks[2, track]) + lateral_gate * speed_mm_s * elapsed_s
        bounds[track, 0] = np.searchsorted(sorted_x_mm, predicted_x_mm - tolerances_mm[track])
        bounds[track, 1] = np.searchsorted(sorted_x_mm, predicted_x_mm + tolerances_mm[track])
        if elapsed_s <= 0:  # a repeated timestamp implies no speed
            bounds[track, 1] = bounds[track, 0]
        pair_count += bounds[track, 1] - bounds[track, 0]
    track_indices = np.empty(pair_count, np.int64)
    detection_indices = np.empty(pair_count, np.int64)
    is_stationary = np.empty(pair_count, np.bool_)
    speeds = np.empty(pair_count)
    lateral_speeds = np.empty(pair_count)
    speed_tolerances = np.empty(pair_count)
    dissimilarity = np.empty(pair_count)
    pair = 0
    for track in range(len(bounds)):
        elapsed_s = now_s - tracks[3, track]
        size_mm = math.sqrt(tracks[2, track])
        max_travel_mm = min(_MAX_STATIONARY_TRAVEL_MM, speed_mm_s * elapsed_s / 4)
        for detection in x_order[bounds[track, 0] : bounds[track, 1]]:
            lateral_mm = detections[0, detection] - tracks[0, track]
            travel_mm = detections[1, detection] - tracks[1, track]
            track_indices[pair] = track
            detection_indices[pair] = detection
            speeds[pair] = travel_mm / elapsed_s
            lateral_speeds[pair] = lateral_mm / elapsed_s
            speed_tolerances[pair] = 0.45 * size_mm / elapsed_s + along_gate * speed_mm_s
            area_error = math.log(detections[2, detection] / tracks[2, track]) / 0.3
            lateral_error = (lateral_mm - tracks[4, track] * elapsed_s) / tolerances_mm[track]
            dissimilarity[pair] = math.hypot(lateral_error, area_error)
            stationary_gate_mm = 0.3 * size_mm + _MIN_LATERAL_GATE * speed_mm_s * elapsed_s
            is_stationary[pair] = (
                abs(travel_mm) < max_travel_mm and math.hypot(lateral_mm / stationary_gate_mm, area_error) < 0.2
            )
            pair += 1
    return track_indices, detection_indices, speeds, lateral_speeds, speed_tolerances, dissimilarity, is_stationary


@jit
def _rank_pairs(dissimilarity: Array, speeds: Array, speed_tolerances: Array, speed_mm_s: float) -> Array:
    """Return the indices of the pairs that are within their gates at `speed_mm_s`, best first."""
    costs = np.empty(len(speeds))
    order = np.empty(len(speeds), np.int64)
    ranked_count = 0
    for pair in range(len(speeds)):
        costs[pair] = dissimilarity[pair] ** 2 + ((speeds[pair] - speed_mm_s) / speed_tolerances[pair]) ** 2
        if costs[pair] < 1:  # an insertion sort, which compiles much faster than `argsort`
            rank = ranked_count
            while rank and costs[order[rank - 1]] > costs[pair]:
                order[rank] = order[rank - 1]
                rank -= 1
            order[rank] = pair
            ranked_count += 1
    return order[:ranked_count]


@jit
def _sum_squared_velocities(
    selected: Array, lateral_speeds: Array, speeds: Array, speed_mm_s: float
) -> tuple[float, float]:
    """Return the sums of squares of the `selected` pairs' lateral speed and slip, relative to `speed_mm_s`."""
    lateral_sum = 0.0
    along_sum = 0.0
    for pair in selected:
        lateral_sum += (lateral_speeds[pair] / speed_mm_s) ** 2
        along_sum += (speeds[pair] / speed_mm_s - 1) ** 2
    return lateral_sum, along_sum


@jit
def _select_disjoint_pairs(order: Array, track_indices: Array, detection_indices: Array) -> Array:
    """Return the pairs of `order` whose track and detection no earlier selected pair uses."""
    index_count = 0
    for pair in order:
        index_count = max(index_count, track_indices[pair] + 1, detection_indices[pair] + 1)
    is_used = np.zeros((2, index_count), np.bool_)
    selected = np.empty(len(order), np.int64)
    selected_count = 0
    for pair in order:
        if not (is_used[0, track_indices[pair]] or is_used[1, detection_indices[pair]]):
            is_used[0, track_indices[pair]] = True
            is_used[1, detection_indices[pair]] = True
            selected[selected_count] = pair
            selected_count += 1
    return selected[:selected_count]
