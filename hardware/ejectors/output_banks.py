"""The built-in `OutputBank` implementations: Modbus coils and USB relay boards."""

from collections.abc import Sequence, Set
from functools import partial

from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.links.modbus import ModbusDevice, find_address_ranges
from seedline.hardware.links.transports import Transport, describe_os_error

_RELAY_START_BYTE = 0xA0
_RELAY_MESSAGE_BYTES = 4


class CoilBank:
    """Valves on Modbus coils, where valve n is on `coils[n]`.

    Each write sets a whole range of consecutive coils, so simultaneous edges share one write.
    """

    def __init__(self, device: ModbusDevice, coils: Sequence[int], *, active_low: bool) -> None:
        self._device = device
        self._active_low = active_low
        valve_by_coil = {coil: valve for valve, coil in enumerate(coils)}
        self._ranges = [
            (addresses.start, [valve_by_coil[coil] for coil in addresses]) for addresses in find_address_ranges(coils)
        ]
        self._open_valves: Set[int] = frozenset()

    def reset_outputs(self) -> None:
        """Close every valve, and then apply the device's start-up writes."""
        self.close_all_valves()
        self._device.apply_startup_writes()

    def close_all_valves(self) -> None:
        """Close every valve, also on a module whose watchdog has expired."""
        self._open_valves = frozenset()
        for first_coil, valves in self._ranges:
            self._device.write_with_reconfigure(partial(self._write_range, first_coil, valves))

    def set_open_valves(self, open_valves: Set[int]) -> None:
        """Write the coil ranges in which a valve changes."""
        changed_valves = self._open_valves ^ open_valves
        self._open_valves = open_valves
        for first_coil, valves in self._ranges:
            if not changed_valves.isdisjoint(valves):
                self._write_range(first_coil, valves)

    def send_heartbeat(self) -> None:
        """Rewrite the next coil range in rotation, and feed the watchdog register."""
        self._ranges.append(self._ranges.pop(0))
        self._write_range(*self._ranges[0])
        self._device.feed_watchdog()

    def _write_range(self, first_coil: int, valves: Sequence[int]) -> None:
        self._device.write_coils(first_coil, [(valve in self._open_valves) != self._active_low for valve in valves])


class RelayBank:
    """Slow gates on an LCUS-type USB relay board, where valve n is on relay n + 1.

    The board never replies, so the only detectable failure is a disconnected port.
    """

    def __init__(self, transport: Transport, clock: Clock, relay_count: int, *, active_low: bool) -> None:
        self._transport = transport
        self._clock = clock
        self._relay_count = relay_count
        self._active_low = active_low
        self._open_valves: Set[int] = frozenset()
        self._heartbeat_valve = 0

    def reset_outputs(self) -> None:
        """Close every valve. The board has no configuration."""
        self.close_all_valves()

    def close_all_valves(self) -> None:
        """Close every valve."""
        self._open_valves = frozenset()
        for valve in range(self._relay_count):
            self._write_relay(valve)

    def set_open_valves(self, open_valves: Set[int]) -> None:
        """Write the relays that change."""
        changed_valves = self._open_valves ^ open_valves
        self._open_valves = open_valves
        for valve in sorted(changed_valves):
            self._write_relay(valve)

    def send_heartbeat(self) -> None:
        """Rewrite the next relay in rotation, which also corrects a message that the board missed."""
        self._heartbeat_valve = (self._heartbeat_valve + 1) % self._relay_count
        self._write_relay(self._heartbeat_valve)

    def _write_relay(self, valve: int) -> None:
        is_energized = (valve in self._open_valves) != self._active_low
        message = [_RELAY_START_BYTE, valve + 1, 1 if is_energized else 0]
        transmitted_s = self._clock.get_time_s() + _RELAY_MESSAGE_BYTES * self._transport.byte_time_s
        try:
            self._transport.send(bytes([*message, sum(message) % 256]))
        except OSError as error:
            self._transport.close()
            raise DeviceError(
                f"Relay board {self._transport} cannot be reached: {describe_os_error(error)}. "
                "Check its cable and ejector.device."
            ) from None
        self._clock.sleep_until(transmitted_s)  # otherwise messages would queue in the adapter and take effect late
