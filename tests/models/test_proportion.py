import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from seedline.models.statistics import estimate_proportion


@given(st.integers(0, 500), st.integers(1, 500))
def test_interval_matches_scipy_wilson_interval(count, total):
    count = min(count, total)
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert estimate_proportion(count, total)[1:] == pytest.approx(expected, abs=1e-6)
