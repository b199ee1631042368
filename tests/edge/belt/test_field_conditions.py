"""End-to-end sorting under the simulator's field conditions, with the demo model and a default profile.

Each lot has about 680 good seeds and 120 off-types. Each bound is about three standard errors from its target rate.
"""

import numpy as np
import pytest
from belt_harness import make_belt_profile, run_simulated_lot

MIN_OFF_TYPE_REMOVAL = 0.94  # for a true rate of 98%
MAX_GOOD_LOSS = 0.065  # for a true rate of 4%
MAX_EXTRA_FRACTION = 0.02  # reported objects that are not seeds, for a true rate of 1%
MATCH_DISTANCE_MM = 3  # between a true seed and a reported one, at the valve bar

LOT = {"seconds": 5, "seeds_per_s": 160, "off_share": 0.15}
BELTS = {"light": (215, 215, 210), "dark": (20, 20, 20), "blue": (150, 80, 30)}
VARYING_LIGHT = {"light_drift": -0.15, "light_drift_period_s": 12, "flicker": 0.02}
WEAR = {"wear": 0.2, "glare": 0.6, "loop_length_mm": 900}
SEED_MOTION = {"slip": 0.01, "lateral_speed": 0.02, "lateral_walk_mm": 0.4, "longitudinal_walk_mm": 0.4}
CONDITIONS = {
    "ideal": {},
    "low-gain": {"brightness": 0.7},
    "high-gain": {"brightness": 1.15},
    "tint": {"tint_bgr": (0.75, 0.9, 1.0)},
    "gamma": {"gamma": 2.2},
    "drift-and-flicker": VARYING_LIGHT,
    **{f"shadow-{name}-belt": {"belt_bgr": bgr, "shadow": 0.3} for name, bgr in BELTS.items()},
    **{f"wear-{name}-belt": {"belt_bgr": bgr} | WEAR for name, bgr in BELTS.items()},
    "bayer": {"bayer": True},
    "seed-motion": SEED_MOTION,
    "all": {"brightness": 0.9, "tint_bgr": (0.85, 0.95, 1.0), "gamma": 1.5, "shadow": 0.25, "bayer": True}
    | VARYING_LIGHT
    | WEAR
    | SEED_MOTION,
}
# Light stains with sharp edges count as objects until they have recurred. Up to these values, that failure is expected.
KNOWN_EXTRA_FRACTION = {"wear-dark-belt": 0.07, "wear-blue-belt": 0.07, "all": 0.04}


@pytest.mark.parametrize("name", CONDITIONS)
def test_bins_meet_the_targets(name):
    profile = make_belt_profile(ejector={"distance_mm": 100}, simulation=LOT | CONDITIONS[name])
    run = run_simulated_lot(profile)
    assert len(run.ground_truth) > 700, "The machine stopped before the end of the lot."
    assert np.mean(run.compute_position_errors_mm() < MATCH_DISTANCE_MM) >= 0.99
    assert measure_accepted_distances_mm(run).max() < MATCH_DISTANCE_MM, "An object that is not a seed was accepted."
    assert run.summary["off_types_ejected"] >= MIN_OFF_TYPE_REMOVAL
    assert run.summary["good_lost"] <= MAX_GOOD_LOSS
    extra_fraction = len(run.verdicts) / len(run.ground_truth) - 1
    assert extra_fraction <= KNOWN_EXTRA_FRACTION.get(name, MAX_EXTRA_FRACTION)
    if extra_fraction > MAX_EXTRA_FRACTION:
        pytest.xfail(f"extra_fraction is {extra_fraction:.1%}.")


def measure_accepted_distances_mm(run):
    """Return the distance from each accepted object to the nearest true seed."""
    accepted = np.array(
        [(verdict.seed.x_mm, verdict.seed.arrival_s) for verdict in run.verdicts if verdict.is_accepted]
    )
    offsets = (accepted[:, None] - run.ground_truth[:, :2]) * (1, run.summary["belt_speed_mm_s"])
    return np.linalg.norm(offsets, axis=2).min(axis=1)
