"""The color correction of `classify` and `evaluate`."""

import dataclasses
import json

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, render_seed_image
from lab_fixtures import DEMO_MODEL, write_class_directories

from seedline.models.adaptation.correction import NO_CORRECTION
from seedline.models.adaptation.sample_fit import read_sampled_images
from seedline.models.classifier import ImageClassifier


def apply_camera(image, gain, gamma):
    return (255 * np.minimum(gain * image / 255, 1) ** gamma).round().astype(np.uint8)


def classify_labels(model, images):
    classifier = ImageClassifier(model)
    seeds = [seed for seeds in classifier.classify_images(images) for seed in seeds]
    return np.array(["unknown" if seed.is_unknown else seed.label for seed in seeds]), classifier.correction


@pytest.mark.parametrize("labels", [["wheat"] * 6, ["mouldy"] * 6, ["wheat", "mouldy", "shrivelled"] * 2])
@pytest.mark.parametrize(("gain", "gamma"), [(0.65, 1), (1, 2)])
def test_sample_under_another_camera_is_classified_correctly(labels, gain, gamma, rng):
    images = [apply_camera(render_seed_image(label, rng, columns=10), gain, gamma) for label in labels]
    predicted, correction = classify_labels(DEMO_MODEL, images)
    assert np.mean(predicted == np.repeat(labels, 10)) >= 0.9
    assert correction.gamma == pytest.approx(gamma, rel=0.3)


def test_matching_camera_small_sample_and_released_model_get_no_correction(rng):
    images = [render_seed_image("wheat", rng, columns=10) for _ in range(6)]
    dark_images = [apply_camera(image, 0.65, 1) for image in images]
    assert classify_labels(DEMO_MODEL, images)[1] == NO_CORRECTION
    assert classify_labels(DEMO_MODEL, dark_images[:1])[1] == NO_CORRECTION
    assert classify_labels(dataclasses.replace(DEMO_MODEL, appearance=None), dark_images)[1] == NO_CORRECTION


@pytest.mark.parametrize("image_count", [0, 1, 9, 500])
def test_each_image_is_read_once_and_returned_in_order(image_count):
    read_indices = []

    def read_images(indices):
        read_indices.extend(indices)
        return iter(indices)

    sample, results = read_sampled_images(range(image_count), read_images, lambda index: np.array([index]))
    assert list(results) == sorted(read_indices) == list(range(image_count))
    assert len(sample) >= min(image_count, 200)


def test_commands_report_the_correction(seedline, tmp_path):
    data = write_class_directories(tmp_path / "data", 2, columns=8)
    for path in data.rglob("*.png"):
        cv2.imwrite(str(path), apply_camera(cv2.imread(str(path)), 0.7, 1))
    for command in ("classify", "evaluate"):
        assert "exposure 0." in seedline(command, RECIPE.model, data, "--json", "result.json")
        result = json.loads((tmp_path / "result.json").read_text())
        assert result["correction"]["gains_bgr"] == pytest.approx([0.7] * 3, abs=0.06)
    assert result["accuracy"]["share"] > 0.9
