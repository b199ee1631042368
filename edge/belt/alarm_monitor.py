"""The belt's alarms: device alarms on every tick, product alarms from each interval's counts, and the feed rate."""

from typing import NamedTuple

import numpy as np

from seedline.edge.belt.pipeline.sorter import Sorter, StepResult
from seedline.edge.records.interval_counts import IntervalCounts
from seedline.edge.settings.devices import ValveSettings
from seedline.edge.supervision.alarm_monitor import IoAlarmMonitor
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.hardware.ejectors.ejector import Ejector
from seedline.hardware.line_io import LineIO
from seedline.models.decision import VerdictReason

_NO_PRODUCT_TIMEOUT_S = 10.0
_RECENT_SEED_COUNT = 300  # fractions are averaged over about this many seeds, or over one interval if that has more
_EMPTY_INTERVAL_DECAY = 0.7
_LANE_HISTORY_SEED_COUNT = 30_000
_MAX_ABSENT_REJECTS = 25  # zero rejects are statistically implausible if this many are expected
_MAX_CLUMP_FRACTION = 0.05
_MAX_TOUCHING_FRACTION = 0.45
_MAX_UNHANDLED_FRACTION = 0.02
_MIN_FEED_RATE = 0.3
_FEED_RATE_DECREASE_FACTOR = 0.85
_FEED_RATE_INCREASE_FACTOR = 1.02
_FEED_RATE_RECOVERY_INTERVALS = 10  # without overload, before the feed rate rises again

_OFF_SPEED_ERROR = 0.125  # so a nominal speed that is 10% off, in either direction, is not a fault
_STOPPED_SPEED_ERROR = 0.5
_SPEED_JUMP_FRACTION = 0.02
_LATE_PULSE_FRACTION = 0.01
_MIN_LATE_PULSE_COUNT = 3
_OVERLOAD_FRACTION = 0.1  # of frames dropped, or of pulses late
_OVERLOAD_INTERVALS = 5
_STATIONARY_INTERVALS = 3


