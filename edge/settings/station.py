"""The settings that the profiles of a belt and of a tray station have in common."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from seedline.edge.settings.cameras import DeviceCameraSettings, PluginCameraSettings, SimulatedCameraSettings
from seedline.edge.settings.services import ServiceSettings, SupervisorSettings
from seedline.edge.settings.tray_sensors import SimulatedInfraredCameraSettings, SimulatedSpeckleCameraSettings
from seedline.edge.settings.yaml_loader import CaseInsensitive, FilePath, SettingsSection
from seedline.models.runtimes.base import Precision, RuntimeChoice

AnyCameraSettings = (
    DeviceCameraSettings
    | PluginCameraSettings
    | SimulatedCameraSettings
    | SimulatedSpeckleCameraSettings
    | SimulatedInfraredCameraSettings
)
StationKind = Literal["belt", "tray"]


class InferenceSettings(SettingsSection):
    """The `inference` section: the runtime that executes the model, and its numeric precision."""

    runtime: Annotated[RuntimeChoice, CaseInsensitive] = "auto"
    precision: Annotated[Precision, CaseInsensitive] = "int8"


class StationProfile(ServiceSettings):
    """The base class of a machine profile."""

    STATION: ClassVar[StationKind]

    supervisor: SupervisorSettings = SupervisorSettings()
    recipes: list[FilePath] = Field(default_factory=list)
    inference: InferenceSettings = InferenceSettings()

    @property
    @abstractmethod
    def cameras(self) -> Mapping[str, AnyCameraSettings]:
        """The station's cameras, by their dotted keys in the profile."""

    @property
    @abstractmethod
    def is_simulated(self) -> bool:
        """Whether the station is simulated, so that it cannot move real seed."""


def detect_station_kind(sections: Collection[str]) -> StationKind:
    """Return the kind of station that a profile with the top-level keys `sections` describes."""
    return "belt" if {"carrier", "speckle", "ultrasound"}.isdisjoint(sections) or "belt" in sections else "tray"
