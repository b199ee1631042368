"""End-to-end tests of the compact method.

The same random seed trains different weights in bfloat16 and in float32, and on different instruction sets. Each test
therefore bounds an error rate that is measured on hundreds of seeds.
"""

import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, run_simulated_lot
from lab_fixtures import CLASS_BACKGROUNDS, classify_new_seeds, read_dataset, write_confounded_dataset

from seedline.models.errors import InputError
from seedline.models.model_file import CropCard, read_model
from seedline.models.training.configs import CompactConfig
from seedline.models.training.methods.registry import train_model

pytest.importorskip("torch")
pytestmark = pytest.mark.training

from seedline.models.training.methods.compact import train as compact


def measure_recall(model, label, rng, background=CLASS_BACKGROUNDS["wheat"]):
    seeds = classify_new_seeds(model, label, rng, background)
    return np.mean([seed.label == label and not seed.is_unknown for seed in seeds])


def measure_unknown_rate(model, label, rng):
    return np.mean([seed.is_unknown for seed in classify_new_seeds(model, label, rng)])


def test_trained_model_ignores_backgrounds_and_rejects_unknown_species(seedline, tmp_path, rng):
    write_confounded_dataset(tmp_path / "data", rng, image_count=12, columns=8)
    assert "Recognised" in seedline("train", "data", "--out", "m.model", "--effort", 0.3, "--mm-per-px", 0.05)
    model = read_model(tmp_path / "m.model", CropCard)
    assert len(np.unique(model.held_out["source"])) == 36
    assert model.card.provenance["start"] == "scratch"
    assert not (tmp_path / "m.model.unfinished").exists()
    other_backgrounds = np.roll(list(CLASS_BACKGROUNDS.values()), 1, axis=0)
    for label, background in zip(CLASS_BACKGROUNDS, other_backgrounds, strict=True):
        assert measure_recall(model, label, rng, background) >= 0.9
    assert measure_unknown_rate(model, "wild-oat", rng) >= 0.98  # typically 0.9975, so any 20 seeds can hold a miss

    profile = make_belt_profile(simulation={"photos": tmp_path / "data", "photo_mm_per_px": 0.05, "touching": 0.05})
    recipe = RECIPE.model_copy(update={"model": tmp_path / "m.model", "good_loss": 0.02})
    summary = run_simulated_lot(profile, recipe).summary
    assert summary["off_types_ejected"] > 0.9
    assert summary["good_lost"] < 0.07


@pytest.fixture
def reduced_view_counts(monkeypatch):
    monkeypatch.setattr(compact, "_FEW_SHOT_TRAINING_VIEWS", 600)
    monkeypatch.setattr(compact, "_CALIBRATION_VIEWS", 64)


def test_five_seeds_per_class_suffice_without_scale(tmp_path, rng, reduced_view_counts):
    model = train_model(write_confounded_dataset(tmp_path, rng, image_count=5))
    assert model.card.provenance["start"] == "imagenet"
    for label in CLASS_BACKGROUNDS:
        assert measure_recall(model, label, rng) >= 0.85
    assert measure_unknown_rate(model, "wild-oat", rng) >= 0.85
    grey_rows = model.held_out[model.held_out["grey"]]
    assert np.mean(grey_rows["logits"][:, :-1].argmax(axis=1) == grey_rows["label"]) > 0.8


def test_good_only_model_rejects_off_types_on_belt(tmp_path, rng, reduced_view_counts):
    wheat_directory = write_confounded_dataset(tmp_path, rng, image_count=10, columns=8) / "wheat"
    train_model(wheat_directory, good_only=True, mm_per_px=0.05, output_path=tmp_path / "m.model")
    recipe = RECIPE.model_copy(update={"model": tmp_path / "m.model", "good_loss": 0.05})
    summary = run_simulated_lot(make_belt_profile(), recipe).summary
    assert summary["off_types_ejected"] > 0.9
    assert summary["good_lost"] < 0.12


def test_failed_weight_download_falls_back_to_scratch_only_in_auto_mode(tmp_path, rng, monkeypatch, caplog):
    def fail_download():
        raise InputError("weights could not be fetched")

    monkeypatch.setattr(compact, "FrozenBackbone", fail_download)
    dataset = read_dataset(write_confounded_dataset(tmp_path, rng))
    assert compact._load_backbone(dataset, CompactConfig()) is None  # noqa: SLF001
    assert "Training from scratch" in caplog.text
    with pytest.raises(InputError, match="could not be fetched"):
        train_model(tmp_path, initialization="imagenet")
