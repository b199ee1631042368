"""The camera interfaces, the frame type, and frame pacing for recorded and simulated cameras."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from seedline.hardware.clock import Clock

Image = NDArray[Any]
"""A uint8 array of shape (rows, columns, channels), with one channel for grayscale or three for BGR.

The images of a camera that keeps its bit depth are uint16 if it has more than 8 bits.
"""

BUFFERED_FRAMES = 8


@dataclass(frozen=True, slots=True)
class Frame:
    """One image of a camera stream, with its number and its time on the machine clock."""

    number: int  # counts exposures from 0, so a gap shows that frames were dropped
    exposed_s: float  # the middle of the exposure; for a line-scan frame, that of its last line
    pixels: Image


class Camera(Protocol):
    """A source of numbered and timed frames: a live camera, a recording or a simulator."""

    @property
    def incomplete_count(self) -> int:
        """The number of damaged frames. They are not delivered, so each also leaves a gap in the frame numbers."""

    def capture_preview(self, count: int) -> list[Image]:
        """Return between 1 and `count` consecutive images. Call it before sorting starts."""

    def read(self) -> Frame | None:
        """Wait for the next frame, and return None at the end of the stream. The first call starts the stream.

        A live camera's stream has no end. After a timeout it raises `DeviceError`, and must be closed and reopened.
        """

    def close(self) -> None:
        """Release the camera. It may be called twice, and does not block on a lost device."""


@dataclass(frozen=True, slots=True)
class CapturedImage:
    """An image from a camera plugin. Without a timestamp or a frame number, it is timed by its arrival."""

    pixels: Image  # uint8 or uint16, in grayscale, BGR or BGRA; Seedline copies it
    timestamp_s: float | None = None  # on the camera's own clock, from any origin
    frame_number: int | None = None  # the camera's frame counter, which is used if there is no timestamp
    is_complete: bool = True  # a damaged image is counted and discarded


class ImageSource(Protocol):
    """The open camera of a plugin. One acquisition thread calls both methods, so they may block."""

    def capture_image(self) -> CapturedImage | None:
        """Wait for the next image. Return None if none arrived within the device's own timeout."""

    def close(self) -> None:
        """Release the camera."""


class FramePacer:
    """Paces a recorded or simulated camera. Like a real one, it drops frames beyond `BUFFERED_FRAMES`."""

    def __init__(self, clock: Clock, fps: float, delivery_delay_s: float = 0.0) -> None:
        self._clock = clock
        self._fps = fps
        self._delivery_delay_s = delivery_delay_s
        self._first_exposure_s: float | None = None
        self._frame_number = -1

    def schedule_next_exposure(self) -> tuple[int, float]:
        """Advance to the oldest frame that has not been dropped, and return its number and its exposure time."""
        now_s = self._clock.get_time_s()
        if self._first_exposure_s is None:
            self._first_exposure_s = now_s
        newest_number = math.floor((now_s - self._delivery_delay_s - self._first_exposure_s) * self._fps)
        self._frame_number = max(self._frame_number + 1, newest_number - BUFFERED_FRAMES + 1)
        return self._frame_number, self._first_exposure_s + self._frame_number / self._fps

    def wait_for_readout(self, exposed_s: float) -> None:
        """Sleep until the frame that was exposed at `exposed_s` would have been delivered."""
        self._clock.sleep_until(exposed_s + self._delivery_delay_s)
