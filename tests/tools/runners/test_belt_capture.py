from types import SimpleNamespace

import numpy as np
import pytest
from belt_harness import make_belt_profile
from lab_fixtures import command as command

from seedline.edge.belt.pipeline.verdicts import SeedBatch
from seedline.edge.belt.sample_capture import capture_samples
from seedline.edge.belt.simulation import BeltSimulation
from seedline.edge.records.persistent_state import load_persistent_state
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.models.io.capture_metadata import read_capture_scale, write_capture_scale
from seedline.models.training.dataset import read_image_dataset
from seedline.tools.runners.belt_capture import CropBuffer, select_capture_scale


class CaptureHarness:
    """Captures a sample on a simulated line, and optionally injects a fault after the tenth seed."""

    def __init__(self, directory, monkeypatch):
        def open_camera(simulation, original=BeltSimulation.open_camera):
            self.world = simulation.world
            return original(simulation)

        monkeypatch.setattr(BeltSimulation, "open_camera", open_camera)
        self.directory = directory
        self.warnings = []

    def run_capture(self, fault=None, **simulation):
        profile = make_belt_profile(simulation={"seconds": 60} | simulation, records={"folder": self.directory})
        self.buffer = CropBuffer(40)
        for batch in capture_samples(profile, 0.1, VirtualClock(), lambda: self.buffer.is_full, self.warnings.append):
            self.buffer.add_batch(batch)
            if fault and len(self.buffer.crops) >= 10:
                setattr(self.world.faults, *fault)


@pytest.fixture
def capture(tmp_path, monkeypatch):
    return CaptureHarness(tmp_path / "records", monkeypatch)


@pytest.mark.parametrize("diverter", [True, False])
def test_sample_goes_to_reject_bin_and_requires_clean_out(capture, diverter):
    capture.run_capture(diverter=diverter)
    assert len(capture.buffer.crops) == 40 <= capture.world.reject_bin.total() < 150
    assert capture.world.accept_bin.total() <= (0 if diverter else 2)
    assert bool(capture.warnings) != diverter
    assert not (capture.world.outputs.feeder or capture.world.outputs.belt)
    assert load_persistent_state(capture.directory).variety


@pytest.mark.parametrize(
    ("fault", "message"),
    [(("camera_unplugged", True), "camera"), (("bin_full", True), "bin is full"), (("belt_speed_factor", 0.0), "belt")],
)
def test_fault_stops_feeder_and_keeps_captured_crops(capture, fault, message):
    with pytest.raises(DeviceError, match=message):
        capture.run_capture(fault, diverter=True)
    assert not capture.world.outputs.feeder
    assert capture.world.accept_bin.total() == 0
    assert len(capture.buffer.crops) >= 10
    assert capture.world.reject_bin.total() < 100


def test_emergency_stop_blocks_capture_until_reset(capture):
    with pytest.raises(DeviceError, match="emergency stop"):
        capture.run_capture(("emergency_stop", True))
    with pytest.raises(DeviceError, match="seedline control .* reset"):
        capture.run_capture()
    assert not capture.buffer.crops


def test_captured_directory_loads_with_true_scale_and_several_sources(command, write_config, tmp_path):
    machine = write_config()[0]
    for directory, options in (("seeds/a", ("--mm-per-px", 0.05, "--seeds", 30)), ("seeds/b", ("--seeds", 60))):
        status, output = command("capture", machine, directory, *options)
        assert status == 0
        assert "at 0.05 mm a pixel" in output
    for path in sorted((tmp_path / "seeds/b").glob("*.png")):  # the same recording showed those first seeds twice
        if int(path.stem.partition("_idx")[2]) <= 30:
            path.unlink()
    dataset = read_image_dataset([tmp_path / "seeds"], lambda *_: None)
    assert np.bincount(dataset.labels).tolist() == [30, 30]
    assert len(set(dataset.sources[dataset.labels == 0])) == 12
    mm_per_px = read_capture_scale((tmp_path / "seeds").iterdir())
    assert 5 < np.median([seed.length_px for seed in dataset.cutouts]) * mm_per_px < 8


def test_capture_directory_refuses_second_scale(tmp_path):
    write_capture_scale(tmp_path / "a", 0.05)
    assert select_capture_scale(tmp_path / "a", None, 0.1) == 0.05
    with pytest.raises(InputError, match="its seeds have 0.05 mm"):
        select_capture_scale(tmp_path / "a", 0.07, 0.1)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "old.JPG").touch()
    with pytest.raises(InputError, match="unknown scale"):
        select_capture_scale(tmp_path / "b", None, 0.1)
    write_capture_scale(tmp_path / "b", 0.07)
    with pytest.raises(InputError, match="Capture them at one scale"):
        read_capture_scale([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("debris_side_px", [3, 10], ids=["speck", "flake"])
def test_debris_does_not_count_toward_the_requested_seeds(tmp_path, rng, debris_side_px):
    buffer = CropBuffer(30)
    while not buffer.is_full:
        side_px = 20 if rng.random() < 0.4 else debris_side_px
        crop = np.zeros((32, 32, 4), np.uint8)
        crop[5 : 5 + side_px, 5 : 5 + side_px] = (90, 160, 210, 255)
        buffer.add_batch(SeedBatch([SimpleNamespace(reject_reason=None)], [crop]))
    assert buffer.save_crops(tmp_path, 0.1) == len(list(tmp_path.rglob("*.png"))) == 30
    assert {crop.shape[0] for crop in buffer.crops} == {20}
