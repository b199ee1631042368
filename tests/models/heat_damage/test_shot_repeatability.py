"""The repeatability check on a series of ultrasound shots."""

import numpy as np
import pytest

from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, compute_echo
from seedline.models.heat_damage.shot_averaging import ShotSeries, find_repeatability_problem
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig


@pytest.mark.parametrize("method", [TraceAnalysisConfig(), None], ids=["band-limited", "without a model"])
def test_single_shot_without_echo_invalidates_average(rng, method):
    shots = compute_echo(SimulatedMaizeKernel.from_grade(1, 0), 4e-6 + np.arange(1000) / 1e8) * np.ones((10, 1))
    noise = rng.normal(0, 0.02, shots.shape)
    assert find_repeatability_problem(ShotSeries(shots + noise, 1e8), method) is None
    assert "No echo" in find_repeatability_problem(ShotSeries(noise, 1e8), method)
    shots[4] = 0
    assert "1 of 10 shots" in find_repeatability_problem(ShotSeries(shots + noise, 1e8), method)
