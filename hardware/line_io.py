"""The machine's discrete I/O: feeder, belt, diverter, stack light and safety switches.

Every output is safe when it is off. The emergency stop is only read here, and must be hard-wired.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from seedline.hardware.clock import Clock
from seedline.hardware.links.driver_loop import DriverChannel, DriverHost, find_first_fault
from seedline.hardware.links.modbus import ModbusDevice, find_address_ranges

COMMAND_TIMEOUT_S = 1.0  # the outputs are turned off if the sorter sends no command for this long
_POLL_INTERVAL_S = 0.02
_ENCODER_WINDOW = 15  # readings over which the belt speed is computed


class LineOutputs(NamedTuple):
    """The requested state of every output. The defaults are the safe state.

    The field names are also the profile keys that give each output's coil.
    """

    feeder: bool = False
    belt: bool = False
    diverter: bool = False  # when powered, it routes seed into the accept bin
    green: bool = False
    amber: bool = False
    red: bool = False
    feed_rate: float = 1.0  # as a fraction of the feeder's working rate
    gate: bool = False  # of a tray station; when powered, it routes seed into the accept bin
    speckle_laser: bool = False
    ultrasound_laser: bool = False


class LineInputs(NamedTuple):
    """The state of every input. An input that is not wired has its default, which signals no fault.

    The names of the boolean fields are also the profile keys that give each input's address.
    """

    emergency_stop_ok: bool = True
    air_ok: bool = True
    bin_full: bool = False
    belt_mm_s: float | None = None
    chute_count: int = 0  # seeds that passed the reject chute's sensor, modulo 2**16
    interlock_closed: bool = True
    gate_at_reject: bool = True
    step_count: int = 0  # steps that a carrier completed, modulo 2**16

    def merge_earlier(self, earlier: "LineInputs") -> "LineInputs":
        """Return these inputs, with an emergency stop, open interlock or open gate in `earlier` retained."""
        return self._replace(
            emergency_stop_ok=self.emergency_stop_ok and earlier.emergency_stop_ok,
            interlock_closed=self.interlock_closed and earlier.interlock_closed,
            gate_at_reject=self.gate_at_reject and earlier.gate_at_reject,
        )


class DiscreteInput(NamedTuple):
    """The Modbus address and the polarity of one input."""

    address: int
    inverted: bool = False


@dataclass(frozen=True, slots=True)
class Wiring:
    """The Modbus addresses of an I/O module's signals. The keys are fields of `LineOutputs` and `LineInputs`."""

    coils: dict[str, int] = field(default_factory=dict)
    switches: dict[str, DiscreteInput] = field(default_factory=dict)
    feed_rate: tuple[int, int] | None = None  # a holding register, and its value at the working rate
    encoder: tuple[int, float] | None = None  # an input register that counts belt travel, and the mm per count
    chute: tuple[int, float] | None = None  # an input register that counts rejects, and their maximum travel time in s
    step_count: int | None = None  # an input register that counts the steps of a carrier


class LineIO:
    """The sorter's non-blocking interface to a `LineDriver`."""

    def __init__(self, host: DriverHost, driver_index: int, wiring: Wiring) -> None:
        self._channel: DriverChannel[LineOutputs, LineInputs] = DriverChannel(host, driver_index)
        self.wiring = wiring
        self.inputs = LineInputs()
        self.fault: str | None = None
        self.poll_inputs()

    def set_outputs(self, outputs: LineOutputs) -> None:
        """Request `outputs`. Repeat the call within `COMMAND_TIMEOUT_S`, or the outputs enter their safe state."""
        self._channel.send_command(outputs)

    def poll_inputs(self) -> None:
        """Update `inputs` and `fault` from the driver's reports since the last call."""
        if statuses := self._channel.poll_status():
            self.fault = find_first_fault(statuses)
            self._apply_reports([status.report for status in statuses])

    def _apply_reports(self, reports: list[LineInputs]) -> None:
        self.inputs = reduce(LineInputs.merge_earlier, reversed(reports))


