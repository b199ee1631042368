"""The interface between `LiveCamera` and a camera driver, and helpers that the drivers share."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image
from seedline.hardware.errors import DeviceError


@dataclass(frozen=True, slots=True)
class RawFrame:
    """An image as a driver delivers it, with its timestamp on the device's own clock."""

    pixels: Image  # must not share memory with the driver's buffer
    device_timestamp_s: float
    arrival_s: float  # on the machine clock
    is_frame_count: bool = False  # the camera has no clock, so the timestamp is its frame counter divided by fps


class CameraDriver(Protocol):
    """An open camera device. After it is opened, only one thread calls its methods."""

    name: str
    exposure_s: float

    @property
    def incomplete_count(self) -> int:
        """The number of damaged frames that were discarded."""

    def capture_frame(self) -> RawFrame | None:
        """Return the next complete frame, or None if none arrived. It may block indefinitely."""

    def close(self) -> None:
        """Release the device."""


def normalize_image(image: Image, *, mono: bool, keep_bit_depth: bool = False) -> Image:
    """Convert an 8- or 16-bit grayscale, BGR or BGRx image to the `Image` layout. It is copied only to convert it."""
    if image.dtype != np.uint8 and not keep_bit_depth:
        image = (image >> 8).astype(np.uint8)
    if image.ndim == 3 and image.shape[2] > 1:
        if mono:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        elif image.shape[2] == 4:
            image = cv2.cvtColor(image, cv2.COLOR_BGRA2BGR)
    return image.reshape(*image.shape[:2], -1)


def verify_setting(camera_name: str, key: str, requested: float, actual: float, tolerance: float = 0) -> None:
    """Raise `DeviceError` if the value read back differs from `requested` by more than the relative `tolerance`.

    Cameras round, clamp and ignore values without reporting an error.
    """
    if abs(actual - requested) > tolerance * abs(requested) + 1e-9:
        raise DeviceError(
            f"{camera_name}: camera.{key} is {requested:g}, but the camera reports {actual:g}. "
            "Use that value, or another that the camera supports."
        )
