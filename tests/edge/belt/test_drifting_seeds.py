"""Sorting simulated seeds that drift and slip."""

import numpy as np
from belt_harness import make_belt_profile, run_simulated_lot

IRREGULAR_MOTION = {"slip": 0.02, "lateral_speed": 0.025, "lateral_walk_mm": 0.8, "longitudinal_walk_mm": 0.8}


def sort_lot(**simulation):
    profile = make_belt_profile(
        camera={"fps": 90},
        ejector={"distance_mm": 90},
        simulation={"seeds_per_s": 70, "seconds": 2.5, "off_share": 0.4} | simulation,
    )
    return run_simulated_lot(profile)


def compute_air_ms_per_reject(run):
    reject_count = sum(not verdict.is_accepted for verdict in run.verdicts)
    return 1e3 * sum(pulse.close_s - pulse.open_s for pulse in run.pulses) / reject_count


def test_drifting_seeds_are_counted_once_and_hit_at_their_centers():
    run = sort_lot(**IRREGULAR_MOTION)
    assert abs(len(run.verdicts) - len(run.ground_truth)) <= 2
    assert np.percentile(run.compute_position_errors_mm(), 95) < 1.2  # the belt's velocity would be 4 mm off
    is_hit = [
        any(
            pulse.valve == x_mm // 4 and pulse.open_s + 0.0003 < arrival_s - 0.001 < pulse.close_s - 0.0003
            for pulse in run.pulses
        )
        for x_mm, arrival_s, is_good in run.ground_truth
        if not is_good
    ]
    assert len(is_hit) > 40
    assert np.mean(is_hit) > 0.93


def test_steady_seeds_use_little_more_air_than_one_pulse():
    assert compute_air_ms_per_reject(sort_lot()) < 2.5
