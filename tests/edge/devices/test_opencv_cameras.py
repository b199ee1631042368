"""The V4L2, GStreamer and CSI cameras, from the profile to a fake `cv2.VideoCapture`."""

import cv2
import numpy as np
import pytest
import yaml
from fake_video_capture import MJPG, FakeGstreamerCapture, FakeV4l2Capture

from seedline.edge.devices import camera_factory
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError

IMAGE = np.full((4, 6, 3), (10, 20, 30), np.uint8)
V4L2_KEYS = {"driver": "v4l2", "device": "video0", "pixel_format": "MJPG", "width_px": 1280, "height_px": 720}
CONTROL_KEYS = {"exposure_ms": 0.3, "gain": 20, "white_balance": 5000}


class FrozenClock:
    def get_time_s(self):
        return 50.0

    def sleep_until(self, time_s):
        pass


@pytest.fixture
def load_settings(tmp_path):
    def load_camera_section(**camera):
        profile = {
            "camera": {"fps": 100} | camera,
            "belt": {"mm_per_px": 0.1, "speed_mm_s": 620},
            "ejector": {"driver": "simulated", "valves": 12, "pitch_mm": 4, "distance_mm": 240},
        }
        (tmp_path / "machine.yaml").write_text(yaml.safe_dump(profile))
        return load_document(tmp_path / "machine.yaml", BeltProfile).camera

    return load_camera_section


@pytest.fixture
def open_driver(load_settings, monkeypatch):
    """A function that opens a camera as the sorter does, but returns its driver without an acquisition thread."""
    monkeypatch.setattr(camera_factory, "LiveCamera", lambda driver, *_: driver)
    return lambda **camera: camera_factory.open_camera(load_settings(**camera), FrozenClock())


@pytest.fixture
def webcam(monkeypatch, tmp_path):
    (tmp_path / "video0").touch()
    webcam = FakeV4l2Capture()
    monkeypatch.setattr(cv2, "VideoCapture", webcam.open)
    return webcam


@pytest.fixture
def pipeline(monkeypatch):
    pipeline = FakeGstreamerCapture()
    monkeypatch.setattr(cv2, "VideoCapture", pipeline.open)
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:     YES (1.20.3)")
    monkeypatch.setattr(cv2, "getVersionString", lambda: "4.10.0")
    return pipeline


def test_v4l2_format_and_manual_controls_are_applied_on_every_open(open_driver, webcam):
    for _ in range(2):
        webcam.__init__()  # as after a power loss
        driver = open_driver(**V4L2_KEYS, **CONTROL_KEYS)
        assert (webcam.format, webcam.size, webcam.fps) == (MJPG, (1280, 720), 100)
        assert list(webcam.controls.values()) == [1, 0, 3, 20, 5000, 8]
        assert driver.exposure_s == pytest.approx(0.0003)
        driver.close()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pixel_format": "GREY"}, "no format GREY"),
        ({"pixel_format": "YUYV"}, "camera.fps is 100, but the camera reports 30"),
        ({"width_px": 1000}, "camera.width_px is 1000, but the camera reports 1280"),
        ({"gain": 250}, "camera.gain is 250, but the camera reports 100"),
        ({"exposure_ms": 0.14}, "camera.exposure_ms is 0.14, but the camera reports 0.1"),
    ],
)
def test_unapplied_setting_is_an_error_and_releases_the_device(open_driver, webcam, keys, message):
    with pytest.raises(DeviceError, match=message):
        open_driver(**V4L2_KEYS | keys)
    assert webcam.is_released


def test_automatic_mode_that_cannot_be_disabled_is_an_error(open_driver, webcam):
    webcam.read_only_controls.add(cv2.CAP_PROP_AUTO_WB)
    with pytest.raises(DeviceError, match="automatic white balance cannot be turned off"):
        open_driver(**V4L2_KEYS)


def test_missing_control_is_an_error_only_if_the_profile_sets_it(open_driver, webcam):
    del webcam.controls[cv2.CAP_PROP_AUTO_WB], webcam.controls[cv2.CAP_PROP_WB_TEMPERATURE]
    open_driver(**V4L2_KEYS)
    with pytest.raises(DeviceError, match="no control for camera.white_balance"):
        open_driver(**V4L2_KEYS, **CONTROL_KEYS)


def test_missing_and_busy_devices_have_different_errors(open_driver, webcam):
    with pytest.raises(DeviceError, match="no such camera"):
        open_driver(**V4L2_KEYS | {"device": "video1"})
    webcam.can_open = False
    with pytest.raises(DeviceError, match="in use"):
        open_driver(**V4L2_KEYS)


def test_kernel_timestamp_is_the_arrival_time_only_if_it_is_on_the_machine_clock(open_driver, webcam):
    driver = open_driver(**V4L2_KEYS, mono=True)
    webcam.frames += [(49_970, IMAGE), (70_000, IMAGE)]
    frames = [driver.capture_frame() for _ in range(2)]
    assert [frame.arrival_s for frame in frames] == [49.97, 50]
    assert frames[0].pixels.shape == (4, 6, 1)


