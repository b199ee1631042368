"""Tracking of each seed through the images of one dish, and estimation of when its radicle emerged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import Detections, compute_box_centres, estimate_seed_size_px
from seedline.models.germination.time_series.registration import (
    ImageRegistration,
    ReferencePattern,
    SimilarityTransform,
    compute_spacing,
    register_points,
)
from seedline.models.germination.time_series.row_layout import group_into_rows
from seedline.models.germination.time_series.schedule import TimedImage

MAX_TRACKED_SEEDS = 2000
# How far a seed may be from its last position, in seed spacings.
_MAX_STATIONARY_DISTANCE = 0.6
_MAX_ROLLED_DISTANCE = 2.5
_MIN_SUBSET_INLIER_FRACTION = 0.7  # to accept a registration against only the ungerminated seeds
_MAX_PROBABILITY = 0.98  # so that two correct images outweigh one wrong image
_MIN_CONFIDENT_LOG_ODDS = np.log(4)  # below this, a seed is flagged for review
_MAX_FALSE_POSITIVE_FRACTION = 0.1  # if more seeds than this have a radicle at hour 0, they were sown earlier


class SeedObservation(NamedTuple):
    """A seed's detection in one image."""

    box: Array
    p_germinated: float


@dataclass(slots=True)
class SeedTrack:
    """One object's observations through the images of a dish, and the conclusions from them."""

    number: int  # from 1
    position: complex  # in the coordinates of the first image
    observations: dict[int, SeedObservation] = field(default_factory=dict)  # by image index
    is_seed: bool = True
    emergence_index: int | None = None  # of the first image that shows its radicle
    review_reason: str = ""  # why a person should check it, if there is a reason
    is_corrected: bool = False


@dataclass(slots=True)
class TrackedDish:
    """The usable images of one dish, and the tracks of the objects in them."""

    name: str
    images: list[TimedImage] = field(default_factory=list)
    rotations_rad: list[float] = field(default_factory=list)  # that align each image with the first
    tracks: list[SeedTrack] = field(default_factory=list)  # including objects that were seen too rarely to be seeds
    warnings: list[str] = field(default_factory=list)

    @property
    def seeds(self) -> list[SeedTrack]:
        """The tracks that are seeds."""
        return [track for track in self.tracks if track.is_seed]

    @property
    def flagged_count(self) -> int:
        """The number of tracks that are flagged for review."""
        return sum(1 for track in self.tracks if track.review_reason)

    @property
    def new_radicle_counts(self) -> list[int]:
        """For each image, the number of radicles that it is the first to show."""
        emergence_indices = [seed.emergence_index for seed in self.seeds]
        return [emergence_indices.count(index) for index in range(len(self.images))]

    @property
    def has_valid_sowing_time(self) -> bool:
        """Whether hour 0 can be the time of sowing, which it cannot if an image at hour 0 shows radicles."""
        return not (self.images and self.images[0].hours == 0 and self.new_radicle_counts[0])


def track_seeds(dish_name: str, images: Sequence[TimedImage], detections: Sequence[Detections]) -> TrackedDish:
    """Associate the `detections` of one dish's `images`, and estimate each seed's emergence.

    Seeds are numbered in the reading order of the first image, so adding later images changes no number.
    """
    dish = TrackedDish(dish_name)
    tracker = _DishTracker(dish)
    unregistered_paths = []
    for image, seeds in zip(images, detections, strict=True):
        if len(seeds) > MAX_TRACKED_SEEDS:
            raise InputError(
                f"{image.path}: it shows {len(seeds):,} seeds, and at most {MAX_TRACKED_SEEDS:,} can be tracked. "
                "Use `seedline germination count`."
            )
        if not len(seeds):
            dish.warnings.append(f"{image.path} shows no seed, and is left out.")
        elif not tracker.add_image(image, seeds):
            unregistered_paths.append(image.path)
            dish.warnings.append(f"The seeds in {image.path} do not lie as they did before, so it is left out.")
    if unregistered_paths and len(unregistered_paths) >= len(dish.images):
        raise InputError(
            f"{unregistered_paths[0]}: its seed positions do not match those in {dish.images[0].path}. "
            "Give each dish its own directory, and keep its seeds from rolling."
        )
    if not dish.images:
        dish.warnings = [f"{dish_name} is empty: no photograph of it shows a seed."]
        return dish
    first_germinated = detections[images.index(dish.images[0])].germinated
    starts_after_sowing = dish.images[0].hours > 0 or bool(first_germinated.mean() > _MAX_FALSE_POSITIVE_FRACTION)
    for track in dish.tracks:
        _classify_track(track, len(dish.images), starts_after_sowing=starts_after_sowing)
    _defer_false_initial_radicles(dish)
    return dish


