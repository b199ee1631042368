"""The CPU runtime, based on ONNX Runtime, and a wrapper that splits slow batches between two threads."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, Model, ModelCard
from seedline.models.runtimes.base import Runtime, compute_max_batch_size, format_single_line

_BATCH_SIZE_DIVISOR = 4  # a full GPU batch would not fit in the CPU cache, and would grow the runtime's memory arena
_MIN_SPLIT_DURATION_S = 0.0025  # a faster batch leaves the second core to the camera and the record writer


class OnnxRuntime:
    """A `Runtime` on the CPU. By default it uses only the calling thread, which keeps its latency constant.

    `disable_optimizations` turns operator fusion off. That is slow, but a graph for a GPU then gives the same result
    on every CPU. With fusion, its 8-bit weights would saturate on x86 CPUs without VNNI.
    """

    def __init__(self, graph: bytes, precision: str, *, disable_optimizations: bool = False, threads: int = 1) -> None:
        self.name = f"ONNX Runtime {onnxruntime.__version__}, CPU, {precision}"
        try:
            self._session = open_session(graph, disable_optimizations=disable_optimizations, threads=threads)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
            raise InputError(f"The model's {precision} graph is damaged: {format_single_line(error)}.") from None

    def compute_logits(self, crops: Array) -> Array:
        """Return a row of class scores for each of `crops`."""
        batch_size = max(compute_max_batch_size(crops.shape[1:]) // _BATCH_SIZE_DIVISOR, 1)
        batches = (crops[start : start + batch_size] for start in range(0, len(crops), batch_size))
        return np.concatenate([self._session.run(None, {"crops": batch})[0] for batch in batches])

    def close(self) -> None:
        """Do nothing: the session is freed by garbage collection."""


class SplitBatchRuntime:
    """A `Runtime` that gives half of a slow batch to a second thread. The logits are the same as without the split.

    ONNX Runtime's own threads would split every batch, and would busy-wait for each other at each layer.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.name = runtime.name
        self._runtime = runtime
        self._executor = ThreadPoolExecutor(1, "classifier")
        self._min_time_per_crop_s = math.inf

    def compute_logits(self, crops: Array) -> Array:
        """Return a row of class scores for each of `crops`."""
        half = len(crops) // 2
        if not half or len(crops) * self._min_time_per_crop_s < _MIN_SPLIT_DURATION_S:
            return self._compute_timed_logits(crops)
        future = self._executor.submit(self._runtime.compute_logits, crops[half:])
        first_logits = self._compute_timed_logits(crops[:half])
        # If no core was free, the second thread has not started, and this thread computes its half too.
        second_logits = self._compute_timed_logits(crops[half:]) if future.cancel() else future.result()
        return np.concatenate([first_logits, second_logits])

    def close(self) -> None:
        """Stop the second thread, and close the wrapped runtime."""
        self._executor.shutdown()
        self._runtime.close()

    def _compute_timed_logits(self, crops: Array) -> Array:
        start_s = time.perf_counter()
        logits = self._runtime.compute_logits(crops)
        self._min_time_per_crop_s = min(self._min_time_per_crop_s, (time.perf_counter() - start_s) / len(crops))
        return logits


def open_cpu_runtime(model: Model[ModelCard], threads: int = 1, *, force_fp32: bool = False) -> OnnxRuntime:
    """Open `model` on the CPU: in INT8, unless it is not quantized or `force_fp32` is set."""
    if CPU_GRAPH in model.graphs and not force_fp32:
        return OnnxRuntime(model.graphs[CPU_GRAPH], "INT8", threads=threads)
    return OnnxRuntime(model.graphs[FLOAT_GRAPH], "FP32", threads=threads)


def open_session(
    graph: bytes, *, disable_optimizations: bool = False, threads: int = 1
) -> onnxruntime.InferenceSession:
    """Open a CPU session for the serialized ONNX `graph`. `threads=0` uses one thread per core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the caller needs the CPU between batches
    options.enable_mem_pattern = False  # it optimizes for one batch size, but the batch size varies
    options.log_severity_level = 4
    if disable_optimizations:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
