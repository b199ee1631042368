"""Assignment of each image to a dish and a time since sowing, from a table, the file names or EXIF."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from seedline.models.errors import InputError
from seedline.models.germination.annotations.formats import IMAGE_COLUMN_ALIASES
from seedline.models.germination.annotations.image_index import ImageIndex
from seedline.models.germination.exif import read_capture_time
from seedline.models.germination.time_series.time_parsing import (
    ABBREVIATED_ELAPSED_PATTERN,
    ELAPSED_PATTERNS,
    HOURS_PER_UNIT,
    DishTime,
    compute_relative_names,
    get_directory_dish_name,
    parse_dated_names,
    parse_datetimes,
    parse_duration_h,
    parse_elapsed_names,
    parse_frame_names,
    to_epoch_hours,
)
from seedline.models.io.listing import make_natural_sort_key
from seedline.models.io.tables import TableRow, read_table

_NAMING_REMEDY = "Give each dish a directory and put day3 or 48h in the file names, or use --times or --every."
_TIME_COLUMN_ALIASES = {
    "image": IMAGE_COLUMN_ALIASES,
    "dish": ("replicate", "rep", "plate", "tray"),
    "hours": ("hour", "h", "time h", "time hours"),
    "days": ("day", "time d", "time days"),
    "date": (),
    "time": ("date time", "timestamp", "taken"),
}
_TIME_TABLE_LAYOUTS = [("image", column) for column in ("hours", "days", "date", "time")]


class TimedImage(NamedTuple):
    """An image file and its time in hours."""

    path: Path
    hours: float


@dataclass(frozen=True, slots=True)
class CaptureSchedule:
    """The images of each dish, with their times since sowing."""

    dishes: dict[str, list[TimedImage]]  # dishes are sorted by name, and images by time
    source: str  # a description of where the times came from
    is_sowing_assumed: bool  # each dish's first image is taken as its time of sowing


class _TimeSource(NamedTuple):
    description: str
    times: dict[Path, DishTime]
    origin: Literal["sowing", "epoch", "frame"]  # what the hours count from


def read_schedule(
    paths: Sequence[Path], table_path: Path | None = None, interval: str | None = None, sowing_time: str | None = None
) -> CaptureSchedule:
    """Determine the dish and the time since sowing of each image in `paths`.

    The times come from the table at `table_path`, or from frame numbers that are `interval` apart. Without either, they
    come from the first of the file names and EXIF that gives each image of a dish a distinct time. `interval` and
    `sowing_time` are the text of --every and --sown.
    """
    names = compute_relative_names(paths)
    sources: Iterable[_TimeSource]
    if table_path:
        sources = [_read_table_source(table_path, names)]
    elif interval:
        sources = [_build_frame_source(interval, names)]
    else:
        sources = _iter_automatic_sources(names)
    failures = []  # the number of images without a time, and the message
    for source in sources:
        if missing := [path for path in names if path not in source.times]:
            failures.append((len(missing), f"{missing[0]}: there is no time for it in {source.description}"))
            continue
        dishes = _group_by_dish(names, source)
        if not (message := _find_timing_error(dishes, source)):
            return _build_schedule(dishes, source, sowing_time)
        failures.append((0, message))
    missing_count, message = min(failures, key=lambda failure: failure[0])
    if missing_count == len(names) and not (table_path or interval):
        message = f"{paths[0]}: neither its name nor its EXIF data gives a time"
    raise InputError(f"{message}. {'Correct the table.' if table_path else _NAMING_REMEDY}")


def _group_by_dish(paths: Iterable[Path], source: _TimeSource) -> dict[str, list[TimedImage]]:
    dishes: defaultdict[str, list[TimedImage]] = defaultdict(list)
    for path in paths:
        dish_name, hours = source.times[path]
        dishes[dish_name].append(TimedImage(path, hours))
    return {name: sorted(images, key=lambda image: image.hours) for name, images in dishes.items()}


def _find_timing_error(dishes: dict[str, list[TimedImage]], source: _TimeSource) -> str | None:
    for images in dishes.values():
        if len(images) < 2:
            return f"{images[0].path}: it is the only image of its dish"
        for first, second in pairwise(images):
            if first.hours == second.hours:
                return f"{first.path} and {second.path}: {source.description} give them the same dish and time"
    return None


def _build_schedule(
    dishes: dict[str, list[TimedImage]], source: _TimeSource, sowing_time: str | None
) -> CaptureSchedule:
    """Convert the times of `dishes` from the source's origin to hours since sowing."""
    sowing_h = 0.0 if source.origin == "sowing" else None
    if sowing_time:
        if source.origin != "epoch":
            raise InputError(f"--sown: {source.description} give no dates to count from it. Omit --sown.")
        sowing_h = to_epoch_hours(parse_datetimes([("--sown", sowing_time)])[0])
    scheduled = {}
    for name in sorted(
        dishes, key=lambda name: make_natural_sort_key(Path(name))
    ):  # a shell lists dish-10 before dish-2
        images = dishes[name]
        start_h = images[0].hours if sowing_h is None else sowing_h
        if images[0].hours < start_h:
            raise InputError(
                f"{images[0].path}: according to {source.description}, it was taken before the sowing. "
                "Correct the time."
            )
        scheduled[name] = [TimedImage(path, round(hours - start_h, 4)) for path, hours in images]
    return CaptureSchedule(scheduled, source.description, is_sowing_assumed=sowing_h is None)


