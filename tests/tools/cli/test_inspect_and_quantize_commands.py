import json
from dataclasses import replace

import numpy as np
import pytest
from belt_harness import RECIPE
from lab_fixtures import DEMO_MODEL, force_unknown_predictions, write_class_directories
from lab_fixtures import command as command

from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, read_model, write_model


@pytest.mark.parametrize("path", sorted(RECIPE.model.parent.glob("*.model")), ids=lambda path: path.name)
def test_inspect_describes_every_model_kind(command, tmp_path, path):
    status, output = command("inspect", path, "--json", "i.json")
    assert status == 0
    info = json.loads((tmp_path / "i.json").read_text())
    assert FLOAT_GRAPH in info["graph_bytes"]
    assert all(word in output for word in (info["card"]["kind"], *info["card"]["classes"]))


def count_unknown_head_bytes(graph):
    import onnx

    tensors = onnx.load_from_string(graph).graph.initializer
    return sum(len(tensor.raw_data) for tensor in tensors if tensor.name.startswith("unknown/"))


@pytest.fixture
def float_model(tmp_path):
    with (tmp_path / "float.model").open("wb") as file:
        write_model(replace(DEMO_MODEL, graphs={FLOAT_GRAPH: DEMO_MODEL.graphs[FLOAT_GRAPH]}), file)
    write_class_directories(tmp_path / "data", 2, columns=10)


@pytest.mark.training
def test_float_model_warns_until_it_is_quantized(command, float_model, tmp_path):
    assert "not quantized, so it runs in FP32" in command("classify", "float.model", "data/wheat")[1]
    status, output = command("quantize", "float.model", "data", "--out", "int8.model", "--json", "q.json")
    assert status == 0, output
    graphs = json.loads((tmp_path / "q.json").read_text())["graphs"]
    head_bytes = count_unknown_head_bytes(DEMO_MODEL.graphs[FLOAT_GRAPH])  # these stay in float32 in every graph
    assert graphs[CPU_GRAPH]["size_bytes"] - head_bytes < (graphs[FLOAT_GRAPH]["size_bytes"] - head_bytes) / 2
    assert graphs[CPU_GRAPH]["accuracy"] == graphs[FLOAT_GRAPH]["accuracy"] > 0.9
    assert np.array_equal(read_model(tmp_path / "int8.model").held_out, DEMO_MODEL.held_out)
    assert "CPU, INT8" in command("classify", "int8.model", "data/wheat")[1]


@pytest.mark.training
def test_quantize_writes_nothing_on_excess_drift_or_unsuitable_data(command, float_model, tmp_path, monkeypatch):
    def assert_rejected(message, *arguments):
        status, output = command("quantize", "float.model", *arguments, "--out", "int8.model")
        assert status == 2
        assert message in output

    assert_rejected("no layer can be quantized", "data", "--most-drift", 0)
    force_unknown_predictions(monkeypatch, len(DEMO_MODEL.card.classes))
    assert_rejected("unlike the model's training seeds", "data")
    (tmp_path / "data/wheat/1.png").unlink()
    assert_rejected("10 seeds were found", "data/wheat")
    assert not (tmp_path / "int8.model").exists()
