import importlib
import os
import platform
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml
from belt_harness import BeltRecording, record_simulated_lot
from hypothesis import settings

from seedline.tools.config_files import DEMO_RECIPE

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

COMMAND = shutil.which("seedline", path=Path(sys.executable).parent)


def pytest_runtest_setup(item):
    if item.get_closest_marker("training") and not find_spec("torch"):
        pytest.skip("needs the train extra")
    if item.get_closest_marker("peers") and not find_spec("PyEMD"):
        pytest.skip("needs the peers extra")


@dataclass
class CommandRunner:
    """Runs the installed `seedline` command in `directory`."""

    directory: Path

    def start_process(self, *arguments):
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | {"COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments):
        process = self.start_process(*arguments)
        output, errors = process.communicate(timeout=600)
        assert process.returncode == 0, errors
        return output

    def run_expecting_error(self, *arguments, status=2):
        """Run a command that must exit with `status`, and return its one line of error output."""
        process = self.start_process(*arguments)
        _, errors = process.communicate(timeout=120)
        assert process.returncode == status, errors
        assert len(errors.splitlines()) == 1, errors
        return errors


@pytest.fixture
def seedline(tmp_path):
    return CommandRunner(tmp_path)


@pytest.fixture(scope="session")
def belt_recording(tmp_path_factory) -> BeltRecording:
    return record_simulated_lot(tmp_path_factory.mktemp("recording") / "recording.npy")


@pytest.fixture
def closed_port():
    """A port that refuses connections. Links are locked by address, so each parallel test needs its own."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def write_config(tmp_path, belt_recording, closed_port):
    """A function that writes recipe.yaml and the recording's machine.yaml, with changes, and returns their paths."""

    def write_files(recipe=(), **changes):
        machine = {
            "camera": {"driver": "file", "path": str(belt_recording.path), "fps": 50},
            "belt": {"mm_per_px": 0.1, "speed_mm_s": 620},
            "ejector": {
                "driver": "modbus-coils",
                "port": closed_port,
                "timeout_ms": 1000,
                "valves": 12,
                "pitch_mm": 4,
                "distance_mm": 240,
            },
        }
        for section, keys in changes.items():
            machine[section] |= keys
        paths = tmp_path / "machine.yaml", tmp_path / "recipe.yaml"
        paths[0].write_text(yaml.safe_dump(machine))
        default_recipe = {"model": str(DEMO_RECIPE.with_name("wheat.model")), "accept": ["wheat"]}
        paths[1].write_text(yaml.safe_dump(default_recipe | dict(recipe)))
        return paths

    return write_files


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(scope="session")
def trt():
    if not all(map(find_spec, ("tensorrt_rtx_bindings", "torch", "onnx"))):
        is_required = os.environ.get("CI") and (sys.platform, platform.machine()) == ("linux", "x86_64")
        (pytest.fail if is_required else pytest.skip)("needs the rtx and train extras")
    return importlib.import_module("tensorrt_rtx_bindings")
