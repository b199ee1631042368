"""Predicting where and when a seed reaches the valve bar, and how uncertain that prediction is.

On each axis, a seed's velocity differs from the belt's by a random amount that changes along the way (an
Ornstein-Uhlenbeck process), and its position is measured with noise. A hypothesis gives a value to each of the three
parameters: the velocity's correlation length, its spread and the noise. Each track is run through one Kalman filter per
hypothesis, and the predictions are averaged by posterior probability. The posteriors of recent tracks are the prior of
the next one (online expectation maximization), so the model learns how the current product moves.

Velocities are relative to the belt speed, and time is measured in millimeters of belt travel.
"""

import math
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit, jit_inline, jit_no_refcount

Observation = tuple[float, float, float, float]
"""One detection of a seed: `time_s`, `x_mm`, `along_mm`, and the `error_mm` that splitting a blob may have added."""

_CORRELATION_LENGTHS_MM = np.array([25.0, 100.0, 400.0, 1600.0, 50_000.0])
_VELOCITY_SPREADS = 0.0004 * 2.2 ** np.arange(8)  # standard deviations, from 0.04% to 10% of the belt speed
_POSITION_NOISES_MM = np.array([0.007, 0.025, 0.09, 0.3])
# The prior: seeds lie still on the belt or slip slightly and steadily, and are measured to a fraction of a pixel.
_LENGTH_PRIOR = [0.03, 0.06, 0.12, 0.19, 0.6]
_LATERAL_SPREAD_PRIOR = [0.8, 0.17, 0.025, 0.004, 8e-4, 2e-4, 2e-5, 2e-6]
_ALONG_SPREAD_PRIOR = [0.42, 0.33, 0.19, 0.055, 0.004, 8e-4, 1e-4, 1e-5]
_NOISE_PRIOR = [0.5, 0.42, 0.075, 0.005]
_PRIOR_TRACK_COUNT = 2.0  # the prior always has the weight of this many tracks, so no hypothesis is ever excluded
_WINDOW_TRACK_COUNT = 60  # the number of recent tracks from which the model learns
# A rocking seed's acceleration persists, so its error grows faster than the differences between frames imply.
_EXTRAPOLATION_NOISE_FACTOR = 2.0  # of the process noise's variance, beyond the last observation
# A seed of an irregular lot can appear steady by chance, so its uncertainty is raised toward the lot's mean.
_MIN_FRACTION_OF_MEAN_UNCERTAINTY = 0.6
_MAX_UNCERTAINTY_INCREASE = 2.0  # a factor, which keeps a few very uncertain seeds from widening every pulse
# The standard deviation of a change that the view does not show, as a fraction of a seed's predicted drift or slip.
_UNSEEN_CHANGE_FRACTION = 0.1
_UNSEEN_CHANGE_FRACTION_SHORT_TRACK = 0.2  # with two observations, which cannot show that the velocity is steady

# A probability table has a row for each axis. Its columns are the pairs of a length and a spread, and then the noises.
# The noise is independent of the motion, but a product may mix motions, such as lying and rolling seeds.
_PRIOR = np.array(
    [
        [*np.outer(_LENGTH_PRIOR, spread_prior).flat, *_NOISE_PRIOR]
        for spread_prior in (_LATERAL_SPREAD_PRIOR, _ALONG_SPREAD_PRIOR)
    ]
)
_LENGTH_COUNT = len(_CORRELATION_LENGTHS_MM)
_SPREAD_COUNT = len(_VELOCITY_SPREADS)
_NOISE_COUNT = len(_POSITION_NOISES_MM)
_FIRST_NOISE_COLUMN = _LENGTH_COUNT * _SPREAD_COUNT

# A filter bank has one filter for each combination of spread and noise. It is a flat array with its fields at constant
# offsets, so that the loops vectorize. Both axes have the same covariances.
_FILTER_COUNT = _NOISE_COUNT * _SPREAD_COUNT
_VELOCITY_VARIANCES = np.tile(_VELOCITY_SPREADS**2, _NOISE_COUNT)
_NOISE_VARIANCES_MM2 = np.repeat(_POSITION_NOISES_MM**2, _SPREAD_COUNT)
_POSITION, _VELOCITY, _CHI_SQUARE, _AXIS_STRIDE = _FILTER_COUNT * np.arange(4)
_POSITION_VARIANCE, _COVARIANCE, _VELOCITY_VARIANCE, _PRECISION, _BANK_SIZE = _FILTER_COUNT * np.arange(6, 11)