class LineDriver:
    """A `LinkDriver` that polls the inputs and writes the outputs of a Modbus I/O module."""

    def __init__(self, device: ModbusDevice, clock: Clock, wiring: Wiring) -> None:
        self._device = device
        self._clock = clock
        self._wiring = wiring
        self._requested_outputs = LineOutputs()
        self._written_outputs = LineOutputs()
        self._inputs = LineInputs()
        self._unreported_inputs = LineInputs()
        self._last_command_s = 0.0
        self._last_poll_s = 0.0
        self._poll_duration_s = 0.0
        self._encoder_readings: deque[tuple[float, int]] = deque(maxlen=_ENCODER_WINDOW)

    def initialize_device(self) -> None:
        """Turn every output off, configure the module and read its inputs."""
        self.enter_safe_state()
        self._device.apply_startup_writes()
        self._encoder_readings.clear()
        self._poll_module()

    def submit_command(self, command: LineOutputs) -> None:
        """Request the outputs in `command`, for at most `COMMAND_TIMEOUT_S`."""
        self._requested_outputs = command
        self._last_command_s = self._clock.get_time_s()

    def service_device(self, link_needed_s: float) -> float:
        """Poll the module if that is due, or else write changed outputs. Return the next due time."""
        now_s = self._clock.get_time_s()
        if now_s > self._last_command_s + COMMAND_TIMEOUT_S:
            self.discard_pending()
        overdue_s = now_s - self._last_poll_s - _POLL_INTERVAL_S
        # Valves on the same link have priority, but they can postpone a poll by at most two intervals.
        if overdue_s >= 0 and (now_s + self._poll_duration_s < link_needed_s or overdue_s > 2 * _POLL_INTERVAL_S):
            self._poll_module()
        elif self._requested_outputs != self._written_outputs:
            self._write_outputs(self._requested_outputs)
        return max(self._last_poll_s + _POLL_INTERVAL_S, min(link_needed_s, now_s + 0.002))

    def discard_pending(self) -> None:
        """Replace the requested outputs with the safe state."""
        self._requested_outputs = LineOutputs()

    def enter_safe_state(self) -> None:
        """Turn every output off."""
        self._device.write_with_reconfigure(lambda: self._write_outputs(LineOutputs()))

    def build_report(self) -> LineInputs:
        """Return the latest inputs, including any safety switch that opened since the last report."""
        report = self._inputs.merge_earlier(self._unreported_inputs)
        self._unreported_inputs = LineInputs()
        return report

    def _poll_module(self) -> None:
        """Read the inputs and rewrite the outputs, which feeds a watchdog and restores a module that was reset."""
        self._last_poll_s = self._clock.get_time_s()
        wiring = self._wiring
        levels: dict[int, bool] = {}
        for addresses in find_address_ranges(switch.address for switch in wiring.switches.values()):
            bits = self._device.read_discrete_inputs(addresses.start, count=len(addresses)).bits
            levels.update(zip(addresses, bits, strict=False))
        switch_states = {name: levels[switch.address] != switch.inverted for name, switch in wiring.switches.items()}
        chute_count = self._read_counter(wiring.chute and wiring.chute[0])
        step_count = self._read_counter(wiring.step_count)
        self._inputs = LineInputs(
            **switch_states, belt_mm_s=self._read_belt_speed_mm_s(), chute_count=chute_count, step_count=step_count
        )
        self._unreported_inputs = self._inputs.merge_earlier(self._unreported_inputs)
        if not (self._inputs.interlock_closed and self._inputs.emergency_stop_ok):
            self._requested_outputs = self._requested_outputs._replace(speckle_laser=False, ultrasound_laser=False)
        self._write_outputs(self._requested_outputs)
        self._device.feed_watchdog()
        self._poll_duration_s = self._clock.get_time_s() - self._last_poll_s

    def _write_outputs(self, outputs: LineOutputs) -> None:
        levels = {coil: bool(getattr(outputs, name)) for name, coil in self._wiring.coils.items()}
        for addresses in find_address_ranges(levels):
            self._device.write_coils(addresses.start, [levels[address] for address in addresses])
        if self._wiring.feed_rate:
            register, working_value = self._wiring.feed_rate
            self._device.write_register(register, round(working_value * outputs.feed_rate) if outputs.feeder else 0)
        self._written_outputs = outputs

    def _read_counter(self, register: int | None) -> int:
        return 0 if register is None else int(self._device.read_input_registers(register).registers[0])

    def _read_belt_speed_mm_s(self) -> float | None:
        if not self._wiring.encoder:
            return None
        register, mm_per_count = self._wiring.encoder
        count = self._device.read_input_registers(register).registers[0]
        readings = self._encoder_readings
        if readings:  # unwrap the 16-bit register
            count = readings[-1][1] + (count - readings[-1][1] + 0x8000) % 0x10000 - 0x8000
        readings.append((math.fsum(self._device.last_round_trip) / 2, count))
        first_s, first_count = readings[0]
        last_s, last_count = readings[-1]
        return abs(last_count - first_count) * mm_per_count / (last_s - first_s) if last_s > first_s else None
