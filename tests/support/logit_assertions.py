"""Comparison of a quantized graph's logits with those of the FP32 graph."""

import pytest

from seedline.models.decision import compute_sigmoid, compute_unknown_log_odds


def assert_logits_agree(logits, fp32_logits, class_count, tolerance):
    """Assert that the class logits agree within `tolerance`, and the unknown probabilities within 0.005.

    The unknown score is a whitened distance, which amplifies rounding, so it is compared as the probability that
    decides a verdict.
    """
    assert logits[:, :class_count] == pytest.approx(fp32_logits[:, :class_count], abs=tolerance)
    actual, expected = (compute_sigmoid(compute_unknown_log_odds(rows, class_count)) for rows in (logits, fp32_logits))
    assert actual == pytest.approx(expected, abs=0.005)
