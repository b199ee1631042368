"""The JSON and CSV forms of a lot report.

Other programs read these keys. They are spelled out here, so that renaming a Python field cannot change them.
"""

import csv
import io
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from seedline.edge.records.reader import LotSummary, RunRecord
from seedline.edge.records.timeline import AlarmGroup, LotTimeline
from seedline.edge.reports.lot_statistics import (
    ContaminationWarning,
    DispositionCounts,
    LaneStatistics,
    LotStatistics,
    LotThroughput,
    SizeDistribution,
)
from seedline.edge.reports.purity import ErrorRates, PurityEstimate, PurityInterval
from seedline.models.io.output import CsvRow, escape_csv_formula

JsonObject = dict[str, Any]

REPORT_FORMAT_VERSION = 1
_CSV_HEADER = ("section", "item", "figure", "value")
_CSV_ITEM_KEYS = ("name", "title", "measure", "valve", "time", "started", "kind")  # the first one present names a row


def serialize_lot(lot: LotSummary) -> JsonObject:
    """Return the JSON object of a lot's totals."""
    return {
        "lot": lot.lot,
        "variety": list(lot.variety),
        "status": lot.status,
        "started": _format_iso_time(lot.started),
        "last_active": _format_iso_time(lot.last_active),
        "completed": _format_iso_time(lot.completed),
        "thousand_seed_g": lot.thousand_seed_g,
        "seen": lot.seen,
        "accepted": lot.accepted,
        "ejected": lot.ejected,
        "missed": lot.missed,
        "may_be_contaminated": lot.may_be_contaminated,
    }


def serialize_report(statistics: LotStatistics) -> JsonObject:
    """Return the JSON document of a lot report, with every occurrence of each alarm."""
    document = _serialize_statistics(statistics)
    for entry, group in zip(document["alarms"], statistics.alarms, strict=True):
        entry["spells"] = [
            {
                "raised": _format_iso_time(interval.raised_s),
                "seconds": interval.duration_s,
                "cleared": interval.is_cleared,
                "detail": interval.detail,
            }
            for interval in group.intervals
        ]
    return document


