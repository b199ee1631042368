"""The GPU runtime: a cached or newly built TensorRT engine that is verified against ONNX Runtime."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InferenceError, WarningCallback
from seedline.models.model_file import FLOAT_GRAPH, GPU_GRAPHS, Model, ModelCard
from seedline.models.runtimes.base import Precision, compute_max_batch_size, format_single_line
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.runtimes.tensorrt.builder import BUILD_FAILURE_REMEDY, build_plan
from seedline.models.runtimes.tensorrt.cache import EngineCache
from seedline.models.runtimes.tensorrt.discovery import GpuHandle
from seedline.models.runtimes.tensorrt.engine import GPU_FAULT_REMEDY, TensorRtEngine

# Both runtimes execute the same graph, so only rounding may differ. Two classes' logits are several units apart.
MAX_LOGIT_ERROR = 0.25
_RELATIVE_ERROR_THRESHOLD = 10.0  # rounding errors grow with the logit, so above this magnitude the limit is relative


def check_agreement(compute_logits: Callable[[Array], Array], samples: Array, expected: Array) -> float:
    """Return the maximum logit error on `samples`, and raise `InferenceError` if it exceeds `MAX_LOGIT_ERROR`.

    It uses the maximum, an intermediate and the minimum batch size, which also warms the engine up.
    """
    errors = []
    for offset, batch_size in enumerate((compute_max_batch_size(samples.shape[1:]), len(samples), 1)):
        # Each batch starts at another sample, so that stale logits from the previous batch cannot pass.
        indices = (offset + np.arange(batch_size)) % len(samples)
        error = np.abs(compute_logits(samples[indices]) - expected[indices])
        errors.append((error / np.maximum(np.abs(expected[indices]) / _RELATIVE_ERROR_THRESHOLD, 1)).max())
    max_error = float(np.max(errors))
    if not max_error <= MAX_LOGIT_ERROR:  # negated, so that NaN also fails
        raise InferenceError(
            "The TensorRT engine disagrees with ONNX Runtime on the model's samples: a logit differs by "
            f"{max_error:.2f}, and the limit is {MAX_LOGIT_ERROR}. It will not be used. {BUILD_FAILURE_REMEDY}"
        )
    return max_error


class TensorRtRuntime:
    """A thread-safe `Runtime` on a GPU. `force_rebuild` builds the engine without reading the cache."""

    def __init__(
        self,
        gpu: GpuHandle,
        model: Model[ModelCard],
        precision: Precision,
        warn: WarningCallback,
        *,
        force_rebuild: bool = False,
    ) -> None:
        graph_name = GPU_GRAPHS[precision] if GPU_GRAPHS.get(precision) in model.graphs else FLOAT_GRAPH
        precision_label = precision.upper() if graph_name != FLOAT_GRAPH else "FP32"
        self.name = f"TensorRT {gpu.trt.__version__}, {gpu.name}, {precision_label}"
        self.was_built = False  # False if the engine was loaded from the cache
        self.cache_warning: str | None = None  # why the engine could not be saved
        self.logit_error = 0.0  # relative to ONNX Runtime
        self._gpu = gpu
        self._model = model
        self._graph = model.graphs[graph_name]
        reference = OnnxRuntime(self._graph, precision_label, disable_optimizations=True)
        self._expected_logits = reference.compute_logits(model.samples)
        del reference  # free its memory before the build
        self._lock = threading.Lock()
        self._is_closed = False
        self._engine: TensorRtEngine | None = None
        with self._wrap_cuda_errors():
            self.cache = EngineCache(gpu, self._graph)
            # TensorRT uses the primary context, and cannot access memory that was allocated in another.
            self._context = gpu.device.retain_primary_context()
        try:
            with self._activate_context():
                if force_rebuild or not self._load_cached_engine(warn):
                    warn(f"Building an engine for {self.name}. This can take minutes.")
                    self._build_engine(b"" if force_rebuild else self.cache.read_timings())
        except BaseException:
            self.close()
            raise

    def compute_logits(self, crops: Array) -> Array:
        """Return a row of class scores for each of `crops`. Calls from several threads are serialized."""
        with self._lock:
            if self._engine is None:
                raise InferenceError(f"{self.name}: it has been closed.")
            with self._activate_context():
                return self._engine.compute_logits(crops)

    def close(self) -> None:
        """Free the engine and release the CUDA context. It does not raise, so that it cannot mask a GPU fault."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            engine = self._engine
            self._engine = None
            if engine:
                with suppress(InferenceError), self._activate_context():
                    engine.close()
            with suppress(self._gpu.cuda.Error):
                self._context.detach()

    def _load_cached_engine(self, warn: WarningCallback) -> bool:
        if plan := self.cache.read_plan():
            try:
                self._load_and_verify_plan(plan)
            except InferenceError:
                warn(f"{self.cache.plan_path}: this cached engine cannot be loaded, or disagrees with ONNX Runtime.")
        return self._engine is not None

    def _build_engine(self, timings: bytes) -> None:
        result = build_plan(self._gpu.trt, self._graph, self._model.samples.shape[1:], timings)
        self._load_and_verify_plan(result.plan)
        self.was_built = True
        try:
            self.cache.store_build(result)
        except OSError as error:  # a full or read-only disk must not stop sorting
            self.cache_warning = (
                f"{self.cache.plan_path.parent}: the engine cannot be saved: {error.strerror}. "
                "Every start will build it again. Set SEEDLINE_ENGINES to a writable directory."
            )

    def _load_and_verify_plan(self, plan: bytes) -> None:
        engine = TensorRtEngine(self._gpu, plan, self._model.samples, self._model.score_count)
        try:
            self.logit_error = check_agreement(engine.compute_logits, self._model.samples, self._expected_logits)
        except BaseException:
            engine.close()
            raise
        self._engine = engine

    @contextmanager
    def _activate_context(self) -> Iterator[None]:
        """Make the CUDA context current during the block.

        Each thread has its own context stack, and pycuda aborts the process if a thread ends with a context on it.
        """
        with self._wrap_cuda_errors():
            self._context.push()
            try:
                yield
            finally:
                self._pop_context()

    def _pop_context(self) -> None:
        try:
            self._context.pop()
        except self._gpu.cuda.Error:
            self._context.detach()  # the only other way to remove a broken context from pycuda's stack
            raise

    @contextmanager
    def _wrap_cuda_errors(self) -> Iterator[None]:
        try:
            yield
        except self._gpu.cuda.Error as error:
            raise InferenceError(f"{self._gpu.name}: {format_single_line(error)}. {GPU_FAULT_REMEDY}") from None
