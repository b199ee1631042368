"""`seedline soak`: a long run of a simulated machine that detects memory growth and rising latency."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import open_gateway, run_loop
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.hardware.clock import MonotonicClock, VirtualClock
from seedline.hardware.host.latency import LatencyHistogram
from seedline.tools.config_files import override_settings, use_temporary_records
from seedline.tools.output.terminal import build_key_value_table, catch_stop_signals, print_warning
from seedline.tools.runners.run_summary import BeltRunResult, summarize_belt_run

_WINDOW_COUNT = 20
_WARM_UP_WINDOW_COUNT = 4
_MEDIAN_WINDOW_COUNT = 5
_MAX_MEMORY_GROWTH = 0.01
_MAX_LATENCY_GROWTH = 0.25


class SoakTrend(NamedTuple):
    """The change from the first windows after warm-up to the last windows of a soak test."""

    memory_growth: float  # as a fraction
    early_p99_ms: float
    late_p99_ms: float


@dataclass(frozen=True, slots=True)
class SoakResult:
    """The measurements of a soak test, with one entry per window in `memory_mb` and `latency_ms`."""

    run: BeltRunResult
    duration_s: float  # on the machine's clock
    memory_mb: list[float]
    latency_ms: list[dict[str, float]]

    @property
    def trend(self) -> SoakTrend | None:
        """The change in memory and latency, or None if the test ended early."""
        if len(self.memory_mb) < _WINDOW_COUNT:
            return None
        early_mb, late_mb = _compute_end_medians(self.memory_mb)
        return SoakTrend(late_mb / early_mb - 1, *_compute_end_medians([window["p99"] for window in self.latency_ms]))

    @property
    def failures(self) -> list[str]:
        """The reasons why the test failed. The list is empty if it passed."""
        failures = []
        if sum(self.run.machine.disposition_counts.values()) != self.run.sorting.seed_count:
            failures.append("the accounts do not balance")
        if (trend := self.trend) is None:
            return [*failures, " ".join(["it ended early", *self.run.machine.alarm_titles])]
        if trend.memory_growth > _MAX_MEMORY_GROWTH:
            failures.append("memory grew")
        if trend.late_p99_ms > (1 + _MAX_LATENCY_GROWTH) * trend.early_p99_ms:
            failures.append("latency rose")
        return failures

    def to_json(self) -> dict[str, object]:
        """Return the object that `seedline soak --json` writes."""
        data = self.run.to_json()
        data |= {"seconds": self.duration_s, "memory_mb": self.memory_mb, "latency_ms": self.latency_ms}
        if trend := self.trend:
            data |= {"memory_growth": trend.memory_growth, "p99_ms": [trend.early_p99_ms, trend.late_p99_ms]}
        return data | {"failures": self.failures}


def run_soak_test(
    profile: BeltProfile, recipe: Recipe, seed_count: int, minutes: float | None, progress: Callable[[float], None]
) -> SoakResult:
    """Sort for `minutes` in real time or, if that is None, sort `seed_count` seeds in virtual time.

    In virtual time, latency is the CPU time of one tick.
    """
    if profile.camera.driver != "simulated":
        raise profile.make_error("camera.driver", "a soak runs on the simulator. Use `simulated`.")
    clock = MonotonicClock() if minutes else VirtualClock()
    memory_mb: list[float] = []
    latency_ms: list[dict[str, float]] = []
    with (
        use_temporary_records(override_settings(profile, "simulation", seconds=None)) as soak_profile,
        catch_stop_signals() as should_stop,
        open_belt_machine(soak_profile, recipe, clock, print_warning) as machine,
        open_gateway(soak_profile) as gateway,
    ):
        started_s = clock.get_time_s()
        tick_durations = LatencyHistogram()
        last_cpu_time_s = time.thread_time()

        def sample_and_check_end() -> bool:
            nonlocal tick_durations, last_cpu_time_s
            cpu_time_s = time.thread_time()
            tick_durations.add_sample(cpu_time_s - last_cpu_time_s)
            last_cpu_time_s = cpu_time_s
            if minutes:
                fraction_done = (clock.get_time_s() - started_s) / (60 * minutes)
            else:
                fraction_done = machine.statistics.seed_count / seed_count
            if fraction_done * _WINDOW_COUNT >= len(memory_mb) + 1:
                memory_mb.append(_measure_private_memory_mb())
                latency_ms.append((machine.statistics.latency if minutes else tick_durations).summarize_ms())
                tick_durations = LatencyHistogram()
                machine.statistics.latency = LatencyHistogram()
                progress(fraction_done)
            return fraction_done >= 1 or should_stop() or machine.supervisor_state.state in AT_REST_STATES

        handler = RequestHandler(machine, print_warning)
        handler.handle_request(MachineRequest(MachineAction.START, None, "soak"))
        run_loop(machine, gateway, handler, sample_and_check_end)
    return SoakResult(summarize_belt_run(machine), clock.get_time_s() - started_s, memory_mb, latency_ms)


def format_soak_result(result: SoakResult) -> Table:
    """Format `result` as a table for the terminal."""
    run = result.run
    rows = [
        ("Seeds", f"{run.sorting.seed_count:,} in {result.duration_s:,.0f} s of the machine's time"),
        ("Accounts", ", ".join(f"{count:,} {name}" for name, count in run.machine.disposition_counts.items())),
        ("Lost", f"{run.dropped_frame_count:,} frames, {run.late_pulse_count:,} pulses"),
    ]
    if trend := result.trend:
        rows += [
            ("Memory", f"{result.memory_mb[-1]:.0f} MB in all processes, {trend.memory_growth:+.2%} after warm-up"),
            ("Latency p99", f"{trend.early_p99_ms:.2f} ms after warm-up, {trend.late_p99_ms:.2f} ms at the end"),
        ]
    return build_key_value_table([*rows, ("Result", "; ".join(result.failures) or "passed")])


def _compute_end_medians(series: list[float]) -> tuple[float, float]:
    """Return the medians of the first windows after warm-up and of the last windows."""
    early = series[_WARM_UP_WINDOW_COUNT:][:_MEDIAN_WINDOW_COUNT]
    return statistics.median(early), statistics.median(series[-_MEDIAN_WINDOW_COUNT:])


def _measure_private_memory_mb() -> float:
    """Return the resident memory of this process and its children, without shared pages.

    The kernel can evict library pages at any time, which could hide a leak.
    """
    process_ids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    page_counts = (Path(f"/proc/{pid}/statm").read_text().split() for pid in process_ids)
    return (
        sum(int(resident) - int(shared) for _, resident, shared, *_ in page_counts) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )
