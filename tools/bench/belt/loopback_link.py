"""A simulated link to the valves: the profile's real driver, connected to a simulated device over loopback.

Real pulses are scheduled for their seed's arrival, so they do not show how soon a valve could open. A probe does: it is
a pulse for an extra valve that is due immediately, and the device reports when it opened.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from seedline.edge.devices.link_factory import build_valve_driver
from seedline.edge.settings.devices import (
    CoilEjectorSettings,
    EjectorSettings,
    PluginEjectorSettings,
    RelayEjectorSettings,
    SimulatedEjectorSettings,
    TimedEjectorSettings,
)
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.ejectors.ejector import Ejector, Pulse
from seedline.hardware.errors import DeviceError
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.links.process_host import ProcessHost
from seedline.hardware.links.transports import SerialTransport, TcpTransport
from seedline.hardware.sim import loopback

_PROBE_VALVE_COUNT = 64
_PROBE_PULSE_S = 0.3  # long, because a driver drops a pulse that is already half over
_PROBE_INTERVAL_FACTOR = 8  # times the link's lead time, so that probes do not saturate a slow link
_TIMEOUT_S = 2.0
_WATCHDOG_MS = 5000
_MAX_ON_MS = 650
_TCP_OVERHEAD_BYTES = 4  # of a Modbus TCP message, compared with RTU
_REPLY_AND_GAP_BYTES = 15
_RELAY_COMMAND_BYTES = 4


@dataclass
class DelayedTcpTransport(TcpTransport):
    """A TCP transport with a serial line's delay. It sends only after the delay, which is conservative."""

    byte_delay_s: float = 0.0
    message_delay_s: float = 0.0

    def send(self, message: bytes) -> None:
        """Wait for the transmission time of `message`, and then send it."""
        if delay_s := self.message_delay_s + (len(message) - _TCP_OVERHEAD_BYTES) * self.byte_delay_s:
            time.sleep(delay_s)
        super().send(message)


class LoopbackLink:
    """Sends pulses and latency probes to the simulated device."""

    def __init__(self, ejector: Ejector, server: loopback.LoopbackServer, valve_count: int, name: str) -> None:
        self.ejector = ejector
        self.name = name
        self._server = server
        self._valve_count = valve_count
        self._probe_valves = itertools.cycle(range(valve_count, valve_count + _PROBE_VALVE_COUNT))
        self._pending_probes: dict[int, Callable[[float], None]] = {}
        self._next_probe_s = 0.0
        self._last_open_s = 0.0

    def send_pulses(self, pulses: Sequence[Pulse], on_open: Callable[[float], None] | None) -> int:
        """Schedule the `pulses` that are not already late, and return their number.

        With `on_open`, a probe is added if one is due. `on_open` later receives the time at which it opened.
        """
        now_s = time.monotonic()
        on_time = [_advance_pulse(pulse, now_s) for pulse in pulses if pulse.open_s > now_s]
        self._last_open_s = max([self._last_open_s, *(pulse.open_s for pulse in on_time)])
        probes = []
        if on_open and now_s > self._next_probe_s:
            self._next_probe_s = now_s + max(
                1.1 * _PROBE_PULSE_S / _PROBE_VALVE_COUNT, _PROBE_INTERVAL_FACTOR * self.ejector.timing.lead_time_s
            )
            self._pending_probes[probe_valve := next(self._probe_valves)] = on_open
            probes.append(Pulse(probe_valve, now_s, now_s + _PROBE_PULSE_S))
        self.ejector.schedule_pulses(on_time + probes)
        return len(on_time)

    def poll_dropped_pulses(self) -> int:
        """Process completed probes, and return the number of pulses that the driver dropped since the last call."""
        self._server.forward_edges(self._handle_edge)
        missed = self.ejector.poll_missed_pulses()
        if self.ejector.fault:
            raise DeviceError(f"The simulated valve link failed. {self.ejector.fault}")
        for pulse in missed:
            self._handle_edge(pulse.valve, True, pulse.open_s + _PROBE_PULSE_S / 2)  # a lower bound for a dropped probe
        return sum(pulse.valve < self._valve_count for pulse in missed)

    def drain_pulses(self) -> int:
        """Wait until every pulse and probe has completed, and return the number of pulses dropped meanwhile."""
        end_s = max(time.monotonic(), self._last_open_s) + _TIMEOUT_S
        dropped_count = 0
        while (self._pending_probes or self.ejector.resolved_until_s <= self._last_open_s) and time.monotonic() < end_s:
            time.sleep(0.01)
            dropped_count += self.poll_dropped_pulses()
        return dropped_count

    def _handle_edge(self, valve: int, is_open: bool, time_s: float) -> None:
        if is_open and (on_open := self._pending_probes.pop(valve, None)):
            on_open(time_s)


