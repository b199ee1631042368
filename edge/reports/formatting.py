"""Formatting of times, quantities and names for reports and terminal output."""

import hashlib
import math
import re
import unicodedata
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seedline.edge.reports.purity import PurityInterval

_MAX_PURITY_DECIMALS = 3


def format_timestamp(wall_s: float, time_format: str = "%Y-%m-%d %H:%M:%S") -> str:
    """Format the Unix time `wall_s` in the local time zone."""
    return datetime.fromtimestamp(wall_s).astimezone().strftime(time_format)


def format_duration(seconds: float) -> str:
    """Format a duration in its two largest units, such as "2.5 s", "3 min 20 s" or "1 h 5 min"."""
    if seconds < 59.95:
        return f"{seconds:.2g} s" if 0.001 <= seconds < 1 else f"{round(seconds, 1):g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60)).removesuffix(" 0 s")
    return "{} h {} min".format(*divmod(round(seconds / 60), 60)).removesuffix(" 0 min")


def format_quantity(value: float) -> str:
    """Format `value` with three significant digits, or as an integer if it is 100 or more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun` in the singular or the regular plural, such as "1,200 seeds"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal, or as "-" if it is None.

    Only exactly 0 and 1 are shown as 0.0% and 100.0%. Values near them are shown as "<0.1%" and ">99.9%".
    """
    if fraction is None:
        return "-"
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}"


def format_purity_interval(interval: "PurityInterval") -> tuple[str, str, str]:
    """Format the estimate, the lower bound and the upper bound of `interval` as percentages.

    A narrower interval gets more decimals, and the bounds are rounded outward. No estimate is certain, so a value that
    would round to 100% is shown as, for example, ">99.9%".
    """
    width_percent = max(100 * (interval.high - interval.low), 1e-9)
    decimals = min(max(-math.floor(math.log10(width_percent)), 1), _MAX_PURITY_DECIMALS)
    scale = 10 ** (decimals + 2)

    def format_scaled(scaled_value: int) -> str:
        prefix = ">" if scaled_value >= scale else ""
        return f"{prefix}{100 * min(scaled_value, scale - 1) / scale:.{decimals}f}%"

    return (
        format_scaled(round(interval.estimate * scale)),
        format_scaled(min(math.floor(interval.low * scale), scale - 1)),
        format_scaled(math.ceil(interval.high * scale)),
    )


def escape_text(text: str) -> str:
    """Replace the non-printable characters of `text` with backslash escapes, so that it cannot control a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def make_file_stem(name: str) -> str:
    """Return an ASCII file stem for `name` that is valid on any file system.

    It ends in a hash of `name`, which distinguishes names that differ only in case or in the removed characters.
    """
    words = re.findall(r"[A-Za-z0-9]+", unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode())
    return f"{'-'.join(words)[:60].rstrip('-') or 'lot'}-{hashlib.sha256(name.encode()).hexdigest()[:10]}"