def test_damaged_frames_are_counted_but_a_failed_grab_is_not(open_driver, webcam):
    driver = open_driver(**V4L2_KEYS)
    webcam.frames += enumerate([IMAGE, None, cv2.error("empty"), IMAGE[:2], IMAGE])
    assert [driver.capture_frame() is not None for _ in range(6)] == [True, False, False, False, True, False]
    assert driver.incomplete_count == 3


def test_csi_pipeline_fixes_every_argus_control(open_driver, pipeline):
    open_driver(driver="csi", sensor_id=1, sensor_mode=4, exposure_ms=0.25, gain=2.5)
    assert pipeline.text.startswith('nvarguscamerasrc sensor-id=1 sensor-mode=4 exposuretimerange="250000 250000" ')
    for part in ('gainrange="2.5 2.5"', "wbmode=daylight", "width=1280,height=720,framerate=100/1", " max-buffers=8"):
        assert part in pipeline.text


def test_custom_pipeline_has_its_placeholders_and_sink_replaced(open_driver, pipeline):
    pipeline.fps = 29.97
    source = "aravissrc exposure=$exposure_us gain=$gain\n! video/x-raw,framerate=$fps ! appsink sync=true"
    driver = open_driver(driver="gstreamer", pipeline=source, fps=30000 / 1001, exposure_ms=0.2, gain=3, mono=True)
    assert pipeline.text == (
        "aravissrc exposure=200 gain=3 ! video/x-raw,framerate=30000/1001 "
        "! videoconvert ! video/x-raw,format=GRAY8 ! appsink sync=false drop=true max-buffers=8"
    )
    pipeline.frames.append((49_990, IMAGE[..., 0]))
    frame = driver.capture_frame()
    assert (frame.device_timestamp_s, frame.arrival_s, frame.pixels.shape) == (49.99, 50, (4, 6, 1))


def test_opencv_4_8_frame_with_ambiguous_timestamp_is_dropped(open_driver, pipeline, monkeypatch):
    monkeypatch.setattr(cv2, "getVersionString", lambda: "4.8.0")
    driver = open_driver(driver="csi")
    assert pipeline.text.endswith("max-buffers=1")
    # The frame at 30 ms reaches the sink before the timestamp of the frame at 20 ms is read.
    pipeline.frames += [(10, IMAGE), (30, IMAGE), (30, IMAGE), (40, IMAGE)]
    frames = [driver.capture_frame() for _ in range(4)]
    assert [frame and frame.device_timestamp_s for frame in frames] == [0.01, None, 0.03, 0.04]
    pipeline.timestamp_ms = 90  # after a stall, the newest frame is already in the sink
    pipeline.frames.append((90, IMAGE))
    assert driver.capture_frame().device_timestamp_s == 0.09


def test_pipeline_errors_give_a_cause_or_a_diagnostic_command(open_driver, pipeline, monkeypatch):
    with pytest.raises(DeviceError, match="camera.fps is 60, but the camera reports 100"):
        open_driver(driver="csi", fps=60)
    assert pipeline.is_released
    pipeline.width = -1
    with pytest.raises(DeviceError, match=r"gst-launch-1.0 nvarguscamerasrc .*x-raw\\\(memory:NVMM\\\).* fakesink$"):
        open_driver(driver="csi")
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:     NO")
    with pytest.raises(DeviceError, match="built without GStreamer"):
        open_driver(driver="csi")


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        ({"driver": "v4l2", "exposure_ms": 11}, "camera.exposure_ms: at 100 frames per second it should be at most 10"),
        ({"driver": "v4l2", "width_px": 640}, "camera: give width_px and height_px together"),
        ({"driver": "v4l2", "exposure": 1}, "Did you mean exposure_ms"),
        ({"driver": "csi", "white_balance": "auto"}, "camera.white_balance: it should be 'off'"),
        ({"driver": "csi", "fps": 3000}, "camera.exposure_ms: at 3000 frames"),
        ({"driver": "gstreamer", "pipeline": "src a=$gian"}, r"unknown \$gian"),
        ({"driver": "gstreamer", "pipeline": "src a=$gain"}, "so give gain"),
        ({"driver": "gstreamer", "pipeline": "src", "gain": 2}, "gain would have no effect"),
        ({"driver": "genicam", "features": ["Gamma"]}, "camera.features.0"),
    ],
)
def test_invalid_camera_section_is_reported_with_its_key(load_settings, camera, message):
    with pytest.raises(InputError, match=message):
        load_settings(**camera)


def test_live_camera_is_rejected_on_a_virtual_clock(load_settings):
    with pytest.raises(InputError, match="live camera"):
        camera_factory.open_camera(load_settings(driver="v4l2"), VirtualClock())
