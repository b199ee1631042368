"""Running a sample down the belt to collect training crops. Nothing is classified, so nothing is accepted."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from seedline.edge.belt.alarm_monitor import BeltAlarmMonitor, ProductAlarmMonitor
from seedline.edge.belt.camera_monitor import CameraMonitor
from seedline.edge.belt.conveyor import Conveyor
from seedline.edge.belt.devices import BeltDevices, open_belt_devices
from seedline.edge.belt.feasibility import check_line_io
from seedline.edge.belt.pipeline.pulse_planner import PulsePlanner
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.seed_extractor import SeedExtractor
from seedline.edge.belt.pipeline.sorter import TimingBudget
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.edge.belt.pipeline.verdicts import SeedBatch
from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT, build_scene
from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.records import persistent_state
from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
from seedline.edge.settings.cameras import FileCameraSettings, SimulatedCameraSettings
from seedline.edge.supervision import state_machine
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm, AlarmReaction
from seedline.edge.supervision.output_refresher import OutputRefresher
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlCommand, PackMlState, SupervisorState
from seedline.hardware.cameras.base import Camera, Frame
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.errors import DeviceError
from seedline.hardware.host.latency import StageTimer
from seedline.models.crop_format import CropFormat
from seedline.models.errors import WarningCallback

MAX_SEED_LENGTH_MM = 25.0
_MAX_CROP_SIDE_PX = 640
_EMPTY_HOPPER_TIMEOUT_S = 30.0  # without a seed for this long, the hopper is assumed to be empty


def capture_samples(
    profile: BeltInspectionProfile,
    mm_per_px: float,
    clock: Clock,
    should_stop: Callable[[], bool],
    warn: WarningCallback,
) -> Generator[SeedBatch, None, None]:
    """Yield each frame's seeds with crops at `mm_per_px`, until `should_stop` returns True or the seed runs out.

    A recording is played once, and no device is opened for it. On a live line, a fault raises DeviceError. Without an
    `ejector` section, only the camera is opened, and the sample is not ejected.
    """
    if isinstance(profile.camera, FileCameraSettings):
        with closing(open_camera(profile.camera.model_copy(update={"loop": False}), VirtualClock())) as camera:
            scene = build_scene(profile, camera.capture_preview(PREVIEW_FRAME_COUNT), None, (), warn)
            extractor, _ = _create_extractor(scene, mm_per_px, scene.lead_time_without_valves_s)
            while not should_stop() and (frame := camera.read()):
                yield extractor.extract_seeds(frame)
            yield extractor.flush_seeds()
        return
    if not (profile.ejector or profile.io or isinstance(profile.camera, SimulatedCameraSettings)):
        with acquire_process_lock(profile.lock_name), closing(open_camera(profile.camera, clock)) as camera:
            warn("There is no `ejector` section, so the sample is not ejected. Remove the accept bin.")
            yield from _capture_without_valves(profile, camera, clock, mm_per_px, should_stop, warn)
        return
    profile = profile.require_ejector("With an `io` section or a simulated camera, a capture runs the whole line.")
    with (
        acquire_process_lock(profile.lock_name),
        open_belt_devices(profile, None, clock) as devices,
        closing(devices.open_camera()) as camera,
    ):
        check_line_io(profile)
        yield from _LiveCapture(profile, devices, camera, mm_per_px, warn).capture_batches(should_stop)


def _capture_without_valves(
    profile: BeltInspectionProfile,
    camera: Camera,
    clock: Clock,
    mm_per_px: float,
    should_stop: Callable[[], bool],
    warn: WarningCallback,
) -> Iterator[SeedBatch]:
    """Yield each frame's seeds from a live `camera` over a belt that the operator runs."""
    preview = camera.capture_preview(PREVIEW_FRAME_COUNT)
    scene = build_scene(profile, preview, None, (), warn)
    camera_monitor = CameraMonitor(camera, None, clock, scene, preview)
    extractor, state = _create_extractor(scene, mm_per_px, scene.lead_time_without_valves_s)
    last_seed_s = clock.get_time_s()
    while not should_stop() and clock.get_time_s() <= last_seed_s + _EMPTY_HOPPER_TIMEOUT_S:
        frame = camera_monitor.read_frame(seeds_in_view=False)
        alarms = camera_monitor.alarms | ({Alarm.BELT_STOPPED: ""} if state.tracker.is_lost else {})
        for alarm, detail in alarms.items():
            if alarm.reaction is not AlarmReaction.WARN:
                raise DeviceError(alarm.format_message(detail))
        if frame:
            batch = extractor.extract_seeds(frame)
            if batch.seeds:
                last_seed_s = clock.get_time_s()
            yield batch


