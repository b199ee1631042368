"""Proportions with confidence intervals."""

import math
from typing import NamedTuple

_Z_95 = 1.959964  # the normal quantile for a two-sided 95% interval


class Proportion(NamedTuple):
    """An observed fraction of a sample, with the bounds of its 95% confidence interval."""

    fraction: float
    low: float
    high: float

    def to_json(self) -> dict[str, float]:
        """Return the object that represents a proportion in JSON output."""
        return {"share": self.fraction, "low": self.low, "high": self.high}


def estimate_proportion(count: int, total: int) -> Proportion | None:
    """Return `count / total` with its Wilson interval, or None if `total` is 0.

    Unlike the normal approximation, the Wilson interval is also valid when `count` is 0 or equals `total`.
    """
    if not total:
        return None
    centre = (count + _Z_95**2 / 2) / (total + _Z_95**2)
    half_width = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4) / (total + _Z_95**2)
    low = centre - half_width if count else 0.0
    high = centre + half_width if count < total else 1.0
    return Proportion(count / total, low, high)
