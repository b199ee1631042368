"""Typed results of belt, tray and offline runs, with their JSON format.

A live display builds these in its own thread while the loop runs, so each counter is copied before it is iterated.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seedline.edge.belt.pipeline.sorter import Sorter
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.edge.records.interval_counts import DISPOSITIONS
from seedline.models.adaptation.correction import PhotometricCorrection

if TYPE_CHECKING:  # `seedline sort` needs no machine, and importing them would delay its start
    from seedline.edge.belt.machine import BeltMachine
    from seedline.edge.machine import Machine
    from seedline.edge.tray.machine import TrayMachine
    from seedline.hardware.sim.tray.world import TrayWorld

_MIN_ELAPSED_S = 1e-9  # avoids division by zero before the first frame


@dataclass(frozen=True, slots=True)
class BinStatistics:
    """The true contents of a simulator's bins. A fraction is None if its denominator is 0."""

    accept_bin: dict[str, int]  # seed count by true label
    reject_bin: dict[str, int]
    purity_in: float | None
    purity_out: float | None
    good_loss: float | None  # the fraction of good seed in the reject bin
    off_type_removal: float | None  # the fraction of off-types in the reject bin

    def to_json(self) -> dict[str, object]:
        """Return the keys that `--json` writes."""
        return {
            "accept_bin": self.accept_bin,
            "reject_bin": self.reject_bin,
            "purity_in": self.purity_in,
            "purity_out": self.purity_out,
            "good_lost": self.good_loss,
            "off_types_ejected": self.off_type_removal,
        }


@dataclass(frozen=True, slots=True)
class SortResult:
    """The counts and rates of sorting a sequence of belt frames."""

    runtime: str
    frame_count: int
    elapsed_s: float  # from the first frame to the last verdict
    seed_count: int
    seeds_per_s: float
    accepted_count: int
    rejected_count: int
    duty_limited_count: int  # rejects that got no pulse because a valve was at its duty limit
    reason_counts: dict[str, int]
    label_counts: dict[str, int]
    belt_speed_mm_s: float  # as measured from the seeds
    expected_good_loss: float  # from the model's held-out scores
    expected_off_type_removal: float | None
    correction: PhotometricCorrection  # at the end of the run
    lateral_uncertainty_mm: float  # of a typical seed at the valve bar, as a standard deviation
    arrival_uncertainty_ms: float
    feed_mismatch: str | None  # the first reason why the feed could not be a lot of the accepted classes
    bins: BinStatistics | None = None  # only for a live run on the simulator

    def to_json(self) -> dict[str, object]:
        """Return the object that `seedline sort --json` writes."""
        return {
            "runtime": self.runtime,
            "frames": self.frame_count,
            "frames_s": self.elapsed_s,
            "seeds": self.seed_count,
            "seeds_per_s": self.seeds_per_s,
            "accepted": self.accepted_count,
            "rejected": self.rejected_count,
            "held_by_duty_limit": self.duty_limited_count,
            "reasons": self.reason_counts,
            "labels": self.label_counts,
            "belt_speed_mm_s": self.belt_speed_mm_s,
            "expected_good_loss": self.expected_good_loss,
            "expected_off_type_removal": self.expected_off_type_removal,
            "correction": self.correction.to_json(),
            "lateral_uncertainty_mm": self.lateral_uncertainty_mm,
            "arrival_uncertainty_ms": self.arrival_uncertainty_ms,
            "feed_mismatch": self.feed_mismatch,
            **(self.bins.to_json() if self.bins else {}),
        }


@dataclass(frozen=True, slots=True)
class MachineSummary:
    """A machine's state, alarms and totals since its process started."""

    station: str
    state: str
    alarm_titles: list[str]
    disposition_counts: dict[str, int]
    uninspected_s: float

    def to_json(self) -> dict[str, object]:
        """Return the keys that `--json` writes."""
        return {
            "station": self.station,
            "state": self.state,
            "alarms": self.alarm_titles,
            "fates": self.disposition_counts,
            "blind_s": self.uninspected_s,
        }


