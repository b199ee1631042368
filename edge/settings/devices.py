"""The profile's `ejector` and `io` sections."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from seedline.edge.settings.driver_selection import PluginSettings
from seedline.edge.settings.yaml_loader import CaseInsensitive, SettingsSection, UnitFraction

if TYPE_CHECKING:
    from seedline.hardware.ejectors.plugin import ValveOutputs


def _parse_hexadecimal(value: Any) -> Any:
    return int(value, 16) if isinstance(value, str) and value.lower().startswith("0x") else value


ModbusWord = Annotated[int, BeforeValidator(_parse_hexadecimal), Field(ge=0, le=0xFFFF)]
TransportName = Annotated[Literal["tcp", "rtu", "rtu-over-tcp"], CaseInsensitive]


class SerialSettings(SettingsSection):
    """The parameters of a serial line, and the reply timeout."""

    baud: int = Field(9600, ge=300, le=12_000_000)
    parity: Annotated[Literal["none", "even", "odd"], CaseInsensitive] = "none"
    stop_bits: int = Field(1, ge=1, le=2)
    timeout_ms: float = Field(50, gt=0, le=5000)


class RegisterWrite(SettingsSection):
    """A value to write to a holding register."""

    address: ModbusWord
    value: ModbusWord


class ModbusSettings(SerialSettings):
    """The link to one Modbus device."""

    transport: TransportName = "tcp"
    host: str = "127.0.0.1"
    port: int = Field(502, ge=1, le=65535)
    device: str | None = None
    unit: int = Field(1, ge=1, le=255)
    startup_writes: list[RegisterWrite] = Field(default_factory=list)
    watchdog_register: ModbusWord | None = None

    @model_validator(mode="after")
    def _check_serial_port(self) -> "ModbusSettings":
        if (self.transport == "rtu") != (self.device is not None):
            raise ValueError("`transport: rtu` and a serial `device` must be given together")
        return self


class Nozzle(NamedTuple):
    """The output that drives one lane's valve, and that valve's individual delay."""

    output: int
    delay_s: float  # in addition to `response_ms`


def validate_lanes(valve_count: int, delays_ms: list[float], wired_to: dict[int, int], **lane_lists: list[int]) -> None:
    """Raise `ValueError` unless the per-lane keys are valid for `valve_count` valves.

    The keyword of each list in `lane_lists` is the YAML key that an error names.
    """
    if len(delays_ms) not in (0, valve_count):
        raise ValueError(f"`delays_ms` must list {valve_count} delays, one for each valve")
    if sorted(wired_to) != sorted(wired_to.values()):
        raise ValueError("`wired_to` must map each lane to a different output, as {3: 7, 7: 3} does")
    for key, lanes in (lane_lists | {"wired_to": list(wired_to)}).items():
        if not all(0 <= lane < valve_count for lane in lanes):
            raise ValueError(f"`{key}` may only name lanes 0 to {valve_count - 1}")


class ValveSettings(SettingsSection):
    """The keys of every ejector: the geometry of the valve bar and the timing of its valves."""

    valves: int = Field(ge=1, le=1024)
    pitch_mm: float = Field(ge=0.1)
    distance_mm: float = Field(gt=0, le=20_000)
    response_ms: float = Field(1.0, ge=0, le=5000)
    pulse_ms: float = Field(2.0, gt=0, le=5000)
    min_pulse_ms: float = Field(1.0, ge=0, le=5000)
    min_gap_ms: float = Field(0.5, ge=0, le=5000)
    max_duty: UnitFraction = Field(0.5, gt=0, le=1)
    overlap_mm: float = Field(0.1, ge=0, le=100)
    offset_mm: float = Field(0.0, ge=-20_000, le=20_000)
    delays_ms: list[Annotated[float, Field(ge=-1000, le=1000)]] = Field(default_factory=list)
    wired_to: dict[int, int] = Field(default_factory=dict)
    out_of_service: list[int] = Field(default_factory=list)

    @property
    def max_on_time_s(self) -> float:
        """The time after which a timed controller closes a valve by itself. It is infinite for other drivers."""
        return math.inf

    @property
    def nozzles(self) -> dict[int, Nozzle]:
        """The nozzles that are in service, by lane."""
        return {
            lane: Nozzle(self.wired_to.get(lane, lane), delay_ms / 1e3)
            for lane, delay_ms in enumerate(self.delays_ms or [0.0] * self.valves)
            if lane not in self.out_of_service
        }

    @model_validator(mode="after")
    def _check_lanes(self) -> "ValveSettings":
        validate_lanes(self.valves, self.delays_ms, self.wired_to, out_of_service=self.out_of_service)
        return self


class CoilEjectorSettings(ValveSettings, ModbusSettings):
    """Valves on the coils of a Modbus module, timed by the host."""

    driver: Literal["modbus-coils"]
    first_coil: ModbusWord = 0
    coils: list[ModbusWord] | None = None
    active_low: bool = False

    @property
    def valve_coils(self) -> list[int]:
        """The coil address of each valve."""
        return self.coils or list(range(self.first_coil, self.first_coil + self.valves))

    @model_validator(mode="after")
    def _check_valve_coils(self) -> "CoilEjectorSettings":
        coils = self.valve_coils
        if not len(coils) == len(set(coils)) == self.valves or max(coils) > 0xFFFF:
            raise ValueError(f"`coils` must list {self.valves} different coils, one for each valve")
        return self


class ControllerLimits(SettingsSection):
    """The safety limits that a timed controller enforces."""

    watchdog_ms: int = Field(80, ge=10, le=5000)
    max_on_ms: int = Field(250, ge=1, le=650)


class TimedEjectorSettings(ValveSettings, ModbusSettings, ControllerLimits):
    """Valves on a Modbus controller that times the pulses itself."""

    driver: Literal["modbus-timed"]

    @property
    def max_on_time_s(self) -> float:
        """The time after which the controller closes a valve by itself."""
        return self.max_on_ms / 1e3

    @model_validator(mode="after")
    def _check_pulse_length(self) -> "TimedEjectorSettings":
        if max(self.pulse_ms, self.min_pulse_ms) > self.max_on_ms:
            raise ValueError("`max_on_ms` would truncate every pulse; raise it above `pulse_ms` and `min_pulse_ms`")
        return self


class RelayEjectorSettings(ValveSettings, SerialSettings):
    """Slow gates on an LCUS-type USB relay board."""

    driver: Literal["serial-relay"]
    device: str
    valves: int = Field(ge=1, le=32)
    response_ms: float = Field(15.0, ge=0, le=5000)
    pulse_ms: float = Field(100.0, gt=0, le=5000)
    min_pulse_ms: float = Field(30.0, ge=0, le=5000)
    min_gap_ms: float = Field(30.0, ge=0, le=5000)
    active_low: bool = False


class SimulatedEjectorSettings(ValveSettings, ControllerLimits):
    """The valves of the belt simulator, which emulate one of the Modbus devices."""

    driver: Literal["simulated"]
    emulated_driver: Annotated[Literal["modbus-coils", "modbus-timed"], CaseInsensitive] = Field(
        "modbus-coils", alias="acts_as"
    )

    @property
    def max_on_time_s(self) -> float:
        """The time after which the emulated device closes a valve by itself."""
        return self.max_on_ms / 1e3 if self.emulated_driver == "modbus-timed" else math.inf


class PluginEjectorSettings(ValveSettings, PluginSettings):
    """The base class of an ejector driver in another package.

    Add the driver's profile keys as fields, implement `open_outputs`, and register the subclass in the entry point
    group `seedline.ejectors`. docs/drivers.md describes the contract.
    """

    ENTRY_POINT_GROUP = "seedline.ejectors"

    driver: str
    timeout_ms: float = Field(50, gt=0, le=5000)  # the maximum time for which a call of the plugin may block

    @property
    def link_name(self) -> str:
        """The name of the device's process lock. Override it if one computer can have several of these devices."""
        return f"ejector driver {self.driver}"

    @abstractmethod
    def open_outputs(self) -> "ValveOutputs":
        """Connect to the device without opening any valve. It is called in the link process, and again to reconnect."""


