"""An infrared camera keeps its bit depth with every driver."""

from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from fake_video_capture import FakeV4l2Capture

from seedline.edge.devices.camera_factory import build_driver_config, open_camera
from seedline.edge.settings.tray_sensors import UltrasoundSettings
from seedline.hardware.cameras.gstreamer_pipelines import PipelineConfig, build_pipeline
from seedline.hardware.cameras.v4l2 import V4l2Config, open_v4l2
from seedline.hardware.clock import VirtualClock

THERMAL_IMAGE = (8000 + np.arange(48).reshape(6, 8)).astype("<u2")


def make_infrared_settings(**keys):
    return UltrasoundSettings(at=1, camera={"fps": 30} | keys).camera


def test_file_camera_keeps_16_bits(tmp_path):
    np.save(tmp_path / "frames.npy", [THERMAL_IMAGE])
    settings = make_infrared_settings(driver="file", path=tmp_path / "frames.npy")
    with closing(open_camera(settings, VirtualClock())) as camera:
        assert np.array_equal(camera.read().pixels[..., 0], THERMAL_IMAGE)


def test_v4l2_camera_keeps_16_bits(tmp_path, monkeypatch):
    capture = FakeV4l2Capture()
    capture.format = cv2.VideoWriter.fourcc(*"Y16 ")
    capture.controls[cv2.CAP_PROP_CONVERT_RGB] = 1
    monkeypatch.setattr(cv2, "VideoCapture", capture.open)
    settings = make_infrared_settings(driver="v4l2", device=tmp_path, pixel_format="Y16")
    driver = open_v4l2(build_driver_config(V4l2Config, settings), VirtualClock())
    capture.frames.append((1.0, THERMAL_IMAGE))
    assert capture.controls[cv2.CAP_PROP_CONVERT_RGB] == 0
    assert np.array_equal(driver.capture_frame().pixels[..., 0], THERMAL_IMAGE)


def test_gstreamer_pipeline_converts_to_16_bits():
    config = build_driver_config(PipelineConfig, make_infrared_settings(driver="gstreamer", pipeline="v4l2src"))
    assert build_pipeline("v4l2src", config).endswith("format=GRAY16_LE")


def test_genicam_buffer_with_padded_rows_keeps_16_bits():
    genicam = pytest.importorskip("seedline.hardware.cameras.genicam")
    driver = SimpleNamespace(_shape=(6, 8), _pixel_format="Mono14")
    padded = np.pad(THERMAL_IMAGE, ((0, 0), (0, 1))).tobytes()
    buffer = SimpleNamespace(raw_buffer=padded, delivered_image_height=6, padding_x=2, image_offset=0)
    assert np.array_equal(genicam.GenicamDriver._unpack_buffer(driver, buffer)[..., 0], THERMAL_IMAGE)  # noqa: SLF001
