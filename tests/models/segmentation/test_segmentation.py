import math

import cv2
import numpy as np
import pytest
from belt_harness import draw_ellipses, make_background
from hypothesis import assume, given
from hypothesis import strategies as st

from seedline.models.crop_format import CropFormat
from seedline.models.segmentation import background, run_length
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.foreground import measure_contrast
from seedline.models.segmentation.segmenter import Segmenter
from seedline.models.segmentation.still_image import segment_still_image

BLUE = (220, 70, 20)
GREY = (170, 180, 180)
BLACK = (10, 10, 10)
SEED_BGR = (90, 160, 210)
SEED_AREA_PX = math.pi / 4 * 70 * 26
colors = st.tuples(*[st.integers(0, 255)] * 3)


def segment_image(image, empty_image, typical_area_px=SEED_AREA_PX):
    return Segmenter(*image.shape[:2]).segment_image(
        image, background.estimate_belt_background([empty_image], 0), 60, typical_area_px
    )


@given(colors, st.floats(60, 240), st.floats(60, 140), st.floats(0, 180))
def test_blob_is_measured_on_any_belt_color(belt, x, y, degrees):
    assume(math.dist(belt, SEED_BGR) > 80)
    (blob,) = segment_image(
        draw_ellipses(make_background(belt), [(x, y, 70, 26, degrees)]), make_background(belt, seed=1)
    ).blobs
    assert (blob["x"], blob["y"]) == pytest.approx((x, y), abs=0.35)
    assert blob["area"] == pytest.approx(SEED_AREA_PX, rel=0.07)
    assert math.sin(blob["angle"] - math.radians(degrees)) == pytest.approx(0, abs=0.03)


@given(st.floats(0, 180), st.floats(0, 180), st.floats(0, 360))
def test_two_touching_seeds_are_split(first, second, bearing):
    first_ellipse = (150, 100, 70, 26, first)
    direction = np.array([np.cos(np.radians(bearing)), np.sin(np.radians(bearing))])
    first_mask = draw_ellipses(make_background((0,), noise=0), [first_ellipse], (255,)) > 127
    for distance in range(75, 10, -1):
        second_ellipse = (*(first_ellipse[:2] + distance * direction), 70, 26, second)
        if (first_mask & (draw_ellipses(make_background((0,), noise=0), [second_ellipse], (255,)) > 127)).any():
            break
    assume(35 < second_ellipse[1] < 165)
    blobs = segment_image(
        draw_ellipses(make_background(GREY), [first_ellipse, second_ellipse]), make_background(GREY, seed=1)
    ).blobs
    assert len(blobs) == 2
    for x, y, *_ in (first_ellipse, second_ellipse):
        assert np.hypot(blobs["x"] - x, blobs["y"] - y).min() < 2


