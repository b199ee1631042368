"""Manual control of a belt machine's valves, belt and camera during calibration.

The machine moves only inside these methods, and never while a prompt is open.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from seedline.calibration.profile_editor import BeltProfileEditor
from seedline.calibration.technician import PromptTopic, StepError, Technician, TechnicianPrompt
from seedline.edge.belt.devices import BeltDevices
from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT
from seedline.edge.records import persistent_state
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.maintenance_guard import MaintenanceGuard
from seedline.hardware.cameras.base import Camera, Frame
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineOutputs
from seedline.models.arrays import ImageArray

MAX_FEED_SEEDS_PER_S = 15.0  # the highest rate at which a technician can feed single seeds by hand
_MAX_SEEDS_PER_MM = 0.04  # of belt length; at a higher density the seeds would often touch
_POLL_INTERVAL_S = 0.02
_INPUT_DRAIN_S = 0.1  # for the link to deliver the input changes that it queued
_FIRST_SEED_TIMEOUT_S = 20.0
_EXTRA_SEED_TIMEOUT_S = 0.7  # between seeds, once the requested number has been detected
_MISSING_SEED_TIMEOUT_S = 3.0  # between seeds, before then
_MISSING_SEED_TIMEOUT_PERIODS = 12  # the same timeout in feed periods, if that is longer
_TEST_PULSE_S = 0.04
_TEST_PULSE_INTERVAL_S = 0.5
# The diverter is set to the accept side, so that only ejected seeds reach the reject bin.
_BELT_RUNNING_OUTPUTS = LineOutputs(belt=True, diverter=True, amber=True)


class ManualValveControl:
    """Operates the valves and the line I/O outside a lot, and monitors faults and the emergency stop."""

    def __init__(self, profile: BeltProfile, devices: BeltDevices, technician: Technician) -> None:
        self._profile = profile
        self.devices = devices
        self.technician = technician
        self.clock = devices.clock
        persist_latch = partial(persistent_state.latch_alarm, profile, description="during calibration")
        self._guard = MaintenanceGuard(devices.io, devices.clock, persist_latch)
        self.missed_pulses: set[Pulse] = set()
        self.chute_count = 0  # cumulative; unlike the 16-bit register, it does not wrap
        self._last_chute_register = devices.io.inputs.chute_count if devices.io else 0

    @property
    def max_pulse_s(self) -> float:
        """The longest pulse that the ejector allows, which is infinite if it has no limit."""
        return float(getattr(self._profile.ejector, "max_on_ms", math.inf)) / 1e3

    def poll_devices(self) -> None:
        """Read the inputs and refresh the outputs. Raise on cancellation, a device fault or an emergency stop."""
        self.technician.raise_if_cancelled()
        ejector = self.devices.ejector
        io = self.devices.io
        self.missed_pulses.update(ejector.poll_missed_pulses())
        self._read_inputs()
        if fault := ejector.fault or (io and io.fault):
            raise DeviceError(fault)
        self._guard.refresh_outputs()

    def drain_inputs(self) -> None:
        """Process the input changes that the link queued while nothing read it, such as during a prompt.

        This detects an emergency stop that was pressed and released in that time.
        """
        if self.devices.io:
            self._read_inputs()
            self.clock.sleep_until(self.clock.get_time_s() + _INPUT_DRAIN_S)
            self._read_inputs()

    @contextmanager
    def guard_outputs(self) -> Iterator[None]:
        """Turn all outputs off if the block raises, and latch any emergency stop that was pressed during the block."""
        self.poll_devices()
        try:
            yield
        except BaseException:
            self.write_outputs(LineOutputs())
            self.devices.ejector.cancel_pulses()
            if not self._guard.is_latched:
                self.drain_inputs()
            raise
        self.drain_inputs()
        self.poll_devices()

    def write_outputs(self, outputs: LineOutputs) -> None:
        """Set the line outputs. `poll_devices` then keeps refreshing them."""
        self._guard.write_outputs(outputs)

    def wait_and_poll(self, duration_s: float) -> None:
        """Wait for `duration_s`, calling `poll_devices` periodically."""
        end_s = self.clock.get_time_s() + duration_s
        self.poll_devices()
        while (now_s := self.clock.get_time_s()) < end_s:
            self.clock.sleep_until(min(now_s + _POLL_INTERVAL_S, end_s))
            self.poll_devices()

    def schedule_pulses(self, pulses: Sequence[Pulse]) -> None:
        """Send `pulses` to the ejector. Raise `StepError` if the air pressure is low."""
        if pulses and self.devices.io and not self.devices.io.inputs.air_ok:
            raise StepError("Air pressure", "low", "good", Alarm.AIR_LOW.remedy)
        self.devices.ejector.schedule_pulses(pulses)

    def fire_test_pulses(self, outputs: Sequence[int]) -> None:
        """Pulse each of `outputs` in order, slowly enough for a technician to observe."""
        pulse_s = min(max(_TEST_PULSE_S, self._profile.ejector.pulse_ms / 1e3), self.max_pulse_s)
        self.drain_inputs()
        for output in outputs:
            self.poll_devices()
            open_s = self.clock.get_time_s() + self.devices.ejector.timing.lead_time_s + _TEST_PULSE_INTERVAL_S / 5
            self.schedule_pulses([Pulse(output, open_s, open_s + pulse_s)])
            self.wait_and_poll(open_s - self.clock.get_time_s() + pulse_s + _TEST_PULSE_INTERVAL_S * 4 / 5)

    def _read_inputs(self) -> None:
        if not (io := self.devices.io):
            return
        if self._guard.poll_inputs():
            self.write_outputs(LineOutputs())
            self.devices.ejector.cancel_pulses()
            self._guard.latch_emergency_stop()
            raise persistent_state.make_reset_required_error(self._profile, Alarm.EMERGENCY_STOP)
        self.chute_count += (io.inputs.chute_count - self._last_chute_register) % 0x10000
        self._last_chute_register = io.inputs.chute_count


class CalibrationMachine(ManualValveControl):
    """Adds control of the camera, the belt and the feeder to `ManualValveControl`.

    The technician is asked to switch any device that has no line I/O output.
    """

    def __init__(
        self,
        editor: BeltProfileEditor,
        recipe: Recipe | None,
        devices: BeltDevices,
        camera: Camera,
        technician: Technician,
    ) -> None:
        super().__init__(editor.profile, devices, technician)
        self.editor = editor
        self.recipe = recipe
        self._camera = camera
        self._coils = devices.io.wiring.coils if devices.io else {}
        self.chute_travel_s = devices.io.wiring.chute[1] if devices.io and devices.io.wiring.chute else None
        self.test_seed_count = 0
        self.manual_count_total = 0
        self._is_started_manually: bool | None = None  # None until the technician has confirmed a start or a stop
        self._scene_topic: PromptTopic | None = None
        self._empty_images: list[ImageArray] = []
        self._chute_count_at_start = 0

    @property
    def profile(self) -> BeltProfile:
        """The profile, including the changes that are not yet saved."""
        return self.editor.profile

    def request_scene(self, topic: PromptTopic, text: str) -> None:
        """Stop the belt and ask the technician to set up the scene `topic`, unless it is already set up."""
        self.ensure_belt_stopped()
        if topic is not self._scene_topic:
            self.technician.request_action(TechnicianPrompt(topic, text))
        self._scene_topic = topic
        self._empty_images = []

    def clear_cached_scene(self) -> None:
        """Invalidate the current scene, since the technician may have changed it after a failed step."""
        self._scene_topic = None
        self._empty_images = []

    def ensure_belt_stopped(self) -> None:
        """Ask the technician to stop the belt, if it is switched manually and may be running."""
        if "belt" not in self._coils and self._is_started_manually is not False:
            self.technician.request_action(TechnicianPrompt(PromptTopic.STOP_BELT, "Stop the feeder and the belt."))
            self._is_started_manually = False

    def capture_images(self, count: int) -> list[ImageArray]:
        """Return the next `count` camera images."""
        return [frame.pixels for _, frame in zip(range(count), self._read_frames(), strict=False)]

    def capture_mean_image(self) -> ImageArray:
        """Return the mean of the next few camera images, which has less noise than one."""
        return compute_mean_image(self.capture_images(PREVIEW_FRAME_COUNT))

    def get_empty_belt_images(self) -> list[ImageArray]:
        """Return images of the moving, empty belt. They are captured on first use after a change of scene."""
        if not self._empty_images:
            self.request_scene(
                PromptTopic.CLEAR_BELT, "Take everything off the belt, empty the feeder, and stand clear."
            )
            with self._run_belt():
                self._empty_images = self.capture_images(PREVIEW_FRAME_COUNT)
        return self._empty_images

    def feed_sample(
        self,
        topic: PromptTopic,
        seed_count: int,
        description: str,
        process_frame: Callable[[Frame], int],
        seeds_per_s: float = MAX_FEED_SEEDS_PER_S,
    ) -> None:
        """Run the line while the technician feeds about `seed_count` seeds, which `description` describes.

        `process_frame` receives each frame and returns the number of new seeds in it. Raise `StepError` if far too few
        or far too many seeds are detected.
        """
        self._request_belt_start()
        start_condition = "When the feeder starts" if "feeder" in self._coils else "Once you have confirmed"
        seeds_per_s = max(math.floor(min(seeds_per_s, _MAX_SEEDS_PER_MM * self.profile.belt.speed_mm_s)), 1)
        text = (
            f"Empty the reject bin. {start_condition}, feed {description}. "
            f"Feed them one by one, at about {seeds_per_s} per second."
        )
        self.technician.request_action(TechnicianPrompt(topic, text, seed_count, seeds_per_s=seeds_per_s))
        timeout_s = max(_MISSING_SEED_TIMEOUT_S, _MISSING_SEED_TIMEOUT_PERIODS / seeds_per_s)
        self.missed_pulses.clear()
        with self._run_belt():
            self._chute_count_at_start = self.chute_count
            detected_count = 0
            self.write_outputs(_BELT_RUNNING_OUTPUTS._replace(feeder=True))
            end_s = self.clock.get_time_s() + _FIRST_SEED_TIMEOUT_S
            for frame in self._read_frames():
                if new_count := process_frame(frame):
                    detected_count += new_count
                    end_s = frame.exposed_s + (_EXTRA_SEED_TIMEOUT_S if detected_count >= seed_count else timeout_s)
                if frame.exposed_s > end_s:
                    break
                if detected_count > 5 * seed_count + 200:
                    remedy = "Empty the hopper, and wipe the belt and the camera's window."
                    raise StepError("Test seeds", f"over {detected_count - 1}", f"about {seed_count}", remedy)
            self.write_outputs(_BELT_RUNNING_OUTPUTS)
            transit_time_s = self.profile.ejector.distance_mm / self.profile.belt.speed_mm_s
            # The belt may be at its slow speed.
            self.wait_and_poll(3 * transit_time_s + self.profile.supervisor.drain_s)
        self.test_seed_count += detected_count
        if detected_count < seed_count / 3:
            remedy = "Check that the seeds reach the belt and contrast with it."
            raise StepError("Test seeds", f"{detected_count} seen", f"at least {math.ceil(seed_count / 3)}", remedy)

    def count_rejects(self, max_count: int) -> int:
        """Return the number of seeds ejected from the last sample, from the chute sensor or the technician."""
        if self.chute_travel_s:
            return self.chute_count - self._chute_count_at_start
        return self.ask_count(PromptTopic.COUNT_MARKED, "How many seeds are in the reject bin?", max_count)

    def ask_count(self, topic: PromptTopic, question: str, max_count: int) -> int:
        """Ask the technician for a count from 0 to `max_count`."""
        self.manual_count_total += 1
        return round(self.technician.ask_number(TechnicianPrompt(topic, question), 0, max_count, is_integer=True))

    def _request_belt_start(self) -> None:
        if "belt" not in self._coils and not self._is_started_manually:
            feeder = "" if "feeder" in self._coils else " and the empty feeder"
            self.technician.request_action(
                TechnicianPrompt(PromptTopic.START_BELT, f"Start the belt{feeder}, and let it reach its speed.")
            )
            self._is_started_manually = True

    @contextmanager
    def _run_belt(self) -> Iterator[None]:
        """Run the belt for the duration of the block."""
        self._request_belt_start()
        self.drain_inputs()
        self.poll_devices()
        try:
            self.write_outputs(_BELT_RUNNING_OUTPUTS)
            self.wait_and_poll(self.profile.supervisor.spin_up_s if "belt" in self._coils else 0.0)
            yield
        finally:
            self.write_outputs(LineOutputs())

    def _read_frames(self) -> Iterator[Frame]:
        """Yield the frames exposed from now on, skipping any that the camera buffered during a prompt."""
        start_s = self.clock.get_time_s()
        while frame := self._camera.read():
            self.poll_devices()
            if frame.exposed_s >= start_s:
                yield frame
        raise self.profile.make_error(
            "camera", "the camera returned no more frames. Calibration needs a live or a simulated camera."
        )


def compute_mean_image(images: Sequence[ImageArray]) -> ImageArray:
    """Return the per-pixel mean of `images`, as an 8-bit image."""
    total = sum(image.astype(np.float32) for image in images)
    return np.asarray(total / len(images)).round().astype(np.uint8)
