"""The state and control loop of a running tray station."""

import contextlib
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import NoReturn

from seedline.edge.gateway.messages import MachineStatus
from seedline.edge.machine import COUNT_INTERVAL_S, Machine
from seedline.edge.records.interval_counts import Disposition
from seedline.edge.records.lot_recorder import SortingCriteria
from seedline.edge.records.writer import RecordWriter
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.supervision.alarm_monitor import IoAlarmMonitor
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm, AlarmReaction
from seedline.edge.supervision.state_machine import (
    AT_REST_STATES,
    ENDING_STATES,
    PackMlState,
    SupervisorConfig,
    SupervisorState,
)
from seedline.edge.tray.accounting import TrayAccounting
from seedline.edge.tray.carrier import CarrierController
from seedline.edge.tray.classifiers import TrayClassifiers, create_classifier_pool, load_classifiers
from seedline.edge.tray.devices import TrayDevices
from seedline.edge.tray.laser_control import LaserController
from seedline.edge.tray.pocket_register import PocketState
from seedline.edge.tray.sensor_controller import SensorController
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineOutputs
from seedline.models.errors import InputError, WarningCallback

_IDLE_INTERVAL_S = 0.02
_INVALIDATING_ALARMS = frozenset({Alarm.INTERLOCK_OPEN, Alarm.IO_LOST})  # the seeds may have been moved


