"""Simulated devices behind real sockets and pseudo-terminals, served by threads of the test process."""

import contextlib
import os
import select
import socket
import tempfile
import threading
import time
import tty
from pathlib import Path
from types import SimpleNamespace

from seedline.hardware.firmware.valve_controller import RtuPort
from seedline.hardware.sim.modbus_devices import (
    READ_INPUTS,
    READ_REGISTERS,
    WRITE_REGISTER,
    SimulatedCoilModule,
    SimulatedTimedController,
    handle_tcp_message,
)


def wait_until(condition, on_poll=lambda: None):
    """Call `on_poll` repeatedly until `condition()` is true, and fail after 90 seconds."""
    deadline_s = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline_s
        on_poll()
        time.sleep(0.003)


class OutputRecorder:
    """Records which outputs of a device are on, and every edge."""

    def __init__(self, on=()):
        self.on = set(on)
        self.edges = []

    def record_edge(self, output, on, time_s):
        if on != (output in self.on):
            self.on = self.on ^ {output}
            self.edges.append((output, on, time_s))

    def get_rise_times(self, output):
        return [time_s for index, on, time_s in self.edges if on and index == output]


class FakeIoModule(SimulatedCoilModule):
    """A module with coils, discrete inputs and one counter. It records register writes in `registers`."""

    def __init__(self, outputs):
        super().__init__(outputs.record_edge, set(outputs.on))
        self.inputs = set()
        self.registers = []
        self.count = 0

    def handle_request(self, request, time_s):
        function = request[0]
        address = int.from_bytes(request[1:3], "big")
        value = int.from_bytes(request[3:5], "big")
        if function == READ_INPUTS:
            return bytes([function, 1, sum(1 << bit for bit in range(value) if address + bit in self.inputs)])
        if function == READ_REGISTERS:
            return bytes([function, 2]) + (self.count % 0x10000).to_bytes(2, "big")
        if function == WRITE_REGISTER:
            self.registers.append((address, value))
        return super().handle_request(request, time_s)


def make_tcp_handler(device, get_time_s=time.monotonic):
    """Return a function that maps a Modbus TCP message to the reply of `device`."""
    return lambda message: handle_tcp_message(device, message, get_time_s())


def make_rtu_handler(device, get_time_s=time.monotonic):
    """Return a function that maps a Modbus RTU message to the reply of `device`, with the firmware's framing."""
    controller = SimpleNamespace(handle_request=lambda request: device.handle_request(request, get_time_s()))
    board = SimpleNamespace(read_ticks_us=lambda: 0)

    def handle_message(message):
        port = RtuPort(controller, board, unit=1, silence_us=1)
        return b"".join(port.receive_byte(byte) for byte in message)

    return handle_message


def make_relay_handler(outputs, get_time_s=time.monotonic):
    """Return a function that applies the messages of an LCUS relay board to `outputs`."""

    def handle_message(message):
        for offset in range(0, len(message), 4):
            start_byte, relay, state, checksum = message[offset : offset + 4]
            assert (start_byte, checksum) == (0xA0, (start_byte + relay + state) % 256)
            outputs.record_edge(relay - 1, bool(state), get_time_s())
        return b""

    return handle_message


class DeviceServer:
    """Replies to each message with `handle_message`, on a loopback TCP port and on a pseudo-terminal."""

    def __init__(self, handle_message, device=None):
        self.handle_message = handle_message
        self._device = device
        self._is_open = True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port = self._listener.getsockname()[1]
        # The link is removed on closing, because another test process may then get a terminal of the same name.
        self._link_directory = tempfile.TemporaryDirectory()
        self.terminal_path = f"{self._link_directory.name}/tty"
        Path(self.terminal_path).symlink_to(os.ttyname(self._slave))
        self._thread = threading.Thread(target=self._serve_connections, daemon=True)
        self._thread.start()

    def close(self):
        if self._is_open:
            self._is_open = False
            self._link_directory.cleanup()
            self._thread.join()

    def _serve_connections(self):
        descriptors = [self._master]
        while self._is_open:
            for descriptor in select.select([self._listener, *descriptors], [], [], 0.005)[0]:
                if descriptor is self._listener:
                    descriptors.append(self._listener.accept()[0].detach())
                    continue
                with contextlib.suppress(OSError):
                    if message := os.read(descriptor, 4096):
                        os.write(descriptor, self.handle_message(message))
                        continue
                descriptors.remove(descriptor)
                os.close(descriptor)
            if isinstance(self._device, SimulatedTimedController):
                self._device.run_until(time.monotonic())
        self._listener.close()
        for descriptor in (*descriptors, self._slave):
            os.close(descriptor)
