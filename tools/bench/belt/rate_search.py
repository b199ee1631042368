"""The search for the highest seed rate at which no deadline is missed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from seedline.tools.bench.results import RateSearch, RateTrial

# The rest of the frame period is reserved for records, supervision, real seeds and recovery after a stall.
MAX_UTILIZATION = 0.75
ATTEMPT_COUNT = 2  # a single stall of the system is no evidence against a rate or a layout
_CONVERGENCE_RATIO = 1.1
_MAX_RATE_COUNT = 10
_BACKOFF_FACTOR = 3  # divides the rate until a trial passes


def search_max_rate(
    run_trial: Callable[[float], RateTrial], max_seeds_per_s: float, *, speed_mm_s: float, trial_s: float
) -> RateSearch:
    """Bisect geometrically for the highest rate up to `max_seeds_per_s` at which `run_trial` passes.

    `speed_mm_s` and `trial_s` are the conditions of the trials, and are only copied to the result.
    """
    trials: list[RateTrial] = []

    def try_rate(seeds_per_s: float) -> bool:
        for _ in range(ATTEMPT_COUNT):
            trial = run_trial(seeds_per_s)
            utilization = trial.utilization
            is_overloaded = (
                utilization.cpu_fraction > MAX_UTILIZATION or utilization.exceeds_max_duty or trial.rejection_reason
            )
            trials.append(replace(trial, passed=not (is_overloaded or trial.missed_deadline_count)))
            if is_overloaded or not trial.missed_deadline_count:
                break
        return trials[-1].passed

    low = 0.0
    high = math.inf
    rate = max_seeds_per_s
    for _ in range(_MAX_RATE_COUNT):
        if try_rate(rate):
            low = rate
        else:
            high = rate
        if low == max_seeds_per_s or high <= _CONVERGENCE_RATIO * low:
            break
        rate = math.sqrt(low * high) if low else high / _BACKOFF_FACTOR

    best = max((trial for trial in trials if trial.passed), key=lambda trial: trial.seeds_per_s, default=None)
    limited_by: Literal["belt", "computer", "valves"] = "belt"
    if low != max_seeds_per_s:
        last_failure = next(trial for trial in reversed(trials) if not trial.passed)
        limited_by = "valves" if last_failure.utilization.exceeds_max_duty else "computer"
    return RateSearch(
        speed_mm_s=speed_mm_s,
        trial_s=trial_s,
        seeds_per_s=best.seeds_per_s if best else 0,
        valve_duty=best.utilization.valve_duty if best else 0,
        limited_by=limited_by,
        trials=trials,
    )
