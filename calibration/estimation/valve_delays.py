"""Bayesian estimation of each valve's delay, from a chute sensor that reports whether each seed was ejected.

Each pulse starts at the current estimate of its valve's window edge, where its result is most informative.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from seedline.calibration.estimation.ejection_trial import TrialPulse, run_ejection_trial
from seedline.calibration.estimation.ejection_window import (
    WindowAxis,
    WindowEstimator,
    compute_hit_half_widths,
    compute_hit_probability,
)
from seedline.edge.belt.pipeline.verdicts import TrackedSeed

_MAX_TRIALS_PER_VALVE = 25
_MIN_TRIALS_PER_VALVE = 3  # for an estimate to be reported
# Half of the seeds follow another too closely for the sensor to separate them. Once the busy lanes have had all
# of their trials, the rest of the sample serves the outer lanes, which receive few seeds.
_SEEDS_PER_LANE = 130
_SENSOR_LATENCY_S = 0.04  # from the sensor to this process, through a poll of the line I/O
_LAPSE_RATE = 0.03  # the fraction of sensor results that are wrong for unrelated reasons


@dataclass(slots=True)
class _PendingTrial:
    """A pulse whose result the chute sensor has not yet reported."""

    lane: int
    start_offset_s: float  # relative to the window's start
    pulse: TrialPulse
    arrival_s: float
    count_before: int | None = None


def estimate_valve_delays(estimator: WindowEstimator, travel_s: float, lane_count: int) -> dict[int, float]:
    """Return each measured lane's delay in seconds, relative to the mean of all lanes.

    The time window of `estimator` is shifted to that mean. `travel_s` is the longest time from a valve to the sensor.
    """
    machine = estimator.machine
    window = estimator.windows[WindowAxis.TIME]
    valves = estimator.machine.profile.ejector
    prior_std_s = max(0.7e-3, valves.response_ms / 1e3 / 5)
    offset_grid_s = np.linspace(-4 * prior_std_s, 4 * prior_std_s, 401)
    log_posteriors = dict.fromkeys(valves.nozzles, -0.5 * (offset_grid_s / prior_std_s) ** 2)  # a Gaussian prior
    min_spacing_s = travel_s + _SENSOR_LATENCY_S + 1 / machine.profile.camera.fps
    pending: deque[_PendingTrial] = deque()
    trial_counts = Counter[int]()
    last_arrival_s = -math.inf

    def compute_posterior_mean_s(lane: int) -> float:
        return float(np.average(offset_grid_s, weights=np.exp(log_posteriors[lane] - log_posteriors[lane].max())))

    def plan_pulse(seed: TrackedSeed) -> TrialPulse | None:
        nonlocal last_arrival_s
        lane = int((seed.x_mm + estimator.windows[WindowAxis.ACROSS].midpoint) // valves.pitch_mm)
        arrival_s = seed.arrival_s + window.midpoint
        if (
            lane not in log_posteriors
            or trial_counts[lane] >= _MAX_TRIALS_PER_VALVE
            or arrival_s < last_arrival_s + min_spacing_s
        ):
            return None
        start_offset_s = compute_posterior_mean_s(lane)
        last_arrival_s = arrival_s
        open_s = (
            estimator.compute_command_time_s(seed)
            + compute_hit_half_widths(seed)[WindowAxis.TIME]
            + window.start
            + start_offset_s
        )
        pulse = TrialPulse(range(lane, lane + 1), open_s, open_s + estimator.pulse_s + 4 * prior_std_s)
        pending.append(_PendingTrial(lane, start_offset_s, pulse, arrival_s))
        return pulse

    def update_posteriors() -> None:
        now_s = machine.clock.get_time_s()
        if pending and now_s >= pending[0].arrival_s + min_spacing_s - 1 / machine.profile.camera.fps:
            trial = pending.popleft()
            output = valves.nozzles[trial.lane].output
            was_late = any(
                missed.valve == output and abs(missed.open_s - trial.pulse.open_s) < min_spacing_s / 2
                for missed in machine.missed_pulses
            )
            if trial.count_before is not None and not was_late:
                hit_probability = _LAPSE_RATE + (1 - 2 * _LAPSE_RATE) * compute_hit_probability(
                    (offset_grid_s - trial.start_offset_s) / estimator.edge_std_s
                )
                likelihood = hit_probability if machine.chute_count > trial.count_before else 1 - hit_probability
                log_posteriors[trial.lane] = log_posteriors[trial.lane] + np.log(likelihood)
                trial_counts[trial.lane] += 1
        if pending and now_s <= pending[0].arrival_s:
            pending[0].count_before = machine.chute_count

    seed_count = 100 * math.ceil(lane_count * _SEEDS_PER_LANE / 100)
    run_ejection_trial(
        machine,
        seed_count,
        estimator.speed_mm_s,
        estimator.lead_s + 4 * prior_std_s,
        plan_pulse,
        on_frame=update_posteriors,
    )
    offsets_s = {
        lane: compute_posterior_mean_s(lane) for lane, count in trial_counts.items() if count >= _MIN_TRIALS_PER_VALVE
    }
    mean_s = sum(start_offset_s * trial_counts[lane] for lane, start_offset_s in offsets_s.items()) / max(
        trial_counts.total(), 1
    )
    estimator.windows[WindowAxis.TIME] = window.shift_by(mean_s)
    return {lane: mean_s - start_offset_s for lane, start_offset_s in sorted(offsets_s.items())}
