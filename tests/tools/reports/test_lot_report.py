"""Lot reports, the commands that write them, and the export of crops."""

import csv
import io
import json
from html.parser import HTMLParser

import pytest
from belt_harness import make_belt_profile, open_belt_harness
from records_builder import START_TIME_S, RecordsBuilder

from seedline import read_lot_report
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.reports.formatting import make_file_stem
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.errors import InputError
from seedline.models.io.images import list_class_images
from seedline.tools.reports.crop_export import export_crops
from seedline.tools.reports.lot_report import build_lot_report, list_lots

UNSAFE_NAMES = ['=1+1"<script>x</script>', "../../up", "[bold]it's[/]", "{{ 7 }}&amp;%", "lúa 稻"]


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "machine.yaml"
    path.write_text(make_belt_profile().model_dump_json(exclude_unset=True))
    return load_document(path, BeltProfile)


@pytest.fixture
def records(profile):
    return RecordsBuilder(profile.records_directory)


def add_sorted_lot(records, name="A", variety="wheat", **options):
    records.add_lot(name, variety=variety, **options)
    records.insert_rows(
        "counts", (name, variety, "good", "accepted", 9000), (name, "vetch", "off-type", "ejected", 1000)
    )


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.urls += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_of_running_machine_is_in_progress_and_counts_balance():
    with open_belt_harness(make_belt_profile(simulation={"seconds": None})) as harness:
        harness.send_request("cleaned")
        harness.send_request("start")
        harness.run_for(3)
        harness.machine.record_writer.run_query(lambda _: None, None)
        report = build_lot_report(harness.machine.profile)
        totals = harness.machine.lot_recorder.lot_totals.copy()
    data = report.to_json()
    assert (data["status"], data["may_be_contaminated"], data["concerns"]) == ("in progress", False, [])
    assert data["seen"] == totals["accepted"] + totals["ejected"] > 100
    for groups in (data["by_class"], data["by_reason"]):
        for column in ("seen", "accepted", "ejected", "missed"):
            assert sum(group[column] for group in groups) == data[column]
    assert data["runs"][0]["crop_mm_per_px"] == harness.machine.sorter.loaded_recipe.crop_format.mm_per_px
    assert data["changes"][0]["kind"] == "clean-out"
    page = ParsedHtml(report.to_html())
    assert "No sign of contamination so far" in page.text
    assert data["runs"][0]["model_sha256"] in page.text
    assert page.urls
    assert all(url.startswith("data:image/png") for url in page.urls)


def test_report_command_writes_latest_lot_as_html_json_and_csv(seedline, records, tmp_path):
    add_sorted_lot(records, "old")
    add_sorted_lot(records, "new", started=START_TIME_S + 500, thousand_seed_g=40)
    output = seedline("report", "machine.yaml", "--json", "a.json", "--csv", "a.csv")
    data = json.loads((tmp_path / "a.json").read_text())
    assert [data[key] for key in ("lot", "seen", "accepted", "ejected", "missed")] == ["new", 10000, 9000, 1000, 0]
    assert data["throughput"]["kg_per_h"] == pytest.approx(14.4)
    assert "by_class,vetch,ejected,1000" in (tmp_path / "a.csv").read_text()
    assert (tmp_path / output.split("Report: ")[1].strip()).parent == records.directory / "reports"
    assert "old" in seedline("lots", "machine.yaml", "--json", "b.json")
    assert [lot["lot"] for lot in json.loads((tmp_path / "b.json").read_text())["lots"]] == ["new", "old"]
    assert "old" not in seedline("lots", "machine.yaml", "--last", "1")


def test_read_lot_report_takes_a_path_string_and_defaults_to_latest_lot(records, profile):
    add_sorted_lot(records, "old")
    add_sorted_lot(records, "new", started=START_TIME_S + 500)
    assert read_lot_report(str(profile.path)).statistics.lot.lot == "new"
    assert read_lot_report(profile.path, "old").statistics.warnings == []
    with pytest.raises(InputError, match="no lot 'other'"):
        read_lot_report(profile.path, "other")


def test_invalid_input_gives_one_error_message(seedline, records, profile):
    assert list_lots(profile) == []
    assert "no records yet" in seedline.run_expecting_error("report", "machine.yaml")
    add_sorted_lot(records)
    assert "no lot 'B'. The latest are 'A'" in seedline.run_expecting_error("report", "machine.yaml", "B")
    assert "already uses" in seedline.run_expecting_error(
        "report", "machine.yaml", "--csv", records.directory / "records.db"
    )
    assert "already uses" in seedline.run_expecting_error("control", "machine.yaml", "--json", "machine.yaml")


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"not a database" * 99, lambda data: data[:9000], lambda data: data[:4096] * 40]
)
def test_damaged_records_error_names_file_and_remedy(records, profile, damage):
    add_sorted_lot(records)
    path = records.directory / "records.db"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="records.db: the records cannot be read.*restore"):
        build_lot_report(profile)


