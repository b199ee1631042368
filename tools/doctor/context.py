"""What a check receives and returns: access to the host system, the loaded settings and the result type."""

import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # the settings import NumPy, which may be broken
    from seedline.edge.settings.profile import AnyProfile
    from seedline.edge.settings.recipe import Recipe

_PROBE_TIMEOUT_S = 120

CheckStatus = Literal["ok", "note", "fail"]
"""`note` marks something that is missing or suboptimal but does not prevent this machine from running."""


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """The result of Python code that ran in a subprocess."""

    metadata: dict[str, Any] = field(default_factory=dict)  # as set by the code
    error: str = ""  # the last line of the error message; empty on success
    stderr: str = ""


@cache
def run_python_probe(code: str) -> ProbeResult:
    """Run `code`, which sets the dict `metadata`, in a subprocess: a broken library can crash its importer."""
    # The `seedline` command does not import from the working directory, so the probe must not either.
    script = f"import json, sys\nsys.path = [p for p in sys.path if p]\n{code}\nprint('\\n' + json.dumps(metadata))"
    try:
        process = subprocess.run(  # noqa: S603
            [sys.executable, "-c", script], capture_output=True, errors="replace", timeout=_PROBE_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return ProbeResult(error=f"it hangs for more than {_PROBE_TIMEOUT_S} s")
    if process.returncode < 0:
        return ProbeResult(error=f"it crashes Python ({signal.strsignal(-process.returncode)})", stderr=process.stderr)
    if process.returncode:
        message = process.stderr.strip() or f"it exits Python with status {process.returncode}"
        return ProbeResult(error=message.splitlines()[-1], stderr=process.stderr)
    return ProbeResult(json.loads([line for line in process.stdout.splitlines() if line.startswith("{")][-1]))


@dataclass(frozen=True, slots=True)
class HostSystem:
    """The computer that is checked. Tests replace `root` with a temporary directory."""

    root: Path = Path("/")
    run_probe: Callable[[str], ProbeResult] = run_python_probe
    can_access: Callable[[Path], bool] = lambda path: os.access(path, os.R_OK | os.W_OK)
    user_id: int = field(default_factory=os.geteuid)
    group_ids: tuple[int, ...] = field(default_factory=lambda: (os.getegid(), *os.getgroups()))
    priority_limit: int = field(default_factory=lambda: resource.getrlimit(resource.RLIMIT_RTPRIO)[0])

    def resolve_path(self, system_path: str | Path) -> Path:
        """Return the location of `system_path` under `root`."""
        return self.root / Path(system_path).absolute().relative_to("/")

    def read_text(self, system_path: str | Path) -> str:
        """Return the stripped text of a system file, or an empty string if it cannot be read."""
        try:
            return self.resolve_path(system_path).read_text(errors="replace").strip("\0 \n")
        except OSError:
            return ""

    @property
    def is_jetson(self) -> bool:
        """Whether the computer runs Jetson Linux."""
        return self.resolve_path("/etc/nv_tegra_release").exists()


@dataclass(frozen=True, slots=True)
class CheckContext:
    """The input of every check: the host, and the profile and recipe if the user named them."""

    host: HostSystem
    profile: "AnyProfile | None" = None
    recipe: "Recipe | None" = None


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The outcome of one check, with a remedy if there is something to correct."""

    status: CheckStatus
    title: str
    detail: str
    remedy: str = ""

    def to_json(self) -> dict[str, str]:
        """Return this result with the keys of `seedline doctor --json`."""
        return {"status": self.status, "check": self.title, "detail": self.detail, "cure": self.remedy}


def make_failure_result(title: str, error: Exception) -> CheckResult:
    """Convert a Seedline error, whose first sentence is the cause and whose remainder is the remedy, to a result."""
    cause, separator, remedy = str(error).partition(". ")
    return CheckResult("fail", title, cause + separator.strip(), remedy)
