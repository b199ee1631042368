import json
import shutil

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, read_csv, render_seed_image
from lab_fixtures import CLASSES, DEMO_MODEL, force_unknown_predictions, write_class_directories
from lab_fixtures import command as command

from seedline.hardware.sim.belt.synthetic_seeds import SEED_CLASSES
from seedline.models.io.capture_metadata import write_capture_scale
from seedline.tools.lab.sample_composition import MOSTLY_UNKNOWN_WARNING


def test_csv_has_row_per_seed_and_per_empty_image(seedline, tmp_path, rng):
    (tmp_path / "lot/nested").mkdir(parents=True)
    for label in SEED_CLASSES:
        image = render_seed_image(label, rng, (240, 240, 240), columns=3)
        cv2.imwrite(str(tmp_path / f"lot/nested/{label}.png"), image)
    cv2.imwrite(str(tmp_path / "=empty.png"), np.full((80, 80, 3), 200, np.uint8))
    seedline("classify", RECIPE.model, "lot", "=empty.png", "--csv", "out.csv")
    *seed_rows, empty_row = read_csv(tmp_path / "out.csv")
    assert len(seed_rows) == 15
    assert all(row["file"] == f"lot/nested/{row['label']}.png" for row in seed_rows)
    assert sum(float(seed_rows[0][f"p_{label}"]) for label in SEED_CLASSES) == pytest.approx(1, abs=1e-3)
    assert (empty_row["file"], empty_row["label"]) == ("'=empty.png", "")


def test_damaged_image_leaves_existing_output_unchanged(seedline, tmp_path):
    (tmp_path / "bad.jpg").write_text("not an image")
    (tmp_path / "out.csv").write_text("earlier")
    assert "bad.jpg" in seedline.run_expecting_error("classify", RECIPE.model, "bad.jpg", "--csv", "out.csv")
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_composition_and_annotated_images_are_written(command, tmp_path):
    write_class_directories(tmp_path / "data", 1, columns=5)
    shutil.copy(tmp_path / "data/wheat/0.png", tmp_path / "data/wheat/0.PNG")
    options = "--json", "c.json", "--csv", "c.csv", "--annotate", "annotated"
    status, output = command("classify", RECIPE.model, "data", *options)
    assert status == 0
    assert "wheat 10 50.0% 29.9% to 70.1%" in output
    composition = json.loads((tmp_path / "c.json").read_text())
    assert [composition["classes"][name]["seeds"] for name in CLASSES] == [5, 5, 10]
    assert len(read_csv(tmp_path / "c.csv")) == 20
    assert len([cv2.imread(str(path)).shape for path in tmp_path.glob("annotated/*/*.jpg")]) == 4
    assert command("classify", RECIPE.model, "data", "--annotate", "data")[0] == 2


def test_capture_scale_is_used_and_mostly_unknown_sample_warns(command, tmp_path, monkeypatch):
    for path in write_class_directories(tmp_path / "data", 1, columns=4).glob("*/*.png"):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    for directory in (tmp_path / "data").iterdir():
        write_capture_scale(directory, 2 * DEMO_MODEL.card.photo_mm_per_px)
    assert "wheat 4 33.3%" in command("classify", RECIPE.model, "data")[1]
    assert "Accuracy 100.0%" in command("evaluate", RECIPE.model, "data")[1]
    force_unknown_predictions(monkeypatch, len(DEMO_MODEL.card.classes))
    assert MOSTLY_UNKNOWN_WARNING in command("classify", RECIPE.model, "data")[1]