def format_report_csv(statistics: LotStatistics) -> str:
    """Return the report as a long table with one value on each row, which a spreadsheet can filter or pivot.

    It has the values of the JSON document, except for the single occurrences of alarms.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_CSV_HEADER)
    for row in _generate_csv_rows(_serialize_statistics(statistics)):
        writer.writerow([escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue()


def _generate_csv_rows(document: JsonObject) -> Iterator[CsvRow]:
    timeline = document["timeline"]
    for section, value in (document | {"timeline": timeline["bins"], "timeline_step_s": timeline["step_s"]}).items():
        if section == "variety":
            yield from (("lot", "", section, name) for name in value)
        elif section == "counts":
            yield from ((section, row["label"], f"{row['reason']}.{row['fate']}", row["seeds"]) for row in value)
        elif isinstance(value, list):
            for entry in value:
                item_key = next(key for key in _CSV_ITEM_KEYS if key in entry)
                item = entry[item_key]
                yield from ((section, item, key, cell) for key, cell in _flatten_object(entry) if key != item_key)
        elif isinstance(value, dict):
            yield from ((section, "", key, cell) for key, cell in _flatten_object(value))
        else:
            yield "lot", "", section, value


def _flatten_object(entry: JsonObject) -> Iterator[tuple[str, object]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner_key}", inner_value) for inner_key, inner_value in _flatten_object(value))
        elif key == "histogram":
            yield from ((f"seeds_at_{size_mm}_mm", seed_count) for size_mm, seed_count in value)
        else:
            yield key, value


def _serialize_statistics(statistics: LotStatistics) -> JsonObject:
    return {
        "version": REPORT_FORMAT_VERSION,
        **serialize_lot(statistics.lot),
        "machine": statistics.machine_name,
        "station": statistics.station,
        "simulated": statistics.is_simulated,
        "concerns": list(map(_serialize_warning, statistics.warnings)),
        "blind_s": statistics.uninspected_s,
        "throughput": _serialize_throughput(statistics.throughput),
        "purity": _serialize_purity(statistics.purity),
        "purity_may_be_lower": statistics.purity_may_be_lower,
        "by_class": list(map(_serialize_dispositions, statistics.by_class)),
        "by_reason": list(map(_serialize_dispositions, statistics.by_reason)),
        "counts": [
            {"label": count.label, "reason": count.reason, "fate": count.disposition, "seeds": count.seed_count}
            for count in statistics.counts
        ],
        "sizes": list(map(_serialize_size, statistics.sizes)),
        "lanes": list(map(_serialize_lane, statistics.lanes)),
        "timeline": _serialize_timeline(statistics.timeline),
        "alarms": list(map(_serialize_alarm_group, statistics.alarms)),
        "changes": [
            {"time": _format_iso_time(change.time), "kind": change.kind, "text": change.text}
            for change in statistics.changes
        ],
        "runs": list(map(_serialize_run, statistics.runs)),
    }


def _serialize_warning(warning: ContaminationWarning) -> JsonObject:
    return {"kind": warning.kind, "text": warning.message, "seeds": warning.seed_count, "seconds": warning.duration_s}


def _serialize_throughput(throughput: LotThroughput) -> JsonObject:
    return {
        "feeding_s": throughput.feeding_s,
        "seeds_per_s": throughput.seeds_per_s,
        "kg_per_h": throughput.kg_per_h,
        "accepted_kg": throughput.accepted_kg,
    }


def _serialize_purity(purity: PurityEstimate) -> JsonObject:
    return {
        "feed": _serialize_interval(purity.feed) if purity.feed else None,
        "output": _serialize_interval(purity.output) if purity.output else None,
        "unknown_because": purity.unavailable_reason,
        "rates": _serialize_error_rates(purity.rates) if purity.rates else None,
        "confidence": purity.confidence,
    }


def _serialize_interval(interval: PurityInterval) -> JsonObject:
    return {"estimate": interval.estimate, "low": interval.low, "high": interval.high}


def _serialize_error_rates(rates: ErrorRates | RunRecord) -> JsonObject:
    return {
        "good_loss": rates.good_loss,
        "off_type_removal": rates.off_type_removal,
        "good_evidence": rates.good_evidence,
        "off_type_evidence": rates.off_type_evidence,
    }


def _serialize_dispositions(counts: DispositionCounts) -> JsonObject:
    return {
        "name": counts.name,
        "seen": counts.seen,
        "accepted": counts.accepted,
        "ejected": counts.ejected,
        "missed": counts.missed,
        "share": counts.fraction,
    }


def _serialize_size(size: SizeDistribution) -> JsonObject:
    return {
        "measure": size.dimension,
        "mean_mm": size.mean_mm,
        "sd_mm": size.sd_mm,
        "p5_mm": size.p5_mm,
        "median_mm": size.median_mm,
        "p95_mm": size.p95_mm,
        "histogram": list(size.histogram),
    }


def _serialize_lane(lane: LaneStatistics) -> JsonObject:
    return {
        "valve": lane.valve,
        "seeds": lane.seed_count,
        "rejected": lane.rejected_count,
        "reject_share": lane.reject_fraction,
        "unlike": lane.is_outlier,
    }


def _serialize_timeline(timeline: LotTimeline) -> JsonObject:
    bins = [
        {
            "time": _format_iso_time(time_bin.time),
            "accepted": time_bin.accepted,
            "ejected": time_bin.ejected,
            "missed": time_bin.missed,
            "blind_s": time_bin.uninspected_s,
        }
        for time_bin in timeline.bins
    ]
    return {"step_s": timeline.step_s, "bins": bins}


def _serialize_alarm_group(group: AlarmGroup) -> JsonObject:
    return {
        "code": group.code,
        "title": group.title,
        "reaction": group.reaction,
        "cause": group.cause,
        "remedy": group.remedy,
        "times": group.raise_count,
        "first": _format_iso_time(group.first_raised_s),
        "last": _format_iso_time(group.last_raised_s),
        "total_s": group.total_s,
        "longest_s": group.longest_s,
        "uncleared": group.uncleared,
        "detail": group.detail,
    }


def _serialize_run(run: RunRecord) -> JsonObject:
    return {
        "started": _format_iso_time(run.started),
        "last_seen": _format_iso_time(run.last_seen),
        "ended": _format_iso_time(run.ended),
        "runtime": run.runtime,
        "profile": run.profile,
        "profile_sha256": run.profile_sha256,
        "recipe": run.recipe,
        "recipe_sha256": run.recipe_sha256,
        "model": run.model,
        "model_sha256": run.model_sha256,
        **_serialize_error_rates(run),
        "crop_mm_per_px": run.crop_mm_per_px,
        "ending": run.ending,
    }


def _format_iso_time(wall_s: float | None) -> str | None:
    return None if wall_s is None else datetime.fromtimestamp(wall_s).astimezone().isoformat(timespec="seconds")
