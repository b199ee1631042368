"""Read-only queries for lots, and for a tray station's per-seed records.

A reader sees one consistent snapshot of the database, and never blocks the machine that writes it.
"""

import contextlib
import io
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from seedline.edge.devices.process_lock import is_process_lock_held
from seedline.edge.records.database import DATABASE_FILE_NAME, open_for_reading
from seedline.edge.records.persistent_state import read_persistent_state
from seedline.edge.settings.station import StationProfile
from seedline.models.arrays import Array
from seedline.models.errors import InputError

RunEnding = Literal["in order", "cut off", "in progress"]
CROP_KINDS = ("accepted", "rejected", "unsure")
_MAX_SUGGESTED_LOTS = 5


@dataclass(frozen=True, slots=True)
class RunRecord:
    """One period of sorting in a lot, with the files and error rates that applied."""

    started: float
    last_seen: float
    ended: float | None
    runtime: str
    profile: str
    profile_sha256: str
    recipe: str
    recipe_sha256: str
    model: str
    model_sha256: str
    good_loss: float
    off_type_removal: float | None
    good_evidence: float
    off_type_evidence: float
    crop_mm_per_px: float | None
    ending: RunEnding

    @property
    def until(self) -> float:
        """The run's end time or, if it has none, the time of its last record."""
        return self.ended or self.last_seen


@dataclass(frozen=True, slots=True)
class LotSummary:
    """A lot's status and total counts."""

    lot: str
    variety: list[str]
    status: Literal["in progress", "completed", "open"]
    started: float
    last_active: float
    completed: float | None
    thousand_seed_g: float | None
    seen: int
    accepted: int
    ejected: int
    missed: int
    may_be_contaminated: bool


class SeedCount(NamedTuple):
    """The number of seeds with one label, reason and disposition."""

    label: str
    reason: str
    disposition: str
    seed_count: int


class StoredCrop(NamedTuple):
    """A sampled seed image, as PNG data."""

    kind: str
    slot: int
    label: str
    png: bytes


def open_records(profile: StationProfile) -> contextlib.AbstractContextManager["RecordReader"]:
    """Open the records of the machine that `profile` describes."""
    return open_records_directory(profile.records_directory, fails_safe=profile.STATION == "tray")


@contextlib.contextmanager
def open_records_directory(directory: Path, *, fails_safe: bool) -> Iterator["RecordReader"]:
    """Open the records in `directory`. Raise InputError if they cannot be read.

    `fails_safe` states that the machine accepts no seed once its sorter process has died.
    """
    # The lock is checked first, so that a run that ends meanwhile is not reported as cut off.
    running = is_process_lock_held(str(directory.resolve()))
    path = directory / DATABASE_FILE_NAME
    try:
        with contextlib.closing(open_for_reading(directory)) as database:
            database.execute("BEGIN")
            yield RecordReader(database, path, running=running, fails_safe=fails_safe)
    except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
        if "unable to open" in str(error) or "readonly" in str(error):
            remedy = "Read them as the user that runs the sorter."
        else:
            remedy = "If the file is damaged, restore a copy, or salvage it with the sqlite3 command `.recover`."
        raise InputError(f"{path}: the records cannot be read: {error}. {remedy}") from None


