"""Opens the camera that a profile's `camera` section describes."""

from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

from seedline.edge.settings.cameras import (
    CameraSettings,
    CsiCameraSettings,
    DeviceCameraSettings,
    FileCameraSettings,
    GenicamCameraSettings,
    GstreamerCameraSettings,
    PluginCameraSettings,
    V4l2CameraSettings,
)
from seedline.hardware.cameras.base import Camera
from seedline.hardware.cameras.driver import CameraDriver
from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.cameras.gstreamer import open_gstreamer
from seedline.hardware.cameras.gstreamer_pipelines import PipelineConfig, build_argus_source
from seedline.hardware.cameras.live import LiveCamera
from seedline.hardware.cameras.plugin import PluginCameraDriver
from seedline.hardware.cameras.recording import Recording
from seedline.hardware.cameras.v4l2 import V4l2Config, open_v4l2
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

ConfigT = TypeVar("ConfigT", bound="DataclassInstance")


def open_camera(settings: DeviceCameraSettings | PluginCameraSettings, clock: Clock) -> Camera:
    """Open the camera and apply all of `settings`. Call it again to reconnect a camera that was closed."""
    if isinstance(settings, FileCameraSettings):
        recording = Recording(settings.path, keep_bit_depth=settings.keeps_bit_depth)
        return FileCamera(recording, clock, settings.fps, settings.delivery_delay_s, loop=settings.loop)
    if isinstance(clock, VirtualClock):
        raise InputError(
            f"camera.driver: `{settings.driver}` is a live camera, but this command plays a recording at full speed. "
            "Use `driver: file`, or sort live with `seedline run`."
        )
    return LiveCamera(_open_driver(settings, clock), clock, settings.fps, settings.latency_ms / 1e3)


def build_driver_config(config_type: type[ConfigT], settings: CameraSettings) -> ConfigT:
    """Build a driver's configuration dataclass from the attributes of `settings` that have its field names."""
    values = {
        field.name: settings.keeps_bit_depth if field.name == "keep_bit_depth" else getattr(settings, field.name)
        for field in fields(config_type)
    }
    return config_type(**values)


def _open_driver(
    settings: V4l2CameraSettings
    | GstreamerCameraSettings
    | CsiCameraSettings
    | GenicamCameraSettings
    | PluginCameraSettings,
    clock: Clock,
) -> CameraDriver:
    match settings:
        case V4l2CameraSettings():
            return open_v4l2(build_driver_config(V4l2Config, settings), clock)
        case GstreamerCameraSettings():
            config = build_driver_config(PipelineConfig, settings)
            return open_gstreamer("GStreamer camera", settings.pipeline, config, clock)
        case CsiCameraSettings():
            source = build_argus_source(settings.sensor_id, settings.sensor_mode, settings.width_px, settings.height_px)
            config = build_driver_config(PipelineConfig, settings)
            return open_gstreamer(f"CSI camera {settings.sensor_id}", source, config, clock)
        case GenicamCameraSettings():
            return _open_genicam(settings, clock)
        case PluginCameraSettings():
            return PluginCameraDriver(
                f"Camera driver `{settings.driver}`",
                settings.open_source,
                clock,
                fps=settings.fps,
                exposure_s=(settings.exposure_ms or 0) / 1e3,
                mono=settings.mono,
                keep_bit_depth=settings.is_infrared,
            )


def _open_genicam(settings: GenicamCameraSettings, clock: Clock) -> CameraDriver:
    try:
        from seedline.hardware.cameras.genicam import GenicamDriver
        from seedline.hardware.cameras.genicam_features import GenicamConfig
    except ImportError as error:
        raise DeviceError(
            f"camera.driver: `genicam` needs an extra ({error}). Run `pip install harvesters genicam`."
        ) from None
    return GenicamDriver(build_driver_config(GenicamConfig, settings), clock)