class ArrivalPrediction(NamedTuple):
    """The predictions for several seeds at the valve bar. The uncertainties are standard deviations."""

    x_mm: list[float]
    arrival_s: list[float]
    speed_mm_s: list[float]  # this and `lateral_speed_mm_s` are means from the last observation to the valve bar
    lateral_speed_mm_s: list[float]
    lateral_uncertainty_mm: list[float]
    arrival_uncertainty_s: list[float]


@dataclass(slots=True)
class MotionModel:
    """What the recent tracks have shown about how seeds move relative to the belt."""

    posterior_sums: Array = field(default_factory=lambda: np.zeros(_PRIOR.shape))  # a probability table that decays
    lateral_uncertainty_mm: float = 0.0  # this and `arrival_uncertainty_s` are means over the recent predictions
    arrival_uncertainty_s: float = 0.0
    prediction_count: int = 0  # in those means

    def __post_init__(self) -> None:
        if self.posterior_sums.shape != _PRIOR.shape:
            raise ValueError(f"posterior_sums has shape {self.posterior_sums.shape}, expected {_PRIOR.shape}")

    def predict_arrivals(
        self, histories: list[list[Observation]], belt_speed_mm_s: float, speed_error: float, distance_mm: float
    ) -> ArrivalPrediction:
        """Predict the arrival of each of `histories` at `distance_mm`, and learn from them.

        `speed_error` is the relative standard deviation of `belt_speed_mm_s`. `histories` must not be empty.
        """
        table = _predict_tracks(
            np.fromiter(chain.from_iterable(chain.from_iterable(histories)), float).reshape(-1, 4),
            np.fromiter(map(len, histories), np.int64),
            self.posterior_sums,
            (float(self.lateral_uncertainty_mm), float(self.arrival_uncertainty_s)),
            float(belt_speed_mm_s),
            float(speed_error),
            float(distance_mm),
        )
        prediction = ArrivalPrediction(*table.tolist())
        self.prediction_count = min(self.prediction_count, _WINDOW_TRACK_COUNT) + len(histories)
        lateral_excess_mm = sum(prediction.lateral_uncertainty_mm) - len(histories) * self.lateral_uncertainty_mm
        arrival_excess_s = sum(prediction.arrival_uncertainty_s) - len(histories) * self.arrival_uncertainty_s
        self.lateral_uncertainty_mm += lateral_excess_mm / self.prediction_count
        self.arrival_uncertainty_s += arrival_excess_s / self.prediction_count
        return prediction


@jit
def _predict_tracks(
    observations: Array,
    observation_counts: Array,
    posterior_sums: Array,
    mean_uncertainties: tuple[float, float],
    belt_speed_mm_s: float,
    speed_error: float,
    distance_mm: float,
) -> Array:
    """Return the fields of `ArrivalPrediction` as rows, and add each track's posterior to `posterior_sums`."""
    table = np.empty((6, len(observation_counts)))
    banks = np.empty((_LENGTH_COUNT, _BANK_SIZE))
    likelihoods = np.empty(_FILTER_COUNT)
    posterior = np.empty(_PRIOR.shape)
    end = 0
    for track in range(len(observation_counts)):
        history = observations[end : end + observation_counts[track]]
        end += len(history)
        remaining_mm = distance_mm - history[-1, 2]
        horizon_mm = max(abs(remaining_mm), 1.0)
        _filter_history(banks, history, belt_speed_mm_s, horizon_mm)
        drift_mm, lateral_variance_mm2 = _combine_hypotheses(banks, 0, posterior_sums, likelihoods, posterior)
        slip_mm, along_variance_mm2 = _combine_hypotheses(banks, 1, posterior_sums, likelihoods, posterior)
        _learn_posterior(posterior_sums, posterior, len(history))
        change_fraction = _UNSEEN_CHANGE_FRACTION if len(history) > 2 else _UNSEEN_CHANGE_FRACTION_SHORT_TRACK
        lateral_variance_mm2 += (change_fraction * drift_mm) ** 2
        along_variance_mm2 += (change_fraction * slip_mm) ** 2 + (speed_error * horizon_mm) ** 2
        speed_mm_s = belt_speed_mm_s * max(1 + slip_mm / horizon_mm, 0.5)
        lateral_speed_mm_s = belt_speed_mm_s * drift_mm / horizon_mm
        remaining_s = remaining_mm / speed_mm_s
        table[0, track] = history[-1, 1] + lateral_speed_mm_s * remaining_s
        table[1, track] = history[-1, 0] + remaining_s
        table[2, track] = speed_mm_s
        table[3, track] = lateral_speed_mm_s
        table[4, track] = _raise_toward_mean(math.sqrt(lateral_variance_mm2), mean_uncertainties[0])
        table[5, track] = _raise_toward_mean(math.sqrt(along_variance_mm2) / speed_mm_s, mean_uncertainties[1])
    return table


