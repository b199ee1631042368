"""The statistics of a germination test over several days, for each dish and for all dishes together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seedline.models.germination.statistics import (
    GerminationCount,
    GerminationIndices,
    ReplicateAgreement,
    average_indices,
    check_replicates,
    compute_indices,
)
from seedline.models.germination.time_series.tracking import TrackedDish

_UNFINISHED_FRACTION = 0.1  # of the seeds. If this many radicles are new in the last image, the test may not be over.
_MAX_FLAGGED_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class GerminationStatistics:
    """The counts, indices, curve and warnings of one dish, or of all dishes together."""

    count: GerminationCount
    indices: GerminationIndices
    curve: list[tuple[float, float]]  # hours, and the number of seeds germinated by then
    warnings: list[str]


@dataclass(frozen=True, slots=True)
class GerminationResult:
    """The result of a test. `dishes` has the statistics of each of `tracked_dishes`, in the same order."""

    tracked_dishes: Sequence[TrackedDish]
    dishes: list[GerminationStatistics]
    total: GerminationStatistics
    agreement: ReplicateAgreement | None

    @property
    def warnings(self) -> list[str]:
        """The warnings of all dishes."""
        return self.total.warnings


def compute_germination_result(tracked_dishes: Sequence[TrackedDish]) -> GerminationResult:
    """Compute each dish's statistics, their total over the non-empty dishes, and the agreement of the replicates."""
    dishes = list(map(_compute_dish_statistics, tracked_dishes))
    non_empty = [dish for dish in dishes if dish.count.seed_count]
    counts = [dish.count for dish in non_empty]
    all_hours = sorted({hours for dish in non_empty for hours, _ in dish.curve})
    pooled_curve = np.sum([np.interp(all_hours, *np.transpose([(0, 0), *dish.curve])) for dish in non_empty], axis=0)
    total = GerminationStatistics(
        count=GerminationCount(
            "All", sum(count.seed_count for count in counts), sum(count.germinated_count for count in counts)
        ),
        indices=average_indices([dish.indices for dish in non_empty]),
        curve=list(zip(all_hours, pooled_curve, strict=True)) if non_empty else [],
        warnings=[warning for dish in dishes for warning in dish.warnings],
    )
    return GerminationResult(tracked_dishes, dishes, total, check_replicates(counts))


def _compute_dish_statistics(dish: TrackedDish) -> GerminationStatistics:
    hours = [image.hours for image in dish.images]
    new_counts = dish.new_radicle_counts
    has_indices = dish.has_valid_sowing_time and dish.seeds
    return GerminationStatistics(
        count=GerminationCount(dish.name, len(dish.seeds), sum(new_counts)),
        indices=compute_indices([hour / 24 for hour in hours], new_counts) if has_indices else GerminationIndices(),
        curve=list(zip(hours, np.cumsum(new_counts).tolist(), strict=True)),
        warnings=[*dish.warnings, *_generate_warnings(dish)],
    )


def _generate_warnings(dish: TrackedDish) -> Iterator[str]:
    if dish.flagged_count > max(_MAX_FLAGGED_FRACTION * len(dish.tracks), 3):
        yield (
            f"{dish.name} has {dish.flagged_count} seeds flagged for review. "
            "The model may not suit these photographs, or they may show different dishes."
        )
    if not dish.has_valid_sowing_time:
        yield f"{dish.name} has radicles at hour 0, so its time of sowing is unknown. Give --sown or --times."
    elif dish.seeds and (last_count := dish.new_radicle_counts[-1]) >= max(_UNFINISHED_FRACTION * len(dish.seeds), 2):
        yield f"{dish.name} may not have finished: {last_count} radicles are new in its last photograph."
