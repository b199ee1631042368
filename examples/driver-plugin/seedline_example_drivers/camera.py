"""A camera that reads raw BGR frames from the standard output of a command."""

import io
import subprocess
from typing import cast

import numpy as np
from pydantic import Field

import seedline


class RawCommandCameraSettings(seedline.PluginCameraSettings):
    """The profile keys of the `raw-command` camera."""

    command: list[str] = Field(min_length=1)
    width_px: int = Field(gt=0)
    height_px: int = Field(gt=0)

    def open_source(self) -> seedline.ImageSource:
        """Start the command."""
        return RawCommandSource(self)


class RawCommandSource:
    """A running command that writes one frame after another."""

    def __init__(self, settings: RawCommandCameraSettings) -> None:
        self._buffer = np.empty((settings.height_px, settings.width_px, 3), np.uint8)
        self._frame_number = -1
        self._process = subprocess.Popen(settings.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)  # noqa: S603
        self._stdout = cast("io.BufferedReader", self._process.stdout)

    def capture_image(self) -> seedline.CapturedImage:
        """Read the next frame. Seedline copies it, so the buffer can be reused."""
        if self._stdout.readinto(self._buffer.data) < self._buffer.nbytes:
            raise seedline.DeviceError("camera.command has stopped writing frames")
        self._frame_number += 1
        return seedline.CapturedImage(self._buffer, frame_number=self._frame_number)

    def close(self) -> None:
        """Stop the command."""
        self._process.kill()
        self._process.communicate()
