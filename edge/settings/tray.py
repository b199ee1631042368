"""The machine profile of a tray station: its carrier, sensors and simulation."""

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import Field, model_validator

from seedline.edge.settings.devices import IoModuleSettings, ModbusWord, SignalSettings
from seedline.edge.settings.station import AnyCameraSettings, StationProfile, detect_station_kind
from seedline.edge.settings.tray_sensors import SensorSettings, SpeckleSettings, UltrasoundSettings
from seedline.edge.settings.yaml_loader import SettingsSection, UnitFraction


class CarrierSettings(SettingsSection):
    """The geometry and timing keys of the `carrier` section, common to all drivers."""

    gate_at: int = Field(ge=2, le=1000)  # the number of steps from the feeder to the gate
    pulse_ms: float = Field(50, gt=0, le=5000)
    gate_ms: float = Field(100, ge=0, le=5000)
    fall_ms: float = Field(150, ge=0, le=5000)
    motion_timeout_s: float = Field(3, alias="patience_s", gt=0, le=60)  # the timeout of a gate movement or a step


class ModbusCarrierSettings(CarrierSettings, IoModuleSettings):
    """A real carrier on a Modbus I/O module: the addresses of its coils, inputs and step counter."""

    COILS = (*IoModuleSettings.COILS, "step", "gate", "speckle_laser", "ultrasound_laser")

    driver: Literal["modbus"]
    step: ModbusWord
    feeder: ModbusWord
    gate: ModbusWord
    speckle_laser: ModbusWord | None = None
    ultrasound_laser: ModbusWord | None = None
    step_count: ModbusWord
    gate_at_reject: SignalSettings
    interlock_closed: SignalSettings

    @model_validator(mode="after")
    def _check_inputs_distinct(self) -> "ModbusCarrierSettings":
        if len({signal.address for signal in self.switches.values()}) < len(self.switches):
            raise ValueError("two switches share an input. Give each switch its own address")
        return self


class SimulatedCarrierSettings(CarrierSettings):
    """A simulated carrier, whose steps take `step_ms`."""

    driver: Literal["simulated"]
    step_ms: float = Field(100, gt=0, le=10_000)


class TraySimulationSettings(SettingsSection):
    """The ground-truth composition and size of a simulated lot."""

    seeds: int | None = Field(200, ge=1)
    dead_fraction: UnitFraction = Field(0.2, alias="dead_share", ge=0, le=1)
    damaged_fraction: UnitFraction = Field(0.2, alias="damaged_share", ge=0, le=1)
    empty_fraction: UnitFraction = Field(0.04, alias="empty_share", ge=0, le=0.5)
    double_fraction: UnitFraction = Field(0.02, alias="double_share", ge=0, le=0.5)
    seconds: float | None = Field(None, gt=0)
    random_seed: int = Field(0, ge=0)


class TrayProfile(StationProfile):
    """A tray station's machine profile."""

    STATION = "tray"

    carrier: ModbusCarrierSettings | SimulatedCarrierSettings = Field(discriminator="driver")
    speckle: SpeckleSettings | None = None
    ultrasound: UltrasoundSettings | None = None
    simulation: TraySimulationSettings = TraySimulationSettings()

    @property
    def sensors(self) -> dict[str, SensorSettings]:
        """The configured sensor sections, by name."""
        return {name: section for name, section in self if isinstance(section, SensorSettings)}

    @property
    def cameras(self) -> Mapping[str, AnyCameraSettings]:
        """The sensors' camera settings, by their keys in the profile."""
        sensors = {"speckle": self.speckle, "ultrasound": self.ultrasound}
        return {f"{name}.camera": sensor.camera for name, sensor in sensors.items() if sensor}

    @property
    def is_simulated(self) -> bool:
        """Whether the carrier, and therefore the whole station, is simulated."""
        return self.carrier.driver == "simulated"

    @classmethod
    def describe_wrong_kind(cls, sections: Collection[str]) -> str | None:
        """Return an error message if `sections` belong to a belt profile, or None."""
        if detect_station_kind(sections) == "tray":
            return None
        return "this is a belt profile, but this command needs a tray station."

    @model_validator(mode="after")
    def _check_sensors(self) -> "TrayProfile":
        if not self.sensors:
            raise ValueError("carrier: it needs a sensor. Add a `speckle` or an `ultrasound` section")
        for name, sensor in self.sensors.items():
            if (last_position := sensor.at + sensor.pocket_count - 1) >= self.carrier.gate_at:
                raise ValueError(
                    f"carrier.gate_at: {name} sees the pockets up to {last_position} steps from the feeder, "
                    f"so gate_at must be greater than {last_position}"
                )
            if not self.is_simulated and getattr(self.carrier, f"{name}_laser") is None:
                raise ValueError(f"carrier.{name}_laser: give the coil that switches the {name} laser on")
            for key, device in sensor:
                if hasattr(device, "driver") and (device.driver == "simulated") != self.is_simulated:
                    raise ValueError(f"{name}.{key}.driver: a station is `simulated` as a whole, or not at all")
        return self