class RecordReader:
    """Queries on one snapshot of the records."""

    def __init__(self, database: sqlite3.Connection, path: Path, *, running: bool, fails_safe: bool) -> None:
        self.database = database
        self._path = path
        self.fails_safe = fails_safe
        self._active_lot = read_persistent_state(database).lot if running else None

    def list_lots(self, max_count: int | None = None) -> list[LotSummary]:
        """Return up to `max_count` lots, the most recently active first."""
        return [self._summarize_lot(name) for name in self._list_lot_names()[:max_count]]

    def read_lot(self, name: str | None) -> LotSummary:
        """Return the lot `name`, or the latest lot if it is None. Raise InputError if there is no such lot."""
        names = self._list_lot_names()
        if not names:
            raise InputError(f"{self._path}: there are no lots yet. `seedline run` makes one.")
        name = names[0] if name is None else name.strip()
        if name not in names:
            recent_names = ", ".join(map(repr, names[:_MAX_SUGGESTED_LOTS]))
            raise InputError(
                f"{self._path}: there is no lot {name!r}. The latest are {recent_names}; see `seedline lots`."
            )
        return self._summarize_lot(name)

    def read_runs(self, lot: str) -> list[RunRecord]:
        """Return the runs of `lot` in chronological order."""
        rows = self.database.execute("SELECT * FROM runs WHERE lot = ? ORDER BY started", [lot]).fetchall()

        def classify_ending(row: sqlite3.Row) -> RunEnding:
            if row["ended"] is not None:
                return "in order"
            return "in progress" if row is rows[-1] and self._is_run_active(lot, row["last_seen"]) else "cut off"

        return [
            RunRecord(
                started=row["started"],
                last_seen=row["last_seen"],
                ended=row["ended"],
                runtime=row["runtime"],
                profile=row["profile"],
                profile_sha256=row["profile_sha256"],
                recipe=row["recipe"],
                recipe_sha256=row["recipe_sha256"],
                model=row["model"],
                model_sha256=row["model_sha256"],
                good_loss=row["good_loss"],
                off_type_removal=row["off_type_removal"],
                good_evidence=row["good_evidence"],
                off_type_evidence=row["off_type_evidence"],
                crop_mm_per_px=row["crop_mm_per_px"],
                ending=classify_ending(row),
            )
            for row in rows
        ]

    def read_counts(self, lot: str) -> list[SeedCount]:
        """Return the seed counts of `lot` by label, reason and disposition."""
        query = "SELECT label, reason, fate, seeds FROM counts WHERE lot = ?"
        return [SeedCount(*row) for row in self.database.execute(query, [lot])]

    def read_durations_s(self, lot: str, kind: str) -> dict[str, float]:
        """Return the durations of one `kind` by cause, the longest first."""
        query = "SELECT cause, seconds FROM durations WHERE lot = ? AND kind = ? ORDER BY seconds DESC"
        return dict(self.database.execute(query, [lot, kind]).fetchall())

    def read_size_histogram(self, lot: str, measure: str) -> dict[int, int]:
        """Return the counts of accepted seeds by size bin, for one `measure`."""
        query = "SELECT step, seeds FROM sizes WHERE lot = ? AND measure = ? ORDER BY step"
        return dict(self.database.execute(query, [lot, measure]).fetchall())

    def read_lane_counts(self, lot: str) -> list[tuple[int, int, int]]:
        """Return (valve, seed count, reject count) for each lane."""
        query = "SELECT valve, sum(seeds), sum(seeds * rejected) FROM lanes WHERE lot = ? GROUP BY valve ORDER BY valve"
        return [tuple(row) for row in self.database.execute(query, [lot])]

    def read_crops(self, lot: str, kind: str) -> Iterator[StoredCrop]:
        """Return an iterator over the sampled crops of one `kind`."""
        query = "SELECT kind, slot, label, png FROM crops WHERE lot = ? AND kind = ? ORDER BY slot"
        return (StoredCrop(*row) for row in self.database.execute(query, [lot, kind]))

    def is_simulated(self, lot: str) -> bool:
        """Return whether `lot` was sorted on a simulator. Only a tray station records this."""
        return bool(self.database.execute("SELECT 1 FROM passage WHERE lot = ? AND simulated", [lot]).fetchone())

    def _list_lot_names(self) -> list[str]:
        query = (
            "SELECT lot FROM lots LEFT JOIN runs USING (lot) GROUP BY lot "
            "ORDER BY coalesce(max(last_seen), lots.started) DESC, lots.rowid DESC"
        )
        return [row[0] for row in self.database.execute(query)]

    def _summarize_lot(self, name: str) -> LotSummary:
        row = self.database.execute("SELECT * FROM lots WHERE lot = ?", [name]).fetchone()
        runs = self.read_runs(name)
        counts = self.read_counts(name)
        endings = {run.ending for run in runs}
        accepted, ejected, missed = (
            sum(count.seed_count for count in counts if count.disposition == disposition)
            for disposition in ("accepted", "ejected", "missed")
        )
        has_uninspected_seed = self.read_durations_s(name, "blind") or self.read_durations_s(name, "uncleaned")
        return LotSummary(
            lot=name,
            variety=json.loads(row["variety"]),
            status="in progress" if "in progress" in endings else "completed" if row["completed"] else "open",
            started=row["started"],
            last_active=max([row["started"], *(run.until for run in runs)]),
            completed=row["completed"],
            thousand_seed_g=row["thousand_seed_g"],
            seen=accepted + ejected + missed,
            accepted=accepted,
            ejected=ejected,
            missed=missed,
            may_be_contaminated=bool(missed or has_uninspected_seed or ("cut off" in endings and not self.fails_safe)),
        )

    def _is_run_active(self, lot: str, last_seen: float) -> bool:
        """Return whether the last run of `lot` is still in progress.

        A service that restarted after a crash holds the lock and the same lot, but the run that crashed is over.
        """
        restart_query = (
            "SELECT 1 FROM events WHERE lot = ? AND time >= ? AND kind = 'change' AND text LIKE 'restart: %'"
        )
        return lot == self._active_lot and not self.database.execute(restart_query, [lot, last_seen]).fetchone()


