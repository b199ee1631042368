"""EEMD of a simulated trace against PyEMD's, with the same trial count and noise, each on one core."""

import numpy as np
from PyEMD import EEMD  # type: ignore[import-untyped]

from benchmarks.comparison import SpeedComparison, compare_speed, make_timer
from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, simulate_averaged_trace
from seedline.models.heat_damage.eemd import decompose_signal
from seedline.models.heat_damage.options import EEMD_NOISE_RATIO, EEMD_TRIAL_COUNT


def run_comparisons(round_count: int) -> list[SpeedComparison]:
    """Compare the time per trace."""
    volts = simulate_averaged_trace(SimulatedMaizeKernel.from_grade(0, 0), np.random.default_rng(0))
    peer = EEMD(EEMD_TRIAL_COUNT, EEMD_NOISE_RATIO * volts.std() / np.ptp(volts), parallel=False)
    time_seedline = make_timer(lambda: decompose_signal(volts, EEMD_TRIAL_COUNT, EEMD_NOISE_RATIO, 0), call_count=5)
    task = f"EEMD of {len(volts):,} points in {EEMD_TRIAL_COUNT} trials"
    return [compare_speed(task, "PyEMD", time_seedline, make_timer(lambda: peer.eemd(volts)), round_count)]
