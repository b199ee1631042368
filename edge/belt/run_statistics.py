"""The counters of one belt run, live or offline."""

from collections import Counter
from dataclasses import dataclass, field

from seedline.edge.belt.pipeline.sorter import StepResult
from seedline.hardware.cameras.base import Frame
from seedline.hardware.host.latency import LatencyHistogram


@dataclass(slots=True)
class RunStatistics:
    """The frame counts, verdict counts and latencies of one run."""

    frame_count: int = 0
    dropped_frame_count: int = 0
    first_frame_s: float | None = None
    elapsed_s: float = 0.0  # from the first frame to the latest verdict
    label_counts: Counter[str] = field(default_factory=Counter)
    reason_counts: Counter[str] = field(default_factory=Counter)
    accepted_count: int = 0
    duty_limited_count: int = 0  # rejects for which no pulse could be planned
    latency: LatencyHistogram = field(default_factory=LatencyHistogram)  # from exposure to scheduled pulse
    feed_mismatch: str | None = None  # the first one
    _last_frame_number: int = 0

    @property
    def seed_count(self) -> int:
        """The number of seeds that have a verdict."""
        return self.reason_counts.total()

    def record_step(self, frame: Frame | None, result: StepResult, now_s: float | None = None) -> None:
        """Count `frame` and its `result`. `now_s` is when the pulses were scheduled, or None in an offline run."""
        if frame:
            if self.frame_count:
                self.dropped_frame_count += max(frame.number - self._last_frame_number - 1, 0)
            self.frame_count += 1
            self._last_frame_number = frame.number
            if self.first_frame_s is None:
                self.first_frame_s = frame.exposed_s
            if now_s is not None:
                self.latency.add_sample(now_s - frame.exposed_s)
                self.elapsed_s = now_s - self.first_frame_s
        self.feed_mismatch = self.feed_mismatch or result.feed_mismatch
        for verdict in result.verdicts:
            self.label_counts[verdict.label] += 1
            self.reason_counts[verdict.reason.value] += 1
            if verdict.is_accepted:
                self.accepted_count += 1
            elif not verdict.pulses:
                self.duty_limited_count += 1
