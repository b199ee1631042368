"""The statistics of a lot, computed from its records."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seedline.edge.records.interval_counts import SIZE_STEP_MM
from seedline.edge.records.reader import LotSummary, RecordReader, RunRecord, SeedCount
from seedline.edge.records.timeline import (
    AlarmGroup,
    ChangeEvent,
    LotTimeline,
    read_alarms,
    read_changes,
    read_timeline,
)
from seedline.edge.reports.formatting import format_count, format_duration, format_timestamp
from seedline.edge.reports.purity import PurityEstimate, estimate_purity
from seedline.edge.settings.station import StationKind

# A lane is an outlier if its reject count differs from the expected count by both of these.
_OUTLIER_RATIO = 1.5
_OUTLIER_SIGMAS = 4


@dataclass(frozen=True, slots=True)
class ContaminationWarning:
    """One way in which off-type seed may have reached the accept bin."""

    kind: Literal["blind", "uncleaned", "missed", "cut off"]
    message: str
    seed_count: int | None = None  # None if it cannot be estimated
    duration_s: float | None = None


@dataclass(frozen=True, slots=True)
class LotThroughput:
    """The mean feed rate over the time that the feeder ran. The masses need the lot's thousand-seed weight."""

    feeding_s: float
    seeds_per_s: float | None
    kg_per_h: float | None = None
    accepted_kg: float | None = None


@dataclass(frozen=True, slots=True)
class DispositionCounts:
    """The seeds of one class or one reason, and how many of them were accepted, ejected and missed."""

    name: str  # empty for the class of the seeds that were not classified
    seen: int
    accepted: int
    ejected: int
    missed: int
    fraction: float  # of all the seeds in the lot


@dataclass(frozen=True, slots=True)
class SizeDistribution:
    """The distribution of the length or the width of the accepted seeds."""

    dimension: str  # "length" or "width"
    mean_mm: float
    sd_mm: float
    p5_mm: float
    median_mm: float
    p95_mm: float
    histogram: list[tuple[float, int]]  # size in millimetres, and seed count


@dataclass(frozen=True, slots=True)
class LaneStatistics:
    """The seeds that passed one valve."""

    valve: int
    seed_count: int
    rejected_count: int
    reject_fraction: float
    is_outlier: bool  # its reject fraction differs from the other lanes', significantly and substantially


@dataclass(frozen=True, slots=True)
class LotStatistics:
    """Every number in a lot report."""

    lot: LotSummary
    machine_name: str
    station: StationKind
    is_simulated: bool  # only a tray station records this
    warnings: list[ContaminationWarning]
    uninspected_s: float
    throughput: LotThroughput
    purity: PurityEstimate
    purity_may_be_lower: bool  # because of a warning that has no seed count
    by_class: list[DispositionCounts]
    by_reason: list[DispositionCounts]
    counts: list[SeedCount]
    sizes: list[SizeDistribution]
    lanes: list[LaneStatistics]
    timeline: LotTimeline
    alarms: list[AlarmGroup]
    changes: list[ChangeEvent]
    runs: list[RunRecord]


def read_lot_statistics(
    records: RecordReader, lot: LotSummary, machine_name: str, station: StationKind
) -> LotStatistics:
    """Read the records of `lot` and compute its statistics."""
    lot_name = lot.lot
    counts = records.read_counts(lot_name)
    runs = records.read_runs(lot_name)
    feeding_s = sum(records.read_durations_s(lot_name, "feeding").values())
    uninspected_s_by_cause = records.read_durations_s(lot_name, "blind")
    uninspected_s = sum(uninspected_s_by_cause.values())
    # Seeds were counted only during inspected time. Some uninspected time comes after the feeder stopped, though, so
    # at least half of the feeding time is taken as inspected.
    seeds_per_s = lot.seen / max(feeding_s - uninspected_s, feeding_s / 2) if feeding_s and lot.seen else None
    warnings = [
        *_generate_uninspected_warnings(uninspected_s_by_cause, seeds_per_s),
        *_generate_clean_out_warnings(records.read_durations_s(lot_name, "uncleaned")),
        *(_generate_tray_warnings(lot) if station == "tray" else _generate_belt_warnings(lot, runs)),
    ]
    return LotStatistics(
        lot=lot,
        machine_name=machine_name,
        station=station,
        is_simulated=records.is_simulated(lot_name),
        warnings=warnings,
        uninspected_s=uninspected_s,
        throughput=_compute_throughput(lot, feeding_s),
        purity=estimate_purity(counts, runs, math.ceil(uninspected_s * (seeds_per_s or 0))),
        purity_may_be_lower=any(warning.seed_count is None for warning in warnings),
        by_class=_group_counts(((count.label, count) for count in counts), lot.seen),
        by_reason=_group_counts(((count.reason, count) for count in counts), lot.seen),
        counts=counts,
        sizes=[
            _compute_size_distribution(dimension, histogram)
            for dimension in ("length", "width")
            if (histogram := records.read_size_histogram(lot_name, dimension))
        ],
        lanes=_compute_lane_statistics(records.read_lane_counts(lot_name)),
        timeline=read_timeline(records.database, lot_name),
        alarms=read_alarms(records.database, lot_name, runs),
        changes=read_changes(records.database, lot_name),
        runs=runs,
    )


