"""The typed results of a benchmark, and their JSON form.

The JSON keys are a released format, which `--compare` reads back. A field's key is its name, unless its metadata gives
another, so add a `_json_key` whenever you rename a field.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Literal

FORMAT_VERSION = 1
PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9, "worst": 100}
SCHEDULING_LATENCY = "exposure to scheduled pulse"
VALVE_LATENCY = "exposure to valve"

_INLINE = {"inline": True}  # the field's own keys are merged into its parent's JSON object
_OMIT_IF_NONE = {"omit_if_none": True}


def _json_key(key: str) -> dict[str, str]:
    return {"key": key}


@dataclass(frozen=True, kw_only=True)
class LatencySummary:
    """The distribution of one stage's duration, in milliseconds."""

    p50: float
    p99: float
    p99_9: float = field(metadata=_json_key("p99.9"))
    worst: float
    sample_count: int = field(metadata=_json_key("samples"))
    rounds: dict[str, list[float]]  # p50 and p99 in consecutive parts of the run; their spread measures its noise

    @property
    def percentiles(self) -> dict[str, float]:
        """The values by their names in `PERCENTILES`."""
        return dict(zip(PERCENTILES, (self.p50, self.p99, self.p99_9, self.worst), strict=True))


@dataclass(frozen=True, kw_only=True)
class LatencyPlotData:
    """One stage's duration over time and by percentile."""

    slice_s: float
    slices_ms: list[tuple[int, float, float]]  # (slice index, median, maximum)
    percentiles_ms: list[tuple[float, float]]  # (percent, duration)


@dataclass(frozen=True, kw_only=True)
class ResourceSeries:
    """Periodic samples of one resource during a run."""

    mean: float
    maximum: float = field(metadata=_json_key("most"))
    samples: list[float] = field(metadata=_json_key("series"))


@dataclass(frozen=True, kw_only=True)
class ResourceUsage:
    """Memory, temperature and power during a run. Each is None if the computer does not report it."""

    memory_mb: ResourceSeries | None
    temperature_c: ResourceSeries | None
    power_w: ResourceSeries | None


@dataclass(frozen=True, kw_only=True)
class SystemInfo:
    """The computer and its software at the start of the benchmark."""

    computer: str
    versions: dict[str, str]
    power_mode: str | None
    clocks: str | None
    has_real_time_priority: bool = field(metadata=_json_key("real_time_priority"))
    load_per_core: float = field(metadata=_json_key("other_load"))  # the one-minute load average


@dataclass(frozen=True, kw_only=True)
class LineUtilization:
    """How much of the computer's and the valves' capacity a belt run used."""

    cpu_fraction: float = field(metadata=_json_key("busy"))  # of the frame period that a step takes
    valve_duty: float = field(metadata=_json_key("air_share"))  # the fraction of the time that a valve is open
    exceeds_max_duty: bool = field(metadata=_json_key("valves_overworked"))


@dataclass(frozen=True, kw_only=True)
class RateTrial:
    """One trial of the search for the highest seed rate."""

    utilization: LineUtilization = field(metadata=_INLINE)
    seeds_per_s: float  # as rendered, which can be below the requested rate
    duration_s: float = field(metadata=_json_key("seconds"))
    seed_count: int = field(metadata=_json_key("seeds"))
    missed_deadline_count: int = field(metadata=_json_key("missed"))
    rejection_reason: str | None = field(metadata=_json_key("refusal"))  # why `seedline run` would not start
    max_latency_ms: float = field(metadata=_json_key("worst_ms"))
    passed: bool = False  # set by the search


@dataclass(frozen=True, kw_only=True)
class RateSearch:
    """The search for the highest seed rate at one belt speed."""

    speed_mm_s: float
    trial_s: float
    seeds_per_s: float  # 0 if every trial failed
    valve_duty: float = field(metadata=_json_key("air_share"))
    limited_by: Literal["belt", "computer", "valves"]
    trials: list[RateTrial]