def test_lot_without_runs_has_a_report(records, profile):
    records.insert_rows("lots", ("A", START_TIME_S, None, '["wheat"]', 40))
    report = build_lot_report(profile)
    assert "No seed has been seen" in report.to_html()
    assert "lot,,seen,0" in report.to_csv()
    json.dumps(report.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("table", "row", "fragment"),
    [
        (
            "durations",
            ("blind", "Camera lost", 2.0),
            "Camera lost: inspection was interrupted for 2 s. About 205 seeds",
        ),
        ("durations", ("uncleaned", '["barley"]', 0.0), "No clean-out was confirmed after barley"),
        ("counts", ("vetch", "off-type", "missed", 3), "missed 3 rejects"),
    ],
)
def test_contamination_warning_precedes_purity(records, profile, table, row, fragment):
    add_sorted_lot(records)
    assert not list_lots(profile)[0].may_be_contaminated
    records.insert_rows(table, ("A", *row))
    text = ParsedHtml(build_lot_report(profile).to_html()).text
    assert text.index("This lot may be contaminated") < text.index(fragment) < text.index("Purity in")
    assert list_lots(profile)[0].may_be_contaminated


def test_run_without_end_is_cut_off_unless_machine_is_running(records, profile):
    def read_run_endings():
        return [run.ending for run in build_lot_report(profile, "A").statistics.runs]

    add_sorted_lot(records, ended=False)
    records.add_run("A", START_TIME_S + 200, 50, ended=False)
    records.set_open_lot("A")
    assert read_run_endings() == ["cut off", "cut off"]
    assert all(fragment in build_lot_report(profile).to_html() for fragment in ("power cut", "may be lower"))
    with acquire_process_lock(profile.lock_name):
        assert read_run_endings() == ["cut off", "in progress"]
        records.set_open_lot("B")
        assert read_run_endings() == ["cut off", "cut off"]
        records.set_open_lot("A")
        records.insert_rows("events", (START_TIME_S + 260, "A", "change", None, "restart: lot A"))
        assert read_run_endings() == ["cut off", "cut off"]


def test_clean_out_is_listed_with_next_lot(records, profile):
    for number, name in enumerate("ABC"):
        add_sorted_lot(records, name, started=START_TIME_S + 1000 * number)
    records.insert_rows(
        "events", *((START_TIME_S + s, lot, "clean-out", None, "confirmed") for s, lot in ((900, "A"), (1900, None)))
    )
    times = [
        [change.time - START_TIME_S for change in build_lot_report(profile, name).statistics.changes] for name in "ABC"
    ]
    assert times == [[], [900], [1900]]


def test_alarms_are_grouped_and_uncleared_alarm_ends_with_its_run(records, profile):
    add_sorted_lot(records)
    events = (10, "alarm"), (12, "cleared"), (20, "alarm"), (25, "cleared"), (90, "alarm")
    records.insert_rows("events", *((START_TIME_S + seconds, "A", kind, 11, "") for seconds, kind in events))
    (air_alarm,) = build_lot_report(profile).statistics.alarms
    assert (air_alarm.title, air_alarm.raise_count, air_alarm.total_s, air_alarm.longest_s, air_alarm.uncleared) == (
        "Air low",
        3,
        17,
        10,
        1,
    )


def test_lane_is_outlier_only_if_difference_is_significant(records, profile):
    add_sorted_lot(records)
    lanes = [(900, 100)] * 8 + [(700, 300), (2, 2)]
    records.insert_rows(
        "lanes",
        *(("A", valve, rejected, count) for valve, lane in enumerate(lanes) for rejected, count in enumerate(lane)),
    )
    assert [lane.valve for lane in build_lot_report(profile).statistics.lanes if lane.is_outlier] == [8]


def test_full_day_report_is_small_and_timeline_has_all_seeds(records, profile):
    records.add_full_day_lot("day")
    report = build_lot_report(profile)
    bins = report.statistics.timeline.bins
    assert len(bins) <= 151
    assert sum(row.accepted + row.ejected for row in bins) == report.statistics.lot.seen
    assert sum(group.raise_count for group in report.statistics.alarms) == 10_000
    assert len(report.to_html()) < 2_000_000


def test_timeline_step_is_at_least_the_stored_row_interval(records, profile):
    add_sorted_lot(records, seconds=700)
    records.insert_rows(
        "timeline", *(("A", START_TIME_S + time, 1, 0, 0, 0) for time in (*range(600), *range(600, 700, 10)))
    )
    assert build_lot_report(profile).statistics.timeline.step_s == 10


