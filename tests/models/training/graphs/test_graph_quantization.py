from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

import onnx
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, GPU_GRAPHS
from seedline.models.runtimes.tensorrt.builder import build_plan
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.quantization import make_disagreement_metric, quantize_graph, run_graph
from seedline.models.training.post_training_quantization import QuantizationResult, find_rejection_reason

CROPS = np.random.default_rng(0).integers(0, 256, (24, 16, 32, 4), np.uint8)


class SmallNetwork(nn.Module):
    """A network with the operators of one `family`: residual, mobile or detector."""

    def __init__(self, family):
        super().__init__()
        self.family = family
        self.stem = nn.Conv2d(4, 8, 3, 2, 1)
        self.wide = nn.Conv2d(16, 8, 1)
        self.head = nn.Conv2d(8, 3, 1)
        self.inner = nn.Conv2d(8, 8, 3, 1, 1, groups=8 if family == "mobile" else 1)

    def forward(self, pixels):
        maps = self.stem(pixels if self.family == "residual" else pixels / 255)
        if self.family == "detector":
            fine = functional.silu(maps)
            coarse = functional.interpolate(self.inner(functional.max_pool2d(fine, 2)), scale_factor=2.0)
            return self.head(self.wide(torch.cat([fine, coarse], 1))).flatten(1)
        maps = functional.hardswish(maps) if self.family == "mobile" else maps.relu()
        residual = (maps + self.inner(maps)).relu()
        return self.head(self.wide(torch.cat([residual, maps], 1)).relu()).mean((2, 3))


def build_graph(family):
    torch.manual_seed(0)
    return export_float_graph(SmallNetwork(family), CROPS.shape[1:])


def build_edited_graph(edit_graph):
    model = onnx.load_from_string(build_graph("residual"))
    edit_graph(model.graph)
    return model.SerializeToString()


def compute_relative_error(expected, actual):
    return float(np.abs(expected - actual).max() / np.abs(expected).max())


@pytest.fixture(scope="module", params=["residual", "mobile", "detector"])
def quantized(request):
    return quantize_graph(build_graph(request.param), CROPS, compute_relative_error, max_disagreement=0.05)


def test_every_network_family_is_fully_quantized_within_tolerance(quantized):
    expected = run_graph(FLOAT_GRAPH, quantized.graphs[FLOAT_GRAPH], CROPS)
    for name in (CPU_GRAPH, *GPU_GRAPHS.values()):
        assert quantized.metadata[name]["kept_in_float"] == []
        assert 0 < compute_relative_error(expected, run_graph(name, quantized.graphs[name], CROPS)) < 0.05


def test_onnx_runtime_fuses_every_layer_into_integer_kernel(quantized, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(quantized.graphs[CPU_GRAPH], options, providers=["CPUExecutionProvider"])
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert operators["QLinearConv"] == quantized.metadata[CPU_GRAPH]["layers"] >= 3
    assert operators["QLinearConcat"] == 1


@pytest.mark.rtx
@pytest.mark.skipif(not find_spec("tensorrt_rtx_bindings"), reason="needs the rtx extra")
@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_tensorrt_builds_every_network_family(quantized):
    import tensorrt_rtx_bindings

    for name in GPU_GRAPHS.values():
        assert build_plan(tensorrt_rtx_bindings, quantized.graphs[name], CROPS.shape[1:], b"").plan


def test_only_sensitive_layers_stay_in_float():
    def add_outlier_channel(graph):
        """Make one unused channel so large that the other channels of its layer get no resolution."""
        tensors = {tensor.name.removeprefix("network."): tensor for tensor in graph.initializer}
        for name, index, value in (("wide.bias", 0, 1e5), ("head.weight", np.s_[:, 0], 0)):
            values = numpy_helper.to_array(tensors[name]).copy()
            values[index] = value
            tensors[name].CopyFrom(numpy_helper.from_array(values, tensors[name].name))

    graph = build_edited_graph(add_outlier_channel)
    metadata = quantize_graph(graph, CROPS, compute_relative_error, max_disagreement=0.05).metadata
    assert sorted(metadata[CPU_GRAPH]["kept_in_float"]) == ["/network/head/Conv", "/network/wide/Conv"]
    assert all(record["drift"] <= 0.05 for record in metadata.values())
    assert metadata[GPU_GRAPHS["fp16"]]["drift"] > 0  # the value also exceeds FP16, but the other layers are converted


def test_bias_correction_avoids_float_fallback():
    inputs = np.full_like(CROPS, 100)
    inputs[:, 0, :2] = CROPS[:, 0, :2]
    graph = build_graph("residual")
    name = GPU_GRAPHS["int8"]

    def quantize_with_limit(limit, **options):
        return quantize_graph(
            graph, inputs, compute_relative_error, max_disagreement=limit, graph_names=[name], **options
        )

    limit = quantize_with_limit(1).metadata[name]["drift"] / 2
    corrected = quantize_with_limit(limit)
    assert corrected.metadata[name]["kept_in_float"] == []
    assert quantize_with_limit(limit, corrected_tensors=()).metadata[name]["kept_in_float"]
    expected = run_graph(FLOAT_GRAPH, graph, inputs)
    assert compute_relative_error(expected, run_graph(name, corrected.graphs[name], inputs)) < limit


def test_unknown_score_nodes_keep_float32_weights():
    def rename_node(graph):
        next(node for node in graph.node if "inner" in node.name).name = "unknown/inner"

    for serialized in quantize_graph(build_edited_graph(rename_node), CROPS, max_disagreement=1).graphs.values():
        graph = onnx.load_from_string(serialized).graph
        node = next(node for node in graph.node if node.name == "unknown/inner")
        data_types = [tensor.data_type for tensor in graph.initializer if tensor.name == node.input[1]]
        assert data_types == [onnx.TensorProto.FLOAT]


def test_disagreement_detects_unknown_score_shift_and_change_in_large_margin():
    metric = make_disagreement_metric(2)
    expected = np.array([[60.0, 0, -9]])
    assert metric(expected, expected) == 0
    assert metric(expected, np.array([[60.0, 0, 69]])) > 0.99
    assert metric(expected, np.array([[20.0, 0, -9]])) > 0.1


@pytest.mark.parametrize(
    ("disagreement", "changed_fraction", "is_rejected"), [(0.005, 0.012, False), (0.02, 0, True), (0.005, 0.05, True)]
)
def test_result_beyond_limit_on_check_inputs_is_rejected(disagreement, changed_fraction, is_rejected):
    results = {
        FLOAT_GRAPH: QuantizationResult(4, 1, 1, 0, 0),
        CPU_GRAPH: QuantizationResult(1, 1, 1, changed_fraction, disagreement),
    }
    assert bool(find_rejection_reason(results, 0.01, 1000)) == is_rejected
