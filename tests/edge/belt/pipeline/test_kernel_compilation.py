import subprocess
import sys
from pathlib import Path

import belt_harness

SCRIPT = """
from numba.core.registry import CPUDispatcher
import gc, belt_harness

def list_compiled_kernels():
    return {(each.__name__, len(each.signatures)) for each in gc.get_objects() if type(each) is CPUDispatcher}

with belt_harness.open_belt_harness(belt_harness.make_belt_profile(simulation={"touching": 0.5})) as harness:
    compiled_at_startup = list_compiled_kernels()
    harness.send_request("start")
    harness.run_for(1.5)
    assert harness.machine.statistics.seed_count > 50
    assert list_compiled_kernels() == compiled_at_startup, list_compiled_kernels() - compiled_at_startup
"""


def test_no_kernel_is_compiled_after_startup():
    """This runs in a subprocess, because other tests compile the same kernels."""
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(belt_harness.__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
