"""A camera driver for an open `cv2.VideoCapture` of any backend."""

import cv2

from seedline.hardware.cameras.driver import RawFrame, normalize_image
from seedline.hardware.clock import Clock

_RETRY_INTERVAL_S = 0.005
_MAX_BUFFER_AGE_S = 1.0


class OpenCvDriver:
    """A `CameraDriver` that reads frames and their timestamps from `video`."""

    def __init__(
        self, name: str, video: cv2.VideoCapture, clock: Clock, exposure_s: float, *, mono: bool, keep_bit_depth: bool
    ) -> None:
        self.name = name
        self.exposure_s = exposure_s
        self.incomplete_count = 0
        self._video = video
        self._clock = clock
        self._mono = mono
        self._keep_bit_depth = keep_bit_depth
        self._has_kernel_timestamps = video.getBackendName() == "V4L2"
        self._shape: tuple[int, ...] | None = None

    def capture_frame(self) -> RawFrame | None:
        """Return the next frame, or None if none arrived, it cannot be decoded, or its shape has changed."""
        if (timestamp_s := self._grab_frame()) is None:
            return None
        arrival_s = self._clock.get_time_s()
        if self._has_kernel_timestamps and 0 <= arrival_s - timestamp_s < _MAX_BUFFER_AGE_S:
            arrival_s = timestamp_s  # it is on the machine clock, and excludes the delay in this process
        try:
            is_decoded, image = self._video.retrieve()
        except cv2.error:  # for example, an empty JPEG
            is_decoded = False
        if not is_decoded or image.shape != (self._shape or image.shape):
            self.incomplete_count += 1
            return None
        self._shape = image.shape
        pixels = normalize_image(image, mono=self._mono, keep_bit_depth=self._keep_bit_depth)
        return RawFrame(pixels, timestamp_s, arrival_s)

    def close(self) -> None:
        """Release the device."""
        self._video.release()

    def _grab_frame(self) -> float | None:
        """Grab the next frame from the backend and return its timestamp, or return None if the grab failed."""
        if self._video.grab():
            return self._read_timestamp_s()
        # A signal makes a grab fail just as a disconnection does. Only the frame timeout distinguishes them.
        self._clock.sleep_until(self._clock.get_time_s() + _RETRY_INTERVAL_S)
        return None

    def _read_timestamp_s(self) -> float:
        return self._video.get(cv2.CAP_PROP_POS_MSEC) / 1e3
