"""Tracking seeds from frame to frame, and measuring the belt speed from them.

A seed moves several times its length between frames, so its bounding boxes never overlap. It is matched at the
position that the belt's speed and its own lateral speed predict, with the same area.
"""

from dataclasses import dataclass, field

import numpy as np

from seedline.edge.belt.pipeline.association import (
    MatchCandidates,
    TrackMatches,
    VelocityVariance,
    find_match_candidates,
    find_modal_speed,
)
from seedline.edge.belt.pipeline.motion_model import MotionModel, Observation
from seedline.models.arrays import Array
from seedline.models.decision import VerdictReason

SPEED_SEARCH_FRACTION = 0.3  # the belt speed is searched within this fraction of the last estimate
_SPEED_WINDOW_SEED_COUNT = 30  # the belt speed is the mean over about this many of the latest seeds
_MIN_LOST_FRAME_COUNT = 8
_MIN_LOST_SEED_COUNT = 40
_MIN_SPEED_MM_S = 0.1  # at very low speeds, spurious matches can give a negative speed
_MIN_STOPPED_SEED_COUNT = 3  # this many objects becoming stationary at once means a stopped belt, not dirt
_MIN_MATCHED_FRACTION = 0.6  # of the expected tracks; with fewer matches, the speed estimate may be wrong
_MAX_OUTLIER_SLIP = 0.3  # the relative difference between a seed's speed and the belt's
_MAX_OBSERVATION_COUNT = 16
_MIN_SPLIT_ERROR_MM = 0.03


@dataclass(slots=True)
class Track:
    """One object on the belt, as last detected. The bounding box is relative to the centroid, downstream positive."""

    x_mm: float
    along_mm: float
    last_seen_s: float
    area_mm2: float
    left_mm: float
    right_mm: float
    tail_mm: float
    head_mm: float
    length_mm: float
    width_mm: float
    is_touching: bool
    reject_reason: VerdictReason | None = None
    crop: Array | None = None  # None once the seed has been emitted or discarded
    was_stationary: bool = False
    lateral_speed_mm_s: float = 0.0  # the mean over `history`
    history: list[Observation] = field(default_factory=list)  # oldest first; empty for a detection

    def add_detection(self, detection: "Track") -> None:
        """Move this track to `detection`, and append that to `history`."""
        time_s = detection.last_seen_s
        self.x_mm = detection.x_mm
        self.along_mm = detection.along_mm
        self.last_seen_s = time_s
        error_mm = 0.0
        if detection.is_touching:  # area that a cut adds or removes at one end shifts the centroid
            error_mm = _MIN_SPLIT_ERROR_MM + abs(detection.area_mm2 / self.area_mm2 - 1) * self.length_mm / 2
        history = self.history
        if history:
            self.lateral_speed_mm_s = (self.x_mm - history[0][1]) / (time_s - history[0][0])
        if len(history) >= _MAX_OBSERVATION_COUNT:
            del history[1:-1:2]
        history.append((time_s, self.x_mm, self.along_mm, error_mm))

    def predict_along_mm(self, time_s: float, speed_mm_s: float) -> float:
        """Return the position along the belt at `time_s`, if the object moves at `speed_mm_s`."""
        return self.along_mm + (time_s - self.last_seen_s) * speed_mm_s

    def contains_track(self, other: "Track", speed_mm_s: float) -> bool:
        """Return whether `other` is a part of this object: clearly smaller, with its centroid in this bounding box."""
        offset_mm = other.predict_along_mm(self.last_seen_s, speed_mm_s) - self.along_mm
        lateral_mm = other.x_mm + (self.last_seen_s - other.last_seen_s) * other.lateral_speed_mm_s - self.x_mm
        is_inside = self.left_mm < lateral_mm < self.right_mm and self.tail_mm < offset_mm < self.head_mm
        return is_inside and self.area_mm2 > 1.15 * other.area_mm2


