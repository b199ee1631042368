"""Recognizing the belt's marks by their recurrence, for those that look like gray or white objects.

The belt is a loop, so a mark passes in the same lane once per revolution, and always looks the same. Seeds can resemble
each other by chance, so an object counts as a mark only if it matches in two earlier revolutions. The length of a
revolution is the one that most evenly spaced matches agree on.
"""

from dataclasses import dataclass, field

import numpy as np

from seedline.models.arrays import Array

OBSERVATION_DTYPE = np.dtype(
    [
        ("position_mm", np.float64),  # the belt's travel when the object entered the image
        ("x_mm", np.float32),
        ("log_area", np.float32),
        ("log_level", np.float32),  # of the brightness at its center
        ("elongation", np.complex64),  # 1 - width / length, at twice the angle of the major axis
    ]
)
MAX_OBSERVATION_COUNT = 4096
_MAX_VOTE_COUNT = 64
_MIN_VOTE_COUNT = 3
_REVOLUTION_COUNT = 4  # in which matches are sought; seeds may cover a mark in some of them
_MIN_LOOP_LENGTH_MM = 100.0
_POSITION_TOLERANCE_MM = 1.5
_LOOP_TOLERANCE = 0.005  # the relative error of the measured travel
_LANE_TOLERANCE_MM = 0.3
_AREA_TOLERANCE = 0.12  # relative, like the next
_LEVEL_TOLERANCE = 0.06
_ELONGATION_TOLERANCE = 0.1
_MAX_SATURATION = 0.25  # of a gray object: the range of its channels, divided by their maximum
_MAX_HUE_ANGLE_RAD = 0.1  # between the belt's color and that of an object of its hue
_MAX_STAIN_DISTANCE = 60.0  # in gray levels, from the belt's color


@dataclass(slots=True)
class MarkMemory:
    """The latest objects that could be marks, and the loop lengths that their recurrences imply."""

    travel_mm: float = 0.0
    observations: Array = field(default_factory=lambda: np.zeros(0, OBSERVATION_DTYPE))
    loop_votes_mm: list[float] = field(default_factory=list)

    def find_marks(self, observations: Array) -> list[bool]:
        """Return whether each of `observations` is a recurring mark, and store them."""
        earlier = self.observations
        lanes_mm = np.ascontiguousarray(earlier["x_mm"])
        flags = []
        for observation in observations:
            in_lane = earlier.compress(np.abs(lanes_mm - observation["x_mm"]) < _LANE_TOLERANCE_MM)
            flags.append(len(in_lane) > 1 and self._check_recurrence(_find_match_distances_mm(in_lane, observation)))
        self.observations = np.concatenate([earlier, observations])[-MAX_OBSERVATION_COUNT:]
        return flags

    def _check_recurrence(self, distances_mm: Array) -> bool:
        """Return whether an object with matches at `distances_mm` is a mark. Evenly spaced matches cast a vote."""
        if len(distances_mm) < 2:
            return False
        is_period = _are_lengths_equal(distances_mm[:, None], distances_mm / 2).any(axis=1)
        if is_period.any():
            self.loop_votes_mm = [*self.loop_votes_mm, float(distances_mm[is_period].min())][-_MAX_VOTE_COUNT:]
        votes_mm = np.sort(self.loop_votes_mm)
        agreements = _are_lengths_equal(votes_mm[:, None], votes_mm)
        counts = agreements.sum(axis=1)
        if counts.max(initial=0) < _MIN_VOTE_COUNT:
            return False
        multiples_mm = np.median(votes_mm[agreements[counts.argmax()]]) * np.arange(1, _REVOLUTION_COUNT + 1)
        return bool(_are_lengths_equal(multiples_mm[:, None], distances_mm).any(axis=1).sum() >= 2)


def find_mark_colors(colors: Array, belt_color: Array) -> Array:
    """Return a mask of the rows of `colors` that a mark can have: gray, or near `belt_color` or its hue."""
    maxima = colors.max(axis=1)
    is_gray = maxima - colors.min(axis=1) <= _MAX_SATURATION * maxima
    min_products = np.cos(_MAX_HUE_ANGLE_RAD) * np.linalg.norm(colors, axis=1) * np.linalg.norm(belt_color)
    is_faint = np.linalg.norm(colors - belt_color, axis=1) < _MAX_STAIN_DISTANCE
    return np.asarray(is_gray | is_faint | ((colors * belt_color).sum(axis=1) > min_products))


def build_observations(blobs: Array, colors: Array, x_mm: Array, position_mm: Array) -> Array:
    """Return the observations of `blobs`, whose centers have `colors`."""
    observations = np.empty(len(blobs), OBSERVATION_DTYPE)
    observations["position_mm"] = position_mm
    observations["x_mm"] = x_mm
    observations["log_area"] = np.log(blobs["area"])
    observations["log_level"] = np.log(colors.mean(axis=1) + 30)  # the offset keeps the noise of dark objects small
    observations["elongation"] = (1 - blobs["width"] / blobs["length"]) * np.exp(2j * blobs["angle"])
    return observations


def _find_match_distances_mm(earlier: Array, observation: np.void) -> Array:
    """Return the distances along the belt to those of `earlier` that look like `observation`."""
    is_similar = (
        (np.abs(earlier["log_area"] - observation["log_area"]) < _AREA_TOLERANCE)
        & (np.abs(earlier["log_level"] - observation["log_level"]) < _LEVEL_TOLERANCE)
        & (np.abs(earlier["elongation"] - observation["elongation"]) < _ELONGATION_TOLERANCE)
    )
    distances_mm = observation["position_mm"] - earlier["position_mm"][is_similar][-_MAX_VOTE_COUNT:]
    return np.asarray(distances_mm[distances_mm >= _MIN_LOOP_LENGTH_MM])


def _are_lengths_equal(first_mm: Array, second_mm: Array) -> Array:
    return np.asarray(np.abs(first_mm - second_mm) < _POSITION_TOLERANCE_MM + _LOOP_TOLERANCE * first_mm)
