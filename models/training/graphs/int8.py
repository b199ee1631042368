"""Conversion of a float graph to INT8. Q/DQ nodes are inserted where each runtime fuses them into integer kernels."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from seedline.models.arrays import Array
from seedline.models.training.graphs.editor import GraphEditor, TensorRanges, copy_node, is_float32_only

# These only move or select values, so their outputs keep the scale of their input.
_SCALE_PRESERVING_OPS = frozenset({"MaxPool", "Resize", "Transpose", "Reshape", "Flatten", "Slice", "Split"})
# ONNX Runtime has integer kernels for these.
_INTEGER_KERNEL_OPS = frozenset({"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"})
_CLAMPING_OPS = frozenset({"Relu", "Clip"})
_SATURATION_LIMITS = {"HardSwish": -3.0, "Sigmoid": -8.0}  # lower inputs all give the same output, so need no codes
_EPSILON = 1e-12
_MAX_CPU_WEIGHT_CODE = 63
_MAX_GPU_WEIGHT_CODE = 2 * _MAX_CPU_WEIGHT_CODE  # not 127, so that weights that are exact on the CPU stay exact

_QuantizationParameters = tuple[np.float32, np.uint8]  # scale and zero point


def quantize_for_cpu(editor: GraphEditor, ranges: TensorRanges, layers: Sequence[NodeProto]) -> bytes:
    """Quantize `layers` for ONNX Runtime, with uint8 activations that stay integers from layer to layer.

    Weights use 7 bits, because 8-bit products saturate on an x86 CPU without VNNI.
    """
    builder = _QuantizedGraphBuilder(editor)
    layer_outputs = {layer.output[0] for layer in layers}
    parameters = _plan_quantization(editor, ranges, layer_outputs)

    def quantize_input(name: str) -> str:
        if name not in parameters:
            return name
        return builder.dequantize_pixels(name) or builder.quantize_tensor(name, *parameters[name])

    for node in editor.nodes:
        inputs = [quantize_input(name) for name in node.input]
        if node.output[0] in layer_outputs:
            input_scale = parameters[node.input[0]][0]
            inputs[1], weight_scales = builder.quantize_weights(node, _MAX_CPU_WEIGHT_CODE, float(input_scale))
            if len(inputs) > 2 and inputs[2]:
                inputs[2] = builder.quantize_bias(node, weight_scales * input_scale)
        input_shape = editor.shapes.get(next(iter(node.input), ""), ())
        returns_to_float = not parameters.keys().isdisjoint(node.input) and node.output[0] not in parameters
        if node.op_type == "GlobalAveragePool" and returns_to_float and np.count_nonzero(input_shape) == 3:
            builder.add_matmul_pool(node, inputs[0])
        elif node.op_type == "Gather" and _trace_pixel_transposes(editor, node.input[0]) == []:
            # Gather from the uint8 input, so that only the selected values are cast.
            gather = copy_node(node, ["crops", inputs[1]], [f"{node.output[0]}/bytes"])
            builder.nodes += [gather, helper.make_node("Cast", gather.output, node.output, to=TensorProto.FLOAT)]
        else:
            builder.nodes.append(copy_node(node, inputs))
    return builder.serialize_graph()


def quantize_for_tensorrt(editor: GraphEditor, ranges: TensorRanges, layers: Sequence[NodeProto]) -> bytes:
    """Quantize `layers` for TensorRT, which requires zero points of 0 and float biases.

    Only a layer's input, its weights and the shortcut that is added to its output are quantized. The layer, its
    activation and the next quantizer are then adjacent, so TensorRT can fuse them.
    """
    builder = _QuantizedGraphBuilder(editor)
    layer_outputs = {layer.output[0] for layer in layers}

    def quantize_input(name: str) -> str:
        low, high = ranges[name]
        return builder.quantize_tensor(name, np.float32(max(-low, high, _EPSILON) / 127), np.int8(0))

    for node in editor.nodes:
        inputs = list(node.input)
        if node.output[0] in layer_outputs:
            inputs[0] = quantize_input(inputs[0])
            inputs[1] = builder.quantize_weights(node, _MAX_GPU_WEIGHT_CODE)[0]
        elif node.op_type == "Add" and node.output[0] in editor.body and not is_float32_only(node):
            fused = next((name for name in inputs if name in layer_outputs), None)
            inputs = [quantize_input(name) if fused and name != fused and name in ranges else name for name in inputs]
        builder.nodes.append(copy_node(node, inputs))
    return builder.serialize_graph()


def round_convolution_weights(weights: Array) -> Array:
    """Return the nearest float `weights` that both INT8 graphs represent exactly, with one scale per output channel."""
    magnitudes = np.abs(weights)
    scales = np.maximum(magnitudes.max(axis=(1, 2, 3), keepdims=True) / _MAX_CPU_WEIGHT_CODE, _EPSILON)
    codes = _round_preserving_sums(weights / scales, _MAX_CPU_WEIGHT_CODE)
    # The largest weight defines the scale, so it must keep the largest code.
    is_largest = magnitudes == magnitudes.max(axis=(1, 2, 3), keepdims=True)
    return np.where(is_largest, weights, codes * scales).astype(weights.dtype)


def _plan_quantization(
    editor: GraphEditor, ranges: TensorRanges, layer_outputs: set[str]
) -> dict[str, _QuantizationParameters]:
    """Return the scale and zero point of each tensor that is to be held as uint8."""
    parameters: dict[str, _QuantizationParameters] = {}
    feeds_layer = {editor.producers[name].input[0] for name in layer_outputs}
    integer_ops = _SCALE_PRESERVING_OPS | _INTEGER_KERNEL_OPS | _CLAMPING_OPS
    for node in reversed(editor.nodes):
        if node.op_type in integer_ops and not feeds_layer.isdisjoint(node.output):
            feeds_layer.update(node.input)

    def plan_tensor(name: str) -> None:
        low, high = (0.0, 255.0) if _trace_pixel_transposes(editor, name) is not None else ranges[name]
        low = min(max(low, _find_saturation_limit(editor, name)), 0.0)
        high = max(high, _EPSILON)
        parameters.setdefault(name, (np.float32((high - low) / 255), np.uint8(round(-255 * low / (high - low)))))

    for node in editor.nodes:
        if node.output[0] in layer_outputs:
            plan_tensor(node.input[0])
            plan_tensor(_skip_clamp(editor, node.output[0]))
        elif node.op_type == "GlobalAveragePool" and node.input[0] in parameters:
            plan_tensor(node.output[0])  # otherwise the whole map would be dequantized only to be averaged
        elif is_float32_only(node) or feeds_layer.isdisjoint(node.output):
            continue
        elif node.op_type in _SCALE_PRESERVING_OPS and node.input[0] in parameters:
            parameters |= dict.fromkeys(node.output, parameters[node.input[0]])
        elif node.op_type in _INTEGER_KERNEL_OPS and all(name in parameters for name in node.input):
            plan_tensor(_skip_clamp(editor, node.output[0]))
    return parameters


def _skip_clamp(editor: GraphEditor, name: str) -> str:
    """Return the output of the ReLU or Clip that alone consumes `name`, if any. A quantizer there replaces it."""
    consumers = editor.consumers[name]
    return str(consumers[0].output[0]) if len(consumers) == 1 and consumers[0].op_type in _CLAMPING_OPS else name


def _find_saturation_limit(editor: GraphEditor, name: str) -> float:
    """Return the value below which no consumer of the tensor `name` changes its output."""
    consumers = editor.consumers[name]
    sigmoids = {node.output[0] for node in consumers if node.op_type == "Sigmoid"}  # x * sigmoid(x) is SiLU
    relevant = [node for node in consumers if node.op_type != "Mul" or sigmoids.isdisjoint(node.input)]
    return min((_SATURATION_LIMITS.get(node.op_type, -np.inf) for node in relevant), default=-np.inf)


def _trace_pixel_transposes(editor: GraphEditor, name: str) -> list[NodeProto] | None:
    """If the tensor `name` is the uint8 input cast to float, return the transposes applied to it. Otherwise None."""
    producer = editor.producers.get(name)
    if producer is None:
        return None
    if producer.op_type == "Transpose":
        earlier = _trace_pixel_transposes(editor, producer.input[0])
        return None if earlier is None else [*earlier, producer]
    return [] if producer.op_type == "Cast" and producer.input == ["crops"] and editor.has_uint8_input else None


def _round_preserving_sums(weights: Array, max_code: int) -> Array:
    """Round `weights` so that each kernel keeps its sum, by reversing the roundings that were closest to a tie.

    Neighbouring pixels are correlated, so a kernel's rounding errors add up instead of cancelling. Plain rounding
    would shift a seed's apparent colour by as much as the difference between two varieties.
    """
    kernels = weights.reshape(*weights.shape[:2], -1)
    codes = np.rint(kernels)
    excess = np.rint((codes - kernels).sum(axis=2))
    has_excess = excess != 0
    signs = np.sign(excess[has_excess])[:, None]
    ranks = np.argsort(np.argsort((kernels[has_excess] - codes[has_excess]) * signs, axis=1), axis=1)
    codes[has_excess] -= signs * (ranks < np.abs(excess[has_excess])[:, None])  # the mask selects the codes to change
    return np.asarray(codes.clip(-max_code, max_code), np.int8).reshape(weights.shape)


class _QuantizedGraphBuilder:
    """Collects the nodes and constants of a Q/DQ graph. Each tensor name that a method returns is dequantized."""

    def __init__(self, editor: GraphEditor) -> None:
        self.nodes: list[NodeProto] = []
        self._editor = editor
        self._constants: dict[str, Array] = {}

    def quantize_tensor(self, name: str, scale: np.float32, zero_point: np.integer) -> str:
        """Add a Q/DQ pair for the activation `name`, unless it has one."""
        if f"{name}/scale" not in self._constants:
            self.nodes.append(
                helper.make_node("QuantizeLinear", [name, f"{name}/scale", f"{name}/zero"], [f"{name}/q"])
            )
            self._add_dequantize_node(name, f"{name}/q", np.array(scale), np.array(zero_point))
        return f"{name}/dq"

    def dequantize_pixels(self, name: str) -> str | None:
        """If `name` holds the input's pixels, dequantize the uint8 input directly. Otherwise return None."""
        transposes = _trace_pixel_transposes(self._editor, name)
        if transposes is None:
            return None
        if f"{name}/scale" not in self._constants:
            codes = "crops"
            for index, node in enumerate(transposes):
                transpose = copy_node(node, [codes], [f"{name}/bytes{index}"])
                codes = transpose.output[0]
                transpose.name = codes
                self.nodes.append(transpose)
            self._add_dequantize_node(name, codes, np.array(1, np.float32), np.array(0, np.uint8))
        return f"{name}/dq"

    def quantize_weights(self, layer: NodeProto, max_code: int, input_scale: float | None = None) -> tuple[str, Array]:
        """Quantize the weights of `layer` per output channel, and return their name and scales.

        With `input_scale`, the scales are large enough for the quantized bias to fit in 32 bits.
        """
        weights = self._editor.constants[layer.input[1]]
        name = f"{layer.output[0]}/weights"
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
        channel_axis = 0 if layer.op_type == "Conv" or is_transposed else 1
        other_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
        scales = np.maximum(np.abs(weights).max(axis=other_axes) / max_code, _EPSILON)
        if input_scale and len(layer.input) > 2 and layer.input[2]:
            scales = np.maximum(scales, np.abs(self._editor.constants[layer.input[2]]).ravel() / input_scale / 2**30)
        scales = scales.astype(np.float32)
        self._constants[name] = _round_preserving_sums(weights / np.expand_dims(scales, other_axes), max_code)
        return self._add_dequantize_node(name, name, scales, np.zeros(len(scales), np.int8), axis=channel_axis), scales

    def quantize_bias(self, layer: NodeProto, scales: Array) -> str:
        """Quantize the bias of `layer` to int32."""
        name = f"{layer.output[0]}/bias"
        self._constants[name] = np.rint(self._editor.constants[layer.input[2]].ravel() / scales).astype(np.int32)
        return self._add_dequantize_node(name, name, scales, np.zeros(len(scales), np.int32), axis=0)

    def add_matmul_pool(self, pool: NodeProto, input_name: str) -> None:
        """Replace a global average pool with a float MatMul, which can read the integer layers' channels-last data."""
        name = pool.output[0]
        channel_count, row_count, column_count = self._editor.shapes[pool.input[0]]
        position_count = row_count * column_count
        self._constants |= {
            f"{name}/flat_shape": np.array([0, position_count, channel_count]),
            f"{name}/mean_weights": np.full((1, position_count), 1 / position_count, np.float32),
            f"{name}/shape": np.array([0, channel_count, 1, 1]),
        }
        self.nodes += [
            helper.make_node("Transpose", [input_name], [f"{name}/last"], perm=(0, 2, 3, 1)),
            helper.make_node("Reshape", [f"{name}/last", f"{name}/flat_shape"], [f"{name}/rows"]),
            helper.make_node("MatMul", [f"{name}/mean_weights", f"{name}/rows"], [f"{name}/means"]),
            helper.make_node("Reshape", [f"{name}/means", f"{name}/shape"], [name]),
        ]

    def serialize_graph(self) -> bytes:
        """Return the finished graph."""
        return self._editor.serialize_graph(self.nodes, self._constants)

    def _add_dequantize_node(
        self, name: str, codes: str, scale: Array, zero_point: Array, axis: int | None = None
    ) -> str:
        self._constants |= {f"{name}/scale": scale, f"{name}/zero": zero_point}
        inputs = [codes, f"{name}/scale", f"{name}/zero"]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [f"{name}/dq"], axis=axis))
        return f"{name}/dq"
