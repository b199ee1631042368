"""The augmentation of the compact network's batches."""

import math

import numpy as np
import pytest

from seedline.models.training.nn.crop_augmentation import CropAugmentation

SEED_BGRA = 60, 100, 140, 255
SEED_AREA_PX = 20 * 10
GREY_COUNT = 40


def augment_rectangles(rng, **strengths):
    crops = np.zeros((400, 40, 40, 4), np.uint8)
    crops[:, 15:25, 10:30] = SEED_BGRA
    defaults = {"deformation_std": 0, "log_gain_std": 0, "log_channel_gain_std": 0}
    return CropAugmentation(**defaults | strengths).augment_batch(crops, rng)


def test_first_tenth_stays_grey_under_channel_gains(rng):
    centres = augment_rectangles(rng, log_channel_gain_std=0.1)[:, 20, 20, :3]
    assert np.flatnonzero(np.ptp(centres, axis=1) == 0).tolist() == list(range(GREY_COUNT))


def test_color_changes_preserve_alpha_and_background(rng):
    crops = augment_rectangles(rng, log_gain_std=0.5, log_gamma_std=0.3)
    assert (crops[..., 3].sum(axis=(1, 2)) == 255 * SEED_AREA_PX).all()
    assert not crops[crops[..., 3] == 0].any()


def test_gamma_preserves_pivot_level(rng):
    centres = augment_rectangles(rng, log_gamma_std=0.2, gamma_pivot_level=SEED_BGRA[1])[GREY_COUNT:, 20, 20]
    assert (centres[:, 1] == SEED_BGRA[1]).all()
    assert np.corrcoef(centres[:, 0], centres[:, 2])[0, 1] < -0.9


def test_color_and_size_vary_by_requested_amounts(rng):
    covariance = (0.04, 0, 0), (0, 0.01, 0), (0, 0, 0)
    crops = augment_rectangles(rng, log_color_covariance=covariance, log_size_std=0.1)[GREY_COUNT:].astype(float)
    assert np.log(crops[:, 20, 20, :3]).std(axis=0) == pytest.approx((0.2, 0.1, 0), abs=0.03)
    assert np.log(np.sqrt(crops[..., 3].sum(axis=(1, 2)))).std() == pytest.approx(0.1, abs=0.02)


def test_full_rotation_makes_half_of_seeds_upright(rng):
    is_opaque = augment_rectangles(rng, rotation_std_rad=math.pi)[..., 3] > 127
    is_upright = is_opaque.any(axis=2).sum(axis=1) > is_opaque.any(axis=1).sum(axis=1)
    assert is_upright.mean() == pytest.approx(0.5, abs=0.12)
