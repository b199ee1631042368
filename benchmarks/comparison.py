"""Timing Seedline and a peer alternately, so that other load on the computer affects both."""

import statistics
import timeit
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rich.table import Table

from seedline.tools.output.terminal import build_table

Timer = Callable[[], float]  # runs a task, and returns its duration in seconds


class SpeedComparison(NamedTuple):
    """The durations of one task in Seedline and in a peer, with one value for each round."""

    task: str
    peer: str
    seedline_times_s: list[float]
    peer_times_s: list[float]

    @property
    def speedups(self) -> list[float]:
        """The peer's duration divided by Seedline's, for each round."""
        return [
            peer_s / seedline_s for seedline_s, peer_s in zip(self.seedline_times_s, self.peer_times_s, strict=True)
        ]

    def to_json(self) -> dict[str, object]:
        """Return the object that `--json` writes."""
        return {
            "task": self.task,
            "peer": self.peer,
            "ours_s": self.seedline_times_s,
            "theirs_s": self.peer_times_s,
            "times_as_fast": statistics.median(self.speedups),
        }


def compare_speed(task: str, peer: str, time_seedline: Timer, time_peer: Timer, round_count: int) -> SpeedComparison:
    """Call the two timers alternately, `round_count` times each, after one warm-up call of `time_seedline`."""
    time_seedline()  # compiles the kernels and fills the caches
    comparison = SpeedComparison(task, peer, [], [])
    for _ in range(round_count):
        comparison.seedline_times_s.append(time_seedline())
        comparison.peer_times_s.append(time_peer())
    return comparison


def make_timer(function: Callable[[], object], call_count: int = 1, item_count: int = 1) -> Timer:
    """Return a timer for the median of `call_count` calls of `function`, divided by its `item_count`."""
    return lambda: statistics.median(timeit.repeat(function, number=1, repeat=call_count)) / item_count


def format_comparisons(comparisons: Iterable[SpeedComparison]) -> Table:
    """Return a table of the median durations, and of the median and range of the speedup."""
    rows = (
        (
            f"{comparison.task}, against {comparison.peer}",
            f"{1e3 * statistics.median(comparison.seedline_times_s):,.3f}",
            f"{1e3 * statistics.median(comparison.peer_times_s):,.3f}",
            f"{statistics.median(comparison.speedups):.1f}",
            f"{min(comparison.speedups):.1f} to {max(comparison.speedups):.1f}",
        )
        for comparison in comparisons
    )
    return build_table(("", "Seedline ms", "Peer ms", "Times as fast", "Range"), rows)
