"""The simulated speckle optics, compared with theory."""

import numpy as np
import pytest

from seedline.hardware.sim.tray.speckle_model import NoisyImageSensor, SpeckleFields
from seedline.models.speckle.regions import estimate_speckle_size_px


@pytest.mark.parametrize("exposure", [0.02, 0.5, 2, 8])
def test_simulated_contrast_matches_theory_for_exposure(rng, exposure):
    intensity = SpeckleFields(12, (64, 64), 2.5, rng).integrate_intensity(np.full(12, exposure))
    expected_contrast = np.sqrt((np.exp(-2 * exposure) - 1 + 2 * exposure) / (2 * exposure**2))
    assert intensity.mean() == pytest.approx(1, abs=0.04)
    assert intensity.std() / intensity.mean() == pytest.approx(expected_contrast, rel=0.05)


def test_simulated_intensity_decorrelates_at_twice_field_rate(rng):
    fields = SpeckleFields(8, (64, 64), 2.5, rng)
    frames = []
    for _ in range(24):
        frames.append(np.abs(fields.compute_amplitudes()) ** 2)
        fields.advance_time(np.full(8, 0.1))
    lags = np.arange(1, 7)
    correlations = [np.corrcoef(np.ravel(frames[lag:]), np.ravel(frames[:-lag]))[0, 1] for lag in lags]
    assert np.polyfit(0.1 * lags, np.log(correlations), 1)[0] == pytest.approx(-2, rel=0.06)


@pytest.mark.parametrize("size_px", [2, 3, 6])
def test_simulated_speckle_size_matches_pupil(rng, size_px):
    intensity = 40 * np.abs(SpeckleFields(1, (256, 256), size_px, rng).compute_amplitudes()[0]) ** 2
    assert estimate_speckle_size_px(intensity) == pytest.approx(size_px, rel=0.08)


def test_simulated_sensor_has_shot_noise_and_saturates(rng):
    sensor = NoisyImageSensor((100, 100), rng)
    dim, bright, saturated = (sensor.read(np.full((100, 100), level, np.float32)) for level in (50, 200, 300))
    assert (bright.var() - dim.var()) / 150 == pytest.approx(0.03, rel=0.1)
    assert saturated.min() == 255
