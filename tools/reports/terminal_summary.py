"""Terminal tables of a lot's report and of a machine's lots."""

from collections.abc import Iterator

from rich.table import Table

from seedline.edge.records.reader import LotSummary
from seedline.edge.reports.formatting import (
    escape_text,
    format_duration,
    format_percent,
    format_purity_interval,
    format_quantity,
    format_timestamp,
)
from seedline.edge.reports.lot_statistics import LotStatistics
from seedline.tools.output.terminal import build_key_value_table, build_table

_MAX_UNWRAPPED_NAME_LENGTH = 20  # a lot name up to this length is never wrapped, so that it can be copied


def build_lot_summary(statistics: LotStatistics) -> Table:
    """Return a table of a lot's warnings, counts, throughput, purity and alarms."""
    return build_key_value_table((key, escape_text(value)) for key, value in _generate_summary_rows(statistics))


def build_lot_table(lots: list[LotSummary]) -> Table:
    """Return a table with one row for each of `lots`."""
    rows = (
        (
            escape_text(lot.lot),
            escape_text(", ".join(lot.variety)),
            format_timestamp(lot.started, "%Y-%m-%d %H:%M"),
            f"{lot.seen:,}",
            format_percent(lot.accepted / lot.seen) if lot.seen else "",
            f"{lot.status}, may be contaminated" if lot.may_be_contaminated else lot.status,
        )
        for lot in lots
    )
    table = build_table(("Lot", "Variety", "Started", "Seen", "Accepted", "Status"), rows)
    table.show_edge = False
    table.collapse_padding = True
    name_column, _, _, seen_column, accepted_column, _ = table.columns
    name_column.no_wrap = all(len(lot.lot) <= _MAX_UNWRAPPED_NAME_LENGTH for lot in lots)
    seen_column.no_wrap = True
    accepted_column.no_wrap = True
    return table


def _generate_summary_rows(statistics: LotStatistics) -> Iterator[tuple[str, str]]:
    lot = statistics.lot
    throughput = statistics.throughput
    purity = statistics.purity
    status = f"{lot.status}, simulated" if statistics.is_simulated else lot.status
    yield "Lot", f"{lot.lot} ({', '.join(lot.variety)}), {status}"
    yield "Contamination", "THIS LOT MAY BE CONTAMINATED" if statistics.warnings else "no sign of it"
    yield from (("", warning.message) for warning in statistics.warnings)
    yield "Seeds", f"{lot.seen:,} seen = {lot.accepted:,} accepted + {lot.ejected:,} ejected + {lot.missed:,} missed"
    if throughput.seeds_per_s:
        mass_rate = f" ({format_quantity(throughput.kg_per_h)} kg/h)" if throughput.kg_per_h else ""
        duration = format_duration(throughput.feeding_s)
        yield "Throughput", f"{format_quantity(throughput.seeds_per_s)} seeds/s{mass_rate} for {duration}"
    for key, interval in (("Purity in", purity.feed), ("Purity out", purity.output)):
        if interval:
            estimate, low, high = format_purity_interval(interval)
            yield key, f"{estimate}, estimated ({purity.confidence:.0%} interval: {low} to {high})"
        else:
            yield key, f"not estimated. {purity.unavailable_reason}"
    if purity.output and statistics.purity_may_be_lower:
        yield "", "It may be lower, because not every cause above can be quantified."
    yield "Alarms", ", ".join(f"{group.title} ({group.raise_count:,})" for group in statistics.alarms) or "none"
