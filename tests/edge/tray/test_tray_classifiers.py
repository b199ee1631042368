"""Division of `good_loss` between the models of a tray station."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tray_harness import build_classifier

from seedline.edge.tray.classifiers import TrayClassifiers


@given(st.integers(0, 1000), st.floats(0, 0.5), st.floats(0, 8), st.floats(0, 8))
def test_combined_loss_does_not_exceed_good_loss(random_seed, good_loss, speckle_separation, ultrasound_separation):
    rng = np.random.default_rng(random_seed)
    scores = {"speckle": speckle_separation, "ultrasound": ultrasound_separation}
    classifiers = TrayClassifiers(
        {
            name: build_classifier(name, (rng.normal(separation, 2, 500), rng.normal(-separation, 2, 500)))
            for name, separation in scores.items()
        }
    )
    thresholds = classifiers.compute_thresholds(good_loss)
    losses = [
        1 - thresholds[name].compute_pass_mask(classifiers.by_sensor[name].held_out[:500]).mean() for name in scores
    ]
    assert classifiers.build_criteria(thresholds).expected_loss <= sum(losses) + 1e-9 <= good_loss + 2e-9


def test_unused_loss_budget_goes_to_other_model(rng):
    classifiers = TrayClassifiers(
        {
            "speckle": build_classifier("speckle", rng.normal((1, -1), 2, (1000, 2)).T.tolist()),
            "ultrasound": build_classifier("ultrasound"),
        }
    )
    assert classifiers.compute_thresholds(0.04)["speckle"].expected_loss == pytest.approx(0.04, abs=0.002)
