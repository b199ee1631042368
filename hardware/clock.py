"""The machine clock. Every point in time whose name ends in `_s` is on it, unless the name says otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


class Clock(Protocol):
    """A monotonic clock, either real or virtual."""

    def get_time_s(self) -> float:
        """Return the current machine time."""

    def sleep_until(self, time_s: float) -> None:
        """Block until the machine time is at least `time_s`."""

    def get_wall_time_s(self) -> float:
        """Return the Unix time. It can jump, so use it only for records."""


@dataclass(frozen=True)
class MonotonicClock:
    """The real monotonic clock, which is the same in every process on this computer."""

    def get_time_s(self) -> float:
        """Return `time.monotonic()`."""
        return time.monotonic()

    def sleep_until(self, time_s: float) -> None:
        """Block until the machine time is at least `time_s`."""
        time.sleep(max(time_s - time.monotonic(), 0))

    def get_wall_time_s(self) -> float:
        """Return the Unix time."""
        return time.time()  # noqa: TID251


class VirtualClock:
    """A clock that advances only in `sleep_until`, so that results do not depend on the computer's speed."""

    def __init__(self) -> None:
        self._now_s = 0.0
        self._background_tasks: list[Callable[[], float]] = []
        self._is_suspended = False
        self._epoch_s = MonotonicClock().get_wall_time_s()

    def get_time_s(self) -> float:
        """Return the virtual time, which starts at 0."""
        return self._now_s

    def sleep_until(self, time_s: float) -> None:
        """Advance to `time_s`, and run the background tasks at each time at which one of them is due."""
        while self._background_tasks and not self._is_suspended:
            with self.suspend_background_tasks():
                next_due_s = min(task() for task in self._background_tasks)
            if next_due_s >= time_s:
                break
            self._now_s = max(self._now_s, next_due_s + 1e-9)
        self._now_s = max(self._now_s, time_s)

    def get_wall_time_s(self) -> float:
        """Return the Unix time at which the clock was created, plus the virtual time."""
        return self._epoch_s + self._now_s

    def add_background_task(self, task: Callable[[], float]) -> None:
        """Register `task` to simulate another process. It does the work that is due, and returns its next due time."""
        self._background_tasks.append(task)

    @contextmanager
    def suspend_background_tasks(self) -> Iterator[None]:
        """Prevent background tasks from running during the block, even if the block sleeps."""
        was_suspended = self._is_suspended
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = was_suspended
