"""Seed detection in a speckle frame."""

import cv2
import numpy as np
import pytest

from seedline.models.speckle.regions import find_regions


def test_touching_seeds_are_split_with_minimum_area_rectangles():
    image = np.full((200, 300), 8, np.uint8)
    for centre, degrees in (((60, 50), 30), ((200, 100), 0), ((200, 138), 0), ((70, 150), 120)):
        cv2.ellipse(image, centre, (40, 20), degrees, 0, 360, 90, -1)
    regions = find_regions(image, 2)
    assert len(regions) == 4
    _, size, degrees = regions[0].rectangle
    assert (*size, degrees) == pytest.approx((82, 42, 30), abs=4)
    assert regions[0].build_aligned_map(np.ones(regions[0].area_px)).mean() == pytest.approx(np.pi / 4, abs=0.05)


@pytest.mark.parametrize("level", [28, 35])
def test_dark_seed_is_detected_and_halo_is_ignored(rng, level):
    intensity = np.full((200, 300), 6.0)
    cv2.circle(intensity, (60, 60), 40, 25, -1)
    for centre, seed_level in (((60, 60), 90), ((150, 60), level), ((240, 60), 90), ((60, 150), 90)):
        cv2.circle(intensity, centre, 26, seed_level, -1)
    regions = find_regions(intensity * rng.gamma(4, 1 / 4, intensity.shape), 2.5)
    assert [round(region.centre[0], -1) for region in regions] == [60, 150, 240, 60]
    assert regions[1].area_px == pytest.approx(np.pi * 26**2, rel=0.2)
