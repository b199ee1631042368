"""The driver for a controller that times pulses itself. docs/timed-controller.md defines its registers."""

import heapq
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from seedline.hardware.clock import Clock
from seedline.hardware.ejectors.clock_sync import ClockSync
from seedline.hardware.ejectors.ejector import LinkTiming, Pulse, ValveReport
from seedline.hardware.errors import DeviceError
from seedline.hardware.firmware import valve_controller as protocol
from seedline.hardware.links.modbus import ModbusDevice

_MIN_SYNC_READINGS = 8
_MAX_SYNC_READINGS = 80
_SYNC_DURATION_S = 0.3
_SEND_HORIZON_S = 0.15  # pulses are sent at most this far ahead, so that they cannot fill the controller's queue
_MAX_PULSE_LENGTH_S = 0xFFFF * protocol.LENGTH_UNIT_US / 1e6


class _StatusRegisters(NamedTuple):
    identity: int
    valve_count: int
    state: int
    session: int
    clock_high: int
    clock_low: int
    sequence: int
    fired_count: int
    late_count: int
    refused_count: int


class ControllerTimedDriver:
    """A `ValveDriver` that sends pulses ahead of time, and confirms them from the controller's counters."""

    def __init__(self, device: ModbusDevice, clock: Clock, valve_count: int, watchdog_ms: int, max_on_ms: int) -> None:
        self._device = device
        self._clock = clock
        self._valve_count = valve_count
        self._watchdog_ms = watchdog_ms
        self._max_on_ms = max_on_ms
        self._heartbeat_interval_s = min(watchdog_ms / 1e3 / 5, 0.02)
        self._name = f"The valve controller at {device.bus.transport}"
        self._unsent: list[tuple[float, Pulse]] = []  # a heap, by opening time
        self._unconfirmed: list[tuple[float, Pulse]] = []  # a heap of pulses that the controller has not yet counted
        self._missed_pulses: list[Pulse] = []
        self._clock_sync = ClockSync()
        self._timing = LinkTiming()
        self._session = 0
        self._sequence = 0
        self._fired_count = 0
        self._last_fired_register = 0
        self._last_late_register = 0
        self._last_batch_s = 0.0

    def initialize_device(self) -> None:
        """Identify and disarm the controller, synchronize the clocks, and arm it with a new session."""
        self._clock_sync = ClockSync()  # the controller may have been reset
        status = self._read_status()
        if status.identity != protocol.IDENTITY or status.valve_count < self._valve_count:
            raise DeviceError(
                f"{self._name} is not a Seedline controller of {self._valve_count} valves. "
                "Check the address and ejector.valves."
            )
        self.enter_safe_state()
        self._device.apply_startup_writes()
        self._timing = self._measure_link_timing()
        self._session = (status.session + secrets.randbelow(0xFFFE)) % 0xFFFF + 1  # neither the last one nor zero
        self._sequence = 0
        self._last_fired_register = 0
        self._last_late_register = 0
        self._write_arm_block(self._session)
        self._last_batch_s = self._clock.get_time_s()

    def submit_command(self, command: Sequence[Pulse]) -> None:
        """Queue the pulses in `command`."""
        for pulse in command:
            heapq.heappush(self._unsent, (pulse.open_s, pulse))

    def service_device(self, link_needed_s: float) -> float:  # noqa: ARG002
        """Send one batch of the pulses within the horizon, or a heartbeat, and return the next due time."""
        now_s = self._clock.get_time_s()
        batch: list[Pulse] = []
        while self._unsent and self._unsent[0][0] < now_s + _SEND_HORIZON_S and len(batch) < protocol.MAX_BATCH_SIZE:
            entry = heapq.heappop(self._unsent)
            pulse = entry[1]
            if now_s > (pulse.open_s + pulse.close_s) / 2:
                self._missed_pulses.append(pulse)
            else:
                heapq.heappush(self._unconfirmed, entry)
                batch.append(pulse)
        if batch or now_s >= self._last_batch_s + self._heartbeat_interval_s:
            self._last_batch_s = now_s
            self._send_batch(batch)
            self._confirm_pulses(self._read_status())
        return now_s if len(batch) == protocol.MAX_BATCH_SIZE else self._last_batch_s + self._heartbeat_interval_s

    def discard_pending(self) -> None:
        """Count every unsent and unconfirmed pulse as missed."""
        self._missed_pulses += [pulse for _, pulse in self._unconfirmed + self._unsent]
        self._unconfirmed = []
        self._unsent = []

    def enter_safe_state(self) -> None:
        """Disarm the controller, which closes every valve and turns the feeder permit off."""
        self._write_arm_block(0)

    def build_report(self) -> ValveReport:
        """Return the driver's counters, and the pulses that were missed since the last report."""
        missed_pulses = self._missed_pulses
        self._missed_pulses = []
        pending_open_s = (open_s for open_s, _ in self._unconfirmed[:1] + self._unsent[:1])
        resolved_until_s = min([self._clock.get_time_s(), *pending_open_s])
        return ValveReport(self._timing, self._fired_count, missed_pulses, resolved_until_s)

    def _write_arm_block(self, session: int) -> None:
        self._device.write_registers(protocol.ARM_ADDRESS, [session, self._watchdog_ms, self._max_on_ms])

    def _send_batch(self, batch: Sequence[Pulse]) -> None:
        self._sequence = (self._sequence + 1) & 0xFFFF
        values = [self._session, self._sequence, len(batch)]
        for valve, open_s, close_s in batch:
            length = round(min(close_s - open_s, _MAX_PULSE_LENGTH_S) * 1e6 / protocol.LENGTH_UNIT_US)
            values += [valve, *divmod(self._clock_sync.to_ticks(open_s), 0x10000), length]
        self._device.write_registers(protocol.BATCH_ADDRESS, values)
        self._device.feed_watchdog()

    def _read_status(self) -> _StatusRegisters:
        words = self._device.read_holding_registers(protocol.STATUS_ADDRESS, count=protocol.STATUS_SIZE).registers
        if len(words) != protocol.STATUS_SIZE:
            raise DeviceError(
                f"{self._name} sent {len(words)} status registers, not {protocol.STATUS_SIZE}. Check its firmware."
            )
        status = _StatusRegisters(*words)
        self._clock_sync.add_reading(status.clock_high << 16 | status.clock_low, self._device.last_round_trip)
        return status

    def _confirm_pulses(self, status: _StatusRegisters) -> None:
        """Match the controller's counters to the sent pulses, which it processes in order of opening time."""
        if status.session != self._session:
            raise DeviceError(f"{self._name} was reset, or another host armed it. Check its power supply.")
        if status.state != protocol.ARMED:
            raise DeviceError(
                f"{self._name} received no batch for {self._watchdog_ms} ms (ejector.watchdog_ms), "
                "and closed its valves. The link or this computer stalled."
            )
        if status.refused_count or status.sequence != self._sequence:
            raise DeviceError(f"{self._name} did not accept all pulses. Lower the feed rate.")
        fired_count = (status.fired_count - self._last_fired_register) & 0xFFFF
        late_count = (status.late_count - self._last_late_register) & 0xFFFF
        self._last_fired_register = status.fired_count
        self._last_late_register = status.late_count
        processed_count = min(fired_count + late_count, len(self._unconfirmed))
        processed = [heapq.heappop(self._unconfirmed)[1] for _ in range(processed_count)]
        self._missed_pulses += processed[:late_count]  # the late pulses are those with the earliest opening times
        self._fired_count += fired_count

    def _measure_link_timing(self) -> LinkTiming:
        """Read the status repeatedly, which measures the round trip and synchronizes the clocks."""
        start_s = self._clock.get_time_s()
        round_trips_s: list[float] = []
        while len(round_trips_s) < _MAX_SYNC_READINGS and (
            len(round_trips_s) < _MIN_SYNC_READINGS or self._clock.get_time_s() < start_s + _SYNC_DURATION_S
        ):
            request_s = self._clock.get_time_s()
            self._read_status()
            round_trips_s.append(self._clock.get_time_s() - request_s)
        # A cycle is one batch and its status read. A pulse may wait for one cycle, and is then sent in the next.
        cycle_s = 2 * sorted(round_trips_s)[len(round_trips_s) * 9 // 10]
        if 2 * cycle_s > self._watchdog_ms / 1e3:
            raise DeviceError(
                f"{self._name} takes {1e3 * cycle_s:.0f} ms for a batch and its status, too slow for a watchdog of "
                f"{self._watchdog_ms} ms. Use a faster link, or raise ejector.watchdog_ms to {2500 * cycle_s:.0f}."
            )
        return LinkTiming(lead_time_s=2 * cycle_s, jitter_s=self._clock_sync.uncertainty_s)
