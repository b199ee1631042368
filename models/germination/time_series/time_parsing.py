"""Parsing of dates and elapsed times in table cells and file names. A time without a zone is local time."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from seedline.models.errors import InputError

HOURS_PER_UNIT = {"m": 1 / 60, "h": 1.0, "d": 24.0}

_NUMBER = r"(?P<number>\d+(?:[.,]\d+)?)"
_UNIT = r"(?P<unit>min(?:utes?|s)?|h(?:ours?|rs?)?|d(?:ays?|a[ips])?)"
_UNIT_FIRST_PATTERN = re.compile(rf"(?<![a-z])(?P<unit>day|hour)[ _-]?{_NUMBER}", re.IGNORECASE)
_NUMBER_FIRST_PATTERN = re.compile(rf"{_NUMBER}[ _-]?{_UNIT}(?![a-z\d])", re.IGNORECASE)
# "day3" takes precedence, because the 2 in "dish2_day3" is not a number of days.
ELAPSED_PATTERNS = (_UNIT_FIRST_PATTERN, _NUMBER_FIRST_PATTERN)
# This is a last resort, because "d3" may also mean dish 3.
ABBREVIATED_ELAPSED_PATTERN = re.compile(r"(?<![a-z])(?P<unit>[dh])(?P<number>\d+)(?!\d)", re.IGNORECASE)
_NAME_TIMESTAMP_PATTERN = re.compile(
    r"(?<!\d)(?<!\d\d[-_.]\d\d[-_.])"  # in 25-03-2026_09-10, the year does not start a date
    r"(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)"
    r"(?:(?:[T _-]| at )?(\d\d|\d(?=[.:h]))[-_.:h]?(\d\d)(?:[-_.:m]?(\d\d))?(?:[\s_]?([ap]m|[AP]M)(?![a-zA-Z]))?)?"
)
_NAME_TIME_OF_DAY_PATTERN = re.compile(  # after a day or a date, it is not part of the dish's name
    r"^[\W_]*(?:(?:\d{1,2}(?:[.:h-]?\d\d)? ?)?[ap]m|\d{1,2}[:h]\d\d|"
    r"morning|midday|(?:after)?noon|evening|night)(?![a-z])",
    re.IGNORECASE,
)
_FRAME_NUMBER_PATTERN = re.compile(r"(\d+)(?=[^\d/]*$)")

_CLOCK_TIME_PATTERN = re.compile(
    r"(?:[T ,]+|^)(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?(?:([ap])\.?m\.?)? ?(z|utc|[+-]\d\d:?\d\d)?$", re.IGNORECASE
)
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")


class DishTime(NamedTuple):
    """The dish that an image shows, and its time in hours from an origin that depends on the source."""

    dish_name: str
    hours: float


def parse_datetimes(cells: Sequence[tuple[str, str]]) -> list[datetime]:
    """Parse the text of each (location, text) pair in `cells` as a date with an optional time.

    One date such as 25/03/2026 determines the order of day and month for all. An ambiguous order raises InputError.
    """
    attempts = [
        [_parse_datetime(text, _UNAMBIGUOUS_DATE_FORMATS + date_formats) for _, text in cells]
        for date_formats in (_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS)
    ]
    complete = [list(filter(None, attempt)) for attempt in attempts if None not in attempt]
    if not complete:
        location, text = cells[min(attempts, key=lambda attempt: attempt.count(None)).index(None)]
        raise InputError(f"{location}: {text[:40]!r} is not a date and time. Write it as 2026-03-25 14:30.")
    for (location, text), first, second in zip(cells, complete[0], complete[-1], strict=True):
        if first != second and not re.match(r"\d+\.", text):  # with dots, the day always comes first
            raise InputError(
                f"{location}: {text!r} could be {first:%d %B} or {second:%d %B}. Write it as {first:%Y-%m-%d}."
            )
    return complete[0]


def to_epoch_hours(time: datetime) -> float:
    """Return `time` in hours since the Unix epoch."""
    return time.timestamp() / 3600


def _parse_datetime(text: str, date_formats: Sequence[str]) -> datetime | None:
    clock_match = _CLOCK_TIME_PATTERN.search(text.strip())
    date_text = re.sub(r"(?<=\d)(st|nd|rd|th)", "", _CLOCK_TIME_PATTERN.sub("", text.strip()))
    date_text = " ".join(re.findall(r"[^\W_]+", date_text))
    hour_text, minute_text, second_text, meridiem, zone = clock_match.groups("") if clock_match else ("",) * 5
    hour = _to_24_hour(int(hour_text or 0), meridiem)
    minute = int(minute_text or 0)
    if hour > 24 or minute > 59:
        return None
    for date_format in date_formats:
        with suppress(ValueError, OverflowError):
            time = datetime.strptime(date_text, date_format)  # noqa: DTZ007
            time += timedelta(hours=hour, minutes=minute, seconds=int(second_text or 0))
            time_zone = datetime.strptime(zone.upper().replace("UTC", "Z"), "%z").tzinfo if zone else None
            return time.replace(tzinfo=time_zone).astimezone()
    return None


def _to_24_hour(hour: int, meridiem: str | None) -> int:
    """Convert `hour` to the 24-hour clock if `meridiem` is "a", "p", "am" or "pm"."""
    if not meridiem:
        return hour
    return hour % 12 + 12 if meridiem.lower().startswith("p") else hour % 12


def compute_relative_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each path without its suffix, starting with the name of the innermost directory that holds them all."""
    paths_by_absolute = {Path(os.path.abspath(path)): path for path in paths}  # noqa: PTH100
    root = Path(os.path.commonpath([path.parent for path in paths_by_absolute])).parent
    return {path: absolute.relative_to(root).with_suffix("").as_posix() for absolute, path in paths_by_absolute.items()}


