"""Frame acquisition for a running belt, with detection of a lost or frozen camera, and reconnection."""

import contextlib
import math
from collections.abc import Callable, Sequence

from seedline.edge.belt.light_monitor import LightMonitor
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.hardware.cameras.base import Camera, Frame
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.models.arrays import ImageArray

_RECONNECT_INTERVAL_S = 0.5
_IDLE_SLEEP_S = 0.02
_FROZEN_REPEAT_COUNT = 4


class CameraMonitor:
    """Reads frames from a camera, keeps its alarms, and reconnects it after a fault.

    `reopen_camera` is None for a recording, because reopening it would play it again.
    """

    def __init__(
        self,
        camera: Camera,
        reopen_camera: Callable[[], Camera] | None,
        clock: Clock,
        scene: BeltScene,
        preview_images: Sequence[ImageArray],
    ) -> None:
        # Retained so that a new recipe does not estimate the background from a stopped belt with seed on it.
        self.preview_images = preview_images
        self.first_exposed_s: float | None = None
        self.has_ended = False
        self.frame_count = 0
        self.dropped_frame_count = 0
        self.last_valid_frame_s = clock.get_time_s()  # the exposure time of the last usable frame
        self._camera = camera
        self._reopen_camera = reopen_camera
        self._clock = clock
        self._scene = scene
        self._light_monitor = LightMonitor(scene)
        self._camera_alarms: ActiveAlarms = {}
        self._is_connected = True
        self._last_frame_number = -1
        self._last_pixel_sample = b""
        self._repeat_count = 0
        self._min_delivery_delay_s = math.inf  # from exposure to delivery
        self._next_frame_due_s = 0.0
        self._next_reconnect_s = 0.0

    @property
    def alarms(self) -> ActiveAlarms:
        """The active alarms of the camera and the illumination."""
        return self._light_monitor.alarms | self._camera_alarms

    @property
    def is_unavailable(self) -> bool:
        """Whether there are no usable frames, because the input ended, the camera is lost or the light failed."""
        return self.has_ended or not self._is_connected or self._light_monitor.has_failed

    def read_frame(self, *, seeds_in_view: bool) -> Frame | None:
        """Return the next frame, or None after a short wait if there is no usable one."""
        if not self._is_connected or self.has_ended:
            self._clock.sleep_until(self._clock.get_time_s() + _IDLE_SLEEP_S)
            self._reconnect_if_due()
            return None
        # Do not block on a slow camera, which would delay the reaction to other faults.
        if self._clock.get_time_s() + 2 * _IDLE_SLEEP_S < self._next_frame_due_s:
            self._clock.sleep_until(self._clock.get_time_s() + _IDLE_SLEEP_S)
            return None
        try:
            frame = self._camera.read()
        except DeviceError as error:
            self._mark_disconnected(Alarm.CAMERA_LOST, str(error))
            return None
        if frame is None:
            self.has_ended = True
            return None
        self._count_frame(frame)
        return frame if self._check_frame(frame, seeds_in_view=seeds_in_view) else None

    def close(self) -> None:
        """Close the camera."""
        self._camera.close()

    def _count_frame(self, frame: Frame) -> None:
        if not self.frame_count:
            self.first_exposed_s = frame.exposed_s - frame.number / self._scene.fps
        self._min_delivery_delay_s = min(self._min_delivery_delay_s, self._clock.get_time_s() - frame.exposed_s)
        self._next_frame_due_s = frame.exposed_s + self._min_delivery_delay_s + 1 / self._scene.fps
        self.frame_count += 1
        self.dropped_frame_count += frame.number - self._last_frame_number - 1
        self._last_frame_number = frame.number

    def _check_frame(self, frame: Frame, *, seeds_in_view: bool) -> bool:
        """Check `frame` for a frozen camera and for bad light, and return whether it may be sorted."""
        pixel_sample = frame.pixels[::16, ::16].tobytes()
        # Two identical frames are legitimate only if they show the empty belt and the camera has no noise.
        is_repeat = pixel_sample == self._last_pixel_sample and (
            seeds_in_view or self._scene.background.noise_threshold > 0
        )
        self._last_pixel_sample = pixel_sample
        self._repeat_count = self._repeat_count + 1 if is_repeat else 0
        # Black frames also repeat, but they indicate failed light.
        if self._repeat_count >= _FROZEN_REPEAT_COUNT and any(pixel_sample):
            self._mark_disconnected(Alarm.CAMERA_FROZEN, "")
            return False
        if not is_repeat or not any(pixel_sample):
            self._camera_alarms.clear()
            self._light_monitor.check_frame(frame)
            if not self._light_monitor.has_failed:
                self.last_valid_frame_s = frame.exposed_s
        return not (is_repeat and seeds_in_view)

    def _mark_disconnected(self, alarm: Alarm, detail: str) -> None:
        """Raise `alarm` and schedule a reconnection. Closing can be slow, so it waits until the feeder has stopped."""
        self._camera_alarms[alarm] = detail
        self._is_connected = self._reopen_camera is None
        self._next_reconnect_s = self._clock.get_time_s() + _RECONNECT_INTERVAL_S

    def _reconnect_if_due(self) -> None:
        if self.has_ended or self._reopen_camera is None or self._clock.get_time_s() < self._next_reconnect_s:
            return
        self.close()
        with contextlib.suppress(DeviceError):
            self._camera = self._reopen_camera()
            self._is_connected = True
            self._last_frame_number = -1
            self._repeat_count = 0
        self._next_reconnect_s = self._clock.get_time_s() + _RECONNECT_INTERVAL_S
