"""Laser switching, settling and retries around a sensor's measurement."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from seedline.edge.settings.tray_sensors import SensorSettings
from seedline.edge.tray.sensors.base import InvalidMeasurementError, MeasurementFailure, SensorProbe
from seedline.hardware.clock import Clock
from seedline.hardware.tray_io import LaserTask, TaskStatus, TrayIO, TrayTask

T = TypeVar("T")
_TASK_POLL_INTERVAL_S = 0.005
_SETTLE_POLL_INTERVAL_S = 0.02


def run_task(io: TrayIO, clock: Clock, task: TrayTask) -> Generator[None, None, TaskStatus]:
    """Submit `task` and return its status once that is no longer `IN_PROGRESS`.

    The caller must poll `io` at each yield.
    """
    io.submit_task(task)
    yield
    while io.task_status is TaskStatus.IN_PROGRESS:
        clock.sleep_until(clock.get_time_s() + _TASK_POLL_INTERVAL_S)
        yield
    return io.task_status


@dataclass(frozen=True, slots=True)
class LaserController:
    """Runs the measurements of one sensor and switches its laser. The caller must poll `io` at each yield."""

    io: TrayIO
    clock: Clock
    sensor_name: str

    def measure_with_retries(
        self,
        probe: SensorProbe[T],
        settings: SensorSettings,
        pocket_mask: Sequence[bool],
        on_invalid: Callable[[str], None],
    ) -> Generator[None, None, tuple[Sequence[T | MeasurementFailure], float]]:
        """Wait `settings.settle_s` and measure, repeating both up to `settings.retries` times if that is invalid.

        `on_invalid` receives the cause of each invalid attempt. The result is that of `run_measurement`. If no
        attempt is valid, every entry is `UNMEASURED`.
        """
        clock = self.clock
        for _ in range(1 + settings.retries):
            settled_s = clock.get_time_s() + settings.settle_s
            while clock.get_time_s() < settled_s:
                clock.sleep_until(min(clock.get_time_s() + _SETTLE_POLL_INTERVAL_S, settled_s))
                yield
            try:
                return (yield from self.run_measurement(probe.measure_pockets(pocket_mask)))
            except InvalidMeasurementError as error:
                on_invalid(str(error))
        return [MeasurementFailure.UNMEASURED] * len(pocket_mask), clock.get_time_s()

    def run_measurement(self, measurement: Generator[bool, None, T]) -> Generator[None, None, tuple[T, float]]:
        """Run `measurement`, switching the laser to each state that it yields, and off on every exit path.

        Return its result and the time at which it last ran with the laser on.
        """
        is_on = False
        last_on_s = self.clock.get_time_s()
        with closing(measurement):
            try:
                while True:
                    requested_on = next(measurement)
                    if is_on:
                        last_on_s = self.clock.get_time_s()
                    yield
                    if is_on and self.io.task_status is not TaskStatus.LASER_ON:
                        raise InvalidMeasurementError(
                            f"The {self.sensor_name} laser was switched off because the sorter process stalled. "
                            "Stop other programs on this computer."
                        )
                    if requested_on != is_on:
                        is_on = requested_on
                        task = LaserTask(f"{self.sensor_name}_laser") if is_on else None
                        if (yield from run_task(self.io, self.clock, task)) is TaskStatus.INTERRUPTED:
                            raise InvalidMeasurementError(
                                f"The {self.sensor_name} laser could not be switched. Check the interlock."
                            )
            except StopIteration as stop:
                return stop.value, last_on_s
            finally:
                if is_on:
                    self.io.submit_task(None)
