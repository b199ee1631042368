"""The SQLite records file: its schema, connections and size limit.

Times are seconds since the Unix epoch, and a lot is identified by its name.
"""

import sqlite3
from pathlib import Path

from seedline.models.errors import InputError

SCHEMA_VERSION = 1
DATABASE_FILE_NAME = "records.db"

# Each step is (table, rows deleted at a time, newest rows retained).
# The first step retains 2000 crops, so that speckle maps cannot displace every report's gallery.
_PRUNE_STEPS = (("crops", 8, 2000), ("passage", 8, 0), ("crops", 8, 0), ("timeline", 500, 0), ("events", 100, 0))
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE lots (lot TEXT PRIMARY KEY, started REAL, completed REAL, variety TEXT, thousand_seed_g REAL);
CREATE TABLE runs (
    lot TEXT, started REAL, last_seen REAL, ended REAL, runtime TEXT,
    profile TEXT, profile_sha256 TEXT, recipe TEXT, recipe_sha256 TEXT, model TEXT, model_sha256 TEXT,
    good_loss REAL, off_type_removal REAL, good_evidence REAL, off_type_evidence REAL, crop_mm_per_px REAL,
    PRIMARY KEY (lot, started));
CREATE TABLE counts (
    lot TEXT, label TEXT, reason TEXT, fate TEXT, seeds INTEGER, PRIMARY KEY (lot, label, reason, fate));
CREATE TABLE lanes (lot TEXT, valve INTEGER, rejected INTEGER, seeds INTEGER, PRIMARY KEY (lot, valve, rejected));
CREATE TABLE sizes (lot TEXT, measure TEXT, step INTEGER, seeds INTEGER, PRIMARY KEY (lot, measure, step));
CREATE TABLE durations (lot TEXT, kind TEXT, cause TEXT, seconds REAL, PRIMARY KEY (lot, kind, cause));
CREATE TABLE timeline (
    lot TEXT, time INTEGER, accepted INTEGER, ejected INTEGER, missed INTEGER, blind_s REAL, PRIMARY KEY (lot, time));
CREATE TABLE events (time REAL, lot TEXT, kind TEXT, code INTEGER, text TEXT);
CREATE INDEX events_of_lot ON events (lot, time);
CREATE INDEX clean_outs ON events (time) WHERE kind = 'clean-out';
CREATE TABLE crops (lot TEXT, kind TEXT, slot INTEGER, label TEXT, png BLOB, PRIMARY KEY (lot, kind, slot));
CREATE TABLE offered (lot TEXT, kind TEXT, crops INTEGER, PRIMARY KEY (lot, kind));
CREATE TABLE passage (
    lot TEXT, number INTEGER, accepted INTEGER, reason TEXT, label TEXT, p_accept REAL, simulated INTEGER, map BLOB,
    PRIMARY KEY (lot, number));
CREATE TABLE memo (only INTEGER PRIMARY KEY, json TEXT);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def open_for_writing(directory: Path) -> sqlite3.Connection:
    """Open the database in `directory`, creating it if necessary.

    Each commit reaches the disk before it returns, so a power failure cannot corrupt the file.
    """
    directory.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(directory / DATABASE_FILE_NAME, timeout=1, check_same_thread=False)
    try:
        if read_schema_version(database, directory) == 0:
            database.executescript(_SCHEMA)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 100;")
        database.execute("PRAGMA cache_size = -128")  # KiB; with the default, memory use grows for hours
    except Exception:
        database.close()
        raise
    return database


def open_for_reading(directory: Path) -> sqlite3.Connection:
    """Open the database in `directory` read-only. Raise InputError if it does not exist."""
    path = directory / DATABASE_FILE_NAME
    if not path.is_file():
        raise InputError(f"{path}: there are no records yet. `seedline run` makes them.")
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    database.row_factory = sqlite3.Row
    read_schema_version(database, directory)
    return database


def prune_database(database: sqlite3.Connection, max_bytes: int) -> None:
    """Delete the oldest rows until at most `max_bytes` are used.

    Crops go first, then the tray's per-seed records, the timeline and the events. Lot totals are never deleted.
    """

    def measure_used_bytes() -> int:
        page_count, free_page_count, page_size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        return int((page_count - free_page_count) * page_size)

    for table, batch_size, retained_count in _PRUNE_STEPS:
        select_old = f"SELECT rowid FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - {retained_count}"  # noqa: S608
        delete_oldest = f"DELETE FROM {table} WHERE rowid IN ({select_old} ORDER BY rowid LIMIT {batch_size})"  # noqa: S608
        while measure_used_bytes() > max_bytes:
            if not database.execute(delete_oldest).rowcount:
                break


def read_schema_version(database: sqlite3.Connection, directory: Path) -> int:
    """Return the schema version, which is 0 for an empty file. Raise InputError if it is too new."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise InputError(f"{directory / DATABASE_FILE_NAME}: a newer Seedline wrote it. Upgrade this one.")
    return version
