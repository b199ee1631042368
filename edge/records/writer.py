"""Batched writing of the records in a background thread, so that a slow or failed disk does not affect sorting."""

import contextlib
import io
import math
import random
import shutil
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from seedline.edge.records.database import SCHEMA_VERSION, open_for_writing, prune_database
from seedline.edge.records.interval_counts import CropSample, GateEvent
from seedline.edge.records.persistent_state import WRITE_STATE_STATEMENT, PersistentState
from seedline.edge.settings.services import RecordSettings, ServiceSettings
from seedline.models.arrays import Array
from seedline.models.errors import InputError, WarningCallback

T = TypeVar("T")
_DATABASE_FRACTION = 0.5  # of records.max_mb; the flight recorder has the rest
_MIN_FREE_BYTES = 50 << 20
_MAX_QUEUED_EVENTS = 10_000
_MAX_QUEUED_GATE_EVENTS = 2000  # each holds a speckle map
_MAX_QUEUED_SAMPLES = 200
_DISK_TIMEOUT_S = 10.0
_DISK_CHECK_INTERVAL_S = 2.0
_INCREMENTED_COLUMNS = {
    "counts": ("seeds",),
    "lanes": ("seeds",),
    "sizes": ("seeds",),
    "durations": ("seconds",),
    "timeline": ("accepted", "ejected", "missed", "blind_s"),
}


class RowIncrement(NamedTuple):
    """Amounts to add to the row of `table` whose leading columns equal `key`."""

    table: str
    key: tuple[object, ...]
    amounts: tuple[float, ...]


