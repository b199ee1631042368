"""Adapts the `ImageSource` of a camera plugin to the `CameraDriver` interface."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from seedline.hardware.cameras.base import CapturedImage, ImageSource
from seedline.hardware.cameras.driver import RawFrame, normalize_image
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError, wrap_plugin_error

_RETRY_INTERVAL_S = 0.001  # keeps a source that returns None immediately from occupying a core


class PluginCameraDriver:
    """Validates, copies and timestamps the images of a plugin, and converts its exceptions to `DeviceError`."""

    def __init__(
        self,
        name: str,
        open_source: Callable[[], ImageSource],
        clock: Clock,
        *,
        fps: float,
        exposure_s: float,
        mono: bool,
        keep_bit_depth: bool,
    ) -> None:
        self.name = name
        self.exposure_s = exposure_s
        self.incomplete_count = 0
        self._clock = clock
        self._fps = fps
        self._mono = mono
        self._keep_bit_depth = keep_bit_depth
        self._shape: tuple[int, ...] | None = None
        try:
            self._source = open_source()
        except Exception as error:
            raise wrap_plugin_error(name, error) from error

    def capture_frame(self) -> RawFrame | None:
        """Return the plugin's next image, or None if none arrived or it is damaged or has changed its shape."""
        captured = self._source.capture_image()
        arrival_s = self._clock.get_time_s()
        if captured is None:
            self._clock.sleep_until(arrival_s + _RETRY_INTERVAL_S)
            return None
        if not isinstance(captured, CapturedImage):
            raise DeviceError(f"capture_image returned {type(captured).__name__}, not a CapturedImage")
        if not captured.is_complete:
            self.incomplete_count += 1
            return None
        image = np.array(captured.pixels, order="C")  # a copy, because the plugin may reuse its buffer
        if image.dtype not in (np.uint8, np.uint16) or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
            raise DeviceError(
                f"capture_image returned {image.dtype} pixels of shape {image.shape}, "
                "not uint8 or uint16 with 1, 3 or 4 channels"
            )
        self._shape = self._shape or image.shape
        if image.shape != self._shape:
            self.incomplete_count += 1
            return None
        pixels = normalize_image(image, mono=self._mono, keep_bit_depth=self._keep_bit_depth)
        if captured.timestamp_s is None and captured.frame_number is not None:
            return RawFrame(pixels, captured.frame_number / self._fps, arrival_s, is_frame_count=True)
        # A timestamp that never advances makes `FrameTimestamper` use the arrival times.
        return RawFrame(pixels, captured.timestamp_s or 0.0, arrival_s)

    def close(self) -> None:
        """Release the plugin's camera, and ignore errors, because the device may already be lost."""
        with suppress(Exception):
            self._source.close()
