"""The driver for USB and other Video4Linux cameras."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import cv2

from seedline.hardware.cameras.base import BUFFERED_FRAMES
from seedline.hardware.cameras.driver import verify_setting
from seedline.hardware.cameras.opencv import OpenCvDriver
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError

_UNSUPPORTED = -1  # the value that OpenCV reads from a control that the camera lacks
_EXPOSURE_STEP_MS = 0.1
_16_BIT_FORMATS = [int.from_bytes(name, "little") for name in (b"Y10 ", b"Y12 ", b"Y16 ")]
_MANUAL_MODES = (
    ("exposure", cv2.CAP_PROP_AUTO_EXPOSURE, 1),  # V4L2_EXPOSURE_MANUAL; 0 is automatic
    ("white balance", cv2.CAP_PROP_AUTO_WB, 0),
    ("focus", cv2.CAP_PROP_AUTOFOCUS, 0),
)


@dataclass(frozen=True, slots=True)
class V4l2Config:
    """The settings of a Video4Linux camera. Fields are filled by name from the profile's `camera` section."""

    device: Path
    fps: float
    width_px: int | None
    height_px: int | None
    pixel_format: str | None
    exposure_ms: float | None
    gain: float | None
    white_balance: int | None
    mono: bool
    keep_bit_depth: bool


def open_v4l2(config: V4l2Config, clock: Clock) -> OpenCvDriver:
    """Open the camera, turn its automatic modes off, and apply and verify `config`."""
    device = config.device
    if not device.exists():
        raise DeviceError(f"{device}: there is no such camera. Check the cable, and look in /dev/v4l/by-id.")
    if not os.access(device, os.R_OK | os.W_OK):
        raise DeviceError(f"{device}: permission denied. Run `sudo usermod -aG video $USER`, and log in again.")
    # A grab from an unresponsive camera blocks for this many seconds, which delays reconnection. The default is 10.
    os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "2")
    video = cv2.VideoCapture(str(device), cv2.CAP_V4L2)
    with ExitStack() as on_failure:
        on_failure.callback(video.release)
        if not video.isOpened():
            raise DeviceError(
                f"{device}: it is in use, or is not a capture device. Stop the program that `fuser {device}` names, "
                "or choose another device from `v4l2-ctl --list-devices`."
            )
        _set_format(video, config)
        _set_manual_controls(video, config)
        exposure_s = max(video.get(cv2.CAP_PROP_EXPOSURE), 0) * _EXPOSURE_STEP_MS / 1e3
        mono = config.mono or config.pixel_format == "GREY"
        driver = OpenCvDriver(str(device), video, clock, exposure_s, mono=mono, keep_bit_depth=config.keep_bit_depth)
        on_failure.pop_all()
    return driver


def _set_format(video: cv2.VideoCapture, config: V4l2Config) -> None:
    """Set the pixel format, the frame size and the frame rate, in that order, because each limits the next."""
    name = str(config.device)
    if config.pixel_format:
        fourcc = int.from_bytes(config.pixel_format.ljust(4).encode(), "little")
        video.set(cv2.CAP_PROP_FOURCC, fourcc)
        if video.get(cv2.CAP_PROP_FOURCC) != fourcc:
            raise DeviceError(
                f"{name}: the camera has no format {config.pixel_format}. "
                f"Set camera.pixel_format to one from `v4l2-ctl -d {name} --list-formats-ext`."
            )
    if config.keep_bit_depth and video.get(cv2.CAP_PROP_FOURCC) in _16_BIT_FORMATS:
        video.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # the conversion keeps only the upper 8 bits
    if config.width_px and config.height_px:
        video.set(cv2.CAP_PROP_FRAME_WIDTH, config.width_px)  # takes effect when the height is set
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, config.height_px)
        verify_setting(name, "width_px", config.width_px, video.get(cv2.CAP_PROP_FRAME_WIDTH))
        verify_setting(name, "height_px", config.height_px, video.get(cv2.CAP_PROP_FRAME_HEIGHT))
    video.set(cv2.CAP_PROP_BUFFERSIZE, BUFFERED_FRAMES)
    video.set(cv2.CAP_PROP_FPS, config.fps)
    if (fps := video.get(cv2.CAP_PROP_FPS)) > 0:  # some kernel drivers do not report it
        verify_setting(name, "fps", config.fps, fps, 0.01)


def _set_manual_controls(video: cv2.VideoCapture, config: V4l2Config) -> None:
    name = str(config.device)
    list_command = f"`v4l2-ctl -d {name} --list-ctrls-menus`"
    for mode, control, manual_value in _MANUAL_MODES:
        video.set(control, manual_value)
        if video.get(control) not in (manual_value, _UNSUPPORTED):
            raise DeviceError(
                f"{name}: automatic {mode} cannot be turned off, so images would vary with the seed on the belt. "
                f"Use a camera for which {list_command} shows a manual mode."
            )
    for key, control, requested, step in (
        ("exposure_ms", cv2.CAP_PROP_EXPOSURE, config.exposure_ms, _EXPOSURE_STEP_MS),
        ("gain", cv2.CAP_PROP_GAIN, config.gain, 1),
        ("white_balance", cv2.CAP_PROP_WB_TEMPERATURE, config.white_balance, 1),
    ):
        if requested is not None:
            video.set(control, round(requested / step))
            if (actual := video.get(control)) == _UNSUPPORTED:
                raise DeviceError(
                    f"{name}: the camera has no control for camera.{key}. Remove the key; see {list_command}."
                )
            verify_setting(name, key, requested, actual * step, 0.02)