class RecordWriter:
    """Queues records and writes them about once a second.

    While the disk fails, increments accumulate in memory. Only crops and the oldest events and passages are lost.
    """

    def __init__(self, directory: Path, settings: RecordSettings) -> None:
        self._directory = directory
        self._settings = settings
        self._database: sqlite3.Connection | None = None
        self._increments: dict[tuple[str, tuple[object, ...]], tuple[float, ...]] = {}
        self._statements: dict[tuple[str, object], Sequence[object]] = {}
        self._events: deque[Sequence[object]] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._samples: deque[tuple[str, CropSample]] = deque(maxlen=_MAX_QUEUED_SAMPLES)
        self._gate_events: deque[tuple[str, int, GateEvent]] = deque(maxlen=_MAX_QUEUED_GATE_EVENTS)
        self._disk_lock = threading.Lock()
        self._queue_lock = threading.Lock()
        self._wake_event = threading.Event()
        self._random = random.Random()  # noqa: S311
        self._write_error: str | None = None
        self._low_space_warning: str | None = None
        self._busy_since_s = math.inf
        self._disk_checked_s = 0.0
        self._is_closing = False
        Image.preinit()  # otherwise Pillow loads its plugins at the first crop, and delays the loop
        self._thread = threading.Thread(target=self._run_writer, name="record-writer", daemon=True)
        self._thread.start()

    @property
    def disk_error(self) -> str | None:
        """A description of the current write failure, low disk space or unresponsive disk, or None."""
        is_unresponsive = time.monotonic() > self._busy_since_s + _DISK_TIMEOUT_S
        return (
            self._write_error
            or self._low_space_warning
            or (f"{self._directory} does not respond." if is_unresponsive else None)
        )

    def enqueue_increments(self, increments: Sequence[RowIncrement]) -> None:
        """Queue `increments`, merging those for the same row."""
        with self._queue_lock:
            self._merge_increments(increments)

    def enqueue_statement(self, statement: str, key: object, values: Sequence[object]) -> None:
        """Queue an SQL statement. It replaces any queued one with the same text and `key`."""
        with self._queue_lock:
            self._statements.pop((statement, key), None)
            self._statements[statement, key] = _sanitize_strings(values)

    def enqueue_event(self, wall_s: float, lot: str | None, kind: str, text: str, code: int | None = None) -> None:
        """Queue a row for the `events` table."""
        with self._queue_lock:
            self._events.append(_sanitize_strings((wall_s, lot, kind, code, text)))

    def enqueue_samples(self, lot: str, samples: Sequence[CropSample]) -> None:
        """Queue `samples` as candidates for the lot's reservoir of crops."""
        with self._queue_lock:
            self._samples.extend((lot, sample) for sample in samples)

    def enqueue_gate_events(self, lot: str, first_number: int, gate_events: Sequence[GateEvent]) -> None:
        """Queue a tray station's gate passages, numbered from `first_number`."""
        with self._queue_lock:
            self._gate_events.extend((lot, number, passage) for number, passage in enumerate(gate_events, first_number))

    def enqueue_persistent_state(self, state: PersistentState) -> None:
        """Queue `state` and request a flush."""
        self.enqueue_statement(WRITE_STATE_STATEMENT, None, [state.to_json()])
        self.request_flush()

    def request_flush(self) -> None:
        """Wake the writer thread without waiting for it."""
        self._wake_event.set()

    def run_query(self, query: Callable[[sqlite3.Connection], T], default: T) -> T:
        """Flush the queues and return `query(database)`, or `default` if the database is unavailable.

        This blocks on the disk, so call it only while the machine is at rest.
        """
        if not self._disk_lock.acquire(timeout=_DISK_TIMEOUT_S):
            return default
        try:
            self._flush_queues()
            with contextlib.suppress(sqlite3.Error):
                return query(self._database) if self._database else default
            return default
        finally:
            self._disk_lock.release()

    def close(self) -> str | None:
        """Flush and stop the thread. Return the error that prevented the last write, or None."""
        self._is_closing = True
        self.request_flush()
        self._thread.join(_DISK_TIMEOUT_S)
        return f"{self._directory} does not respond." if self._thread.is_alive() else self._write_error

    def _merge_increments(self, increments: Iterable[RowIncrement]) -> None:
        for table, key, amounts in increments:
            queued = self._increments.get((table, key))
            self._increments[table, key] = tuple(map(sum, zip(queued, amounts, strict=True))) if queued else amounts

    def _run_writer(self) -> None:
        is_last_flush = False
        while not is_last_flush:
            self._wake_event.wait(1)
            self._wake_event.clear()
            is_last_flush = self._is_closing
            self._busy_since_s = time.monotonic()
            with self._disk_lock:
                self._flush_queues()
                if is_last_flush and self._database:
                    self._database.close()
            if time.monotonic() > self._disk_checked_s + _DISK_CHECK_INTERVAL_S:
                self._check_free_space()
            self._busy_since_s = math.inf

    def _check_free_space(self) -> None:
        self._disk_checked_s = time.monotonic()
        with contextlib.suppress(OSError):
            free_bytes = shutil.disk_usage(self._directory).free
            self._low_space_warning = (
                f"{free_bytes >> 20} MB is free for {self._directory}." if free_bytes < _MIN_FREE_BYTES else None
            )

    def _flush_queues(self) -> None:
        with self._queue_lock:
            increments = self._increments
            statements = self._statements
            events = list(self._events)
            samples = list(self._samples)
            passages = list(self._gate_events)
            self._increments = {}
            self._statements = {}
            self._gate_events.clear()
            self._events.clear()
            self._samples.clear()
        try:
            database = self._database or open_for_writing(self._directory)
            self._database = database
            with database:
                if self._write_error:  # probe with a small write before retrying a long backlog
                    database.execute("PRAGMA user_version = " + str(SCHEMA_VERSION))
                _write_increments(database, increments)
                for (statement, _), values in statements.items():
                    database.execute(statement, values)
                database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", events)
                rows = (
                    (lot, number, *passage[:-1], _encode_npy(passage.speckle_map)) for lot, number, passage in passages
                )
                database.executemany("REPLACE INTO passage VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
                for lot, sample in () if self._low_space_warning or self._write_error else samples:
                    self._add_to_reservoir(database, lot, sample)
                prune_database(database, int(self._settings.max_mb * _DATABASE_FRACTION * 2**20))
            self._write_error = None
        except (sqlite3.Error, OSError, InputError) as error:
            self._write_error = f"{self._directory}: {getattr(error, 'strerror', None) or error}."
            if self._database:
                self._database.close()
                self._database = None
            with self._queue_lock:
                newer_increments = self._increments
                self._increments = increments
                self._merge_increments(
                    RowIncrement(table, key, amounts) for (table, key), amounts in newer_increments.items()
                )
                self._statements = statements | self._statements
                self._events = deque([*events, *self._events], _MAX_QUEUED_EVENTS)
                self._gate_events = deque([*passages, *self._gate_events], _MAX_QUEUED_GATE_EVENTS)

    def _add_to_reservoir(self, database: sqlite3.Connection, lot: str, sample: CropSample) -> None:
        """Store `sample` by reservoir sampling, so that every part of a lot is equally likely to be retained."""
        key = lot, sample.kind
        database.execute("INSERT INTO offered VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET crops = crops + 1", key)
        (candidate_count,) = database.execute("SELECT crops FROM offered WHERE lot = ? AND kind = ?", key).fetchone()
        slot = (
            candidate_count - 1 if candidate_count <= self._settings.crops else self._random.randrange(candidate_count)
        )
        if slot < self._settings.crops:
            image = Image.frombytes("RGBa", sample.crop.shape[1::-1], sample.crop[..., [2, 1, 0, 3]].tobytes())
            image.convert("RGBA").save(png := io.BytesIO(), "png", compress_level=1)
            database.execute("REPLACE INTO crops VALUES (?, ?, ?, ?, ?)", (*key, slot, sample.label, png.getvalue()))


@contextlib.contextmanager
def open_record_writer(profile: ServiceSettings, warn: WarningCallback) -> Iterator[RecordWriter]:
    """Open the writer for `profile`'s records. On exit, call `warn` if the last batch could not be written."""
    writer = RecordWriter(profile.records_directory, profile.records)
    try:
        yield writer
    finally:
        if error := writer.close():
            warn(f"The last records could not be written. {error}")


def _sanitize_strings(values: Sequence[object]) -> list[object]:
    """Replace what SQLite cannot store, such as a file name that is not valid UTF-8."""
    return [value.encode(errors="replace").decode() if isinstance(value, str) else value for value in values]


def _encode_npy(array: Array | None) -> bytes | None:
    if array is None:
        return None
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()


def _write_increments(
    database: sqlite3.Connection, increments: dict[tuple[str, tuple[object, ...]], tuple[float, ...]]
) -> None:
    rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for (table, key), amounts in increments.items():
        rows[table].append(key + amounts)
    for table, values in rows.items():
        additions = ", ".join(f"{column} = {column} + excluded.{column}" for column in _INCREMENTED_COLUMNS[table])
        placeholders = ", ".join("?" * len(values[0]))
        statement = f"INSERT INTO {table} VALUES ({placeholders}) ON CONFLICT DO UPDATE SET {additions}"  # noqa: S608
        database.executemany(statement, values)