@dataclass(frozen=True, slots=True)
class BeltRunResult:
    """The result of a live belt run."""

    sorting: SortResult
    machine: MachineSummary
    first_frame_monotonic_s: float | None
    dropped_frame_count: int
    latency_ms: dict[str, float]  # from exposure to scheduled pulse, by percentile
    fired_pulse_count: int
    late_pulse_count: int

    def to_json(self) -> dict[str, object]:
        """Return the keys that `seedline run --json` writes for a belt."""
        return {
            **self.sorting.to_json(),
            **self.machine.to_json(),
            "first_frame_monotonic_s": self.first_frame_monotonic_s,
            "frames_dropped": self.dropped_frame_count,
            "latency_ms": self.latency_ms,
            "pulses_fired": self.fired_pulse_count,
            "pulses_late": self.late_pulse_count,
        }


@dataclass(frozen=True, slots=True)
class SensorSummary:
    """One tray sensor's measurement counts and latency."""

    measurement_count: int
    invalid_count: int
    verdict_latency_ms: dict[str, float]  # from the end of the exposure, by percentile

    def to_json(self) -> dict[str, object]:
        """Return the keys that `--json` writes."""
        return {
            "measurements": self.measurement_count,
            "spoilt": self.invalid_count,
            "verdict_ms": self.verdict_latency_ms,
        }


@dataclass(frozen=True, slots=True)
class TrayRunResult:
    """The result of a tray station's run."""

    machine: MachineSummary
    runtime: str
    elapsed_s: float
    seed_count: int
    seeds_per_s: float
    accepted_count: int
    rejected_count: int
    reason_counts: dict[str, int]
    empty_pocket_count: int
    step_count: int
    sensors: dict[str, SensorSummary]
    expected_good_loss: float
    expected_off_type_removal: float | None
    bins: BinStatistics | None  # only on the simulator

    def to_json(self) -> dict[str, object]:
        """Return the keys that `seedline run --json` writes for a tray station."""
        return {
            **self.machine.to_json(),
            "runtime": self.runtime,
            "seconds": self.elapsed_s,
            "seeds": self.seed_count,
            "seeds_per_s": self.seeds_per_s,
            "accepted": self.accepted_count,
            "rejected": self.rejected_count,
            "reasons": self.reason_counts,
            "empty_pockets": self.empty_pocket_count,
            "steps": self.step_count,
            "sensors": {name: sensor.to_json() for name, sensor in self.sensors.items()},
            "expected_good_loss": self.expected_good_loss,
            "expected_off_type_removal": self.expected_off_type_removal,
            **(self.bins.to_json() if self.bins else {}),
        }


def summarize_sorting(sorter: Sorter, statistics: RunStatistics, bins: BinStatistics | None = None) -> SortResult:
    """Return the result of the frames that `sorter` has processed so far."""
    thresholds = sorter.loaded_recipe.thresholds
    return SortResult(
        runtime=sorter.loaded_recipe.runtime.name,
        frame_count=statistics.frame_count,
        elapsed_s=statistics.elapsed_s,
        seed_count=statistics.seed_count,
        seeds_per_s=round(statistics.seed_count / max(statistics.elapsed_s, _MIN_ELAPSED_S), 1),
        accepted_count=statistics.accepted_count,
        rejected_count=statistics.seed_count - statistics.accepted_count,
        duty_limited_count=statistics.duty_limited_count if sorter.valves else 0,
        reason_counts=dict(statistics.reason_counts.copy()),
        label_counts=dict(statistics.label_counts.copy()),
        belt_speed_mm_s=round(sorter.state.tracker.speed_mm_s, 1),
        expected_good_loss=thresholds.expected_loss,
        expected_off_type_removal=thresholds.expected_removal
        and thresholds.expected_removal - sorter.estimate_removal_drop(),
        correction=sorter.correction,
        lateral_uncertainty_mm=round(sorter.state.tracker.lateral_uncertainty_mm, 3),
        arrival_uncertainty_ms=round(sorter.state.tracker.arrival_uncertainty_ms, 3),
        feed_mismatch=statistics.feed_mismatch,
        bins=bins,
    )


