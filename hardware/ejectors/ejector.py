"""The sorter's interface to a row of valves, independent of the driver."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seedline.hardware.links.driver_loop import DriverChannel, DriverHost, LinkDriver, LoopCommand, find_first_fault


class Pulse(NamedTuple):
    """The times at which one valve is commanded to open and close. The air follows after its response time."""

    valve: int
    open_s: float
    close_s: float


@dataclass(frozen=True, slots=True)
class LinkTiming:
    """The timing of the link to the valves, as measured when it was opened."""

    lead_time_s: float = 0.0  # how long before its opening time a pulse must be scheduled
    jitter_s: float = 0.0  # how far an edge may deviate from its scheduled time


class ValveReport(NamedTuple):
    """The state of a valve driver."""

    timing: LinkTiming
    fired_count: int  # since the driver was created
    missed_pulses: list[Pulse]  # since the last report: dropped, or not confirmed as fired
    resolved_until_s: float  # every received pulse that opens before this time has fired or been reported as missed


ValveDriver = LinkDriver[Sequence[Pulse], ValveReport]


class Ejector:
    """Schedules pulses on a valve driver, and tracks which of them fired.

    Every valve is closed when the ejector is created, and again when its host is closed.
    """

    def __init__(self, host: DriverHost, driver_index: int = 0) -> None:
        self._channel: DriverChannel[Sequence[Pulse], ValveReport] = DriverChannel(host, driver_index)
        self.timing = LinkTiming()
        self.fired_count = 0
        self.missed_count = 0
        self.resolved_until_s = 0.0
        self.fault: str | None = None
        self._command_count = 0
        self._in_transit: deque[tuple[int, float]] = deque()  # the number and the first opening time of each command
        self._unsent: list[Pulse] = []
        self.poll_missed_pulses()

    def schedule_pulses(self, pulses: Sequence[Pulse]) -> None:
        """Queue `pulses` without blocking. Overlapping pulses merge, a late one is dropped, and none is retried."""
        if pulses and not self._send_command(pulses, min(pulse.open_s for pulse in pulses)):
            self._unsent += pulses

    def cancel_pulses(self) -> None:
        """Close every valve and drop the queued pulses, which count as missed."""
        self._send_command(LoopCommand.CANCEL, math.inf)

    def poll_missed_pulses(self) -> list[Pulse]:
        """Update the attributes from the driver's reports, and return the pulses missed since the last call."""
        missed_pulses = self._unsent
        self._unsent = []
        if statuses := self._channel.poll_status():
            latest = statuses[-1]
            self.fault = find_first_fault(statuses)
            self.timing = latest.report.timing
            self.fired_count = latest.report.fired_count
            self.resolved_until_s = latest.report.resolved_until_s
            missed_pulses += [pulse for status in statuses for pulse in status.report.missed_pulses]
            while self._in_transit and self._in_transit[0][0] <= latest.command_count:
                self._in_transit.popleft()
        self.resolved_until_s = min([self.resolved_until_s, *(open_s for _, open_s in self._in_transit)])
        self.missed_count += len(missed_pulses)
        return missed_pulses

    def _send_command(self, command: Sequence[Pulse] | LoopCommand, first_open_s: float) -> bool:
        if is_sent := self._channel.send_command(command):
            self._command_count += 1
            self._in_transit.append((self._command_count, first_open_s))
        return is_sent
