"""A synchronous Modbus client without retries or threads, which matches each reply to its request.

pymodbus builds and parses every message. Its own client is not used, because it would add a thread switch to each
valve edge, and by default repeats a write that the device may already have executed.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pymodbus import FramerType
from pymodbus.client import ModbusTcpClient
from pymodbus.client.mixin import ModbusClientMixin
from pymodbus.exceptions import ModbusException

from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.links.transports import Transport, describe_os_error

logging.getLogger("pymodbus").setLevel(logging.CRITICAL)

_EXCEPTION_DESCRIPTIONS = {
    1: "it does not support this function",
    2: "it has no such address",
    3: "the value is not allowed",
    4: "it has failed, or its watchdog has expired",
    6: "it is busy",
}
_MAX_REPLY_BYTES = 600
_MIN_FRAME_GAP_S = 0.00175  # the fixed RTU frame gap above 19,200 baud


class ModbusExceptionResponseError(DeviceError):
    """The device replied with a Modbus exception code."""


class RoundTripBounds(NamedTuple):
    """The interval in which the device executed a request."""

    earliest_s: float
    latest_s: float


@dataclass
class ModbusBus:
    """A transport with Modbus TCP or RTU framing, which carries one request at a time."""

    transport: Transport
    clock: Clock
    rtu: bool
    _transaction_id: int = 0
    _frame_gap_end_s: float = 0.0

    @cached_property
    def _framer(self) -> Any:
        return ModbusTcpClient("", framer=FramerType.RTU if self.rtu else FramerType.SOCKET).framer

    def execute_request(self, request: Any) -> tuple[Any, RoundTripBounds]:
        """Send the pymodbus `request` once, and return its reply and the interval in which it was executed."""
        self._transaction_id = self._framer.next_transaction_id(self._transaction_id)
        request.transaction_id = self._transaction_id
        message = self._framer.buildFrame(request)
        byte_time_s = self.transport.byte_time_s
        if byte_time_s:
            self.clock.sleep_until(self._frame_gap_end_s)
        sent_s = self.clock.get_time_s()
        problem = "cannot be reached"
        try:
            self.transport.send(message)
            problem = "does not answer"
            reply, reply_bytes = self._receive_reply(request)
        except (OSError, UnicodeError, ModbusException) as error:
            self.transport.close()
            raise DeviceError(
                f"Modbus device {self.transport} {problem}: {describe_os_error(error)}. "
                "Check its power, its cable and its address."
            ) from None
        received_s = self.clock.get_time_s()
        frame_gap_s = max(3.5 * byte_time_s, _MIN_FRAME_GAP_S)
        # A bridge or a virtual port may reply faster than the baud rate allows, but requests are still paced by it.
        transmission_s = (len(message) + reply_bytes) * byte_time_s
        self._frame_gap_end_s = max(received_s, sent_s + transmission_s + frame_gap_s) + frame_gap_s
        if reply.isError():
            cause = _EXCEPTION_DESCRIPTIONS.get(reply.exception_code, f"exception {reply.exception_code}")
            raise ModbusExceptionResponseError(
                f"Modbus device {self.transport} refused function {request.function_code}: {cause}. Check the profile."
            )
        if received_s - sent_s < transmission_s:
            return reply, RoundTripBounds(sent_s, received_s)
        return reply, RoundTripBounds(sent_s + len(message) * byte_time_s, received_s - reply_bytes * byte_time_s)

    def _receive_reply(self, request: Any) -> tuple[Any, int]:
        """Return the reply to `request` and the number of bytes received. Replies to other requests are skipped."""
        buffer = b""
        byte_count = 0
        while byte_count < _MAX_REPLY_BYTES:
            chunk = self.transport.receive()
            buffer += chunk
            byte_count += len(chunk)
            consumed_bytes, reply = self._framer.handleFrame(buffer, request.dev_id, self._transaction_id)
            if reply is not None and reply.function_code & 0x7F == request.function_code:
                return reply, byte_count
            buffer = buffer[consumed_bytes:]
        raise ConnectionError("its reply is not Modbus")


@dataclass
class ModbusDevice(ModbusClientMixin[Any]):
    """One unit on a bus, with pymodbus's request methods such as `write_coils`. They raise `DeviceError` on failure."""

    bus: ModbusBus
    unit: int
    startup_writes: Sequence[tuple[int, int]] = ()  # register and value
    watchdog_register: int | None = None
    last_round_trip: RoundTripBounds = RoundTripBounds(0.0, 0.0)
    _watchdog_value: int = 0

    def execute(self, no_response_expected: bool, request: Any) -> Any:  # noqa: ARG002
        """Send `request` to this unit and return the reply. All of pymodbus's request methods call this."""
        request.dev_id = self.unit
        reply, self.last_round_trip = self.bus.execute_request(request)
        return reply

    def apply_startup_writes(self) -> None:
        """Write the registers in `startup_writes`."""
        for register, value in self.startup_writes:
            self.write_register(register, value)

    def write_with_reconfigure(self, write: Callable[[], None]) -> None:
        """Call `write`. If the device refuses it, apply the start-up writes and call it once more.

        A module whose watchdog has expired refuses writes until it is configured again.
        """
        try:
            write()
        except ModbusExceptionResponseError:
            self.apply_startup_writes()
            write()

    def feed_watchdog(self) -> None:
        """Write a new nonzero value to `watchdog_register`, if set. Most watchdogs are reset by any write instead."""
        if self.watchdog_register is not None:
            self._watchdog_value = self._watchdog_value % 0xFFFF + 1
            self.write_register(self.watchdog_register, self._watchdog_value)


def find_address_ranges(addresses: Iterable[int]) -> list[range]:
    """Return the fewest ranges that cover exactly `addresses`. Addresses between them may belong to other equipment."""
    groups = itertools.groupby(enumerate(sorted(set(addresses))), key=lambda pair: pair[1] - pair[0])
    return [range(pairs[0][1], pairs[-1][1] + 1) for pairs in (list(group) for _, group in groups)]
