"""`seedline capture` on a simulated tray station, in virtual time."""

import numpy as np
import pytest
from tray_harness import build_tray_profile

from seedline.edge.records.persistent_state import SAMPLE_VARIETY, load_persistent_state
from seedline.edge.tray import factory
from seedline.edge.tray.sample_capture import TraySampleCapture
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.models.heat_damage.dataset import KernelSource, read_kernel_dataset
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig
from seedline.models.speckle.dataset import read_speckle_dataset
from seedline.models.speckle.map_types import list_map_specs
from seedline.tools.runners.tray_capture import capture_on_tray

OSCILLOSCOPE = {"driver": "simulated", "start_us": 4, "sample_rate_mhz": 50, "samples": 500}


@pytest.fixture
def worlds(monkeypatch):
    """The list of simulated worlds, in the order of their creation."""
    created = []
    create_tray_world = factory.create_tray_world

    def create_and_record_world(*arguments):
        created.append(create_tray_world(*arguments))
        return created[-1]

    monkeypatch.setattr(factory, "create_tray_world", create_and_record_world)
    return created


def build_profile(directory, **simulation):
    return build_tray_profile(
        directory / "records", ultrasound={"oscilloscope": OSCILLOSCOPE, "shots": 4}, simulation=simulation
    )


def start_capture(directory, sensor="ultrasound", should_stop=lambda: False, **simulation):
    return TraySampleCapture(build_profile(directory, **simulation), sensor, 16, should_stop, print).capture_seeds(
        1000, VirtualClock()
    )


def test_captured_kernels_load_as_training_data_and_none_is_accepted(tmp_path, worlds):
    for name, damaged_fraction in ("sound", 0), ("burnt", 1):
        profile = build_profile(tmp_path, damaged_share=damaged_fraction)
        capture_on_tray(profile, tmp_path / "kernels" / name, 7, "ultrasound", None, VirtualClock())
    kernels = read_kernel_dataset(
        KernelSource([tmp_path / "kernels"]), TraceAnalysisConfig(trial_count=2), lambda *_: None
    )
    assert (kernels.labels.tolist(), kernels.exclusion_reasons, kernels.simulated) == ([0] * 7 + [1] * 7, [], True)
    trace = kernels.reference_trace
    assert (trace.sample_rate_hz, len(trace.volts), trace.start_s) == (5e7, 500, pytest.approx(4e-6))
    amplitudes_v = np.array([features.peak_to_peak_v for features in kernels.features])
    assert amplitudes_v[:7].mean() < amplitudes_v[7:].mean()
    assert not any(world.accept_bin or any(world.pockets) for world in worlds)
    assert load_persistent_state(profile.records_directory).variety == SAMPLE_VARIETY


def test_second_capture_appends_to_class_directory(tmp_path, worlds):
    for random_seed in 0, 1:
        profile = build_profile(tmp_path, random_seed=random_seed)
        capture_on_tray(profile, tmp_path / "peas/viable", 5, "speckle", 20, VirtualClock())
    seeds = read_speckle_dataset([tmp_path / "peas"])
    assert (len(seeds.paths), seeds.map_specs, seeds.simulated) == (10, set(list_map_specs(20)), True)
    assert not any(world.accept_bin for world in worlds)


def test_capture_ends_after_consecutive_empty_pockets(tmp_path, worlds):
    entries = start_capture(tmp_path)
    next(entries)
    worlds[0].hopper.empty_fraction = 1
    assert 20 <= len(list(entries)) < 40


def test_fed_seeds_are_measured_after_stop_request(tmp_path, worlds):
    entries = start_capture(
        tmp_path, should_stop=lambda: worlds[0].hopper.fed_count >= 3, empty_share=0, double_share=0
    )
    assert len(list(entries)) == worlds[0].reject_bin.total() == 3


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [("cover_open", "laser stays off"), ("carrier_jammed", "did not complete"), ("emergency_stop", "stop")],
)
def test_fault_ends_capture_with_all_outputs_off(tmp_path, worlds, fault, expected_message):
    entries = start_capture(tmp_path)
    next(entries)
    setattr(worlds[0].faults, fault, True)
    with pytest.raises(DeviceError, match=expected_message):
        list(entries)
    assert not any(worlds[0].coils.values())
    assert bool(load_persistent_state(tmp_path / "records").latched_alarm) == (fault == "emergency_stop")


def test_kernels_without_echo_are_not_saved(tmp_path, worlds):
    entries = start_capture(tmp_path, empty_share=0, double_share=0)
    next(entries)
    worlds[0].faults.sensors["ultrasound"].coupling = 0
    assert [next(entries), next(entries)] == ["unmeasured"] * 2
    with pytest.raises(DeviceError, match="under the ultrasound sensor"):
        next(entries)


def test_sensor_option_is_required_with_two_sensors(tmp_path):
    with pytest.raises(InputError, match="--sensor speckle or ultrasound"):
        capture_on_tray(build_profile(tmp_path), tmp_path / "sound", 5, None, None, VirtualClock())
