"""A live camera, whose driver runs in an acquisition thread so that it cannot block the sorter."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from seedline.hardware.cameras.base import BUFFERED_FRAMES, Frame, Image
from seedline.hardware.cameras.driver import CameraDriver
from seedline.hardware.cameras.timestamps import FrameTimestamper
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError

WARM_UP_FRAMES = 3  # discarded, because they may have been exposed before the controls took effect
MIN_FRAME_TIMEOUT_S = 0.05
_STARTUP_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 1.0
_PREVIEW_ATTEMPTS_PER_FRAME = 4
_POLL_INTERVAL_S = 0.005
_STALL_THRESHOLD_S = 0.015  # longer than the GIL switch interval
_MAX_STALLS = 3

T = TypeVar("T")


def compute_frame_timeout_s(fps: float) -> float:
    """Return the camera read timeout: three frame periods at `fps`, and at least 50 ms."""
    return max(3 / fps, MIN_FRAME_TIMEOUT_S)


def poll_with_timeout(poll: Callable[[float], T | None], clock: Clock, timeout_s: float) -> T | None:
    """Call `poll(interval_s)` until it returns a value, or return None after `timeout_s`.

    A call that overruns its short interval reveals that this process stalled. The acquisition thread then stalled too,
    and frames may be waiting in the driver, so the timeout restarts, at most `_MAX_STALLS` times.
    """
    now_s = clock.get_time_s()
    deadline_s = now_s + timeout_s
    stall_count = 0
    while now_s < deadline_s:
        if (result := poll(min(_POLL_INTERVAL_S, deadline_s - now_s))) is not None:
            return result
        previous_s = now_s
        now_s = clock.get_time_s()
        if now_s - previous_s > _POLL_INTERVAL_S + _STALL_THRESHOLD_S and stall_count < _MAX_STALLS:
            deadline_s = now_s + timeout_s
            stall_count += 1
    return None


class LiveCamera:
    """A `Camera` that buffers the frames of `driver`, numbers them, and converts their timestamps to machine time."""

    def __init__(self, driver: CameraDriver, clock: Clock, fps: float, latency_s: float) -> None:
        self._driver = driver
        self._clock = clock
        self._timestamper = FrameTimestamper(fps, latency_s + driver.exposure_s / 2)
        self._frame_timeout_s = compute_frame_timeout_s(fps)
        self._first_frame_timeout_s = _STARTUP_TIMEOUT_S + WARM_UP_FRAMES / fps + self._frame_timeout_s
        self._condition = threading.Condition()
        self._queue: deque[Frame] = deque(maxlen=BUFFERED_FRAMES)
        self._min_exposed_s = -math.inf
        self._first_number: int | None = None
        self._failure: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._acquire_frames, name="camera", daemon=True)
        self._thread.start()

    @property
    def incomplete_count(self) -> int:
        """The number of damaged frames that the driver discarded."""
        return self._driver.incomplete_count

    def capture_preview(self, count: int) -> list[Image]:
        """Return `count` consecutive images, or the longest consecutive sequence if frames keep being dropped."""
        self._first_number = None
        sequence = [self._wait_for_new_exposure()]
        longest_sequence = sequence
        for _ in range(_PREVIEW_ATTEMPTS_PER_FRAME * count):
            if len(longest_sequence) >= count:
                break
            frame = self._wait_for_frame(self._frame_timeout_s)
            sequence = [*sequence, frame] if frame.number == sequence[-1].number + 1 else [frame]
            longest_sequence = max(longest_sequence, sequence, key=len)
        return [frame.pixels for frame in longest_sequence]

    def read(self) -> Frame:
        """Wait for the next frame, or raise `DeviceError`. Frame 0 is the first one exposed after the first call."""
        if self._first_number is None:
            frame = self._wait_for_new_exposure()
            self._first_number = frame.number
        else:
            frame = self._wait_for_frame(self._frame_timeout_s)
        return replace(frame, number=frame.number - self._first_number)

    def close(self) -> None:
        """Stop the acquisition thread. If the driver is blocked, the thread closes it when the call returns."""
        if not self._closing.is_set():
            self._closing.set()
            self._set_failure("it has been closed. Open it again.")
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _wait_for_new_exposure(self) -> Frame:
        with self._condition:
            self._queue.clear()
            self._min_exposed_s = self._clock.get_time_s()  # the driver may also have buffered old frames
        return self._wait_for_frame(self._first_frame_timeout_s)

    def _wait_for_frame(self, timeout_s: float) -> Frame:
        incomplete_count_before = self.incomplete_count
        if frame := poll_with_timeout(self._dequeue_frame, self._clock, timeout_s):
            return frame
        if self.incomplete_count > incomplete_count_before:
            raise DeviceError(
                f"{self._driver.name}: only incomplete frames arrived for {timeout_s * 1e3:.0f} ms. "
                "Check the cable, and lower the frame size or camera.fps to fit the link's bandwidth."
            )
        raise DeviceError(
            f"{self._driver.name}: no frame arrived for {timeout_s * 1e3:.0f} ms. "
            "Check the camera's cable and power, and that it runs at camera.fps."
        )

    def _dequeue_frame(self, timeout_s: float) -> Frame | None:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._failure, timeout_s)
            if self._queue and not self._closing.is_set():
                return self._queue.popleft()
            if self._failure:
                raise DeviceError(f"{self._driver.name}: {self._failure}")
            return None

    def _acquire_frames(self) -> None:
        try:
            while not self._closing.is_set():
                if raw_frame := self._driver.capture_frame():
                    self._enqueue_frame(self._timestamper.stamp_frame(raw_frame))
        except Exception as error:  # any exception of a vendor's library or a plugin must reach the reader
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            self._set_failure(f"the driver failed: {cause}. Check the camera's cable and power.")
        finally:
            self._driver.close()

    def _enqueue_frame(self, frame: Frame) -> None:
        with self._condition:
            if frame.number >= WARM_UP_FRAMES and frame.exposed_s >= self._min_exposed_s:
                self._queue.append(frame)
                self._condition.notify()

    def _set_failure(self, message: str) -> None:
        with self._condition:
            self._failure = message
            self._condition.notify()
