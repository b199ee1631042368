import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from lab_fixtures import command as command
from speckle_harness import VIABILITY_MODEL

from seedline.models.errors import InputError
from seedline.models.model_file import CPU_GRAPH, GPU_GRAPHS, read_model
from seedline.models.runtimes.tensorrt.builder import build_plan
from seedline.models.speckle.card import SpeckleCard
from seedline.models.speckle.dataset import read_speckle_dataset
from seedline.models.speckle.map_file import read_seed_maps
from seedline.models.speckle.map_types import MapKind
from seedline.models.training.methods.registry import train_model
from seedline.tools.cli.commands.draw import SyntheticDataKind, generate_synthetic_data


@pytest.fixture(scope="module")
def synthetic_maps(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speckle") / "maps"
    generate_synthetic_data(directory, SyntheticDataKind.SPECKLE, count=48, frames=32)
    return directory


@pytest.fixture
def editable_maps(tmp_path, synthetic_maps):
    return shutil.copytree(synthetic_maps, tmp_path / "data")


def edit_map_file(path, **changes):
    np.save(path, replace(read_seed_maps(path), **changes).to_record())


def test_one_simulated_seed_marks_dataset_as_simulated(editable_maps):
    paths = sorted(editable_maps.rglob("*.npy"))
    for path in paths[1:]:
        edit_map_file(path, simulated=False)
    assert read_speckle_dataset([editable_maps]).simulated
    paths[0].unlink()
    assert not read_speckle_dataset([editable_maps]).simulated


def test_duplicate_counts_once_and_is_rejected_in_another_class(editable_maps):
    shutil.copy(editable_maps / "dead/1.npy", editable_maps / "dead/copy.npy")
    assert len(read_speckle_dataset([editable_maps]).paths) == 96
    shutil.copy(editable_maps / "dead/1.npy", editable_maps / "viable/copy.npy")
    with pytest.raises(InputError, match="another class"):
        read_speckle_dataset([editable_maps])


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: edit_map_file(path, fps=60), "60 fps"),
        (lambda path: edit_map_file(path, brightness=15), "same exposure"),
        (lambda path: np.save(path, np.zeros((4, 9, 9))), "--seeds DIRECTORY"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
    ],
)
def test_incompatible_map_error_names_file(editable_maps, corrupt_file, message):
    corrupt_file(editable_maps / "viable/7.npy")
    with pytest.raises(InputError, match=f"7.npy.*{message}"):
        read_speckle_dataset([editable_maps])


@pytest.mark.training
def test_trained_model_predicts_viability_and_is_marked_simulated(command, synthetic_maps):
    # All ten folds are tested, so that the accuracy is measured on all 96 seeds.
    options = "--map", "fujii", "--size", 32, "--effort", 0.5
    status, output = command("train", synthetic_maps, "--method", "speckle", "--out", "m", *options)
    assert status == 0, output
    model = read_model("m", SpeckleCard)
    assert (model.card.simulated, model.card.map_kind, model.card.frame_count) == (True, MapKind.FUJII, 32)
    assert {CPU_GRAPH, *GPU_GRAPHS.values()} <= set(model.graphs)
    assert np.mean(model.held_out["logits"].argmax(axis=1) == model.held_out["label"]) > 0.65


@pytest.mark.rtx
@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize("precision", GPU_GRAPHS)
def test_tensorrt_builds_speckle_model(trt, precision):
    assert build_plan(trt, VIABILITY_MODEL.graphs[GPU_GRAPHS[precision]], VIABILITY_MODEL.card.input_shape, b"").plan


@pytest.mark.training
def test_compare_varies_one_parameter_at_a_time(command, tmp_path, synthetic_maps):
    options = "--map", "gd", "--map", "lstca", "--size", 32, "--folds", 2, "--effort", 0.01
    status, output = command("compare", synthetic_maps, "--method", "speckle", "--json", "folds.json", *options)
    assert status == 0, output
    trials = json.loads((tmp_path / "folds.json").read_text())["trials"]
    assert [(trial["map"], trial["frames"]) for trial in trials] == [("gd", 32), ("lstca", 32), ("gd", 16)]
    assert np.mean([fold["accuracy"] for fold in trials[0]["folds"]]) >= 0.5
    assert "Simulated" in output


@pytest.mark.training
def test_frame_count_that_is_not_stored_is_rejected(synthetic_maps):
    with pytest.raises(InputError, match="--frames 32, 16"):
        train_model(synthetic_maps, "speckle", frame_count=100)
