"""Access to a tray station's devices outside a lot, for calibration and sample capture."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.records import persistent_state
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.supervision.alarm_monitor import IoAlarmMonitor
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm, AlarmReaction
from seedline.edge.supervision.maintenance_guard import MaintenanceGuard
from seedline.edge.tray.devices import TrayDevices
from seedline.edge.tray.factory import open_tray_devices
from seedline.edge.tray.laser_control import LaserController
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineOutputs
from seedline.hardware.sim.tray.world import TrayWorld
from seedline.models.errors import WarningCallback

T = TypeVar("T")
_POLL_INTERVAL_S = 0.02


class TrayMaintenanceSession:
    """Runs steps and measurements without a lot. A fault ends the operation with `DeviceError`."""

    def __init__(self, devices: TrayDevices, guard: MaintenanceGuard) -> None:
        self._guard = guard
        self.devices = devices
        self._io_monitor = IoAlarmMonitor(devices.io)
        self.alarms: ActiveAlarms = {}  # as of the last poll

    @property
    def world(self) -> TrayWorld | None:
        """The simulated world, or None on a real station."""
        return self.devices.world

    def open_camera(self, sensor_name: str) -> Camera:
        """Open the camera of the sensor `sensor_name`."""
        return self.devices.sensor_factory.open_camera(sensor_name)

    def run_measurement(self, sensor_name: str, measurement: Generator[bool, None, T]) -> T:
        """Run `measurement` with the laser of the sensor `sensor_name`, and return its result."""
        laser = LaserController(self.devices.io, self.devices.clock, sensor_name)
        result, _ = self.run_operation(laser.run_measurement(measurement))
        return result

    def run_operation(self, operation: Generator[None, None, T]) -> T:
        """Run `operation`, polling the I/O at each yield. An open interlock or a fault raises `DeviceError`."""
        with closing(operation):
            while True:
                self._poll_io()
                try:
                    next(operation)
                except StopIteration as stop:
                    result: T = stop.value
                    return result

    def raise_alarm(self, alarm: Alarm, detail: str) -> None:
        """Raise `alarm`, which the next poll reports with its cause, `detail` and remedy."""
        self._io_monitor.raise_alarm(alarm, f"{alarm.cause} {detail} {alarm.remedy}", self.devices.clock.get_time_s())

    def wait_while_suspended(self, should_stop: Callable[[], bool], warn: WarningCallback) -> None:
        """Block while a suspending alarm, such as a full bin, is active.

        Raise `DeviceError` if `should_stop` returns True during the wait.
        """
        self._poll_io()
        for alarm in self.alarms:
            warn(f"{alarm.cause} The station waits until this is corrected.")
        while self.alarms:
            if should_stop():
                raise DeviceError(f"{next(iter(self.alarms)).cause} Seeds are left on the carrier.")
            self.devices.clock.sleep_until(self.devices.clock.get_time_s() + _POLL_INTERVAL_S)
            self._poll_io()

    def _poll_io(self) -> None:
        self._guard.write_outputs(LineOutputs(amber=True))
        self._guard.poll_inputs()
        self.alarms = self._io_monitor.get_active_alarms(self.devices.clock.get_time_s())
        for alarm, detail in self.alarms.items():
            if alarm.reaction is not AlarmReaction.SUSPEND:
                raise DeviceError(detail or f"{alarm.cause} The laser stays off until this is corrected.")


@contextmanager
def open_tray_maintenance(profile: TrayProfile, clock: Clock) -> Iterator[TrayMaintenanceSession]:
    """Lock and open a tray station for maintenance. An emergency stop during it is latched on exit."""
    with acquire_process_lock(profile.lock_name), open_tray_devices(profile, clock) as devices:
        persistent_state.check_no_emergency_stop_latched(profile, devices.io)
        persist_latch = partial(persistent_state.latch_alarm, profile, description="outside a lot")
        guard = MaintenanceGuard(devices.io, clock, persist_latch)
        session = TrayMaintenanceSession(devices, guard)
        try:
            yield session
        finally:
            if Alarm.EMERGENCY_STOP in session.alarms:
                guard.latch_emergency_stop()
