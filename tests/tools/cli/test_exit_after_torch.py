import subprocess
import sys

import pytest


@pytest.mark.training
def test_command_exits_with_empty_stderr_after_loading_optimizer():
    """An optimizer imports Triton, whose bindings report every uncollected object as a leak."""
    program = "import torch; torch.optim.SGD([torch.zeros(1)]); from seedline.tools.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert result.stderr == ""
