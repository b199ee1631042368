"""Radicle emergence and its 95% interval, formatted for the terminal, CSV and JSON."""

from typing import NamedTuple

from seedline.edge.reports.formatting import format_percent
from seedline.models.germination.statistics import GerminationCount

EMERGENCE_COLUMNS = ("seeds", "germinated", "percent", "percent_low", "percent_high")


class EmergencePercent(NamedTuple):
    """Radicle emergence and the bounds of its interval, as percentages with one decimal. An empty dish has none."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None


def compute_emergence_percent(count: GerminationCount) -> EmergencePercent:
    """Return the radicle emergence of `count` as rounded percentages."""
    return EmergencePercent(*(round(100 * float(value), 1) for value in count.emergence or ()))


def format_emergence(count: GerminationCount) -> str:
    """Format the radicle emergence of `count`, such as "86.0% (74% to 93%)", or return "empty"."""
    if not (emergence := count.emergence):
        return "empty"
    return f"{format_percent(emergence.fraction)} ({emergence.low:.0%} to {emergence.high:.0%})"


def serialize_emergence(count: GerminationCount) -> dict[str, float | None]:
    """Return the values of `EMERGENCE_COLUMNS` for `count`, by column name."""
    values = (count.seed_count, count.germinated_count, *compute_emergence_percent(count))
    return dict(zip(EMERGENCE_COLUMNS, values, strict=True))


def format_index(value: float | None) -> str:
    """Format a germination index with two decimals, or as a dash if it is undefined."""
    return "\N{EN DASH}" if value is None else f"{value:.2f}"
