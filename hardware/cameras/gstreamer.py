"""The driver for cameras behind a GStreamer pipeline, including a Jetson's CSI cameras."""

import re

import cv2

from seedline.hardware.cameras.base import BUFFERED_FRAMES
from seedline.hardware.cameras.driver import verify_setting
from seedline.hardware.cameras.gstreamer_pipelines import PipelineConfig, build_pipeline
from seedline.hardware.cameras.opencv import OpenCvDriver
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError

# OpenCV's default for both is 30 s, during which it keeps the device open.
_TIMEOUT_PARAMETERS = (cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 10_000, cv2.CAP_PROP_READ_TIMEOUT_MSEC, 500)
_MIN_OPENCV_FOR_FRAME_TIMESTAMPS = (4, 9)


def open_gstreamer(name: str, source: str, config: PipelineConfig, clock: Clock) -> OpenCvDriver:
    """Start the pipeline that begins with `source`, and verify its frame rate. `name` is used in error messages."""
    if not re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()):
        raise DeviceError(
            f"{name}: this OpenCV was built without GStreamer, as pip's builds are. "
            "Use the system's OpenCV; `seedline doctor` explains how."
        )
    opencv_version = tuple(map(int, cv2.getVersionString().split(".")[:2]))
    has_frame_timestamps = opencv_version >= _MIN_OPENCV_FOR_FRAME_TIMESTAMPS
    pipeline = build_pipeline(source, config)
    # With sync=true, the sink would delay each frame until its presentation time.
    sink = f"appsink sync=false drop=true max-buffers={BUFFERED_FRAMES if has_frame_timestamps else 1}"
    video = cv2.VideoCapture(f"{pipeline} ! {sink}", cv2.CAP_GSTREAMER, _TIMEOUT_PARAMETERS)
    try:
        # A pipeline with a missing element is reported as open after the timeout, but it has no frame size.
        if not video.isOpened() or video.get(cv2.CAP_PROP_FRAME_WIDTH) <= 0:
            escaped_pipeline = re.sub(r"[();&<>]", r"\\\g<0>", pipeline)
            raise DeviceError(
                f"{name}: the pipeline does not start. To see why, run: gst-launch-1.0 {escaped_pipeline} ! fakesink"
            )
        if (fps := video.get(cv2.CAP_PROP_FPS)) > 0:  # a source need not declare its frame rate
            verify_setting(name, "fps", config.fps, fps, 0.01)
    except DeviceError:
        video.release()
        raise
    if has_frame_timestamps:
        return OpenCvDriver(
            name, video, clock, config.exposure_s, mono=config.mono, keep_bit_depth=config.keep_bit_depth
        )
    return _NewestFrameDriver(name, video, clock, config)


class _NewestFrameDriver(OpenCvDriver):
    """A workaround for OpenCV 4.8, which JetPack 6 has.

    That version reports the timestamp of the last frame that reached the sink, not of the grabbed frame. The sink
    therefore keeps only one frame, and a frame is discarded if a newer one may have arrived after it.
    """

    def __init__(self, name: str, video: cv2.VideoCapture, clock: Clock, config: PipelineConfig) -> None:
        super().__init__(name, video, clock, config.exposure_s, mono=config.mono, keep_bit_depth=config.keep_bit_depth)
        self._period_s = 1 / config.fps
        self._last_timestamp_s = 0.0

    def _grab_frame(self) -> float | None:
        timestamp_before_s = self._read_timestamp_s()
        is_frame_waiting = timestamp_before_s - self._last_timestamp_s > self._period_s / 2
        expected_arrivals = 0 if is_frame_waiting else 1
        if (timestamp_s := super()._grab_frame()) is None:
            return None
        self._last_timestamp_s = timestamp_s
        arrivals = round((timestamp_s - timestamp_before_s) / self._period_s)
        return timestamp_s if arrivals <= expected_arrivals else None
