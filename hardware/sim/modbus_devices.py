"""Simulated Modbus devices, and an in-process transport through which the real drivers communicate with them."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from seedline.hardware.clock import Clock
from seedline.hardware.firmware.valve_controller import TICKS_PERIOD, Board, ValveController
from seedline.hardware.line_io import DiscreteInput, LineOutputs, Wiring
from seedline.hardware.sim.belt.world import FEEDER_PERMIT, BeltWorld

EdgeCallback = Callable[[int, bool, float], None]
"""Called with the index, the new state and the time whenever a simulated device sets an output."""

# Modbus function codes
READ_INPUTS = 2
READ_REGISTERS = 4
WRITE_REGISTER = 6
WRITE_COILS = 15

_COIL_NAMES = ("feeder", "belt", "diverter", "green", "amber", "red")
_INPUT_NAMES = ("emergency_stop_ok", "air_ok", "bin_full")
_WORKING_FEED_RATE = 1000
_MM_PER_COUNT = 0.1
_CHUTE_REGISTER = 1
_CHUTE_TRAVEL_S = 0.02
_MODULE_WATCHDOG_S = 0.1
_TICKS_BEFORE_WRAP = 1_500_000


class SimulatedModbusDevice(Protocol):
    """A simulated device that executes Modbus requests."""

    def handle_request(self, request: bytes, time_s: float) -> bytes:
        """Execute a request at `time_s` and return the reply. Both are without unit ID and checksum."""


def handle_tcp_message(device: SimulatedModbusDevice, message: bytes, time_s: float) -> bytes:
    """Pass a Modbus TCP `message` to `device`, and return the reply with its TCP header."""
    reply = device.handle_request(message[7:], time_s)
    return message[:4] + struct.pack(">HB", len(reply) + 1, message[6]) + reply


def parse_coil_write(request: bytes) -> list[tuple[int, bool]]:
    """Return the address and the state of each coil in a Write Multiple Coils request."""
    first_coil, coil_count = struct.unpack_from(">HH", request, 1)
    bits = int.from_bytes(request[6:], "little")
    return [(first_coil + index, bool(bits >> index & 1)) for index in range(coil_count)]


@dataclass(slots=True)
class SimulatedCoilModule:
    """An output module that reports each change of a coil to `on_edge`."""

    on_edge: EdgeCallback
    _active_coils: set[int] = field(default_factory=set)

    def handle_request(self, request: bytes, time_s: float) -> bytes:
        """Execute a coil write, and acknowledge any other request without effect."""
        if request[0] == WRITE_COILS:
            for coil, on in parse_coil_write(request):
                if on != (coil in self._active_coils):
                    self._active_coils ^= {coil}
                    self.on_edge(coil, on, time_s)
        return request[:5]


class SimulatedTimedController(Board):
    """The reference firmware on a simulated board whose loop takes no time.

    The board's clock has the relative `drift`, and wraps 1.5 s after a reset, so that every run includes a wrap.
    """

    def __init__(self, on_edge: EdgeCallback, valve_count: int, time_s: float, drift: float) -> None:
        self._on_edge = on_edge
        self._valve_count = valve_count
        self._ticks_per_s = 1e6 * (1 + drift)
        self.reset_board(time_s)

    def reset_board(self, time_s: float) -> None:
        """Restart the firmware and its clock at `time_s`, as after a power failure."""
        self._clock_origin_s = time_s - (TICKS_PERIOD - _TICKS_BEFORE_WRAP) / self._ticks_per_s
        self._time_s = time_s
        self.firmware = ValveController(self, self._valve_count)

    def read_ticks_us(self) -> int:
        """Return the board's clock at the current simulation time."""
        return int((self._time_s - self._clock_origin_s) * self._ticks_per_s) % TICKS_PERIOD

    def set_valve(self, valve: int, on: bool) -> None:
        """Report a valve output to the edge callback."""
        self._on_edge(valve, on, self._time_s)

    def set_feeder_permit(self, on: bool) -> None:
        """Report the feeder permit to the edge callback, with the index `FEEDER_PERMIT`."""
        self._on_edge(FEEDER_PERMIT, on, self._time_s)

    def run_until(self, time_s: float) -> None:
        """Run the firmware through all of its events up to `time_s`."""
        while (wait_us := self.firmware.update_outputs()) >= 0:
            next_event_s = self._time_s + (wait_us + 0.01) / self._ticks_per_s
            if next_event_s > time_s:
                break
            self._time_s = next_event_s
        self._time_s = max(self._time_s, time_s)

    def handle_request(self, request: bytes, time_s: float) -> bytes:
        """Run the firmware up to `time_s`, and return its reply to `request`."""
        self.run_until(time_s)
        return self.firmware.handle_request(request)


