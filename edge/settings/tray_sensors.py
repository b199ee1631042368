"""The `speckle` and `ultrasound` sections of a tray station's profile."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from seedline.edge.settings.cameras import (
    CameraSettings,
    DeviceCameraSettings,
    FileCameraSettings,
    GenicamCameraSettings,
    GstreamerCameraSettings,
    MarkInfrared,
    PluginCameraSettings,
    V4l2CameraSettings,
)
from seedline.edge.settings.driver_selection import DriverDiscriminator
from seedline.edge.settings.yaml_loader import CaseInsensitive, SettingsSection, UnitFraction
from seedline.hardware.errors import DeviceError

Corner = Literal["top-left", "top-right", "bottom-left", "bottom-right"]


class SensorSettings(SettingsSection):
    """The keys that every sensor section has."""

    at: int = Field(ge=1, le=10_000)  # the number of steps from the feeder to the first pocket in view
    settle_s: float = Field(0.5, ge=0, le=600)
    retries: int = Field(1, ge=0, le=10)

    @property
    def pocket_count(self) -> int:
        """The number of pockets in view."""
        return 1


class SimulatedSpeckleCameraSettings(CameraSettings):
    """A simulated speckle camera. The default image size fits the pocket grid."""

    driver: Literal["simulated"]
    width_px: int | None = Field(None, ge=32, le=4096)
    height_px: int | None = Field(None, ge=32, le=4096)
    exposure_ms: float = Field(10, gt=0, le=1000)
    speckle_px: float = Field(2.5, ge=1, le=10)
    seed_px: float = Field(40, ge=24, le=400)


class SpeckleSettings(SensorSettings):
    """The `speckle` section: the camera, the pocket grid in its image, and the limits of the quality checks."""

    camera: Annotated[DeviceCameraSettings | SimulatedSpeckleCameraSettings | PluginCameraSettings, DriverDiscriminator]
    channel: Annotated[Literal["blue", "green", "red"], CaseInsensitive] = "red"
    rows: int = Field(ge=1, le=32)
    columns: int = Field(ge=1, le=32)
    # The corner whose pocket reaches the gate first.
    first_corner: Annotated[Corner, CaseInsensitive] = Field("top-left", alias="first")
    serpentine: bool = Field(True, alias="snake")  # the direction reverses at the end of each row
    grid_px: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None  # x, y, width, height
    keep_all_maps: bool = False
    # Calibration measures `noise_floor` and `tray_level`.
    noise_floor: float = Field(1.0, gt=0, le=50)
    tray_level: float | None = Field(None, gt=0, le=255)
    max_noise_ratio: float = Field(1.5, alias="most_noise", gt=1, le=100)  # a multiple of `noise_floor`
    light_tolerance: UnitFraction = Field(0.15, gt=0, lt=1)

    @property
    def pocket_count(self) -> int:
        """The number of pockets in view."""
        return self.rows * self.columns

    def compute_pocket_centres(self, shape: tuple[int, ...]) -> list[tuple[float, float]]:
        """Return each pocket's (x, y) in an image of `shape`, in the order of arrival at the gate."""
        left, top, width, height = self._get_grid_px(shape)
        return [
            (left + (column + 0.5) * width / self.columns, top + (row + 0.5) * height / self.rows)
            for row, column in self._list_cells()
        ]

    def find_pocket_index(self, x: float, y: float, shape: tuple[int, ...]) -> int | None:
        """Return the index of the pocket at (`x`, `y`) in an image of `shape`, or None outside the grid."""
        left, top, width, height = self._get_grid_px(shape)
        cell = ((y - top) * self.rows // height, (x - left) * self.columns // width)
        cells = self._list_cells()
        return next((pocket for pocket, pocket_cell in enumerate(cells) if pocket_cell == cell), None)

    def compute_pocket_size_px(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the width and height of one pocket's cell in an image of `shape`."""
        _, _, width, height = self._get_grid_px(shape)
        return max(width // self.columns, 1), max(height // self.rows, 1)

    def _get_grid_px(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        grid = self.grid_px or (0, 0, shape[1], shape[0])
        left, top, width, height = grid
        if left + width > shape[1] or top + height > shape[0]:
            raise DeviceError(f"speckle.grid_px: {list(grid)} extends beyond the camera's {shape[1]}x{shape[0]} image.")
        return grid

    def _list_cells(self) -> list[tuple[int, int]]:
        """Return each pocket's (row, column), in the order of arrival at the gate."""
        rows = range(self.rows)[:: -1 if "bottom" in self.first_corner else 1]
        columns = range(self.columns)[:: -1 if "right" in self.first_corner else 1]
        return [
            (row, column)
            for turn_count, row in enumerate(rows)
            for column in columns[:: -1 if self.serpentine and turn_count % 2 else 1]
        ]


class InfraredFileCameraSettings(FileCameraSettings):
    """A recording of an infrared camera, read at its full bit depth."""

    keeps_bit_depth: ClassVar[bool] = True


class InfraredV4l2CameraSettings(V4l2CameraSettings):
    """A V4L2 infrared camera, read at its full bit depth."""

    keeps_bit_depth: ClassVar[bool] = True


class InfraredGstreamerCameraSettings(GstreamerCameraSettings):
    """A GStreamer infrared camera, read at its full bit depth."""

    keeps_bit_depth: ClassVar[bool] = True


class InfraredGenicamCameraSettings(GenicamCameraSettings):
    """A GenICam infrared camera, read at its full bit depth."""

    keeps_bit_depth: ClassVar[bool] = True


class SimulatedInfraredCameraSettings(SettingsSection):
    """A simulated infrared camera."""

    driver: Literal["simulated"]
    fps: float = Field(30, ge=5, le=1000)
    bits: int = Field(16, ge=8, le=16)


class OscilloscopeSettings(SettingsSection):
    """The keys of `ultrasound.oscilloscope` that are common to all drivers."""

    channel: int = Field(1, ge=1, le=4)
    range_v: float = Field(2, gt=0, le=400)
    trigger_channel: int | None = Field(None, ge=1, le=4)  # None selects the external input
    trigger_level_v: float = Field(1.5, ge=-100, le=100)
    start_us: float | None = Field(None, ge=-1e6, le=1e6)  # None: as in the model's traces, or else 0
    # Only `capture` uses `sample_rate_mhz` and `samples`. When sorting, the model's values apply.
    sample_rate_mhz: float = Field(100, gt=0, le=20_000)
    samples: int = Field(1000, ge=100, le=62_500)
    commands: tuple[Annotated[str, Field(pattern=r"^[:*][ -:<->@-~]+$")], ...] = ()  # one SCPI command each; no queries

    @model_validator(mode="after")
    def _check_trigger_channel(self) -> "OscilloscopeSettings":
        if self.trigger_channel == self.channel:
            raise ValueError(
                f"trigger_channel {self.channel} is the probe's channel. Give the channel of the laser's sync output"
            )
        return self


class VisaOscilloscopeSettings(OscilloscopeSettings):
    """A real oscilloscope, addressed by a VISA resource name."""

    driver: Literal["visa"]
    resource: str
    library: str = "@py"

    @field_validator("resource")
    @classmethod
    def _check_resource(cls, resource: str) -> str:
        if "::" not in resource:
            raise ValueError("it should be a VISA resource, such as TCPIP::192.168.1.20::5025::SOCKET")
        return resource


class SimulatedOscilloscopeSettings(OscilloscopeSettings):
    """A simulated oscilloscope."""

    driver: Literal["simulated"]


class UltrasoundSettings(SensorSettings):
    """The `ultrasound` section: the infrared camera, the oscilloscope and the laser's pulse rate."""

    settle_s: float = Field(0.1, ge=0, le=600)
    shots: int = Field(10, ge=3, le=1000)
    laser_hz: float = Field(20, ge=1, le=10_000)
    camera: Annotated[
        InfraredFileCameraSettings
        | InfraredV4l2CameraSettings
        | InfraredGstreamerCameraSettings
        | InfraredGenicamCameraSettings
        | SimulatedInfraredCameraSettings
        | PluginCameraSettings,
        DriverDiscriminator,
        MarkInfrared,
    ]
    oscilloscope: VisaOscilloscopeSettings | SimulatedOscilloscopeSettings | None = Field(None, discriminator="driver")
