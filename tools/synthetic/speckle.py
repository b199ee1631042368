"""Simulated speckle training data, recorded and mapped in the same way as on the tray station."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seedline.edge.settings.tray_sensors import SimulatedSpeckleCameraSettings, SpeckleSettings
from seedline.edge.tray.sensors.device_factory import create_simulated_speckle_camera
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection, SimulatedTraySeed, StaticSensorWindow
from seedline.models.speckle.map_file import SeedMaps
from seedline.models.speckle.map_types import DEFAULT_FRAME_COUNT, list_map_specs
from seedline.models.speckle.measurement import SpeckleMeasurement
from seedline.models.speckle.regions import estimate_blur_px, find_regions
from seedline.tools.output.terminal import show_progress_bars

CLASSES = ("dead", "viable")
_FPS = 30
_SENSOR_SETTINGS = SpeckleSettings(
    at=1, rows=3, columns=4, camera=SimulatedSpeckleCameraSettings(driver="simulated", fps=_FPS)
)


def write_speckle_maps(
    output_directory: Path, count: int, rng: np.random.Generator, frames: int = DEFAULT_FRAME_COUNT
) -> str:
    """Write `count` map files per class, each of `frames` frames, and return a summary sentence."""
    counts = dict.fromkeys(CLASSES, 0)
    for name in CLASSES:
        (output_directory / name).mkdir()
    with show_progress_bars() as progress:
        for truth, seed in _simulate_seed_maps(frames, rng):
            name = "viable" if truth.viable else "dead"
            if counts[name] < count:
                counts[name] += 1
                np.save(output_directory / name / f"{counts[name]}.npy", seed.to_record())
            progress("Recording simulated seeds", min(counts.values()) / count)
            if min(counts.values()) == count:
                break
    return f"Drew {count} simulated seeds of each of {' and '.join(CLASSES)}: {frames} frames at {_FPS} fps."


def _simulate_seed_maps(frame_count: int, rng: np.random.Generator) -> Iterator[tuple[SimulatedTraySeed, SeedMaps]]:
    window = StaticSensorWindow([], SensorFaultInjection())
    camera = create_simulated_speckle_camera(_SENSOR_SETTINGS, window, VirtualClock(), rng)
    numbers = itertools.count(int(rng.integers(2**32, 2**62)))  # disjoint from the seed numbers of a simulated run
    while True:
        window.contents = [
            (SimulatedTraySeed(next(numbers), bool(index % 2 == 1), 0),)
            for index in rng.permutation(_SENSOR_SETTINGS.pocket_count)
        ]
        first_frame = camera.read().pixels[..., 0]
        measurement = SpeckleMeasurement(first_frame, find_regions(first_frame, estimate_blur_px(first_frame)))
        while len(measurement) < frame_count:
            measurement.add_frame(camera.read().pixels[..., 0])
        seeds = measurement.compute_seed_maps(
            range(len(measurement.regions)), list_map_specs(frame_count), _FPS, simulated=True
        )
        for region, seed in zip(measurement.regions, seeds, strict=True):
            if (pocket := _SENSOR_SETTINGS.find_pocket_index(*region.centre, first_frame.shape)) is not None:
                yield window.contents[pocket][0], seed