class SimulatedLineModule:
    """The line I/O module of a simulated belt. Like a real one, it turns its outputs off when its watchdog expires."""

    def __init__(self, world: BeltWorld, *, diverter: bool, encoder: bool, chute: bool) -> None:
        self._world = world
        self._last_request_s = 0.0
        self.wiring = Wiring(
            coils={name: coil for coil, name in enumerate(_COIL_NAMES) if diverter or name != "diverter"},
            switches={name: DiscreteInput(address) for address, name in enumerate(_INPUT_NAMES)},
            feed_rate=(0, _WORKING_FEED_RATE),
            encoder=(0, _MM_PER_COUNT) if encoder else None,
            chute=(_CHUTE_REGISTER, 1.25 * _CHUTE_TRAVEL_S) if chute else None,
        )

    def run_until(self, time_s: float) -> None:
        """Turn the outputs off if the link is disconnected and the watchdog has expired by `time_s`."""
        expiry_s = self._last_request_s + _MODULE_WATCHDOG_S
        if self._world.faults.io_link_disconnected and time_s > expiry_s:
            self._world.set_outputs(LineOutputs(), expiry_s)

    def handle_request(self, request: bytes, time_s: float) -> bytes:
        """Read inputs from the simulated belt, or set its outputs, and return the reply."""
        world = self._world
        function = request[0]
        self._last_request_s = time_s
        if function == READ_INPUTS:
            levels = (not world.faults.emergency_stop, not world.faults.air_low, world.faults.bin_full)
            return bytes([function, 1, sum(1 << address for address, level in enumerate(levels) if level)])
        if function == READ_REGISTERS and request[2] == _CHUTE_REGISTER:
            world.bin_arrived_seeds(time_s - _CHUTE_TRAVEL_S)
            return struct.pack(">BBH", function, 2, world.chute_count % 0x10000)
        if function == READ_REGISTERS:
            travel_mm = world.travel_mm + (time_s - (world.time_s or time_s)) * world.speed_mm_s
            return struct.pack(">BBH", function, 2, int(travel_mm / _MM_PER_COUNT) % 0x10000)
        if function == WRITE_REGISTER:
            feed_rate = int.from_bytes(request[3:5], "big") / _WORKING_FEED_RATE
            world.set_outputs(world.outputs._replace(feed_rate=feed_rate), time_s)
        if function == WRITE_COILS:
            states = {_COIL_NAMES[coil]: on for coil, on in parse_coil_write(request)}
            world.set_outputs(world.outputs._replace(**states), time_s)
        return request[:5]


@dataclass(slots=True)
class InProcessTransport:
    """A `Transport` that carries Modbus TCP to a simulated device in this process, without a socket."""

    device: SimulatedModbusDevice
    clock: Clock
    timeout_s: float
    is_disconnected: Callable[[], bool]
    sample_delay_s: Callable[[], float] = lambda: 0.0  # returns the delay of one request or one reply
    byte_time_s: float = 0.0
    _reply: bytes = b""

    def __str__(self) -> str:
        return "(simulated)"

    def send(self, message: bytes) -> None:
        """Deliver `message` to the device, unless the link is disconnected."""
        self._simulate_delay()
        if self.is_disconnected():
            self._reply = b""
        else:
            self._reply = handle_tcp_message(self.device, message, self.clock.get_time_s())

    def receive(self) -> bytes:
        """Return the device's reply. If there is none, sleep for `timeout_s` and raise `TimeoutError`."""
        reply = self._reply
        self._reply = b""
        if not reply:
            self.clock.sleep_until(self.clock.get_time_s() + self.timeout_s)
            raise TimeoutError("timed out")
        self._simulate_delay()
        return reply

    def close(self) -> None:
        """Discard an unread reply."""
        self._reply = b""

    def _simulate_delay(self) -> None:
        if delay_s := self.sample_delay_s():
            self.clock.sleep_until(self.clock.get_time_s() + delay_s)
