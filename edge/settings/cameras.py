"""The profile's `camera` section, with one settings class for each driver."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from seedline.edge.settings.driver_selection import PluginSettings
from seedline.edge.settings.yaml_loader import CaseInsensitive, FilePath, SettingsSection
from seedline.hardware.cameras.gstreamer_pipelines import PLACEHOLDERS, ArgusWhiteBalance, find_placeholders

if TYPE_CHECKING:  # settings must load without NumPy
    from seedline.hardware.cameras.base import ImageSource

ImageSizePx = Annotated[int, Field(ge=16, le=32_768)]


class CameraSettings(SettingsSection):
    """The keys of every camera."""

    keeps_bit_depth: ClassVar[bool] = False  # whether frames keep more than 8 bits, as those of an infrared camera do

    fps: float = Field(ge=0.1, le=100_000)
    line_scan: bool = False
    latency_ms: float = Field(0, ge=0, le=1000)

    @property
    def delivery_delay_s(self) -> float:
        """The minimum time from the middle of an exposure until its frame is available."""
        return self.latency_ms / 1e3


class FileCameraSettings(CameraSettings):
    """A recording that is played in place of a camera."""

    driver: Literal["file"]
    path: FilePath
    loop: bool = False


class SimulatedCameraSettings(CameraSettings):
    """The camera of the belt simulator."""

    driver: Literal["simulated"]
    across_px: int = Field(960, ge=32, le=8192)
    along_px: int = Field(540, ge=32, le=8192)
    mono: bool = False
    exposure_ms: float = Field(0.05, ge=0, le=10)


class LiveCameraSettings(CameraSettings):
    """The keys of every real camera.

    Each built-in driver adds `gain` and `white_balance` in its own units. A control that the profile omits keeps its
    current value, with its automatic mode turned off.
    """

    exposure_ms: float | None = Field(None, gt=0, le=10_000)
    mono: bool = False

    @property
    def delivery_delay_s(self) -> float:
        """The minimum time from the middle of an exposure until its frame is available."""
        return (self.latency_ms + (self.exposure_ms or 0) / 2) / 1e3

    @field_validator("exposure_ms")
    @classmethod
    def _check_exposure_fits_frame_period(cls, exposure_ms: float | None, info: ValidationInfo) -> float | None:
        if exposure_ms and (fps := info.data.get("fps")) and exposure_ms > 1e3 / fps:
            raise ValueError(f"at {fps:g} frames per second it should be at most {1e3 / fps:.4g}")
        return exposure_ms


class V4l2CameraSettings(LiveCameraSettings):
    """A USB or other Video4Linux camera."""

    driver: Literal["v4l2"]
    device: FilePath = Path("/dev/video0")
    width_px: ImageSizePx | None = None
    height_px: ImageSizePx | None = None
    pixel_format: str | None = Field(None, pattern=r"^[ -~]{3,4}$")
    gain: float | None = None
    white_balance: int | None = Field(None, gt=0, le=20_000)  # kelvin

    @model_validator(mode="after")
    def _check_frame_size(self) -> "V4l2CameraSettings":
        if (self.width_px is None) != (self.height_px is None):
            raise ValueError("give width_px and height_px together")
        return self


class GstreamerCameraSettings(LiveCameraSettings):
    """A camera behind a user-defined GStreamer pipeline."""

    driver: Literal["gstreamer"]
    pipeline: str = Field(min_length=1)
    gain: float | None = None
    white_balance: str | None = None

    @model_validator(mode="after")
    def _check_placeholders(self) -> "GstreamerCameraSettings":
        used_keys = set()
        for name in find_placeholders(self.pipeline):
            if name not in PLACEHOLDERS:
                raise ValueError(f"the pipeline has an unknown ${name}. Known: ${', $'.join(PLACEHOLDERS)}")
            if getattr(self, PLACEHOLDERS[name]) is None:
                raise ValueError(f"the pipeline uses ${name}, so give {PLACEHOLDERS[name]}")
            used_keys.add(PLACEHOLDERS[name])
        for key in ("gain", "white_balance"):  # exposure_ms needs no placeholder: it is also used to time the frames
            if getattr(self, key) is not None and key not in used_keys:
                raise ValueError(f"{key} would have no effect. Put ${key} in the pipeline, or remove the key")
        return self


class CsiCameraSettings(LiveCameraSettings):
    """A camera on a Jetson's CSI port."""

    driver: Literal["csi"]
    sensor_id: int = Field(0, ge=0, le=255)
    sensor_mode: int | None = Field(None, ge=0, le=255)
    width_px: ImageSizePx = 1280
    height_px: ImageSizePx = 720
    # These three have defaults, because Argus adjusts a control automatically unless it is given a value.
    exposure_ms: float = Field(0.5, gt=0, le=10_000, validate_default=True)
    gain: float = Field(1, ge=1)
    white_balance: Annotated[ArgusWhiteBalance, CaseInsensitive] = "daylight"


class GenicamCameraSettings(LiveCameraSettings):
    """A GigE Vision, USB3 Vision or other GenICam camera."""

    driver: Literal["genicam"]
    producer: FilePath | None = None
    serial: str | None = None
    width_px: ImageSizePx | None = None
    height_px: ImageSizePx | None = None
    pixel_format: str | None = None
    gain: float | None = None
    white_balance: tuple[PositiveFloat, PositiveFloat] | None = None  # the ratios of red and blue to green
    features: list[Annotated[str, Field(pattern=r"^\w+ *= *\S")]] = Field(default_factory=list)


class PluginCameraSettings(LiveCameraSettings, PluginSettings):
    """The base class of a camera driver in another package.

    Add the driver's profile keys as fields, implement `open_source`, and register the subclass in the entry point
    group `seedline.cameras`. docs/drivers.md describes the contract.
    """

    ENTRY_POINT_GROUP = "seedline.cameras"

    driver: str
    _is_infrared: bool = PrivateAttr(False)

    @property
    def is_infrared(self) -> bool:
        """Whether this is a tray station's infrared camera, whose images keep up to 16 bits."""
        return self._is_infrared

    @abstractmethod
    def open_source(self) -> "ImageSource":
        """Connect to the camera, apply every setting and start acquisition. It is called again to reconnect."""


def _mark_infrared(settings: object) -> object:
    if isinstance(settings, PluginCameraSettings):
        settings._is_infrared = True  # noqa: SLF001
    return settings


MarkInfrared = AfterValidator(_mark_infrared)
"""An annotation for the field of an infrared camera, which sets a plugin's `is_infrared`."""

DeviceCameraSettings = (
    FileCameraSettings | V4l2CameraSettings | GstreamerCameraSettings | CsiCameraSettings | GenicamCameraSettings
)
"""The built-in cameras that are not simulated."""