EjectorSettings = (
    CoilEjectorSettings | TimedEjectorSettings | RelayEjectorSettings | SimulatedEjectorSettings | PluginEjectorSettings
)


class SignalSettings(SettingsSection):
    """A discrete input. A bare address in the profile is short for an input that is not inverted."""

    address: ModbusWord
    inverted: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_address(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"address": value}


class FeedRateSettings(SettingsSection):
    """The holding register that sets the feed rate, and its value at the normal rate."""

    address: ModbusWord
    working_value: ModbusWord


class EncoderSettings(SettingsSection):
    """The input register that counts belt travel."""

    address: ModbusWord
    mm_per_count: float = Field(gt=0)


class ChuteSensorSettings(SettingsSection):
    """The input register that counts rejected seeds, and their maximum travel time from the valves to the sensor."""

    address: ModbusWord
    travel_ms: float = Field(60, gt=0, le=2000)


class IoModuleSettings(ModbusSettings):
    """The signals that the I/O module of any station may have.

    Outputs cannot be inverted, because each must be safe without power.
    """

    COILS: ClassVar[tuple[str, ...]] = ("feeder", "green", "amber", "red")

    feeder: ModbusWord | None = None
    green: ModbusWord | None = None
    amber: ModbusWord | None = None
    red: ModbusWord | None = None
    emergency_stop_ok: SignalSettings | None = None
    air_ok: SignalSettings | None = None
    bin_full: SignalSettings | None = None

    @property
    def coils(self) -> dict[str, int]:
        """The coil address of each configured output, by key."""
        return {name: coil for name in self.COILS if (coil := getattr(self, name)) is not None}

    @property
    def switches(self) -> dict[str, SignalSettings]:
        """The configured discrete inputs, by key."""
        return {name: value for name, value in self if isinstance(value, SignalSettings)}

    @model_validator(mode="after")
    def _check_coils_distinct(self) -> "IoModuleSettings":
        if len(set(self.coils.values())) < len(self.coils):
            raise ValueError("two outputs share a coil")
        return self


class LineIoSettings(IoModuleSettings):
    """The `io` section of a belt's profile."""

    COILS = (*IoModuleSettings.COILS, "belt", "diverter")

    belt: ModbusWord | None = None
    diverter: ModbusWord | None = None
    feed_rate: FeedRateSettings | None = None
    encoder: EncoderSettings | None = None
    chute_sensor: ChuteSensorSettings | None = None

    @model_validator(mode="after")
    def _check_feeder_output(self) -> "LineIoSettings":
        if self.feeder is None and (self.belt is not None or self.feed_rate):
            raise ValueError("`feeder` is required with `belt` or `feed_rate`, or seed would pile up on a stopped belt")
        return self
