"""The disk cache of plans and kernel timings. Each file name is a digest of all that the content depends on."""

import hashlib
import os
import tempfile
from pathlib import Path

from seedline.models.runtimes.tensorrt.builder import BUILD_SETTINGS, BuildResult
from seedline.models.runtimes.tensorrt.discovery import GpuHandle

MAX_CACHED_PLANS = 64
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return `$SEEDLINE_ENGINES`, or else `seedline/engines` in the user's cache directory."""
    if directory := os.environ.get("SEEDLINE_ENGINES"):
        return Path(directory)
    # Unlike Path.home(), this does not raise for a service account that has no home directory.
    default_cache_home = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or default_cache_home, "seedline", "engines")


class EngineCache:
    """The cache files for one graph on one GPU. All graphs share the timings, so a retrained model builds faster."""

    def __init__(self, gpu: GpuHandle, graph: bytes) -> None:
        # The multiprocessor count distinguishes the Orin modules, which all have the same name.
        core_count = gpu.device.get_attribute(gpu.cuda.device_attribute.MULTIPROCESSOR_COUNT)
        cuda_version = gpu.cuda.get_driver_version()
        platform = f"{gpu.trt.__version__}, {gpu.name}, {core_count} cores, CUDA {cuda_version}".encode()
        self.plan_path = get_cache_directory() / f"{_compute_key(platform, BUILD_SETTINGS.encode(), graph)}.plan"
        self._timings_path = get_cache_directory() / f"{_compute_key(platform)}.timings"

    def read_plan(self) -> bytes:
        """Return the cached plan, or empty bytes if it is missing or damaged."""
        return _read_verified(self.plan_path)

    def read_timings(self) -> bytes:
        """Return the cached kernel timings, or empty bytes if they are missing or damaged."""
        return _read_verified(self._timings_path)

    def store_build(self, result: BuildResult) -> None:
        """Save the plan and the timings, and delete the oldest plans beyond `MAX_CACHED_PLANS`."""
        directory = self.plan_path.parent
        directory.mkdir(parents=True, exist_ok=True)
        other_plans = set(directory.glob("*.plan")) - {self.plan_path}
        newest_first = sorted(other_plans, key=lambda path: -path.stat().st_mtime)
        for path in newest_first[MAX_CACHED_PLANS - 1 :]:
            path.unlink(missing_ok=True)
        _write_with_digest(self.plan_path, result.plan)
        _write_with_digest(self._timings_path, result.timings)


def _compute_key(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


def _read_verified(path: Path) -> bytes:
    """Return the file's content if its digest matches. TensorRT does not validate a file that a power loss damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    content = stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else b""


def _write_with_digest(path: Path, content: bytes) -> None:
    """Replace the file atomically, so that another sorter that starts at the same time reads a complete file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
        temporary_path.replace(path)
