"""Fixtures and data for the tests of train, export, quantize, evaluate and classify."""

import sys

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, render_seed_image

from seedline.models.classifier import classify_images
from seedline.models.model_file import CropCard, read_model
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.dataset import read_image_dataset
from seedline.tools.cli import main as cli

CLASSES = "mouldy", "vetch", "wheat"
CLASS_BACKGROUNDS = {"wheat": (200, 70, 20), "mouldy": (20, 20, 20), "vetch": (235, 235, 235)}
DEMO_MODEL = read_model(RECIPE.model, CropCard)
_SEEDS_PER_TEST_IMAGE = 20


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """A function that runs `seedline` in this process, in `tmp_path`, and returns its exit status and output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["seedline", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.chdir(tmp_path)
    return run_command


def ignore_progress(*_):
    pass


def force_unknown_predictions(monkeypatch, class_count):
    """Make ONNX Runtime report every object as unknown."""
    compute_logits = OnnxRuntime.compute_logits

    def compute_unknown_logits(*arguments):
        return np.pad(compute_logits(*arguments)[:, :class_count], ((0, 0), (0, 1)), constant_values=99)

    monkeypatch.setattr(OnnxRuntime, "compute_logits", compute_unknown_logits)


def write_class_directories(directory, image_count, columns=1, classes=CLASSES):
    """Write `image_count` images of `columns` seeds for each of `classes`, all on the same background."""
    rng = np.random.default_rng(3)
    for label in classes:
        (directory / label).mkdir(parents=True)
        for index in range(image_count):
            cv2.imwrite(str(directory / label / f"{index}.png"), render_seed_image(label, rng, columns=columns))
    return directory


def write_confounded_dataset(directory, rng, image_count=2, columns=1):
    """Write class directories in which the background identifies the class, which a model must not exploit."""
    for label, background in CLASS_BACKGROUNDS.items():
        (directory / label).mkdir(parents=True)
        for index in range(image_count):
            cv2.imwrite(str(directory / label / f"{index}.png"), render_seed_image(label, rng, background, columns))
    return directory


def read_dataset(directory):
    return read_image_dataset([directory], ignore_progress)


def classify_new_seeds(model, label, rng, background=CLASS_BACKGROUNDS["wheat"], seed_count=400):
    """Return the predictions for `seed_count` newly rendered seeds of the class `label`.

    Trained weights depend on the CPU's precision and kernels, so tests bound a rate and not the outcome of particular
    seeds. With 400 seeds, a rate near 95% has a standard error of 1%.
    """
    image_count = seed_count // _SEEDS_PER_TEST_IMAGE
    images = [render_seed_image(label, rng, background, _SEEDS_PER_TEST_IMAGE) for _ in range(image_count)]
    predictions = classify_images(model, images)
    assert len(predictions) == seed_count
    return predictions