def _generate_uninspected_warnings(
    durations_s: dict[str, float], seeds_per_s: float | None
) -> Iterator[ContaminationWarning]:
    for cause, duration_s in durations_s.items():
        seed_count = math.ceil(duration_s * seeds_per_s) if seeds_per_s else None
        seeds = "Any seed on its way" if seed_count is None else f"About {format_count(seed_count, 'seed')}"
        message = (
            f"{cause}: inspection was interrupted for {format_duration(duration_s)}. {seeds} may have passed unsorted."
        )
        yield ContaminationWarning("blind", message, seed_count, duration_s)


def _generate_clean_out_warnings(previous_varieties: Iterable[str]) -> Iterator[ContaminationWarning]:
    for variety_json in previous_varieties:
        variety = ", ".join(json.loads(variety_json))
        message = f"No clean-out was confirmed after {variety}, which may have been left in the machine."
        yield ContaminationWarning("uncleaned", message)


def _generate_tray_warnings(lot: LotSummary) -> Iterator[ContaminationWarning]:
    """Yield a tray lot's warnings. A run that was cut off gives none, because the gate then rejects everything."""
    if lot.missed:
        message = f"The gate was open out of turn, so {format_count(lot.missed, 'seed')} may be in the accept bin."
        yield ContaminationWarning("missed", message, lot.missed)


def _generate_belt_warnings(lot: LotSummary, runs: list[RunRecord]) -> Iterator[ContaminationWarning]:
    if lot.missed:
        message = f"The air missed {format_count(lot.missed, 'reject')}, which may be in the accept bin."
        yield ContaminationWarning("missed", message, lot.missed)
    if cut_off_runs := [run for run in runs if run.ending == "cut off"]:
        last_time = format_timestamp(cut_off_runs[-1].last_seen)
        times = f"at {last_time}" if len(cut_off_runs) == 1 else f"{len(cut_off_runs)} times, last at {last_time}"
        message = f"A crash or a power cut stopped the sorter {times}. Seed on the belt may have passed unsorted."
        yield ContaminationWarning("cut off", message)


def _compute_throughput(lot: LotSummary, feeding_s: float) -> LotThroughput:
    seeds_per_s = lot.seen / feeding_s if feeding_s else None
    if not lot.thousand_seed_g:
        return LotThroughput(feeding_s, seeds_per_s)
    seed_kg = lot.thousand_seed_g / 1e6
    kg_per_h = None if seeds_per_s is None else seeds_per_s * 3600 * seed_kg
    return LotThroughput(feeding_s, seeds_per_s, kg_per_h, accepted_kg=lot.accepted * seed_kg)


def _group_counts(named_counts: Iterable[tuple[str, SeedCount]], total_count: int) -> list[DispositionCounts]:
    """Sum the counts that have the same name. The largest group comes first, and the one without a name last."""
    dispositions_by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, count in named_counts:
        dispositions_by_name[name][count.disposition] += count.seed_count
    groups = [
        DispositionCounts(
            name,
            seen=dispositions.total(),
            accepted=dispositions["accepted"],
            ejected=dispositions["ejected"],
            missed=dispositions["missed"],
            fraction=dispositions.total() / max(total_count, 1),
        )
        for name, dispositions in dispositions_by_name.items()
    ]
    return sorted(groups, key=lambda group: (not group.name, -group.seen, group.name))


def _compute_size_distribution(dimension: str, counts_by_step: dict[int, int]) -> SizeDistribution:
    sizes_mm = (np.array(list(counts_by_step)) * SIZE_STEP_MM).round(6)
    counts = np.array(list(counts_by_step.values()))
    mean_mm = float(np.average(sizes_mm, weights=counts))
    p5_mm, median_mm, p95_mm = sizes_mm[np.searchsorted(counts.cumsum() / counts.sum(), (0.05, 0.5, 0.95))].tolist()
    return SizeDistribution(
        dimension,
        mean_mm=mean_mm,
        sd_mm=math.sqrt(np.average((sizes_mm - mean_mm) ** 2, weights=counts)),
        p5_mm=p5_mm,
        median_mm=median_mm,
        p95_mm=p95_mm,
        histogram=list(zip(sizes_mm.tolist(), counts_by_step.values(), strict=True)),
    )


def _compute_lane_statistics(lane_counts: list[tuple[int, int, int]]) -> list[LaneStatistics]:
    """Compare each lane's reject count with the count that the other lanes' reject fraction predicts."""
    total_count = sum(seed_count for _, seed_count, _ in lane_counts)
    total_rejected = sum(rejected_count for _, _, rejected_count in lane_counts)
    lanes = []
    for valve, seed_count, rejected_count in lane_counts:
        expected = seed_count * (total_rejected - rejected_count + 0.5) / (total_count - seed_count + 1)
        is_substantial = not expected / _OUTLIER_RATIO < rejected_count < expected * _OUTLIER_RATIO
        is_significant = abs(rejected_count - expected) > _OUTLIER_SIGMAS * math.sqrt(expected + 1)
        is_outlier = len(lane_counts) > 2 and is_substantial and is_significant
        lanes.append(LaneStatistics(valve, seed_count, rejected_count, rejected_count / seed_count, is_outlier))
    return lanes
