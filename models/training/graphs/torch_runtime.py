"""A PyTorch interpreter for a model's FP16 graph. It is the baseline that the benchmark compares TensorRT with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch.nn import functional

from seedline.models.arrays import Array
from seedline.models.errors import InferenceError
from seedline.models.runtimes.base import compute_max_batch_size
from seedline.models.training.graphs.editor import GraphEditor

_Operation = Callable[..., torch.Tensor]
_SIMPLE_OPERATIONS: dict[str, _Operation] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Div": torch.div,
    "Exp": torch.exp,
    "HardSwish": functional.hardswish,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "GlobalAveragePool": lambda values: values.mean((2, 3), keepdim=True),
    "Flatten": lambda values: values.flatten(1),
    "Reshape": lambda values, shape: values.reshape([size or values.shape[axis] for axis, size in enumerate(shape)]),
}
_REDUCTIONS: dict[str, _Operation] = {
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda values, *arguments: values.square().sum(*arguments),
}
_DTYPES = {TensorProto.FLOAT: torch.float, TensorProto.FLOAT16: torch.half}


def has_cuda() -> bool:
    """Return whether PyTorch can use a CUDA device."""
    return torch.cuda.is_available()


class TorchRuntime:
    """Runs a graph in eager PyTorch, tuned as for a deployment so that the comparison is fair.

    Batch norm is folded, memory is channels-last, cuDNN autotunes its kernels, and crops are transferred as uint8
    through pinned memory. It is not thread-safe, and has the same maximum batch size as a TensorRT engine.
    """

    def __init__(self, graph: bytes, crop_shape: tuple[int, int, int], device: str) -> None:
        self.name = f"PyTorch {torch.__version__}, FP16"
        self._device = device
        editor = GraphEditor(graph)
        self._steps = [(_translate_node(node), list(node.input), node.output[0]) for node in editor.nodes]
        self._constants = {name: _convert_constant(value, device) for name, value in editor.constants.items()}
        max_batch_size = compute_max_batch_size(crop_shape)
        self._input_buffer = torch.empty(max_batch_size, *crop_shape, dtype=torch.uint8, pin_memory=device == "cuda")
        self._input_array = self._input_buffer.numpy()
        torch.backends.cudnn.benchmark = True

    @torch.inference_mode()
    def compute_logits(self, crops: Array) -> Array:
        """Run the graph on one batch of `crops`."""
        self._input_array[: len(crops)] = crops
        tensors = self._constants | {"crops": self._input_buffer[: len(crops)].to(self._device, non_blocking=True)}
        for operation, inputs, output in self._steps:
            tensors[output] = operation(*[tensors[name] for name in inputs])
        logits: Array = tensors["logits"].cpu().numpy()
        return logits


def _convert_constant(value: Array, device: str) -> Any:
    """Move a float constant to `device`. Integer constants are shapes and axes, and become Python values."""
    if value.dtype.kind != "f":
        return value.tolist()
    tensor = torch.tensor(value, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _translate_node(node: onnx.NodeProto) -> _Operation:
    attributes: dict[str, Any] = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    stride = attributes.get("strides", 1)
    pads = attributes.get("pads", [0] * 4)
    match node.op_type:
        case name if name in _SIMPLE_OPERATIONS:
            return _SIMPLE_OPERATIONS[name]
        case name if name in _REDUCTIONS:
            keep_dimensions = bool(attributes.get("keepdims", 1))
            default_axes = attributes.get("axes")
            return lambda values, axes=default_axes: _REDUCTIONS[name](values, axes, keep_dimensions)
        case "Cast" if attributes["to"] in _DTYPES:
            return partial(torch.Tensor.to, dtype=_DTYPES[attributes["to"]])
        case "Transpose":
            return partial(torch.permute, dims=attributes["perm"])
        case "Concat":
            return lambda *parts: torch.cat(parts, attributes["axis"])
        case "Gather":
            return lambda values, index: values[(slice(None),) * attributes.get("axis", 0) + (index,)]
        case "Softmax":
            return partial(torch.softmax, dim=attributes.get("axis", -1))
        case "Conv" if pads[:2] == pads[2:]:
            options = {"dilation": attributes.get("dilations", 1), "groups": attributes.get("group", 1)}
            return partial(functional.conv2d, stride=stride, padding=pads[:2], **options)
        case "MaxPool" if pads[:2] == pads[2:]:
            return partial(
                functional.max_pool2d, kernel_size=attributes["kernel_shape"], stride=stride, padding=pads[:2]
            )
        case "AveragePool" if not any(pads):
            return partial(functional.avg_pool2d, kernel_size=attributes["kernel_shape"], stride=stride)
        case "Gemm":
            is_transposed = attributes.get("transB")
            return lambda values, matrix, *bias: functional.linear(values, matrix if is_transposed else matrix.T, *bias)
    raise InferenceError(f"this model's {node.op_type} layer cannot be rebuilt in PyTorch.")
