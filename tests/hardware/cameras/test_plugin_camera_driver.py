from types import SimpleNamespace

import numpy as np
import pytest

from seedline.hardware.cameras.base import CapturedImage
from seedline.hardware.cameras.plugin import PluginCameraDriver
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError

BGR_IMAGE = np.full((4, 6, 3), 90, np.uint8)


def open_driver(*results, mono=False, keep_bit_depth=False, close=lambda: None):
    source = SimpleNamespace(capture_image=iter(results).__next__, close=close)
    return PluginCameraDriver(
        "Plugin", lambda: source, VirtualClock(), fps=50, exposure_s=0, mono=mono, keep_bit_depth=keep_bit_depth
    )


@pytest.mark.parametrize(
    ("timing", "expected"),
    [({"timestamp_s": 7.5, "frame_number": 100}, (7.5, False)), ({"frame_number": 100}, (2, True)), ({}, (0, False))],
)
def test_timestamp_is_preferred_to_frame_number(timing, expected):
    frame = open_driver(CapturedImage(BGR_IMAGE, **timing)).capture_frame()
    assert (frame.device_timestamp_s, frame.is_frame_count) == expected


def test_frame_does_not_share_memory_with_the_plugin_buffer():
    frame = open_driver(CapturedImage(BGR_IMAGE)).capture_frame()
    assert np.array_equal(frame.pixels, BGR_IMAGE)
    assert not np.shares_memory(frame.pixels, BGR_IMAGE)


@pytest.mark.parametrize(
    ("pixels", "options", "expected"),
    [
        (BGR_IMAGE, {"mono": True}, np.full((4, 6, 1), 90)),
        (np.full((4, 6, 4), 90, np.uint8), {}, BGR_IMAGE),
        (np.full((4, 6), 0x1234, np.uint16), {}, np.full((4, 6, 1), 0x12)),
        (np.full((4, 6), 0x1234, np.uint16), {"keep_bit_depth": True}, np.full((4, 6, 1), 0x1234)),
    ],
)
def test_pixels_are_converted_to_the_frame_layout(pixels, options, expected):
    assert np.array_equal(open_driver(CapturedImage(pixels), **options).capture_frame().pixels, expected)


def test_damaged_and_resized_images_are_counted_but_a_timeout_is_not():
    complete = CapturedImage(BGR_IMAGE)
    driver = open_driver(complete, None, CapturedImage(BGR_IMAGE, is_complete=False), CapturedImage(BGR_IMAGE[:2]))
    assert [driver.capture_frame() is not None for _ in range(4)] == [True, False, False, False]
    assert driver.incomplete_count == 2


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (BGR_IMAGE, "returned ndarray, not a CapturedImage"),
        (CapturedImage(BGR_IMAGE / 255), "float64 pixels"),
        (CapturedImage(BGR_IMAGE[..., :2]), r"shape \(4, 6, 2\)"),
        (CapturedImage(BGR_IMAGE.ravel()), r"shape \(72,\)"),
    ],
)
def test_invalid_result_is_a_device_error(result, message):
    with pytest.raises(DeviceError, match=message):
        open_driver(result).capture_frame()


def test_exception_on_open_is_a_device_error_and_on_close_is_ignored():
    def raise_error():
        raise RuntimeError("no\nlicense")

    with pytest.raises(DeviceError, match="^Plugin failed: RuntimeError: no license. Check"):
        PluginCameraDriver("Plugin", raise_error, VirtualClock(), fps=1, exposure_s=0, mono=False, keep_bit_depth=False)
    open_driver(close=raise_error).close()
