import numpy as np
import pytest
from belt_harness import draw_ellipses, make_background

from seedline.models.segmentation.still_image import segment_still_image


@pytest.mark.parametrize("vignetting", [0, 0.4])
def test_all_of_hundreds_of_small_seeds_are_detected(rng, vignetting):
    seeds = [(x, y, 50, 17, rng.uniform(-12, 12)) for x in range(45, 1070, 70) for y in range(25, 690, 35)]
    y, x = np.ogrid[-1:1:700j, -1:1:1100j]
    gain = 1 - vignetting * (x**2 + y**2) / 2
    image = draw_ellipses(make_background((170, 90, 30), (700, 1100)), seeds) * gain[..., None]
    assert len(segment_still_image(image.astype(np.uint8)).blobs) == len(seeds)
