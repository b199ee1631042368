"""Information about this computer, and monitoring of its memory, temperature and power during a run."""

import os
import platform
import re
import statistics
import threading
from importlib.metadata import version

import cv2
import numba
import numpy as np
import onnxruntime

from seedline.hardware.host.scheduling import LOOP_PRIORITY, has_real_time_priority, use_real_time_priority
from seedline.hardware.host.telemetry import HWMON_DIRECTORY, THERMAL_DIRECTORY, read_max_temperature_c, read_power_w
from seedline.tools.bench.results import ResourceSeries, ResourceUsage, SystemInfo
from seedline.tools.doctor.context import CheckContext, HostSystem
from seedline.tools.doctor.system_checks import check_board, check_clocks, check_power_mode

_SAMPLE_COUNT = 40  # per run
_MIN_SAMPLE_INTERVAL_S = 0.25
_MIN_VALID_TEMPERATURE_C = -100  # a thermal zone that is switched off reads far below this


def read_system_info(host: HostSystem) -> SystemInfo:
    """Return the computer's model, software versions, power mode and current load."""
    context = CheckContext(host)
    if host.is_jetson:
        name = next(check_board(context)).detail
    else:
        cpu_match = re.search(r"model name\s*: (.+)", host.read_text("/proc/cpuinfo"))
        name = cpu_match[1] if cpu_match else platform.machine()
    jetson_details = (check.detail for check in (*check_power_mode(context), *check_clocks(context)))
    power_mode = next(jetson_details, None)
    governor = host.read_text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
    clocks = next(jetson_details, f"The governor is {governor}." if governor else None)
    libraries = {"NumPy": np, "OpenCV": cv2, "Numba": numba, "ONNX Runtime": onnxruntime}
    with use_real_time_priority(LOOP_PRIORITY):
        has_priority = has_real_time_priority()
    return SystemInfo(
        computer=f"{name}, {len(os.sched_getaffinity(0))} cores",
        versions={"Seedline": version("seedline"), "Python": platform.python_version(), "Linux": platform.release()}
        | {title: library.__version__ for title, library in libraries.items()},
        power_mode=power_mode,
        clocks=clocks,
        has_real_time_priority=has_priority,
        load_per_core=round(os.getloadavg()[0] / (os.cpu_count() or 1), 2),
    )


class ResourceMonitor:
    """A context manager that samples memory, temperature and power in a thread, for a run of about `duration_s`.

    `excluded_bytes` is memory that only the benchmark needs. It is subtracted from each sample.
    """

    def __init__(self, host: HostSystem, duration_s: float, excluded_bytes: int = 0) -> None:
        self._host = host
        self._interval_s = max(duration_s / _SAMPLE_COUNT, _MIN_SAMPLE_INTERVAL_S)
        self._excluded_mb = excluded_bytes / 2**20
        self._memory_mb: list[float] = []
        self._temperature_c: list[float] = []
        self._power_w: list[float] = []
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_periodically, name="resource monitor")

    def __enter__(self) -> "ResourceMonitor":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._record_sample()  # so that even the shortest run has one

    def summarize_usage(self) -> ResourceUsage:
        """Return the samples and their statistics. Call it after the `with` block."""
        return ResourceUsage(
            memory_mb=_summarize_samples(self._memory_mb),
            temperature_c=_summarize_samples(self._temperature_c),
            power_w=_summarize_samples(self._power_w),
        )

    def _sample_periodically(self) -> None:
        while not self._stop_event.wait(self._interval_s):
            self._record_sample()

    def _record_sample(self) -> None:
        self._memory_mb.append(_read_anonymous_memory_mb() - self._excluded_mb)
        temperature_c = read_max_temperature_c(self._host.resolve_path(THERMAL_DIRECTORY))
        if temperature_c is not None and temperature_c > _MIN_VALID_TEMPERATURE_C:
            self._temperature_c.append(temperature_c)
        if (power_w := read_power_w(self._host.resolve_path(HWMON_DIRECTORY))) is not None:
            self._power_w.append(power_w)


def _summarize_samples(samples: list[float]) -> ResourceSeries | None:
    if not samples:
        return None
    rounded = [round(sample, 1) for sample in samples]
    return ResourceSeries(mean=round(statistics.fmean(rounded), 1), maximum=max(rounded), samples=rounded)


def _read_anonymous_memory_mb() -> float:
    """Return the resident memory without file-backed pages (libraries, a mapped recording), which are reclaimable."""
    return int(HostSystem().read_text("/proc/self/status").partition("RssAnon:")[2].split()[0]) / 1024
