"""The physics of the simulated line: a feeder, a belt, a bar of air valves, a diverter and two bins."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedline.hardware.cameras.base import Image
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.line_io import LineOutputs
from seedline.hardware.sim.belt.feeder import FeedConfig, SimulatedFeeder, SimulatedSeed

FEEDER_PERMIT = -1  # the valve index of the output with which a timed controller enables the feeder
_MIN_EJECTION_AIR_S = 0.0005  # the air time that ejects a seed
_MAX_EDGE_DELAY_S = 0.2  # the longest delay with which a valve edge is reported to the world


@dataclass(frozen=True, slots=True)
class BeltLayout:
    """The true geometry and valve timing of the machine, which may differ from its profile."""

    width_mm: float
    speed_mm_s: float
    valve_count: int
    pitch_mm: float
    distance_mm: float
    response_s: float
    mm_per_px: float
    offset_mm: float = 0.0  # from the belt's side to nozzle 0's edge
    delays_s: Sequence[float] = ()  # of each nozzle, in addition to `response_s`
    wired_to: Mapping[int, int] = field(default_factory=dict)  # the output of each miswired lane

    def get_lane_index(self, x_mm: float) -> int:
        """Return the lane at `x_mm` from the side of the belt."""
        return int((x_mm - self.offset_mm) // self.pitch_mm)

    def get_air_delay_s(self, lane: int) -> float:
        """Return the time from a command to the air, for the valve of `lane`."""
        return self.response_s + (self.delays_s[lane] if self.delays_s else 0.0)


@dataclass(frozen=True, slots=True, eq=False)
class PrintedTarget:
    """A grayscale print that lies stationary under the center of the camera."""

    pixels: Image
    mm_per_px: float
    rotation_rad: float = 0.0


@dataclass(slots=True)
class BeltFaultInjection:
    """The faults of the simulated line. They can be changed at any time, to test the sorter's reaction."""

    camera_unplugged: bool = False
    camera_frozen: bool = False
    frame_loss_probability: float = 0.0
    light_level: float = 1.0
    window_dirt: float = 0.0  # the fraction of the light that dirt over one lane absorbs
    belt_speed_factor: float = 1.0
    feed_rate_factor: float = 1.0
    valve_link_disconnected: bool = False
    io_link_disconnected: bool = False
    air_low: bool = False
    bin_full: bool = False
    emergency_stop: bool = False
    defocus_px: float = 0.0
    dead_lanes: frozenset[int] = frozenset()  # their nozzles never open
    stuck_lanes: frozenset[int] = frozenset()  # their nozzles never close


class SeedArrival(NamedTuple):
    """A seed at the valve bar, and the conditions at that time. `seed.x_mm` is its position at the bar."""

    seed: SimulatedSeed
    time_s: float
    speed_mm_s: float
    is_diverted: bool
    has_air: bool


