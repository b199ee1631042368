"""Measuring, fitting and undoing a camera's gains, gamma and fall-off."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab_fixtures import DEMO_MODEL

from seedline.models.adaptation.appearance import measure_appearance
from seedline.models.adaptation.correction import NO_CORRECTION, PhotometricCorrection
from seedline.models.adaptation.correction_fit import EXPOSURE_LIMITS, fit_correction
from seedline.models.adaptation.crop_correction import correct_crops

CROPS = DEMO_MODEL.samples


def apply_camera(crops, gains_bgr, gamma):
    alpha = crops[..., 3:].astype(float)
    levels = np.minimum(crops[..., :3] / np.maximum(alpha, 1) * gains_bgr, 1) ** gamma
    return np.concatenate([(levels * alpha).round(), alpha], axis=-1).astype(np.uint8)


@given(st.tuples(*[st.floats(0.8, 1.0)] * 3), st.sampled_from([0.6, 1, 1.6, 2]))
def test_correction_undoes_its_camera(gains_bgr, gamma):
    corrected = correct_crops(apply_camera(CROPS, gains_bgr, gamma), PhotometricCorrection(gains_bgr, gamma))
    assert (corrected[..., 3] == CROPS[..., 3]).all()
    assert (corrected[..., :3] <= corrected[..., 3:]).all()
    assert np.abs(corrected.astype(int) - CROPS)[CROPS[..., 3] == 255].mean() < 1


@pytest.mark.parametrize(("gains_bgr", "gamma"), [((0.7, 0.7, 0.7), 1), ((0.75, 0.9, 1.0), 1), ((0.9, 0.9, 0.9), 2)])
def test_fit_recovers_the_camera(gains_bgr, gamma):
    fit = fit_correction(measure_appearance(apply_camera(CROPS, gains_bgr, gamma)), measure_appearance(CROPS))
    assert fit.exceeded_limit is None
    assert fit.correction.gamma == pytest.approx(gamma, rel=0.06)
    assert fit.correction.gains_bgr == pytest.approx(gains_bgr, rel=0.07)


def test_sampling_noise_and_defects_cause_no_correction(rng):
    residuals = rng.normal(0, 0.08, (1000, 1)) + rng.normal(0, (0.02, 0.02, 0.02, 0.3), (1000, 4))
    residuals[:50, :3] -= 0.8
    fit = fit_correction(residuals, np.zeros((1000, 4)), rng.uniform(-1, 1, 1000))
    assert fit.correction.compute_distance(NO_CORRECTION) < 0.005
    assert np.abs(fit.correction.compute_log_fall_off(np.linspace(-1, 1, 9))).max() < 0.02


def test_fall_off_across_the_belt_is_fitted(rng):
    positions = rng.uniform(-1, 1, 1000)
    log_gains = 0.1 * positions - 0.3 * positions**2
    features = np.column_stack([*[log_gains + rng.normal(0, 0.08, 1000)] * 3, np.zeros(1000)])
    correction = fit_correction(features, np.zeros((1000, 4)), positions).correction
    fitted_log_gains = np.log(correction.exposure) + correction.compute_log_fall_off(positions)
    assert fitted_log_gains == pytest.approx(log_gains, abs=0.05)
    assert "fall-off" in correction.format_summary()


def test_correction_is_bounded_and_names_the_limit():
    fit = fit_correction(measure_appearance(apply_camera(CROPS, (0.25,) * 3, 1)), measure_appearance(CROPS))
    assert fit.correction.exposure == pytest.approx(EXPOSURE_LIMITS[0], rel=0.02)
    assert "an exposure of 0.2" in fit.exceeded_limit


def test_seed_too_small_to_measure_has_no_features():
    crops = np.zeros((1, 40, 112, 4), np.uint8)
    crops[0, 18:22, 54:58] = 255
    assert np.isnan(measure_appearance(crops)).all()