@dataclass(slots=True)
class SeedTracker:
    """The tracks of the objects in view, and the belt speed and the motion model that are estimated from them."""

    view_length_mm: float
    speed_mm_s: float
    tracks: list[Track] = field(default_factory=list)
    detection_count: int = 0  # in the last frame
    stationary_count: int = 0  # objects that did not move between the last frames
    dirt_count: int = 0  # those of them that are assumed to be dirt on the camera window
    speed_sample_count: int = 0
    lost_frame_count: int = 0  # consecutive frames in which most of the expected tracks were not matched
    lost_seed_count: int = 0  # the tracks that were expected in those frames
    updated_s: float = 0.0
    velocity_variance: VelocityVariance = VelocityVariance()
    motion_model: MotionModel = field(default_factory=MotionModel)

    @property
    def lateral_uncertainty_mm(self) -> float:
        """The mean standard deviation of the recent seeds' predicted positions across the valve bar, or 0 if none."""
        return self.motion_model.lateral_uncertainty_mm

    @property
    def arrival_uncertainty_ms(self) -> float:
        """The mean standard deviation of the recent seeds' predicted arrival times, or 0 if there are none."""
        return 1e3 * self.motion_model.arrival_uncertainty_s

    @property
    def has_converged(self) -> bool:
        """Whether `speed_mm_s` is the mean of a full window of seeds."""
        return self.speed_sample_count >= _SPEED_WINDOW_SEED_COUNT

    @property
    def is_lost(self) -> bool:
        """Whether seeds are persistently not found where the belt should have carried them."""
        return self.lost_frame_count >= _MIN_LOST_FRAME_COUNT and self.lost_seed_count >= _MIN_LOST_SEED_COUNT

    def update_tracks(self, detections: list[Track], time_s: float) -> list[int]:
        """Match one frame's `detections` to the tracks. Return the indices of the detections that start new tracks."""
        self._prune_tracks(time_s)
        self.updated_s = time_s
        self.detection_count = len(detections)
        max_speed_mm_s = 1.03 * self.speed_mm_s
        expected = {
            index
            for index, track in enumerate(self.tracks)
            if track.predict_along_mm(time_s, max_speed_mm_s) + track.head_mm < self.view_length_mm
        }
        matches: TrackMatches = {}
        stationary: TrackMatches = {}
        if self.tracks and detections:
            matches, stationary = self._match_detections(detections, expected)
        stationary = self._confirm_stationary(stationary, detections)
        stopped_count = self.stationary_count - self.dirt_count
        self._update_loss_counts(len(expected - stationary.keys()) + stopped_count, len(matches))
        matches |= stationary
        for track_index, detection_index in matches.items():
            self.tracks[track_index].add_detection(detections[detection_index])
        matched_indices = set(matches.values())
        new_indices = [index for index in range(len(detections)) if index not in matched_indices]
        for index in expected - matches.keys():
            new_indices = self._reconcile_split(self.tracks[index], detections, new_indices)
        for index in new_indices:
            track = detections[index]
            track.add_detection(track)
            self.tracks.append(track)
        return new_indices

    def _prune_tracks(self, time_s: float) -> None:
        """Drop the tracks that have been emitted, were not in the last frame, and have certainly left the view."""
        min_speed_mm_s = self.speed_mm_s * (0.9 if self.speed_sample_count else 1 - SPEED_SEARCH_FRACTION)
        self.tracks = [
            track
            for track in self.tracks
            if track.last_seen_s == self.updated_s
            or track.crop is not None
            or track.predict_along_mm(time_s, min_speed_mm_s) < self.view_length_mm
        ]

    def _match_detections(self, detections: list[Track], expected: set[int]) -> tuple[TrackMatches, TrackMatches]:
        """Return the matches that moved with the belt and those that did not move, and update the belt speed."""
        candidates = find_match_candidates(
            _to_table(self.tracks), _to_table(detections), self.speed_mm_s, self.velocity_variance
        )
        selected = candidates.select_best(self.speed_mm_s)
        speeds = candidates.speed_mm_s
        if len(selected) < _MIN_MATCHED_FRACTION * len(expected) or not self.speed_sample_count:
            # The estimate explains too few tracks, so the similar pairs vote for another speed.
            is_in_range = np.abs(speeds / self.speed_mm_s - 1) < SPEED_SEARCH_FRACTION
            votes = speeds[(candidates.dissimilarity < 0.4) & is_in_range]
            alternative = candidates.select_best(find_modal_speed(votes)) if len(votes) else selected
            margin = 1 if self.speed_sample_count else 0  # a measured speed is not abandoned for one more match
            if len(alternative) > len(selected) + margin:
                selected = alternative
                self.speed_sample_count = 0
        if len(selected):
            self.speed_sample_count = min(self.speed_sample_count, _SPEED_WINDOW_SEED_COUNT) + len(selected)
            self.speed_mm_s += float((speeds[selected] - self.speed_mm_s).sum()) / self.speed_sample_count
            self.speed_mm_s = max(self.speed_mm_s, _MIN_SPEED_MM_S)
        moving = candidates.get_matches(selected)
        if len(selected) > _MIN_MATCHED_FRACTION * len(expected):  # otherwise the matches may be by chance
            self.velocity_variance = candidates.update_variance(self.velocity_variance, selected, self.speed_mm_s)
            if unmatched := expected - moving.keys():
                moving = candidates.get_matches(self._match_outliers(candidates, selected, unmatched, detections))
        stationary = {
            track_index: detection_index
            for track_index, detection_index in candidates.get_matches(candidates.is_stationary).items()
            if track_index not in moving and detection_index not in moving.values()
        }
        return moving, stationary

    def _match_outliers(
        self, candidates: MatchCandidates, selected: Array, unmatched: set[int], detections: list[Track]
    ) -> Array:
        """Return `selected`, and pairs for the `unmatched` tracks whose seeds roll much faster or slower than the rest.

        A detection that the belt may just have carried into view is never used, so that a new seed gets its verdict.
        """
        is_eligible = np.zeros(len(candidates.track_indices), bool)
        for track_index in unmatched:
            last_seen_s = self.tracks[track_index].last_seen_s
            for pair in range(*candidates.track_indices.searchsorted([track_index, track_index + 1])):
                detection = detections[candidates.detection_indices[pair]]
                was_in_view = detection.predict_along_mm(last_seen_s, self.speed_mm_s) + detection.tail_mm > 0
                slip = candidates.speed_mm_s[pair] / self.speed_mm_s - 1
                is_eligible[pair] = was_in_view and abs(slip) < _MAX_OUTLIER_SLIP
        return candidates.extend_selection(selected, is_eligible)

    def _confirm_stationary(self, matches: TrackMatches, detections: list[Track]) -> TrackMatches:
        """Return the `matches` that are stationary for the second time, count them, and discard their crops.

        Once can be a coincidence: a similar seed that follows one frame behind in the same lane.
        """
        for detection_index in matches.values():
            detections[detection_index].was_stationary = True
        confirmed = {
            track_index: detection_index
            for track_index, detection_index in matches.items()
            if self.tracks[track_index].was_stationary
        }
        self.stationary_count = len(confirmed)
        if self.stationary_count < self.dirt_count + _MIN_STOPPED_SEED_COUNT:  # dirt accumulates one piece at a time
            self.dirt_count = self.stationary_count
        for track_index in confirmed:
            self.tracks[track_index].crop = None
        return confirmed

    def _reconcile_split(self, unmatched: Track, detections: list[Track], new_indices: list[int]) -> list[int]:
        """Return `new_indices` without the detections that would count the `unmatched` track a second time.

        Touching seeds may be split in one frame and not in the next. The split version is used, unless the unsplit one
        has already been emitted.
        """
        speed_mm_s = self.speed_mm_s
        part_indices = [index for index in new_indices if unmatched.contains_track(detections[index], speed_mm_s)]
        if part_indices and unmatched.crop is None:
            return [index for index in new_indices if index not in part_indices]
        if part_indices:
            unmatched.crop = None
        return [index for index in new_indices if not detections[index].contains_track(unmatched, speed_mm_s)]

    def _update_loss_counts(self, expected_count: int, matched_count: int) -> None:
        if matched_count > 0.3 * expected_count:
            self.lost_frame_count = 0
            self.lost_seed_count = 0
        elif expected_count:
            self.lost_frame_count += 1
            self.lost_seed_count += expected_count


def _to_table(tracks: list[Track]) -> Array:
    rows = [
        [track.x_mm for track in tracks],
        [track.along_mm for track in tracks],
        [track.area_mm2 for track in tracks],
        [track.last_seen_s for track in tracks],
        [track.lateral_speed_mm_s for track in tracks],
    ]
    return np.array(rows, float)