@jit_inline
def _raise_toward_mean(uncertainty: float, mean_uncertainty: float) -> float:
    raised = max(uncertainty, _MIN_FRACTION_OF_MEAN_UNCERTAINTY * mean_uncertainty)
    return min(raised, _MAX_UNCERTAINTY_INCREASE * uncertainty)


@jit_no_refcount
def _filter_history(banks: Array, history: Array, belt_speed_mm_s: float, horizon_mm: float) -> None:
    """Run every filter of `banks` over `history`, and then `horizon_mm` further.

    Positions are relative to the point of the belt at which the seed was last observed.
    """
    last = len(history) - 1
    for step in range(len(history)):
        across_mm = history[step, 1] - history[last, 1]
        along_mm = history[step, 2] - history[last, 2] + belt_speed_mm_s * (history[last, 0] - history[step, 0])
        error_mm2 = history[step, 3] ** 2
        travel_mm = belt_speed_mm_s * (history[step + 1, 0] - history[step, 0]) if step < last else horizon_mm
        noise_factor = 1.0 if step < last else _EXTRAPOLATION_NOISE_FACTOR
        for length in range(_LENGTH_COUNT):
            if step:
                _correct_filters(banks[length], (across_mm, along_mm), error_mm2)
            else:
                _initialize_filters(banks[length], (across_mm, along_mm), error_mm2)
            _advance_filters(banks[length], travel_mm, _CORRELATION_LENGTHS_MM[length], noise_factor)


@jit_no_refcount
def _initialize_filters(bank: Array, position_mm: tuple[float, float], error_mm2: float) -> None:
    for index in range(_FILTER_COUNT):
        for axis in range(2):
            state = axis * _AXIS_STRIDE + index
            bank[_POSITION + state] = position_mm[axis]
            bank[_VELOCITY + state] = 0.0
            bank[_CHI_SQUARE + state] = 0.0
        bank[_POSITION_VARIANCE + index] = _NOISE_VARIANCES_MM2[index] + error_mm2
        bank[_COVARIANCE + index] = 0.0
        bank[_VELOCITY_VARIANCE + index] = _VELOCITY_VARIANCES[index]
        bank[_PRECISION + index] = 1.0


@jit_no_refcount
def _advance_filters(bank: Array, travel_mm: float, correlation_length_mm: float, noise_factor: float) -> None:
    """Apply the Kalman filter's prediction step, with the position's process noise scaled by `noise_factor`."""
    ratio = travel_mm / correlation_length_mm
    loss = -math.expm1(-ratio)  # the fraction of a velocity that decays
    reach_mm = correlation_length_mm * loss  # the displacement per unit of velocity
    position_noise_mm2 = noise_factor * correlation_length_mm**2 * max(2 * (ratio - loss) - loss**2, 0.0)
    for index in range(_FILTER_COUNT):
        for axis in range(2):
            state = axis * _AXIS_STRIDE + index
            bank[_POSITION + state] += reach_mm * bank[_VELOCITY + state]
            bank[_VELOCITY + state] *= 1 - loss
        stationary_variance = _VELOCITY_VARIANCES[index]
        velocity_variance = bank[_VELOCITY_VARIANCE + index]
        covariance = bank[_COVARIANCE + index] + reach_mm * velocity_variance
        bank[_POSITION_VARIANCE + index] += (
            reach_mm * (bank[_COVARIANCE + index] + covariance) + stationary_variance * position_noise_mm2
        )
        bank[_COVARIANCE + index] = (1 - loss) * covariance + stationary_variance * reach_mm * loss
        bank[_VELOCITY_VARIANCE + index] += loss * (2 - loss) * (stationary_variance - velocity_variance)


