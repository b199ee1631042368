"""Converts a camera's timestamps to frame numbers and to exposure times on the machine clock."""

import math
from collections import deque
from collections.abc import Iterable

from seedline.hardware.cameras.base import Frame
from seedline.hardware.cameras.driver import RawFrame

_MAX_CRYSTAL_DRIFT = 500e-6
_MAX_FRAME_RATE_DRIFT = 0.02
_BUCKET_DURATION_S = 0.25
_BUCKET_COUNT = 64
_JUMP_THRESHOLD_S = 0.005  # drift cannot make a frame arrive this much earlier than the fit predicts

_ClockSample = tuple[float, float]  # a device timestamp, and the arrival time minus that timestamp


class CameraClockEstimator:
    """Maps a device timestamp to the time at which its frame would have arrived without any variable delay.

    A frame can be late by any amount, but never early. An average would therefore follow the load on this computer,
    while the line under the earliest arrivals depends only on the offset and the drift between the two clocks.
    """

    def __init__(self, max_drift: float) -> None:
        self._max_drift = max_drift
        self._bucket_minima: deque[_ClockSample] = deque(maxlen=_BUCKET_COUNT)
        self._bucket_end_s = math.inf
        self._last_timestamp_s = math.inf
        self._anchor: _ClockSample = (0.0, 0.0)
        self._drift = 0.0

    def add_sample(self, timestamp_s: float, arrival_s: float) -> tuple[float, bool]:
        """Update the fit. Return the mapped time, and whether the camera clock was continuous since the last sample."""
        sample = (timestamp_s, arrival_s - timestamp_s)
        is_continuous = timestamp_s > self._last_timestamp_s and self._compute_delay_s(sample) > -_JUMP_THRESHOLD_S
        self._last_timestamp_s = timestamp_s
        if not is_continuous:  # the clock wrapped or was reset, which does not change its drift
            self._bucket_minima.clear()
            self._anchor = sample
        if not is_continuous or timestamp_s >= self._bucket_end_s:
            if len(self._bucket_minima) > 1:
                self._fit_line()
            self._bucket_minima.append(sample)
            self._bucket_end_s = timestamp_s + _BUCKET_DURATION_S
        self._bucket_minima[-1] = min(self._bucket_minima[-1], sample, key=self._compute_delay_s)
        self._anchor = min(self._anchor, sample, key=self._compute_delay_s)
        return arrival_s - self._compute_delay_s(sample), is_continuous

    def _compute_delay_s(self, sample: _ClockSample) -> float:
        return sample[1] - self._anchor[1] - self._drift * (sample[0] - self._anchor[0])

    def _fit_line(self) -> None:
        """Fit the closest line under all samples, which is the edge of their lower hull at their mean timestamp."""
        hull = _compute_lower_hull(self._bucket_minima)
        mean_s = sum(timestamp_s for timestamp_s, _ in self._bucket_minima) / len(self._bucket_minima)
        right = next((index for index in range(1, len(hull)) if hull[index][0] >= mean_s), len(hull) - 1)
        self._drift = min(max(_compute_slope(hull[right - 1], hull[right]), -self._max_drift), self._max_drift)
        self._anchor = min(hull, key=self._compute_delay_s)


class FrameTimestamper:
    """Assigns a number and an exposure time to each raw frame.

    Dropped frames are inferred from the timestamps, because a frame counter misses those that the camera itself skips.
    `delivery_delay_s` is the minimum time from the middle of an exposure to the frame's arrival.
    """

    def __init__(self, fps: float, delivery_delay_s: float) -> None:
        self._period_s = 1 / fps
        self._delivery_delay_s = delivery_delay_s
        self._estimator: CameraClockEstimator | None = None
        self._last_number = -1
        self._last_timestamp_s = 0.0
        self._last_exposed_s = 0.0

    def stamp_frame(self, raw_frame: RawFrame) -> Frame:
        """Return `raw_frame` with its number and exposure time, both of which increase strictly."""
        if self._estimator is None:
            max_drift = _MAX_FRAME_RATE_DRIFT if raw_frame.is_frame_count else _MAX_CRYSTAL_DRIFT
            self._estimator = CameraClockEstimator(max_drift)
        timestamp_s = raw_frame.device_timestamp_s
        earliest_arrival_s, is_continuous = self._estimator.add_sample(timestamp_s, raw_frame.arrival_s)
        exposed_s = earliest_arrival_s - self._delivery_delay_s
        elapsed_frames = 1
        if self._last_number >= 0:
            elapsed_s = timestamp_s - self._last_timestamp_s if is_continuous else exposed_s - self._last_exposed_s
            elapsed_frames = max(round(elapsed_s / self._period_s), 1)
            # A fit that has just started can move backward, but frames must stay in order.
            exposed_s = max(exposed_s, self._last_exposed_s + self._period_s / 10)
        self._last_number += elapsed_frames
        self._last_timestamp_s = timestamp_s
        self._last_exposed_s = exposed_s
        return Frame(self._last_number, exposed_s, raw_frame.pixels)


def _compute_lower_hull(samples: Iterable[_ClockSample]) -> list[_ClockSample]:
    hull: list[_ClockSample] = []
    for sample in samples:
        while len(hull) > 1 and _compute_slope(hull[-2], hull[-1]) >= _compute_slope(hull[-1], sample):
            hull.pop()
        hull.append(sample)
    return hull


def _compute_slope(left: _ClockSample, right: _ClockSample) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])
