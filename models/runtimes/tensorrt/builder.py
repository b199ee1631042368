"""Builds a TensorRT plan from an ONNX graph, using only API calls that every release since 10.3 has."""

import functools
from collections import deque
from typing import Any, NamedTuple

from seedline.models.errors import InferenceError
from seedline.models.runtimes.base import compute_max_batch_size, format_single_line

_OPTIMAL_BATCH_DIVISOR = 8  # kernels are tuned for the maximum batch size divided by this
_WORKSPACE_BYTES = 512 << 20  # the default is all GPU memory, which a Jetson shares with the CPU
_MAX_LOGGED_ERRORS = 3
# This text is part of the cache key, so changing it invalidates every cached plan.
BUILD_SETTINGS = (
    f"strongly typed, batches by input size, tuned for 1/{_OPTIMAL_BATCH_DIVISOR}, workspace {_WORKSPACE_BYTES}"
)
BUILD_FAILURE_REMEDY = "Try another precision, or the onnxruntime runtime."


class BuildResult(NamedTuple):
    """A serialized engine, and the timing cache that its build produced."""

    plan: bytes
    timings: bytes  # kernel timings, which the next build need not measure again


class EngineLog:
    """Collects TensorRT's error messages. Its calls fail by returning None or False, and only log the cause."""

    def __init__(self, trt: Any) -> None:
        errors: deque[str] = deque(maxlen=_MAX_LOGGED_ERRORS)
        error_severities = (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR)

        class ErrorLogger(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in error_severities:
                    errors.append(message)

        self.logger = ErrorLogger()
        self._errors = errors

    def clear_errors(self) -> None:
        """Discard the collected errors."""
        self._errors.clear()

    def format_errors(self) -> str:
        """Return the last errors since `clear_errors`, on one line."""
        return "; ".join(map(format_single_line, self._errors.copy())) or "no error was logged"


@functools.cache
def get_engine_log(trt: Any) -> EngineLog:
    """Return the process's only log for the module `trt`, because TensorRT keeps using the first logger it is given."""
    return EngineLog(trt)


def build_plan(trt: Any, graph: bytes, crop_shape: tuple[int, ...], timings: bytes) -> BuildResult:
    """Build an engine for the ONNX `graph` with the TensorRT module `trt`.

    `timings` is a serialized timing cache. If it is empty, damaged or from another device, kernels are timed again.
    """
    log = get_engine_log(trt)
    log.clear_errors()

    def make_error(action: str, cause: str) -> InferenceError:
        return InferenceError(f"TensorRT {trt.__version__} could not {action}: {cause}. {BUILD_FAILURE_REMEDY}")

    def check_success(succeeded: bool, action: str) -> None:
        if not succeeded:
            raise make_error(action, log.format_errors())

    try:
        builder = trt.Builder(log.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        check_success(network is not None, "create a network")
        parser = trt.OnnxParser(network, log.logger)  # it owns the weights, so it must outlive the build
        if not parser.parse(graph):
            cause = format_single_line(parser.get_error(0).desc()) if parser.num_errors else log.format_errors()
            raise make_error("read the model's graph", cause)

        config = builder.create_builder_config()
        profile = builder.create_optimization_profile()
        check_success(config is not None and profile is not None, "configure a build")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
        max_batch_size = compute_max_batch_size(crop_shape)
        batch_sizes = (1, max(max_batch_size // _OPTIMAL_BATCH_DIVISOR, 1), max_batch_size)
        profile.set_shape("crops", *((batch_size, *crop_shape) for batch_size in batch_sizes))
        check_success(config.add_optimization_profile(profile) >= 0, "accept the batch sizes")
        timing_cache = _attach_timing_cache(config, timings)
        if timing_cache is None:
            timing_cache = _attach_timing_cache(config, b"")
        check_success(timing_cache is not None, "create a timing cache")

        log.clear_errors()
        plan = builder.build_serialized_network(network, config)
        check_success(plan is not None, "build an engine")
        new_timings = timing_cache.serialize()
        return BuildResult(bytes(plan), b"" if new_timings is None else bytes(new_timings))
    except (RuntimeError, TypeError, ValueError) as error:  # the binding raises TypeError if a constructor returns null
        raise make_error("build an engine", f"{format_single_line(error)}; {log.format_errors()}") from None


def _attach_timing_cache(config: Any, timings: bytes) -> Any:
    cache = config.create_timing_cache(timings)
    return cache if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False) else None