class GateRecord(NamedTuple):
    """A seed that passed a tray station's gate, with its verdict and its speckle map."""

    number: int  # 1-based within the lot, counting both bins
    accepted: bool
    reason: str
    label: str  # empty if it was not classified
    p_accept: float | None
    speckle_map: Array | None  # in the format of a training .npy file


def read_gate_records(directory: Path, lot: str) -> list[GateRecord]:
    """Return the seeds of `lot` in the order in which they passed the gate.

    The oldest ones are missing if they were pruned to stay within `records.max_mb`.
    """
    query = "SELECT number, accepted, reason, label, p_accept, map FROM passage WHERE lot = ? ORDER BY number"
    with _open_lot(directory, lot) as (records, name):
        seeds = [_parse_gate_record(row) for row in records.database.execute(query, [name])]
    if not seeds:
        raise InputError(
            f"{directory}: lot {name!r} has no seeds in order. Only a tray station keeps them, within records.max_mb."
        )
    return seeds


def is_lot_simulated(directory: Path, lot: str) -> bool:
    """Return whether a tray station's `lot` was sorted on a simulator."""
    with _open_lot(directory, lot) as (records, name):
        return records.is_simulated(name)


def read_order_warnings(directory: Path, lot: str) -> list[str]:
    """Return the reasons why the accept bin may not hold exactly the recorded seeds in the recorded order."""
    with _open_lot(directory, lot) as (records, name):
        causes = list(records.read_durations_s(name, "disorder"))
        if records.read_lot(name).missed:
            causes.append("The gate was open out of turn")
        if any(run.ending == "cut off" for run in records.read_runs(name)):
            causes.append("A crash or a power cut stopped the station")
        (stored_count,) = records.database.execute("SELECT count(*) FROM passage WHERE lot = ?", [name]).fetchone()
        warnings = [f"{cause}, so the accept bin may hold a seed that is not recorded." for cause in causes]
        if pruned_count := records.read_lot(name).seen - stored_count:
            warnings.append(
                f"{pruned_count:,} of its seeds are no longer recorded, because the disk or records.max_mb was full."
            )
    return warnings


@contextmanager
def _open_lot(directory: Path, lot: str) -> Iterator[tuple[RecordReader, str]]:
    with open_records_directory(directory, fails_safe=True) as records:
        yield records, records.read_lot(lot).lot


def _parse_gate_record(row: sqlite3.Row) -> GateRecord:
    speckle_map = np.load(io.BytesIO(row["map"]), allow_pickle=False) if row["map"] else None
    return GateRecord(row["number"], bool(row["accepted"]), row["reason"], row["label"], row["p_accept"], speckle_map)
