"""One TensorRT engine on the GPU, with its execution context, stream and buffers."""

from contextlib import suppress
from typing import Any

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InferenceError
from seedline.models.runtimes.base import compute_max_batch_size
from seedline.models.runtimes.tensorrt.builder import get_engine_log
from seedline.models.runtimes.tensorrt.discovery import GpuHandle

GPU_FAULT_REMEDY = "Start again. If it recurs, look for GPU faults in `sudo dmesg`, and check free memory and power."


class TensorRtEngine:
    """A deserialized plan, with buffers for inputs like `samples` and for `score_count` logits per input.

    The caller must make the CUDA context current, and must not call it from two threads at once.
    """

    def __init__(self, gpu: GpuHandle, plan: bytes, samples: Array, score_count: int) -> None:
        self._cuda = gpu.cuda
        self._log = get_engine_log(gpu.trt)
        self._crop_shape = samples.shape[1:]
        self._max_batch_size = compute_max_batch_size(self._crop_shape)
        self._batch_size = 0  # the size that the execution context is set to
        self._runtime: Any = None
        self._engine: Any = None
        self._execution_context: Any = None
        self._stream: Any = None
        self._host_buffers: dict[str, Array] = {}
        self._device_buffers: dict[str, Any] = {}
        try:
            self._load_plan(gpu.trt, plan)
            self._stream = self._cuda.Stream()
            self._bind_tensor(gpu.trt, "crops", self._crop_shape, samples.dtype.type)
            self._bind_tensor(gpu.trt, "logits", (score_count,), np.float32)
        except BaseException:
            self.close()
            raise

    def compute_logits(self, crops: Array) -> Array:
        """Return a row of class scores for each of `crops`, which are split into batches if necessary."""
        dtype = self._host_buffers["crops"].dtype
        if crops.dtype != dtype or crops.shape[1:] != self._crop_shape:  # NumPy would silently cast or broadcast them
            raise ValueError(f"Crops must be {dtype} of shape {self._crop_shape}, not {crops.dtype} {crops.shape[1:]}.")
        logits = np.empty((len(crops), self._host_buffers["logits"].shape[1]), np.float32)
        for start in range(0, len(crops), self._max_batch_size):
            end = start + self._max_batch_size
            self._execute_batch(crops[start:end], logits[start:end])
        if not np.isfinite(logits).all():
            raise InferenceError(f"TensorRT returned logits that are not finite numbers. {GPU_FAULT_REMEDY}")
        return logits

    def close(self) -> None:
        """Free each object before the one that created it. It does not raise, even if the GPU has failed."""
        self._execution_context = None
        self._engine = None
        self._runtime = None
        for buffer in self._device_buffers.values():
            with suppress(self._cuda.Error):
                buffer.free()
        self._device_buffers.clear()
        self._host_buffers.clear()
        self._stream = None

    def _load_plan(self, trt: Any, plan: bytes) -> None:
        self._log.clear_errors()
        try:
            self._runtime = trt.Runtime(self._log.logger)
        except TypeError:  # the binding raises it if the constructor returns null
            self._check_success(False, "create a runtime")
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._check_success(self._engine is not None, "load the engine")
        self._execution_context = self._engine.create_execution_context()
        self._check_success(self._execution_context is not None, "create an execution context")

    def _bind_tensor(self, trt: Any, name: str, row_shape: tuple[int, ...], dtype: type[np.generic]) -> None:
        """Check the tensor's shape and type, and allocate its buffers.

        TensorRT receives only an address, so a tensor that is larger than its buffer would overwrite other memory.
        """
        has_expected_shape = tuple(self._engine.get_tensor_shape(name)) == (-1, *row_shape)
        if not has_expected_shape or trt.nptype(self._engine.get_tensor_dtype(name)) != dtype:
            raise InferenceError(f"The engine's `{name}` do not match the model card. Train the model again.")
        self._host_buffers[name] = self._cuda.pagelocked_empty((self._max_batch_size, *row_shape), dtype)
        self._device_buffers[name] = self._cuda.mem_alloc(self._host_buffers[name].nbytes)
        is_bound = self._execution_context.set_tensor_address(name, int(self._device_buffers[name]))
        self._check_success(is_bound, f"bind `{name}`")

    def _execute_batch(self, crops: Array, logits: Array) -> None:
        """Compute the scores of at most `_max_batch_size` crops into `logits`."""
        batch_size = len(crops)
        self._log.clear_errors()
        if batch_size != self._batch_size:
            self._batch_size = 0  # unknown if the next call fails
            is_set = self._execution_context.set_input_shape("crops", crops.shape)
            self._check_success(is_set, f"set a batch size of {batch_size}")
            self._batch_size = batch_size
        # The buffers are not bound to local names, because a traceback would keep them alive after `close`.
        self._host_buffers["crops"][:batch_size] = crops
        try:
            self._cuda.memcpy_htod_async(
                self._device_buffers["crops"], self._host_buffers["crops"][:batch_size], self._stream
            )
            self._check_success(self._execution_context.execute_async_v3(self._stream.handle), "run the engine")
            self._cuda.memcpy_dtoh_async(
                self._host_buffers["logits"][:batch_size], self._device_buffers["logits"], self._stream
            )
        finally:
            self._stream.synchronize()  # also after a failure, or a queued copy would overlap with the next batch
        logits[:] = self._host_buffers["logits"][:batch_size]

    def _check_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise InferenceError(f"TensorRT could not {action}: {self._log.format_errors()}. {GPU_FAULT_REMEDY}")
