"""Seeds among shadows, stains, scratches, glare and the belt's joint."""

import math

import cv2
import numpy as np
import pytest
from belt_harness import draw_ellipses, make_background

from seedline.models.crop_format import CropFormat
from seedline.models.segmentation.background import estimate_belt_background
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.segmenter import Segmenter

SHAPE = (300, 640)
LIGHT = (190, 200, 205)
BLUE = (190, 90, 35)
BLACK = (14, 14, 14)
MONO = (200,)
SEED_BGR = (70, 140, 180)
SEED_AREA_PX = math.pi / 4 * 70 * 26
SEEDS = [(90, 70, 70, 26, 20), (250, 152, 70, 26, 70), (400, 60, 70, 26, 0), (540, 230, 70, 26, 130)]
STAINS = [(120, 95, 60, 40, 0), (180, 240, 70, 35, 40), (470, 90, 30, 22, 90)]


def draw_mask(ellipses, sigma_px=0):
    mask = draw_ellipses(make_background((0,), SHAPE, noise=0), ellipses, (255,))[..., 0] / np.float32(255)
    return cv2.GaussianBlur(mask, (0, 0), sigma_px) if sigma_px else mask


def draw_wear():
    """Return the coverage of `STAINS`, of a scratch under the third seed, and of a joint under the second."""
    lines = np.zeros(SHAPE, np.uint8)
    cv2.line(lines, (395, 5), (410, 290), (220,), 2, cv2.LINE_AA)
    cv2.line(lines, (0, 135), (SHAPE[1], 180), (255,), 13, cv2.LINE_AA)
    return np.maximum(draw_mask(STAINS, 3.5), lines / 255)


def render_belt(belt, seeds=SEEDS, color=SEED_BGR, shadow=0.0, wear=0.0, glare=0.0):
    shadows = draw_mask([(x + 7, y + 5, *rest) for x, y, *rest in seeds], 3.5)
    image = ((1 - shadow * shadows) * (1 - wear * draw_wear()))[..., None] * belt + np.expand_dims(glare, -1)
    image = draw_ellipses(image.clip(0, 255), seeds, color)
    return (image + np.random.default_rng(0).normal(0, 1.5, image.shape)).round().clip(0, 255).astype(np.uint8)


def segment_belt(image, belt):
    background = estimate_belt_background([make_background(belt, SHAPE, seed=1)], 0)
    return Segmenter(*SHAPE).segment_image(image, background, 90, SEED_AREA_PX)


def assert_seeds_found(blobs, seeds=SEEDS, tolerance_px=1.0, area_tolerance=0.08):
    blobs = np.sort(blobs, order="x")
    assert np.column_stack([blobs["x"], blobs["y"]]) == pytest.approx(np.array(seeds)[:, :2], abs=tolerance_px)
    assert blobs["area"] == pytest.approx([SEED_AREA_PX] * len(seeds), rel=area_tolerance)


@pytest.mark.parametrize("belt", [LIGHT, BLUE, BLACK, (240, 275, 270), (60, 130, 50)])
@pytest.mark.parametrize(("shadow", "wear"), [(0.35, 0), (0, 0.22), (0.3, 0.2), (0, -0.15)])
def test_shadows_and_wear_change_neither_blobs_nor_crops(belt, shadow, wear):
    crops = []
    for image in (render_belt(belt), render_belt(belt, shadow=shadow, wear=wear)):
        segmentation = segment_belt(image, belt)
        assert_seeds_found(segmentation.blobs)
        blobs = np.sort(segmentation.blobs, order="x")
        blobs["angle"] = np.radians(np.array(SEEDS)[:, 4])
        crops.append(extract_crops(segmentation, blobs, CropFormat(80, 36, 0.1), 0.1).astype(float))
    assert np.abs(crops[1] - crops[0]).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize("belt", [LIGHT, BLUE, MONO])
def test_worn_belt_without_seeds_gives_no_blobs(belt):
    assert len(segment_belt(render_belt(belt, [], wear=0.2), belt).blobs) == 0


