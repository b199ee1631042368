"""Indexing, rewriting and building ONNX graphs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from seedline.models.arrays import Array
from seedline.models.runtimes.base import compute_max_batch_size
from seedline.models.runtimes.onnx_runtime import open_session

# These tensor and node names are stored in model files, and `seedline quantize` looks them up.
LOGITS = "logits"
FLOAT32_PREFIX = "unknown/"  # nodes whose name starts with this stay in float32 in every graph
CLASS_SCORES = f"{FLOAT32_PREFIX}classes"  # the logits without the unknown score
EMBEDDING = f"{FLOAT32_PREFIX}embedding"
SQUARED_DISTANCES = f"{FLOAT32_PREFIX}squares"  # from the embedding to each class centre

_DENSE_OPS = frozenset({"Gemm", "MatMul"})
_AGGREGATING_OPS = _DENSE_OPS | {"Conv", "GlobalAveragePool", "ReduceMean"}
_MIN_DENSE_WEIGHT_COUNT = 500_000  # quantizing a smaller dense layer saves no measurable time

TensorRanges = dict[str, tuple[float, float]]
"""The minimum and the maximum value of each float tensor, by name."""


class GraphEditor:
    """An index of a float ONNX graph, for rewriting it in a lower precision.

    `layers` are the nodes that are worth quantizing. `body` is the names of their outputs and of all upstream tensors.
    The nodes after the last layer turn features into scores or boxes. They are cheap, and stay in float32.
    A node is identified by its first output, because its name is optional.
    """

    def __init__(self, graph: bytes) -> None:
        self._model = onnx.load_from_string(graph)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self._model.graph.initializer}
        inferred = onnx.shape_inference.infer_shapes(graph).graph
        self.float_tensors = {
            value.name
            for value in (*inferred.input, *inferred.value_info, *inferred.output)
            if value.type.tensor_type.elem_type == TensorProto.FLOAT
        }
        self.shapes = {  # without the batch dimension
            value.name: tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:])
            for value in inferred.value_info
        }
        self.has_uint8_input = inferred.input[0].type.tensor_type.elem_type == TensorProto.UINT8
        self.nodes = [node for node in inferred.node if not self._fold_constant(node)]
        self.float_tensors |= {name for name, value in self.constants.items() if value.dtype == np.float32}
        self._model.graph.ClearField("initializer")
        self._model.graph.ClearField("node")
        self._model.graph.ClearField("value_info")
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)
        aggregated = self.find_upstream(node.input[0] for node in self.nodes if node.op_type in _AGGREGATING_OPS)
        self.layers = [node for node in self.nodes if self._is_quantizable(node) and node.output[0] in aggregated]
        self.body = self.find_upstream(layer.output[0] for layer in self.layers)

    def find_upstream(self, tensors: Iterable[str]) -> set[str]:
        """Return the names in `tensors`, and those of all tensors that they are computed from."""
        return _find_dependencies(self.nodes, tensors)

    def measure_ranges(self, inputs: Array) -> TensorRanges:
        """Run the graph on `inputs`, and return the range of each float tensor."""
        names = [
            name for name in ("crops", *self.producers) if name in self.float_tensors and name not in self.constants
        ]
        probes = [
            helper.make_node(operator, [name], [f"{name}/{operator}"], keepdims=0)
            for name in names
            for operator in ("ReduceMin", "ReduceMax")
        ]
        session = open_session(self.serialize_graph([*self.nodes, *probes], {}, [probe.output[0] for probe in probes]))
        batches = split_small_batches(inputs)
        extremes = np.array([session.run(None, {"crops": batch}) for batch in batches]).reshape(len(batches), -1, 2)
        return {
            name: (float(low), float(high))
            for name, low, high in zip(names, extremes[..., 0].min(axis=0), extremes[..., 1].max(axis=0), strict=True)
        }

    def serialize_graph(
        self,
        nodes: Sequence[NodeProto],
        constants: dict[str, Array],
        outputs: Sequence[str] = (),
        inputs: Sequence[str] = (),
    ) -> bytes:
        """Return a graph of `nodes`, without the nodes and constants that its outputs do not depend on.

        `constants` and `inputs` are added to the original graph's. `outputs`, if given, replace the original outputs.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        if outputs:
            model.graph.ClearField("output")
        for values, names in ((model.graph.input, inputs), (model.graph.output, outputs)):
            values.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
        required = _find_dependencies(nodes, (output.name for output in model.graph.output))
        model.graph.node.extend(node for node in nodes if not required.isdisjoint(node.output))
        model.graph.initializer.extend(
            numpy_helper.from_array(value, name)
            for name, value in (self.constants | constants).items()
            if name in required
        )
        return bytes(model.SerializeToString())

    def _fold_constant(self, node: NodeProto) -> bool:
        """Add the output of `node` to `constants` if it is constant, and return whether it is."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in self.constants:
            self.constants[node.output[0]] = self.constants[node.input[0]]
        return node.output[0] in self.constants

    def _is_quantizable(self, node: NodeProto) -> bool:
        if (
            node.op_type not in {"Conv", *_DENSE_OPS}
            or is_float32_only(node)
            or node.input[0] not in self.float_tensors
        ):
            return False
        if not all(name in self.constants for name in node.input[1:] if name):
            return False
        weights = self.constants[node.input[1]]
        return node.op_type == "Conv" or (weights.ndim == 2 and weights.size >= _MIN_DENSE_WEIGHT_COUNT)


class NodeBuilder:
    """Collects ONNX nodes and constants, so that a subgraph can be written as nested calls."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: str | float | Array, result: str = "", **attributes: Any) -> str:
        """Add a node and return its output name, which is `result` or else is generated from the prefix.

        An input that is not a name becomes a constant: int64 for an integer array, and otherwise float32.
        """
        name = f"{self._prefix}{len(self.nodes)}"
        input_names = [self._resolve_input(f"{name}/{index}", value) for index, value in enumerate(inputs)]
        self.nodes.append(helper.make_node(operator, input_names, [result or name], name, **attributes))
        return result or name

    def _resolve_input(self, constant_name: str, value: str | float | Array) -> str:
        if isinstance(value, str):
            return value
        dtype = np.int64 if isinstance(value, np.ndarray) and value.dtype.kind == "i" else np.float32
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), constant_name))
        return constant_name


