"""Background polling of the computer's temperature."""

import threading
import weakref
from collections import deque

from seedline.hardware.host import telemetry

_POLL_INTERVAL_S = 2.0


class TemperatureMonitor:
    """Reads the thermal zones in its own thread, because a read can block for longer than a frame period.

    The thread holds no reference to the monitor, and exits when the monitor is garbage-collected.
    """

    def __init__(self) -> None:
        self._latest_reading_c = deque[float | None]([None], maxlen=1)
        stop_event = threading.Event()
        arguments = self._latest_reading_c, stop_event
        threading.Thread(target=_poll_temperature, args=arguments, name="temperature", daemon=True).start()
        weakref.finalize(self, stop_event.set)

    @property
    def temperature_c(self) -> float | None:
        """The temperature of the hottest zone, or None if there is no reading."""
        return self._latest_reading_c[-1]


def _poll_temperature(latest_reading_c: deque[float | None], stop_event: threading.Event) -> None:
    while not stop_event.is_set():
        latest_reading_c.append(telemetry.read_max_temperature_c())
        stop_event.wait(_POLL_INTERVAL_S)