def summarize_machine(machine: "Machine") -> MachineSummary:
    """Return the state and totals that both kinds of station have."""
    totals = machine.lot_recorder.process_totals
    return MachineSummary(
        station=machine.profile.STATION,
        state=machine.supervisor_state.state.name.capitalize(),
        alarm_titles=[alarm.title for alarm in machine.alarms],
        disposition_counts={disposition: totals[disposition] for disposition in DISPOSITIONS},
        uninspected_s=totals["blind_s"],
    )


def summarize_bins(accept_bin: Counter[str], reject_bin: Counter[str], good_labels: Collection[str]) -> BinStatistics:
    """Compute purity and error rates from the true labels of the seeds in each bin."""
    good_accepted = sum(accept_bin[label] for label in good_labels)
    good_rejected = sum(reject_bin[label] for label in good_labels)
    good_count = good_accepted + good_rejected
    total_count = accept_bin.total() + reject_bin.total()
    off_type_count = total_count - good_count
    return BinStatistics(
        accept_bin=dict(accept_bin),
        reject_bin=dict(reject_bin),
        purity_in=good_count / total_count if total_count else None,
        purity_out=good_accepted / accept_bin.total() if accept_bin else None,
        good_loss=good_rejected / good_count if good_count else None,
        off_type_removal=(reject_bin.total() - good_rejected) / off_type_count if off_type_count else None,
    )


def summarize_belt_run(machine: "BeltMachine") -> BeltRunResult:
    """Return the result of a belt machine's run so far."""
    bins = None
    if simulation := machine.devices.simulation:
        world = simulation.world
        bins = summarize_bins(
            Counter(dict(world.accept_bin)), Counter(dict(world.reject_bin)), world.feeder.config.good_labels
        )
    return BeltRunResult(
        sorting=summarize_sorting(machine.sorter, machine.statistics, bins),
        machine=summarize_machine(machine),
        first_frame_monotonic_s=machine.camera_monitor.first_exposed_s,
        dropped_frame_count=machine.camera_monitor.dropped_frame_count,
        latency_ms=machine.statistics.latency.summarize_ms(),
        fired_pulse_count=machine.devices.ejector.fired_count,
        late_pulse_count=machine.devices.ejector.missed_count,
    )


def summarize_tray_run(machine: "TrayMachine") -> TrayRunResult:
    """Return the result of a tray station's run so far."""
    reason_counts = machine.accounting.reason_counts.copy()
    seed_count = reason_counts.total()
    world = machine.devices.world
    return TrayRunResult(
        machine=summarize_machine(machine),
        runtime=machine.criteria.runtime,
        elapsed_s=machine.operating_time_s,
        seed_count=seed_count,
        seeds_per_s=round(seed_count / max(machine.operating_time_s, _MIN_ELAPSED_S), 2),
        accepted_count=reason_counts["good"],
        rejected_count=seed_count - reason_counts["good"],
        reason_counts=dict(reason_counts),
        empty_pocket_count=machine.accounting.empty_pocket_count,
        step_count=machine.carrier.step_count,
        sensors={
            name: SensorSummary(sensor.group_count, sensor.invalid_measurement_count, sensor.latency.summarize_ms())
            for name, sensor in machine.sensor_controllers.items()
        },
        expected_good_loss=machine.criteria.expected_loss,
        expected_off_type_removal=machine.criteria.expected_removal,
        bins=_summarize_tray_bins(world, machine.sensor_controllers.keys()) if world else None,
    )


def _summarize_tray_bins(world: "TrayWorld", sensor_names: Collection[str]) -> BinStatistics:
    """Count a seed as an off-type only for a defect that one of `sensor_names` can detect."""

    def count_true_labels(counts: Counter[tuple[bool, bool]]) -> Counter[str]:
        label_counts = Counter[str]()
        for (is_viable, is_undamaged), count in counts.copy().items():
            if not is_viable and "speckle" in sensor_names:
                label_counts["dead"] += count
            elif not is_undamaged and "ultrasound" in sensor_names:
                label_counts["damaged"] += count
            else:
                label_counts["good"] += count
        return label_counts

    return summarize_bins(count_true_labels(world.accept_bin), count_true_labels(world.reject_bin), {"good"})
