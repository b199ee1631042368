"""Checks of the board, its power mode, clocks and GPU, and of the user's permissions."""

import math
import re
from collections.abc import Iterator

from seedline.tools.doctor.context import CheckContext, CheckResult
from seedline.tools.doctor.library_checks import parse_version

_MIN_L4T_VERSION = (36, 4)  # JetPack 6.1, the first with TensorRT 10
_CPUFREQ_DIRECTORY = "/sys/devices/system/cpu/cpu0/cpufreq"
_GPU_PROBE = (
    "from seedline.models.runtimes.tensorrt.discovery import get_gpu_status\n"
    "import dataclasses\n"
    "metadata = dataclasses.asdict(get_gpu_status())"
)
_CAP_SYS_NICE = 1 << 23


def check_board(context: CheckContext) -> Iterator[CheckResult]:
    """Check that a Jetson runs JetPack 6.1 or later."""
    host = context.host
    release = re.search(r"R(\d+).*?REVISION: ([\d.]+)", host.read_text("/etc/nv_tegra_release"))
    if not release:
        yield CheckResult("note", "Jetson", "This computer is not a Jetson.")
        return
    detail = f"{host.read_text('/proc/device-tree/model') or 'A Jetson'}, Jetson Linux {release[1]}.{release[2]}"
    if parse_version(f"{release[1]}.{release[2]}") < _MIN_L4T_VERSION:
        yield CheckResult("fail", "Jetson", f"{detail}, which is too old.", "Install JetPack 6.1 or later.")
    else:
        yield CheckResult("ok", "Jetson", detail)


def check_power_mode(context: CheckContext) -> Iterator[CheckResult]:
    """Check that a Jetson is in its highest power mode."""
    host = context.host
    if not host.is_jetson:
        return
    mode_entries = re.findall(
        r"^< *POWER_MODEL +ID=(\d+) +NAME=(\S+) *>", host.read_text("/etc/nvpmodel.conf"), re.MULTILINE
    )
    modes = {int(number): name for number, name in mode_entries}
    status = re.search(r"pmode:(\d+)", host.read_text("/var/lib/nvpmodel/status"))
    if not status or int(status[1]) not in modes:
        yield CheckResult("note", "Power mode", "It cannot be read.", "Look at `sudo nvpmodel -q`.")
        return
    name = modes[int(status[1])]
    # The fastest mode is not mode 0 on every board.
    fastest_mode = max(modes, key=lambda number: _parse_power_budget_w(modes[number]))
    # The highest power budget passes, as does an uncapped mode, which may throttle under sustained load.
    if _parse_power_budget_w(name) >= max(
        (watts for watts in map(_parse_power_budget_w, modes.values()) if watts < math.inf), default=0
    ):
        yield CheckResult("ok", "Power mode", name)
    else:
        remedy = f"Run `sudo nvpmodel -m {fastest_mode}` for {modes[fastest_mode]}."
        yield CheckResult("fail", "Power mode", f"{name} limits the CPU and GPU clocks.", remedy)


def check_clocks(context: CheckContext) -> Iterator[CheckResult]:
    """Check that a Jetson's CPU clock is fixed."""
    if not context.host.is_jetson:
        return
    min_khz, max_khz = (context.host.read_text(f"{_CPUFREQ_DIRECTORY}/scaling_{end}_freq") for end in ("min", "max"))
    if min_khz != max_khz:
        remedy = "Run `sudo jetson_clocks` after each boot."
        yield CheckResult("note", "Clocks", "They are scaled down between frames, which makes latency uneven.", remedy)
    elif max_khz:
        yield CheckResult("ok", "Clocks", f"The CPU is held at {int(max_khz) // 1000} MHz.")


def check_gpu(context: CheckContext) -> Iterator[CheckResult]:
    """Check that TensorRT can run. A failure counts only if the profile or the board calls for it."""
    probe = context.host.run_probe(_GPU_PROBE)
    problem = probe.error or probe.metadata["problem"]
    if not problem:
        yield CheckResult("ok", "GPU", "{gpu}, TensorRT {tensorrt}, pycuda {pycuda}".format(**probe.metadata))
        return
    runtime = context.profile.inference.runtime if context.profile else "auto"
    if runtime == "tensorrt" or (runtime == "auto" and context.host.is_jetson):
        yield CheckResult("fail", "GPU", "TensorRT cannot run.", str(problem))
    else:
        yield CheckResult("note", "GPU", "No GPU is usable, so models run on the CPU.")


def _parse_power_budget_w(mode: str) -> float:
    budget = re.search(r"(\d+)W", mode)
    return math.inf if mode.startswith("MAXN") else int(budget[1]) if budget else 0


def check_groups(context: CheckContext) -> Iterator[CheckResult]:
    """Check that the user is in the video and dialout groups.

    Only video on a Jetson can fail, for the GPU. A configured device that cannot be opened fails its own check.
    """
    host = context.host
    group_ids = dict(re.findall(r"^([^:\n]+):[^:\n]*:(\d+):", host.read_text("/etc/group"), re.MULTILINE))
    for group, purpose in (("video", "cameras and a Jetson's GPU"), ("dialout", "serial ports")):
        title = f"Group {group}"
        if group not in group_ids:
            continue
        if host.user_id == 0 or int(group_ids[group]) in host.group_ids:
            yield CheckResult("ok", title, f"This user may open {purpose}.")
        else:
            yield CheckResult(
                "fail" if group == "video" and host.is_jetson else "note",
                title,
                f"This user is not in it, and needs it for {purpose}.",
                f"Run `sudo usermod -aG {group} $USER`, and log in again.",
            )


def check_priority(context: CheckContext) -> Iterator[CheckResult]:
    """Check that the user may set real-time scheduling priority."""
    capabilities = re.search(r"CapEff:\s*(\w+)", context.host.read_text("/proc/self/status"))
    if context.host.priority_limit != 0 or (capabilities and int(capabilities[1], 16) & _CAP_SYS_NICE):
        yield CheckResult("ok", "Real-time priority", "It is allowed.")
    else:
        yield CheckResult(
            "note",
            "Real-time priority",
            "It is not allowed, so other programs can delay the valves.",
            'Run `echo "$USER - rtprio 90" | sudo tee /etc/security/limits.d/seedline.conf`, and log in again. '
            "A systemd service needs LimitRTPRIO=90.",
        )
