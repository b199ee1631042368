import dataclasses
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.edge.belt.pipeline.pulse_planner import PulsePlanner
from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.settings.devices import TimedEjectorSettings, ValveSettings
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.decision import VerdictReason


def make_planner(jitter_s=0.0, **settings):
    return PulsePlanner(
        ValveSettings(valves=8, pitch_mm=4, distance_mm=100, **settings),
        jitter_s,
        PulseSchedule(settings.get("min_gap_ms", 0.5) / 1e3),
    )


def make_seed(x_mm, arrival_s, reject_reason=None, half_mm=2.0):
    return TrackedSeed(x_mm, arrival_s, 2000, 0, 10, -half_mm, half_mm, -half_mm, half_mm, 6, 3, False, reject_reason)


def merge_pulses(pulses):
    schedule = PulseSchedule()
    for pulse in pulses:
        schedule.add_pulse(pulse)
    return schedule.pop_ended_pulses(math.inf)


def test_pulse_is_centered_on_seed_arrival():
    (pulse,) = make_planner(response_ms=3).plan_seed_pulses(make_seed(10, 1.0))
    assert pulse == pytest.approx((2, 0.996, 0.998))


def test_seed_on_lane_boundary_fires_both_valves():
    assert [pulse.valve for pulse in make_planner().plan_seed_pulses(make_seed(8.05, 1.0))] == [1, 2]


def test_pulse_respects_minimum_length_and_is_widened_by_jitter():
    (pulse,) = make_planner(0.001, pulse_ms=1, min_pulse_ms=4).plan_seed_pulses(make_seed(10, 1.0))
    assert pulse.close_s - pulse.open_s == pytest.approx(0.005)


def test_clump_pulses_cover_its_bounding_box():
    pulses = make_planner(response_ms=0).plan_seed_pulses(make_seed(10, 1.0, VerdictReason.CLUMP, half_mm=5))
    assert [pulse.valve for pulse in pulses] == [1, 2, 3]
    assert pulses[0][1:] == pytest.approx((0.9975, 1.0025))


@given(st.lists(st.floats(1, 1.03), min_size=1, max_size=25))
def test_pulses_on_one_valve_merge_or_keep_minimum_gap(arrivals_s):
    planner = make_planner(min_gap_ms=1.5, response_ms=0)
    merged = merge_pulses(
        pulse for arrival_s in arrivals_s for pulse in planner.plan_seed_pulses(make_seed(10, arrival_s))
    )
    assert all(later.open_s - earlier.close_s > 0.0015 for earlier, later in itertools.pairwise(merged))
    assert all(any(p.open_s < arrival_s < p.close_s for p in merged) for arrival_s in arrivals_s)


@given(st.floats(0.05, 0.5), st.floats(0.001, 0.003))
def test_valve_keeps_firing_within_duty_limit_under_overload(max_duty, interval_s):
    planner = make_planner(max_duty=max_duty)
    schedule = PulseSchedule()
    for number in range(int(2.5 / interval_s)):
        for pulse in planner.plan_seed_pulses(make_seed(10, number * interval_s)):
            schedule.add_pulse(pulse)
    duties = [schedule.compute_open_time_s(2, tenth / 10, tenth / 10 + 1) for tenth in range(15)]
    assert 0.4 * max_duty < min(duties) <= max(duties) <= max_duty + 1e-6


def test_pulse_is_not_planned_beyond_controller_max_on_time():
    settings = TimedEjectorSettings(driver="modbus-timed", valves=8, pitch_mm=4, distance_mm=100, pulse_ms=200)
    planner = PulsePlanner(settings, 0.0, PulseSchedule())
    assert [bool(planner.plan_seed_pulses(make_seed(10, arrival_s))) for arrival_s in (1.0, 1.04, 1.1, 1.5)] == [
        True,
        True,
        False,
        True,
    ]


def test_pulse_uses_wired_output_and_lane_delay():
    (pulse,) = make_planner(response_ms=3, wired_to={2: 5, 5: 2}, delays_ms=[0, 0, 1, 0, 0, 0, 0, 0]).plan_seed_pulses(
        make_seed(10, 1.0)
    )
    assert pulse == pytest.approx((5, 0.995, 0.997))


def make_uncertain_seed(x_mm, lateral_mm=0.0, arrival_ms=0.0):
    seed = make_seed(x_mm, 1.0)
    return dataclasses.replace(seed, lateral_uncertainty_mm=lateral_mm, arrival_uncertainty_s=arrival_ms / 1e3)


@pytest.mark.parametrize(("arrival_ms", "expected_ms"), [(0.1, 2.0), (0.4, 3.8), (1.0, 8.0)])
def test_pulse_length_follows_arrival_uncertainty(arrival_ms, expected_ms):
    (pulse,) = make_planner(response_ms=0).plan_seed_pulses(make_uncertain_seed(10, arrival_ms=arrival_ms))
    assert pulse[1:] == pytest.approx((1 - expected_ms / 2e3, 1 + expected_ms / 2e3))


@pytest.mark.parametrize(
    ("lateral_mm", "expected_valves"), [(0.1, [3]), (0.4, [2, 3]), (1.0, [2, 3, 4]), (50.0, [1, 2, 3, 4])]
)
def test_valves_follow_lateral_uncertainty_up_to_seed_length(lateral_mm, expected_valves):
    pulses = make_planner().plan_seed_pulses(make_uncertain_seed(13, lateral_mm))
    assert [pulse.valve for pulse in pulses] == expected_valves


def test_pulse_is_not_widened_beyond_duty_limit():
    (pulse,) = make_planner(max_duty=0.005, response_ms=0).plan_seed_pulses(make_uncertain_seed(10, arrival_ms=1))
    assert pulse == pytest.approx((2, 0.999, 1.001))


@pytest.mark.parametrize("sign", [-1, 1])
def test_pulse_is_shifted_away_from_accepted_neighbor(sign):
    neighbor = make_seed(10, 1 + sign * 0.0012)
    (pulse,) = make_planner(response_ms=0).plan_seed_pulses(make_seed(10, 1.0), [neighbor])
    assert pulse[1:] == pytest.approx((0.999 - sign * 0.0005, 1.001 - sign * 0.0005))


def test_pulse_of_uncertain_seed_is_not_shifted():
    seed = make_uncertain_seed(10, arrival_ms=0.2)
    (pulse,) = make_planner(response_ms=0).plan_seed_pulses(seed, [make_seed(10, 1.0015)])
    assert (pulse.open_s + pulse.close_s) / 2 == pytest.approx(1.0)


@pytest.mark.parametrize(("x_mm", "expected_valves"), [(8.6, [2]), (8.3, [1, 2]), (8.05, [1, 2])])
def test_only_unlikely_lane_is_omitted_for_accepted_neighbor(x_mm, expected_valves):
    seed = make_uncertain_seed(x_mm, lateral_mm=0.2)
    assert [pulse.valve for pulse in make_planner().plan_seed_pulses(seed)] == [1, 2]
    assert [pulse.valve for pulse in make_planner().plan_seed_pulses(seed, [make_seed(5, 1.0)])] == expected_valves
