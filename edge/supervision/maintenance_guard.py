"""Line I/O for work outside a lot, such as calibration and sample capture."""

from collections.abc import Callable

from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.output_refresher import OutputRefresher
from seedline.hardware.clock import Clock
from seedline.hardware.line_io import LineIO, LineOutputs


class MaintenanceGuard:
    """Polls the inputs, refreshes the outputs and latches the emergency stop while no `Machine` is running.

    The caller decides when to latch and how to stop. `persist_latch` must store the alarm on disk before it returns.
    """

    def __init__(self, io: LineIO | None, clock: Clock, persist_latch: Callable[[Alarm], None]) -> None:
        self._io = io
        self._clock = clock
        self._persist_latch = persist_latch
        self._refresher = OutputRefresher(io)
        self.is_latched = False

    @property
    def outputs(self) -> LineOutputs:
        """The outputs that were last written."""
        return self._refresher.outputs

    def write_outputs(self, outputs: LineOutputs) -> None:
        """Write `outputs` unconditionally."""
        self._refresher.write_outputs(outputs, self._clock.get_time_s())

    def refresh_outputs(self, outputs: LineOutputs | None = None) -> None:
        """Write `outputs`, by default the current ones, if they have changed or a refresh is due."""
        self._refresher.refresh_outputs(self.outputs if outputs is None else outputs, self._clock.get_time_s())

    def poll_inputs(self) -> bool:
        """Poll the inputs, and return whether the emergency stop was pressed before or after the poll."""
        if not self._io:
            return False
        was_released = self._io.inputs.emergency_stop_ok
        self._io.poll_inputs()
        return not (was_released and self._io.inputs.emergency_stop_ok)

    def latch_emergency_stop(self) -> None:
        """Persist the emergency stop, at most once. No output is changed."""
        if not self.is_latched:
            self.is_latched = True
            self._persist_latch(Alarm.EMERGENCY_STOP)