class _LiveCapture:
    """A capture on a live line. The belt starts and drains as for a lot, but the diverter stays on the reject side."""

    def __init__(
        self, profile: BeltProfile, devices: BeltDevices, camera: Camera, mm_per_px: float, warn: WarningCallback
    ) -> None:
        self._profile = profile
        self._devices = devices
        preview = camera.capture_preview(PREVIEW_FRAME_COUNT)
        self._scene = build_scene(profile, preview, None, (), warn)
        self._conveyor = Conveyor.from_line_io(devices.io, profile.supervisor)
        self._config = self._conveyor.build_supervisor_config(profile.supervisor, self._scene.transit_time_s)
        self._camera_monitor = CameraMonitor(camera, None, devices.clock, self._scene, preview)
        link = devices.ejector.timing
        self._planner = PulsePlanner(profile.ejector, link.jitter_s, PulseSchedule(profile.ejector.min_gap_ms / 1e3))
        lead_time_s = (
            self._planner.lead_time_s + link.lead_time_s + TimingBudget().reserve_s + profile.camera.delivery_delay_s
        )
        self._extractor, self._pipeline_state = _create_extractor(self._scene, mm_per_px, lead_time_s)
        product_monitor = ProductAlarmMonitor(profile.ejector, max_reject=1, travel_s=0)
        self._alarm_monitor = BeltAlarmMonitor(devices.ejector, devices.io, product_monitor)
        self._refresher = OutputRefresher(devices.io)
        if not self._conveyor.has_diverter:
            warn("There is no diverter, so the valves eject the sample. Some seeds will pass: remove the accept bin.")

    def capture_batches(self, should_stop: Callable[[], bool]) -> Iterator[SeedBatch]:
        """Run the belt and yield each frame's seeds. After a fault, stop the belt and raise DeviceError."""
        clock = self._devices.clock
        persistent_state.begin_sample_capture(self._profile, self._devices.io)
        started_s = clock.get_time_s()
        last_seed_s = started_s
        state = SupervisorState(PackMlState.STARTING, started_s)
        faults: ActiveAlarms = {}
        while state.state not in AT_REST_STATES:
            frame = self._camera_monitor.read_frame(seeds_in_view=False)
            now_s = clock.get_time_s()
            is_at_speed = self._refresher.outputs.belt and now_s >= started_s + self._conveyor.spin_up_s
            if frame and is_at_speed:
                batch = self._process_frame(frame, now_s)
                if batch.seeds:
                    last_seed_s = now_s
                if state.state is not PackMlState.STARTING:  # until then, the seeds are leftovers of an earlier lot
                    yield batch
            alarms = self._poll_devices(now_s, is_at_speed=is_at_speed)
            faults |= {alarm: detail for alarm, detail in alarms.items() if alarm.reaction is not AlarmReaction.WARN}
            is_finished = bool(faults) or should_stop() or now_s > last_seed_s + _EMPTY_HOPPER_TIMEOUT_S
            state = self._step_supervisor(state, alarms, now_s, is_finished=is_finished)
        if faults:
            alarm, detail = next(iter(faults.items()))
            raise DeviceError(alarm.format_message(detail))

    def _process_frame(self, frame: Frame, now_s: float) -> SeedBatch:
        batch = self._extractor.extract_seeds(frame)
        if not self._conveyor.has_diverter:
            pulses = [pulse for seed in batch.seeds for pulse in self._planner.plan_seed_pulses(seed)]
            self._devices.ejector.schedule_pulses(pulses)
        if self._pipeline_state.tracker.is_lost:
            self._alarm_monitor.raise_alarm(Alarm.BELT_STOPPED, "", now_s)
        return batch

    def _poll_devices(self, now_s: float, *, is_at_speed: bool) -> ActiveAlarms:
        self._devices.ejector.poll_missed_pulses()
        if self._devices.io:
            self._devices.io.poll_inputs()
        expected_speed_mm_s = self._scene.speed_mm_s if is_at_speed else None
        return self._alarm_monitor.check_devices(expected_speed_mm_s, now_s) | self._camera_monitor.alarms

    def _step_supervisor(
        self, previous: SupervisorState, alarms: ActiveAlarms, now_s: float, *, is_finished: bool
    ) -> SupervisorState:
        """Advance the state machine, write its outputs, and only then persist a newly latched alarm."""
        state = state_machine.advance_state(previous, alarms, now_s, self._config)
        if is_finished and not state_machine.get_rejection_reason(state, PackMlCommand.STOP, ()):
            state = state_machine.apply_command(state, PackMlCommand.STOP, now_s)
        outputs = state_machine.compute_outputs(state, alarms, self._config)._replace(diverter=False)
        self._refresher.refresh_outputs(outputs, now_s)
        if state.latched_alarm and state.latched_alarm is not previous.latched_alarm:
            persistent_state.latch_alarm(self._profile, state.latched_alarm, "during a capture")
        return state


def _create_extractor(scene: BeltScene, mm_per_px: float, lead_time_s: float) -> tuple[SeedExtractor, PipelineState]:
    side_px = min(math.ceil(MAX_SEED_LENGTH_MM / mm_per_px), _MAX_CROP_SIDE_PX)
    state = PipelineState(scene.create_tracker(), PulseSchedule(0))
    return SeedExtractor(scene, CropFormat(side_px, side_px, mm_per_px), lead_time_s, state, StageTimer()), state
