"""`LiveCamera` with real threads. The camera runs at 1 fps on a fake clock, so no test depends on the CPU's speed."""

import itertools
import queue
import threading

import numpy as np
import pytest

from seedline.hardware.cameras import live
from seedline.hardware.cameras.base import BUFFERED_FRAMES
from seedline.hardware.cameras.driver import RawFrame
from seedline.hardware.cameras.live import LiveCamera
from seedline.hardware.errors import DeviceError


class ScriptedDriver:
    """A camera driver and its clock. A script step is a function to call, or n for a frame with time and pixel n."""

    name = "scripted"
    exposure_s = 0.002
    incomplete_count = 0

    def __init__(self):
        self.script = queue.Queue()
        self.closed = threading.Event()
        self.time_s = 0.0
        self.tick_s = 0.0
        self.deferred_steps = []

    def get_time_s(self):
        """Return the time and queue `deferred_steps`, because the reader reads the clock when it starts to wait."""
        self.time_s += self.tick_s
        while self.deferred_steps:
            self.script.put(self.deferred_steps.pop(0))
        return self.time_s

    def capture_frame(self):
        step = self.script.get()
        try:
            return RawFrame(np.full((1, 1, 1), step, np.uint8), step, step) if isinstance(step, int) else step()
        finally:
            self.script.task_done()

    def run_steps(self, *steps):
        for step in (*steps, lambda: None):
            self.script.put(step)
        self.script.join()

    def close(self):
        self.closed.set()


@pytest.fixture
def driver():
    return ScriptedDriver()


@pytest.fixture
def camera(driver, monkeypatch):
    monkeypatch.setattr(live, "_CLOSE_TIMEOUT_S", 0.01)
    camera = LiveCamera(driver, driver, 1, latency_s=0.003)
    yield camera
    camera.close()
    driver.script.put(lambda: None)


def get_number_and_pixel(frame):
    return frame.number, frame.pixels.item()


def test_stream_starts_with_first_frame_exposed_after_first_read(driver, camera):
    driver.run_steps(*range(8))
    driver.time_s = 9.5
    driver.deferred_steps = [8, 9, 10, 11, 14]  # the first two were still buffered in the driver
    frames = [camera.read() for _ in range(3)]
    assert list(map(get_number_and_pixel, frames)) == [(0, 10), (1, 11), (4, 14)]
    assert frames[0].exposed_s == pytest.approx(10 - 0.003 - 0.001)


def test_preview_is_consecutive_and_numbering_starts_after_it(driver, camera):
    driver.deferred_steps = [0, 1, 2, 3, 4, 6, 7, 8]
    assert [image.item() for image in camera.capture_preview(3)] == [6, 7, 8]
    driver.time_s = 8.5
    driver.deferred_steps = [9]
    assert get_number_and_pixel(camera.read()) == (0, 9)


def test_preview_is_shorter_if_frames_keep_being_dropped(driver, camera, monkeypatch):
    driver.deferred_steps = [0, *range(4, 20, 2)]
    monkeypatch.setattr(live, "_PREVIEW_ATTEMPTS_PER_FRAME", 2)
    assert len(camera.capture_preview(3)) == 1


def test_slow_reader_loses_oldest_frames_without_a_timeout(driver, camera):
    driver.deferred_steps = [0, 3]
    camera.read()
    driver.run_steps(*range(4, 40))
    driver.time_s = 1000
    assert get_number_and_pixel(camera.read()) == (37 - BUFFERED_FRAMES, 40 - BUFFERED_FRAMES)


def test_blocked_driver_blocks_neither_read_nor_close(driver, camera):
    driver.deferred_steps = [0, 3]
    camera.read()
    driver.tick_s = 1
    with pytest.raises(DeviceError, match="scripted: no frame arrived for 3000 ms"):
        camera.read()
    camera.close()
    camera.close()
    assert not driver.closed.is_set()  # closing a driver during one of its calls would crash it
    driver.script.put(lambda: None)
    assert driver.closed.wait(60)
    with pytest.raises(DeviceError, match="closed"):
        camera.read()


def test_timeout_error_mentions_incomplete_frames(driver, camera, monkeypatch):
    counts = itertools.count()
    monkeypatch.setattr(ScriptedDriver, "incomplete_count", property(lambda _: next(counts)))
    driver.tick_s = 1
    with pytest.raises(DeviceError, match="only incomplete frames"):
        camera.read()


def test_driver_exception_is_raised_after_buffered_frames_and_closes_the_driver(driver, camera):
    def raise_error():
        raise RuntimeError("link\ndown")

    driver.deferred_steps = [0, 3, raise_error]
    assert camera.read().number == 0
    with pytest.raises(DeviceError, match="the driver failed: link down"):
        camera.read()
    assert driver.closed.wait(60)
