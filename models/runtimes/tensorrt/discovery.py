"""Detects TensorRT, pycuda and a GPU. The two libraries are imported only here, and only on request."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from seedline.models.errors import InferenceError
from seedline.models.runtimes.base import format_single_line

_MIN_TENSORRT_VERSION = (10, 3)
_TENSORRT_REMEDY = (
    "On a Jetson, run `sudo apt install nvidia-jetpack`, and create the virtual environment from the system's "
    "Python with --system-site-packages."
)
_PYCUDA_REMEDY = "With /usr/local/cuda/bin on PATH, run in Seedline's source directory: pip install '.[gpu]'"
_GPU_REMEDY = "Check the NVIDIA driver, and that this user is in the groups video and render."


@dataclass(frozen=True, slots=True)
class GpuStatus:
    """The components that were detected, in this order, before the first problem."""

    tensorrt: str | None = None  # the version
    pycuda: str | None = None  # the version
    gpu: str | None = None  # the name
    problem: str | None = None  # the cause and the remedy; None if TensorRT is usable


@dataclass(frozen=True, slots=True)
class GpuHandle:
    """A usable GPU, with the imported libraries that drive it."""

    trt: Any  # the tensorrt module
    cuda: Any  # the pycuda.driver module
    device: Any  # a pycuda.driver.Device
    name: str  # with the compute capability


def get_gpu_status() -> GpuStatus:
    """Return whether TensorRT is usable on this computer. It never raises, and allocates nothing on the GPU."""
    return _detect_gpu()[0]


def find_gpu() -> GpuHandle:
    """Return the first GPU, or raise `InferenceError` with the cause and the remedy."""
    status, gpu = _detect_gpu()
    if gpu is None:
        raise InferenceError(status.problem)
    return gpu


def _detect_gpu() -> tuple[GpuStatus, GpuHandle | None]:
    status = GpuStatus()
    try:
        with _wrap_errors("TensorRT cannot be loaded", _TENSORRT_REMEDY):
            trt = importlib.import_module("tensorrt")
            status = replace(status, tensorrt=trt.__version__)
            version = tuple(map(int, trt.__version__.split(".")[:2]))
        if version < _MIN_TENSORRT_VERSION:
            raise InferenceError(f"TensorRT {trt.__version__} is older than 10.3. Upgrade to JetPack 6.1 or later.")
        with _wrap_errors("pycuda cannot be loaded", _PYCUDA_REMEDY):
            cuda = importlib.import_module("pycuda.driver")
            status = replace(status, pycuda=importlib.import_module("pycuda").VERSION_TEXT)
        with _wrap_errors("CUDA finds no GPU", _GPU_REMEDY):
            cuda.init()
            device = cuda.Device(0)
            major, minor = device.compute_capability()
            name = f"{device.name()} (SM {major}.{minor})"
    except InferenceError as error:
        return replace(status, problem=str(error)), None
    return replace(status, gpu=name), GpuHandle(trt, cuda, device, name)


@contextmanager
def _wrap_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a binding that does not match its native libraries can raise any exception
        raise InferenceError(f"{problem}: {format_single_line(error)}. {remedy}") from None
