"""Fakes of `cv2.VideoCapture` that reproduce the behavior of OpenCV's V4L2 and GStreamer backends."""

from collections import deque

import cv2
import numpy as np

YUYV = cv2.VideoWriter.fourcc(*"YUYV")
MJPG = cv2.VideoWriter.fourcc(*"MJPG")


class FakeVideoCapture:
    """A capture that delivers `frames`, each as (timestamp in ms, image). A damaged image is None or an exception."""

    def __init__(self):
        self.frames = deque()
        self.can_open = True
        self.is_released = False
        self.timestamp_ms = 0.0
        self._grabbed = []

    def isOpened(self):  # noqa: N802
        return self.can_open and not self.is_released

    def grab(self):
        assert self.isOpened()
        if not self.frames:
            return False
        self.timestamp_ms, image = self.frames.popleft()
        self._grabbed = [image]
        return True

    def retrieve(self):
        image = self._grabbed.pop()
        if isinstance(image, Exception):
            raise image
        return (False, None) if image is None else (True, np.array(image))

    def release(self):
        self.is_released = True


class FakeV4l2Capture(FakeVideoCapture):
    """A camera that silently rounds values to supported ones, and ignores a control while it is automatic."""

    def __init__(self):
        super().__init__()
        self.format = YUYV
        self.size = (640, 480)
        self.fps = 30
        self._width = None
        self.controls = {
            cv2.CAP_PROP_AUTO_EXPOSURE: 3,
            cv2.CAP_PROP_AUTO_WB: 1,
            cv2.CAP_PROP_EXPOSURE: 156,
            cv2.CAP_PROP_GAIN: 0,
            cv2.CAP_PROP_WB_TEMPERATURE: 4600,
            cv2.CAP_PROP_BUFFERSIZE: 4,
        }
        self.read_only_controls = set()

    def open(self, device, backend):
        assert isinstance(device, str)
        assert backend == cv2.CAP_V4L2
        self.is_released = False
        return self

    def getBackendName(self):  # noqa: N802
        return "V4L2"

    def set(self, key, value):
        assert self.isOpened()
        value = round(value)
        if key == cv2.CAP_PROP_FOURCC:
            self.format = value if value in (YUYV, MJPG) else self.format
            self.fps = 30
        elif key == cv2.CAP_PROP_FRAME_WIDTH:
            self._width = value
        elif key == cv2.CAP_PROP_FRAME_HEIGHT:
            if self._width:
                self.size = (1280, 720) if self._width > 960 else (640, 480)
                self.fps = 30
        elif key == cv2.CAP_PROP_FPS:
            self.fps = min((30, 100) if self.format == MJPG else (30,), key=lambda fps: abs(fps - value))
        else:
            inactive = {
                cv2.CAP_PROP_EXPOSURE: self.controls.get(cv2.CAP_PROP_AUTO_EXPOSURE, 1) != 1,
                cv2.CAP_PROP_WB_TEMPERATURE: self.controls.get(cv2.CAP_PROP_AUTO_WB),
            }
            if key not in self.controls or key in self.read_only_controls or inactive.get(key):
                return False
            self.controls[key] = min(value, 100) if key == cv2.CAP_PROP_GAIN else value
        return True

    def get(self, key):
        assert self.isOpened()
        stream = {
            cv2.CAP_PROP_FOURCC: self.format,
            cv2.CAP_PROP_FRAME_WIDTH: self.size[0],
            cv2.CAP_PROP_FRAME_HEIGHT: self.size[1],
            cv2.CAP_PROP_FPS: self.fps,
            cv2.CAP_PROP_POS_MSEC: self.timestamp_ms,
        }
        return float((stream | self.controls).get(key, -1))


class FakeGstreamerCapture(FakeVideoCapture):
    """A pipeline capture. It has no `set`, because on a custom pipeline that has no effect or restarts it."""

    fps = 100
    width = 6

    def open(self, text, backend, parameters):
        assert backend == cv2.CAP_GSTREAMER
        assert set(parameters[::2]) == {cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, cv2.CAP_PROP_READ_TIMEOUT_MSEC}
        assert text.count("appsink") == 1
        assert "$" not in text
        self.text = text
        self.is_released = False
        return self

    def getBackendName(self):  # noqa: N802
        return "GSTREAMER"

    def get(self, key):
        assert self.isOpened()
        properties = {cv2.CAP_PROP_FPS: self.fps, cv2.CAP_PROP_FRAME_WIDTH: self.width}
        return (properties | {cv2.CAP_PROP_POS_MSEC: self.timestamp_ms})[key]
