"""The base class of a running machine, which collects alarms, steps the supervisor and records the lot."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from seedline.edge.gateway.messages import MachineStatus
from seedline.edge.records import persistent_state
from seedline.edge.records.interval_counts import DISPOSITIONS
from seedline.edge.records.lot_recorder import LotRecorder, SortingCriteria
from seedline.edge.records.writer import RecordWriter
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.station import StationProfile
from seedline.edge.supervision import state_machine
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm, AlarmReaction
from seedline.edge.supervision.output_refresher import OutputRefresher
from seedline.edge.supervision.state_machine import (
    AT_REST_STATES,
    PackMlCommand,
    PackMlState,
    SupervisorConfig,
    SupervisorState,
)
from seedline.edge.supervision.temperature_monitor import TemperatureMonitor
from seedline.hardware.clock import Clock
from seedline.hardware.line_io import LineIO, LineOutputs
from seedline.models.errors import WarningCallback

COUNT_INTERVAL_S = 1.0
_TEMPERATURE_HYSTERESIS_C = 3  # DEVICE_HOT clears this far below its limit


class Machine(ABC):
    """The behavior that belt and tray stations share. A subclass drives the devices and implements the hooks."""

    recipe: Recipe
    criteria: SortingCriteria
    _supervisor_config: SupervisorConfig
    has_deadlines = False  # whether the loop has millisecond deadlines, and needs real-time priority

    def __init__(self, profile: StationProfile, clock: Clock, io: LineIO | None, record_writer: RecordWriter) -> None:
        self.profile = profile
        self.clock = clock
        self._io = io
        self.record_writer = record_writer
        startup_state = persistent_state.load_startup_state(profile.records_directory, io)
        self.lot_recorder = LotRecorder(record_writer, clock, startup_state)
        self.supervisor_state = persistent_state.restore_supervisor_state(startup_state, clock)
        self.outputs = LineOutputs()
        self.active_alarms: ActiveAlarms = {}  # those whose cause is still present
        self.last_fault: tuple[Alarm, str] | None = None
        self.heartbeat_count = 0  # ticks in which the loop made progress, for the systemd watchdog
        self._output_refresher = OutputRefresher(io, clock.get_time_s())
        self._temperature_monitor = TemperatureMonitor()

    @abstractmethod
    def run_tick(self) -> None:
        """Do one short unit of the station's work, or wait briefly, and then call `poll_inputs`."""

    @property
    @abstractmethod
    def input_ended(self) -> bool:
        """Whether a recording has ended or a simulated hopper is empty."""

    @abstractmethod
    def load_recipe(self, recipe: Recipe, warn: WarningCallback) -> None:
        """Activate `recipe` while the machine is at rest. If that fails, the previous recipe stays active."""

    @abstractmethod
    def prepare_good_losses(self, good_losses: Iterable[float]) -> dict[float, SortingCriteria]:
        """Precompute the thresholds for `good_losses` at rest, so that `set_good_loss` does not delay the loop."""

    def set_good_loss(self, good_loss: float) -> None:
        """Switch to a `good_loss` that `prepare_good_losses` has prepared. The machine may be sorting."""
        self.recipe = self.recipe.model_copy(update={"good_loss": good_loss})
        self._apply_good_loss(good_loss)
        self.lot_recorder.record_good_loss_change(self.profile, self.recipe, self.criteria)

    @abstractmethod
    def save_flight_recording(self, reason: str) -> Path | None:
        """Save the latest frames, and return their directory, or None if there are none."""

    @abstractmethod
    def close(self) -> None:
        """Record the remaining counts. A run that is not at rest gets no end time, which marks it as interrupted."""

    @property
    def alarms(self) -> ActiveAlarms:
        """The active alarms, and the latched alarm if there is one."""
        latched_alarm = self.supervisor_state.latched_alarm
        return ({latched_alarm: ""} if latched_alarm else {}) | self.active_alarms

    @property
    def clean_out_due(self) -> bool:
        """Whether the variety that was last fed differs from the recipe's."""
        return self.lot_recorder.persistent_state.variety not in (None, self.criteria.variety)

    def get_status(self) -> MachineStatus:
        """Return a snapshot for the gateway's clients."""
        recorder = self.lot_recorder
        return MachineStatus(
            station=self.profile.STATION,
            state=self.supervisor_state.state,
            alarms=self.alarms,
            lot=recorder.lot,
            recipe=self.recipe.path.name,
            recipe_number=self._recipe_number,
            runtime=self.criteria.runtime,
            lot_seed_counts={disposition: recorder.lot_totals[disposition] for disposition in DISPOSITIONS},
            lot_uninspected_s=recorder.lot_totals["blind_s"],
            seed_counts={disposition: recorder.process_totals[disposition] for disposition in DISPOSITIONS},
            temperature_c=self._temperature_monitor.temperature_c,
        )

    def execute_command(self, command: PackMlCommand) -> str | None:
        """Execute a PackML command. Return the reason if it is rejected, and otherwise None."""
        alarms = self.active_alarms.keys() - {Alarm.CLEAN_OUT_DUE}
        if self.clean_out_due:  # it may have changed since the last poll
            alarms.add(Alarm.CLEAN_OUT_DUE)
        if rejection_reason := state_machine.get_rejection_reason(self.supervisor_state, command, alarms):
            return rejection_reason
        if command is PackMlCommand.START and self.lot_recorder.lot is None:
            self.lot_recorder.open_lot(None, self.recipe, self.criteria)
        self._apply_transition(state_machine.apply_command(self.supervisor_state, command, self.clock.get_time_s()))
        self._step_supervisor(self.clock.get_time_s())
        return None

    def poll_inputs(self) -> None:
        """Poll the line I/O, update the alarms, step the supervisor and write the outputs."""
        if self._io:
            self._io.poll_inputs()
        self._update_alarms(self.clock.get_time_s())
        self._step_supervisor(self.clock.get_time_s())

    def record_crash(self) -> None:
        """Count a crash as a fault, so that a machine that crashes repeatedly is aborted."""
        self._apply_transition(
            state_machine.add_fault(self.supervisor_state, self.clock.get_time_s(), self._supervisor_config)
        )
        if len(self.supervisor_state.fault_times_s) >= self._supervisor_config.max_fault_count:
            self._apply_transition(
                replace(self.supervisor_state, state=PackMlState.ABORTED, latched_alarm=Alarm.FAULT_RECURS)
            )

    @abstractmethod
    def _apply_good_loss(self, good_loss: float) -> None:
        """Switch the station's thresholds and `criteria` to a prepared `good_loss`."""

    @abstractmethod
    def _collect_station_alarms(self, now_s: float) -> ActiveAlarms:
        """Return the station's active alarms as a new dictionary."""

    @abstractmethod
    def _handle_new_alarm(self, alarm: Alarm, now_s: float) -> None:
        """React to an alarm that has just become active."""

    @abstractmethod
    def _adjust_outputs(self, requested: LineOutputs, now_s: float) -> LineOutputs:
        """Return the outputs to write, given those that the supervisor requested."""

    @abstractmethod
    def _handle_state_change(self, previous: SupervisorState) -> None:
        """React to a state change. In a state at rest, record every seed that is still in transit."""

    def _is_busy(self) -> bool:
        """Return whether the station has work to finish before a draining state may end."""
        return False

    def _activate_recipe(self, recipe: Recipe) -> None:
        self.recipe = recipe
        listed_paths = [path.resolve() for path in self.profile.recipes]
        self._recipe_number = (
            listed_paths.index(recipe.path.resolve()) + 1 if recipe.path.resolve() in listed_paths else 0
        )

    def _update_alarms(self, now_s: float) -> None:
        alarms = self._collect_station_alarms(now_s)
        if disk_error := self.record_writer.disk_error:
            alarms[Alarm.DISK_FULL] = disk_error
        limit_c = self.profile.supervisor.max_temperature_c
        if Alarm.DEVICE_HOT in self.active_alarms:
            limit_c -= _TEMPERATURE_HYSTERESIS_C
        if (temperature_c := self._temperature_monitor.temperature_c or 0) > limit_c:
            alarms[Alarm.DEVICE_HOT] = f"It is at {temperature_c:.0f} °C."
        if self.clean_out_due:
            alarms[Alarm.CLEAN_OUT_DUE] = ""
        previous = self.active_alarms
        self.active_alarms = alarms
        for alarm in previous.keys() - alarms.keys():
            self.lot_recorder.record_event("cleared", "", alarm.code)
        for alarm in sorted(alarms.keys() - previous.keys(), key=lambda alarm: alarm.code):
            self.lot_recorder.record_event("alarm", alarms[alarm], alarm.code)
            if alarm.reaction in (AlarmReaction.HOLD, AlarmReaction.ABORT):
                self.last_fault = alarm, alarms[alarm]
            self._handle_new_alarm(alarm, now_s)

    def _step_supervisor(self, now_s: float) -> None:
        alarms = self.active_alarms
        config = self._supervisor_config
        while True:
            next_state = state_machine.advance_state(self.supervisor_state, alarms, now_s, config, busy=self._is_busy())
            if next_state.state == self.supervisor_state.state:
                break
            self._apply_transition(next_state)
        self.supervisor_state = next_state
        outputs = self._adjust_outputs(state_machine.compute_outputs(next_state, alarms, config), now_s)
        self._output_refresher.refresh_outputs(outputs, now_s)
        self.outputs = outputs

    def _apply_transition(self, next_state: SupervisorState) -> None:
        """Enter `next_state`, and update the station, the lot's records and the persistent state."""
        previous = self.supervisor_state
        self.supervisor_state = next_state
        recorder = self.lot_recorder
        state = next_state.state
        if state is PackMlState.STARTING:
            recorder.begin_run(self.profile, self.recipe, self.criteria)
            for alarm, detail in self.active_alarms.items():  # these may predate the lot
                if alarm is not Alarm.CLEAN_OUT_DUE:
                    recorder.record_event("alarm", detail, alarm.code)
        if previous.latched_alarm is Alarm.FAULT_RECURS and not next_state.latched_alarm:
            recorder.record_event("cleared", "", previous.latched_alarm.code)
        self._handle_state_change(previous)
        if state is PackMlState.EXECUTE:
            recorder.persist_state(variety=self.criteria.variety)
        if state is PackMlState.ABORTING and next_state.latched_alarm is Alarm.FAULT_RECURS:
            recorder.record_event("alarm", "", next_state.latched_alarm.code)
        if state in AT_REST_STATES:
            recorder.end_run()
        recorder.record_event("state", state.name.capitalize())
        if state is PackMlState.COMPLETED:
            recorder.complete_lot()
        recorder.persist_state(**persistent_state.get_persistent_fields(next_state, self.clock))
