"""Statistics of germination counts: indices of the curve, agreement of replicates, and the gain from sorting."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.statistics import Proportion, estimate_proportion

_REPLICATE_COUNT = 4
_SEEDS_PER_REPLICATE = 100
_SEED_COUNT_TOLERANCE = 5
# From US 7 CFR 201.55: the lowest mean percentage for each allowed range, starting at a range of `_MIN_ALLOWED_RANGE`.
_MIN_MEANS = (99, 98, 97, 96, 95, 93, 91, 89, 87, 84, 81, 78, 73, 67, 56, 51)
_MIN_ALLOWED_RANGE = 5


class GerminationCount(NamedTuple):
    """The number of seeds in a dish or a group of dishes, and how many of them germinated."""

    name: str
    seed_count: int
    germinated_count: int

    @property
    def emergence(self) -> Proportion | None:
        """The germinated fraction with its 95% interval, or None if there are no seeds."""
        return estimate_proportion(self.germinated_count, self.seed_count)


@dataclass(frozen=True, slots=True)
class GerminationIndices:
    """The standard indices of a germination curve. An undefined index is None, as most are if no seed germinated."""

    mean_time_days: float | None = None
    t50_days: float | None = None  # Coolbear's
    t50_farooq_days: float | None = None
    speed_per_day: float | None = None  # Maguire's
    synchrony: float | None = None  # the fraction of pairs of seeds that germinated between the same two counts
    uncertainty_bits: float | None = None


@dataclass(frozen=True, slots=True)
class ReplicateAgreement:
    """The spread of four replicates' germination, and the spread that is allowed, as integer percentages."""

    replicates: list[GerminationCount]
    mean: int
    range: int
    max_range: int

    @property
    def is_within_tolerance(self) -> bool:
        """Whether the replicates agree."""
        return self.range <= self.max_range


@dataclass(frozen=True, slots=True)
class SortingGain:
    """The radicle emergence of a lot's accepted and rejected seed. The last three fields need the lot's yield."""

    accepted: Proportion
    rejected: Proportion
    difference: Proportion
    unsorted: float | None = None  # the emergence of the lot before sorting
    gain: Proportion | None = None  # of the accepted seed over the unsorted lot
    germinable_lost: float | None = None  # the fraction of the lot's germinable seed that was rejected


def pool_counts(counts: Sequence[GerminationCount]) -> GerminationCount:
    """Return the sum of `counts`, named after all of them."""
    names, seed_counts, germinated_counts = zip(*counts, strict=True)
    return GerminationCount(" + ".join(names), sum(seed_counts), sum(germinated_counts))


def compute_indices(days: Sequence[float], new_counts: Sequence[int]) -> GerminationIndices:
    """Compute the indices from the number of seeds first seen germinated at each of `days` after sowing."""
    times = np.array(days, float)
    counts = np.array(new_counts, float)
    if not (total := float(counts.sum())):
        return GerminationIndices(speed_per_day=0.0)
    nonzero = counts > 0
    return GerminationIndices(
        mean_time_days=float(counts @ times / total),
        t50_days=_interpolate_time((total + 1) / 2, times, counts),
        t50_farooq_days=_interpolate_time(total / 2, times, counts),
        speed_per_day=float((counts[nonzero] / times[nonzero]).sum()),
        synchrony=float(counts @ (counts - 1) / (total * (total - 1))) if total > 1 else None,
        uncertainty_bits=float(counts[nonzero] / total @ np.log2(total / counts[nonzero])),
    )


def average_indices(dishes: Sequence[GerminationIndices]) -> GerminationIndices:
    """Average each index over the dishes for which it is defined.

    Pooling the seeds instead would make synchrony depend on the exact time at which each dish was counted.
    """
    rows = [astuple(dish) for dish in dishes]
    columns = (
        [row[index] for row in rows if row[index] is not None] for index in range(len(fields(GerminationIndices)))
    )
    return GerminationIndices(*(sum(values) / len(values) if values else None for values in columns))


def _interpolate_time(target_count: float, times: Array, counts: Array) -> float:
    """Return the time at which the cumulative count, which is 0 at sowing, first reaches `target_count`."""
    times = np.append(0, times)
    cumulative = np.append(0, counts.cumsum())
    index = int(np.searchsorted(cumulative, target_count))
    return float(np.interp(target_count, cumulative[index - 1 : index + 1], times[index - 1 : index + 1]))


def get_max_range(mean_percent: int) -> int:
    """Return the largest range that US 7 CFR 201.55 allows among four replicates of 100 seeds, in points."""
    upper_mean = mean_percent if mean_percent > 50 else 101 - mean_percent  # the table is symmetric
    return next(
        max_range for max_range, min_mean in enumerate(_MIN_MEANS, _MIN_ALLOWED_RANGE) if upper_mean >= min_mean
    )


def check_replicates(dishes: Sequence[GerminationCount]) -> ReplicateAgreement | None:
    """Pool consecutive `dishes` into four replicates of 100 seeds and compare them. Return None if they do not fit."""
    dishes_per_replicate, remainder = divmod(len(dishes), _REPLICATE_COUNT)
    if not dishes_per_replicate or remainder:
        return None
    starts = range(0, len(dishes), dishes_per_replicate)
    replicates = [pool_counts(dishes[start : start + dishes_per_replicate]) for start in starts]
    if any(abs(replicate.seed_count - _SEEDS_PER_REPLICATE) > _SEED_COUNT_TOLERANCE for replicate in replicates):
        return None
    percents = [_round_half_up(100 * replicate.germinated_count / replicate.seed_count) for replicate in replicates]
    mean = _round_half_up(statistics.fmean(percents))
    return ReplicateAgreement(replicates, mean, max(percents) - min(percents), get_max_range(mean))


def _round_half_up(value: float) -> int:
    return math.floor(value + 0.5)


def compute_sorting_gain(
    accepted_sample: GerminationCount, rejected_sample: GerminationCount, accepted_fraction: float | None
) -> SortingGain:
    """Compare a sample of each bin. `accepted_fraction` is the lot's yield, if it is known."""
    accepted = accepted_sample.emergence
    rejected = rejected_sample.emergence
    if accepted is None or rejected is None:
        raise ValueError("accepted_sample and rejected_sample must each have at least one seed")
    point_difference = accepted.fraction - rejected.fraction
    difference = Proportion(  # Newcombe's interval
        point_difference,
        point_difference - math.hypot(accepted.fraction - accepted.low, rejected.high - rejected.fraction),
        point_difference + math.hypot(accepted.high - accepted.fraction, rejected.fraction - rejected.low),
    )
    if accepted_fraction is None:
        return SortingGain(accepted, rejected, difference)
    rejected_fraction = 1 - accepted_fraction
    unsorted = accepted_fraction * accepted.fraction + rejected_fraction * rejected.fraction
    return SortingGain(
        accepted,
        rejected,
        difference,
        unsorted=unsorted,
        gain=Proportion(*(rejected_fraction * value for value in difference)),
        germinable_lost=rejected_fraction * rejected.fraction / unsorted if unsorted else None,
    )
