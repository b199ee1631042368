"""Selects and opens the inference runtime for a model."""

from importlib.util import find_spec

from seedline.models.errors import InferenceError, WarningCallback
from seedline.models.model_file import CPU_GRAPH, GPU_GRAPHS, Model, ModelCard
from seedline.models.runtimes.base import Precision, Runtime, RuntimeChoice
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.runtimes.tensorrt.discovery import GpuHandle, find_gpu
from seedline.models.runtimes.tensorrt.runtime import TensorRtRuntime


def open_runtime(
    model: Model[ModelCard], choice: RuntimeChoice, precision: Precision, warn: WarningCallback, *, threads: int = 1
) -> Runtime:
    """Open `model` in the runtime that `choice` selects.

    Once a GPU is selected, also by `auto`, a failure on it raises `InferenceError` and never falls back to the CPU.
    `threads` is the number of CPU threads, where 0 means one per core.
    """
    gpu = select_gpu(choice, warn)
    is_quantized = (GPU_GRAPHS.get(precision) if gpu else CPU_GRAPH) in model.graphs
    has_image_input = model.samples.ndim > 2  # quantizing a model of a few features gains nothing
    if precision != "fp32" and not is_quantized and has_image_input:
        warn("This model is not quantized, so it runs in FP32. `seedline quantize` can make it faster.")
    if gpu is None:
        if is_quantized and precision == "fp16":
            warn("FP16 requires TensorRT. On the CPU the model runs in INT8.")
        return open_cpu_runtime(model, threads, force_fp32=precision == "fp32")
    runtime = TensorRtRuntime(gpu, model, precision, warn)
    if runtime.cache_warning:
        warn(runtime.cache_warning)
    return runtime


def select_gpu(choice: RuntimeChoice, warn: WarningCallback) -> GpuHandle | None:
    """Return the GPU to use, or None for the CPU. Without a usable GPU, `tensorrt` raises `InferenceError`."""
    if choice == "onnxruntime":
        return None
    try:
        return find_gpu()
    except InferenceError as error:
        if choice == "tensorrt":
            raise
        if find_spec("tensorrt"):  # a user who has installed TensorRT expects it to be used
            warn(f"Using the CPU. {error}")
        return None
