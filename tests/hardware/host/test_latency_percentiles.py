import math

from hypothesis import given
from hypothesis import strategies as st

from seedline.hardware.host.latency import LatencyHistogram


@given(st.lists(st.floats(1e-5, 10), min_size=1), st.integers(1, 100))
def test_percentile_is_upper_bound_within_one_percent(values, percent):
    histogram = LatencyHistogram()
    for value in values:
        histogram.add_sample(value)
    exact = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    assert exact * 0.999999 <= histogram.compute_percentile_s(percent) <= exact * 1.010001
