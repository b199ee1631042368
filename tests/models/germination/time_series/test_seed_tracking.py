"""Tracking of seeds through a time series, its corrections, and the statistics of the result."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import Detections, build_boxes
from seedline.models.germination.statistics import GerminationIndices
from seedline.models.germination.time_series.corrections import apply_corrections, read_corrections
from seedline.models.germination.time_series.results import compute_germination_result
from seedline.models.germination.time_series.row_layout import group_into_rows
from seedline.models.germination.time_series.schedule import TimedImage
from seedline.models.germination.time_series.tracking import track_seeds
from seedline.tools.synthetic.dish_model import generate_dish

HOURS = (0, 24, 36, 48, 60, 72)
IMAGES = [TimedImage(Path(f"{hours}h.jpg"), hours) for hours in HOURS]


def make_detections(points, germinated):
    centres = np.stack([points.real, points.imag], 1)
    return Detections(
        build_boxes(centres, np.full_like(centres, 30)), np.ones(len(points)), np.where(germinated, 0.99, 0.01)
    )


def generate_seeds(rng, seed_count=50, column_count=None):
    """Return positions in pixels, and the index of the first image with each radicle, or len(HOURS) for none."""
    dish = generate_dish(rng, seed_count, column_count=column_count)
    positions = np.array([complex(*seed.centre_mm) for seed in dish.seeds])
    return 12 * positions + (900 + 600j), np.searchsorted(HOURS, [seed.emergence_h for seed in dish.seeds])


def get_emergence_indices(dish, positions):
    """Return the emergence index of the seed nearest to each of `positions`."""
    nearest = [
        min(dish.seeds, key=lambda seed, position=position: abs(seed.position - position)) for position in positions
    ]
    return np.array([len(HOURS) if seed.emergence_index is None else seed.emergence_index for seed in nearest])


@pytest.mark.parametrize(("seed_count", "column_count"), [(10, None), (50, None), (50, 10), (100, 10)])
@pytest.mark.parametrize("random_seed", range(3))
def test_seeds_are_tracked_despite_rotation_and_detection_errors(seed_count, column_count, random_seed):
    rng = np.random.default_rng(random_seed)
    positions, emergence = generate_seeds(rng, seed_count, column_count)
    detections = [make_detections(positions, emergence == 0)]
    for index in range(1, len(HOURS)):
        is_detected = np.arange(seed_count) != index if index < 4 else np.ones(seed_count, bool)  # one missed seed
        points = np.append(positions[is_detected], 500 * np.exp(2j * index) + 900 + 600j)  # one false detection
        points += rng.normal(0, 1, (len(points), 2)) @ [1, 1j]
        moved = points * rng.uniform(0.5, 1.5) * np.exp(2j * np.pi * rng.random()) + rng.normal(0, 300)
        detections.append(
            make_detections(moved, np.append(emergence[is_detected] <= index, False))[rng.permutation(len(points))]
        )
    dish = track_seeds("A", IMAGES, detections)
    is_delayed = (emergence == np.arange(seed_count)) & (emergence < 4)  # missed just as it emerged
    assert (len(dish.seeds), dish.warnings) == (seed_count, [])
    assert get_emergence_indices(dish, positions).tolist() == np.where(is_delayed, emergence + 1, emergence).tolist()


def test_seeds_removed_after_germination_are_counted(rng):
    positions, emergence = generate_seeds(rng)
    dish = track_seeds(
        "A",
        IMAGES,
        [
            make_detections(positions[emergence >= index] + 40 * index, emergence[emergence >= index] == index)
            for index in range(len(HOURS))
        ],
    )
    assert get_emergence_indices(dish, positions).tolist() == emergence.tolist()


@pytest.mark.parametrize("first_h", [0, 36])
def test_seeds_removed_at_first_image_are_counted(rng, first_h):
    positions, emergence = generate_seeds(rng)
    emergence = emergence.clip(2) - 2
    images = [TimedImage(Path(f"{index}.jpg"), first_h + 12 * index) for index in range(4)]
    dish = track_seeds(
        "A",
        images,
        [make_detections(positions[emergence >= index], emergence[emergence >= index] == index) for index in range(4)],
    )
    assert (len(dish.seeds), dish.new_radicle_counts) == (50, np.bincount(emergence)[:4].tolist())


@pytest.mark.parametrize("column_count", [None, 10])
@pytest.mark.parametrize("random_seed", range(3))
def test_few_remaining_seeds_are_tracked_through_rotation(column_count, random_seed):
    rng = np.random.default_rng(random_seed)
    positions = generate_seeds(rng, column_count=column_count)[0]
    emergence = rng.permutation(np.repeat([1, 2, 3, 4, 6], [30, 14, 2, 1, 3]))
    detections = [
        make_detections(positions[emergence >= index] * np.exp(2j * index), emergence[emergence >= index] == index)
        for index in range(len(HOURS))
    ]
    assert get_emergence_indices(track_seeds("A", IMAGES, detections), positions).tolist() == emergence.tolist()


def test_rolled_seed_keeps_its_number_and_is_flagged(rng):
    positions, emergence = generate_seeds(rng, column_count=10)
    rolled = np.append(positions[0] - 150, positions[1:])
    dish = track_seeds(
        "A",
        IMAGES,
        [make_detections(rolled if index > 2 else positions, emergence <= index) for index in range(len(HOURS))],
    )
    assert (len(dish.tracks), dish.seeds[0].review_reason, len(dish.seeds[0].observations)) == (50, "moved", len(HOURS))


def test_single_false_positive_does_not_germinate_a_seed(rng):
    positions, _ = generate_seeds(rng, 10)
    dish = track_seeds(
        "A", IMAGES, [make_detections(positions, np.full(10, index == 2)) for index in range(len(HOURS))]
    )
    assert sum(dish.new_radicle_counts) == 0


def test_ambiguous_grid_uses_smallest_rotation_and_warns():
    grid = (np.arange(10) + 1j * np.arange(5)[:, None]).ravel() * 80
    dish = track_seeds(
        "A", IMAGES[:2], [make_detections(grid, np.zeros(50)), make_detections(grid * np.exp(0.5j), np.arange(50) < 7)]
    )
    assert [seed.number for seed in dish.seeds if seed.emergence_index] == [1, 2, 3, 4, 5, 6, 7]
    assert "more than one way round" in dish.warnings[0]


def test_one_image_of_another_dish_is_skipped_and_a_majority_is_refused(rng):
    same_dish = make_detections(generate_seeds(rng)[0], np.zeros(50))
    other_dishes = [make_detections(generate_seeds(rng)[0], np.ones(50)) for _ in range(2)]
    dish = track_seeds("A", IMAGES[:3], [same_dish, other_dishes[0], same_dish])
    assert (sum(dish.new_radicle_counts), len(dish.images)) == (0, 2)
    assert "24h.jpg" in dish.warnings[0]
    with pytest.raises(InputError, match="24h.jpg: its seed positions do not match those in 0h.jpg"):
        track_seeds("A", IMAGES[:3], [same_dish, *other_dishes])


def test_different_dishes_with_same_grid_give_a_warning(rng):
    dishes = [generate_seeds(rng, column_count=10) for _ in range(3)]
    result = compute_germination_result(
        [track_seeds("A", IMAGES[1:4], [make_detections(positions, emergence <= 2) for positions, emergence in dishes])]
    )
    assert any("different dishes" in warning for warning in result.warnings)


def test_indices_are_omitted_when_hour_0_shows_radicles(rng):
    positions, emergence = generate_seeds(rng)
    result = compute_germination_result(
        [
            track_seeds(
                "A",
                IMAGES[:2],
                [make_detections(positions, emergence <= 3), make_detections(positions, emergence <= 4)],
            )
        ]
    )
    assert result.total.indices == GerminationIndices()
    assert result.total.count.germinated_count == (emergence <= 4).sum()
    assert "--sown" in result.warnings[0]


@given(st.integers(1, 60), st.integers(4, 10), st.floats(-15, 15), st.integers(0, 1000))
def test_tilted_rows_are_grouped_in_sowing_order(seed_count, column_count, tilt_deg, random_seed):
    rng = np.random.default_rng(random_seed)
    positions = (
        np.arange(seed_count) % column_count
        + 1j * (np.arange(seed_count) // column_count)
        + rng.uniform(-0.1, 0.1, (seed_count, 2)) @ [1, 1j]
    )
    shuffle = rng.permutation(seed_count)
    rows, is_regular = group_into_rows(80 * positions[shuffle] * np.exp(1j * np.radians(tilt_deg)))
    assert is_regular
    assert shuffle[np.concatenate(rows)].tolist() == list(range(seed_count))


@pytest.fixture
def correct_dish(rng, tmp_path):
    def apply_rows(*rows):
        positions, _ = generate_seeds(rng, 10, 5)
        dish = track_seeds(
            "A", IMAGES, [make_detections(positions, (np.arange(10) < 2) & (index > 1)) for index in range(len(HOURS))]
        )
        (path := tmp_path / "corrections.csv").write_text("\n".join(["Dish;Seed;State;Hours", *rows]))
        apply_corrections([dish], read_corrections(path, ["A"]), {})
        return dish

    return apply_rows


def test_corrections_override_the_model(correct_dish):
    dish = correct_dish("A;1;Not germinated", "a;2;germinated;47,5", "A;3;germinated", "A;4;not a seed", "A;new;dead")
    assert [(seed.number, seed.emergence_index) for seed in dish.seeds if seed.is_corrected] == [
        (1, None),
        (2, 3),
        (3, 5),
        (11, None),
    ]
    assert (len(dish.seeds), dish.new_radicle_counts) == (10, [0, 0, 0, 1, 0, 1])


@pytest.mark.parametrize("row", ["B;1;dead", "A;11;dead", "A;1.5;dead", "A;1;perhaps", "A;1;germinated;500"])
def test_invalid_correction_error_names_its_line(correct_dish, row):
    with pytest.raises(InputError, match="corrections.csv, line 2: "):
        correct_dish(row)
