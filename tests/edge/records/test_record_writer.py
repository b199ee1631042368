"""The record writer under disk failures and size limits."""

import sqlite3
from contextlib import closing

import pytest
from belt_harness import make_belt_profile, open_belt_harness

from seedline.edge.records import writer
from seedline.edge.records.database import open_for_reading
from seedline.edge.records.interval_counts import CropSample
from seedline.edge.records.writer import RecordWriter, RowIncrement
from seedline.edge.settings.services import RecordSettings
from seedline.edge.supervision.state_machine import PackMlState
from seedline.models.errors import InputError

TEN_ACCEPTED_SEEDS = [RowIncrement("counts", ("lot", "wheat", "good", "accepted"), (10,))]


def query_value(directory, query):
    with closing(open_for_reading(directory)) as database:
        return database.execute(query).fetchone()[0]


def flush_writer(record_writer):
    record_writer.run_query(lambda _: None, None)


def test_counts_survive_full_disk_without_loss_or_duplication(tmp_path, monkeypatch, rng):
    page_limit = [1]
    open_for_writing = writer.open_for_writing

    def open_with_page_limit(directory):
        database = open_for_writing(directory)
        database.execute(f"PRAGMA max_page_count = {page_limit[0]}")
        return database

    monkeypatch.setattr(writer, "open_for_writing", open_with_page_limit)
    record_writer = RecordWriter(tmp_path, RecordSettings())
    for second in range(50):
        record_writer.enqueue_increments(TEN_ACCEPTED_SEEDS)
        record_writer.enqueue_event(second, "lot", "alarm", "x" * 500)
        flush_writer(record_writer)
    assert "full" in record_writer.disk_error
    page_limit[0] = 10**6
    assert record_writer.close() is None
    assert (
        query_value(tmp_path, "SELECT seeds FROM counts"),
        query_value(tmp_path, "SELECT count(*) FROM events"),
    ) == (500, 50)


def test_size_limit_prunes_crops_and_timeline_but_not_totals(tmp_path, rng):
    record_writer = RecordWriter(tmp_path, RecordSettings(max_mb=1))
    for lot in range(12):
        record_writer.enqueue_increments([RowIncrement("counts", (str(lot), "wheat", "good", "accepted"), (10,))])
        record_writer.enqueue_increments(
            [RowIncrement("timeline", (str(lot), second), (1, 1, 1, 0.0)) for second in range(3000)]
        )
        record_writer.enqueue_samples(
            str(lot), [CropSample("accepted", "wheat", rng.integers(0, 255, (40, 112, 4), "uint8"))] * 20
        )
        flush_writer(record_writer)
    record_writer.close()
    assert (tmp_path / "records.db").stat().st_size < 0.6 * 2**20
    assert query_value(tmp_path, "SELECT sum(seeds) FROM counts") == 120
    assert query_value(tmp_path, "SELECT count(*) FROM timeline WHERE lot = '11'") == 3000


def test_crop_reservoir_is_bounded_and_samples_whole_lot(tmp_path, rng):
    record_writer = RecordWriter(tmp_path, RecordSettings(crops=40))
    crop = rng.integers(0, 255, (4, 4, 4), "uint8")
    for batch_index in range(10):
        record_writer.enqueue_samples("lot", [CropSample("accepted", str(batch_index), crop)] * 100)
        flush_writer(record_writer)
    record_writer.close()
    assert query_value(tmp_path, "SELECT count(*) FROM crops") == 40
    assert query_value(tmp_path, "SELECT count(DISTINCT label) FROM crops") >= 6


@pytest.mark.parametrize("damage", ["not a directory", "not a database"])
def test_machine_sorts_when_records_are_unwritable(tmp_path, damage):
    directory = tmp_path / "records"
    if damage == "not a database":
        directory.mkdir()
    (directory / "records.db" if directory.is_dir() else directory).write_text(damage * 100)
    with open_belt_harness(make_belt_profile(records={"folder": directory})) as harness:
        # An unreadable file may hold an emergency stop.
        assert harness.send_request("reset").done == (damage == "not a database")
        harness.send_request("start")
        harness.run_for(20, until=lambda: harness.machine.alarms)
        harness.run_for(1.5)
        assert harness.state is PackMlState.EXECUTE
        assert [alarm.name for alarm in harness.machine.alarms] == ["DISK_FULL"]
        assert harness.world.reject_bin


def test_newer_schema_version_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "records.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with (
        pytest.raises(InputError, match="newer Seedline"),
        open_belt_harness(make_belt_profile(records={"folder": tmp_path})),
    ):
        pass