@given(colors, st.integers(1, 130), st.integers(0, 60), st.integers(0, 99))
def test_bitmap_marks_pixels_with_contrast(belt, width, noise, seed):
    image = np.random.default_rng(seed).integers(0, 256, (8, width, 3), np.uint8)
    contrast = np.zeros((8, run_length.compute_row_pitch(width)), np.uint16)
    bitmap = np.full((8, contrast.shape[1] // 8), 255, np.uint8)
    measure_contrast(image, background.build_uniform_background(np.array(belt), width, noise), contrast, bitmap)
    assert np.array_equal(bitmap, np.packbits(contrast > 0, axis=1, bitorder="little"))


@given(st.integers(1, 40), st.sampled_from([5, 47, 48, 63, 64, 65, 130]), st.floats(0.05, 1), st.integers(0, 99))
def test_components_match_opencv(height, width, fraction, seed):
    pitch = run_length.compute_row_pitch(width)
    mask = np.zeros((height, pitch), np.uint8)
    mask[:, :width] = np.random.default_rng(seed).random((height, width)) < fraction
    runs = run_length.encode_runs(np.packbits(mask, axis=1, bitorder="little"), np.empty(mask.size, np.int32))
    links = run_length.link_runs(runs, pitch)
    visited = np.zeros(len(runs), bool)
    members = np.empty(len(runs), np.uint32)
    labels = np.zeros(mask.size, int)
    for first in range(len(runs)):
        if not visited[first]:
            for start, end in runs[
                members[: run_length.collect_component(runs, links, pitch, first, visited, members)]
            ]:
                labels[start:end] = first + 1
    expected = cv2.connectedComponents(mask, connectivity=4)[1].ravel()
    is_compared = (np.bincount(expected)[expected] > 1) | (labels > 0)  # an isolated pixel may be dropped
    labels = labels[is_compared]
    expected = expected[is_compared]
    assert len(set(zip(labels, expected, strict=True))) == len(set(labels)) == len(set(expected))
    assert not labels[expected == 0].any()


@given(st.floats(0, 300), st.floats(0, 200), st.floats(0, 180), st.sampled_from([0.5, 1, 2.7]))
def test_crop_alpha_equals_visible_seed_area(x, y, degrees, step):
    segmentation = segment_image(
        draw_ellipses(make_background(BLUE), [(x, y, 70, 26, degrees)]), make_background(BLUE, seed=1)
    )
    (crop,) = extract_crops(segmentation, segmentation.blobs, CropFormat(170, 90, step), 1.0)
    visible_mask = draw_ellipses(make_background((0,), noise=0), [(x, y, 70, 26, degrees)], (255,))
    assert crop[..., 3].sum() * step**2 == pytest.approx(float(visible_mask.sum()), rel=0.03)


def test_ring_of_three_seeds_is_split_without_enclosed_belt():
    ring = [(150 + 27 * math.cos(a), 100 + 27 * math.sin(a), 70, 26, math.degrees(a) + 90) for a in (0, 2.094, 4.189)]
    blobs = segment_image(draw_ellipses(make_background(BLUE), ring), make_background(BLUE, seed=1)).blobs
    assert blobs["area"] == pytest.approx([SEED_AREA_PX] * 3, rel=0.15)


def test_unsplittable_blob_is_flagged_as_clump():
    overlapping = [(140, 100, 90, 40, 25), (160, 100, 90, 40, -25)]
    assert (
        segment_image(draw_ellipses(make_background(BLUE), overlapping), make_background(BLUE, seed=1))
        .blobs["clump"]
        .any()
    )


def test_seed_with_belt_colored_spots_stays_one_blob():
    image = draw_ellipses(make_background(GREY), [(150, 100, 70, 26, 0)])
    image = draw_ellipses(image, [(135, 100, 12, 10, 0), (165, 101, 14, 9, 0)], GREY)
    (blob,) = segment_image(image, make_background(GREY, seed=1)).blobs
    assert blob["area"] == pytest.approx(SEED_AREA_PX, rel=0.06)


def test_dust_and_noise_give_no_blobs():
    dusty = draw_ellipses(make_background(GREY, noise=6), [(x, 50, 6, 6, 0) for x in range(20, 280, 30)], (40, 40, 40))
    assert len(segment_image(dusty, make_background(GREY, noise=6, seed=1)).blobs) == 0


def test_shadow_on_blue_belt_is_excluded_and_black_seed_is_found():
    shaded = draw_ellipses(make_background(BLUE), [(100, 108, 80, 36, 0)], tuple(0.55 * np.array(BLUE)))
    image = draw_ellipses(draw_ellipses(shaded, [(100, 100, 70, 26, 0)]), [(220, 100, 70, 26, 0)], (20, 20, 20))
    assert segment_image(image, make_background(BLUE, seed=1)).blobs["area"] == pytest.approx(
        [SEED_AREA_PX] * 2, rel=0.07
    )


def test_crop_is_corrected_for_vignetting():
    light = (1 - 0.6 * np.linspace(-1, 1, 900) ** 2)[:, None]
    ellipses = [(70, 100, 70, 26, 90), (450, 100, 70, 26, 90)]
    image = (draw_ellipses(make_background(GREY, (200, 900)), ellipses) * light).astype(np.uint8)
    segmentation = segment_image(image, (make_background(GREY, (200, 900), seed=1) * light).astype(np.uint8))
    center_colors = extract_crops(segmentation, segmentation.blobs, CropFormat(96, 40, 0.1), 0.1)[
        :, 16:24, 40:56, :3
    ].mean(axis=(1, 2))
    assert center_colors == pytest.approx(np.array([SEED_BGR, SEED_BGR]), rel=0.04)


def test_crop_is_invariant_to_belt_color_rotation_and_scale():
    crops = []
    for belt, degrees, zoom in [(BLUE, 0, 1), (GREY, 37, 1), (BLACK, 110, 2.5)]:
        image = draw_ellipses(make_background(belt), [(150, 100, 70 * zoom, 26 * zoom, degrees)])
        segmentation = segment_image(image, make_background(belt, seed=1), SEED_AREA_PX * zoom**2)
        crops.append(
            extract_crops(segmentation, segmentation.blobs, CropFormat(96, 40, 0.1), 0.1 / zoom)[0].astype(float)
        )
    for crop in crops:
        assert np.abs(crop - crops[0]).mean() < 2.5
        assert crop[..., 3].sum() / 255 == pytest.approx(SEED_AREA_PX, rel=0.02)
        assert not crop[:3].any()


def test_crop_without_scale_normalizes_seed_size():
    segmentation = segment_image(
        draw_ellipses(make_background(BLUE), [(60, 100, 50, 20, 0), (200, 100, 100, 40, 0)]),
        make_background(BLUE, seed=1),
        3000,
    )
    small, large = extract_crops(segmentation, segmentation.blobs, CropFormat(96, 40, None), 0.1)[..., 3].mean(
        axis=(1, 2)
    )
    assert small == pytest.approx(large, rel=0.04)


def test_background_is_estimated_from_frames_with_seeds(rng):
    frames = [
        draw_ellipses(make_background(BLUE, seed=n), [(x, rng.uniform(0, 200), 70, 26, 90) for x in range(30, 300, 60)])
        for n in range(12)
    ]
    assert np.abs(background.estimate_belt_background(frames, 0).bands[:, :3] - np.array(BLUE)[:, None]).max() < 8


def test_tight_crop_gives_one_blob():
    (blob,) = segment_still_image(draw_ellipses(make_background(GREY, (60, 200)), [(100, 30, 202, 62, 0)])).blobs
    assert blob["length"] == pytest.approx(202, rel=0.03)


def test_still_image_in_uneven_light_excludes_debris_and_cut_off_seeds():
    seeds = [(x, y, 50, 22, x) for x in (100, 250, 400) for y in (80, 220)]
    image = draw_ellipses(
        make_background(GREY, (300, 500)), [*seeds, (0, 150, 50, 22, 0), (170, 150, 9, 9, 0)], (30, 60, 120)
    )
    segmentation = segment_still_image((image * np.linspace(0.6, 1, 500)[:, None]).astype(np.uint8))
    assert len(segmentation.blobs) == len(seeds)


@pytest.mark.parametrize("fall_off", [0.3, 0.6])
def test_empty_image_in_uneven_light_gives_no_blobs(fall_off):
    y, x = np.ogrid[-1:1:600j, -1:1:800j]
    image = make_background(GREY, (600, 800)) * (1 - fall_off * (x**2 + y**2) / 2)[..., None]
    assert len(segment_still_image(image.astype(np.uint8)).blobs) == 0
