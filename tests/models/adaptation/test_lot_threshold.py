"""The threshold that follows a lot's scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.adaptation.lot_threshold import MAX_REMOVAL_DROP, ThresholdFollower
from seedline.models.decision import compute_thresholds
from seedline.models.model_file import build_held_out

GOOD_MEAN = 3
OFF_TYPE_MEAN = -3


def build_follower(good_loss):
    rng = np.random.default_rng(0)
    labels = np.arange(20_000) % 2
    scores = rng.normal(np.where(labels == 0, GOOD_MEAN, OFF_TYPE_MEAN), 1.5)
    logits = np.column_stack([scores, np.zeros_like(scores), np.full_like(scores, -50)])
    held_out = build_held_out(logits, labels, np.arange(len(labels)))
    return ThresholdFollower.from_held_out(held_out, compute_thresholds(held_out, [0], good_loss), good_loss)


FOLLOWER = build_follower(0.05)


@pytest.mark.parametrize("shift", [-1, -0.5, 0, 1, 2])
@pytest.mark.parametrize("off_type_count", [0, 400, 1500])
def test_lot_loses_close_to_good_loss_wherever_its_scores_lie(shift, off_type_count, rng):
    good_scores = rng.normal(GOOD_MEAN + shift, 1.5, 4000 - off_type_count)
    threshold = FOLLOWER.compute_threshold(np.append(good_scores, rng.normal(OFF_TYPE_MEAN, 1.5, off_type_count)))
    # Many off-types near the threshold cannot be told from good seed, so such a lot spends less of its allowance.
    assert (0.03 if off_type_count < 1000 else 0.02) < np.mean(good_scores < threshold) < 0.06


def test_unseen_look_alike_does_not_pull_the_threshold_down(rng):
    look_alike_scores = rng.normal(FOLLOWER.nominal - 0.5, 0.3, 400)
    threshold = FOLLOWER.compute_threshold(np.append(rng.normal(GOOD_MEAN, 1.5, 3600), look_alike_scores))
    assert threshold > FOLLOWER.nominal - 0.6


@given(st.floats(-10, 10), st.floats(0.1, 5))
def test_threshold_never_lets_many_more_off_types_pass(mean, spread):
    threshold = FOLLOWER.compute_threshold(np.random.default_rng(1).normal(mean, spread, 2000))
    assert FOLLOWER.estimate_removal_drop(threshold) <= MAX_REMOVAL_DROP + 0.001


@pytest.mark.parametrize(("good_loss", "seed_count"), [(0.05, 0), (0.05, 99), (0.003, 900), (0, 4000)])
def test_lot_too_small_for_good_loss_keeps_the_nominal_threshold(good_loss, seed_count, rng):
    follower = build_follower(good_loss)
    assert follower.compute_threshold(rng.normal(8, 1, seed_count)) == follower.nominal