class _DishTracker:
    """Adds images to a `TrackedDish`: registers each, and assigns its detections to tracks."""

    def __init__(self, dish: TrackedDish) -> None:
        self._dish = dish
        # Each track's last two positions, in the coordinates of the first image. The last may be a wrong assignment.
        self._positions = np.zeros((0, 2), complex)
        self._transform = SimilarityTransform()
        self._spacing_px = 0.0

    def add_image(self, image: TimedImage, detections: Detections) -> bool:
        """Add the next image. Return False, and add nothing, if it cannot be registered to the earlier ones."""
        dish = self._dish
        image_index = len(dish.images)
        points = compute_box_centres(detections.boxes) @ np.array([1, 1j])
        if image_index:
            if not (registration := self._register_image(points, detections.germinated, image_index)):
                return False
            if registration.is_ambiguous:
                dish.warnings.append(f"The seeds in {image.path} fit more than one way round. The least turn is taken.")
            self._transform = registration.transform
        else:
            self._spacing_px = compute_spacing(points, default=4 * estimate_seed_size_px(detections.boxes))
        points = self._transform.transform_points(points)
        track_indices = self._assign_tracks(points, image_index)
        unassigned = np.flatnonzero(track_indices < 0)
        for row in group_into_rows(points[unassigned]).rows:
            for point_index in unassigned[row]:
                track_indices[point_index] = len(dish.tracks)
                dish.tracks.append(SeedTrack(len(dish.tracks) + 1, complex(points[point_index])))
        self._positions = np.vstack([self._positions, np.full((len(unassigned), 2), np.inf)])
        self._positions[track_indices] = np.column_stack([points, self._positions[track_indices, 0]])
        for index, box, p_germinated in zip(track_indices, detections.boxes, detections.p_germinated, strict=True):
            dish.tracks[index].observations[image_index] = SeedObservation(box, float(p_germinated))
        dish.images.append(image)
        dish.rotations_rad.append(float(np.angle(self._transform.factor)))
        return True

    def _register_image(self, points: Array, germinated: Array, image_index: int) -> ImageRegistration | None:
        """Register `points` to the recent tracks. Return None if fewer than half of them match."""
        recent = [track for track in self._dish.tracks if _is_recent(track, image_index)]
        positions = self._positions[[track.number - 1 for track in recent], 0]
        was_germinated = np.array([track.observations[max(track.observations)].p_germinated >= 0.5 for track in recent])
        # If germinated seeds were removed, the few that remain would fit the full pattern in many ways.
        if not was_germinated.all() and len(points) < len(recent) - was_germinated.sum() / 2:
            subset = ReferencePattern(positions[~was_germinated], was_germinated[~was_germinated], self._spacing_px)
            registration = register_points(points, germinated, subset, self._transform)
            if registration.inlier_count >= _MIN_SUBSET_INLIER_FRACTION * len(points):
                return registration
        pattern = ReferencePattern(positions, was_germinated, self._spacing_px)
        registration = register_points(points, germinated, pattern, self._transform)
        return registration if 2 * registration.inlier_count >= min(len(points), len(recent)) else None

    def _assign_tracks(self, points: Array, image_index: int) -> Array:
        """Return each point's track index, or -1. Stationary seeds are assigned before those that may have rolled."""
        tracks = self._dish.tracks
        track_indices = np.full(len(points), -1)
        is_available = np.ones(len(tracks), bool)
        for max_distance in (_MAX_STATIONARY_DISTANCE, _MAX_ROLLED_DISTANCE):
            rows = np.flatnonzero(track_indices < 0)
            columns = np.flatnonzero(is_available)
            distances = np.abs(points[rows, None, None] - self._positions[columns]).min(axis=2) / self._spacing_px
            for row, column in zip(*linear_sum_assignment(np.minimum(distances, max_distance)), strict=True):
                if distances[row, column] < max_distance:
                    track_indices[rows[row]] = columns[column]
                    is_available[columns[column]] = False
                    if distances[row, column] > 1:
                        tracks[columns[column]].review_reason = "moved"
            is_available &= np.array([_can_have_rolled(track, image_index) for track in tracks], bool)
        return track_indices


