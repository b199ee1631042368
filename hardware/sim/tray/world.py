"""A simulated tray station: the hopper, carrier, gate, lasers and bins, and their Modbus I/O module."""

import heapq
import itertools
import math
import struct
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from seedline.hardware.clock import Clock
from seedline.hardware.line_io import DiscreteInput, Wiring
from seedline.hardware.sim.modbus_devices import READ_INPUTS, READ_REGISTERS, WRITE_COILS, parse_coil_write
from seedline.hardware.sim.tray.sensor_window import PocketContents, SensorFaultInjection, SimulatedTraySeed
from seedline.hardware.tray_io import STEP_COUNT_MODULUS

_COILS = ("feeder", "gate", "speckle_laser", "ultrasound_laser", "green", "amber", "red", "step")
_SWITCHES = ("emergency_stop_ok", "air_ok", "bin_full", "interlock_closed", "gate_at_reject")
STEP_COIL = _COILS.index("step")
WIRING = Wiring(
    coils={name: coil for coil, name in enumerate(_COILS) if coil != STEP_COIL},
    switches={name: DiscreteInput(address) for address, name in enumerate(_SWITCHES)},
    step_count=0,
)
_WATCHDOG_TIMEOUT_S = 0.1
_MAX_EDGE_HISTORY = 64


@dataclass(slots=True)
class SimulatedHopper:
    """Feeds random seeds into pockets."""

    rng: np.random.Generator
    dead_fraction: float
    damaged_fraction: float
    empty_fraction: float
    double_fraction: float
    seed_count: float = math.inf  # the number of seeds that it holds at the start
    duration_s: float = math.inf  # how long it feeds, from the first pocket
    fed_count: int = 0
    _first_feed_s: float = math.inf

    @property
    def is_empty(self) -> bool:
        """Whether all seeds have been fed."""
        return self.fed_count >= self.seed_count

    def fill_pocket(self, time_s: float) -> PocketContents:
        """Return the seeds that fall into the pocket that leaves the feeder at `time_s`."""
        self._first_feed_s = min(self._first_feed_s, time_s)
        if time_s > self._first_feed_s + self.duration_s:
            self.seed_count = self.fed_count
        random_value = self.rng.random()
        count = 0 if random_value < self.empty_fraction else 2 if random_value > 1 - self.double_fraction else 1
        return tuple(self._create_seed() for _ in range(count) if not self.is_empty)

    def _create_seed(self) -> SimulatedTraySeed:
        self.fed_count += 1
        damage = int(self.rng.integers(1, 4)) if self.rng.random() < self.damaged_fraction else 0
        return SimulatedTraySeed(int(self.rng.integers(1 << 31)), self.rng.random() >= self.dead_fraction, damage)


@dataclass(slots=True)
class TrayFaultInjection:
    """The faults to simulate on a tray station."""

    emergency_stop: bool = False
    air_low: bool = False
    bin_full: bool = False
    cover_open: bool = False  # affects only the interlock input, so that tests exercise the software interlock
    link_disconnected: bool = False
    carrier_jammed: bool = False
    overruns: int = 0  # the number of uncommanded steps that follow the next step
    gate_stuck: bool = False
    sensors: dict[str, SensorFaultInjection] = field(default_factory=dict)