class ProductAlarmMonitor:
    """Derives the product alarms and the feed rate from each interval's counts."""

    def __init__(self, valves: ValveSettings, max_reject: float, travel_s: float) -> None:
        self._max_reject = max_reject
        self._travel_s = travel_s
        # Decaying counts of seeds, rejects, clumps, touching seeds, and seeds not classified or ejected in time.
        self._recent_counts = np.zeros(5)
        self.lane_counts = np.zeros((2, valves.valves))  # decaying counts per lane; row 0 accepted, row 1 rejected
        self._all_lanes_in_service = not valves.out_of_service  # otherwise rejects are missed at any feed rate
        self._no_product_s = 0.0
        self._seeds_since_reject = 0
        self._intervals_without_overload = 0
        self._baseline_reject_fraction = 0.0
        self.feed_rate = 1.0

    def evaluate_interval(self, interval: IntervalCounts, *, is_lagging: bool) -> ActiveAlarms:
        """Return the product alarms after `interval`, and update `feed_rate`.

        `is_lagging` is True if the computer fell behind during the interval.
        """
        seed_count = interval.count_seeds()
        reject_count = sum(count for (_, is_rejected), count in interval.lanes.items() if is_rejected)
        clump_count = interval.count_seeds(reason=VerdictReason.CLUMP.value)
        unhandled_count = sum(
            count
            for (_, reason, disposition), count in interval.counts.items()
            if reason == VerdictReason.UNCLASSIFIED.value or (disposition == "missed" and self._all_lanes_in_service)
        )
        self._recent_counts *= max(1 - seed_count / _RECENT_SEED_COUNT, 0) if seed_count else _EMPTY_INTERVAL_DECAY
        self._recent_counts += seed_count, reject_count, clump_count, interval.touching_count, unhandled_count
        self._no_product_s = 0.0 if seed_count or not interval.feeding_s else self._no_product_s + interval.feeding_s
        alarms = self._check_recent_fractions()
        alarms |= self._check_absent_rejects(seed_count, reject_count)
        alarms |= self._check_lane_outliers(interval, seed_count)
        if self._no_product_s >= _NO_PRODUCT_TIMEOUT_S + self._travel_s:
            alarms[Alarm.NO_PRODUCT] = ""
        if Alarm.OVERFEEDING in alarms or is_lagging:
            self.feed_rate = max(self.feed_rate * _FEED_RATE_DECREASE_FACTOR, _MIN_FEED_RATE)
            self._intervals_without_overload = 0
        elif interval.feeding_s:
            self._intervals_without_overload += 1
            if self._intervals_without_overload > _FEED_RATE_RECOVERY_INTERVALS:
                self.feed_rate = min(self.feed_rate * _FEED_RATE_INCREASE_FACTOR, 1)
        return alarms

    def _check_recent_fractions(self) -> ActiveAlarms:
        alarms: ActiveAlarms = {}
        if self._recent_counts[0] >= _RECENT_SEED_COUNT / 3:
            rejected, clumped, touching, unhandled = self._recent_counts[1:] / self._recent_counts[0]
            if rejected > self._max_reject:
                alarms[Alarm.REJECT_RATE_HIGH] = f"{rejected:.0%} of the seed is rejected."
            if clumped > _MAX_CLUMP_FRACTION or touching > _MAX_TOUCHING_FRACTION:
                alarms[Alarm.OVERFEEDING] = f"{clumped + touching:.0%} of the seeds touch another."
            elif unhandled > _MAX_UNHANDLED_FRACTION:
                alarms[Alarm.OVERFEEDING] = f"{unhandled:.0%} of the seeds were not classified or ejected in time."
        return alarms

    def _check_absent_rejects(self, seed_count: int, reject_count: int) -> ActiveAlarms:
        if reject_count:
            self._seeds_since_reject = 0
            self._baseline_reject_fraction = self.lane_counts[1].sum() / max(self.lane_counts.sum(), 1)
            return {}
        self._seeds_since_reject += seed_count
        if self._seeds_since_reject * self._baseline_reject_fraction > _MAX_ABSENT_REJECTS:
            return {Alarm.REJECT_RATE_ZERO: f"The reject rate was {self._baseline_reject_fraction:.1%} before."}
        return {}

    def _check_lane_outliers(self, interval: IntervalCounts, seed_count: int) -> ActiveAlarms:
        self.lane_counts *= max(1 - seed_count / _LANE_HISTORY_SEED_COUNT, 0)
        for (lane, is_rejected), count in interval.lanes.items():
            self.lane_counts[1 if is_rejected else 0, min(max(lane, 0), self.lane_counts.shape[1] - 1)] += count
        totals = self.lane_counts.sum(axis=0)
        rejects = self.lane_counts[1]
        if np.count_nonzero(totals) < 3:
            return {}
        median_fraction = float(np.median(rejects[totals > 0] / totals[totals > 0]))
        expected = max(median_fraction, 0.005) * totals
        # The square root of a Poisson count has a standard deviation of 1/2 at any mean, so this tests for 6 sigma.
        is_significant = 2 * np.abs(np.sqrt(rejects) - np.sqrt(expected)) > 6
        is_outlier = is_significant & ((rejects > 2 * expected) | (rejects < median_fraction * totals / 3))
        if not is_outlier.any():
            return {}
        lane = int(np.argmax(is_outlier))
        detail = f"Lane {lane} rejects {rejects[lane] / totals[lane]:.0%}, and the others {median_fraction:.0%}."
        return {Alarm.LANE_UNLIKE: detail}


class _DeviceCounts(NamedTuple):
    frames: int = 0
    dropped_frames: int = 0
    fired_pulses: int = 0
    late_pulses: int = 0


