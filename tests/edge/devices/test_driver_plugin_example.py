"""The package in examples/driver-plugin, built as a wheel and used through the `seedline` command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
from belt_harness import RECIPE
from fake_modbus import wait_until

from seedline.edge.devices.link_factory import open_links
from seedline.edge.settings.profile import load_profile
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.errors import DeviceError

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "examples" / "driver-plugin"
VALVE_COUNT = 12
FPS = 10  # a fifth of the recorded rate and belt speed, so that a busy computer causes no timeout

# Plays a .npy stack to standard output in a loop and in real time, until a file named `unplug` exists.
CAMERA_SCRIPT = """
import itertools, os, sys, time
import numpy as np

start_s = time.monotonic()
try:
    for number, frame in enumerate(itertools.cycle(np.load(sys.argv[1], mmap_mode="r"))):
        if os.path.exists("unplug"):
            break
        time.sleep(max(start_s + number / float(sys.argv[2]) - time.monotonic(), 0))
        sys.stdout.buffer.write(frame.tobytes())
        sys.stdout.buffer.flush()
except BrokenPipeError:
    os._exit(0)
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory that holds the example's unpacked wheel, with the metadata that its build backend generated."""
    directory = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE_DIRECTORY, directory / "source")
    build_command = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build_command], cwd=source, check=True, capture_output=True)
    (wheel_path,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(directory / "site")
    return directory / "site"


class PluginMachine:
    """A profile with both example drivers. The valves are ordinary files, to which every state is appended."""

    def __init__(self, directory, recording_path):
        self.profile_path = directory / "machine.yaml"
        self.recipe_path = directory / "recipe.yaml"
        self.value_paths = [directory / f"valve{valve}" for valve in range(VALVE_COUNT)]
        for path in self.value_paths:
            path.write_text("1\n")  # as after a crash
        _, height_px, width_px, _ = np.load(recording_path, mmap_mode="r").shape
        self.file_camera = {"driver": "file", "path": str(recording_path), "fps": FPS}
        self.sections = {
            "camera": {
                "driver": "raw-command",
                "command": [sys.executable, "-c", CAMERA_SCRIPT, str(recording_path), FPS],
                "width_px": width_px,
                "height_px": height_px,
                "fps": FPS,
            },
            "belt": {"mm_per_px": 0.1, "speed_mm_s": 124},
            "ejector": {
                "driver": "gpio-files",
                "value_files": [path.name for path in self.value_paths],
                "valves": VALVE_COUNT,
                "pitch_mm": 4,
                "distance_mm": 240,
                "pulse_ms": 50,  # long, so that a busy computer is not rejected for its jitter
                "timeout_ms": 1000,
            },
            "console": {"enabled": False},
        }
        self.recipe_path.write_text(yaml.safe_dump({"model": str(RECIPE.model), "accept": ["wheat"]}))

    def write_files(self, **sections):
        self.profile_path.write_text(yaml.safe_dump(self.sections | sections))
        return self.profile_path, self.recipe_path

    def read_open_valves(self):
        return {valve for valve, path in enumerate(self.value_paths) if path.read_text().endswith("1\n")}

    def count_pulses(self):
        return [path.read_text().count("0\n1\n") for path in self.value_paths]


@pytest.fixture
def machine(site_directory, tmp_path, belt_recording, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
    monkeypatch.syspath_prepend(site_directory)
    return PluginMachine(tmp_path, belt_recording.path)


@contextmanager
def start_command(seedline, *arguments):
    with seedline.start_process(*arguments) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_first_pulse(machine, process):
    wait_until(lambda: any(machine.count_pulses()) or process.poll() is not None)
    assert process.poll() is None, process.communicate()


def test_run_sorts_with_both_plugins_and_closes_the_valves_on_exit(seedline, machine):
    with start_command(seedline, "run", *machine.write_files()) as process:
        wait_for_first_pulse(machine, process)
        process.terminate()
        process.communicate(timeout=120)
    assert not machine.read_open_valves()


def test_serve_sorts_with_both_plugins_and_closes_the_valves_when_killed(seedline, machine):
    profile_path, recipe_path = machine.write_files()

    def request_start():
        with seedline.start_process("control", profile_path, "start") as control:
            control.communicate(timeout=120)
        return control.returncode == 0

    with start_command(seedline, "serve", profile_path, recipe_path) as process:
        wait_until(lambda: process.poll() is not None or request_start())
        wait_for_first_pulse(machine, process)
        process.kill()
        process.communicate(timeout=120)  # returns when the link process has also exited and closed the pipes
    assert not machine.read_open_valves()


def test_flight_recording_of_plugin_machine_replays_without_the_plugin(seedline, machine, tmp_path, monkeypatch):
    flights_directory = tmp_path / "machine-records" / "flights"
    with start_command(seedline, "run", *machine.write_files()) as process:
        wait_for_first_pulse(machine, process)
        (tmp_path / "unplug").touch()  # the camera fault saves a flight recording
        wait_until(lambda: [path for path in flights_directory.glob("*") if path.suffix != ".part"])
        process.terminate()
        process.communicate(timeout=120)
    flight = next(path for path in flights_directory.iterdir() if path.suffix != ".part")
    monkeypatch.delenv("PYTHONPATH")
    seedline("sort", flight / "machine.yaml", flight / "recipe.yaml", "--seeds", "seeds.csv", "--pulses", "pulses.csv")
    assert (tmp_path / "pulses.csv").read_bytes() == (flight / "pulses.csv").read_bytes()


def test_safe_closes_the_valves_or_reports_that_it_cannot(seedline, machine):
    profile_path, _ = machine.write_files()
    seedline("safe", profile_path)
    assert not machine.read_open_valves()
    machine.value_paths[3].unlink()
    message = seedline.run_expecting_error("safe", profile_path, status=1)
    assert "Ejector driver `gpio-files` failed: FileNotFoundError" in message
    assert "may still be on" in message


def test_doctor_opens_both_plugins(seedline, machine, tmp_path):
    with seedline.start_process("doctor", *machine.write_files(), "--json", "doctor.json") as process:
        process.communicate(timeout=300)
    checks = {check["check"]: check for check in json.loads((tmp_path / "doctor.json").read_text())["checks"]}
    assert checks["Valves"]["status"] == "ok"
    # The camera's status depends on the computer's load, so only the image size is checked.
    assert "{width_px}x{height_px}".format(**machine.sections["camera"]) in checks["Camera"]["detail"]
    assert not machine.read_open_valves()


def test_sort_gives_the_built_in_result_without_opening_the_plugin(seedline, machine, tmp_path):
    plugin_keys = machine.sections["ejector"]
    built_in_keys = {key: value for key, value in plugin_keys.items() if key != "value_files"}
    for name, ejector in (("plugin", plugin_keys), ("built-in", built_in_keys | {"driver": "modbus-coils"})):
        paths = machine.write_files(camera=machine.file_camera, ejector=ejector)
        seedline("sort", *paths, "--seeds", "seeds.csv", "--pulses", f"{name}.csv")
    pulse_rows = (tmp_path / "plugin.csv").read_text().splitlines()
    assert len(pulse_rows) > 10
    assert pulse_rows == (tmp_path / "built-in.csv").read_text().splitlines()
    assert {path.read_text() for path in machine.value_paths} == {"1\n"}


def test_calibrate_fires_one_plugin_valve(seedline, machine):
    profile_path, _ = machine.write_files()
    seedline("calibrate", "fire", profile_path, 5)
    assert [valve for valve, pulse_count in enumerate(machine.count_pulses()) if pulse_count] == [5]
    assert not machine.read_open_valves()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"value_file": "a"}, "machine.yaml, ejector.value_file: unknown key. Did you mean value_files?"),
        ({"valves": 3}, "machine.yaml, ejector: `value_files` must list 3 files"),
        ({"driver": "gpio"}, "serial-relay, simulated, gpio-files."),
    ],
)
def test_invalid_plugin_section_exits_with_one_line(seedline, machine, keys, message):
    profile_path, _ = machine.write_files(ejector=machine.sections["ejector"] | keys)
    assert message in seedline.run_expecting_error("safe", profile_path)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_plugin_valves_are_closed_if_the_link_process_dies_or_hangs(machine, signal_number):
    profile_path, _ = machine.write_files()
    with open_links(load_profile(profile_path), MonotonicClock()) as (ejector, _):
        assert not machine.read_open_valves()
        ejector.schedule_pulses([Pulse(2, time.monotonic(), time.monotonic() + 600)])
        wait_until(lambda: machine.read_open_valves() == {2})
        os.kill(ejector._channel.host.process.pid, signal_number)  # noqa: SLF001
        with pytest.raises(DeviceError, match="process died"):
            wait_until(lambda: False, ejector.poll_missed_pulses)
        assert not machine.read_open_valves()


def test_sort_rejects_a_plugin_camera_as_live(seedline, machine):
    arguments = ("sort", *machine.write_files(), "--seeds", "seeds.csv", "--pulses", "pulses.csv")
    assert "`raw-command` is a live camera" in seedline.run_expecting_error(*arguments)