class BeltWorld:
    """The state of the simulated line, which all its devices share. The `on_...` attributes are event callbacks."""

    def __init__(self, layout: BeltLayout, feed: FeedConfig, rng: np.random.Generator, *, diverter: bool) -> None:
        self.layout = layout
        self._has_diverter = diverter
        self.feeder = SimulatedFeeder(feed, layout.width_mm, layout.mm_per_px, rng)
        self.faults = BeltFaultInjection()
        self.outputs = LineOutputs()
        self.time_s: float | None = None
        self.uptime_s = 0.0  # since the first call of `advance_time`
        self.travel_mm = 0.0
        self.seeds_on_belt: deque[SimulatedSeed] = deque()
        self.accept_bin: Counter[str] = Counter()
        self.reject_bin: Counter[str] = Counter()
        self.on_arrival: Callable[[SeedArrival], None] = lambda _: None
        self.on_edge: Callable[[int, bool, float], None] = lambda *_: None
        self.on_air_pulse: Callable[[int], None] = lambda _: None
        self.on_binned: Callable[[SeedArrival, bool], None] = lambda *_: None  # the flag is True for a reject
        self.printed_target: PrintedTarget | None = None
        self.chute_count = 0
        self._lanes_by_output = {output: lane for lane, output in layout.wired_to.items()}
        self._pending_arrivals: deque[SeedArrival] = deque()
        self._air_schedule = PulseSchedule()
        self.opened_s: dict[int, float] = {}  # when each currently open valve was opened
        self._is_feeder_enabled = True

    @property
    def speed_mm_s(self) -> float:
        """The current speed of the belt."""
        is_running = self.outputs.belt and not self.faults.emergency_stop
        return self.layout.speed_mm_s * self.faults.belt_speed_factor if is_running else 0.0

    @property
    def is_feeding(self) -> bool:
        """Whether the feeder is running."""
        return self.outputs.feeder and self._is_feeder_enabled and not self.faults.emergency_stop

    def set_outputs(self, outputs: LineOutputs, time_s: float) -> None:
        """Apply the line `outputs` from `time_s` on."""
        if outputs != self.outputs:
            self.advance_time(time_s)
            self.outputs = outputs

    def switch_valve(self, valve: int, on: bool, time_s: float) -> None:
        """Energize or release `valve` at `time_s`. Its air follows after the valve's delay."""
        if valve == FEEDER_PERMIT:
            self.advance_time(time_s)
            self._is_feeder_enabled = on
        elif on != (valve in self.opened_s):
            self.on_edge(valve, on, time_s)
            lane = self._lanes_by_output.get(valve, valve)
            if on:
                self.opened_s[valve] = time_s
                if lane not in self.faults.dead_lanes and not self.faults.air_low:
                    self.on_air_pulse(lane)
            else:
                delay_s = self.layout.get_air_delay_s(lane)
                self._air_schedule.add_pulse(Pulse(lane, self.opened_s.pop(valve) + delay_s, time_s + delay_s))

    def advance_time(self, time_s: float) -> None:
        """Move and feed the belt up to `time_s`, and put the seeds that have passed the valves into the bins."""
        elapsed_s = 0.0 if self.time_s is None else time_s - self.time_s
        if elapsed_s < 0:
            return
        if (moved_mm := elapsed_s * self.speed_mm_s) > 0:
            feeding_s = elapsed_s * self.outputs.feed_rate * self.faults.feed_rate_factor
            drop_fractions = self.feeder.sample_drop_times(feeding_s) if self.is_feeding and feeding_s else []
            for fraction in drop_fractions:
                if seed := self.feeder.place_seed(self.travel_mm + fraction * moved_mm, reversed(self.seeds_on_belt)):
                    self.seeds_on_belt.append(seed)
            self.travel_mm += moved_mm
            self._collect_arrivals(time_s)
        if self.time_s is not None and int(4 * time_s) != int(4 * self.time_s):
            self._air_schedule.pop_ended_pulses(self.time_s - 2 * _MAX_EDGE_DELAY_S)
        self.time_s = time_s
        self.uptime_s += elapsed_s
        self.bin_arrived_seeds(time_s - _MAX_EDGE_DELAY_S)

    def bin_arrived_seeds(self, before_s: float) -> None:
        """Put the seeds that passed the valves before `before_s` into the bins."""
        while self._pending_arrivals and self._pending_arrivals[0].time_s < before_s:
            arrival = self._pending_arrivals.popleft()
            is_rejected = arrival.is_diverted or (arrival.has_air and self._is_ejected(arrival))
            if is_rejected:
                self.reject_bin[arrival.seed.pose.label] += 1
                self.chute_count += 1
            else:
                self.accept_bin[arrival.seed.pose.label] += 1
            self.on_binned(arrival, is_rejected)

    def _collect_arrivals(self, time_s: float) -> None:
        distance_mm = self.layout.distance_mm
        not_arrived = []
        is_diverted = self._has_diverter and (not self.outputs.diverter or self.faults.emergency_stop)
        while (
            self.seeds_on_belt
            and (along_mm := self.seeds_on_belt[0].compute_along_mm(self.travel_mm)) > 0.9 * distance_mm
        ):
            seed = self.seeds_on_belt.popleft()  # a faster seed may have overtaken it
            if along_mm < distance_mm:
                not_arrived.append(seed)
                continue
            seed = seed.linearize_motion(distance_mm)
            speed_mm_s = self.speed_mm_s * seed.speed_factor
            arrival_s = time_s - (seed.compute_along_mm(self.travel_mm) - distance_mm) / speed_mm_s
            self._pending_arrivals.append(
                SeedArrival(seed, arrival_s, speed_mm_s, is_diverted, not self.faults.air_low)
            )
            self.on_arrival(self._pending_arrivals[-1])
        self.seeds_on_belt.extendleft(reversed(not_arrived))

    def _is_ejected(self, arrival: SeedArrival) -> bool:
        """Return whether the middle half of the seed received at least `_MIN_EJECTION_AIR_S` of air."""
        seed, time_s, speed_mm_s, *_ = arrival
        half_width_mm = seed.pose.across_mm / 4
        half_duration_s = max(seed.pose.along_mm / 4 / speed_mm_s, _MIN_EJECTION_AIR_S)
        layout = self.layout
        end_s = time_s + half_duration_s
        air_s = 0.0
        first_lane, last_lane = (layout.get_lane_index(seed.x_mm + sign * half_width_mm) for sign in (-1, 1))
        for lane in range(max(first_lane, 0), min(last_lane + 1, layout.valve_count)):
            if lane not in self.faults.dead_lanes:
                air_s += self._air_schedule.compute_open_time_s(lane, time_s - half_duration_s, end_s)
                opened_s = self.opened_s.get(layout.wired_to.get(lane, lane), end_s)
                air_s += min(max(end_s - opened_s - layout.get_air_delay_s(lane), 0), 2 * half_duration_s)
                if lane in self.faults.stuck_lanes:
                    air_s += _MIN_EJECTION_AIR_S
        return air_s >= _MIN_EJECTION_AIR_S
