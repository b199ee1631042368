"""The running belt machine. Each tick processes one frame, sends its pulses and records the seeds that have passed."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from seedline.edge.belt.accounting import DispositionTracker, EjectionConditions, UninspectedTimeRecorder
from seedline.edge.belt.adaptation_monitor import AdaptationMonitor
from seedline.edge.belt.alarm_monitor import BeltAlarmMonitor, ProductAlarmMonitor
from seedline.edge.belt.camera_monitor import CameraMonitor
from seedline.edge.belt.conveyor import Conveyor
from seedline.edge.belt.devices import BeltDevices
from seedline.edge.belt.flight_recorder import FlightRecorder
from seedline.edge.belt.pipeline.sorter import LoadedRecipe, Sorter, StepResult
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.edge.belt.sorter_builder import build_sorter, compute_recipe_criteria, read_belt_model
from seedline.edge.gateway.messages import MachineStatus
from seedline.edge.machine import COUNT_INTERVAL_S, Machine
from seedline.edge.records.interval_counts import IntervalCounts
from seedline.edge.records.lot_recorder import SortingCriteria
from seedline.edge.records.writer import RecordWriter
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, SPIN_UP_STATES, PackMlState, SupervisorState
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.line_io import LineOutputs
from seedline.models.errors import WarningCallback

_FAULT_DETECTION_DELAY_S = 0.1  # how long a fault may have existed before its alarm
_MAX_LATE_FRAMES = 15  # the backlog of a stall clears in fewer frames; more means that the computer is too slow
_MIN_FLIGHT_INTERVAL_S = 600.0  # between flight recordings for the same alarm
_NO_AIR_ALARMS = frozenset({Alarm.AIR_LOW, Alarm.LINK_LOST, Alarm.BELT_STOPPED})  # a pulse may fire and eject nothing
_ALARMS_WITHOUT_FLIGHT = frozenset(
    {Alarm.DISK_FULL, Alarm.DEVICE_HOT, Alarm.BIN_FULL, Alarm.AIR_LOW, Alarm.CLEAN_OUT_DUE}
)


class BeltMachine(Machine):
    """Connects a `Sorter` to the camera, the ejector, the supervisor and the records."""

    profile: BeltProfile
    has_deadlines = True

    def __init__(
        self,
        profile: BeltProfile,
        recipe: Recipe,
        devices: BeltDevices,
        camera_monitor: CameraMonitor,
        sorter: Sorter,
        record_writer: RecordWriter,
    ) -> None:
        super().__init__(profile, devices.clock, devices.io, record_writer)
        self.devices = devices
        self.camera_monitor = camera_monitor
        self.statistics = RunStatistics()
        self.conveyor = Conveyor.from_line_io(devices.io, profile.supervisor)
        self._dispositions = DispositionTracker(profile.ejector.pitch_mm, profile.ejector.valves)
        self.install_sorter(recipe, sorter)
        self.last_interval = IntervalCounts()
        self.last_frame: Frame | None = None
        # It is called on the frame path, so it must not block.
        self.step_callback: Callable[[Frame | None, StepResult], None] = lambda *_: None
        self._last_tick_s = self.clock.get_time_s()
        self._interval_started_s = self._last_tick_s
        self._belt_started_s = self._last_tick_s
        self._last_flight_s: dict[Alarm, float] = {}
        self._late_frame_count = 0
        self._is_sorting = False

    def load_recipe(self, recipe: Recipe, warn: WarningCallback) -> None:
        """Build a sorter for `recipe` and activate it. If building fails, the current recipe stays active."""
        sorter = build_sorter(self.profile, recipe, self.camera_monitor.preview_images, self.devices.live_link, warn)
        self.flight_recorder.close()
        self.sorter.loaded_recipe.runtime.close()
        self.install_sorter(recipe, sorter)

    def install_sorter(self, recipe: Recipe, sorter: Sorter) -> None:
        """Activate `recipe` with `sorter`, and rebuild the components that depend on them."""
        self._activate_recipe(recipe)
        self.sorter = sorter
        self.criteria = _build_criteria(recipe, sorter.loaded_recipe)
        self._recipes_by_good_loss = {recipe.good_loss: sorter.loaded_recipe}
        self._adaptation_monitor = AdaptationMonitor(sorter, self.lot_recorder)
        self.flight_recorder = FlightRecorder(self.profile, recipe, sorter)
        transit_time_s = sorter.scene.transit_time_s
        self._supervisor_config = self.conveyor.build_supervisor_config(self.profile.supervisor, transit_time_s)
        drain_s = self._supervisor_config.drain_s
        product_monitor = ProductAlarmMonitor(self.profile.ejector, recipe.max_reject, drain_s)
        self.alarm_monitor = BeltAlarmMonitor(self.devices.ejector, self.devices.io, product_monitor)
        self._uninspected_time = UninspectedTimeRecorder(self.lot_recorder, self.conveyor, transit_time_s, drain_s)

    def prepare_good_losses(self, good_losses: Iterable[float]) -> dict[float, SortingCriteria]:
        """Compute the thresholds for each of `good_losses`, so that switching to one does not delay the loop."""
        current = self.sorter.loaded_recipe
        model = read_belt_model(self.recipe)
        self._recipes_by_good_loss = {}
        for good_loss in good_losses:
            thresholds, adapter = compute_recipe_criteria(self.recipe, model, current.crop_format, good_loss)
            self._recipes_by_good_loss[good_loss] = replace(current, thresholds=thresholds, adapter=adapter)
        return {
            good_loss: _build_criteria(self.recipe, loaded_recipe)
            for good_loss, loaded_recipe in self._recipes_by_good_loss.items()
        }

    @property
    def input_ended(self) -> bool:
        """Whether the recording or the simulated hopper has ended."""
        return self.camera_monitor.has_ended

    def get_status(self) -> MachineStatus:
        """Return the machine's status, with the rates of the last complete interval."""
        interval = self.last_interval
        ejector = self.devices.ejector
        product_monitor = self.alarm_monitor.product_monitor
        seed_count = interval.count_seeds()
        return replace(
            super().get_status(),
            seeds_per_s=seed_count / interval.feeding_s if interval.feeding_s > 0.5 else 0.0,
            reject_fraction=1 - interval.count_seeds(disposition="accepted") / seed_count if seed_count else 0.0,
            lanes=list(zip(*product_monitor.lane_counts.tolist(), strict=True)),
            belt_speed_mm_s=self.sorter.belt_speed_mm_s if self._is_belt_moving() else 0.0,
            feed_rate=product_monitor.feed_rate,
            frame_count=self.camera_monitor.frame_count,
            frames_dropped=self.camera_monitor.dropped_frame_count,
            pulses_fired=ejector.fired_count,
            pulses_missed=ejector.missed_count,
            latency_ms=self.statistics.latency.summarize_ms(),
            correction=self.sorter.correction,
        )

    def run_tick(self) -> None:
        """Read and sort one frame, poll the devices, and update the lot's records."""
        camera = self.camera_monitor
        previous_frame_count = camera.frame_count
        frame = camera.read_frame(seeds_in_view=self._is_sorting and self.sorter.has_seeds_in_view)
        # An unavailable camera counts as a heartbeat: its alarm has been handled, and a restart would not restore it.
        if camera.frame_count > previous_frame_count or camera.is_unavailable:
            self.heartbeat_count += 1
        self._sort_frame(frame)
        missed_pulses = self.devices.ejector.poll_missed_pulses()
        self.poll_inputs()
        self.last_frame = frame or self.last_frame
        self._update_accounting(missed_pulses)

    def save_flight_recording(self, reason: str) -> Path | None:
        """Start saving the buffered frames. Return the flight's directory, or None if there are none."""
        wall_time = datetime.fromtimestamp(self.clock.get_wall_time_s()).astimezone()
        timestamp = wall_time.strftime("%Y-%m-%d-%H%M%S.%f")[:-3]
        if directory := self.flight_recorder.save_recording(f"{timestamp}-{reason}"):
            self.lot_recorder.record_event("flight", directory.name)
        return directory

    def close(self) -> None:
        """Record the seeds that are still in transit, and close the flight recorder and the runtime."""
        self._finalize_all_seeds([])
        self.lot_recorder.record_interval(self._dispositions.close_interval())
        self.flight_recorder.close()
        self.sorter.loaded_recipe.runtime.close()

    def _sort_frame(self, frame: Frame | None) -> None:
        sorter = self.sorter
        was_sorting = self._is_sorting
        self._is_sorting = (
            self._has_spun_up(self.clock.get_time_s())
            and self.conveyor.is_sorting(self.supervisor_state, self.outputs)
            and not self.camera_monitor.is_unavailable
        )
        if self._is_sorting and ((not was_sorting and sorter.has_processed_frame) or sorter.is_tracking_lost):
            sorter.reset_tracking()
            self.flight_recorder.invalidate_buffer()
        if self._is_sorting and frame:
            result = self._process_frame(frame)
        elif was_sorting and not self._is_sorting:
            result = sorter.process_frame(None)
            self.devices.ejector.schedule_pulses(result.pulses if self._is_belt_moving() else ())
            self.statistics.record_step(None, result)
        else:
            return
        self._dispositions.add_verdicts(result.verdicts)
        self.step_callback(frame, result)
        self.alarm_monitor.check_step_result(sorter, result, self.clock.get_time_s())
        self._adaptation_monitor.check_feed()
        self._record_outage(Alarm.FRAMES_DROPPED.title, result.uninspected_s)
        if self.alarm_monitor.detect_speed_jump(sorter, self.clock.get_time_s()):
            self._record_outage("Belt changed speed", sorter.scene.transit_time_s)

    def _process_frame(self, frame: Frame) -> StepResult:
        """Sort `frame` and send its pulses. Inference is skipped after `_MAX_LATE_FRAMES` consecutive late frames."""
        sorter = self.sorter
        delay_s = self.profile.camera.delivery_delay_s
        max_age_s = delay_s + max(2 / sorter.scene.fps, (sorter.timing_budget.reserve_s - delay_s) / 2)
        is_late = self.clock.get_time_s() - frame.exposed_s > max_age_s
        self._late_frame_count = self._late_frame_count + 1 if is_late else 0
        skip_inference = self._late_frame_count > _MAX_LATE_FRAMES
        self.flight_recorder.record_frame(frame)
        result = sorter.process_frame(frame, skip_inference=skip_inference)
        self.devices.ejector.schedule_pulses(result.pulses)
        self.statistics.record_step(frame, result, self.clock.get_time_s())
        self.flight_recorder.record_result(result, was_classified=not (skip_inference or result.inference_error))
        return result

    def _update_accounting(self, missed_pulses: list[Pulse]) -> None:
        now_s = self.clock.get_time_s()
        elapsed_s = now_s - self._last_tick_s
        self._last_tick_s = now_s
        if interrupting_alarms := [alarm for alarm in self.active_alarms if alarm.interrupts_inspection]:
            self._record_outage(interrupting_alarms[0].title, elapsed_s)
        is_diverted = self.conveyor.has_diverter and not self.outputs.diverter
        no_air = not self._is_belt_moving() or not self.active_alarms.keys().isdisjoint(_NO_AIR_ALARMS)
        self._dispositions.record_conditions(EjectionConditions(now_s, is_diverted, no_air), missed_pulses)
        ejector = self.devices.ejector
        self._dispositions.finalize_seeds(now_s if ejector.fault else min(now_s, ejector.resolved_until_s))
        is_feeding = self.outputs.feeder if self.conveyor.has_feeder else self._is_sorting
        if is_feeding:
            self._dispositions.interval_counts.feeding_s += elapsed_s
        if now_s >= self._interval_started_s + COUNT_INTERVAL_S:
            self._close_interval(now_s)

    def _is_belt_moving(self) -> bool:
        return self.conveyor.is_moving(self.supervisor_state, self.outputs)

    def _has_spun_up(self, now_s: float) -> bool:
        return now_s >= self._belt_started_s + self.conveyor.spin_up_s

    def _record_outage(self, cause: str, duration_s: float) -> None:
        self._uninspected_time.record_outage(cause, duration_s, self.supervisor_state, self.outputs)

    def _apply_good_loss(self, good_loss: float) -> None:
        self.sorter.switch_good_loss(self._recipes_by_good_loss[good_loss])
        self._adaptation_monitor.begin_run()
        self.criteria = _build_criteria(self.recipe, self.sorter.loaded_recipe)
        self.flight_recorder.set_recipe(self.recipe)

    def _collect_station_alarms(self, now_s: float) -> ActiveAlarms:
        should_be_at_speed = self.outputs.belt and self._has_spun_up(now_s)
        expected_speed_mm_s = self.sorter.scene.speed_mm_s if should_be_at_speed else None
        device_alarms = self.alarm_monitor.check_devices(expected_speed_mm_s, now_s)
        return device_alarms | self.camera_monitor.alarms | self._adaptation_monitor.alarms

    def _handle_new_alarm(self, alarm: Alarm, now_s: float) -> None:
        if alarm.interrupts_inspection:
            outage_s = max(now_s - self.camera_monitor.last_valid_frame_s, _FAULT_DETECTION_DELAY_S)
            self._record_outage(alarm.title, outage_s)
        is_flight_due = now_s > self._last_flight_s.get(alarm, -math.inf) + _MIN_FLIGHT_INTERVAL_S
        if is_flight_due and alarm not in _ALARMS_WITHOUT_FLIGHT:
            directory = self.save_flight_recording(alarm.name.lower().replace("_", "-"))
            self._last_flight_s[alarm] = now_s if directory else -math.inf

    def _adjust_outputs(self, requested: LineOutputs, now_s: float) -> LineOutputs:
        if requested.belt and not self.outputs.belt:
            self._belt_started_s = now_s
        return requested._replace(feed_rate=self.alarm_monitor.product_monitor.feed_rate)

    def _handle_state_change(self, previous: SupervisorState) -> None:
        self._uninspected_time.record_state_change(previous, self.supervisor_state, self.outputs)
        is_resuming = self.supervisor_state.state in SPIN_UP_STATES and self._adaptation_monitor.alarms
        if is_resuming or self.supervisor_state.state is PackMlState.STARTING:
            self._adaptation_monitor.restart_feed()
            self.flight_recorder.invalidate_buffer()
            self._update_alarms(self.clock.get_time_s())
        if self.supervisor_state.state is PackMlState.ABORTING:
            self.devices.ejector.cancel_pulses()
        if self.supervisor_state.state in AT_REST_STATES:
            self._finish_run()

    def _finish_run(self) -> None:
        if self._is_sorting:
            self._is_sorting = False
            result = self.sorter.process_frame(None)
            self.statistics.record_step(None, result)
            self._dispositions.add_verdicts(result.verdicts)
        self._finalize_all_seeds(self.devices.ejector.poll_missed_pulses())
        self._close_interval(self.clock.get_time_s())

    def _finalize_all_seeds(self, missed_pulses: list[Pulse]) -> None:
        """Record every pending seed. Those that have not yet reached the valves will get no air."""
        conditions = EjectionConditions(self.clock.get_time_s(), self.conveyor.has_diverter, no_air=True)
        self._dispositions.record_conditions(conditions, missed_pulses)
        self._dispositions.finalize_seeds(math.inf)

    def _close_interval(self, now_s: float) -> None:
        interval = self._dispositions.close_interval()
        self.last_interval = interval
        self._interval_started_s = now_s
        self.lot_recorder.record_interval(interval)
        self._adaptation_monitor.record_adaptation(now_s)
        camera = self.camera_monitor
        self.alarm_monitor.check_interval(interval, self.sorter, camera.frame_count, camera.dropped_frame_count, now_s)


def _build_criteria(recipe: Recipe, loaded_recipe: LoadedRecipe) -> SortingCriteria:
    thresholds = loaded_recipe.thresholds
    return SortingCriteria(
        variety=loaded_recipe.variety,
        runtime=loaded_recipe.runtime.name,
        model=recipe.model.name,
        model_digest=loaded_recipe.model_digest,
        expected_loss=thresholds.expected_loss,
        expected_removal=thresholds.expected_removal,
        effective_sample_sizes=thresholds.effective_sample_sizes,
        crop_mm_per_px=loaded_recipe.crop_format.mm_per_px,
    )