@jit_no_refcount
def _correct_filters(bank: Array, position_mm: tuple[float, float], error_mm2: float) -> None:
    """Apply the Kalman filter's update step, and accumulate the two factors of the likelihood."""
    for index in range(_FILTER_COUNT):
        noise_mm2 = _NOISE_VARIANCES_MM2[index] + error_mm2
        precision = 1 / (bank[_POSITION_VARIANCE + index] + noise_mm2)
        position_gain = bank[_POSITION_VARIANCE + index] * precision
        velocity_gain = bank[_COVARIANCE + index] * precision
        for axis in range(2):
            state = axis * _AXIS_STRIDE + index
            innovation_mm = position_mm[axis] - bank[_POSITION + state]
            bank[_POSITION + state] += position_gain * innovation_mm
            bank[_VELOCITY + state] += velocity_gain * innovation_mm
            bank[_CHI_SQUARE + state] += innovation_mm**2 * precision
        bank[_VELOCITY_VARIANCE + index] -= velocity_gain * bank[_COVARIANCE + index]
        bank[_POSITION_VARIANCE + index] = position_gain * noise_mm2
        bank[_COVARIANCE + index] = velocity_gain * noise_mm2
        bank[_PRECISION + index] *= precision


@jit_no_refcount
def _combine_hypotheses(
    banks: Array, axis: int, posterior_sums: Array, likelihoods: Array, posterior: Array
) -> tuple[float, float]:
    """Fill in the row `axis` of `posterior`, and return the mean and the variance of the predicted position.

    `likelihoods` is a scratch buffer.
    """
    sums = posterior_sums[axis]
    prior = _PRIOR[axis]
    weights = posterior[axis]
    weights[:] = 0.0
    total = 0.0
    first_moment = 0.0
    second_moment = 0.0
    for length in range(_LENGTH_COUNT):
        bank = banks[length]
        states = bank[axis * _AXIS_STRIDE :]
        for index in range(_FILTER_COUNT):
            # (1 + x / 64) ** -64 approximates exp(-x). It vectorizes, and with x limited it does not underflow.
            density = (1 / (1 + min(states[_CHI_SQUARE + index] / 128, 100.0))) ** 64
            likelihoods[index] = density * math.sqrt(bank[_PRECISION + index])
        for noise in range(_NOISE_COUNT):
            noise_column = _FIRST_NOISE_COLUMN + noise
            noise_prior = sums[noise_column] + _PRIOR_TRACK_COUNT * prior[noise_column]
            noise_total = 0.0
            for spread in range(_SPREAD_COUNT):
                column = length * _SPREAD_COUNT + spread
                index = noise * _SPREAD_COUNT + spread
                weight = noise_prior * (sums[column] + _PRIOR_TRACK_COUNT * prior[column]) * likelihoods[index]
                weights[column] += weight
                noise_total += weight
                first_moment += weight * states[_POSITION + index]
                second_moment += weight * (states[_POSITION + index] ** 2 + bank[_POSITION_VARIANCE + index])
            weights[noise_column] += noise_total
            total += noise_total
    for column in range(len(weights)):
        weights[column] /= total
    mean_mm = first_moment / total
    return mean_mm, max(second_moment / total - mean_mm**2, 0.0)


@jit_no_refcount
def _learn_posterior(posterior_sums: Array, posterior: Array, observation_count: int) -> None:
    """Add a track's `posterior` to `posterior_sums`, for the parameters that its observations can determine.

    Two observations measure a velocity. Only a third separates it from noise.
    """
    if observation_count < 2:
        return
    for axis in range(2):
        for column in range(posterior.shape[1] if observation_count > 2 else _FIRST_NOISE_COLUMN):
            posterior_sums[axis, column] *= 1 - 1 / _WINDOW_TRACK_COUNT
            posterior_sums[axis, column] += posterior[axis, column]
