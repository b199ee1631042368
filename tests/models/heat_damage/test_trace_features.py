"""EEMD and the eleven features, against closed forms and PyEMD."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import hilbert

from seedline.models.heat_damage.eemd import compute_analytic_signal, decompose_signal, generate_ensemble_noise
from seedline.models.heat_damage.trace_features import (
    TraceAnalysisConfig,
    analyze_trace,
    compute_frequency_features,
    compute_time_features,
)

RATE_HZ = 1e8
TIMES_S = np.arange(1000) / RATE_HZ


def generate_tone(hz, volts=1.0, phase=0.3):
    return volts * np.sin(2 * np.pi * hz * TIMES_S + phase)


@pytest.mark.parametrize("hz", [1.5e6, 2e6, 4e6])
def test_denoised_tone_features_match_closed_forms(hz):
    features = analyze_trace(generate_tone(hz, 0.5) + 3, RATE_HZ, TraceAnalysisConfig()).features
    assert features[:7] == pytest.approx((1, 0.5 / 2**0.5, 2**0.5, math.pi / 2, hz, hz**2, 1 / hz), rel=0.015, abs=0)
    assert features.frequency_std_hz < 1e-3 * hz
    energy = 0.5**2 / 2 * 1e-5
    assert features[8:10] == pytest.approx((energy, 0) if hz > 3e6 else (0, energy), abs=0.02 * energy)
    assert features.envelope_mean_v == pytest.approx(0.5, rel=0.01)


def test_frequency_features_are_weighted_by_amplitude():
    volts = generate_tone(1e6, 3) + generate_tone(8e6, 1)
    slow = 1e6
    fast = 8e6
    expected = (3 * slow + fast) / 4, (3 * slow**2 + fast**2) / 4, (3 / slow + 1 / fast) / 4, (fast - slow) * 3**0.5 / 4
    assert compute_frequency_features(volts + 5, RATE_HZ) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("seed", range(3))
def test_distant_tones_separate_by_band_and_close_tones_conserve_energy(seed):
    bands = TraceAnalysisConfig(low_band_hz=(5e5, 2e6), high_band_hz=(5e6, 12e6), seed=seed)
    distant = analyze_trace(generate_tone(1e6, 1.5) + generate_tone(8e6), RATE_HZ, bands).features
    assert distant[8:10] == pytest.approx((1e-5 / 2, 2.25e-5 / 2), rel=0.05)
    close = analyze_trace(generate_tone(2e6) + generate_tone(4e6), RATE_HZ, TraceAnalysisConfig(seed=seed)).features
    assert sum(close[8:10]) == pytest.approx(1e-5, rel=0.05)


def test_time_features_of_square_wave_and_impulse_match_closed_forms():
    assert compute_time_features(np.resize([2.0, -2.0], 100)) == pytest.approx((4, 2, 1, 1))
    assert compute_time_features(np.eye(100)[7])[2:] == pytest.approx((10, 100))


@pytest.mark.parametrize("size", [64, 65])
def test_analytic_signal_matches_scipy(rng, size):
    signals = rng.normal(size=(3, size))
    assert compute_analytic_signal(signals) == pytest.approx(hilbert(signals))


def test_eemd_separates_known_tones():
    tones = generate_tone(12e6), generate_tone(3e6, 0.8), generate_tone(0.7e6, 1.2)
    modes = decompose_signal(sum(tones), 100, 0.2, 0)
    correlations = np.corrcoef(np.vstack([tones, modes])[:, 50:-50])[:3, 3:]
    assert correlations.max(axis=1).min() > 0.95
    assert (np.diff(correlations.argmax(axis=1)) > 0).all()


def test_long_trace_tones_separate_by_band(rng):
    volts = np.tile(generate_tone(1e6, 1.5) + generate_tone(8e6), 8) + rng.normal(0, 0.05, 8000)
    features = analyze_trace(
        volts, RATE_HZ, TraceAnalysisConfig(low_band_hz=(5e5, 2e6), high_band_hz=(5e6, 12e6), trial_count=20)
    ).features
    assert features[8:10] == pytest.approx((8e-5 / 2, 2.25 * 8e-5 / 2), rel=0.1)


def test_decimated_sifting_preserves_low_frequency_modes(rng):
    slow = 2 * np.sin(2 * np.pi * np.arange(20_001) / 1500)
    volts = slow + rng.normal(0, 0.1, len(slow))
    modes = decompose_signal(volts, 4, 0.2, 0)
    assert np.abs(volts - modes.sum(axis=0))[1500:-1500].max() < 0.2
    slow_modes = modes[np.abs(np.fft.rfft(modes)).argmax(axis=1) < 30]
    assert np.std(slow_modes.sum(axis=0) - slow) < 0.1


def test_denoising_removes_noise_and_drift_and_keeps_echo(rng):
    echo = generate_tone(3e6) * np.exp(-(((TIMES_S - 5e-6) / 3e-7) ** 2))
    noise = rng.normal(0, 0.05, 1000)
    denoised = analyze_trace(echo + noise + 2e4 * TIMES_S, RATE_HZ, TraceAnalysisConfig()).denoised
    assert np.std(denoised - echo) < 0.5 * noise.std()
    assert np.ptp(denoised) == pytest.approx(np.ptp(echo), rel=0.1)


@pytest.mark.parametrize("volts", [generate_tone(1e5), np.tanh((TIMES_S - 5e-6) / 1e-7)], ids=["one swing", "a step"])
def test_low_frequency_signal_without_echo_is_not_removed_as_drift(volts):
    assert analyze_trace(volts, RATE_HZ, TraceAnalysisConfig()).features[:2] == pytest.approx(
        (np.ptp(volts), volts.std()), rel=0.03
    )


def test_same_seed_gives_same_modes():
    first, again, other = (decompose_signal(generate_tone(3e6), 4, 0.2, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[0], other[0])


@given(st.lists(st.integers(-5, 5), min_size=32, max_size=90), st.sampled_from([0, 0.2]), st.integers(-20, 10))
def test_features_scale_with_gain(codes, noise_ratio, power):
    volts = np.array(codes, float)
    config = TraceAnalysisConfig(trial_count=2, noise_ratio=noise_ratio)
    features, scaled = (analyze_trace(volts * gain, RATE_HZ, config).features for gain in (1, 2.0**power))
    assert np.isfinite(features).all() or features.peak_to_peak_v == 0
    degrees = np.array([1, 1, 0, 0, 0, 0, 0, 0, 2, 2, 1])
    assert scaled == pytest.approx(np.array(features) * 2.0 ** (power * degrees), nan_ok=True)


@pytest.mark.peers
def test_modes_match_pyemd_with_same_noise(rng):
    from PyEMD import EEMD

    volts = generate_tone(9e6) + generate_tone(2e6, 0.7) + rng.normal(0, 0.1, 1000)
    volts -= volts.mean()
    peer = EEMD(trials=10, parallel=False, separate_trends=True)
    noises = generate_ensemble_noise(1000, 10, 5)
    peer.generate_noise = lambda *_: 0.2 * volts.std() * next(noises)
    expected = peer.eemd(volts)[:5]
    actual = decompose_signal(volts, 10, 0.2, 5)[:5]
    assert (np.std(actual - expected, axis=1) < 0.02 * np.std(expected, axis=1)).all()