def _iter_automatic_sources(names: dict[Path, str]) -> Iterator[_TimeSource]:
    """Yield the sources that need no option, in order of precedence. EXIF is read only if it is needed."""
    elapsed_sources = [
        _TimeSource("the file names", parse_elapsed_names(pattern, names), "sowing") for pattern in ELAPSED_PATTERNS
    ]
    yield from elapsed_sources
    exif_hours = {path: to_epoch_hours(time) for path in names if (time := read_capture_time(path))}
    yield from (_refine_with_exif(source, exif_hours) for source in elapsed_sources)
    exif_times = {path: DishTime(get_directory_dish_name(names[path]), hours) for path, hours in exif_hours.items()}
    name_dates = parse_dated_names(names)
    if len(name_dates) == len(names):  # the rest of a dated name identifies the dish
        exif_times = {path: DishTime(name_dates[path].dish_name, hours) for path, hours in exif_hours.items()}
    yield _TimeSource("the EXIF data", exif_times, "epoch")
    yield _TimeSource("the dates in the file names", name_dates, "epoch")
    yield _TimeSource("the file names", parse_elapsed_names(ABBREVIATED_ELAPSED_PATTERN, names), "sowing")


def _refine_with_exif(elapsed: _TimeSource, exif_hours: dict[Path, float]) -> _TimeSource:
    """Separate images of the same day: a dish's first keeps the time in its name, and EXIF offsets the others."""
    sowing_h_by_dish: dict[str, float] = {}
    times = {}
    for path in sorted(elapsed.times.keys() & exif_hours, key=exif_hours.__getitem__):
        dish_name, name_h = elapsed.times[path]
        hours = exif_hours[path] - sowing_h_by_dish.setdefault(dish_name, exif_hours[path] - name_h)
        if abs(hours - name_h) < HOURS_PER_UNIT["d"]:
            times[path] = DishTime(dish_name, hours)
    # One time for all images, as in a directory named 7days, is the duration of the test.
    is_test_duration = len({hours for _, hours in elapsed.times.values()}) == 1
    return _TimeSource("the file names and their EXIF data", {} if is_test_duration else times, "sowing")


def _build_frame_source(interval: str, names: dict[Path, str]) -> _TimeSource:
    if not (interval_h := parse_duration_h(interval)):
        raise InputError(f"--every: {interval!r} is not a duration. Write it as 30min, 6h or 1d.")
    return _TimeSource("the frame numbers in the file names", parse_frame_names(interval_h, names), "frame")


def _read_table_source(table_path: Path, names: dict[Path, str]) -> _TimeSource:
    index = ImageIndex(names)
    all_rows = read_table(table_path, _TIME_COLUMN_ALIASES, *_TIME_TABLE_LAYOUTS)
    rows: dict[Path, TableRow] = {}
    for row in all_rows:
        path = index.find_image(row.cells["image"], table_path)
        if path and rows.setdefault(path, row).cells != row.cells:
            raise InputError(
                f"{row.location}: an earlier row gives {path} another time. Give it one row, with its directory."
            )
    elapsed_column = next((column for column in ("hours", "days") if all_rows and column in all_rows[0].cells), None)
    if elapsed_column:
        hours = [row.parse_number(elapsed_column) * HOURS_PER_UNIT[elapsed_column[0]] for row in rows.values()]
    else:
        cells = [
            (row.location, f"{row.cells.get('date', '')} {row.cells.get('time', '')}".strip()) for row in rows.values()
        ]
        hours = list(map(to_epoch_hours, parse_datetimes(cells)))
    dish_names = [row.cells.get("dish") or get_directory_dish_name(names[path]) for path, row in rows.items()]
    times = dict(zip(rows, map(DishTime, dish_names, hours), strict=True))
    return _TimeSource(f"the rows of {table_path}", times, "sowing" if elapsed_column else "epoch")