def _is_recent(track: SeedTrack, image_index: int) -> bool:
    return max(track.observations) >= image_index - 2


def _can_have_rolled(track: SeedTrack, image_index: int) -> bool:
    """Return whether `track` may be matched with a detection at another position.

    An object seen only once, after the first image, is more probably a false detection than a moving seed.
    """
    return _is_recent(track, image_index) and (len(track.observations) > 1 or 0 in track.observations)


def _classify_track(track: SeedTrack, image_count: int, *, starts_after_sowing: bool) -> None:
    """Set whether `track` is a seed, when its radicle emerged, and whether it needs review.

    Germination is irreversible, so the emergence is the most probable single change point.
    """
    image_indices = list(track.observations)
    observed_count = len(image_indices)
    probabilities = np.clip(
        [observation.p_germinated for observation in track.observations.values()],
        1 - _MAX_PROBABILITY,
        _MAX_PROBABILITY,
    )
    # The log odds of a change at each observation against no change, which is the last element.
    log_odds = np.append(np.log(probabilities / (1 - probabilities))[::-1].cumsum()[::-1], 0)
    best_log_odds = log_odds[:-1].max()
    change_point = observed_count - int(log_odds[::-1].argmax()) if best_log_odds > 1e-9 else observed_count
    has_germinated = change_point < observed_count
    track.emergence_index = image_indices[change_point] if has_germinated else None
    # Laboratories remove a germinated seed once it is counted, which may be at the first image.
    was_removed = image_indices[0] == 0 and has_germinated and (observed_count > 1 or starts_after_sowing)
    track.is_seed = 2 * observed_count >= image_count or was_removed
    if not track.is_seed:
        track.review_reason = f"seen in {observed_count} of {image_count} photographs"
    elif not has_germinated and image_indices[-1] < image_count - 1:
        track.review_reason = "not seen at the end"
    elif has_germinated and (probabilities[change_point:] < 0.5).mean() > 0.2:
        track.review_reason = "its radicle comes and goes"
    elif abs(best_log_odds) < _MIN_CONFIDENT_LOG_ODDS or (not has_germinated and (probabilities > 0.5).mean() > 0.2):
        track.review_reason = "unclear"


def _defer_false_initial_radicles(dish: TrackedDish) -> None:
    """If only a few seeds show a radicle at hour 0, treat those as errors: move them to the second image."""
    if dish.has_valid_sowing_time or len(dish.images) < 2:
        return
    if dish.new_radicle_counts[0] <= _MAX_FALSE_POSITIVE_FRACTION * len(dish.seeds):
        for track in dish.tracks:
            if track.emergence_index == 0:
                track.emergence_index = 1
                track.review_reason = "looks germinated at sowing"
