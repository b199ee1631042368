"""Scale search and tiling, with a fake runtime that detects every sufficiently visible disc."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import build_boxes, compute_box_centres, compute_iou_matrix
from seedline.models.germination.detection.card import AnchorBox, DishCard
from seedline.models.germination.detection.decoding import (
    CELL_FIELD_COUNT,
    GERMINATED_INDEX,
    OBJECTNESS_INDEX,
    OFFSET_SLICE,
    SIZE_SLICE,
    AnchorGrid,
)
from seedline.models.germination.detection.detector import DishDetector
from seedline.models.germination.detection.quantization import collect_calibration_tiles, compute_disagreement_rate
from seedline.models.germination.detection.tiles import TILE_STEP_PX, ImagePyramid, compute_tile_centres

ANCHORS = (AnchorBox(stride_px=8, width_px=30, height_px=30),)
CARD = DishCard(
    method="discs", provenance={}, anchors=ANCHORS, patch_seed_px=40, min_seed_px=40, min_seed_fraction=0.03
)


class FakeDiscRuntime:
    """Detects red discs as ungerminated and yellow discs as germinated seeds, within a limited range of sizes."""

    name = "discs"

    def __init__(self):
        self.grid = AnchorGrid(ANCHORS)
        self.tile_count = 0

    def compute_logits(self, crops):
        (tile,) = crops
        cells = np.zeros((len(self.grid.centres), CELL_FIELD_COUNT), np.float32)
        self.tile_count += 1
        cells[:, OBJECTNESS_INDEX] = -9
        for *corner, width, height, _ in cv2.connectedComponentsWithStats(np.uint8(tile[..., 2] > 170))[2][1:]:
            box_size = np.array([width, height])
            if box_size.min() >= 8 and box_size.max() <= 80:
                centre = corner + box_size / 2
                nearby_cells = np.hypot(*(self.grid.centres - centre).T) < 9
                cells[nearby_cells, OBJECTNESS_INDEX] = 9
                cells[nearby_cells, GERMINATED_INDEX] = tile[int(centre[1]), int(centre[0]), 1] / 10 - 16
                cells[nearby_cells, OFFSET_SLICE] = (centre - self.grid.centres[nearby_cells]) / 8
                cells[nearby_cells, SIZE_SLICE] = np.log(box_size / 30)
        return cells.reshape(1, -1)


def draw_discs(size, centres, diameter_px, germinated):
    image = np.full((*size[::-1], 3), 90, np.uint8)
    for centre, is_germinated in zip(centres, germinated, strict=True):
        cv2.circle(image, centre.astype(int).tolist(), diameter_px // 2, (0, 250 if is_germinated else 60, 250), -1)
    return image


@pytest.mark.parametrize(("size", "diameter_px"), [((5472, 3648), 150), ((5472, 3648), 36), ((640, 900), 18)])
def test_each_seed_is_detected_once_across_tile_boundaries(size, diameter_px, rng):
    lattice = np.stack(np.meshgrid(*(np.arange(1, side / diameter_px - 1, 2)[:22] for side in size)), 2).reshape(-1, 2)
    centres = (lattice + rng.uniform(-0.3, 0.3, lattice.shape)) * diameter_px
    germinated = rng.random(len(centres)) < 0.5
    detections = DishDetector(CARD, FakeDiscRuntime()).detect_seeds(draw_discs(size, centres, diameter_px, germinated))
    ious = compute_iou_matrix(build_boxes(centres, np.full(2, diameter_px)), detections.boxes)
    assert len(detections) == len(centres)
    assert ious.max(axis=1).min() > 0.7
    assert (detections.germinated[ious.argmax(axis=1)] == germinated).all()


def test_distant_dish_is_detected_without_scanning_blank_tiles():
    runtime = FakeDiscRuntime()
    centres = np.column_stack([np.arange(4000, 4480, 60), np.full(8, 1500)])
    detections = DishDetector(CARD, runtime).detect_seeds(draw_discs((5472, 3648), centres, 24, [True] * 8))
    np.testing.assert_allclose(np.sort(compute_box_centres(detections.boxes), axis=0), centres, atol=2)
    assert runtime.tile_count < 40


def test_scattered_dust_is_ignored_and_does_not_hide_a_close_seed():
    dust = draw_discs((3000, 2000), np.column_stack([np.arange(200, 2900, 300), np.full(9, 300)]), 14, [False] * 9)
    detector = DishDetector(CARD, FakeDiscRuntime())
    assert len(detector.detect_seeds(dust)) == 0
    assert (
        len(detector.detect_seeds(np.maximum(dust, draw_discs((3000, 2000), np.array([[900, 1200]]), 100, [True]))))
        == 1
    )


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 4000, 1), (700, 500, 1)])
def test_image_without_seeds_gives_no_detections(shape, rng):
    assert not len(DishDetector(CARD, FakeDiscRuntime()).detect_seeds(rng.integers(0, 160, shape, np.uint8)))


@given(st.integers(1, 9000), st.integers(1, 9000), st.floats(0.02, 1), st.floats(0, 0.999), st.floats(0, 0.999))
def test_each_point_belongs_to_exactly_one_tile(width, height, zoom, x_fraction, y_fraction):
    offsets = (
        np.array([width * x_fraction, height * y_fraction]) - compute_tile_centres(np.array([width, height]), zoom)
    ) * zoom + 1e-6
    assert (np.abs(offsets) < TILE_STEP_PX / 2).all(axis=1).sum() == 1


@given(st.floats(0.14, 1.5), st.floats(0, 6.3))
def test_extract_view_maps_points_by_its_transform(zoom, angle):
    transform = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    image = np.zeros((1401, 1403, 1), np.uint8)
    image[680:720, 690:730] = 255
    moments = cv2.moments(ImagePyramid(image).extract_view(np.array([700, 705]), transform, 128)[..., 0])
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    np.testing.assert_allclose(centre, 64 + transform @ [10, -5], atol=0.25)


def test_card_is_stored_with_released_keys():
    stored = CARD.model_dump()
    assert (stored["look_px"], stored["least_seed_px"], stored["least_seed_share"]) == (40, 40, 0.03)
    assert DishCard.model_validate(stored) == CARD


def test_calibration_tiles_contain_seeds_and_disagreement_rate_counts_changed_cells(tmp_path):
    path = tmp_path / "dish.png"
    runtime = FakeDiscRuntime()
    cv2.imwrite(str(path), draw_discs((900, 600), np.array([[100, 100], [700, 450]]), 40, [True, False]))
    tiles = collect_calibration_tiles(CARD, runtime, [path])
    assert CARD.accepts_inputs(tiles) and (tiles[..., 2].max(axis=(1, 2)) > 240).all()
    float_logits = runtime.compute_logits(tiles[:1])
    assert compute_disagreement_rate(float_logits, float_logits) == 0
    for field in (OBJECTNESS_INDEX, GERMINATED_INDEX):
        changed = float_logits.copy()
        changed[:, field::CELL_FIELD_COUNT] = (
            np.where(float_logits[:, OBJECTNESS_INDEX::CELL_FIELD_COUNT] > 0, -1, 1)
            * float_logits[:, field::CELL_FIELD_COUNT]
        )
        assert compute_disagreement_rate(float_logits, changed) > 0.95
    cv2.imwrite(str(path), np.zeros((50, 50), np.uint8))
    with pytest.raises(InputError, match="dish.png: the model finds no seed"):
        collect_calibration_tiles(CARD, runtime, [path])
