"""Measurement of a seed sample for training. No seed is classified or accepted."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

from seedline.edge.records import persistent_state
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.tray.accounting import MAX_CONSECUTIVE_EMPTY_POCKETS
from seedline.edge.tray.carrier import CarrierController
from seedline.edge.tray.laser_control import LaserController
from seedline.edge.tray.maintenance import TrayMaintenanceSession, open_tray_maintenance
from seedline.edge.tray.pocket_register import PocketState, SensorResult
from seedline.edge.tray.sensor_controller import FailedGroupCounter
from seedline.edge.tray.sensors.base import MeasurementFailure, MeasurementWriter, SensorProbe
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.models.decision import VerdictReason
from seedline.models.errors import WarningCallback


class TraySampleCapture:
    """Runs a sample under one sensor. `frame_count` applies to the speckle sensor.

    When `should_stop` returns True the feeder stops, but the seeds that were already fed are still measured.
    """

    def __init__(
        self,
        profile: TrayProfile,
        sensor_name: str,
        frame_count: int,
        should_stop: Callable[[], bool],
        warn: WarningCallback,
    ) -> None:
        self._profile = profile
        self._sensor_name = sensor_name
        self._settings = profile.sensors[sensor_name]
        self._frame_count = frame_count
        self._should_stop = should_stop
        self._warn = warn
        self._consecutive_empty_count = 0
        self._failed_groups = FailedGroupCounter()

    def capture_seeds(
        self, seed_count: int, clock: Clock
    ) -> Generator[MeasurementWriter | MeasurementFailure, None, None]:
        """Yield an entry per pocket until `seed_count` seeds are measured or the feed ends, then empty the carrier."""
        with (
            open_tray_maintenance(self._profile, clock) as session,
            closing(session.devices.sensor_factory.create_recorder(self._sensor_name, self._frame_count)) as recorder,
        ):
            recorder.open()
            persistent_state.begin_sample_capture(self._profile, session.devices.io)
            yield from self._run_carrier(session, recorder, seed_count)

    def _run_carrier(
        self, session: TrayMaintenanceSession, recorder: SensorProbe[MeasurementWriter], remaining_count: int
    ) -> Iterator[MeasurementWriter | MeasurementFailure]:
        devices = session.devices
        gate_at = self._profile.carrier.gate_at
        carrier = CarrierController(
            gate_at,
            devices.io,
            devices.clock,
            raise_alarm=session.raise_alarm,
            record_pocket=lambda *_: None,
            record_order_warning=lambda _: None,
        )
        while True:
            pockets = carrier.register.get_pockets_in_view(self._settings.at, self._settings.pocket_count)
            is_exhausted = self._consecutive_empty_count >= MAX_CONSECUTIVE_EMPTY_POCKETS or devices.is_hopper_empty()
            feed = remaining_count > 0 and not (is_exhausted or self._should_stop())
            if remaining_count and carrier.is_aligned and pockets[0].needs_measurement(self._sensor_name):
                for entry in self._measure_group(session, recorder, pockets):
                    if remaining_count:
                        if not isinstance(entry, MeasurementFailure):
                            remaining_count -= 1
                        yield entry
            elif feed or carrier.register.has_seeds:
                session.run_operation(carrier.advance_step([self._sensor_name], feed=feed))
                session.wait_while_suspended(self._should_stop, self._warn)
            else:
                return

    def _measure_group(
        self, session: TrayMaintenanceSession, recorder: SensorProbe[MeasurementWriter], pockets: Sequence[PocketState]
    ) -> list[MeasurementWriter | MeasurementFailure]:
        name = self._sensor_name
        pocket_mask = [pocket.needs_measurement(name) for pocket in pockets]
        laser = LaserController(session.devices.io, session.devices.clock, name)
        operation = laser.measure_with_retries(recorder, self._settings, pocket_mask, self._warn)
        all_entries, _ = session.run_operation(operation)
        entries = [entry for entry, is_requested in zip(all_entries, pocket_mask, strict=True) if is_requested]
        for pocket, entry in zip(itertools.compress(pockets, pocket_mask), entries, strict=True):
            # UNCLASSIFIED is not a pass, so the gate stays at the reject side.
            reason = entry if isinstance(entry, MeasurementFailure) else VerdictReason.UNCLASSIFIED
            pocket.record_result(name, SensorResult(reason))
            if entry is MeasurementFailure.EMPTY:
                self._consecutive_empty_count += 1
            else:
                self._consecutive_empty_count = 0
        if self._failed_groups.record_group(entries):
            raise DeviceError(f"{Alarm.MEASUREMENTS_FAILING.cause} The failures were under the {name} sensor.")
        return entries
