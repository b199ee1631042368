"""Periodic writes of the line outputs, which keep the I/O driver's watchdog from turning them off."""

import math

from seedline.hardware.line_io import LineIO, LineOutputs

OUTPUT_REFRESH_INTERVAL_S = 0.1


class OutputRefresher:
    """Writes outputs when they change, and repeats them every `OUTPUT_REFRESH_INTERVAL_S`.

    Without line I/O it only stores them.
    """

    def __init__(self, io: LineIO | None, last_write_s: float = -math.inf) -> None:
        self._io = io
        self._last_write_s = last_write_s
        self.outputs = LineOutputs()

    def write_outputs(self, outputs: LineOutputs, now_s: float) -> None:
        """Write `outputs` unconditionally."""
        self.outputs = outputs
        self._last_write_s = now_s
        if self._io:
            self._io.set_outputs(outputs)

    def refresh_outputs(self, outputs: LineOutputs, now_s: float) -> None:
        """Write `outputs` if they have changed or the refresh interval has elapsed."""
        if outputs != self.outputs or now_s > self._last_write_s + OUTPUT_REFRESH_INTERVAL_S:
            self.write_outputs(outputs, now_s)
