"""Estimates the offset and the drift between a timed controller's clock and the machine clock.

The controller samples its clock between a request and its reply, so each reading gives a lower and an upper bound on
the offset. Delays can only loosen a bound. The estimate is therefore the line with the largest margin to the tightest
bounds, and its slope is the drift. No averaging is needed.
"""

from collections import deque
from dataclasses import dataclass

from seedline.hardware.firmware.valve_controller import TICKS_PERIOD
from seedline.hardware.links.modbus import RoundTripBounds

_BUCKET_DURATION_S = 0.25
_BUCKET_COUNT = 48
_MIN_BUCKETS_FOR_DRIFT = 5  # fewer span too short a time to distinguish drift from jitter
_MAX_DRIFT = 500e-6
_BISECTION_STEPS = 10


@dataclass(slots=True)
class _OffsetBounds:
    """The tightest bounds within one bucket of time, each as a machine time and an offset."""

    start_s: float
    lower: tuple[float, float]
    upper: tuple[float, float]


class ClockSync:
    """Converts machine time to controller ticks, from readings of the controller's clock."""

    def __init__(self) -> None:
        self._buckets: deque[_OffsetBounds] = deque(maxlen=_BUCKET_COUNT)
        self._origin_s = 0.0
        self._offset_s = 0.0
        self._drift = 0.0
        self.uncertainty_s = 0.0  # the maximum error of the estimated offset

    def add_reading(self, ticks: int, round_trip: RoundTripBounds) -> None:
        """Update the estimate with a reading of the controller's clock, in microseconds modulo `TICKS_PERIOD`."""
        expected_ticks = round(self._to_controller_time_s(round_trip.latest_s) * 1e6) if self._buckets else ticks
        half_period = TICKS_PERIOD // 2
        controller_s = (expected_ticks + (ticks - expected_ticks + half_period) % TICKS_PERIOD - half_period) / 1e6
        lower = (round_trip.latest_s, controller_s - round_trip.latest_s)
        upper = (round_trip.earliest_s, controller_s - round_trip.earliest_s)
        if not self._buckets or round_trip.latest_s > self._buckets[-1].start_s + _BUCKET_DURATION_S:
            self._buckets.append(_OffsetBounds(round_trip.latest_s, lower, upper))
            self._fit_drift()
        newest = self._buckets[-1]
        newest.lower = max(newest.lower, lower, key=lambda bound: bound[1] - self._drift * bound[0])
        newest.upper = min(newest.upper, upper, key=lambda bound: bound[1] - self._drift * bound[0])
        self._origin_s = round_trip.latest_s
        min_offset_s, max_offset_s = self._compute_offset_range(self._drift)
        self._offset_s = (min_offset_s + max_offset_s) / 2
        self.uncertainty_s = abs(max_offset_s - min_offset_s) / 2

    def to_ticks(self, time_s: float) -> int:
        """Return the value of the controller's clock at the machine time `time_s`."""
        return round(self._to_controller_time_s(time_s) * 1e6) % TICKS_PERIOD

    def _to_controller_time_s(self, time_s: float) -> float:
        return time_s + self._offset_s + self._drift * (time_s - self._origin_s)

    def _compute_offset_range(self, drift: float) -> tuple[float, float]:
        """Return the minimum and maximum offset at the origin that all bounds allow, given `drift`."""
        origin_s = self._origin_s
        return (
            max(bucket.lower[1] + drift * (origin_s - bucket.lower[0]) for bucket in self._buckets),
            min(bucket.upper[1] + drift * (origin_s - bucket.upper[0]) for bucket in self._buckets),
        )

    def _fit_drift(self) -> None:
        """Find the drift that gives the widest offset range, by bisection, because the width is concave in it."""
        if len(self._buckets) < _MIN_BUCKETS_FOR_DRIFT:
            return
        min_drift = -_MAX_DRIFT
        max_drift = _MAX_DRIFT
        for _ in range(_BISECTION_STEPS):
            self._drift = (min_drift + max_drift) / 2
            low_s, high_s = self._compute_offset_range(self._drift)
            next_low_s, next_high_s = self._compute_offset_range(self._drift + 1e-7)
            if next_high_s - next_low_s > high_s - low_s:
                min_drift = self._drift
            else:
                max_drift = self._drift
