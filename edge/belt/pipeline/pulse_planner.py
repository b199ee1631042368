"""Planning the pulses that eject a rejected seed, within the limits of its valves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.settings.devices import ValveSettings
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.decision import VerdictReason

_DUTY_WINDOW_PULSES = 100  # the duty limit holds over any second, or over this many pulse lengths if that is longer
_COVERED_STANDARD_DEVIATIONS = 3.5  # of a seed's predicted position and arrival time, on each side
_MIN_COVERED_STANDARD_DEVIATIONS = 2.0  # across the belt, if a wider margin would hit an accepted seed


class _Coverage(NamedTuple):
    """Adjacent lanes, and the interval in which air flows in them."""

    lanes: range
    start_s: float
    end_s: float


class PulsePlanner:
    """Plans pulses and enters them in `schedule`. Every pulse is widened by the link's `jitter_s`."""

    def __init__(self, valves: ValveSettings, jitter_s: float, schedule: PulseSchedule) -> None:
        self._valves = valves
        self._schedule = schedule
        pulse_s = max(valves.pulse_ms, valves.min_pulse_ms) / 1e3
        self._half_pulse_s = (pulse_s + jitter_s) / 2
        # Calibration sets `pulse_ms` to at least twice the shortest pulse that ejects. The rest absorbs timing errors.
        self._timing_slack_s = pulse_s / 4
        self._duty_window_s = max(1.0, _DUTY_WINDOW_PULSES * pulse_s)
        self._next_prune_s = 0.0
        self._nozzles = valves.nozzles
        self._max_delay_s = max(valves.delays_ms, default=0) / 1e3

    @property
    def lead_time_s(self) -> float:
        """The time from the slowest valve's open command to the seed's arrival."""
        return self._valves.response_ms / 1e3 + self._max_delay_s + self._half_pulse_s

    def plan_seed_pulses(self, seed: TrackedSeed, accepted_seeds: Sequence[TrackedSeed] = ()) -> list[Pulse]:
        """Plan pulses for the center of `seed`, or for the whole of a clump, widened by the seed's uncertainty.

        The pulses avoid `accepted_seeds` where the uncertainty allows it. If they would exceed a valve's limits, they
        are planned without the widening. Return no pulses if those would too, or if the lanes are out of service.
        """
        valves = self._valves
        overlap_mm = valves.overlap_mm * (2 if seed.is_touching else 1)  # splitting shifts the centroid slightly
        if valves.out_of_service and self._nozzles.keys().isdisjoint(self._find_lanes(seed, -overlap_mm, overlap_mm)):
            return []
        if seed.arrival_s > self._next_prune_s:
            self._schedule.pop_ended_pulses(seed.arrival_s - valves.response_ms / 1e3 - 2 * self._duty_window_s)
            self._next_prune_s = seed.arrival_s + self._duty_window_s / 4
        margin_mm = math.hypot(overlap_mm, self._compute_drift_mm(seed, _COVERED_STANDARD_DEVIATIONS))
        slack_s = self._timing_slack_s - _COVERED_STANDARD_DEVIATIONS * seed.arrival_uncertainty_s
        coverage = self._compute_coverage(seed, margin_mm, max(-slack_s, 0))
        if seed.reject_reason is not VerdictReason.CLUMP:
            coverage = self._avoid_neighbors(seed, coverage, max(slack_s, 0), accepted_seeds)
        return self._reserve_pulses(coverage) or self._reserve_pulses(self._compute_coverage(seed, overlap_mm, 0))

    def plan_blanket_pulses(self, first_arrival_s: float, last_arrival_s: float) -> list[Pulse]:
        """Plan a pulse on every valve, for a section of belt that no frame showed."""
        start_s = first_arrival_s - self._half_pulse_s
        end_s = last_arrival_s + self._half_pulse_s
        return [
            pulse
            for lane in self._nozzles
            for pulse in self._reserve_pulses(_Coverage(range(lane, lane + 1), start_s, end_s))
        ]

    def _compute_drift_mm(self, seed: TrackedSeed, standard_deviations: float) -> float:
        """Return `standard_deviations` of the lateral uncertainty, limited to the seed's length or one lane."""
        return min(standard_deviations * seed.lateral_uncertainty_mm, max(seed.length_mm, self._valves.pitch_mm))

    def _compute_coverage(self, seed: TrackedSeed, margin_mm: float, extension_s: float) -> _Coverage:
        """Return the lanes within `margin_mm` of `seed`, and its pulse with each end extended by `extension_s`."""
        left_mm = -margin_mm
        right_mm = margin_mm
        early_s = self._half_pulse_s
        late_s = self._half_pulse_s
        if seed.reject_reason is VerdictReason.CLUMP:
            left_mm = min(seed.left_mm, left_mm)
            right_mm = max(seed.right_mm, right_mm)
            early_s = max(seed.head_mm / seed.speed_mm_s, early_s)
            late_s = max(-seed.tail_mm / seed.speed_mm_s, late_s)
        lanes = self._find_lanes(seed, left_mm, right_mm)
        return _Coverage(lanes, seed.arrival_s - early_s - extension_s, seed.arrival_s + late_s + extension_s)

    def _avoid_neighbors(
        self, seed: TrackedSeed, coverage: _Coverage, slack_s: float, accepted_seeds: Sequence[TrackedSeed]
    ) -> _Coverage:
        """Return `coverage`, with fewer lanes or shifted by `slack_s` if it then hits fewer of `accepted_seeds`."""
        lanes, start_s, end_s = coverage
        reach_mm = len(lanes) * self._valves.pitch_mm + seed.length_mm / 2
        reach_s = (end_s - start_s + seed.length_mm / seed.speed_mm_s) / 2 + slack_s
        x_mm = seed.x_mm
        neighbors = [
            self._compute_core(neighbor)
            for neighbor in accepted_seeds
            if -reach_mm < neighbor.x_mm - x_mm < reach_mm and abs(neighbor.arrival_s - seed.arrival_s) < reach_s
        ]
        if not (neighbors and _count_overlaps(coverage, neighbors)):
            return coverage
        margin_mm = math.hypot(self._valves.overlap_mm, self._compute_drift_mm(seed, _MIN_COVERED_STANDARD_DEVIATIONS))
        options = [
            _Coverage(option_lanes, start_s + shift_s, end_s + shift_s)
            for option_lanes in (lanes, self._find_lanes(seed, -margin_mm, margin_mm))
            for shift_s in (0, -slack_s, slack_s)
        ]
        return min(options, key=lambda option: _count_overlaps(option, neighbors))

    def _compute_core(self, seed: TrackedSeed) -> _Coverage:
        """Return where and when air deflects `seed`: in the middle half of its bounding box."""
        half_width_mm = (seed.right_mm - seed.left_mm) / 4 + seed.lateral_uncertainty_mm
        half_duration_s = (seed.head_mm - seed.tail_mm) / 4 / seed.speed_mm_s + seed.arrival_uncertainty_s
        lanes = self._find_lanes(seed, -half_width_mm, half_width_mm)
        return _Coverage(lanes, seed.arrival_s - half_duration_s, seed.arrival_s + half_duration_s)

    def _find_lanes(self, seed: TrackedSeed, left_mm: float, right_mm: float) -> range:
        first_lane, last_lane = (
            min(max(int((seed.x_mm + offset_mm) // self._valves.pitch_mm), 0), self._valves.valves - 1)
            for offset_mm in (left_mm, right_mm)
        )
        return range(first_lane, last_lane + 1)

    def _reserve_pulses(self, coverage: _Coverage) -> list[Pulse]:
        """Schedule all lanes of `coverage` or none, so that a seed never counts as ejected by a neighboring valve."""
        open_s = coverage.start_s - self._valves.response_ms / 1e3
        close_s = coverage.end_s - self._valves.response_ms / 1e3
        nozzles = filter(None, map(self._nozzles.get, coverage.lanes))
        pulses = [
            self._schedule.bridge_gaps(Pulse(output, open_s - delay_s, close_s - delay_s))
            for output, delay_s in nozzles
        ]
        if not all(map(self._is_within_valve_limits, pulses)):
            return []
        for pulse in pulses:
            self._schedule.add_pulse(pulse)
        return pulses

    def _is_within_valve_limits(self, pulse: Pulse) -> bool:
        """Check the on-time and duty limits. Later pulses count too, because seeds are not planned in time order."""
        valve, open_s, close_s = pulse
        merged = self._schedule.merge_with_neighbors(pulse)
        if merged.close_s - merged.open_s > self._valves.max_on_time_s:
            return False
        before_s = self._schedule.compute_open_time_s(valve, close_s - self._duty_window_s, open_s)
        after_s = self._schedule.compute_open_time_s(valve, close_s, close_s + self._duty_window_s)
        duty = (before_s + close_s - open_s + after_s) / self._duty_window_s
        return duty <= self._valves.max_duty or self._valves.max_duty == 1


def _count_overlaps(coverage: _Coverage, others: list[_Coverage]) -> int:
    """Return how many of `others` share a lane with `coverage` at the same time."""
    lanes, start_s, end_s = coverage
    return sum(
        other.start_s < end_s
        and start_s < other.end_s
        and other.lanes.start < lanes.stop
        and lanes.start < other.lanes.stop
        for other in others
    )
