"""The profile's `supervisor`, `records`, `plc`, `metrics` and `console` sections.

This module must not import NumPy, because the gateway process loads it.
"""

import contextlib
from pathlib import Path

import yaml
from pydantic import ConfigDict, Field

from seedline.edge.settings.yaml_loader import (
    MAX_FILE_BYTES,
    FilePath,
    SettingsDocument,
    SettingsSection,
    load_document,
)
from seedline.models.errors import InputError


class SupervisorSettings(SettingsSection):
    """The `supervisor` section: the times and limits of the state machine and its alarms."""

    spin_up_s: float = Field(1.0, ge=0, le=600)
    drain_s: float = Field(2.0, ge=0, le=600)
    recurring_faults: int = Field(3, ge=1, le=1000)
    recurring_within_s: float = Field(600, gt=0)
    hold_timeout_s: float = Field(600, gt=0, alias="give_up_s")
    max_temperature_c: float = Field(90, gt=0, alias="hot_c")
    resume_after_crash: bool = False


class RecordSettings(SettingsSection):
    """The `records` section: where records are stored, and their size limits."""

    directory: FilePath | None = Field(None, alias="folder")
    max_mb: float = Field(1000, ge=1)
    crops: int = Field(200, ge=0, le=100_000)
    flight_recorder_mb: float = Field(64, ge=0, le=64_000)


class PlcSettings(SettingsSection):
    """The `plc` section: the Modbus TCP server for a plant's PLC."""

    host: str = "127.0.0.1"
    port: int = Field(5502, ge=1, le=65535)
    writable: bool = False


class MetricsSettings(SettingsSection):
    """The `metrics` section: the Prometheus endpoint."""

    host: str = "127.0.0.1"
    port: int = Field(9410, ge=1, le=65535)


class ConsoleSettings(SettingsSection):
    """The `console` section: the web console's address and access control."""

    enabled: bool = True
    host: str = Field("127.0.0.1", min_length=1)
    port: int | None = Field(None, ge=0, le=65535)  # None selects the default port if it is free; 0 selects any port
    token_file: FilePath | None = None  # not the token itself, because calibration displays and copies the profile
    names: list[str] = Field(default_factory=list)  # additional host names by which a browser may reach the console
    # The default is long, because a tablet may suspend while the technician counts seeds.
    idle_timeout_s: float = Field(600, ge=1, le=86_400, alias="abandoned_s")


class ServiceSettings(SettingsDocument):
    """The profile sections that configure a machine's network services and records."""

    records: RecordSettings = RecordSettings()
    plc: PlcSettings | None = None
    metrics: MetricsSettings | None = None
    console: ConsoleSettings = ConsoleSettings()

    @property
    def records_directory(self) -> Path:
        """The directory of the records, by default `<profile name>-records` beside the profile."""
        return self.records.directory or self.path.with_name(f"{self.path.stem}-records")

    @property
    def lock_name(self) -> str:
        """The name of the machine's process lock. Each link has a further lock."""
        return str(self.records_directory.resolve())


class PartialProfile(ServiceSettings):
    """The service sections of a profile, which can be loaded even if its other sections are invalid."""

    model_config = ConfigDict(extra="ignore")

    @classmethod
    def from_file(cls, path: Path) -> "PartialProfile":
        """Load the service sections from `path`. A file without YAML content gives the defaults."""
        try:
            return load_document(path, cls)
        except InputError:
            if not _is_empty_yaml(path):
                raise
        profile = cls()
        profile._path = path
        return profile


def _is_empty_yaml(path: Path) -> bool:
    with contextlib.suppress(OSError, yaml.YAMLError, RecursionError):
        return path.is_file() and path.stat().st_size <= MAX_FILE_BYTES and yaml.compose(path.read_bytes()) is None
    return False
