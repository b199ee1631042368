import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab_fixtures import DEMO_MODEL, write_class_directories

from seedline.models.errors import InputError
from seedline.models.evaluation.metrics import compute_roc_curve, evaluate_model


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=30))
def test_auc_equals_probability_that_positive_outranks_negative(samples):
    scores, is_positive = map(np.array, zip(*samples, strict=True))
    area, points = compute_roc_curve(scores, is_positive)
    comparisons = np.sign(np.subtract.outer(scores[is_positive], scores[~is_positive]))
    assert area == (pytest.approx((comparisons.mean() + 1) / 2) if comparisons.size else None)
    assert not comparisons.size or (points[0], points[-1], points) == ([0, 0], [1, 1], sorted(points))


def test_evaluate_model_accepts_string_path_and_returns_typed_result(tmp_path):
    result = evaluate_model(DEMO_MODEL, str(write_class_directories(tmp_path, 2, columns=4)))
    assert (result.file_count, result.seed_count, result.classes["wheat"].seed_count) == (6, 24, 8)
    assert result.accuracy.low > 0.8
    with pytest.raises(InputError, match="empty"):
        evaluate_model(DEMO_MODEL, [])