@dataclass(frozen=True, kw_only=True)
class RejectedSpeed:
    """A belt speed just above the limit, and the reason that it fails."""

    speed_mm_s: int
    reason: str = field(metadata=_json_key("why"))


@dataclass(frozen=True, kw_only=True)
class LayoutLimits:
    """The limits of belt speed and valve distance. Each holds with the other at the profile's value."""

    rejection_reason: str | None = field(metadata=_json_key("refusal"))  # why `seedline run` would refuse the profile
    max_speed_mm_s: int | None = field(metadata=_json_key("fastest_belt_mm_s"))
    rejected_speed: RejectedSpeed | None = field(metadata=_json_key("too_fast"))
    min_distance_mm: int | None = field(metadata=_json_key("shortest_distance_mm"))
    stall_ms: float


@dataclass(frozen=True, kw_only=True)
class LinkInfo:
    """The simulated link to the valves."""

    name: str
    lead_time_ms: float = field(metadata=_json_key("notice_ms"))


@dataclass(frozen=True, kw_only=True)
class ValveDriverTiming:
    """The switching accuracy of one valve driver."""

    pulse_count: int = field(metadata=_json_key("pulses"))
    pulses_per_s: int
    lost_pulse_count: int = field(metadata=_json_key("pulses_lost"))
    edge_error_ms: dict[str, float]  # by percentile name


@dataclass(frozen=True, kw_only=True)
class SensorTiming:
    """The measurements of one tray sensor. A group is the set of pockets that it measures at once."""

    group_count: int = field(metadata=_json_key("groups"))
    seed_count: int = field(metadata=_json_key("seeds"))
    invalid_count: int = field(metadata=_json_key("spoilt"))
    invalid_reason: str | None = field(metadata=_json_key("why_spoilt"))
    dropped_frame_count: int = field(metadata=_json_key("frames_dropped"))
    pocket_s: float | None  # the total time per pocket; None if no measurement was valid
    compute_s: float = field(metadata=_json_key("computer_s"))  # per pocket, from the last frame to the verdict


@dataclass(frozen=True, kw_only=True)
class BenchmarkMeasurement:
    """The results that every kind of benchmark has."""

    station: str
    runtime: str
    load: str  # describes the input; `--compare` requires the same text in both files
    seeds_per_s: float
    stages_ms: dict[str, LatencySummary]
    plots: dict[str, LatencyPlotData]
    resources: ResourceUsage = field(metadata=_INLINE)

    @property
    def latency_summaries(self) -> dict[str, LatencySummary]:
        """The summaries of all stages and end-to-end latencies, by name."""
        return self.stages_ms


@dataclass(frozen=True, kw_only=True)
class ModelMeasurement(BenchmarkMeasurement):
    """The inference time of a classifier alone."""

    station: str = "model"


@dataclass(frozen=True, kw_only=True)
class DishMeasurement(BenchmarkMeasurement):
    """The time that a dish model takes from image file to count."""

    station: str = "dish"
    rendered_seed_count: int = field(metadata=_json_key("seeds_sown"))
    detected_seed_count: int = field(metadata=_json_key("seeds_found"))


@dataclass(frozen=True, kw_only=True)
class TrayMeasurement(BenchmarkMeasurement):
    """The timing of a tray station. `seeds_per_s` assumes that every pocket is filled."""

    station: str = "tray"
    sensors: dict[str, SensorTiming]
    step_ms: float  # including the gate and the seed's fall
    assumed_step_ms: float | None = field(metadata=_json_key("step_assumed_ms"))  # None on a simulated carrier
    compute_fraction: float = field(metadata=_json_key("computer_share"))  # of the time, spent waiting for verdicts
    dropped_frame_count: int = field(metadata=_json_key("frames_dropped"))
    missed_deadline_count: int = field(metadata=_json_key("missed_deadlines"))


