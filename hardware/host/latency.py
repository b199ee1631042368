"""Latency percentiles in bounded memory, and a timer for named stages."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_LOG_BIN_WIDTH = math.log(1.01)
_MIN_DURATION_S = 1e-6


@dataclass(slots=True)
class LatencyHistogram:
    """A histogram of durations with logarithmic bins that are 1% wide."""

    count: int = 0
    max_s: float = 0.0
    _bins: Counter[int] = field(default_factory=Counter)

    @classmethod
    def from_histograms(cls, histograms: "Iterable[LatencyHistogram]") -> "LatencyHistogram":
        """Return a histogram of all samples in `histograms`."""
        merged = cls()
        for histogram in histograms:
            merged.count += histogram.count
            merged.max_s = max(merged.max_s, histogram.max_s)
            merged._bins += histogram._bins  # noqa: SLF001
        return merged

    def add_sample(self, duration_s: float) -> None:
        """Count one duration."""
        self.count += 1
        self.max_s = max(self.max_s, duration_s)
        self._bins[math.ceil(math.log(max(duration_s, _MIN_DURATION_S)) / _LOG_BIN_WIDTH)] += 1

    def compute_percentile_s(self, percent: float) -> float:
        """Return the percentile, rounded up to the end of its bin but not beyond the maximum."""
        remaining_count = self.count * percent / 100
        for index, count in sorted(self._bins.copy().items()):
            remaining_count -= count
            if remaining_count <= 0:
                return min(math.exp(index * _LOG_BIN_WIDTH), self.max_s)
        return self.max_s

    def summarize_ms(self) -> dict[str, float]:
        """Return the median, the 99th percentile and the maximum in milliseconds, as `p50`, `p99` and `worst`."""
        summary_s = {"p50": self.compute_percentile_s(50), "p99": self.compute_percentile_s(99), "worst": self.max_s}
        return {name: round(1e3 * duration_s, 3) for name, duration_s in summary_s.items()}


class StageTimer:
    """Times named stages, as in `with timer("find"): ...`. It measures computation, so it always uses real time."""

    def __init__(self) -> None:
        self.stages: defaultdict[str, LatencyHistogram] = defaultdict(LatencyHistogram)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to the histogram of `stage`."""
        start_s = time.perf_counter()
        yield
        self.stages[stage].add_sample(time.perf_counter() - start_s)
