"""Fragments are evidence about neither the camera nor the variety."""

import numpy as np
import pytest

from seedline.models.adaptation.class_reference import ClassReference
from seedline.models.adaptation.correction import NO_CORRECTION
from seedline.models.adaptation.lot_adapter import AdaptationState, LotAdapter
from seedline.models.adaptation.lot_threshold import ThresholdFollower

APPEARANCE = np.array([[-0.9, -0.6, -0.4, -2.5], [-1.2, -1.0, -0.9, -2.0]])
OBJECT_COUNT = 200


def adapt_to_feed(fragment_count, off_type_count):
    """Return the state after a feed of good seeds, off-types, and dark fragments that are labelled as off-types."""
    reference = ClassReference(("sound", "mouldy"), APPEARANCE, np.inf)
    follower = ThresholdFollower(0.02, 0.0, 0.0, np.ones(10), -np.ones(10))
    adapter = LotAdapter(reference, follower, np.array([0]), min_expected_fraction=0.25)
    indices = np.arange(OBJECT_COUNT)
    is_fragment = indices < fragment_count
    labels = (indices < fragment_count + off_type_count).astype(int)
    features = APPEARANCE[labels] - is_fragment[:, None]
    state = AdaptationState()
    adapter.record_seeds(state, features, np.zeros(OBJECT_COUNT), np.eye(2)[labels], labels == 0, is_fragment)
    adapter.refit_if_due(state)
    return state


@pytest.mark.parametrize(
    ("fragment_count", "off_type_count", "expected_mismatch"),
    [
        (140, 20, None),
        (100, 90, "90% of the last 100 seeds look like mouldy, and the recipe accepts sound."),
        (180, 0, "180 of the last 200 objects are too small to be the accepted seeds."),
    ],
)
def test_fragments_cause_a_mismatch_only_if_they_are_most_of_the_feed(
    fragment_count, off_type_count, expected_mismatch
):
    state = adapt_to_feed(fragment_count, off_type_count)
    assert state.feed_mismatch == expected_mismatch
    assert state.correction == NO_CORRECTION