class TrayMachine(Machine):
    """A tray station that measures when an unmeasured pocket is about to leave a sensor's view, and else steps."""

    profile: TrayProfile

    def __init__(
        self,
        profile: TrayProfile,
        recipe: Recipe,
        devices: TrayDevices,
        record_writer: RecordWriter,
        warn: WarningCallback,
    ) -> None:
        super().__init__(profile, devices.clock, devices.io, record_writer)
        self.devices = devices
        self.accounting = TrayAccounting(simulated=profile.is_simulated)
        settings = profile.supervisor
        self._supervisor_config = SupervisorConfig(
            spin_up_s=0.0,
            drain_s=0.0,
            has_diverter=True,
            max_fault_count=settings.recurring_faults,
            fault_window_s=settings.recurring_within_s,
            fault_timeout_s=settings.hold_timeout_s,
        )
        self._io_monitor = IoAlarmMonitor(devices.io)
        self._product_alarms = ActiveAlarms()
        self.carrier = CarrierController(
            profile.carrier.gate_at,
            devices.io,
            self.clock,
            raise_alarm=self._raise_alarm,
            record_pocket=self._record_pocket,
            record_order_warning=self.lot_recorder.record_order_uncertainty,
        )
        self._executor = create_classifier_pool()
        self._operation: Generator[None, None, None] | None = None
        self.active_controller: SensorController | None = None
        self._classifiers = TrayClassifiers({})
        self.sensor_controllers = dict[str, SensorController]()
        self.load_recipe(recipe, warn)
        if error := self._sensor_error:
            self._close_sensors_and_classifiers()
            raise error
        self.operating_time_s = 0.0
        self._last_tick_s = self.clock.get_time_s()
        self._last_flush_s = self._last_tick_s

    def load_recipe(self, recipe: Recipe, warn: WarningCallback) -> None:
        """Load the recipe's models and connect their sensors. If loading fails, the previous recipe stays active."""
        classifiers = load_classifiers(self.profile, recipe, warn)
        controllers = {}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(classifiers.close)
            for name, classifier in classifiers.by_sensor.items():
                sensor = self.devices.sensor_factory.create_sensor(name, classifier.card)
                laser = LaserController(self.devices.io, self.clock, name)
                controllers[name] = SensorController(
                    sensor, self.profile.sensors[name], laser, classifier, self._raise_alarm
                )
            cleanup.pop_all()
        self._close_sensors_and_classifiers()
        self._classifiers = classifiers
        self.sensor_controllers = controllers
        self._executor = create_classifier_pool()
        self._activate_recipe(recipe)
        self.prepare_good_losses([recipe.good_loss])
        self._apply_good_loss(recipe.good_loss)
        for controller in controllers.values():
            controller.connect_sensor()

    def prepare_good_losses(self, good_losses: Iterable[float]) -> dict[float, SortingCriteria]:
        """Precompute the thresholds for each of `good_losses`, and return the resulting criteria."""
        self._prepared_thresholds = {
            good_loss: self._classifiers.compute_thresholds(good_loss) for good_loss in good_losses
        }
        return {
            good_loss: self._classifiers.build_criteria(thresholds)
            for good_loss, thresholds in self._prepared_thresholds.items()
        }

    @property
    def input_ended(self) -> bool:
        """Whether a simulated hopper is empty."""
        return self.devices.is_hopper_empty()

    def get_status(self) -> MachineStatus:
        """Return the machine's status, with the tray's throughput, reject fraction and current activity."""
        return replace(
            super().get_status(),
            seeds_per_s=self.accounting.compute_seeds_per_s(self.clock.get_time_s()),
            reject_fraction=self.accounting.reject_fraction,
            frame_count=self.heartbeat_count,
            activity=self._describe_activity(),
        )

    def run_tick(self) -> None:
        """Advance the current step or measurement to its next yield, or idle briefly, and then poll the inputs."""
        if not self._operation and self._can_operate:
            self._operation = self._start_next_operation()
        if not self._operation:
            self.clock.sleep_until(self.clock.get_time_s() + _IDLE_INTERVAL_S)
            for controller in self.sensor_controllers.values():
                controller.reconnect_if_due()
        elif next(self._operation, True):  # an operation yields None, so True means that it has finished
            self._operation = None
            self.active_controller = None
        self.poll_inputs()
        # A step in progress is allowed to complete, unless a link fault prevents its acknowledgement.
        if not self._can_operate and (self.active_controller or self.devices.io.fault):
            self._cancel_operation()

        now_s = self.clock.get_time_s()
        self.heartbeat_count += 1
        if self._can_operate:
            self.accounting.interval_counts.feeding_s += now_s - self._last_tick_s
        self._last_tick_s = now_s
        if now_s >= self._last_flush_s + COUNT_INTERVAL_S:
            self._flush_interval_counts()

    def save_flight_recording(self, reason: str) -> NoReturn:  # noqa: ARG002
        """Raise `InputError`, because a tray station has no flight recorder."""
        raise InputError("A tray station has no flight recorder. Each seed's map is stored with its lot.")

    def close(self) -> None:
        """Record the remaining pockets as ejected, flush the counts, and close the sensors and runtimes."""
        self._cancel_operation()
        self.carrier.reject_remaining_pockets()
        self._flush_interval_counts()
        self._close_sensors_and_classifiers()

    @property
    def _can_operate(self) -> bool:
        """Whether to step or measure. A stop first empties the carrier, if all active alarms are warnings."""
        if self.supervisor_state.state not in ENDING_STATES:
            return self.supervisor_state.state is PackMlState.EXECUTE
        return self.carrier.register.has_seeds and all(
            alarm.reaction is AlarmReaction.WARN for alarm in self.active_alarms
        )

    @property
    def _sensor_error(self) -> Exception | None:
        return next(
            (
                controller.connection_error
                for controller in self.sensor_controllers.values()
                if controller.connection_error
            ),
            None,
        )

    def _describe_activity(self) -> str:
        if self.active_controller:
            return f"Measuring by {self.active_controller.name}"
        return "Stepping" if self._can_operate else ""

    def _start_next_operation(self) -> Generator[None, None, None]:
        for controller in self.sensor_controllers.values() if self.carrier.is_aligned else ():
            pockets = self.carrier.register.get_pockets_in_view(
                controller.settings.at, controller.settings.pocket_count
            )
            if pockets[0].needs_measurement(controller.name):
                self.active_controller = controller
                return controller.measure_group(pockets, self._thresholds[controller.name], self._executor)
        return self.carrier.advance_step(self.sensor_controllers, feed=self.outputs.feeder)

    def _cancel_operation(self) -> None:
        operation = self._operation
        self._operation = None
        self.active_controller = None
        if operation:
            with contextlib.suppress(DeviceError):  # the next measurement raises it again
                operation.close()

    def _is_busy(self) -> bool:
        return self.carrier.is_moving or self._can_operate

    def _apply_good_loss(self, good_loss: float) -> None:
        self._thresholds = self._prepared_thresholds[good_loss]
        self.criteria = self._classifiers.build_criteria(self._thresholds)

    def _collect_station_alarms(self, now_s: float) -> ActiveAlarms:
        self.carrier.reconcile_position()
        alarms = self._io_monitor.get_active_alarms(now_s) | self._product_alarms
        if error := self._sensor_error:
            alarms[Alarm.SENSOR_LOST] = str(error)
        if not _INVALIDATING_ALARMS.isdisjoint(alarms):
            self.carrier.register.invalidate_results()
        return alarms

    def _handle_new_alarm(self, alarm: Alarm, now_s: float) -> None:
        """Do nothing: the gate rejects unless commanded, so no fault causes uninspected time."""

    def _adjust_outputs(self, requested: LineOutputs, now_s: float) -> LineOutputs:  # noqa: ARG002
        return requested

    def _handle_state_change(self, previous: SupervisorState) -> None:  # noqa: ARG002
        state = self.supervisor_state.state
        if state is PackMlState.ABORTING or (self.active_controller and not self._can_operate):
            self._cancel_operation()
        if state in AT_REST_STATES:
            self.carrier.reject_remaining_pockets()
            self.accounting.clear_recent_pockets()
            self._flush_interval_counts()

    def _raise_alarm(self, alarm: Alarm, detail: str) -> None:
        self._io_monitor.raise_alarm(alarm, detail, self.clock.get_time_s())

    def _record_pocket(self, pocket: PocketState, disposition: Disposition) -> None:
        if disposition == "missed" and not pocket.fed:  # the pocket's contents are unknown
            self.lot_recorder.add_uninspected_time("The gate was open out of turn", _IDLE_INTERVAL_S)
        self.accounting.record_pocket(pocket, disposition, self.sensor_controllers, self.clock.get_time_s())

    def _flush_interval_counts(self) -> None:
        self._last_flush_s = self.clock.get_time_s()
        counts = self.accounting.pop_interval_counts()
        self.operating_time_s += counts.feeding_s
        self.lot_recorder.record_interval(counts)
        self._product_alarms = self.accounting.compute_alarms(self.recipe.max_reject)

    def _close_sensors_and_classifiers(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        for controller in self.sensor_controllers.values():
            controller.sensor.close()
        self._classifiers.close()