@contextmanager
def open_loopback_link(valves: EjectorSettings, extra_delay_s: float) -> Iterator[LoopbackLink]:
    """Open a simulated link like the one in `valves`, with `extra_delay_s` added to each round trip.

    The profile's own address and port are never used.
    """
    driver = valves.emulated_driver if isinstance(valves, SimulatedEjectorSettings) else valves.driver
    if isinstance(valves, PluginEjectorSettings):
        driver = "modbus-coils"  # a plugin's device has no simulator
    keys = {
        "valves": valves.valves + _PROBE_VALVE_COUNT,
        "pitch_mm": 1,
        "distance_mm": 1,
        "min_pulse_ms": valves.min_pulse_ms,
    }
    settings: CoilEjectorSettings | TimedEjectorSettings
    if driver == "modbus-timed":
        settings = TimedEjectorSettings.model_construct(**keys, watchdog_ms=_WATCHDOG_MS, max_on_ms=_MAX_ON_MS)  # type: ignore[arg-type]
        server_arguments = (loopback.serve_timed_controller, settings.valves, 0.0, 0.0)
    else:
        settings = CoilEjectorSettings.model_construct(**keys)  # type: ignore[arg-type]
        server_arguments = (loopback.serve_coils, settings.valves)  # type: ignore[assignment]
    byte_s, message_s = _compute_serial_delays_s(valves, driver)
    name = f"{driver} on loopback" + (", slowed to its serial line" if byte_s or message_s else "")
    name += f", with {1e3 * extra_delay_s:g} ms added" if extra_delay_s else ""
    with closing(loopback.LoopbackServer(*server_arguments)) as server:
        transport = DelayedTcpTransport(
            loopback.HOST, server.port, _TIMEOUT_S, byte_delay_s=byte_s, message_delay_s=message_s + extra_delay_s
        )
        clock = MonotonicClock()
        device = ModbusDevice(ModbusBus(transport, clock, rtu=False), 1)
        with closing(ProcessHost([build_valve_driver(settings, device, clock)], _TIMEOUT_S)) as host:
            yield LoopbackLink(Ejector(host), server, valves.valves, name)


def _compute_serial_delays_s(valves: EjectorSettings, driver: str) -> tuple[float, float]:
    """Return the serial line's delay per request byte and per message. Both are 0 for TCP."""
    if (
        isinstance(valves, SimulatedEjectorSettings | PluginEjectorSettings)
        or getattr(valves, "transport", None) == "tcp"
    ):
        return 0.0, 0.0
    byte_s = SerialTransport("", valves.baud, valves.parity[0].upper(), valves.stop_bits, 0).byte_time_s
    if isinstance(valves, RelayEjectorSettings):
        return 0.0, _RELAY_COMMAND_BYTES * byte_s
    probe_bytes = _PROBE_VALVE_COUNT // 8 if driver == "modbus-coils" else 0
    return byte_s, (_REPLY_AND_GAP_BYTES - probe_bytes) * byte_s


def _advance_pulse(pulse: Pulse, now_s: float) -> Pulse:
    """Return `pulse` moved earlier by whole seconds, so that a run does not wait long for a slow belt."""
    shift_s = max(int(pulse.open_s - now_s - 0.5), 0)
    return Pulse(pulse.valve, pulse.open_s - shift_s, pulse.close_s - shift_s)