def test_report_explains_pruned_timeline(records, profile):
    add_sorted_lot(records)
    records.insert_rows("timeline", ("A", START_TIME_S + 90, 900, 100, 0, 0))
    assert "first 9,000 seeds was dropped" in build_lot_report(profile).to_html()


@pytest.mark.parametrize("name", UNSAFE_NAMES)
def test_unsafe_names_are_escaped_in_every_output(seedline, records, profile, name):
    add_sorted_lot(records, name, variety=name)
    records.add_crops(name, "accepted", [name])
    records.insert_rows("durations", (name, "uncleaned", json.dumps([name + "\x1b[2J"]), 0))
    records.insert_rows("events", (START_TIME_S, name, "change", None, name), (START_TIME_S, name, "alarm", 3, name))
    output = seedline("report", "machine.yaml", name)
    assert f"{name} ({name})" in output
    assert "\x1b" not in output
    (path,) = (records.directory / "reports").iterdir()
    page = ParsedHtml(path.read_text("utf-8"))
    assert "script" not in page.tags
    assert f"Lot {name}" in page.text
    cells = [cell for row in csv.reader(io.StringIO(build_lot_report(profile).to_csv())) for cell in row]
    assert name in cells or f"'{name}" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_similar_names_get_distinct_file_stems():
    stems = [make_file_stem(name) for name in ("a/b", "a b", "A B", "..", "稻", "麦", "x" * 200)]
    assert len({stem.lower() for stem in stems}) == len(stems)
    assert all(stem.replace("-", "").isalnum() and len(stem) < 80 for stem in stems)


def test_only_confidently_labelled_crops_are_exported_as_classes(records, profile, tmp_path):
    add_sorted_lot(records)
    records.add_crops("A", "accepted", ["wheat"] * 3)
    records.add_crops("A", "rejected", [*["../a", ".._a", ".._A", "=b"] * 2, "rare", "wheat"], "vetch")
    records.add_crops("A", "unsure", ["wheat"] * 4)
    records.insert_rows("crops", ("A", "accepted", 9, "wheat", b"damaged"))
    notes = " ".join(export_crops(profile, "A", tmp_path / "out"))
    classes = {name: len(paths) for name, paths in list_class_images([tmp_path / "out"]).items()}
    assert classes == {"wheat": 3, "_b": 2, "_._a": 2, "_._A-2": 2, "_._a-3": 2}
    assert len(list((tmp_path / "out/.unsure/wheat").iterdir())) == 5
    assert all(fragment in notes for fragment in ("model-labelled", "--mm-per-px 0.05", "1 damaged crop", "'../a'"))
    with pytest.raises(InputError, match="not empty"):
        export_crops(profile, "A", tmp_path / "out")


def test_export_omits_scale_when_runs_have_different_scales(records, profile, tmp_path):
    add_sorted_lot(records)
    records.add_run("A", START_TIME_S + 200, 50, mm_per_px=0.1)
    records.add_crops("A", "accepted", ["wheat"] * 2)
    assert "--mm-per-px" not in " ".join(export_crops(profile, "A", tmp_path / "out"))


def test_exported_crops_load_for_training_at_true_size(tmp_path):
    from seedline.models.training.dataset import read_image_dataset

    with open_belt_harness(make_belt_profile(simulation={"seconds": None, "off_share": 0.4})) as harness:
        harness.send_request("start")
        harness.run_for(4)
        harness.machine.record_writer.run_query(lambda _: None, None)
        statistics = build_lot_report(harness.machine.profile).statistics
        export_crops(harness.machine.profile, statistics.lot.lot, tmp_path)
    dataset = read_image_dataset([tmp_path], lambda *_: None)
    assert (dataset.empty_images, len(dataset.cutouts)) == ([], dataset.image_count)
    labelled_cutouts = zip(dataset.cutouts, dataset.labels, strict=True)
    lengths_px = [cutout.length_px for cutout, label in labelled_cutouts if dataset.classes[label] == "wheat"]
    mean_mm = sum(lengths_px) / len(lengths_px) * statistics.runs[0].crop_mm_per_px
    assert mean_mm == pytest.approx(statistics.sizes[0].mean_mm, rel=0.04)


def test_monochrome_crops_load_as_monochrome_dataset(records, profile, tmp_path):
    from seedline.models.training.dataset import read_image_dataset

    add_sorted_lot(records)
    records.add_crops("A", "accepted", ["wheat"] * 5, grey=True)
    records.add_crops("A", "rejected", ["vetch"] * 5, "vetch", grey=True)
    export_crops(profile, "A", tmp_path / "out")
    dataset = read_image_dataset([tmp_path / "out"], lambda *_: None)
    assert (dataset.is_color, len(dataset.cutouts)) == (False, 10)
