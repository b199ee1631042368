import math

from hypothesis import given
from hypothesis import strategies as st

from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule


def merge_pulses(pulses):
    schedule = PulseSchedule()
    for pulse in pulses:
        schedule.add_pulse(pulse)
    return schedule.pop_ended_pulses(math.inf)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(1, 6)), max_size=20))
def test_merging_pulses_preserves_covered_time(spans):
    merged = merge_pulses(Pulse(valve, start, start + length) for valve, start, length in spans)
    covered = {(valve, time) for valve, start, length in spans for time in range(start, start + length)}
    assert sorted((valve, time) for valve, start, end in merged for time in range(start, end)) == sorted(covered)


@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(1, 20)), max_size=30), st.integers(0, 100), st.integers(0, 99)
)
def test_open_time_equals_union_of_pulses(pulses, start, length):
    schedule = PulseSchedule()
    for open_s, duration_s in pulses:
        schedule.add_pulse(Pulse(0, open_s, open_s + duration_s))
    covered = {time_s for open_s, duration_s in pulses for time_s in range(open_s, open_s + duration_s)}
    assert schedule.compute_open_time_s(0, start, start + length) == len(covered & set(range(start, start + length)))
