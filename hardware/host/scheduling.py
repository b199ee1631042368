"""Real-time scheduling priorities, and the signal handling of child processes."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

LOOP_PRIORITY = 40
LINK_PRIORITY = 80
SIMULATED_DEVICE_PRIORITY = 85


@contextlib.contextmanager
def use_real_time_priority(priority: int, *, enabled: bool = True) -> Iterator[None]:
    """Run the calling thread at the real-time `priority` during the block, if the system permits it.

    The other threads of the process get `priority - 1`, because one that is preempted while it holds the GIL would
    stall the calling thread. Nothing changes if the calling thread already has a real-time priority.
    """
    should_change = enabled and not has_real_time_priority()
    if should_change:
        for thread in threading.enumerate():
            thread_priority = priority if thread is threading.current_thread() else priority - 1
            _set_scheduler(os.SCHED_RR, thread_priority, thread.native_id)
    try:
        yield
    finally:
        if should_change:
            for thread in threading.enumerate():
                _set_scheduler(os.SCHED_OTHER, 0, thread.native_id)


def has_real_time_priority() -> bool:
    """Return whether the calling thread has a real-time scheduling policy."""
    return os.sched_getscheduler(0) in (os.SCHED_RR, os.SCHED_FIFO)


def configure_child_process(priority: int | None = None) -> None:
    """Ignore the terminal's signals, which only the parent process handles, and set the real-time `priority`."""
    for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_IGN)
    if priority:
        _set_scheduler(os.SCHED_FIFO, priority)


def _set_scheduler(policy: int, priority: int, thread_id: int | None = None) -> None:
    with contextlib.suppress(PermissionError, ProcessLookupError):
        os.sched_setscheduler(thread_id or 0, policy, os.sched_param(priority))
