"""The profile of a belt sorter: its devices, geometry and valve timing."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import Field, field_validator

from seedline.edge.settings.cameras import DeviceCameraSettings, PluginCameraSettings, SimulatedCameraSettings
from seedline.edge.settings.devices import EjectorSettings, LineIoSettings, ValveSettings
from seedline.edge.settings.driver_selection import DriverDiscriminator
from seedline.edge.settings.station import AnyCameraSettings, StationProfile, detect_station_kind
from seedline.edge.settings.yaml_loader import CaseInsensitive, FilePath, SettingsSection, UnitFraction

Direction = Literal["down", "up", "left", "right"]
PixelLevel = Annotated[int, Field(ge=0, le=255)]
ChannelGain = Annotated[float, Field(gt=0, le=1)]
ShadowOffsetMm = Annotated[float, Field(ge=-10, le=10)]
PixelIndex = Annotated[int, Field(ge=0)]
MIN_REGION_WIDTH_PX = 32
MAX_DISTORTION = 0.12
MAX_SKEW_DEG = 10.0


class BeltSettings(SettingsSection):
    """The `belt` section: the belt's motion in the image, the camera geometry and the reference images."""

    direction: Annotated[Direction, CaseInsensitive] = "down"
    mm_per_px: float = Field(ge=0.001, le=10)
    speed_mm_s: float = Field(ge=0.1, le=20_000)
    distortion: UnitFraction = Field(0.0, ge=-MAX_DISTORTION, le=MAX_DISTORTION)
    skew_deg: float = Field(0.0, ge=-MAX_SKEW_DEG, le=MAX_SKEW_DEG)
    empty_image: FilePath | None = None
    dark_image: FilePath | None = None
    white_image: FilePath | None = None
    dust_mm: float | None = Field(None, gt=0, le=50)
    region_px: tuple[PixelIndex, PixelIndex] | None = None  # across the belt: the start and the exclusive end

    @field_validator("region_px")
    @classmethod
    def _check_region(cls, region_px: tuple[int, int] | None) -> tuple[int, int] | None:
        if region_px and region_px[1] - region_px[0] < MIN_REGION_WIDTH_PX:
            raise ValueError(f"the end must exceed the start by at least {MIN_REGION_WIDTH_PX} pixels")
        return region_px


class SimulationSettings(SettingsSection):
    """The `simulation` section: the ground truth of a simulated belt, which may differ from the rest of the profile."""

    seconds: float | None = Field(10, gt=0)
    seeds_per_s: float = Field(500, gt=0, le=50_000)
    off_type_fraction: UnitFraction = Field(0.1, ge=0, le=1, alias="off_share")
    touching: UnitFraction = Field(0.03, ge=0, le=1)
    speed_mm_s: float | None = Field(None, gt=0)
    slip: UnitFraction = Field(0.005, ge=0, le=0.1)
    belt_bgr: tuple[PixelLevel, PixelLevel, PixelLevel] = (150, 80, 30)
    noise: float = Field(1.5, ge=0, le=25)
    vignette: UnitFraction = Field(0.2, ge=0, le=0.9)
    photos: FilePath | None = None
    photo_mm_per_px: float | None = Field(None, gt=0)
    diverter: bool = True
    encoder: bool = False
    clock_drift_ppm: float = Field(100, ge=-400, le=400)
    link_jitter_ms: float = Field(0, ge=0, le=20)
    random_seed: int = Field(0, ge=0)
    # These four keys and `speed_mm_s` default to the values in the `belt` and `ejector` sections.
    direction: Annotated[Direction, CaseInsensitive] | None = None
    mm_per_px: float | None = Field(None, ge=0.001, le=10)
    distance_mm: float | None = Field(None, gt=0, le=20_000)
    response_ms: float | None = Field(None, ge=0, le=100)
    distortion: UnitFraction = Field(0.0, ge=-MAX_DISTORTION, le=MAX_DISTORTION)
    skew_deg: float = Field(0.0, ge=-MAX_SKEW_DEG, le=MAX_SKEW_DEG)
    offset_mm: float = Field(0.0, ge=-20_000, le=20_000)
    delays_ms: list[Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=list)
    wired_to: dict[int, int] = Field(default_factory=dict)
    dead: list[int] = Field(default_factory=list)
    stuck: list[int] = Field(default_factory=list)
    defocus_px: float = Field(0.0, ge=0, le=20)
    brightness: float = Field(1.0, gt=0, le=10)
    tint_bgr: tuple[ChannelGain, ChannelGain, ChannelGain] = (1.0, 1.0, 1.0)
    black_level: int = Field(0, ge=0, le=60)
    line_io: bool = True
    chute_sensor: bool = False
    gamma: float = Field(1.0, ge=0.3, le=3)
    bayer: bool = False
    light_drift: UnitFraction = Field(0.0, ge=-0.9, le=0.9)
    light_drift_period_s: float = Field(20.0, ge=0.01)
    flicker: UnitFraction = Field(0.0, ge=0, le=0.2)
    shadow: UnitFraction = Field(0.0, ge=0, le=1)
    shadow_offset_mm: tuple[ShadowOffsetMm, ShadowOffsetMm] = (0.7, 0.5)
    wear: UnitFraction = Field(0.0, ge=0, le=1)
    glare: UnitFraction = Field(0.0, ge=0, le=1)
    loop_length_mm: float = Field(1500.0, ge=100, le=100_000)
    lateral_speed: UnitFraction = Field(0.0, ge=0, le=0.2)
    lateral_walk_mm: float = Field(0.0, ge=0, le=5)
    longitudinal_walk_mm: float = Field(0.0, ge=0, le=5)


class BeltInspectionProfile(StationProfile):
    """The profile of a belt with a camera, which is enough to sort a recording and to capture samples.

    A profile that has an `ejector` section is loaded as the subclass `BeltProfile`.
    """

    STATION = "belt"

    camera: Annotated[DeviceCameraSettings | SimulatedCameraSettings | PluginCameraSettings, DriverDiscriminator]
    belt: BeltSettings
    ejector: ValveSettings | None = None
    io: LineIoSettings | None = None
    replay: FilePath | None = None
    simulation: SimulationSettings = SimulationSettings()

    @property
    def cameras(self) -> Mapping[str, AnyCameraSettings]:
        """The belt's only camera, by its key in the profile."""
        return {"camera": self.camera}

    @property
    def is_simulated(self) -> bool:
        """Whether the camera is simulated, so that the machine sees no real seed."""
        return isinstance(self.camera, SimulatedCameraSettings)

    def require_ejector(self, reason: str = "") -> "BeltProfile":
        """Return this profile if it has an `ejector` section. Otherwise raise `InputError`, which ends in `reason`."""
        if isinstance(self, BeltProfile):
            return self
        raise self.make_error("ejector", f"this key is required. {reason}".rstrip())

    @classmethod
    def describe_wrong_kind(cls, sections: Collection[str]) -> str | None:
        """Return an error message if the top-level keys `sections` are those of a recipe or a tray station."""
        if "accept" in sections and "belt" not in sections:
            return "this is a recipe. Name the machine profile first, and then the recipe."
        if detect_station_kind(sections) == "tray":
            return (
                "this is a tray station, and this command works only on a belt. "
                "Use `seedline run` or `seedline serve` for a tray station."
            )
        return None


class BeltProfile(BeltInspectionProfile):
    """The machine profile of a belt sorter."""

    ejector: Annotated[EjectorSettings, DriverDiscriminator]

    @property
    def is_simulated(self) -> bool:
        """Whether the ejector is simulated, so that the machine cannot move real seed."""
        return self.ejector.driver == "simulated"
