"""The switching accuracy of the valve drivers over loopback, while the vision pipeline is busy.

The simulated device timestamps each edge, so the errors include the driver, the socket and the server.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from rich.table import Table

from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import run_loop
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.state_machine import PackMlState
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.host.latency import LatencyHistogram
from seedline.tools.bench.results import ValveDriverTiming
from seedline.tools.config_files import override_settings, use_temporary_records
from seedline.tools.output.terminal import build_table

_SEEDS_PER_S = 1000
_EXTRA_PULSES_PER_S = 2000
_CLOCK_DRIFT_PPM = 100
_LINK_JITTER_MS = 2
_EXTRA_VALVE_COUNT = 16  # outside the belt, for the extra pulses
_MAX_EDGE_ERROR_S = 0.004  # a pulse with a larger error counts as lost


def benchmark_valve_drivers(
    profile: BeltProfile, recipe: Recipe, duration_s: float, warn: Callable[[str], None]
) -> dict[str, ValveDriverTiming]:
    """Run the simulated machine for `duration_s` with each driver, and return the results by driver name."""
    profile = override_settings(profile, "simulation", seconds=duration_s, seeds_per_s=_SEEDS_PER_S)
    timed_profile = override_settings(
        profile, "ejector", emulated_driver="modbus-timed", valves=profile.ejector.valves + _EXTRA_VALVE_COUNT
    )
    timed_profile = override_settings(
        timed_profile, "simulation", clock_drift_ppm=_CLOCK_DRIFT_PPM, link_jitter_ms=_LINK_JITTER_MS
    )
    return {
        "modbus-coils": _time_driver(profile, recipe, 0, warn),
        "modbus-timed": _time_driver(timed_profile, recipe, _EXTRA_PULSES_PER_S, warn),
    }


def render_valve_table(timings: dict[str, ValveDriverTiming]) -> Table:
    """Return a table with one row per driver."""
    rows = (
        (
            driver,
            f"{timing.pulses_per_s:,}",
            timing.lost_pulse_count,
            *(f"{error_ms:.3f}" for error_ms in timing.edge_error_ms.values()),
        )
        for driver, timing in timings.items()
    )
    table = build_table(
        (f"Valves, at {_SEEDS_PER_S:,} seeds/s", "pulses/s", "lost", "error p50 ms", "p99", "worst"), rows
    )
    table.caption = (
        f"The timed controller is simulated, with {_CLOCK_DRIFT_PPM} ppm of drift "
        f"and {_LINK_JITTER_MS} ms of link jitter each way. Its error is that of the clock sync."
    )
    return table


def _time_driver(
    profile: BeltProfile, recipe: Recipe, extra_pulses_per_s: float, warn: Callable[[str], None]
) -> ValveDriverTiming:
    clock = MonotonicClock()
    commanded = list[Pulse]()
    edges_s: defaultdict[tuple[int, bool], list[float]] = defaultdict(list)
    with (
        use_temporary_records(profile) as scratch_profile,
        open_belt_machine(scratch_profile, recipe, clock, warn) as machine,
    ):
        ejector = machine.devices.ejector
        simulation = machine.devices.simulation
        handler = RequestHandler(machine, warn)
        assert simulation
        simulation.world.on_edge = lambda valve, is_open, time_s: edges_s[valve, is_open].append(time_s)
        schedule_pulses = ejector.schedule_pulses
        next_index = 0

        def schedule_with_extra_pulses(pulses: Sequence[Pulse]) -> None:
            nonlocal next_index
            end_index = round((clock.get_time_s() + 0.06) * extra_pulses_per_s)
            indices = (
                range(next_index or end_index, end_index)
                if machine.supervisor_state.state is PackMlState.EXECUTE
                else ()
            )
            next_index = end_index
            last_valve = profile.ejector.valves - 1
            pulses = [
                *pulses,
                *(
                    Pulse(
                        last_valve - index % _EXTRA_VALVE_COUNT,
                        index / extra_pulses_per_s,
                        index / extra_pulses_per_s + 0.002,
                    )
                    for index in indices
                ),
            ]
            commanded.extend(pulses)
            schedule_pulses(pulses)

        ejector.schedule_pulses = schedule_with_extra_pulses  # type: ignore[method-assign]
        handler.handle_request(MachineRequest(MachineAction.START, None, "bench"))
        run_loop(machine, None, handler, lambda: False)
    return _compare_edges(commanded, edges_s)


def _compare_edges(commanded: list[Pulse], edges_s: defaultdict[tuple[int, bool], list[float]]) -> ValveDriverTiming:
    """Compare the `commanded` pulses, with overlaps merged, with the device's edge times by (valve, is_open)."""
    schedule = PulseSchedule()
    merged = list[Pulse]()
    errors = LatencyHistogram()
    lost_count = 0
    for index, pulse in enumerate(commanded):
        schedule.add_pulse(pulse)
        if index % 200 == 0:
            merged += schedule.pop_ended_pulses(pulse.open_s - 1)
    for valve, open_s, close_s in merged + schedule.pop_ended_pulses(math.inf):
        errors_s = [
            _compute_nearest_distance_s(edges_s[valve, is_open], time_s)
            for is_open, time_s in ((True, open_s), (False, close_s))
        ]
        if errors_s[0] > _MAX_EDGE_ERROR_S:
            lost_count += 1
        for error_s in errors_s:
            errors.add_sample(min(error_s, _MAX_EDGE_ERROR_S))
    span_s = max(pulse.open_s for pulse in commanded) - min(pulse.open_s for pulse in commanded) if commanded else 0
    return ValveDriverTiming(
        pulse_count=len(commanded),
        pulses_per_s=round(len(commanded) / (span_s or 1)),
        lost_pulse_count=lost_count,
        edge_error_ms=errors.summarize_ms(),
    )


def _compute_nearest_distance_s(sorted_times_s: list[float], time_s: float) -> float:
    index = bisect.bisect(sorted_times_s, time_s)
    return min(
        (abs(neighbour_s - time_s) for neighbour_s in sorted_times_s[max(index - 1, 0) : index + 1]), default=math.inf
    )
