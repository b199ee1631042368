"""TCP and serial byte transports. Each connects on first use, and again after it has been closed."""

import os
import socket
import struct
import termios
from dataclasses import dataclass
from typing import Protocol

import serial

_MIN_CONNECT_TIMEOUT_S = 0.5


class Transport(Protocol):
    """A byte stream to a device. Its methods raise `OSError` on failure, and `str()` gives the device's address."""

    @property
    def byte_time_s(self) -> float:
        """The transmission time of one byte on the serial part of the path, or 0 if there is none."""

    def send(self, message: bytes) -> None:
        """Connect if necessary, and send all of `message`."""

    def receive(self) -> bytes:
        """Wait for at least one byte, and return the bytes that are available."""

    def close(self) -> None:
        """Close the connection, if it is open."""


@dataclass(slots=True)
class TcpTransport:
    """A TCP connection to a device, or to a bridge to a serial line."""

    host: str
    port: int
    timeout_s: float
    byte_time_s: float = 0.0
    _socket: socket.socket | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def send(self, message: bytes) -> None:
        """Connect if necessary, and send all of `message`."""
        if self._socket is None:
            self._socket = socket.create_connection((self.host, self.port), max(self.timeout_s, _MIN_CONNECT_TIMEOUT_S))
            self._socket.settimeout(self.timeout_s)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # With a linger time of 0, `close` discards unsent data, which could otherwise open a valve much later.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.sendall(message)

    def receive(self) -> bytes:
        """Wait up to `timeout_s` for at least one byte."""
        if not (self._socket and (received := self._socket.recv(512))):
            raise ConnectionError("it closed the connection")
        return received

    def close(self) -> None:
        """Close the connection and discard unsent data."""
        if self._socket:
            self._socket.close()
            self._socket = None


@dataclass(slots=True)
class SerialTransport:
    """An exclusively opened serial port with 8 data bits."""

    device: str
    baud: int
    parity: str  # N, E or O
    stop_bits: int
    timeout_s: float
    _port: serial.Serial | None = None

    def __str__(self) -> str:
        return self.device

    @property
    def byte_time_s(self) -> float:
        """The transmission time of one byte, with its start, parity and stop bits."""
        parity_bits = 0 if self.parity == "N" else 1
        return (9 + parity_bits + self.stop_bits) / self.baud

    def send(self, message: bytes) -> None:
        """Open the port if necessary, discard unread input, and send all of `message`."""
        try:
            self._port = self._port or serial.Serial(
                self.device,
                self.baud,
                parity=self.parity,
                stopbits=self.stop_bits,
                timeout=self.timeout_s + 32 * self.byte_time_s,
                write_timeout=self.timeout_s,
                exclusive=True,
            )
            self._port.reset_input_buffer()  # a late reply must not be mistaken for the reply to this message
        except termios.error as error:
            raise OSError(*error.args) from None
        self._port.write(message)

    def receive(self) -> bytes:
        """Wait for at least one byte, or raise `TimeoutError`."""
        if not (self._port and (received := self._port.read(max(self._port.in_waiting, 1)))):
            raise TimeoutError("timed out")
        return received

    def close(self) -> None:
        """Close the port, if it is open."""
        if self._port:
            self._port.close()
            self._port = None


def describe_os_error(error: Exception) -> str:
    """Return the cause of `error` in lowercase, without its error number or file name."""
    error_number = getattr(error, "errno", None)
    if error_number and error_number > 0:
        return os.strerror(error_number).lower()
    return str(getattr(error, "strerror", None) or error).lower()
