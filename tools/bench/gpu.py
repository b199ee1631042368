"""TensorRT compared with PyTorch in FP16 on the same network, from a NumPy array of crops to one of logits."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec

import numpy as np
from rich.console import Group

from seedline.models.arrays import Array
from seedline.models.errors import InferenceError
from seedline.models.model_file import GPU_GRAPHS, CropCard, Model
from seedline.models.runtimes.base import Precision
from seedline.models.runtimes.tensorrt.discovery import GpuHandle
from seedline.models.runtimes.tensorrt.runtime import TensorRtRuntime
from seedline.tools.bench.results import GpuBatchTiming, GpuComparison
from seedline.tools.output.terminal import build_key_value_table, build_table, print_warning

_BATCH_SIZES = (1, 32, 256)
_TARGET_SPEED_UP = 2.0
_ROUND_COUNT = 5
_CALLS_PER_ROUND = 40
_WARM_UP_CALLS = 10

_LogitsFunction = Callable[[Array], Array]


def benchmark_gpu(
    gpu: GpuHandle, model: Model[CropCard], precision: Precision, warn: Callable[[str], None] = print_warning
) -> GpuComparison:
    """Time TensorRT and PyTorch at each batch size. If PyTorch cannot use the GPU, time TensorRT alone."""
    with closing(TensorRtRuntime(gpu, model, precision, warn)) as tensorrt:
        runtimes: dict[str, _LogitsFunction] = {"tensorrt": tensorrt.compute_logits}
        pytorch_name = None
        pytorch_error = None
        try:
            pytorch_name, runtimes["pytorch"] = _open_pytorch(model)
        except InferenceError as error:
            pytorch_error = str(error)
        return GpuComparison(
            tensorrt_name=tensorrt.name,
            pytorch_name=pytorch_name,
            pytorch_error=pytorch_error,
            batches=[_time_batch(runtimes, model.samples, batch_size) for batch_size in _BATCH_SIZES],
        )


def _open_pytorch(model: Model[CropCard]) -> tuple[str, _LogitsFunction]:
    if not (find_spec("torch") and find_spec("onnx")):
        raise InferenceError("it needs the train extra, with a build of PyTorch for this GPU.")
    if GPU_GRAPHS["fp16"] not in model.graphs:
        raise InferenceError("the model has no FP16 graph. `seedline quantize` makes one.")
    from seedline.models.training.graphs import torch_runtime

    if not torch_runtime.has_cuda():
        raise InferenceError("this build of PyTorch cannot use the GPU. Install one that is made for it.")
    try:
        runtime = torch_runtime.TorchRuntime(model.graphs[GPU_GRAPHS["fp16"]], model.card.crop.shape, "cuda")
        runtime.compute_logits(model.samples)
    except RuntimeError as error:  # a build can detect a GPU and still have no kernels for it
        cause = str(error).partition("\n")[0]
        raise InferenceError(f"PyTorch failed with '{cause}'. Install a build that is made for this GPU.") from None
    return runtime.name, runtime.compute_logits


def _time_batch(runtimes: dict[str, _LogitsFunction], samples: Array, batch_size: int) -> GpuBatchTiming:
    """Return the median times. The runtimes alternate, so that a change in the GPU's clock affects both."""
    crops = samples[np.arange(batch_size) % len(samples)]
    times_s: dict[str, list[float]] = {name: [] for name in runtimes}
    for _ in range(_ROUND_COUNT):
        for name, compute_logits in runtimes.items():
            calls_s = [_time_call_s(compute_logits, crops) for _ in range(_WARM_UP_CALLS + _CALLS_PER_ROUND)]
            times_s[name] += calls_s[_WARM_UP_CALLS:]
    medians_ms = {name: round(1e3 * statistics.median(calls_s), 4) for name, calls_s in times_s.items()}
    tensorrt_ms = medians_ms["tensorrt"]
    pytorch_ms = medians_ms.get("pytorch")
    speed_up = pytorch_ms and round(pytorch_ms / tensorrt_ms, 2)
    return GpuBatchTiming(batch_size=batch_size, tensorrt_ms=tensorrt_ms, pytorch_ms=pytorch_ms, speed_up=speed_up)


def _time_call_s(compute_logits: _LogitsFunction, crops: Array) -> float:
    started_s = time.perf_counter()
    compute_logits(crops)
    return time.perf_counter() - started_s


def render_gpu_comparison(comparison: GpuComparison) -> Group:
    """Return the comparison, and whether it meets the target speed-up, as one Rich renderable."""
    lines = [("Compared with", comparison.pytorch_name or f"nothing: {comparison.pytorch_error}")]
    if comparison.pytorch_name:
        slow_sizes = [str(batch.batch_size) for batch in comparison.batches if (batch.speed_up or 0) < _TARGET_SPEED_UP]
        status = f"missed at batches of {', '.join(slow_sizes)}" if slow_sizes else "met at every batch size"
        lines.append(("Target", f"{_TARGET_SPEED_UP:g} times as fast: {status}"))
    rows = []
    for batch in comparison.batches:
        values = (batch.tensorrt_ms, batch.pytorch_ms, batch.speed_up)
        rows.append((batch.batch_size, *("-" if value is None else f"{value:.2f}" for value in values)))
    return Group(
        build_key_value_table(lines),
        build_table(("Batch, copies included", "TensorRT ms", "PyTorch ms", "Times as fast"), rows),
    )
