"""Queries for a lot's history: its throughput over time, its alarms and the changes that people made."""

import bisect
import math
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from seedline.edge.records.reader import RunRecord
from seedline.edge.supervision.alarms import Alarm

_MAX_BIN_COUNT = 150
_BIN_WIDTHS_S = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200)
_MAX_FINE_SPAN_S = 300
_COARSE_ROW_S = 10
_DAY_S = 86400
_ALARMS_BY_CODE = {alarm.code: alarm for alarm in Alarm}


@dataclass(frozen=True, slots=True)
class TimelineBin:
    """The seed counts and the uninspected time of one time bin."""

    time: int
    accepted: int
    ejected: int
    missed: int
    uninspected_s: float


@dataclass(frozen=True, slots=True)
class LotTimeline:
    """A lot's counts in bins of `step_s` seconds."""

    step_s: int
    bins: list[TimelineBin]  # there are no bins for time at rest


class AlarmInterval(NamedTuple):
    """One period in which an alarm was active. If it was never recorded as cleared, it lasts until its run ends."""

    raised_s: float
    duration_s: float
    is_cleared: bool
    detail: str


@dataclass(frozen=True, slots=True)
class AlarmGroup:
    """All intervals of one alarm in a lot, with their statistics."""

    code: int
    title: str
    reaction: str
    cause: str
    remedy: str
    raise_count: int
    first_raised_s: float
    last_raised_s: float
    total_s: float
    longest_s: float
    uncleared: int
    detail: str  # the latest non-empty one
    intervals: list[AlarmInterval]


@dataclass(frozen=True, slots=True)
class ChangeEvent:
    """A recorded change, clean-out or flight recording."""

    time: float
    kind: str  # change, clean-out or flight
    text: str


def read_timeline(database: sqlite3.Connection, lot: str) -> LotTimeline:
    """Return the timeline of `lot`, with a bin width that gives about `_MAX_BIN_COUNT` bins at most."""
    first_s, last_s = database.execute("SELECT min(time), max(time) FROM timeline WHERE lot = ?", [lot]).fetchone()
    if first_s is None:
        return LotTimeline(1, [])
    # Bins narrower than the rows of a long run would show a steady flow as spikes.
    min_step_s = max((last_s - first_s) / _MAX_BIN_COUNT, _COARSE_ROW_S if last_s - first_s > _MAX_FINE_SPAN_S else 1)
    step_s = next((step_s for step_s in _BIN_WIDTHS_S if step_s >= min_step_s), math.ceil(min_step_s / _DAY_S) * _DAY_S)
    rows = database.execute(
        "SELECT time / ?2 * ?2, sum(accepted), sum(ejected), sum(missed), total(blind_s) "
        "FROM timeline WHERE lot = ?1 GROUP BY 1 ORDER BY 1",
        [lot, step_s],
    )
    return LotTimeline(step_s, [TimelineBin(*row) for row in rows])


def read_alarms(database: sqlite3.Connection, lot: str, runs: list[RunRecord]) -> list[AlarmGroup]:
    """Return one group for each alarm that occurred in `lot`, ordered by code."""
    start_times = [run.started for run in runs]
    active: dict[int, tuple[float, str]] = {}
    intervals: defaultdict[int, list[AlarmInterval]] = defaultdict(list)

    def find_run_at(time: float) -> RunRecord | None:
        return runs[index - 1] if (index := bisect.bisect(start_times, time)) else None

    def close_unfinished_interval(code: int) -> None:
        raised_s, detail = active.pop(code)
        run = find_run_at(raised_s)
        intervals[code].append(AlarmInterval(raised_s, max(run.until - raised_s, 0.0) if run else 0.0, False, detail))

    query = (
        "SELECT time, kind, code, text FROM events WHERE lot = ? AND kind IN ('alarm', 'cleared') ORDER BY time, rowid"
    )
    for time, kind, code, text in database.execute(query, [lot]):
        if kind == "alarm":
            if code in active:  # the process that raised it earlier died before clearing it
                close_unfinished_interval(code)
            active[code] = time, text
        elif code in active:
            raised_s, detail = active.pop(code)
            intervals[code].append(AlarmInterval(raised_s, time - raised_s, True, detail))
    for code in list(active):
        close_unfinished_interval(code)
    return [_build_alarm_group(code, intervals[code]) for code in sorted(intervals)]


def read_changes(database: sqlite3.Connection, lot: str) -> list[ChangeEvent]:
    """Return the changes of `lot` in chronological order.

    A clean-out or a recipe change belongs to the run that follows it, whichever lot was open at the time.
    """
    run_starts, lot_starts = (
        database.execute(query).fetchall()
        for query in ("SELECT started, lot FROM runs ORDER BY 1", "SELECT started, lot FROM lots ORDER BY 1")
    )

    def find_next_lot(time: float) -> str | None:
        for start_times in (run_starts, lot_starts):
            if (index := bisect.bisect_left(start_times, time, key=itemgetter(0))) < len(start_times):
                return str(start_times[index]["lot"])
        return None

    select = "SELECT time, rowid, kind, text, lot FROM events WHERE"
    rows = database.execute(f"{select} lot = ? AND kind IN ('change', 'flight')", [lot]).fetchall()
    for condition in ("kind = 'clean-out'", "lot IS NULL AND kind = 'change' AND text LIKE '%: recipe%'"):
        events = database.execute(f"{select} {condition}")
        rows += [event for event in events if (find_next_lot(event["time"]) or event["lot"]) == lot]
    return [ChangeEvent(time, kind, text) for time, _, kind, text, _ in sorted(rows, key=itemgetter(0, 1))]


def _build_alarm_group(code: int, intervals: list[AlarmInterval]) -> AlarmGroup:
    alarm = _ALARMS_BY_CODE.get(code)
    return AlarmGroup(
        code=code,
        title=alarm.title if alarm else f"Alarm {code}",
        reaction=alarm.reaction.value if alarm else "warn",
        cause=alarm.cause if alarm else "A newer Seedline raised it.",
        remedy=alarm.remedy if alarm else "Upgrade this installation.",
        raise_count=len(intervals),
        first_raised_s=intervals[0].raised_s,
        last_raised_s=intervals[-1].raised_s,
        total_s=sum(interval.duration_s for interval in intervals),
        longest_s=max(interval.duration_s for interval in intervals),
        uncleared=sum(not interval.is_cleared for interval in intervals),
        detail=next((interval.detail for interval in reversed(intervals) if interval.detail), ""),
        intervals=intervals,
    )
