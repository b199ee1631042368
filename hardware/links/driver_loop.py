"""The loop that services the drivers on one link and restarts each after a failure, and its in-thread host."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, Protocol, TypeVar, cast

from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.errors import DeviceError

UNSAFE_OUTPUTS_WARNING = "Its outputs may still be on: shut off air, feeder and lasers manually."
_RETRY_INTERVAL_S = 0.05
_STOP_TIMEOUT_S = 3.0

CommandT_contra = TypeVar("CommandT_contra", contravariant=True)
ReportT_co = TypeVar("ReportT_co", covariant=True)


class LinkDriver(Protocol[CommandT_contra, ReportT_co]):
    """The logic of one device, with its own command and report types.

    A method blocks only while the link carries a message, and raises `DeviceError` if the link fails.
    """

    def initialize_device(self) -> None:
        """Put the outputs in their safe state and prepare the device. It is called again after each failure."""

    def submit_command(self, command: CommandT_contra) -> None:
        """Accept `command` for later execution, without using the link."""

    def service_device(self, link_needed_s: float) -> float:
        """Do the work that is due, and return the next due time.

        A driver with higher priority needs the link at `link_needed_s`.
        """

    def discard_pending(self) -> None:
        """Discard every pending command, because it cannot be executed now and must not be executed late."""

    def enter_safe_state(self) -> None:
        """Turn every output off."""

    def build_report(self) -> ReportT_co:
        """Return the driver's state for the sorter."""


AnyLinkDriver = LinkDriver[Any, object]
"""One of the differently typed drivers on a link. `DriverChannel` restores the types for the sorter."""


class LoopCommand(Enum):
    """A command that the loop executes itself, for any driver."""

    CANCEL = auto()  # discard the driver's pending commands, and initialize its device again


@dataclass(frozen=True)
class DriverStatus(Generic[ReportT_co]):
    """One status update of a driver."""

    fault: str | None  # the current fault, or one that occurred since the previous status
    report: ReportT_co
    command_count: int  # the number of commands that the driver had received when it built the report


class DriverHost(Protocol):
    """Runs a `DriverLoop`. Only `close` blocks."""

    def send_command(self, driver_index: int, command: object) -> bool:
        """Queue `command` for the driver at `driver_index`. Return False if the queue is full."""

    def poll_status(self, driver_index: int) -> list[DriverStatus[object]]:
        """Return the status updates since the last call, oldest first. The first call returns at least one."""

    def close(self) -> None:
        """Turn every output off, and raise `DeviceError` if a device does not confirm it."""


class DriverChannel(Generic[CommandT_contra, ReportT_co]):
    """A typed connection to the driver at `driver_index` of `host`."""

    def __init__(self, host: DriverHost, driver_index: int) -> None:
        self.host = host
        self._driver_index = driver_index

    def send_command(self, command: CommandT_contra | LoopCommand) -> bool:
        """Queue `command` for the driver. Return False if the queue is full."""
        return self.host.send_command(self._driver_index, command)

    def poll_status(self) -> Sequence[DriverStatus[ReportT_co]]:
        """Return the driver's status updates since the last call, oldest first."""
        return cast("list[DriverStatus[ReportT_co]]", self.host.poll_status(self._driver_index))


def find_first_fault(statuses: Sequence[DriverStatus[object]]) -> str | None:
    """Return the earliest fault in `statuses`, or None if there is none."""
    return next((status.fault for status in statuses if status.fault), None)


