"""The machine state that survives a restart, and the events that are recorded outside a lot.

A running machine writes its state through `RecordWriter`. The functions here that write are for work outside a lot,
such as calibration. That work holds the process lock, so there is no other writer, and each write is synchronous.
"""

import json
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TypedDict

from pydantic import BaseModel, PositiveFloat

from seedline.edge.records.database import DATABASE_FILE_NAME, open_for_reading, open_for_writing, read_schema_version
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.services import ServiceSettings
from seedline.edge.settings.station import StationProfile
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, SPIN_UP_STATES, PackMlState, SupervisorState
from seedline.hardware.clock import Clock, MonotonicClock
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineIO
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.errors import InputError

WRITE_STATE_STATEMENT = "REPLACE INTO memo VALUES (1, ?)"
SAMPLE_VARIETY = '["a captured sample"]'  # matches no recipe, so a clean-out is due after a capture


class _CorrectionRow(BaseModel, allow_inf_nan=False):
    """The stored form of a `PhotometricCorrection`."""

    gains_bgr: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    gamma: PositiveFloat
    fall_off: tuple[float, ...]


class _PersistentStateRow(BaseModel):
    """The JSON schema of the `memo` row. Its field names are the stored keys and must never change."""

    lot: str | None = None
    recipe: str | None = None
    variety: str | None = None
    latch: str | None = None
    faults: tuple[float, ...] = ()
    running_in_boot: str | None = None
    belt_loaded: bool = False
    good_losses: dict[str, float] = {}
    corrections: dict[str, _CorrectionRow] = {}


