"""The open intervals of each valve, in which overlapping and nearly adjacent pulses are merged."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import attrgetter

from seedline.hardware.ejectors.ejector import Pulse

_get_open_s = attrgetter("open_s")
_get_close_s = attrgetter("close_s")


@dataclass(slots=True)
class PulseSchedule:
    """The merged pulses of all valves."""

    min_gap_s: float = 0.0  # the minimum time for which a valve can close; pulses with a shorter gap are merged
    pulses: dict[int, list[Pulse]] = field(default_factory=dict)  # by valve, sorted and without overlaps

    def __post_init__(self) -> None:
        for pulses in self.pulses.values():
            pulses.sort()

    def bridge_gaps(self, pulse: Pulse) -> Pulse:
        """Return `pulse`, extended to touch any scheduled pulse that is within `min_gap_s` of it."""
        valve, open_s, close_s = pulse
        if neighbors := self._find_neighbors(pulse):
            return Pulse(valve, min(open_s, neighbors[0].close_s), max(close_s, neighbors[-1].open_s))
        return pulse

    def merge_with_neighbors(self, pulse: Pulse) -> Pulse:
        """Return the whole open interval that would contain `pulse` if it were added."""
        valve, open_s, close_s = pulse
        if neighbors := self._find_neighbors(pulse):
            return Pulse(valve, min(open_s, neighbors[0].open_s), max(close_s, neighbors[-1].close_s))
        return pulse

    def add_pulse(self, pulse: Pulse) -> None:
        """Add `pulse`, and merge it with its neighbors."""
        merged = self.merge_with_neighbors(pulse)
        pulses = self.pulses.setdefault(pulse.valve, [])
        pulses[_find_overlap_slice(pulses, merged.open_s, merged.close_s)] = [merged]

    def compute_open_time_s(self, valve: int, start_s: float, end_s: float) -> float:
        """Return the total time for which `valve` is open between `start_s` and `end_s`."""
        if not (overlapping := self._find_overlapping(valve, start_s, end_s)):
            return 0.0
        outside_s = max(start_s - overlapping[0].open_s, 0) + max(overlapping[-1].close_s - end_s, 0)
        return max(sum([close_s - open_s for _, open_s, close_s in overlapping]) - outside_s, 0)

    def pop_ended_pulses(self, time_s: float) -> list[Pulse]:
        """Remove the pulses that close before `time_s`, and return them sorted by opening time and valve."""
        ended = []
        for pulses in self.pulses.values():
            ended_count = bisect_left(pulses, time_s, key=_get_close_s)
            ended += pulses[:ended_count]
            del pulses[:ended_count]
        return sorted(ended, key=attrgetter("open_s", "valve"))

    def _find_neighbors(self, pulse: Pulse) -> list[Pulse]:
        return self._find_overlapping(pulse.valve, pulse.open_s - self.min_gap_s, pulse.close_s + self.min_gap_s)

    def _find_overlapping(self, valve: int, start_s: float, end_s: float) -> list[Pulse]:
        pulses = self.pulses.get(valve, [])
        return pulses[_find_overlap_slice(pulses, start_s, end_s)]


def _find_overlap_slice(pulses: list[Pulse], start_s: float, end_s: float) -> slice:
    """Return the slice of the sorted `pulses` that are open at some time from `start_s` to `end_s`."""
    return slice(bisect_left(pulses, start_s, key=_get_close_s), bisect_right(pulses, end_s, key=_get_open_s))
