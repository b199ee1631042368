"""The driver that times pulses on this computer, for devices that can only switch valves on and off."""

import heapq
import statistics
from collections.abc import Sequence, Set
from typing import Protocol

from seedline.hardware.clock import Clock
from seedline.hardware.ejectors.ejector import LinkTiming, Pulse, ValveReport

_HEARTBEAT_INTERVAL_S = 0.02
_TIMING_SAMPLE_COUNT = 30


class OutputBank(Protocol):
    """A set of on/off valve outputs. Each method raises `DeviceError` if the link fails."""

    def reset_outputs(self) -> None:
        """Close every valve, and configure the device."""

    def close_all_valves(self) -> None:
        """Close every valve."""

    def set_open_valves(self, open_valves: Set[int]) -> None:
        """Open the valves in `open_valves`, and close all others."""

    def send_heartbeat(self) -> None:
        """Send a message that changes no output, to test the link and reset the device's watchdog."""


class HostTimedDriver:
    """A `ValveDriver` that writes each pulse edge to an `OutputBank` at its scheduled time."""

    def __init__(self, bank: OutputBank, clock: Clock, min_pulse_s: float) -> None:
        self._bank = bank
        self._clock = clock
        self._min_pulse_s = min_pulse_s
        self._queue: list[tuple[float, Pulse]] = []  # a heap, by opening time
        self._unacknowledged: list[Pulse] = []  # pulses whose opening edge is being written
        self._close_times_s: dict[int, float] = {}  # of the open valves
        self._missed_pulses: list[Pulse] = []
        self._fired_count = 0
        self._timing: LinkTiming | None = None
        self._write_delay_s = 0.0
        self._last_heartbeat_s = 0.0

    def initialize_device(self) -> None:
        """Close every valve and configure the device. The first call also measures the link's timing."""
        self._bank.reset_outputs()
        self._timing = self._timing or self._measure_link_timing()

    def submit_command(self, command: Sequence[Pulse]) -> None:
        """Queue the pulses in `command`."""
        for pulse in command:
            heapq.heappush(self._queue, (pulse.open_s, pulse))

    def service_device(self, link_needed_s: float) -> float:  # noqa: ARG002
        """Write the edges that are due, or a heartbeat, and return the next due time."""
        effect_s = self._clock.get_time_s() + self._write_delay_s  # when a write that is sent now takes effect
        close_times_s = self._close_times_s
        previously_open = set(close_times_s)
        while self._queue and self._queue[0][0] <= effect_s:
            pulse = heapq.heappop(self._queue)[1]
            valve, open_s, close_s = pulse
            if effect_s > (open_s + close_s) / 2:  # the seed has passed, and the air would hit another
                self._missed_pulses.append(pulse)
                continue
            close_times_s[valve] = max(close_s, close_times_s.get(valve, effect_s + self._min_pulse_s))
            self._unacknowledged.append(pulse)
        self._close_times_s = {valve: close_s for valve, close_s in close_times_s.items() if close_s > effect_s}

        next_edge_s = min([self._queue[0][0] if self._queue else effect_s + 1, *self._close_times_s.values()])
        # A heartbeat would delay an edge, so it waits for a gap between edges, for at most five intervals.
        heartbeat_overdue_s = effect_s - self._last_heartbeat_s - _HEARTBEAT_INTERVAL_S
        if self._close_times_s.keys() != previously_open:
            self._bank.set_open_valves(frozenset(self._close_times_s))
        elif heartbeat_overdue_s >= 0 and next_edge_s - effect_s > 5 * self._write_delay_s:
            self._send_heartbeat(effect_s)
        self._fired_count += len(self._unacknowledged)
        self._unacknowledged.clear()
        if effect_s - self._last_heartbeat_s > 5 * _HEARTBEAT_INTERVAL_S:
            self._send_heartbeat(effect_s)
        next_heartbeat_s = self._last_heartbeat_s + _HEARTBEAT_INTERVAL_S
        if next_heartbeat_s <= effect_s:
            next_heartbeat_s = effect_s + 2 * self._write_delay_s + 0.001
        return min(next_edge_s, next_heartbeat_s) - self._write_delay_s

    def discard_pending(self) -> None:
        """Count every queued and unacknowledged pulse as missed."""
        self._missed_pulses += [*self._unacknowledged, *(pulse for _, pulse in self._queue)]
        self._unacknowledged = []
        self._queue = []
        self._close_times_s = {}

    def enter_safe_state(self) -> None:
        """Close every valve."""
        self._bank.close_all_valves()

    def build_report(self) -> ValveReport:
        """Return the driver's counters, and the pulses that were missed since the last report."""
        missed_pulses = self._missed_pulses
        self._missed_pulses = []
        resolved_until_s = min([self._clock.get_time_s(), *(open_s for open_s, _ in self._queue[:1])])
        return ValveReport(self._timing or LinkTiming(), self._fired_count, missed_pulses, resolved_until_s)

    def _send_heartbeat(self, time_s: float) -> None:
        self._bank.send_heartbeat()
        self._last_heartbeat_s = time_s

    def _measure_link_timing(self) -> LinkTiming:
        """Time a series of heartbeats. Each follows a sleep, as an edge does, so the wake-up latency is included."""
        round_trips_s = []
        for _ in range(_TIMING_SAMPLE_COUNT):
            due_s = self._clock.get_time_s() + 0.001
            self._clock.sleep_until(due_s)
            self._bank.send_heartbeat()
            round_trips_s.append(self._clock.get_time_s() - due_s)
        self._write_delay_s = statistics.median(round_trips_s) / 2
        # The jitter is a whole round trip, because an edge may have to wait for the previous write.
        p90_s = statistics.quantiles(round_trips_s, n=10)[-1]
        return LinkTiming(lead_time_s=p90_s, jitter_s=p90_s)