@dataclass(frozen=True, slots=True)
class PersistentState:
    """The machine state that survives a restart."""

    lot: str | None = None  # the open lot
    recipe_path: str | None = None  # of a recipe that was selected while the service ran
    variety: str | None = None  # the variety last fed, until a clean-out
    latched_alarm: str | None = None  # the name of an Alarm member
    fault_times_s: tuple[float, ...] = ()  # wall-clock time
    running_boot_id: str | None = None  # the kernel's boot ID, while the machine should be running
    belt_loaded: bool = False
    good_loss_overrides: dict[str, float] = field(default_factory=dict)  # set at the console, by recipe digest
    corrections: dict[str, PhotometricCorrection] = field(default_factory=dict)  # of the camera, by model digest

    @classmethod
    def from_json(cls, text: str) -> "PersistentState":
        """Parse the `memo` row. Raise ValueError if it is malformed."""
        row = _PersistentStateRow.model_validate(json.loads(text))
        return cls(
            lot=row.lot,
            recipe_path=row.recipe,
            variety=row.variety,
            latched_alarm=row.latch,
            fault_times_s=row.faults,
            running_boot_id=row.running_in_boot,
            belt_loaded=row.belt_loaded,
            good_loss_overrides=row.good_losses,
            corrections={
                digest: PhotometricCorrection(stored.gains_bgr, stored.gamma, stored.fall_off)
                for digest, stored in row.corrections.items()
            },
        )

    def to_json(self) -> str:
        """Serialize to the `memo` row. `json.dumps` escapes a path that is not valid UTF-8."""
        row = _PersistentStateRow(
            lot=self.lot,
            recipe=self.recipe_path,
            variety=self.variety,
            latch=self.latched_alarm,
            faults=self.fault_times_s,
            running_in_boot=self.running_boot_id,
            belt_loaded=self.belt_loaded,
            good_losses=self.good_loss_overrides,
            corrections={
                digest: _CorrectionRow.model_validate(correction.to_json())
                for digest, correction in self.corrections.items()
            },
        )
        return json.dumps(row.model_dump())

    def apply_good_loss_override(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the `good_loss` last set for it. Editing the recipe file discards that override."""
        return recipe.model_copy(update={"good_loss": self.good_loss_overrides.get(recipe.digest, recipe.good_loss)})


class SupervisorFields(TypedDict):
    """The fields of `PersistentState` that are derived from the supervisor's state."""

    latched_alarm: str | None
    fault_times_s: tuple[float, ...]
    running_boot_id: str | None


def read_persistent_state(database: sqlite3.Connection) -> PersistentState:
    """Return the state stored in `database`, or the default state if there is none."""
    row = database.execute("SELECT json FROM memo").fetchone()
    return PersistentState.from_json(row[0]) if row else PersistentState()


def write_persistent_state(database: sqlite3.Connection, state: PersistentState) -> None:
    """Replace the state stored in `database`, within the caller's transaction."""
    database.execute(WRITE_STATE_STATEMENT, [state.to_json()])


def load_persistent_state(directory: Path, fallback: PersistentState | None = None) -> PersistentState:
    """Return the state stored in `directory`, or `fallback` if the records exist but cannot be read.

    This needs neither write permission nor free disk space.
    """
    if not (directory / DATABASE_FILE_NAME).is_file():
        return PersistentState()
    with suppress(sqlite3.Error, ValueError), closing(open_for_reading(directory)) as database:
        return read_persistent_state(database) if read_schema_version(database, directory) else PersistentState()
    return fallback or PersistentState()


def load_startup_state(directory: Path, io: LineIO | None) -> PersistentState:
    """Return the state to start in.

    Unreadable records may hold an emergency stop that was never reset, so one is assumed if `io` has that input.
    """
    has_emergency_stop = io is not None and "emergency_stop_ok" in io.wiring.switches
    fallback = PersistentState(latched_alarm=Alarm.EMERGENCY_STOP.name if has_emergency_stop else None)
    return load_persistent_state(directory, fallback)


def restore_supervisor_state(state: PersistentState, clock: Clock) -> SupervisorState:
    """Return the supervisor's initial state: Aborted if an alarm is latched, and otherwise Stopped."""
    return SupervisorState(
        state=PackMlState.ABORTED if state.latched_alarm else PackMlState.STOPPED,
        fault_times_s=tuple(wall_s - clock.get_wall_time_s() + clock.get_time_s() for wall_s in state.fault_times_s),
        latched_alarm=Alarm[state.latched_alarm] if state.latched_alarm else None,
    )


def get_persistent_fields(supervisor: SupervisorState, clock: Clock) -> SupervisorFields:
    """Return what a restart needs of `supervisor`.

    A machine that was commanded to stop or hold gets no `running_boot_id`, so it does not resume after a crash.
    """
    is_running = supervisor.state in SPIN_UP_STATES or supervisor.state is PackMlState.EXECUTE
    is_recovering = not supervisor.is_commanded and supervisor.state not in AT_REST_STATES
    return SupervisorFields(
        latched_alarm=supervisor.latched_alarm.name if supervisor.latched_alarm else None,
        fault_times_s=tuple(
            round(fault_s - clock.get_time_s() + clock.get_wall_time_s()) for fault_s in supervisor.fault_times_s
        ),
        running_boot_id=_read_boot_id() if is_running or is_recovering else None,
    )


def has_crashed(state: PersistentState) -> bool:
    """Return whether the sorter died while running in the current boot. A power failure changes the boot ID."""
    return state.running_boot_id == _read_boot_id()


def clear_latch(directory: Path, requester: str = "command line") -> bool:
    """Clear the latched alarm of a machine that is not running, and return whether there was one."""
    state = load_persistent_state(directory, PersistentState(latched_alarm="unknown"))
    if not state.latched_alarm:
        return False
    try:
        with closing(open_for_writing(directory)) as database, database:
            write_persistent_state(database, replace(state, latched_alarm=None, fault_times_s=()))
            database.execute(
                "INSERT INTO events VALUES (strftime('%s'), ?, 'change', NULL, ?)", [state.lot, f"{requester}: reset"]
            )
    except sqlite3.Error as error:
        raise InputError(
            f"{directory / DATABASE_FILE_NAME}: the reset cannot be written: {error}. Repair or move the file."
        ) from None
    return True


def get_wall_time_s() -> float:
    """Return the real wall-clock time. A simulated machine's clock runs minutes ahead, and would misorder events."""
    return MonotonicClock().get_wall_time_s()


def record_change(profile: ServiceSettings, requester: str, description: str) -> None:
    """Record a change that `requester` made outside a lot."""
    _write_event(profile, f"{requester}: {description}")


def begin_sample_capture(profile: StationProfile, io: LineIO | None) -> None:
    """Record that a sample is fed, which makes a clean-out due. Raise DeviceError if an alarm is latched."""
    if alarm_name := load_startup_state(profile.records_directory, io).latched_alarm:
        raise make_reset_required_error(profile, Alarm[alarm_name])
    _write_event(profile, "command line: captured a sample", variety=SAMPLE_VARIETY)


def latch_alarm(profile: ServiceSettings, alarm: Alarm, description: str) -> None:
    """Record `alarm` with `description`, and latch it until a reset."""
    _write_event(profile, description, alarm)


def check_no_emergency_stop_latched(profile: StationProfile, io: LineIO | None) -> None:
    """Raise DeviceError if an emergency stop is latched. Other latched faults pass, as calibration may fix them."""
    if load_startup_state(profile.records_directory, io).latched_alarm == Alarm.EMERGENCY_STOP.name:
        raise make_reset_required_error(profile, Alarm.EMERGENCY_STOP)


def make_reset_required_error(profile: StationProfile, alarm: Alarm) -> DeviceError:
    """Return the error with instructions for resetting the latched `alarm`."""
    return DeviceError(f"{alarm.cause} Make the machine safe, and run: seedline control {profile.path} reset")


def _write_event(profile: ServiceSettings, text: str, alarm: Alarm | None = None, variety: str | None = None) -> None:
    """Insert an event. In the same transaction, latch `alarm` and store `variety` if they are given."""
    try:
        with closing(open_for_writing(profile.records_directory)) as database, database:
            state = read_persistent_state(database)
            event = get_wall_time_s(), state.lot, "alarm" if alarm else "change", alarm.code if alarm else None, text
            database.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", event)
            if alarm:
                state = replace(state, latched_alarm=alarm.name)
            if variety:
                state = replace(state, variety=variety)
            if alarm or variety:
                write_persistent_state(database, state)
    except (sqlite3.Error, OSError) as error:
        cause = f"{alarm.cause} " if alarm else ""
        path = profile.records_directory / DATABASE_FILE_NAME
        raise DeviceError(f"{cause}{path}: '{text}' could not be recorded: {error}. Check the disk.") from None


@cache
def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
