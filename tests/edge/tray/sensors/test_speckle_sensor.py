"""The speckle sensor and its quality checks, in virtual time."""

import numpy as np
import pytest
from speckle_harness import VIABILITY_MODEL, SpeckleHarness

from seedline.edge.tray.sensors.base import InvalidMeasurementError, MeasurementFailure, SensorReading
from seedline.hardware.sim.tray.sensor_window import SimulatedTraySeed
from seedline.models.errors import InputError
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.speckle.map_file import read_seed_maps
from seedline.models.speckle.map_types import MapKind, list_map_specs

CORNERS = ["top-left", "top-right", "bottom-left", "bottom-right"]


def list_failures(entries):
    return [None if isinstance(entry, SensorReading) else entry for entry in entries]


@pytest.mark.parametrize("first", CORNERS)
def test_pockets_are_detected_as_empty_double_or_single(first):
    harness = SpeckleHarness((1, 0, 2, 2, 1, 1), first=first)
    assert list_failures(harness.measure_pockets()) == [
        None,
        MeasurementFailure.EMPTY,
        MeasurementFailure.DOUBLE,
        MeasurementFailure.DOUBLE,
        None,
        None,
    ]
    assert not harness.window.laser_on


def test_double_pockets_are_detected_without_single_seed_in_view():
    assert list_failures(SpeckleHarness((2,) * 6).measure_pockets()) == [MeasurementFailure.DOUBLE] * 6


def test_measurement_ends_early_when_all_pockets_are_empty():
    harness = SpeckleHarness((0,) * 6, frames=512)
    assert list_failures(harness.measure_pockets()) == [MeasurementFailure.EMPTY] * 6
    assert harness.clock.get_time_s() < 0.2


def test_seed_overlapping_two_pockets_invalidates_both():
    harness = SpeckleHarness((1, 0, 1, 1, 1, 1))
    harness.camera.read()
    harness.camera.renderer.corners[0, 0] += 33
    assert list_failures(harness.measure_pockets())[:3] == [
        MeasurementFailure.UNMEASURED,
        MeasurementFailure.UNMEASURED,
        None,
    ]


def test_demo_model_classifies_most_simulated_seeds_correctly():
    harness = SpeckleHarness((1,) * 48, frames=VIABILITY_MODEL.card.frame_count, rows=6, columns=8)
    runtime = open_cpu_runtime(VIABILITY_MODEL)
    is_correct = []
    for (seed,), reading in zip(harness.window.contents, harness.measure_pockets(), strict=True):
        is_correct.append(
            VIABILITY_MODEL.card.classes[runtime.compute_logits(reading.model_input[None]).argmax()]
            == ("viable" if seed.viable else "dead")
        )
    assert np.mean(is_correct) > 0.72


def test_stored_record_reproduces_model_input(tmp_path):
    harness = SpeckleHarness(frames=32, keep_all_maps=True)
    reading = harness.measure_pockets()[0]
    np.save(tmp_path / "seed.npy", reading.stored_record, allow_pickle=False)
    seed = read_seed_maps(tmp_path / "seed.npy")
    assert seed.simulated
    assert list(seed.maps) == list_map_specs(32)
    assert np.abs(harness.card.build_model_input(seed).astype(int) - reading.model_input).max() <= 1


def test_model_input_scales_linearly_with_activity(tmp_path):
    harness = SpeckleHarness()
    np.save(tmp_path / "seed.npy", harness.measure_pockets()[1].stored_record)
    seed = read_seed_maps(tmp_path / "seed.npy")
    original_mean = harness.card.build_model_input(seed)[..., 0].mean()
    seed.maps[MapKind.WGD, 20] /= 2
    assert harness.card.build_model_input(seed)[..., 0].mean() == pytest.approx(original_mean / 2, rel=0.03)


@pytest.mark.parametrize(
    ("faults", "overrides", "expected_message"),
    [
        ({"laser_power": 0.0}, {}, "no light"),
        ({"laser_power": 0.5}, {}, "weak"),
        ({"laser_power": 0.8}, {"tray_level": 12}, "weak"),
        ({"laser_power": 1.25}, {"tray_level": 12}, "too strong"),
        ({"frame_loss_fraction": 0.3}, {}, "dropped"),
    ],
)
def test_laser_or_camera_fault_invalidates_measurement(faults, overrides, expected_message):
    harness = SpeckleHarness(**overrides)
    for name, value in faults.items():
        setattr(harness.faults, name, value)
    with pytest.raises(InvalidMeasurementError, match=expected_message):
        harness.measure_pockets()


def test_saturation_invalidates_measurement():
    harness = SpeckleHarness(camera={"exposure_ms": 28}, noise_floor=1.5)
    harness.card = harness.card.model_copy(update={"brightness": 150})
    with pytest.raises(InvalidMeasurementError, match="saturated"):
        harness.measure_pockets()


def test_impact_ends_measurement_immediately():
    harness = SpeckleHarness(frames=512)
    with pytest.raises(InvalidMeasurementError, match="impact"):
        harness.measure_pockets(harness.inject_impact)
    assert harness.clock.get_time_s() < 1


def test_impact_is_detected_despite_excessive_noise_floor():
    harness = SpeckleHarness(frames=40, noise_floor=40)
    with pytest.raises(InvalidMeasurementError, match="impact"):
        harness.measure_pockets(harness.inject_impact)


def test_laser_power_drop_invalidates_measurement():
    harness = SpeckleHarness(noise_floor=40)
    with pytest.raises(InvalidMeasurementError, match="light changed"):
        harness.measure_pockets(lambda: setattr(harness.faults, "laser_power", 0.6))


@pytest.mark.parametrize(("viable", "shift_px"), [(False, 2), (True, 5)])
def test_only_moved_seed_is_unmeasured(viable, shift_px):
    harness = SpeckleHarness()
    harness.window.contents[2] = (SimulatedTraySeed(40, viable, 0),)

    def shift_seed():
        harness.camera.renderer.corners[2, 1] += shift_px

    assert list_failures(harness.measure_pockets(shift_seed)) == [
        None,
        None,
        MeasurementFailure.UNMEASURED,
        None,
        None,
        None,
    ]


def test_model_with_different_frame_rate_is_rejected():
    with pytest.raises(InputError, match="speckle.camera.fps"):
        SpeckleHarness(camera={"fps": 25}).measure_pockets()
