"""The public functions for models, called as docs/api.md describes them."""

import json

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, make_background, read_csv, render_seed_image
from lab_fixtures import write_class_directories

import seedline as api

MODEL_PATH = str(RECIPE.model)


@pytest.fixture
def image_path(tmp_path, rng):
    path = tmp_path / "vetch.png"
    cv2.imwrite(str(path), render_seed_image("vetch", rng, columns=3))
    return path


def test_paths_strings_arrays_and_directories_give_the_same_predictions(image_path):
    model = api.load_model(MODEL_PATH)
    image = cv2.imread(str(image_path))
    expected = api.classify_images(model, [image_path])
    assert [seed.label for seed in expected] == ["vetch"] * 3
    for images in ([str(image_path)], str(image_path), image_path.parent, iter([image_path])):
        assert api.classify_images(MODEL_PATH, images) == expected
    for images in ([image], image, image[np.newaxis]):
        assert api.classify_images(model, images) == [seed._replace(path=None) for seed in expected]


def test_predictions_equal_those_of_the_command(seedline, image_path, tmp_path):
    seedline("classify", MODEL_PATH, image_path, "--csv", "seeds.csv")
    model = api.load_model(MODEL_PATH)
    for row, seed in zip(read_csv(tmp_path / "seeds.csv"), api.classify_images(model, image_path), strict=True):
        assert row["label"] == seed.label
        assert [float(row[f"p_{name}"]) for name in model.card.classes] == pytest.approx(seed.probabilities, abs=1e-5)


def test_image_index_counts_images_without_seeds(image_path):
    with api.Classifier(MODEL_PATH, runtime="onnxruntime", precision="fp32") as classifier:
        seeds = classifier.classify_images([make_background((150, 80, 30)), image_path])
        assert "FP32" in classifier.runtime_name
    assert [seed.image_index for seed in seeds] == [1, 1, 1]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ("missing.png", {}, "missing.png"),
        ([np.zeros((50, 50, 3), np.float32)], {}, "uint8"),
        ([np.zeros((50, 50, 7), np.uint8)], {}, "shape"),
        ([None], {}, "None"),  # what cv2.imread returns for a missing file
        ([], {"mm_per_px": -1}, "mm_per_px"),
        ([], {"runtime": "cuda"}, "runtime: 'cuda'"),
        ([], {"precision": "int4"}, "precision: 'int4'"),
    ],
)
def test_invalid_argument_raises_input_error(images, options, message):
    with pytest.raises(api.InputError, match=message):
        api.classify_images(MODEL_PATH, images, **options)


def test_opencv_thread_count_is_restored(image_path):
    original_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        api.classify_images(MODEL_PATH, image_path)
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(original_count)


def test_evaluation_equals_that_of_the_command(seedline, tmp_path):
    data = write_class_directories(tmp_path / "data", 4)
    seedline("evaluate", MODEL_PATH, data, "--json", "evaluation.json")
    result = api.evaluate_model(MODEL_PATH, str(data))
    assert result.seed_count == 12
    assert json.loads(json.dumps(result.to_json())) == json.loads((tmp_path / "evaluation.json").read_text())


def test_unknown_training_option_lists_the_valid_ones(tmp_path):
    with pytest.raises(api.InputError, match="efort.*effort"):
        api.train_model(tmp_path, efort=2)
