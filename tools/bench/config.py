"""The options of a benchmark run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from seedline.tools.doctor.context import HostSystem
from seedline.tools.output.terminal import print_warning


@dataclass(frozen=True, slots=True)
class BenchmarkConfig:
    """The duration, load and callbacks of a benchmark."""

    duration_s: float  # of the real-time run
    seeds_per_s: float | None = None  # in a belt's synthetic frames
    link_ms: float = 0.0  # added to each round trip to the valves
    host: HostSystem = field(default_factory=HostSystem)
    report_progress: Callable[[str], None] = lambda _: None  # text only: a progress bar would disturb the timing
    warn: Callable[[str], None] = print_warning
