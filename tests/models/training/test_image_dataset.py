import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab_fixtures import ignore_progress, read_dataset, write_confounded_dataset

from seedline.models.errors import InputError
from seedline.models.training.class_balancing import sample_balanced
from seedline.models.training.dataset import get_source_name, read_image_dataset
from seedline.models.training.folds import assign_folds


@given(st.lists(st.lists(st.integers(1, 30), min_size=2, max_size=40), min_size=2, max_size=4))
def test_folds_keep_sources_intact_and_spread_every_class(source_sizes_by_class):
    source_sizes = np.concatenate(source_sizes_by_class)
    source_counts = [len(sizes) for sizes in source_sizes_by_class]
    labels = np.repeat(np.repeat(range(len(source_counts)), source_counts), source_sizes)
    sources = np.repeat(range(len(source_sizes)), source_sizes)
    folds = assign_folds(labels, sources, 3)
    assert all(len(set(folds[sources == source])) == 1 for source in set(sources))
    fold_counts = [len(set(folds[labels == label])) for label in range(len(source_counts))]
    assert fold_counts == [min(count, 3) for count in source_counts]


def test_rare_class_with_shared_sources_spans_two_folds():
    labels = np.array([0] * 8 + [1, 1])
    sources = np.array([*range(8), 0, 4])
    assert len(set(assign_folds(labels, sources, 4)[labels == 1])) == 2


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), st.integers(1, 200), st.integers(1, 8))
def test_balanced_sample_has_equal_classes_and_minimal_repeats(class_sizes, count, max_repeats):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    sample = sample_balanced(labels, np.arange(len(labels)), count, max_repeats, np.random.default_rng(0))
    repeats = np.bincount(sample, minlength=len(labels))
    for label, size in enumerate(class_sizes):
        assert repeats[labels == label].sum() == min(math.ceil(count / len(class_sizes)), max_repeats * size)
        assert np.ptp(repeats[labels == label]) <= 1


def test_dataset_is_grey_if_any_class_is_grey(tmp_path, rng):
    assert read_dataset(write_confounded_dataset(tmp_path, rng)).is_color
    for path in tmp_path.glob("vetch/*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    assert not read_dataset(tmp_path).is_color


def test_numbered_crops_of_one_photograph_share_source():
    source = get_source_name(Path("a/DSC1_idx1.jpg"))
    assert source == get_source_name(Path("b/dsc1_IDX20.JPG"))
    assert source != get_source_name(Path("a/DSC2_idx1.jpg"))
    assert get_source_name(Path("a/IMG_1.jpg")) != get_source_name(Path("a/IMG_2.jpg"))


def test_seeds_of_one_image_share_source_and_duplicate_is_skipped(tmp_path, rng):
    write_confounded_dataset(tmp_path, rng, columns=3)
    (tmp_path / "wheat/copy.png").write_bytes((tmp_path / "wheat/0.png").read_bytes())
    assert np.bincount(read_dataset(tmp_path).sources).tolist() == [3] * 6


@pytest.mark.parametrize(
    ("corrupt_data", "message"),
    [
        (lambda data: (data / "oats").mkdir(), "oats: this directory holds no"),
        (lambda data: (data / "wheat/0.png").unlink(), "all seeds of 'wheat' come from one photograph"),
        (lambda data: (data / "wheat/0.png").write_text("x"), "0.png: the file is damaged"),
        (lambda data: (data / "wheat/2.png").write_bytes((data / "vetch/0.png").read_bytes()), "is the same image"),
    ],
)
def test_invalid_data_error_names_cause(tmp_path, rng, corrupt_data, message):
    corrupt_data(write_confounded_dataset(tmp_path, rng))
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


def test_single_class_requires_good_only(tmp_path, rng):
    with pytest.raises(InputError, match="this is one class, 'wheat'.*--good-only"):
        read_dataset(write_confounded_dataset(tmp_path, rng) / "wheat")
    with pytest.raises(InputError, match="--good-only takes one class"):
        read_image_dataset([tmp_path], ignore_progress, good_only=True)
