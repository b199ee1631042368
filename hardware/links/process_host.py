"""Runs a `DriverLoop` in a separate real-time process, the link process.

There, the sorter's GIL and garbage collection cannot delay a valve edge. If the sorter is killed, the link process
sees the pipe close and turns the outputs off.
"""

import contextlib
import gc
import multiprocessing
import select
import signal
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError
from seedline.hardware.host.scheduling import LINK_PRIORITY, configure_child_process
from seedline.hardware.links.driver_loop import UNSAFE_OUTPUTS_WARNING, AnyLinkDriver, DriverLoop, DriverStatus

_MIN_STATUS_INTERVAL_S = 0.015
_MAX_STATUS_INTERVAL_S = 0.04
_MIN_IDLE_FOR_STATUS_S = 0.0005
_MAX_COUNTED_POLL_GAP_S = 0.05
_START_STOP_TIMEOUT_S = 30.0


class _CommandMessage(NamedTuple):
    """To the link process: a command for one driver."""

    driver_index: int
    command: object


class _StopMessage(NamedTuple):
    """To the link process: turn the outputs off and exit."""


class _StatusMessage(NamedTuple):
    """From the link process: the status of each driver."""

    statuses: list[DriverStatus[object]]


class _ExitMessage(NamedTuple):
    """From the link process: its last message."""

    failure: str | None


class ProcessHost:
    """A `DriverHost` that starts a link process.

    `drivers` are pickled into the process, so they must not be connected yet. `timeout_s` is their link's timeout.
    """

    def __init__(self, drivers: Sequence[AnyLinkDriver], timeout_s: float) -> None:
        self._drivers = drivers
        self._hang_timeout_s = 1 + 4 * timeout_s  # longer than a loop can spend waiting for its devices
        self._time_since_status_s = 0.0
        self._last_poll_s = MonotonicClock().get_time_s()
        self._unread: list[list[DriverStatus[object]]] = [[] for _ in drivers]
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_run_link_process, args=(child_pipe, drivers), daemon=True)
        self.process.start()
        child_pipe.close()
        self._is_running = True
        self._is_closing = False
        self._receive_message(_START_STOP_TIMEOUT_S)

    def send_command(self, driver_index: int, command: object) -> bool:
        """Queue `command` for the driver at `driver_index`. Return False if the pipe is full or closed."""
        if self._is_running and _is_writable(self._pipe):
            with contextlib.suppress(ConnectionError):  # `poll_status` reports the cause
                self._pipe.send(_CommandMessage(driver_index, command))
                return True
        return False

    def poll_status(self, driver_index: int) -> list[DriverStatus[object]]:
        """Return one driver's status updates since the last call. Raise `DeviceError` if the process ended or hung."""
        now_s = MonotonicClock().get_time_s()
        # The gap is capped, so that a stall of the whole computer does not count as a hang of the link process.
        self._time_since_status_s += min(now_s - self._last_poll_s, _MAX_COUNTED_POLL_GAP_S)
        self._last_poll_s = now_s
        if self._is_running and self._time_since_status_s > self._hang_timeout_s:
            self._receive_message(0)
        while self._is_running and select.select([self._pipe], [], [], 0)[0]:
            self._receive_message(0)
        statuses = self._unread[driver_index]
        self._unread[driver_index] = []
        return statuses

    def close(self) -> None:
        """Stop the process, which turns every output off. Raise `DeviceError` if a device does not confirm it."""
        self._is_closing = True
        if self._is_running:
            with contextlib.suppress(ConnectionError):
                self._pipe.send(_StopMessage())
        while self._is_running:
            self._receive_message(_START_STOP_TIMEOUT_S)

    def _receive_message(self, timeout_s: float) -> None:
        """Handle one message. If none arrives within `timeout_s`, kill the process and turn its outputs off."""
        message: _StatusMessage | _ExitMessage
        try:
            if not self._pipe.poll(timeout_s):
                raise TimeoutError
            message = self._pipe.recv()
        except (EOFError, OSError):
            self.process.kill()
            self.process.join()
            message = _ExitMessage(
                force_safe_state(self._drivers) or "The link process died or hung. Its outputs are off."
            )
        if isinstance(message, _StatusMessage):
            self._time_since_status_s = 0.0
            for unread, status in zip(self._unread, message.statuses, strict=True):
                unread.append(status)
            return
        self._is_running = False
        self._pipe.close()
        self.process.join()
        if message.failure or not self._is_closing:
            raise DeviceError(message.failure or "The link process was terminated. Its outputs are off.")


def force_safe_state(drivers: Sequence[AnyLinkDriver]) -> str | None:
    """Turn the outputs of `drivers` off from this process. Return an error message if that is not confirmed.

    The drivers run in a daemon thread, so that a plugin that blocks indefinitely cannot suppress the error.
    """
    results: list[str | None] = []

    def stop_drivers() -> None:
        try:
            results.append(DriverLoop(drivers, MonotonicClock()).stop_drivers())
        except Exception as error:  # it would otherwise end only this thread, and be reported as a timeout
            results.append(f"A driver failed with {error!r}. {UNSAFE_OUTPUTS_WARNING}")

    thread = threading.Thread(target=stop_drivers, name="safe-state", daemon=True)
    thread.start()
    thread.join(_START_STOP_TIMEOUT_S)
    if results:
        return results[0]
    return f"A driver did not confirm the safe state within {_START_STOP_TIMEOUT_S:g} s. {UNSAFE_OUTPUTS_WARNING}"


def _run_link_process(pipe: Connection, drivers: Sequence[AnyLinkDriver]) -> None:
    configure_child_process(LINK_PRIORITY)
    loop = DriverLoop(drivers, MonotonicClock())
    failure: str | None
    try:
        loop.start_drivers()
    except DeviceError as error:
        failure = str(error)
    else:
        try:
            with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                _service_until_stopped(pipe, loop)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            failure = loop.stop_drivers()
    with contextlib.suppress(ConnectionError):
        if not failure:
            pipe.send(_StatusMessage(loop.collect_statuses()))
        pipe.send(_ExitMessage(failure))


def _service_until_stopped(pipe: Connection, loop: DriverLoop) -> None:
    clock = MonotonicClock()
    gc.freeze()
    last_status_s = 0.0
    while True:
        next_due_s = loop.service_drivers()
        now_s = clock.get_time_s()
        is_idle = next_due_s > now_s + _MIN_IDLE_FOR_STATUS_S
        is_status_due = now_s > last_status_s + (_MIN_STATUS_INTERVAL_S if is_idle else _MAX_STATUS_INTERVAL_S)
        # A sorter that has stopped reading must not be able to block this process.
        if (is_status_due or loop.has_fault) and _is_writable(pipe):
            pipe.send(_StatusMessage(loop.collect_statuses()))
            last_status_s = now_s
        wait_s = min(max(next_due_s - clock.get_time_s(), 0), _MAX_STATUS_INTERVAL_S)
        while select.select([pipe], [], [], wait_s)[0]:
            message: _CommandMessage | _StopMessage = pipe.recv()
            if isinstance(message, _StopMessage):
                return
            loop.submit_command(message.driver_index, message.command)
            wait_s = 0


def _is_writable(pipe: Connection) -> bool:
    return bool(select.select([], [pipe], [], 0)[1])