class DriverLoop:
    """Services the drivers that share a link, in order of priority, and initializes each again after a failure."""

    def __init__(self, drivers: Sequence[AnyLinkDriver], clock: Clock) -> None:
        self._drivers = drivers
        self._clock = clock
        self._retry_times_s: dict[int, float] = {}  # by index, of the drivers that await initialization
        self._faults: dict[int, str] = {}
        self._command_counts = [0] * len(drivers)

    @property
    def has_fault(self) -> bool:
        """Whether any driver has a current or unreported fault."""
        return bool(self._faults)

    def start_drivers(self) -> None:
        """Initialize every device, and raise `DeviceError` at the first failure."""
        for driver in self._drivers:
            driver.initialize_device()

    def submit_command(self, driver_index: int, command: object) -> None:
        """Pass `command` to a driver. A driver that awaits initialization discards it immediately."""
        self._command_counts[driver_index] += 1
        if command is LoopCommand.CANCEL:
            self._retry_times_s.setdefault(driver_index, self._clock.get_time_s() - 1e-6)
        else:
            self._drivers[driver_index].submit_command(command)
        if driver_index in self._retry_times_s:
            self._drivers[driver_index].discard_pending()

    def service_drivers(self) -> float:
        """Service every driver once, and return the earliest time at which one is due again."""
        next_due_s = math.inf
        for index, driver in enumerate(self._drivers):
            try:
                if self._retry_times_s.get(index, math.inf) <= self._clock.get_time_s():
                    driver.initialize_device()
                    del self._retry_times_s[index]
                next_due_s = min(next_due_s, self._retry_times_s.get(index) or driver.service_device(next_due_s))
            except DeviceError as error:
                driver.discard_pending()
                # A valve may be open, so the first retry is immediate, unless the feeder's stop command needs the link.
                is_immediate = index not in self._retry_times_s and len(self._drivers) == 1
                self._retry_times_s[index] = self._clock.get_time_s() + (1e-6 if is_immediate else _RETRY_INTERVAL_S)
                self._faults[index] = str(error)
                return self._clock.get_time_s()  # return now, so that the fault is reported before the retry
        return next_due_s

    def collect_statuses(self) -> list[DriverStatus[object]]:
        """Return one status for each driver, and clear the faults of the drivers that have recovered."""
        statuses = [
            DriverStatus(self._faults.get(index), driver.build_report(), self._command_counts[index])
            for index, driver in enumerate(self._drivers)
        ]
        self._faults = {index: fault for index, fault in self._faults.items() if index in self._retry_times_s}
        return statuses

    def stop_drivers(self) -> str | None:
        """Repeat the safe state until every device confirms it. Return an error message if that times out."""
        deadline_s = self._clock.get_time_s() + _STOP_TIMEOUT_S
        unconfirmed = list(self._drivers)
        last_error = ""
        while unconfirmed and self._clock.get_time_s() < deadline_s:
            driver = unconfirmed.pop()
            driver.discard_pending()
            try:
                driver.enter_safe_state()
            except DeviceError as error:
                unconfirmed.insert(0, driver)
                last_error = str(error)
                self._clock.sleep_until(self._clock.get_time_s() + _RETRY_INTERVAL_S / 2)
        return f"{last_error} {UNSAFE_OUTPUTS_WARNING}" if unconfirmed else None


class InlineHost:
    """A `DriverHost` that runs the loop in the calling thread, for simulated devices and for virtual time."""

    def __init__(self, drivers: Sequence[AnyLinkDriver], clock: Clock) -> None:
        self._loop = DriverLoop(drivers, clock)
        self._suspend_tasks = (
            clock.suspend_background_tasks if isinstance(clock, VirtualClock) else contextlib.nullcontext
        )
        self._loop.start_drivers()
        self._unread: list[list[DriverStatus[object]]] = [[] for _ in drivers]
        self._is_closed = False
        if isinstance(clock, VirtualClock):
            clock.add_background_task(self._service_drivers)

    def send_command(self, driver_index: int, command: object) -> bool:
        """Pass `command` to the driver at `driver_index`, service the drivers, and return True."""
        self._loop.submit_command(driver_index, command)
        self._service_drivers()
        return True

    def poll_status(self, driver_index: int) -> list[DriverStatus[object]]:
        """Service the drivers, and return the status updates of one of them since the last call."""
        self._service_drivers()
        for unread, status in zip(self._unread, self._loop.collect_statuses(), strict=True):
            unread.append(status)
        statuses = self._unread[driver_index]
        self._unread[driver_index] = []
        return statuses

    def close(self) -> None:
        """Turn every output off, and raise `DeviceError` if a device does not confirm it."""
        if not self._is_closed:
            self._is_closed = True
            if failure := self._loop.stop_drivers():
                raise DeviceError(failure)

    def _service_drivers(self) -> float:
        with self._suspend_tasks():
            return math.inf if self._is_closed else self._loop.service_drivers()