def parse_elapsed_names(pattern: re.Pattern[str], names: Mapping[Path, str]) -> dict[Path, DishTime]:
    """Parse hours since sowing from `names`, with one of `ELAPSED_PATTERNS` or `ABBREVIATED_ELAPSED_PATTERN`."""
    return _parse_names(pattern, _parse_elapsed_match, names)


def parse_dated_names(names: Mapping[Path, str]) -> dict[Path, DishTime]:
    """Parse hours since the Unix epoch from the timestamps in `names`."""
    return _parse_names(_NAME_TIMESTAMP_PATTERN, _parse_timestamp_match, names)


def parse_frame_names(interval_h: float, names: Mapping[Path, str]) -> dict[Path, DishTime]:
    """Parse hours from the last number in each of `names`, which counts frames that are `interval_h` apart."""
    return _parse_names(_FRAME_NUMBER_PATTERN, lambda match: int(match[1]) * interval_h, names)


def parse_duration_h(text: str) -> float | None:
    """Parse a duration such as "30min" as hours. Return None if `text` is not one."""
    match = _NUMBER_FIRST_PATTERN.fullmatch(text.strip())
    return _parse_elapsed_match(match) if match else None


def get_directory_dish_name(name: str) -> str:
    """Return the dish name that the directories of the relative `name` give."""
    return _clean_dish_name(name.rpartition("/")[0])


def _parse_names(
    pattern: re.Pattern[str], parse_hours: Callable[[re.Match[str]], float | None], names: Mapping[Path, str]
) -> dict[Path, DishTime]:
    """Split each name that matches `pattern` into a time and a dish.

    The dish is the rest of the name. If that would give most images a dish of their own, it is the directory.
    """
    hours_by_path = {}
    remainders = {}
    for path, name in names.items():
        matches = list(pattern.finditer(name))
        if matches and (hours := parse_hours(matches[-1])) is not None:
            start, end = matches[-1].span()
            hours_by_path[path] = hours
            remainders[path] = name[:start] + _NAME_TIME_OF_DAY_PATTERN.sub("", name[end:])
    unique_count = list(Counter(remainders.values()).values()).count(1)
    get_dish_name = get_directory_dish_name if 2 * unique_count > len(remainders) else _clean_dish_name
    return {path: DishTime(get_dish_name(remainder), hours_by_path[path]) for path, remainder in remainders.items()}


def _clean_dish_name(name: str) -> str:
    """Strip stray punctuation, and drop the directory that all dishes share unless nothing else remains."""
    parts = [part.strip(" _-.") for part in name.split("/")]
    return "/".join(filter(None, parts[1:])) or parts[0] or "dish"


def _parse_elapsed_match(match: re.Match[str]) -> float:
    return float(match["number"].replace(",", ".")) * HOURS_PER_UNIT[match["unit"][0].lower()]


def _parse_timestamp_match(match: re.Match[str]) -> float | None:
    year, month, day, hour, minute, second = map(int, match.groups("0")[:6])
    try:
        return to_epoch_hours(datetime(year, month, day, _to_24_hour(hour, match[7]), minute, second).astimezone())
    except ValueError:
        return None
