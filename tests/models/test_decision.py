import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.decision import compute_thresholds
from seedline.models.model_file import make_held_out_dtype


def make_held_out(seed, separation=2.0, clump_fraction=0.0):
    rng = np.random.default_rng(seed)
    rows = np.zeros(30_000, make_held_out_dtype(3))
    rows["label"] = rng.integers(3, size=len(rows))
    rows["logits"] = rng.normal(size=(len(rows), 3)) + separation * np.eye(3)[rows["label"]]
    rows["area_mm2"] = rng.normal(14, 1, len(rows))
    rows["source"] = np.arange(len(rows)) // 8
    rows["clump"] = rng.random(len(rows)) < clump_fraction
    return rows


@given(st.floats(0.015, 0.3), st.sampled_from([[0], [1, 2]]))
def test_total_loss_on_new_seeds_matches_good_loss(good_loss, classes):
    thresholds = compute_thresholds(make_held_out(0, clump_fraction=0.01), classes, good_loss)
    new_rows = make_held_out(1, clump_fraction=0.01)
    assert thresholds.expected_loss <= good_loss
    assert 1 - thresholds.compute_pass_mask(new_rows[np.isin(new_rows["label"], classes)]).mean() == pytest.approx(
        good_loss, rel=0.2
    )


def test_well_separated_classes_lose_no_good_seed():
    thresholds = compute_thresholds(make_held_out(0, separation=12), [0], 0.05)
    assert (thresholds.expected_loss, thresholds.expected_removal) == (0, 1)


def test_off_types_are_rejected_when_clumps_exhaust_good_loss():
    thresholds = compute_thresholds(make_held_out(0, separation=6, clump_fraction=0.05), [0], 0.01)
    assert thresholds.expected_loss == pytest.approx(0.05, abs=0.01)
    assert thresholds.expected_removal > 0.95


def test_accepting_all_classes_leaves_only_size_limits():
    thresholds = compute_thresholds(make_held_out(0), [0, 1, 2], 0.02)
    assert (thresholds.expected_loss, thresholds.expected_removal) == (0, None)
    assert thresholds.is_within_size_limits(np.array([3, 14, 30])).tolist() == [False, True, False]


def test_outlying_source_does_not_lower_threshold():
    baseline = make_held_out(0, separation=4)
    baseline["source"] = np.arange(len(baseline)) % 12
    with_outlier = baseline.copy()
    with_outlier["logits"][(with_outlier["source"] == 0) & (with_outlier["label"] == 0), 0] -= 10
    removal = compute_thresholds(baseline, [0], 0.02).expected_removal
    assert compute_thresholds(with_outlier, [0], 0.02).expected_removal == pytest.approx(removal, abs=0.01)


def add_unknown_logit(rows, seed, odds=-4.0):
    extended = np.zeros(len(rows), make_held_out_dtype(4))
    for name in ("label", "source", "area_mm2"):
        extended[name] = rows[name]
    unknown = np.logaddexp.reduce(rows["logits"], axis=1) + np.random.default_rng(seed).normal(odds, 1.2, len(rows))
    extended["logits"] = np.column_stack([rows["logits"], unknown])
    return extended


@given(st.floats(0.015, 0.2), st.sampled_from([[0], [0, 1, 2]]))
def test_unknown_objects_are_rejected_within_good_loss(good_loss, classes):
    thresholds = compute_thresholds(add_unknown_logit(make_held_out(0, separation=12), 0), classes, good_loss)
    good, unknown_objects = (add_unknown_logit(make_held_out(1, separation=12), 1, odds) for odds in (-4, 3))
    is_accepted = np.isin(good["label"], classes)
    assert 1 - thresholds.compute_pass_mask(good[is_accepted]).mean() == pytest.approx(good_loss, rel=0.3)
    assert thresholds.compute_pass_mask(unknown_objects[is_accepted]).mean() < 0.005


def test_similar_classes_do_not_let_unknown_objects_pass():
    thresholds = compute_thresholds(add_unknown_logit(make_held_out(0, separation=0.3), 0), [0], 0.02)
    good, unknown_objects = (add_unknown_logit(make_held_out(1, separation=0.3), 1, odds) for odds in (-4, 2))
    assert thresholds.min_score < -3
    assert 1 - thresholds.compute_pass_mask(good[good["label"] == 0]).mean() == pytest.approx(0.02, rel=0.3)
    assert thresholds.compute_pass_mask(unknown_objects).mean() < 0.06


def test_small_sample_does_not_set_overly_strict_threshold():
    small_sample = add_unknown_logit(make_held_out(0, separation=12), 0)[:16]
    new_rows = add_unknown_logit(make_held_out(1, separation=12), 1)
    assert compute_thresholds(small_sample, [0], 0.02).compute_pass_mask(new_rows[new_rows["label"] == 0]).mean() > 0.98