class BeltAlarmMonitor(IoAlarmMonitor):
    """Collects a belt's alarms from the ejector, the line I/O, the tracker and the product monitor."""

    def __init__(self, ejector: Ejector, io: LineIO | None, product_monitor: ProductAlarmMonitor) -> None:
        super().__init__(io)
        self._ejector = ejector
        self.product_monitor = product_monitor
        self._reference_speed_mm_s = 0.0  # 0 until the measured speed has converged
        self._reference_time_s = 0.0
        self._was_feeding = False
        self._previous_totals = _DeviceCounts()
        self._overloaded_intervals = 0
        self._stationary_intervals = 0

    def check_step_result(self, sorter: Sorter, result: StepResult, now_s: float) -> None:
        """Raise the alarms for failed inference and for lost tracking."""
        if result.inference_error:
            self.raise_alarm(Alarm.INFERENCE_FAILED, result.inference_error, now_s)
        if sorter.is_tracking_lost:
            self.raise_alarm(Alarm.BELT_STOPPED, "The seeds are not where the belt should have carried them.", now_s)

    def detect_speed_jump(self, sorter: Sorter, now_s: float) -> bool:
        """Return whether the belt speed has changed enough for pulses that are already planned to miss."""
        is_reference_expired = now_s > self._reference_time_s + 2 * sorter.scene.transit_time_s
        has_jumped = False
        if not sorter.has_measured_speed:  # tracking was reset
            self._reference_time_s = now_s
            self._reference_speed_mm_s = 0.0
        elif self._reference_speed_mm_s:
            has_jumped = abs(sorter.belt_speed_mm_s / self._reference_speed_mm_s - 1) > _SPEED_JUMP_FRACTION
        if has_jumped or is_reference_expired:
            self._reference_time_s = now_s
            self._reference_speed_mm_s = sorter.belt_speed_mm_s if sorter.has_speed_converged else 0.0
        return has_jumped

    def check_devices(self, nominal_mm_s: float | None, now_s: float) -> ActiveAlarms:
        """Check the ejector and the encoder, and return all active alarms.

        `nominal_mm_s` is the speed that the belt should have reached, or None if it is stopped or spinning up.
        """
        if self._ejector.fault:
            self.raise_alarm(Alarm.LINK_LOST, self._ejector.fault, now_s)
        io = self._io
        if io and nominal_mm_s and io.inputs.belt_mm_s is not None and io.inputs.emergency_stop_ok and not io.fault:
            self._check_speed(io.inputs.belt_mm_s, nominal_mm_s, now_s)
        return self.get_active_alarms(now_s)

    def check_interval(
        self, interval: IntervalCounts, sorter: Sorter, frame_count: int, dropped_frame_count: int, now_s: float
    ) -> None:
        """Raise the alarms that a completed `interval` shows. The two frame counts are totals since the start."""
        totals = _DeviceCounts(frame_count, dropped_frame_count, self._ejector.fired_count, self._ejector.missed_count)
        counts = _DeviceCounts(*(new - old for new, old in zip(totals, self._previous_totals, strict=True)))
        self._previous_totals = totals
        if not (interval.feeding_s and self._was_feeding):  # the interval began at rest, where drops are harmless
            counts = counts._replace(dropped_frames=0, late_pulses=0)
        self._was_feeding = interval.feeding_s > 0
        is_overloaded = self._check_overload(counts, now_s)
        is_stationary = sorter.has_stationary_objects and interval.feeding_s
        self._stationary_intervals = self._stationary_intervals + 1 if is_stationary else 0
        if self._stationary_intervals >= _STATIONARY_INTERVALS:
            self.raise_alarm(Alarm.WINDOW_DUSTY, "An object in the image does not move.", now_s)
        if interval.count_seeds():
            self._check_speed(sorter.belt_speed_mm_s, sorter.scene.speed_mm_s, now_s)
        is_lagging = is_overloaded or interval.count_seeds(reason=VerdictReason.UNCLASSIFIED.value) > 0
        for alarm, detail in self.product_monitor.evaluate_interval(interval, is_lagging=is_lagging).items():
            self.raise_alarm(alarm, detail, now_s)

    def _check_overload(self, counts: _DeviceCounts, now_s: float) -> bool:
        """Raise the alarms for dropped frames and late pulses, and return whether this interval was overloaded."""
        frames, dropped, fired, late = counts
        if dropped:
            self.raise_alarm(Alarm.FRAMES_DROPPED, f"{dropped} in a second.", now_s)
        has_late_pulses = late >= max(_LATE_PULSE_FRACTION * fired, _MIN_LATE_PULSE_COUNT)
        if has_late_pulses and Alarm.LINK_LOST not in self._timed_alarms:
            self.raise_alarm(Alarm.PULSES_LATE, f"{late} of {late + fired} in a second.", now_s)
        max_late_count = max(_OVERLOAD_FRACTION * fired, _MIN_LATE_PULSE_COUNT)
        is_overloaded = dropped > _OVERLOAD_FRACTION * frames or late > max_late_count
        self._overloaded_intervals = self._overloaded_intervals + 1 if is_overloaded else 0
        if self._overloaded_intervals >= _OVERLOAD_INTERVALS:
            self.raise_alarm(Alarm.OVERLOADED, "", now_s)
        return is_overloaded

    def _check_speed(self, speed_mm_s: float, nominal_mm_s: float, now_s: float) -> None:
        if (error := abs(speed_mm_s / nominal_mm_s - 1)) > _OFF_SPEED_ERROR:
            alarm = Alarm.BELT_STOPPED if error > _STOPPED_SPEED_ERROR else Alarm.BELT_OFF_SPEED
            detail = f"The belt speed is {speed_mm_s:.0f} mm/s, and the nominal speed is {nominal_mm_s:.0f} mm/s."
            self.raise_alarm(alarm, detail, now_s)
