"""Assignment of images to dishes and times."""

from pathlib import Path

import pytest
from PIL import ExifTags, Image

from seedline.models.errors import InputError
from seedline.models.germination.time_series.schedule import read_schedule


@pytest.fixture
def read_hours(tmp_path, monkeypatch):
    (tmp_path / "lot").mkdir()
    monkeypatch.chdir(tmp_path / "lot")

    def write_images_and_read_hours(names, exif_times=(), table=None, **options):
        paths = [Path(f"{name}.jpg") for name in names.split()]
        for index, path in enumerate(paths):
            exif = Image.Exif()
            if exif_times:
                exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: f"2026:01:{exif_times[index]}:00"}
            path.parent.mkdir(exist_ok=True)
            Image.new("L", (8, 8)).save(path, exif=exif)
        if table:
            Path("times.csv").write_text(table)
        schedule = read_schedule(paths, Path("times.csv") if table else None, **options)
        return {name: [image.hours for image in images] for name, images in schedule.dishes.items()}

    return write_images_and_read_hours


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("day10 day2", {"lot": [48, 240]}),
        ("A/24h A/36.5h B/1d B/90min", {"A": [24, 36.5], "B": [1.5, 24]}),
        ("dish1_day1 dish1_day3 dish2_Day-1 dish2_Day-3", {"dish1": [24, 72], "dish2": [24, 72]}),
        ("day1/A day1/B day2/A day2/B", {"A": [24, 48], "B": [24, 48]}),
        ("A/IMG_17_2dai A/IMG_52_3dai", {"A": [48, 72]}),
        ("A/7_1d A/7_2d A/8_3d A/9_4d A/5_5d", {"A": [24, 48, 72, 96, 120]}),
        ("3days_1 3days_2 5days_1 5days_2", {"1": [72, 120], "2": [72, 120]}),
        ("AM_day1 AM_day2 day1_amber day2_amber", {"AM": [24, 48], "amber": [24, 48]}),
        ("A_2026-01-02_9.30.00_AM A_2026-01-02_2.30.00_PM A_2026-01-03_12.30.00_AM", {"A": [0, 5, 15]}),
        ("A_d1 A_d2", {"A": [24, 48]}),
        ("IMG_20260102_090000 IMG_20260103_213000", {"IMG": [0, 36.5]}),
        ("A_2026-01-02 A_2026-01-04 B_2026-01-02 B_2026-01-03", {"A": [0, 48], "B": [0, 24]}),
    ],
)
def test_file_names_give_dish_and_time(read_hours, names, expected):
    assert read_hours(names) == expected


def test_dishes_are_in_natural_order(read_hours):
    assert list(read_hours("dish-10/1d dish-10/2d dish-2/1d dish-2/2d")) == ["dish-2", "dish-10"]


def test_exif_times_count_from_sowing_time_if_given(read_hours):
    exif_times = ("03 09:00", "02 21:00", "02 21:30", "04 09:00")
    assert read_hours("A/1 A/2 B/3 B/4", exif_times) == {"A": [0, 12], "B": [0, 35.5]}
    assert read_hours("A/1 A/2 B/3 B/4", exif_times, sowing_time="2 Jan 2026 9:00 am") == {
        "A": [12, 24],
        "B": [12.5, 48],
    }


def test_exif_separates_images_of_the_same_day(read_hours):
    exif_times = ("03 09:00", "03 17:00", "04 08:30", "03 09:10", "04 18:10")
    names = "A_day1_am A_day1_pm A_day2_am B_day1_morning B_day2_6pm"
    assert read_hours(names, exif_times) == {"A": [24, 32, 47.5], "B": [24, 57]}
    assert read_hours("7days/1 7days/2", exif_times) == {"7days": [0, 8]}


def test_missing_frame_numbers_leave_a_gap(read_hours):
    assert read_hours("pg1_img001 pg1_img002 pg1_img041", interval="30min") == {"pg1_img": [0, 0.5, 20]}


@pytest.mark.parametrize(
    "table",
    [
        "file,hours\na.jpg,0\nb.jpg,36\nother.jpg,5",
        "\ufeffTrial 7\n\nPhoto;Day\nA.JPG;0\n\nb;1,5\n",
        "image,time\na.jpg,2026-01-12T09:00:00Z\nb.jpg,2026-01-13T23:00:00+02:00",
        "image,date,time\na.jpg,12/01/2026,9:00\nb.jpg,13/01/2026,21:00",
        "image,date\na.jpg,1/12/26 9:00 AM\nb.jpg,1/13/26 9:00 PM",
        "image;date\na.jpg;02.01.2026 09:00\nb.jpg;03.01.2026 21:00",
        'image,date\na.jpg,"January 2nd, 2026, 09:00"\nb.jpg,3-Jan-2026 21:00',
    ],
)
def test_time_table_is_read_in_each_dialect(read_hours, table):
    assert read_hours("a b", table=table) == {"lot": [0, 36]}


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a b", {}, "a.jpg: neither its name nor its EXIF"),
        ("25-03-2026_09-10 26-03-2026_09-15", {}, "neither its name nor its EXIF"),
        ("day1 day2 last", {}, "last.jpg: there is no time for it in the file names"),
        ("day1_am day1_pm day2_am day2_pm", {}, "day1_am.jpg and day1_pm.jpg: .* the same dish and time"),
        ("day1", {}, "day1.jpg: it is the only image"),
        ("a b", {"exif_times": ["02 09:00"] * 2}, "a.jpg and b.jpg: .* the same dish and time"),
        ("a b", {"exif_times": ["02 09:00", "03 09:00"], "sowing_time": "2026-01-03"}, "a.jpg: .* before the sowing"),
        ("day1 day2", {"sowing_time": "2026-01-03"}, "--sown: "),
        ("1 2", {"interval": "30"}, "--every: "),
        ("a b", {"table": "image,hours\na,1"}, "b.jpg: there is no time for it"),
        ("a b", {"table": "image,hours\na,1\nb,soon"}, "times.csv, line 3: "),
        ("a b", {"table": "image,hours\na,1\na,2\nb,3"}, "times.csv, line 3: "),
        ("a b", {"table": "image,time\na,24\nb,48"}, "times.csv, line 2: '24' is not a date"),
        ("a b", {"table": "image,date\na,01/02/2026\nb,02/02/2026"}, "line 2: .* could be 01 February or 02 January"),
    ],
)
def test_missing_or_ambiguous_time_is_refused(read_hours, names, options, message):
    with pytest.raises(InputError, match=message):
        read_hours(names, **options)