class TrayWorld:
    """The physical state of a simulated tray station, controlled as a Modbus device.

    On each step, the feeder fills the pocket that leaves it, and the pocket that arrives at `gate_at` is discharged.
    """

    def __init__(
        self, clock: Clock, hopper: SimulatedHopper, gate_at: int, step_s: float, gate_s: float, fall_s: float
    ) -> None:
        self.clock = clock
        self.hopper = hopper
        self.faults = TrayFaultInjection()
        self._step_s = step_s
        self._gate_s = gate_s
        self._fall_s = fall_s
        self.pockets: deque[PocketContents] = deque([()] * (gate_at - 1))  # index 0 is position 1
        self.coils = dict.fromkeys(_COILS, False)
        self.edges: dict[str, deque[tuple[float, bool]]] = {name: deque(maxlen=_MAX_EDGE_HISTORY) for name in _COILS}
        self.step_count = 0
        self.is_moving = False
        self.gate_at_accept = False
        # Seed counts by (viable, undamaged).
        self.accept_bin = Counter[tuple[bool, bool]]()
        self.reject_bin = Counter[tuple[bool, bool]]()
        # Called with a discharged pocket's contents, and whether they fell into the accept bin.
        self.on_discharge: Callable[[PocketContents, bool], None] = lambda *_: None
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._event_numbers = itertools.count()
        self._last_request_s = clock.get_time_s()

    def handle_request(self, request: bytes, time_s: float) -> bytes:
        """Execute a Modbus `request` PDU at `time_s`, and return the response PDU."""
        self.process_due_events()
        self._last_request_s = time_s
        function = request[0]
        faults = self.faults
        if function == READ_INPUTS:
            levels = (  # in the order of _SWITCHES
                not faults.emergency_stop,
                not faults.air_low,
                faults.bin_full,
                not faults.cover_open,
                not self.gate_at_accept,
            )
            return bytes([function, 1, sum(1 << bit for bit, is_high in enumerate(levels) if is_high)])
        if function == READ_REGISTERS:
            return struct.pack(">BBH", function, 2, self.step_count % STEP_COUNT_MODULUS)
        if function == WRITE_COILS:
            for coil, on in parse_coil_write(request):
                self._set_coil(_COILS[coil], on, time_s)
        return request[:5]

    def process_due_events(self) -> None:
        """Advance the simulation to the current time.

        While the link is cut, the module's watchdog switches every coil off, as on a real module.
        """
        now_s = self.clock.get_time_s()
        if self.faults.link_disconnected and now_s > (timeout_s := self._last_request_s + _WATCHDOG_TIMEOUT_S):
            self._process_events_until(timeout_s)
            for name in _COILS:
                self._set_coil(name, False, timeout_s)
        self._process_events_until(now_s)

    def is_disconnected(self) -> bool:
        """Advance the simulation, and return whether the link is cut."""
        self.process_due_events()
        return self.faults.link_disconnected

    def _process_events_until(self, time_s: float) -> None:
        while self._events and self._events[0][0] <= time_s:
            event_s, _, handler = heapq.heappop(self._events)
            handler(event_s)

    def _schedule_event(self, time_s: float, handler: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._event_numbers), handler))

    def _set_coil(self, name: str, on: bool, time_s: float) -> None:
        if on != self.coils[name]:
            self.coils[name] = on
            self.edges[name].append((time_s, on))
            if name == "gate":
                self._schedule_event(time_s + self._gate_s, self._move_gate)
            if name == "step" and on:
                self._begin_step(time_s)

    def _move_gate(self, time_s: float) -> None:
        if self.faults.gate_stuck:
            self._schedule_event(time_s + _WATCHDOG_TIMEOUT_S, self._move_gate)
        else:
            self.gate_at_accept = self.coils["gate"]

    def _begin_step(self, time_s: float) -> None:
        if not (self.is_moving or self.faults.carrier_jammed or self.faults.emergency_stop):
            self.is_moving = True
            contents = self.hopper.fill_pocket(time_s) if self.coils["feeder"] else ()
            self._schedule_event(time_s + self._step_s, partial(self._complete_step, contents))

    def _complete_step(self, contents: PocketContents, time_s: float) -> None:
        self.is_moving = False
        self.step_count += 1
        self.pockets.appendleft(contents)
        self._schedule_event(time_s + self._fall_s, partial(self._discharge_pocket, self.pockets.pop()))
        if self.faults.overruns:
            self.faults.overruns -= 1
            self._begin_step(time_s)

    def _discharge_pocket(self, contents: PocketContents, _: float) -> None:
        counts = self.accept_bin if self.gate_at_accept else self.reject_bin
        counts.update((seed.viable, not seed.damage) for seed in contents)
        self.on_discharge(contents, self.gate_at_accept)


class TraySensorWindow:
    """The section of a `TrayWorld` under the sensor `sensor_name`."""

    def __init__(self, world: TrayWorld, sensor_name: str, first_position: int, pocket_count: int) -> None:
        self._world = world
        self._laser = f"{sensor_name}_laser"
        self._pocket_indices = range(first_position + pocket_count - 2, first_position - 2, -1)
        self.faults = world.faults.sensors.setdefault(sensor_name, SensorFaultInjection())

    def get_pockets(self) -> Sequence[PocketContents]:
        """Return the pockets in view, in the order of arrival at the gate."""
        self._world.process_due_events()
        return [self._world.pockets[index] for index in self._pocket_indices]

    def is_laser_on(self, time_s: float) -> bool:
        """Return the state of the sensor's laser coil at `time_s`."""
        self._world.process_due_events()
        return next((on for edge_s, on in reversed(self._world.edges[self._laser]) if edge_s <= time_s), False)
