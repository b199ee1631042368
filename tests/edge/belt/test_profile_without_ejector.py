"""Sorting and capturing with a belt profile that has no `ejector` section."""

import json
import re

import numpy as np
import pytest
import yaml
from belt_harness import make_belt_profile, read_csv
from lab_fixtures import command as command

import seedline as api
from seedline.edge.belt import sample_capture
from seedline.edge.belt.simulation import BeltSimulation
from seedline.hardware.clock import VirtualClock
from seedline.hardware.line_io import LineOutputs
from seedline.tools.runners.belt_capture import CropBuffer

MISSING_EJECTOR_MESSAGE = "machine.yaml, ejector: this key is required."


@pytest.fixture
def write_config_without_ejector(write_config):
    def write_files(**sections):
        machine_path, recipe_path = write_config()
        machine = yaml.safe_load(machine_path.read_text()) | sections
        del machine["ejector"]
        machine_path.write_text(yaml.safe_dump(machine))
        return machine_path, recipe_path

    return write_files


def test_verdicts_equal_those_with_valves(command, write_config, write_config_without_ejector, tmp_path):
    assert command("sort", *write_config(), "--seeds", "expected.csv")[0] == 0
    status, output = command("sort", *write_config_without_ejector(), "--seeds", "s.csv", "--json", "s.json")
    assert status == 0
    assert "Not ejected" not in output
    summary = json.loads((tmp_path / "s.json").read_text())
    assert summary["held_by_duty_limit"] == 0 < summary["rejected"]
    rows = read_csv(tmp_path / "s.csv")
    assert len(rows) > 100
    for row, expected in zip(rows, read_csv(tmp_path / "expected.csv"), strict=True):
        for column in ("verdict", "reason", "label", "p_accept", "area_mm2"):
            assert row[column] == expected[column]
        assert float(row["x_mm"]) == pytest.approx(float(expected["x_mm"]), abs=1)
        # The image is 42 mm long, and the valve bar is 240 mm from its upstream edge.
        assert float(row["arrival_s"]) == pytest.approx(float(expected["arrival_s"]) - 198 / 600, abs=0.005)


def test_pulses_are_refused_before_any_output_is_written(command, write_config_without_ejector, tmp_path):
    status, output = command("sort", *write_config_without_ejector(), "--seeds", "s.csv", "--pulses", "p.csv")
    assert status == 2
    assert "Add this section, or omit --pulses." in output
    assert not list(tmp_path.glob("*.csv"))


def test_loaded_profile_sorts_a_recording_but_runs_no_lot(write_config_without_ejector, tmp_path):
    machine_path, recipe_path = write_config_without_ejector()
    profile = api.load_profile(machine_path)
    assert type(profile) is api.BeltInspectionProfile
    assert api.sort_recording(profile, recipe_path, video_path=tmp_path / "sorted.avi").seed_count > 100
    with pytest.raises(api.InputError, match=MISSING_EJECTOR_MESSAGE):
        api.run_lot(profile, recipe_path)


@pytest.mark.parametrize("name", ["run", "serve", "bench", "soak", "doctor", "safe", "calibrate"])
def test_other_commands_require_the_section(command, write_config_without_ejector, name):
    paths = write_config_without_ejector(console={"enabled": False})
    status, output = command(name, *(paths[:1] if name in ("safe", "calibrate") else paths))
    assert status == 2
    assert re.search(r"machine.yaml, ejector(\.driver)?: this key is required", output)


def test_misspelled_section_is_reported(write_config_without_ejector):
    with pytest.raises(api.InputError, match="ejectr: unknown key. Did you mean ejector?"):
        api.load_profile(write_config_without_ejector(ejectr={"valves": 12})[0])


def test_simulated_line_requires_the_section(write_config_without_ejector):
    with pytest.raises(api.InputError, match=f"{MISSING_EJECTOR_MESSAGE} A simulated line needs it"):
        api.sort_recording(*write_config_without_ejector(camera={"driver": "simulated", "fps": 50}))


def test_capture_from_recording_saves_the_requested_count(command, write_config_without_ejector, tmp_path):
    assert command("capture", write_config_without_ejector()[0], "seeds/wheat", "--seeds", 25)[0] == 0
    assert len(list(tmp_path.glob("seeds/wheat/*.png"))) == 25


class LiveCameraHarness:
    """Captures from a live camera, which is replaced by the camera of a simulated line whose belt is running."""

    def __init__(self, machine_path, monkeypatch):
        self.clock = VirtualClock()
        line = make_belt_profile(simulation={"seconds": None})
        simulation = BeltSimulation(line, None, line.camera, self.clock)
        self.world = simulation.world
        self.world.outputs = LineOutputs(feeder=True, belt=True)
        monkeypatch.setattr(sample_capture, "open_camera", lambda *_: simulation.open_camera())
        self.profile = api.load_profile(machine_path)
        self.buffer = CropBuffer(40)
        self.warnings = []

    def run_capture(self, fault=None):
        """Capture until the buffer is full, and inject `fault` after the tenth seed."""
        for batch in sample_capture.capture_samples(
            self.profile, 0.1, self.clock, lambda: self.buffer.is_full, self.warnings.append
        ):
            self.buffer.add_batch(batch)
            if fault and len(self.buffer.crops) >= 10:
                setattr(self.world.faults, *fault)


@pytest.fixture
def create_live_harness(write_config_without_ejector, monkeypatch):
    def create_harness(**sections):
        machine_path, _ = write_config_without_ejector(camera={"driver": "v4l2", "fps": 50}, **sections)
        return LiveCameraHarness(machine_path, monkeypatch)

    return create_harness


def test_live_capture_warns_that_the_sample_is_not_ejected(create_live_harness):
    harness = create_live_harness()
    harness.run_capture()
    assert len(harness.buffer.crops) == 40
    assert 10 < np.median([crop[..., 3].sum() / 255 * 0.1**2 for crop in harness.buffer.crops]) < 20
    assert ["not ejected" in warning for warning in harness.warnings] == [True]


@pytest.mark.parametrize(
    ("fault", "message"), [(("camera_unplugged", True), "camera"), (("belt_speed_factor", 0.0), "belt")]
)
def test_live_capture_ends_on_a_fault(create_live_harness, fault, message):
    with pytest.raises(api.DeviceError, match=message):
        create_live_harness().run_capture(fault)


def test_live_capture_with_line_io_requires_the_section(create_live_harness, closed_port):
    with pytest.raises(api.InputError, match=f"{MISSING_EJECTOR_MESSAGE} With an `io` section"):
        create_live_harness(io={"port": closed_port, "feeder": 0}).run_capture()
