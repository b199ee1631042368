"""The demo's wheat model rejects unknown objects, and its verdicts follow `good_loss`."""

import numpy as np
import pytest
from belt_harness import RECIPE, draw_ellipses, make_background, make_belt_profile, render_seed_image

import seedline

FOREIGN_OBJECTS = {  # the length and width in pixels of 0.05 mm, and the BGR colour
    "rice": (130, 42, (215, 222, 225)),
    "stone": (110, 85, (125, 125, 120)),
    "lentil": (95, 92, (60, 110, 225)),
    "plastic": (128, 64, (60, 200, 70)),
}


@pytest.mark.parametrize("name", FOREIGN_OBJECTS)
def test_foreign_objects_are_unknown(name, rng):
    length_px, width_px, colour = FOREIGN_OBJECTS[name]
    scales = rng.uniform(0.9, 1.1, 20)
    ellipses = [
        (100 + 200 * index, 100, length_px * scale, width_px * scale, 9 * index) for index, scale in enumerate(scales)
    ]
    image = draw_ellipses(make_background((150, 80, 30), (200, 4000)), ellipses, colour)
    assert [seed.is_unknown for seed in seedline.classify_images(RECIPE.model, image)] == [True] * 20


def test_wheat_is_rarely_unknown(rng):
    seeds = seedline.classify_images(RECIPE.model, [render_seed_image("wheat", rng, columns=20) for _ in range(20)])
    assert np.mean([seed.label == "wheat" and not seed.is_unknown for seed in seeds]) > 0.95


def test_rejected_fraction_of_pure_wheat_follows_good_loss():
    profile = make_belt_profile(simulation={"off_share": 0, "seconds": 6})
    fractions = []
    for good_loss in (0.003, 0.05, 0.2):
        result = seedline.sort_recording(profile, RECIPE.model_copy(update={"good_loss": good_loss}))
        fractions.append(result.rejected_count / result.seed_count)
    assert fractions == pytest.approx([0.003, 0.05, 0.2], rel=0.6, abs=0.015)
