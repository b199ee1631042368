"""Conversion of a float graph to FP16. A strongly typed TensorRT build takes every precision from the graph."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from seedline.models.arrays import Array
from seedline.models.training.graphs.editor import GraphEditor, TensorRanges, copy_node, is_float32_only

_FP16_SAFE_OPS = frozenset(
    {"Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Add", "Sub", "Mul", "Concat", "Resize"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "Transpose", "Reshape", "Flatten", "Slice", "Split", "Pad"}
)
_MAX_MAGNITUDE = 16_000.0  # a quarter of the FP16 maximum, as a margin for inputs beyond the calibration set


def convert_to_fp16(editor: GraphEditor, ranges: TensorRanges, layers: Sequence[NodeProto]) -> bytes:
    """Convert `layers` and the simple nodes between them to FP16, except where values would approach its limit."""
    layer_outputs = {layer.output[0] for layer in layers}
    nodes: list[NodeProto] = []
    constants: dict[str, Array] = {}
    converted: set[str] = set()

    def is_in_range(name: str) -> bool:
        values = editor.constants[name] if name in editor.constants else ranges[name]
        return bool(np.abs(values).max(initial=0) < _MAX_MAGNITUDE)

    def cast_to_fp16(name: str) -> str:
        if name in editor.constants:
            constants[f"{name}/half"] = editor.constants[name].astype(np.float16)
        elif name not in converted:
            producer = editor.producers.get(name)
            source = "crops" if producer and producer.op_type == "Cast" and producer.input == ["crops"] else name
            nodes.append(helper.make_node("Cast", [source], [f"{name}/half"], to=TensorProto.FLOAT16))
            converted.add(name)
        return f"{name}/half"

    for node in editor.nodes:
        # The other inputs of Resize are coordinates, which must be float32.
        data_inputs = node.input[:1] if node.op_type == "Resize" else node.input
        float_inputs = [name for name in data_inputs if name in editor.float_tensors]
        is_safe = node.op_type in _FP16_SAFE_OPS and node.output[0] in editor.body and not is_float32_only(node)
        is_selected = is_safe or node.output[0] in layer_outputs
        if not (
            is_selected
            and editor.float_tensors.issuperset([node.input[0], *node.output])
            and all(map(is_in_range, [*float_inputs, *node.output]))
        ):
            nodes.append(node)
            continue
        inputs = [cast_to_fp16(name) if name in float_inputs else name for name in node.input]
        nodes.append(copy_node(node, inputs, [f"{name}/half" for name in node.output]))
        converted.update(node.output)
        # Serialization drops the casts that no float32 node consumes.
        nodes += [helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT) for name in node.output]
    return editor.serialize_graph(nodes, constants)
