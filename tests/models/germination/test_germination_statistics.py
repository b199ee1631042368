"""Germination indices and the tolerance of replicates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.germination.statistics import (
    GerminationCount,
    GerminationIndices,
    check_replicates,
    compute_indices,
    get_max_range,
)


def test_indices_match_germinationmetrics_reference_values():
    indices = compute_indices(range(1, 15), [0, 0, 0, 0, 4, 17, 10, 7, 1, 0, 1, 0, 0, 0])
    assert (indices.mean_time_days, indices.t50_days, indices.t50_farooq_days) == pytest.approx(
        (6.7, 5.970588, 5.941176)
    )
    assert (indices.speed_per_day, indices.synchrony, indices.uncertainty_bits) == pytest.approx(
        (6.138925, 0.2666667, 2.062987)
    )


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12))
def test_indices_are_within_their_bounds(new_counts):
    indices = compute_indices(range(1, len(new_counts) + 1), new_counts)
    if not sum(new_counts):
        assert indices == GerminationIndices(speed_per_day=0)
        return
    days = np.flatnonzero(new_counts) + 1
    assert days[0] - 1 < indices.t50_farooq_days <= indices.t50_days <= days[-1]
    assert days[0] <= indices.mean_time_days <= days[-1]
    assert indices.synchrony is None or 0 <= indices.synchrony <= 1


def test_max_range_matches_tolerance_table():
    table = {100: 5, 99: 5, 95: 9, 94: 10, 93: 10, 92: 11, 86: 14, 84: 14, 83: 15, 77: 17, 73: 17, 72: 18, 66: 19}
    table |= {56: 19, 55: 20, 51: 20, 50: 20, 46: 20, 45: 19, 2: 5, 0: 5}
    assert {mean: get_max_range(mean) for mean in table} == table


def test_dishes_are_pooled_into_four_replicates_of_100():
    def check_counts(*germinated, seed_count=50):
        return check_replicates(
            [GerminationCount(str(name), seed_count, count) for name, count in enumerate(germinated)]
        )

    assert check_counts(48, 48, 42, 42, 45, 45, 45, 45).is_within_tolerance  # a range of 12 at a mean of 90
    assert not check_counts(48, 49, 42, 42, 45, 45, 45, 45).is_within_tolerance
    assert check_counts(48, 48, 42, 42) is None
    assert check_counts(90, 91, 92, seed_count=100) is None