@pytest.mark.parametrize(
    "color",
    [(20, 20, 22), (76, 80, 82), (114, 120, 123), (165, 174, 178), (165, 190, 205), (240, 245, 250)],
    ids=["black", "dark-gray", "gray", "pale-gray", "pale-yellow", "white"],
)
@pytest.mark.parametrize(("shadow", "wear"), [(0, 0), (0.3, 0), (0, 0.2)])
def test_object_of_belt_hue_is_found(color, shadow, wear):
    segmentation = segment_belt(render_belt(LIGHT, color=color, shadow=shadow, wear=wear), LIGHT)
    # A shadow or a stain of similar contrast stays attached to such an object, so its centroid is not checked.
    center_labels = {segmentation.labels[y, x] for x, y, *_ in SEEDS}
    assert len(center_labels & set(segmentation.blobs["label"])) == len(SEEDS)


def test_gray_stone_that_touches_a_shaded_seed_is_found():
    seeds = [(200, 70, 70, 26, 0), (268, 72, 70, 26, 0)]
    image = draw_ellipses(render_belt(LIGHT, seeds, shadow=0.2), seeds[1:], (105, 110, 113))
    assert_seeds_found(segment_belt(image, LIGHT).blobs, seeds, tolerance_px=3, area_tolerance=0.2)


def test_monochrome_seeds_are_separated_from_scratch_and_joint():
    assert_seeds_found(segment_belt(render_belt(MONO, wear=0.12), MONO).blobs, tolerance_px=3, area_tolerance=0.25)


@pytest.mark.parametrize(
    ("belt", "color", "sigma_px"),
    [(MONO, (120,), 3), (LIGHT, (40, 40, 40), 3), (LIGHT, (114, 120, 123), 2), (BLACK, (200, 200, 200), 3)],
)
def test_defocused_seeds_are_not_discarded_as_stains(belt, color, sigma_px):
    image = cv2.GaussianBlur(render_belt(belt, color=color), (0, 0), sigma_px).reshape(*SHAPE, -1)
    assert len(segment_belt(image, belt).blobs) == len(SEEDS)


@pytest.mark.parametrize("belt", [LIGHT, BLUE, (300, 80, 30)])
def test_glare_is_ignored(belt):
    image = render_belt(belt, glare=45 * draw_mask(STAINS, 4))
    assert_seeds_found(segment_belt(image, belt).blobs)


def test_translucent_flake_is_ignored_and_opaque_speck_is_found():
    image = draw_ellipses(render_belt(BLUE, []), [(100, 100, 16, 12, 0)], (110, 60, 50))
    (blob,) = segment_belt(draw_ellipses(image, [(300, 100, 16, 12, 0)], (30, 30, 35)), BLUE).blobs
    assert blob["x"] == pytest.approx(300, abs=1)


@pytest.mark.parametrize("belt", [BLACK, BLUE])
def test_faint_scratch_is_ignored_and_straw_is_found(belt):
    image = render_belt(belt, [(300, 150, 120, 8, 80)], glare=40 * draw_mask([(100, 150, 120, 8, 80)], 1))
    (blob,) = segment_belt(image, belt).blobs
    assert blob["x"] == pytest.approx(300, abs=1)


def test_seeds_that_form_one_notch_are_split():
    seeds = [(200, 100, 70, 26, 0), (245, 75, 70, 26, 120)]
    blobs = segment_belt(render_belt(BLUE, seeds), BLUE).blobs
    assert_seeds_found(blobs, seeds, tolerance_px=4, area_tolerance=0.2)


@pytest.mark.parametrize("travel_axis", [0, 1])
def test_stains_in_empty_image_do_not_distort_background(travel_axis):
    along, across = np.ogrid[-1:1:640j, -1:1:300j]
    light = (1 - 0.3 * along**2) * (1 - 0.2 * across**2)
    stains = draw_mask([(300, 100, 130, 50, 0), (30, 220, 110, 60, 0)], 3).T
    clean, stained = (
        estimate_belt_background(
            [(make_background(LIGHT, light.shape) * factor[..., None]).astype(np.uint8).swapaxes(0, travel_axis)],
            travel_axis,
        )
        for factor in (light, light * (1 - 0.2 * stains))
    )
    assert stained.flat_field == pytest.approx(clean.flat_field, rel=0.02)
    assert np.abs(stained.bands[:, :3].astype(int) - clean.bands[:, :3]).max() <= 6


def test_flat_field_comes_from_unclipped_channels():
    light = np.linspace(1.5, 0.6, SHAPE[1])[:, None]
    belt = (make_background((240, 70, 30), SHAPE) * light).clip(0, 255).astype(np.uint8)
    corrected = estimate_belt_background([belt], 0).flat_field[5, 50:-50] * light[50:-50, 0]
    assert corrected == pytest.approx(np.full(len(corrected), light.mean()), rel=0.02)
