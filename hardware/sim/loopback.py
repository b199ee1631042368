"""Simulated valves behind a real Modbus TCP server on the loopback interface, in a separate process."""

import asyncio
import contextlib
import multiprocessing
import random
import select
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError
from seedline.hardware.host.scheduling import SIMULATED_DEVICE_PRIORITY, configure_child_process
from seedline.hardware.sim.modbus_devices import WRITE_COILS, EdgeCallback, SimulatedTimedController, handle_tcp_message

HOST = "127.0.0.1"


class LoopbackServer:
    """A process that runs `serve_coils` or `serve_timed_controller`, and reports when each valve edge occurred."""

    def __init__(self, serve: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=serve, args=(child_pipe, *arguments), daemon=True)
        self._process.start()
        child_pipe.close()
        try:
            self.port: int = self._pipe.recv()
        except EOFError:
            raise DeviceError(f"The simulated Modbus server could not listen on {HOST}.") from None

    def forward_edges(self, on_edge: EdgeCallback) -> None:
        """Call `on_edge` for each edge that the server has reported since the last call."""
        with contextlib.suppress(EOFError):  # the driver reports a server that has exited
            while select.select([self._pipe], [], [], 0)[0]:
                for edge in self._pipe.recv():
                    on_edge(*edge)

    def close(self) -> None:
        """Stop the server and wait for its process."""
        self._pipe.close()
        self._process.join()


class _EdgeBuffer:
    """Buffers edges while the pipe is full, so that a slow reader never blocks the server."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._edges: list[tuple[int, bool, float]] = []

    def add_edge(self, valve: int, on: bool, time_s: float) -> None:
        self._edges.append((valve, on, time_s))

    def send_edges(self) -> None:
        if self._edges and select.select([], [self._pipe], [], 0)[1]:
            with contextlib.suppress(ConnectionError):
                self._pipe.send(self._edges)
            self._edges = []


def serve_coils(pipe: Connection, valve_count: int) -> None:
    """Run a pymodbus server whose coils are the valves. Send its port through `pipe`, and return when that closes."""
    configure_child_process(SIMULATED_DEVICE_PRIORITY)  # a real module does not compete for the sorter's CPU
    clock = MonotonicClock()
    edge_buffer = _EdgeBuffer(pipe)
    states = [False] * valve_count

    def record_edges(is_sending: bool, request: Any) -> Any:
        if not is_sending and request.function_code == WRITE_COILS:
            now_s = clock.get_time_s()
            for valve, on in enumerate(request.bits[:valve_count]):
                if on != states[valve]:
                    states[valve] = on
                    edge_buffer.add_edge(valve, on, now_s)
            edge_buffer.send_edges()
        return request

    async def run_server() -> None:
        coils = [SimData(0, count=valve_count, values=False, datatype=DataType.BITS)]
        inputs = [SimData(0, values=False, datatype=DataType.BITS)]
        registers = [SimData(0, values=0, datatype=DataType.REGISTERS)]
        device = SimDevice(id=1, simdata=(coils, inputs, registers, registers))
        server = ModbusTcpServer(device, address=(HOST, 0), trace_pdu=record_edges)
        await server.serve_forever(background=True)
        listener: Any = server.transport
        pipe.send(listener.sockets[0].getsockname()[1])
        pipe_closed = asyncio.Event()
        asyncio.get_running_loop().add_reader(pipe.fileno(), pipe_closed.set)
        await pipe_closed.wait()
        await server.shutdown()

    asyncio.run(run_server())


def serve_timed_controller(pipe: Connection, valve_count: int, drift: float, jitter_s: float) -> None:
    """Run the reference firmware as `serve_coils` does. Each request and each reply is delayed by up to `jitter_s`."""
    configure_child_process(SIMULATED_DEVICE_PRIORITY)
    clock = MonotonicClock()
    edge_buffer = _EdgeBuffer(pipe)
    rng = random.Random(0)  # noqa: S311
    controller = SimulatedTimedController(edge_buffer.add_edge, valve_count, clock.get_time_s(), drift)
    with socket.create_server((HOST, 0)) as server:
        pipe.send(server.getsockname()[1])
        clients: list[Any] = []
        while pipe not in (readable := select.select(list[Any]([pipe, server, *clients]), [], [], 0.005)[0]):
            if server in readable:
                clients.append(server.accept()[0])
            for client in [client for client in clients if client in readable]:
                try:
                    header = client.recv(7, socket.MSG_WAITALL)
                    message = header + client.recv(header[5] - 1, socket.MSG_WAITALL)
                    clock.sleep_until(clock.get_time_s() + rng.uniform(0, jitter_s))
                    reply = handle_tcp_message(controller, message, clock.get_time_s())
                    clock.sleep_until(clock.get_time_s() + rng.uniform(0, jitter_s))
                    client.sendall(reply)
                except (ConnectionError, IndexError):
                    clients.remove(client)
                    client.close()
            controller.run_until(clock.get_time_s())
            edge_buffer.send_edges()