@dataclass(frozen=True, kw_only=True)
class BeltMeasurement(BenchmarkMeasurement):
    """The timing of a belt. `seeds_per_s` and `frames_per_s` are measured offline, without waiting for the camera."""

    station: str = "belt"
    speed_mm_s: float
    distance_mm: float
    frames_per_s: int
    realtime_fps: float = field(metadata=_json_key("paced_fps"))
    realtime_seed_count: int = field(metadata=_json_key("paced_seeds"))
    realtime_seeds_per_s: int = field(metadata=_json_key("paced_seeds_per_s"))
    readout_ms: float
    dropped_frame_count: int = field(metadata=_json_key("frames_dropped"))
    late_seed_count: int = field(metadata=_json_key("seeds_late"))
    pulse_count: int = field(metadata=_json_key("pulses"))
    late_pulse_count: int = field(metadata=_json_key("pulses_late"))
    missed_deadline_count: int = field(metadata=_json_key("missed_deadlines"))
    min_slack_ms: float | None = field(metadata=_json_key("least_slack_ms"))
    scheduling_latency_ms: LatencySummary = field(metadata=_json_key("latency_ms"))
    valve_latency_ms: LatencySummary = field(metadata=_json_key("valve_ms"))
    link: LinkInfo
    limits: LayoutLimits
    utilization: LineUtilization = field(metadata=_INLINE)
    rate_searches: list[RateSearch] = field(default_factory=list, metadata=_json_key("highest_rates"))
    valve_drivers: dict[str, ValveDriverTiming] | None = field(
        default=None, metadata={**_json_key("valves"), **_OMIT_IF_NONE}
    )

    @property
    def latency_summaries(self) -> dict[str, LatencySummary]:
        """The summaries of all stages and end-to-end latencies, by name."""
        return self.stages_ms | {SCHEDULING_LATENCY: self.scheduling_latency_ms, VALVE_LATENCY: self.valve_latency_ms}


StationMeasurement = BeltMeasurement | TrayMeasurement | DishMeasurement | ModelMeasurement


@dataclass(frozen=True, kw_only=True)
class GpuBatchTiming:
    """The median inference times for one batch size, including the copies to and from the GPU."""

    batch_size: int = field(metadata=_json_key("seeds"))
    tensorrt_ms: float
    pytorch_ms: float | None
    speed_up: float | None


@dataclass(frozen=True, kw_only=True)
class GpuComparison:
    """TensorRT compared with PyTorch. If PyTorch could not run, `pytorch_error` gives the reason."""

    tensorrt_name: str = field(metadata=_json_key("tensorrt"))
    pytorch_name: str | None = field(metadata=_json_key("pytorch"))
    pytorch_error: str | None = field(metadata=_json_key("pytorch_problem"))
    batches: list[GpuBatchTiming]


@dataclass(frozen=True, kw_only=True)
class BenchmarkResult:
    """The complete result of a benchmark."""

    started_at: str = field(metadata=_json_key("started"))  # ISO 8601, in local time
    duration_s: float = field(metadata=_json_key("seconds"))
    system: SystemInfo = field(metadata=_INLINE)
    measurement: StationMeasurement = field(metadata=_INLINE)
    model: str  # the name and digest of each model file
    gpu: GpuComparison | None
    passed: bool = field(metadata=_json_key("fit"))  # whether this computer ran the line as configured
    warnings: list[str] = field(metadata=_json_key("cautions"))
    verdict: list[str]  # a headline, followed by explanatory sentences

    def to_json(self) -> dict[str, object]:
        """Return the document that `seedline bench --json` writes."""
        return {"format": FORMAT_VERSION, **serialize_fields(self)}


def serialize_fields(result: object) -> dict[str, object]:
    """Return one of this module's dataclasses as a JSON object with the released keys."""
    assert is_dataclass(result)
    document: dict[str, object] = {}
    for result_field in fields(result):
        value = getattr(result, result_field.name)
        options = result_field.metadata
        if options.get("inline"):
            document |= serialize_fields(value)
        elif value is not None or not options.get("omit_if_none"):
            document[options.get("key", result_field.name)] = _serialize_value(value)
    return document


def _serialize_value(value: object) -> object:
    if is_dataclass(value):
        return serialize_fields(value)
    if isinstance(value, dict):
        return {key: _serialize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    return value
