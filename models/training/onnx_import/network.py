"""Loading of an external ONNX classifier, and normalization of its input and output."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, compose, helper, numpy_helper, version_converter

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.runtimes.base import format_single_line
from seedline.models.runtimes.onnx_runtime import open_session

OPSET = 17
_MAX_FILE_BYTES = 1 << 30
_CHANNEL_COUNTS = (1, 3)
# For these operators, the softmax of the output equals that of the input.
_SOFTMAX_INVARIANT_OPS = frozenset({"Identity", "Softmax", "LogSoftmax"})
_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True, slots=True)
class ExternalNetwork:
    """An imported network. It takes a channels-first float batch `pixels`, and returns `logits`."""

    model: onnx.ModelProto
    input_shape: tuple[int, int, int]  # channels, rows, columns
    class_count: int
    session: onnxruntime.InferenceSession

    def compute_logits(self, pixels: Array) -> Array:
        """Run the network on each image of `pixels`, and return one row of logits per image."""
        return np.concatenate(
            [self.session.run(None, {"pixels": image[None]})[0] for image in pixels.astype(np.float32)]
        )


def read_external_network(path: Path, size: tuple[int, int] | None) -> ExternalNetwork:
    """Read and normalize the ONNX model at `path`. `size` is (rows, columns), for a dynamic input size."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Name an ONNX model.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path}: it is larger than {_MAX_FILE_BYTES >> 30} GB, the limit for a network.")
    try:
        model = _simplify_model(onnx.load(path, "protobuf"))
    except Exception as error:  # protobuf, onnx and the runtime share no narrower base
        raise InputError(
            f"{path}: it cannot be read as an ONNX model: {format_single_line(error)}. Export it again."
        ) from None
    if custom_ops := sorted({node.op_type for node in model.graph.node if node.domain}):
        raise InputError(
            f"{path}: TensorRT does not support {', '.join(custom_ops)}. Export it with the standard operators only."
        )
    if len(model.graph.input) != 1 or len(model.graph.input[0].type.tensor_type.shape.dim) != 4:
        raise InputError(f"{path}: it must have one input, a batch of images. Export the image classifier alone.")
    if len(model.graph.output) != 1:
        raise InputError(f"{path}: it has {len(model.graph.output)} outputs. Export it with the class scores alone.")
    shape = _normalize_input(path, model, size)
    try:
        return _normalize_output(path, model, shape)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path}: it cannot run on a batch of {shape[1]}x{shape[2]} images: {format_single_line(error)}. "
            "Check --size, or export it with a dynamic batch axis."
        ) from None


def _simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and batch normalization, as quantization requires, and prefix all names to avoid clashes."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    # Old exporters list weights too.
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 8)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < OPSET:
        model = version_converter.convert_version(model, OPSET)
        opset = OPSET
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{directory}/plain.onnx"
        options.log_severity_level = 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    model.ClearField("opset_import")
    model.opset_import.append(helper.make_opsetid("", opset))
    model.graph.ClearField("value_info")
    return compose.add_prefix(model, "network/", inplace=True)


def _normalize_input(path: Path, model: onnx.ModelProto, size: tuple[int, int] | None) -> tuple[int, int, int]:
    """Replace the model's input with a channels-first float batch of any size, and return one image's shape."""
    original_input = model.graph.input.pop()
    batch_size, *sides = (max(side.dim_value, 0) for side in original_input.type.tensor_type.shape.dim)
    channels_last = sides[0] not in _CHANNEL_COUNTS
    channels, rows, columns = np.roll(sides, 1 if channels_last else 0).tolist()
    if channels not in _CHANNEL_COUNTS:
        raise InputError(f"{path}: its input has no axis of 1 or 3 channels. Export it with a fixed number of them.")
    if size and (rows or size[0], columns or size[1]) != size:
        raise InputError(f"{path}: the network takes images of {rows}x{columns}, not {size[0]}x{size[1]}. Omit --size.")
    if not (size or (rows and columns)):
        raise InputError(
            f"{path}: the network takes images of any size. Give the one that it was trained on, with --size."
        )
    shape = channels, *(size or (rows, columns))
    model.graph.input.append(helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["seeds", *shape]))
    adapter_nodes = (
        [helper.make_node("Transpose", ["pixels"], ["laid_out"], perm=(0, 2, 3, 1))] if channels_last else []
    )
    adapter_nodes.append(
        helper.make_node(
            "Cast",
            ["laid_out" if adapter_nodes else "pixels"],
            [original_input.name],
            to=original_input.type.tensor_type.elem_type,
        )
    )
    for node in reversed(adapter_nodes):
        model.graph.node.insert(0, node)
    if batch_size:
        _make_batch_dynamic(model, batch_size)
    return shape


def _make_batch_dynamic(model: onnx.ModelProto, batch_size: int) -> None:
    """Replace the fixed `batch_size` that exporters write into each Reshape with 0, which copies the input's."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            first, *other_sides = numpy_helper.to_array(constants[node.input[1]]).tolist() or [None]
            if first == batch_size:
                node.input[1] = f"{node.output[0]}/shape"
                node.ClearField("attribute")
                model.graph.initializer.append(
                    numpy_helper.from_array(np.array([0, *other_sides], np.int64), node.input[1])
                )


def _normalize_output(path: Path, model: onnx.ModelProto, shape: tuple[int, int, int]) -> ExternalNetwork:
    """Make the model return logits. A final softmax or sigmoid is removed, since it saturates confident scores."""
    graph = model.graph
    producers = {name: node for node in model.graph.node for name in node.output}
    last_node = producers[name := graph.output[0].name]
    while last_node.op_type in _SOFTMAX_INVARIANT_OPS or last_node.op_type == "Sigmoid":
        last_node = producers[name := last_node.input[0]]
    graph.node.append(helper.make_node("Cast", [name], ["as_float"], to=TensorProto.FLOAT))
    graph.node.append(helper.make_node("Flatten", ["as_float"], ["logits"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["seeds", None]))

    session = open_session(model.SerializeToString())
    test_batch = np.random.default_rng(0).random((3, *shape), np.float32)
    scores, single_scores = (session.run(None, {"pixels": pixels})[0] for pixels in (test_batch, test_batch[2:]))
    if len(scores) != len(test_batch) or not np.allclose(scores[2:], single_scores, rtol=0.01, atol=0.01):
        raise InputError(
            f"{path}: an image's scores depend on its batch. Export the network for inference, with a dynamic batch."
        )
    if scores.shape[1] == 1:  # the log odds of the second class
        graph.node[-1].output[0] = "odds"
        graph.initializer.append(numpy_helper.from_array(np.array([[-0.5, 0.5]], np.float32), "halves"))
        graph.node.append(helper.make_node("Mul", ["odds", "halves"], ["logits"]))
    elif scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.01):  # a softmax built from other operators
        graph.node[-1].output[0] = "shares"
        graph.initializer.append(numpy_helper.from_array(np.array(_MIN_PROBABILITY, np.float32), "least_share"))
        graph.node.append(helper.make_node("Max", ["shares", "least_share"], ["some_shares"]))
        graph.node.append(helper.make_node("Log", ["some_shares"], ["logits"]))
    class_count = max(scores.shape[1], 2)
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = class_count
    return ExternalNetwork(model, shape, class_count, open_session(model.SerializeToString(), threads=0))
