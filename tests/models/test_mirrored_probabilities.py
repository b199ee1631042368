"""Averaging over mirror images in `classify`."""

from types import SimpleNamespace

import numpy as np
import pytest

from seedline.models.classifier import compute_mirrored_probabilities


def compute_corner_logits(crops):
    """Score the first class by the top left pixel. The last column is an unknown score."""
    return crops[:, 0, 0, :1].astype(np.float32) * (1, 0, 9)


def test_only_uncertain_crops_are_averaged_over_their_mirror_images():
    crops = np.zeros((3, 2, 2, 4), np.uint8)
    crops[..., 0] = [[[1, 2], [4, 5]], [[3, 0], [0, 0]], [[0, 0], [0, 4]]]
    runtime = SimpleNamespace(compute_logits=compute_corner_logits)
    probabilities = compute_mirrored_probabilities(runtime, crops, compute_corner_logits(crops)[:, :2])
    assert np.log(probabilities[:, 0] / probabilities[:, 1]) == pytest.approx([3, 3, 1])
