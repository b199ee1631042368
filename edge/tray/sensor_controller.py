"""Measurement, classification and reconnection for one sensor of a tray station."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, wait

from seedline.edge.settings.tray_sensors import SensorSettings
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.tray.classifiers import SensorClassifier
from seedline.edge.tray.laser_control import LaserController
from seedline.edge.tray.pocket_register import PocketState, SensorResult
from seedline.edge.tray.sensors.base import MeasurementFailure, SensorReading, TraySensor
from seedline.hardware.errors import DeviceError, RecordingError
from seedline.hardware.host.latency import LatencyHistogram
from seedline.models.decision import AcceptanceThresholds
from seedline.models.errors import InferenceError

AlarmCallback = Callable[[Alarm, str], None]
_RECONNECT_INTERVAL_S = 1.0
_INFERENCE_POLL_INTERVAL_S = 0.02
_MAX_FAILED_GROUPS = 3


class FailedGroupCounter:
    """Counts the consecutive groups in which no pocket could be measured."""

    def __init__(self) -> None:
        self._count = 0

    def record_group(self, group: Iterable[object]) -> bool:
        """Count the entries of one `group`, and return whether the limit of consecutive failed groups is reached."""
        self._count = self._count + 1 if all(entry is MeasurementFailure.UNMEASURED for entry in group) else 0
        return self._count >= _MAX_FAILED_GROUPS


class SensorController:
    """Measures and classifies the pockets under one sensor, and reconnects the sensor after a device error."""

    def __init__(
        self,
        sensor: TraySensor,
        settings: SensorSettings,
        laser: LaserController,
        classifier: SensorClassifier,
        raise_alarm: AlarmCallback,
    ) -> None:
        self.name = laser.sensor_name
        self.sensor = sensor
        self.settings = settings
        self.classifier = classifier
        self._laser = laser
        self._clock = laser.clock
        self._raise_alarm = raise_alarm
        self.connection_error: DeviceError | RecordingError | None = None
        self.group_count = 0
        self.invalid_measurement_count = 0
        self.latency = LatencyHistogram()  # from the last frame or shot to the verdicts
        self._next_reconnect_s = 0.0
        self._failed_groups = FailedGroupCounter()

    def connect_sensor(self) -> None:
        """Open the sensor. On failure, set `connection_error` and schedule a reconnection."""
        try:
            self.sensor.open()
            self.connection_error = None
        except (DeviceError, RecordingError) as error:
            self._record_connection_error(error)

    def reconnect_if_due(self) -> None:
        """Reopen a disconnected sensor if its retry interval has elapsed.

        This may block, so call it only while the carrier is stationary.
        """
        if self.connection_error and self._clock.get_time_s() >= self._next_reconnect_s:
            self.sensor.close()
            self.connect_sensor()

    def measure_group(
        self, pockets: Sequence[PocketState], thresholds: AcceptanceThresholds, executor: Executor
    ) -> Generator[None, None, None]:
        """Measure and classify those of `pockets` that need it, and store the results in them.

        After a device or inference error the pockets are unchanged, so they are measured again once it has cleared.
        """
        pocket_mask = [pocket.needs_measurement(self.name) for pocket in pockets]
        try:
            all_entries, last_laser_on_s = yield from self._laser.measure_with_retries(
                self.sensor, self.settings, pocket_mask, self._record_invalid_measurement
            )
            measured = [
                (pocket, _cross_check_entry(pocket, entry))
                for pocket, entry, is_requested in zip(pockets, all_entries, pocket_mask, strict=True)
                if is_requested
            ]
            readings = [entry for _, entry in measured if isinstance(entry, SensorReading)]
            results = yield from self._classify_readings(readings, thresholds, executor)
        except (DeviceError, RecordingError) as error:
            self._record_connection_error(error)
        except InferenceError as error:
            self._raise_alarm(Alarm.INFERENCE_FAILED, str(error))
        else:
            if results:
                self.latency.add_sample(self._clock.get_time_s() - last_laser_on_s)
            for pocket, entry in measured:
                pocket.record_result(
                    self.name, SensorResult(entry) if isinstance(entry, MeasurementFailure) else results.pop(0)
                )
            self.group_count += 1
            if self._failed_groups.record_group(entry for _, entry in measured):
                self._raise_alarm(Alarm.MEASUREMENTS_FAILING, f"The failures were under the {self.name} sensor.")

    def _record_invalid_measurement(self, cause: str) -> None:
        self.invalid_measurement_count += 1
        self._raise_alarm(Alarm.MEASUREMENT_SPOILT, cause)

    def _classify_readings(
        self, readings: list[SensorReading], thresholds: AcceptanceThresholds, executor: Executor
    ) -> Generator[None, None, list[SensorResult]]:
        futures = self.classifier.submit_batches(readings, thresholds, executor)
        while wait(futures, _INFERENCE_POLL_INTERVAL_S).not_done:
            yield
        return [result for future in futures for result in future.result()]

    def _record_connection_error(self, error: DeviceError | RecordingError) -> None:
        self.connection_error = error
        self._next_reconnect_s = self._clock.get_time_s() + _RECONNECT_INTERVAL_S


def _cross_check_entry(
    pocket: PocketState, entry: SensorReading | MeasurementFailure
) -> SensorReading | MeasurementFailure:
    """Replace `EMPTY` with `UNMEASURED` if another sensor has just passed a seed in `pocket`.

    A faulty sensor reports empty pockets, and the seed must still be counted.
    """
    return MeasurementFailure.UNMEASURED if entry is MeasurementFailure.EMPTY and pocket.valid_sensors else entry
