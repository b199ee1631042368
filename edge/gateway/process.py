"""The gateway process, which hosts all network servers, and the pipe between it and the sorter's loop.

The sorter publishes messages by topic and replies to requests. On the pipe, a published message is
`(topic, content)`, a request is `(request_id, request)` and a reply is `(request_id, reply)`.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import select
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from seedline.edge.gateway.messages import STATUS_TOPIC, MachineReply, MachineRequest, MachineStatus
from seedline.hardware.errors import DeviceError
from seedline.hardware.host.scheduling import configure_child_process

_STARTUP_TIMEOUT_S = 60.0


class GatewayClient:
    """The servers' end of the pipe: the latest message of each topic, and a way to send requests."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._pending_replies: dict[int, asyncio.Future[MachineReply]] = {}
        self._request_ids = itertools.count()
        self.latest_messages: dict[str, Any] = {}
        self.last_received_s = time.monotonic()
        self.closed = asyncio.Event()

    @property
    def status(self) -> MachineStatus | None:
        """The latest status, or None while the machine is closed."""
        return self.latest_messages.get(STATUS_TOPIC)

    async def send_request(self, request: MachineRequest) -> MachineReply:
        """Send `request` to the sorter and wait for its reply."""
        request_id = next(self._request_ids)
        reply = asyncio.Future[MachineReply]()
        self._pending_replies[request_id] = reply
        self._pipe.send((request_id, request))
        return await reply

    def receive_message(self) -> None:
        """Read one published message or reply from the pipe. Set `closed` if the sorter has closed its end."""
        try:
            topic, content = self._pipe.recv()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
            self.closed.set()
            return
        if isinstance(topic, str):
            self.latest_messages[topic] = content
            self.last_received_s = time.monotonic()
        elif not (reply := self._pending_replies.pop(topic)).cancelled():
            reply.set_result(content)


ServerStarter = Callable[[GatewayClient], Awaitable[object]]
"""Starts a server and returns it, or raises DeviceError. It is pickled into the gateway process."""


class GatewayProcess:
    """The sorter's handle on the gateway process. Only `wait_until_ready` and `close` block."""

    def __init__(self, server_starters: Sequence[ServerStarter]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_run_gateway, args=(child_pipe, server_starters), daemon=True)
        self.process.start()
        child_pipe.close()
        self._replies: deque[tuple[int, MachineReply]] = deque()
        self._pending_messages: dict[str, object] = {}
        self._wake_event = threading.Event()
        self._is_open = True
        self._sender_thread = threading.Thread(target=self._run_sender, name="gateway-sender", daemon=True)
        self._sender_thread.start()

    def wait_until_ready(self) -> None:
        """Block until every server is listening. Raise DeviceError if one fails to start."""
        try:
            error_message = (
                self._pipe.recv() if self._pipe.poll(_STARTUP_TIMEOUT_S) else "The gateway process did not start."
            )
        except EOFError:
            error_message = "The gateway process did not start."
        if error_message:
            raise DeviceError(error_message)

    def publish_message(self, topic: str, content: object) -> None:
        """Queue `content` for `topic`, replacing any unsent message of that topic."""
        self._pending_messages[topic] = content
        self._wake_event.set()

    def poll_request(self) -> tuple[int, MachineRequest] | None:
        """Return the next request with its ID, or None if there is none."""
        if self._is_open and select.select([self._pipe], [], [], 0)[0]:
            try:
                request: tuple[int, MachineRequest] = self._pipe.recv()
            except (EOFError, OSError):  # sorting continues without the gateway
                self._is_open = False
            else:
                return request
        return None

    def send_reply(self, request_id: int, reply: MachineReply) -> None:
        """Queue the reply to the request with `request_id`."""
        self._replies.append((request_id, reply))
        self._wake_event.set()

    def close(self) -> None:
        """Stop the gateway process, and kill it if it does not exit within a second."""
        self._is_open = False
        self._wake_event.set()
        self._sender_thread.join(1)
        self._pipe.close()
        self.process.join(1)
        self.process.kill()

    def _run_sender(self) -> None:
        with contextlib.suppress(OSError):
            while self._is_open and self._wake_event.wait():
                self._wake_event.clear()
                replies = [self._replies.popleft() for _ in range(len(self._replies))]
                while self._pending_messages:  # before the replies, so that a client sees its request's effect
                    self._pipe.send(self._pending_messages.popitem())
                for reply in replies:
                    self._pipe.send(reply)


def _run_gateway(pipe: Connection, server_starters: Sequence[ServerStarter]) -> None:
    async def run_servers() -> None:
        gateway = GatewayClient(pipe)
        try:
            servers = [await start_server(gateway) for start_server in server_starters]
        except DeviceError as error:
            pipe.send(str(error))
            return
        pipe.send(None)
        asyncio.get_running_loop().add_reader(pipe.fileno(), gateway.receive_message)
        await gateway.closed.wait()
        await asyncio.sleep(0.05)  # lets the last replies reach their clients
        del servers

    configure_child_process()
    os.nice(5)
    with contextlib.suppress(ConnectionError):
        asyncio.new_event_loop().run_until_complete(run_servers())
    os._exit(0)
