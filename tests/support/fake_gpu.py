"""Fakes of `tensorrt` and `pycuda.driver` that compute with ONNX Runtime and fail as the real ones do.

TensorRT's calls return None or False and log the cause, and CUDA's calls raise. Work on a stream is executed only when
the stream is synchronized. Any use that would be undefined behavior on a GPU is recorded in `violations`.
"""

import enum
import threading
import weakref
from collections import Counter
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from seedline.models.errors import InputError
from seedline.models.runtimes.onnx_runtime import OnnxRuntime

NUMPY_TYPES = {"UINT8": np.uint8, "FLOAT": np.float32}


def get_input_type(shape):
    """Return TensorRT's name of the input type: images are uint8, and feature vectors are floats."""
    return "UINT8" if len(shape) == 4 else "FLOAT"


class CudaError(Exception):
    pass


class Severity(enum.Enum):
    INTERNAL_ERROR = 0
    ERROR = 1
    WARNING = 2


class ILogger:
    Severity = Severity


class PageLockedArray(np.ndarray):
    pass


@cache
def get_reference_runtime(graph):
    return OnnxRuntime(graph, "fake")


class FakeGpu:
    def __init__(self):
        self.version = "10.3.0"
        self.name = "Orin"
        self.core_count = 8
        self.failing_calls = set()  # the names of the calls that fail
        self.logit_offset = 0.0  # added to the first logit by engines that are built from now on
        self.calls = Counter()
        self.violations = []
        self.received_timings = []
        self.live_objects = Counter()
        self.retain_count = 0
        self.push_counts = Counter()  # by thread
        self.memory = {}
        self.streams = weakref.WeakValueDictionary()
        self.logger = None

    def install_modules(self, register_module):
        """Create the fake modules, and call `register_module(name, module)` for each."""
        for name, content in (("tensorrt", _build_tensorrt_api(self)), ("pycuda.driver", _build_pycuda_api(self))):
            register_module(name, _make_module(name, content))
        register_module("pycuda", _make_module("pycuda", {"VERSION_TEXT": "2026.1"}))

    @property
    def platform(self):
        return f"{self.version} {self.name} {self.core_count}".encode()

    def find_leaks_and_violations(self):
        return self.violations + list(+self.live_objects) + ["context"] * (self.retain_count + self.push_counts.total())

    def check_usage(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def check_current_context(self, operation):
        self.check_usage(self.push_counts[threading.get_ident()], f"{operation} without a current context")

    def record_cuda_call(self, name, needs_context=True):
        self.calls[name] += 1
        if needs_context:
            self.check_current_context(name)
        if name in self.failing_calls:
            raise CudaError(f"{name} failed: unspecified launch failure")

    def try_call(self, name, valid=True):
        self.calls[name] += 1
        self.check_current_context(name)
        if name in self.failing_calls or not valid:
            self.logger.log(Severity.WARNING, "a warning")
            self.logger.log(Severity.ERROR, f"Error Code 1: {name}\nwent wrong.")
            return False
        return True

    def register_logger(self, logger):
        self.check_usage(isinstance(logger, ILogger) and self.logger in (None, logger), "a second logger")
        self.logger = self.logger or logger

    def track_lifetime(self, resource, kind, dependent=None):
        def on_free():
            self.check_current_context(f"freeing {kind}")
            self.check_usage(not self.live_objects[dependent], f"{kind} freed before {dependent}")
            self.live_objects[kind] -= 1

        self.live_objects[kind] += 1
        return weakref.finalize(resource, on_free)


def _make_module(name, content):
    module = ModuleType(name)
    vars(module).update(content, __spec__=ModuleSpec(name, None))
    return module


def _build_pycuda_api(gpu):
    class Context:
        def push(self):
            gpu.record_cuda_call("push", needs_context=False)
            if not gpu.retain_count:
                raise CudaError("push failed: context is destroyed")
            gpu.push_counts[threading.get_ident()] += 1

        def pop(self):
            gpu.record_cuda_call("pop")
            gpu.push_counts[threading.get_ident()] -= 1

        def detach(self):
            if not gpu.retain_count:
                raise CudaError("detach failed: cannot detach from invalid context")
            gpu.retain_count -= 1
            gpu.push_counts[threading.get_ident()] = 0

    class Device:
        def __init__(self, number):
            gpu.check_usage(gpu.calls["init"], "a device before init")
            gpu.record_cuda_call("Device", needs_context=False)

        def name(self):
            return gpu.name

        def compute_capability(self):
            return 8, 7

        def get_attribute(self, attribute):
            return {"cores": gpu.core_count}[attribute]

        def retain_primary_context(self):
            gpu.record_cuda_call("retain_primary_context", needs_context=False)
            gpu.retain_count += 1
            return Context()

    class Stream:
        def __init__(self):
            gpu.record_cuda_call("Stream")
            self.handle = id(self)
            self.queue = []
            gpu.streams[self.handle] = self
            gpu.track_lifetime(self, "stream")

        def synchronize(self):
            queue = self.queue
            self.queue = []
            del self  # compiled code leaves no frame in a traceback to keep the stream live_objects
            gpu.record_cuda_call("synchronize")
            while queue:
                queue.pop(0)()

    class Allocation:
        def __init__(self, size):
            gpu.record_cuda_call("mem_alloc")
            self._address = 256 * gpu.calls["mem_alloc"]
            gpu.memory[self._address] = np.zeros(size, np.uint8)
            self.free = gpu.track_lifetime(self, "device memory", dependent="execution context")

        def __int__(self):
            return self._address

    def pagelocked_empty(shape, dtype):
        gpu.record_cuda_call("pagelocked_empty")
        array = PageLockedArray(shape, dtype)
        gpu.live_objects["pinned memory"] += 1
        weakref.finalize(array, gpu.live_objects.subtract, ["pinned memory"])
        return array

    def get_copy_buffers(name, host, device, stream):
        gpu.record_cuda_call(name)
        gpu.check_usage(isinstance(host, PageLockedArray) and host.flags.c_contiguous, f"{name} with pageable memory")
        gpu.check_usage(host.nbytes <= len(gpu.memory[int(device)]), f"{name} beyond the allocation")
        gpu.check_usage(isinstance(stream, Stream), f"{name} on the default stream")
        return host.reshape(-1).view(np.uint8), gpu.memory[int(device)][: host.nbytes]

    def memcpy_htod_async(device, host, stream=None):
        source, target = get_copy_buffers("memcpy_htod_async", host, device, stream)
        gpu.check_usage(not stream.queue, "a batch while the last one is still queued")
        stream.queue.append(lambda: np.copyto(target, source))

    def memcpy_dtoh_async(host, device, stream=None):
        target, source = get_copy_buffers("memcpy_dtoh_async", host, device, stream)
        stream.queue.append(lambda: np.copyto(target, source))

    return {
        "Error": CudaError,
        "init": lambda: gpu.record_cuda_call("init", needs_context=False),
        "get_driver_version": lambda: 12060,
        "device_attribute": SimpleNamespace(MULTIPROCESSOR_COUNT="cores"),
        "Device": Device,
        "Stream": Stream,
        "mem_alloc": Allocation,
        "pagelocked_empty": pagelocked_empty,
        "memcpy_htod_async": memcpy_htod_async,
        "memcpy_dtoh_async": memcpy_dtoh_async,
    }


def _build_tensorrt_api(gpu):
    strongly_typed_bit = 1 if gpu.version.startswith("10.") else 0

    class OnnxParser:
        def __init__(self, network, logger):
            gpu.register_logger(logger)
            self._network = network
            self.num_errors = 0
            network.parser = weakref.ref(self)

        def parse(self, model):
            try:
                get_reference_runtime(model)
                self._network.graph = model
            except InputError:
                pass
            self.num_errors = 0 if gpu.try_call("parse", self._network.graph is not None) else 1
            return not self.num_errors

        def get_error(self, index):
            return SimpleNamespace(desc=lambda: "parse went wrong")

    class OptimizationProfile:
        def set_shape(self, name, min_shape, optimal_shape, max_shape):
            if not (name == "crops" and min_shape <= optimal_shape <= max_shape):
                raise RuntimeError("Shape provided for opt is inconsistent with other shapes")
            self.max_shape = max_shape

    class BuilderConfig:
        profile = None

        def set_memory_pool_limit(self, pool, size):
            pass

        def add_optimization_profile(self, profile):
            self.profile = profile
            return 0 if gpu.try_call("add_optimization_profile") else -1

        def create_timing_cache(self, blob):
            gpu.received_timings.append(blob)
            cache = SimpleNamespace(blob=blob, serialize=lambda: memoryview(gpu.platform))
            return cache if gpu.try_call("create_timing_cache") else None

        def set_timing_cache(self, cache, ignore_mismatch):
            return gpu.try_call("set_timing_cache", cache.blob in (b"", gpu.platform))

    class Builder:
        def __init__(self, logger):
            gpu.register_logger(logger)
            if not gpu.try_call("Builder"):
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def create_network(self, flags):
            gpu.check_usage(flags == 1 << strongly_typed_bit, "a network that is not strongly typed")
            return SimpleNamespace(graph=None) if gpu.try_call("create_network") else None

        def create_builder_config(self):
            return BuilderConfig()

        def create_optimization_profile(self):
            return OptimizationProfile()

        def build_serialized_network(self, network, config):
            gpu.check_usage(network.parser(), "a build after the parser was freed")
            if not gpu.try_call("build_serialized_network", network.graph and config.profile):
                return None
            max_shape = " ".join(map(str, config.profile.max_shape))
            return memoryview(
                b"|".join([gpu.platform, str(gpu.logit_offset).encode(), max_shape.encode(), network.graph])
            )

    class Runtime:
        def __init__(self, logger):
            gpu.register_logger(logger)
            if not gpu.try_call("Runtime"):
                raise TypeError("pybind11::init(): factory function returned nullptr")
            gpu.track_lifetime(self, "runtime", dependent="engine")

        def deserialize_cuda_engine(self, plan):
            if not gpu.try_call("deserialize_cuda_engine", plan.startswith(gpu.platform + b"|")):
                return None
            _, logit_offset, max_shape, graph = plan.split(b"|", 3)
            return Engine(get_reference_runtime(graph), float(logit_offset), tuple(map(int, max_shape.split())))

    class Engine:
        def __init__(self, network, logit_offset, max_shape):
            self._context_arguments = network, logit_offset, max_shape
            score_count = network.compute_logits(
                np.zeros((1, *max_shape[1:]), NUMPY_TYPES[get_input_type(max_shape)])
            ).shape[1]
            self._tensors = {
                "crops": ((-1, *max_shape[1:]), get_input_type(max_shape)),
                "logits": ((-1, score_count), "FLOAT"),
            }
            gpu.track_lifetime(self, "engine", dependent="execution context")

        def get_tensor_shape(self, name):
            return self._tensors[name][0]

        def get_tensor_dtype(self, name):
            return self._tensors[name][1]

        def create_execution_context(self):
            return ExecutionContext(*self._context_arguments) if gpu.try_call("create_execution_context") else None

    class ExecutionContext:
        def __init__(self, network, logit_offset, max_shape):
            self._network = network
            self._logit_offset = logit_offset
            self._max_shape = max_shape
            self._shape = None
            self._addresses = {}
            gpu.track_lifetime(self, "execution context")

        def set_input_shape(self, name, shape):
            is_valid = name == "crops" and 1 <= shape[0] <= self._max_shape[0] and shape[1:] == self._max_shape[1:]
            self._shape = shape if gpu.try_call("set_input_shape", is_valid) else None
            return self._shape is not None

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return gpu.try_call("set_tensor_address", type(memory) is int and memory in gpu.memory)

        def execute_async_v3(self, stream_handle):
            if not gpu.try_call("execute_async_v3", self._shape and set(self._addresses) == {"crops", "logits"}):
                return False
            network = self._network
            logit_offset = self._logit_offset
            shape = self._shape
            source, target = (gpu.memory[self._addresses[name]] for name in ("crops", "logits"))

            def run_kernels():
                logits = network.compute_logits(
                    source.view(NUMPY_TYPES[get_input_type(shape)])[: np.prod(shape)].reshape(shape)
                )
                logits[:, 0] += np.nan if "numbers" in gpu.failing_calls else logit_offset
                target[: logits.nbytes] = logits.reshape(-1).view(np.uint8)

            gpu.streams[stream_handle].queue.append(run_kernels)
            return True

    return {
        "__version__": gpu.version,
        "ILogger": ILogger,
        "NetworkDefinitionCreationFlag": SimpleNamespace(STRONGLY_TYPED=strongly_typed_bit),
        "MemoryPoolType": SimpleNamespace(WORKSPACE=0),
        "nptype": NUMPY_TYPES.__getitem__,
        "Builder": Builder,
        "OnnxParser": OnnxParser,
        "Runtime": Runtime,
    }