def is_float32_only(node: NodeProto) -> bool:
    """Return whether `node` belongs to the unknown score, which is never quantized."""
    return bool(node.name.startswith(FLOAT32_PREFIX))


def copy_node(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> NodeProto:
    """Return a copy of `node` with other `inputs`, and optionally other `outputs`."""
    copy = helper.make_node(node.op_type, list(inputs), list(outputs or node.output), node.name, domain=node.domain)
    copy.attribute.extend(node.attribute)
    return copy


def split_small_batches(inputs: Array) -> list[Array]:
    """Split `inputs` into batches that are small enough for a large network's feature maps to stay in the CPU cache."""
    return np.array_split(inputs, math.ceil(len(inputs) / max(compute_max_batch_size(inputs.shape[1:]) // 16, 1)))


def replace_outputs(graph: bytes, tensors: Sequence[str]) -> bytes:
    """Return `graph` with `tensors` as its outputs."""
    model = onnx.load_from_string(graph)
    model.graph.ClearField("output")
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in tensors)
    return bytes(model.SerializeToString())


def add_offsets(graph: bytes, offsets: dict[str, Array]) -> bytes:
    """Return `graph` with each of `offsets` added to every row of the tensor that its key names."""
    model = onnx.load_from_string(graph)
    for name, offset in offsets.items():
        index = next(index for index, node in enumerate(model.graph.node) if name in node.output)
        model.graph.node[index].output[0] = f"{name}/uncorrected"
        model.graph.initializer.append(numpy_helper.from_array(offset, f"{name}/correction"))
        model.graph.node.insert(
            index + 1, helper.make_node("Add", [f"{name}/uncorrected", f"{name}/correction"], [name])
        )
    return bytes(model.SerializeToString())


def _find_dependencies(nodes: Sequence[NodeProto], tensors: Iterable[str]) -> set[str]:
    required = set(tensors)
    for node in reversed(nodes):
        if not required.isdisjoint(node.output):
            required.update(filter(None, node.input))
    return required
