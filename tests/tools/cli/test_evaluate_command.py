import json
from dataclasses import replace

import cv2
import pytest
from lab_fixtures import DEMO_MODEL, write_class_directories
from lab_fixtures import command as command

from seedline.models.evaluation.fingerprints import compute_fingerprints
from seedline.models.io.images import read_image
from seedline.models.model_file import write_model
from seedline.models.segmentation.cutouts import extract_image_cutouts


@pytest.fixture
def evaluation_runner(command, tmp_path):
    """A function that evaluates a model on the directory `data`, and returns the JSON result and the output."""

    def run_evaluation(model=DEMO_MODEL, *options):
        with (tmp_path / "m.model").open("wb") as file:
            write_model(model, file)
        status, output = command("evaluate", "m.model", "data", "--json", "e.json", *options)
        assert status == 0, output
        return json.loads((tmp_path / "e.json").read_text()), output

    write_class_directories(tmp_path / "data", 3, columns=4)
    return run_evaluation


def test_mislabelled_image_appears_in_every_metric(evaluation_runner, tmp_path):
    (tmp_path / "data/vetch/0.png").rename(tmp_path / "data/wheat/<b>stray.png")
    result, _ = evaluation_runner(DEMO_MODEL, "--html", "e.html")
    wheat = result["classes"]["wheat"]
    vetch = result["classes"]["vetch"]
    confusion = result["confusion"]
    assert (wheat["recall"]["share"], wheat["precision"]["share"]) == (12 / 16, 1)
    assert (vetch["recall"]["share"], vetch["precision"]["share"]) == (1, 8 / 12)
    assert confusion["seeds"][confusion["rows"].index("wheat")][confusion["columns"].index("vetch")] == 4
    errors = {(error["file"], error["label"]) for error in result["worst_mistakes"]}
    assert errors == {("data/wheat/<b>stray.png", "vetch")}
    for point in wheat["purity_against_loss"]:
        assert point["purity"]["share"] == 1
        assert point["loss"]["share"] >= 0.25
    html = (tmp_path / "e.html").read_text()
    assert "&lt;b&gt;stray.png" in html
    assert "<b>stray" not in html
    assert "http:" not in html and "https:" not in html


def test_training_seeds_are_reported_and_excluded(evaluation_runner, tmp_path):
    training_image = read_image(tmp_path / "data/wheat/1.png")
    (tmp_path / "data/wheat/1.png").unlink()
    cv2.imwrite(str(tmp_path / "data/wheat/renamed.jpg"), training_image)
    fingerprints = compute_fingerprints(extract_image_cutouts(training_image))
    result, output = evaluation_runner(replace(DEMO_MODEL, fingerprints=fingerprints))
    assert result["duplicates"] == {"checked": True, "seeds": 4, "left_out": True, "files": ["data/wheat/renamed.jpg"]}
    assert result["seeds"] == 32
    assert "trained on 4 of these seeds" in output

    all_cutouts = [cutout for path in tmp_path.glob("data/*/*") for cutout in extract_image_cutouts(read_image(path))]
    result, output = evaluation_runner(replace(DEMO_MODEL, fingerprints=compute_fingerprints(all_cutouts)))
    assert result["seeds"] == 36
    assert "too optimistic" in output


def test_directory_without_class_counts_only_as_off_type(evaluation_runner, command, tmp_path):
    (tmp_path / "data/vetch").rename(tmp_path / "data/stones")
    (tmp_path / "data/wheat").rename(tmp_path / "data/WHEAT")
    result, output = evaluation_runner()
    assert (result["accuracy"]["share"], result["other_folders"]["stones"]["seeds"]) == (1, 12)
    assert "no class for stones" in output
    status, output = command("evaluate", "m.model", "data/stones")
    assert status == 2
    assert "no directory is named for one of the model's classes" in output
