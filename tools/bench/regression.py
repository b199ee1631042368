"""Comparison of two benchmark JSON files (`seedline bench --compare`).

A time counts as worse only if it is worse in every round, so that an occasional stall is not reported as a regression.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeFloat, ValidationError
from rich.console import Group
from rich.text import Text

from seedline.models.errors import InputError
from seedline.tools.bench.results import FORMAT_VERSION, SCHEDULING_LATENCY, VALVE_LATENCY
from seedline.tools.output.terminal import build_key_value_table, build_table

ChangeStatus = Literal["worse", "better", "same", "too few rounds"]

_MIN_ROUND_COUNT = 3
_MIN_CHANGE_MS = {"p50": 0.05, "p99": 1.0}  # a smaller change is within the variation of the CPU's wake-up time
_MIN_CHANGE_MB = 20
_MAX_FILE_BYTES = 16 << 20


class _StoredHeader(BaseModel):
    format: int


class _StoredLatency(BaseModel):
    p50: NonNegativeFloat
    p99: NonNegativeFloat
    rounds: dict[str, list[NonNegativeFloat]]


class _StoredMemory(BaseModel):
    maximum: float = Field(alias="most")


class _StoredLink(BaseModel):
    name: str


class _StoredResult(BaseModel):
    """The subset of a benchmark's JSON that a comparison needs."""

    load: str
    computer: str
    power_mode: str | None
    model: str
    runtime: str
    versions: dict[str, str]
    stages_ms: dict[str, _StoredLatency] = Field(min_length=1)
    latency_ms: _StoredLatency | None = None
    valve_ms: _StoredLatency | None = None
    memory_mb: _StoredMemory
    link: _StoredLink | None = None

    @property
    def latency_summaries(self) -> dict[str, _StoredLatency]:
        totals = {SCHEDULING_LATENCY: self.latency_ms, VALVE_LATENCY: self.valve_ms}
        return self.stages_ms | {name: summary for name, summary in totals.items() if summary}

    @property
    def setup(self) -> dict[str, str | None]:
        return {
            "Computer": self.computer,
            "Power mode": self.power_mode,
            "Model": self.model,
            "Runtime": self.runtime,
            "Link": self.link.name if self.link else None,
            **self.versions,
        }


class MetricChange(NamedTuple):
    """One metric in both runs."""

    metric: str  # its name, a comma and its unit
    before: float
    after: float
    status: ChangeStatus


class BenchmarkComparison(NamedTuple):
    """The differences between two benchmark runs."""

    changes: list[MetricChange]
    setup_differences: list[tuple[str, str]]

    @property
    def regressions(self) -> list[str]:
        """The metrics that are worse in the second run."""
        return [change.metric for change in self.changes if change.status == "worse"]


def compare_files(before_path: Path, after_path: Path, tolerance: float) -> BenchmarkComparison:
    """Compare two JSON results. `tolerance` is the relative change that still counts as the same.

    Raise `InputError` if a file is invalid, the loads differ, or the runs are too short.
    """
    before = _read_result(before_path)
    after = _read_result(after_path)
    if before.load != after.load:
        raise InputError(
            f"{after_path}: its load is {after.load}, but that of {before_path} is {before.load}. "
            "Run both benchmarks with the same load."
        )
    changes = []
    for stage, old in before.latency_summaries.items():
        if new := after.latency_summaries.get(stage):
            changes += [_compare_percentile(stage, name, old, new, tolerance) for name in _MIN_CHANGE_MS]
    if all(change.status == "too few rounds" for change in changes):
        raise InputError(
            f"{before_path}, {after_path}: the runs are too short to distinguish a change from noise. "
            "Increase --seconds."
        )
    old_mb = before.memory_mb.maximum
    new_mb = after.memory_mb.maximum
    status = _classify_change([old_mb], [new_mb], tolerance, _MIN_CHANGE_MB)
    changes.append(MetricChange("memory, MB", old_mb, new_mb, status))
    setup_differences = [
        (name, f"{value}, and then {after.setup.get(name)}")
        for name, value in before.setup.items()
        if value != after.setup.get(name)
    ]
    return BenchmarkComparison(changes, setup_differences)


def render_comparison(comparison: BenchmarkComparison) -> Group:
    """Return the setup differences, the table of changes and the conclusion as one Rich renderable."""
    rows = (
        (metric, f"{before:,.2f}", f"{after:,.2f}", f"{after / before - 1:+.0%}" if before else "-", status)
        for metric, before, after, status in comparison.changes
    )
    regressions = "; ".join(metric.rpartition(",")[0] for metric in comparison.regressions)
    return Group(
        build_key_value_table(comparison.setup_differences),
        build_table(("", "before", "after", "change", "beyond noise"), rows),
        Text(f"The second run is worse in: {regressions}." if regressions else "The second run is no worse.", "bold"),
    )


def _compare_percentile(
    stage: str, percentile: str, before: _StoredLatency, after: _StoredLatency, tolerance: float
) -> MetricChange:
    rounds_before = before.rounds.get(percentile, [])
    rounds_after = after.rounds.get(percentile, [])
    status: ChangeStatus = "too few rounds"
    if min(len(rounds_before), len(rounds_after)) >= _MIN_ROUND_COUNT:
        status = _classify_change(rounds_before, rounds_after, tolerance, _MIN_CHANGE_MS[percentile])
    return MetricChange(f"{stage} {percentile}, ms", getattr(before, percentile), getattr(after, percentile), status)


def _classify_change(before: list[float], after: list[float], tolerance: float, min_change: float) -> ChangeStatus:
    """Report a change only if the gap between the two ranges exceeds both `tolerance` and `min_change`."""

    def is_above(high: list[float], low: list[float]) -> bool:
        return min(high) > max(low) + max(tolerance * max(low), min_change)

    if is_above(after, before):
        return "worse"
    return "better" if is_above(before, after) else "same"


def _read_result(path: Path) -> _StoredResult:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES).decode("utf-8-sig")
        # Check the version first, because a newer format may have different keys.
        if (version := _StoredHeader.model_validate_json(text).format) > FORMAT_VERSION:
            raise InputError(f"{path}: it has format {version}, from a newer Seedline. Upgrade Seedline to read it.")
        return _StoredResult.model_validate_json(text)
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror}.") from None
    except UnicodeError:
        cause = "it is not UTF-8 text"
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        cause = f"its key {key} is missing or invalid" if key else "it is not a JSON object"
    raise InputError(f"{path}: this is not a benchmark's result: {cause}. `seedline bench --json FILE` writes one.")
