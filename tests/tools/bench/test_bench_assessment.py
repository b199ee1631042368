"""The verdict of a belt benchmark."""

from dataclasses import fields, replace

import pytest

from seedline.tools.bench.assessment import build_verdict
from seedline.tools.bench.results import BeltMeasurement, LayoutLimits, LineUtilization, RateSearch

LOW_UTILIZATION = LineUtilization(cpu_fraction=0.5, valve_duty=0, exceeds_max_duty=False)
PASSING_BELT = replace(
    BeltMeasurement(**{field.name: None for field in fields(BeltMeasurement)}),
    speed_mm_s=800,
    distance_mm=90,
    missed_deadline_count=0,
    utilization=LOW_UTILIZATION,
    rate_searches=[],
    limits=LayoutLimits(rejection_reason=None, max_speed_mm_s=900, rejected_speed=None, min_distance_mm=70, stall_ms=0),
)


@pytest.mark.parametrize(
    ("changes", "expected_headline"),
    [
        ({}, "This device can run this line."),
        (
            {"utilization": replace(LOW_UTILIZATION, cpu_fraction=0.9)},
            "This device has too little time to spare for this line.",
        ),
        ({"utilization": replace(LOW_UTILIZATION, exceeds_max_duty=True)}, "The valves cannot keep up with this line."),
        ({"missed_deadline_count": 2, "late_pulse_count": 0}, "This device missed 2 deadlines."),
    ],
)
def test_headline_names_the_failed_condition(changes, expected_headline):
    assert build_verdict(replace(PASSING_BELT, **changes))[0] == expected_headline


@pytest.mark.parametrize(("max_seeds_per_s", "expects_warning"), [(2400, True), (3300, False)])
def test_verdict_warns_when_trials_stay_below_configured_rate(max_seeds_per_s, expects_warning):
    search = RateSearch(
        speed_mm_s=800, trial_s=3, seeds_per_s=max_seeds_per_s, valve_duty=0, limited_by="computer", trials=[]
    )
    verdict = build_verdict(replace(PASSING_BELT, realtime_seeds_per_s=3000, rate_searches=[search]))
    assert any("margin is small" in sentence for sentence in verdict) == expects_warning
