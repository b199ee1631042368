"""The motion model's predictions and uncertainties, on trajectories with known ends."""

from typing import NamedTuple

import numpy as np
import pytest

from seedline.edge.belt.pipeline.motion_model import MotionModel

SPEED_MM_S = 1000.0  # so that 1 mm along the belt is 1 ms
DISTANCE_MM = 100
EIGHT_OBSERVATIONS_MM = range(5, 53, 6)


class PredictionErrors(NamedTuple):
    """Each array has a row per seed, and columns for across (mm) and along (ms)."""

    errors: np.ndarray
    uncertainties: np.ndarray

    @property
    def rms_error(self):
        return np.sqrt(np.mean(self.errors**2))

    @property
    def covered_fraction(self):
        return np.mean(np.abs(self.errors) < 3.5 * self.uncertainties)


def predict_trajectories(model, spread, length_mm=np.inf, observed_at_mm=EIGHT_OBSERVATIONS_MM, seed_count=300):
    """Predict seeds whose relative velocity has the standard deviation `spread`, and decays over `length_mm`."""
    rng = np.random.default_rng(seed_count)
    decay = np.exp(-1 / length_mm)
    velocities = rng.normal(0, spread, (2 * DISTANCE_MM, seed_count, 2))  # per mm of belt travel
    for step in range(1, len(velocities)):
        velocities[step] = decay * velocities[step - 1] + np.sqrt(1 - decay**2) * velocities[step]
    travel_mm = np.arange(len(velocities))
    histories = []
    expected = []
    for x_mm, along_mm in np.cumsum(velocities + np.array([0, 1]), axis=0).transpose(1, 2, 0):
        histories.append(
            [
                (step / SPEED_MM_S, x_mm[step] + rng.normal(0, 0.01), along_mm[step] + rng.normal(0, 0.01), 0.0)
                for step in observed_at_mm
            ]
        )
        expected.append([np.interp(DISTANCE_MM, along_mm, values) for values in (x_mm, travel_mm)])
    prediction = model.predict_arrivals(histories, SPEED_MM_S, 0, DISTANCE_MM)
    return PredictionErrors(
        np.column_stack([prediction.x_mm, prediction.arrival_s]) * (1, 1e3) - expected,
        np.column_stack([prediction.lateral_uncertainty_mm, prediction.arrival_uncertainty_s]) * (1, 1e3),
    )


def test_seeds_that_lie_still_have_small_uncertainty():
    model = MotionModel()
    assert predict_trajectories(model, 0).rms_error < 0.02
    assert 0 < model.lateral_uncertainty_mm < 0.04
    assert 0 < model.arrival_uncertainty_s < 0.04e-3


@pytest.mark.parametrize("observed_at_mm", [EIGHT_OBSERVATIONS_MM, (5, 25, 45), (15, 45)], ids=len)
def test_steady_drift_and_slip_are_extrapolated(observed_at_mm):
    result = predict_trajectories(MotionModel(), 0.02, observed_at_mm=observed_at_mm)
    assert result.rms_error < 0.25  # the belt's velocity would be 1.1 mm off
    assert result.covered_fraction > 0.98


def test_first_seeds_are_extrapolated_without_learning():
    assert predict_trajectories(MotionModel(), 0.02, seed_count=3).rms_error < 0.15


def test_velocity_that_decays_is_reduced_toward_belt_velocity():
    assert predict_trajectories(MotionModel(), 0.01, 20).rms_error < 0.42  # the last velocity would be 0.53 mm off


@pytest.mark.parametrize(("spread", "length_mm"), [(0.003, 50), (0.01, 30), (0.02, 300), (0.04, 1000)])
def test_uncertainty_covers_errors_without_excess(spread, length_mm):
    result = predict_trajectories(MotionModel(), spread, length_mm)
    assert result.covered_fraction > 0.99
    assert result.uncertainties.mean() < 2 * result.rms_error


def test_irregular_seed_has_larger_uncertainty_than_its_lot():
    model = MotionModel()
    steady = predict_trajectories(model, 0.002)
    irregular = predict_trajectories(model, 0.02, 30, seed_count=1)
    assert irregular.uncertainties.mean() > 5 * steady.uncertainties.mean()


def test_steady_seed_keeps_part_of_uncertainty_of_irregular_lot():
    model = MotionModel()
    predict_trajectories(model, 0.01, 100)
    lot_uncertainty_mm = model.lateral_uncertainty_mm
    steady = predict_trajectories(model, 0, seed_count=5)
    assert 0.4 * lot_uncertainty_mm < steady.uncertainties[:, 0].mean() < lot_uncertainty_mm


def test_seed_observed_once_has_uncertainty_of_other_seeds():
    model = MotionModel()
    assert predict_trajectories(model, 0, observed_at_mm=[45], seed_count=1).uncertainties.max() < 0.12
    predict_trajectories(model, 0.02)
    result = predict_trajectories(model, 0.02, observed_at_mm=[45])
    assert result.uncertainties.mean() == pytest.approx(0.02 * 55, rel=0.3)


def test_uncertainty_recovers_after_irregular_product():
    model = MotionModel()
    predict_trajectories(model, 0.02, 30)
    assert model.lateral_uncertainty_mm > 0.5
    for _ in range(20):
        predict_trajectories(model, 0, seed_count=30)
    assert model.lateral_uncertainty_mm < 0.05


def test_error_of_belt_speed_adds_to_arrival_uncertainty():
    prediction = MotionModel().predict_arrivals([[(1.0, 7.0, 20.0, 0.0)]], SPEED_MM_S, 0.03, 220)
    assert (prediction.x_mm[0], prediction.arrival_s[0]) == pytest.approx((7.0, 1.2))
    assert prediction.arrival_uncertainty_s[0] == pytest.approx(0.006, rel=0.01)


def test_seed_follows_belt_speed_that_changed_during_its_track():
    history = [(0.0, 7.0, 5.0, 0.0), (0.01, 7.0, 13.5, 0.0), (0.02, 7.0, 23.5, 0.0), (0.03, 7.0, 33.5, 0.0)]
    prediction = MotionModel().predict_arrivals([history], SPEED_MM_S, 0, DISTANCE_MM)
    assert prediction.arrival_s[0] == pytest.approx(0.0965, abs=0.001)


def test_displaced_observation_of_split_seed_has_little_weight():
    history = [(step / 100, 7.0, 10.0 * step, 0.0) for step in range(4)] + [(0.04, 7.5, 40.0, 0.5)]
    assert MotionModel().predict_arrivals([history], SPEED_MM_S, 0, DISTANCE_MM).x_mm[0] == pytest.approx(7, abs=0.05)
