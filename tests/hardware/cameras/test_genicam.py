"""The GenICam driver on the simulated producer in the genicam wheel, and on node maps for other controls."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from seedline.edge.devices.camera_factory import build_driver_config, open_camera
from seedline.edge.settings.cameras import GenicamCameraSettings
from seedline.hardware.cameras import live
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError

pytest.importorskip("harvesters")
from genicam import genapi, gentl

from seedline.hardware.cameras.genicam import GenicamDriver
from seedline.hardware.cameras.genicam_features import GenicamConfig, GenicamFeatures

PRODUCER = Path(genapi.__file__).with_name("viky.cti")


@pytest.fixture(autouse=True)
def long_timeouts(monkeypatch):
    """The producer runs in real time, and the computer may be busy."""
    monkeypatch.setattr(live, "compute_frame_timeout_s", lambda _: 60)
    monkeypatch.setattr(live, "_CLOSE_TIMEOUT_S", 60)


def make_settings(**keys):
    return GenicamCameraSettings(**{"driver": "genicam", "fps": 50, "producer": PRODUCER, "serial": "0"} | keys)


def make_config(**keys):
    return build_driver_config(GenicamConfig, make_settings(**keys))


@pytest.mark.parametrize(("pixel_format", "channel_count"), [("RGBa8", 3), ("Mono8", 1)])
def test_frames_are_new_ordered_and_valid_after_close(pixel_format, channel_count):
    clock = MonotonicClock()
    with closing(open_camera(make_settings(pixel_format=pixel_format, width_px=200, height_px=120), clock)) as camera:
        assert camera.capture_preview(2)[0].shape == (120, 200, channel_count)
        start_s = clock.get_time_s()
        frames = [camera.read()]
        original_pixels = frames[0].pixels.copy()
        frames += [camera.read() for _ in range(20)]  # more than there are buffers
    assert frames[0].number == 0
    assert frames[0].exposed_s >= start_s
    assert (np.diff([(frame.number, frame.exposed_s) for frame in frames], axis=0) > 0).all()
    assert (frames[0].pixels == original_pixels).all()
    assert (frames[0].pixels != frames[-1].pixels).any()
    assert camera.incomplete_count == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"serial": None}, "the cameras found are 0, 1, 2. Set camera.serial"),
        ({"serial": "7"}, "the cameras found are 0, 1, 2"),
        ({"producer": Path("absent.cti")}, "no such GenTL producer"),
        ({"producer": Path(__file__)}, "no camera was found"),
        ({"producer": None}, "no GenTL producer was found"),
        ({"width_px": 2000}, "rejects 2000 for camera.width_px. Choose from 100 to 800"),
        ({"fps": 500}, "rejects 500 for camera.fps"),
        ({"pixel_format": "Mono12"}, "It supports RGBa8, Mono8"),
        ({"exposure_ms": 1}, "no feature ExposureTime"),
        ({"features": ["BouncingBallSize = 99"]}, "rejects BouncingBallSize=99"),
    ],
)
def test_open_error_names_its_cause_and_releases_the_camera(keys, message, monkeypatch):
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)
    with pytest.raises(DeviceError, match=message):
        open_camera(make_settings(**keys), MonotonicClock())
    monkeypatch.setenv("GENICAM_GENTL64_PATH", str(PRODUCER.parent))
    open_camera(make_settings(producer=None), MonotonicClock()).close()


@pytest.fixture
def driver():
    config = make_config(width_px=100, height_px=100, pixel_format="Mono8")
    with closing(GenicamDriver(config, MonotonicClock())) as driver:
        yield driver


def test_incomplete_buffers_are_counted_and_requeued(driver, monkeypatch):
    monkeypatch.setattr(gentl.Buffer, "is_complete", lambda _: False)
    while driver.incomplete_count < 12:  # more than there are buffers
        assert driver.capture_frame() is None
    monkeypatch.undo()
    assert next(filter(None, iter(driver.capture_frame, 0))).is_frame_count


def test_padded_bayer_buffer_keeps_its_colors_and_timestamp(driver, monkeypatch):
    mosaic = np.zeros((100, 104), np.uint8)
    mosaic[::2, :100:2] = 200  # red, in BayerRG
    metadata = {"padding_x": 4, "image_offset": 0, "delivered_image_height": 100, "timestamp_ns": 7e9}
    buffer = SimpleNamespace(raw_buffer=mosaic.tobytes(), parent=SimpleNamespace(queue_buffer=id), **metadata)
    monkeypatch.setattr(driver, "_pixel_format", "BayerRG8")
    monkeypatch.setattr("harvesters.core.ImageAcquirer.try_fetch", lambda *_, **__: buffer)
    frame = driver.capture_frame()
    assert (frame.pixels == (0, 0, 200)).all()
    assert (frame.device_timestamp_s, frame.is_frame_count) == (7, False)
    buffer.delivered_image_height = 60
    assert driver.capture_frame() is None
    assert driver.incomplete_count == 1


def load_node_map(*nodes):
    guid = "00000000-0000-0000-0000-000000000000"
    versions = " ".join(
        f'{prefix}{component}Version="{number}"'
        for prefix in ("Schema", "")
        for component, number in (("Major", 1), ("Minor", 1), ("SubMinor", 0))
    )
    node_map = genapi.NodeMap()
    node_map.load_xml_from_string(
        '<RegisterDescription xmlns="http://www.genicam.org/GenApi/Version_1_1" ModelName="M" VendorName="V" '
        f'StandardNameSpace="None" ProductGuid="{guid}" VersionGuid="{guid}" {versions}>'
        f'<Category Name="Root"/>{"".join(nodes)}</RegisterDescription>'
    )
    return node_map


def format_number_node(name, value=1, tag="Float"):
    return f'<{tag} Name="{name}"><Value>{value}</Value><Min>0</Min><Max>100000</Max></{tag}>'


def format_enumeration_node(name, *entries):
    entries_xml = "".join(
        f'<EnumEntry Name="{entry}"><Value>{index}</Value></EnumEntry>' for index, entry in enumerate(entries)
    )
    return f'<Enumeration Name="{name}">{entries_xml}<Value>0</Value></Enumeration>'


@pytest.mark.parametrize("suffix", ["", "Abs"])
def test_controls_are_set_under_standard_and_legacy_feature_names(suffix):
    automatic_modes = ("ExposureAuto", "GainAuto", "BalanceWhiteAuto")
    controls = [name + suffix for name in ("ExposureTime", "Gain", "BalanceRatio", "AcquisitionFrameRate")]
    node_map = load_node_map(
        *(format_enumeration_node(name, "Continuous", "Off") for name in automatic_modes),
        *map(format_number_node, controls),
        format_enumeration_node("BalanceRatioSelector", "Red", "Blue"),
        format_enumeration_node("TriggerMode", "On", "Off"),
        '<Boolean Name="AcquisitionFrameRateEnable"><Value>0</Value></Boolean>',
    )
    features = GenicamFeatures("camera", node_map)
    features.apply_config(make_config(exposure_ms=0.08, gain=6, white_balance=(1.4, 2.1)))
    assert {features.read_value(name) for name in (*automatic_modes, "TriggerMode")} == {"Off"}
    assert [features.read_value(name) for name in controls] == pytest.approx([80, 6, 2.1, 50])
    assert features.read_value("AcquisitionFrameRateEnable") is True
    assert features.read_exposure_s() == pytest.approx(80e-6)


def test_frame_rate_above_resulting_frame_rate_is_an_error():
    node_map = load_node_map(format_number_node("AcquisitionFrameRate"), format_number_node("ResultingFrameRate", 31))
    with pytest.raises(DeviceError, match="camera.fps is 50, but the camera reports 31"):
        GenicamFeatures("camera", node_map).apply_config(make_config())


def test_line_rate_is_frame_rate_times_height():
    node_map = load_node_map(format_number_node("AcquisitionLineRate"), format_number_node("Height", tag="Integer"))
    features = GenicamFeatures("camera", node_map)
    features.apply_config(make_config(line_scan=True, height_px=256))
    assert features.read_value("AcquisitionLineRate") == 50 * 256
