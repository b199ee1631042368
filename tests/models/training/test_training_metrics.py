import numpy as np
import pytest

from seedline.models.training.metrics import compute_classification_metrics, fit_temperature


@pytest.mark.training
def test_metrics_are_macro_averages_over_present_classes():
    labels = np.array([0, 0, 0, 0, 1, 1, 2])
    predicted = np.array([0, 0, 1, 3, 1, 1, 0])  # class 2 is never predicted, and class 3 is absent
    metrics = compute_classification_metrics(np.eye(4)[predicted], labels, 0.5)
    assert metrics == pytest.approx((0.5, 4 / 7, (2 / 3 + 2 / 3) / 3, (1 / 2 + 1) / 3, (4 / 7 + 4 / 5) / 3))


@pytest.mark.parametrize("scale", [0.2, 5])
def test_temperature_scaling_recovers_log_odds(rng, scale):
    is_positive = np.arange(40_000) % 4 == 0
    log_odds = 2 * rng.normal(np.where(is_positive, 1, -1))
    logits = np.column_stack([np.zeros_like(log_odds), scale * log_odds])
    assert fit_temperature(logits, is_positive.astype(int)) == pytest.approx(1 / scale, rel=0.08)
