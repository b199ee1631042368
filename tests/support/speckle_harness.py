"""A speckle sensor above stationary pockets in virtual time, and a reference path for activity maps."""

import itertools

import numpy as np

from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.tray.sensors.device_factory import create_simulated_speckle_camera
from seedline.edge.tray.sensors.speckle import SpeckleSensor
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection, SimulatedTraySeed, StaticSensorWindow
from seedline.models.model_file import read_model
from seedline.models.speckle.activity_maps import compute_full_frame_map
from seedline.models.speckle.card import SpeckleCard
from seedline.tools.config_files import DEMO_RECIPE

VIABILITY_MODEL = read_model(DEMO_RECIPE.with_name("viability.model"), SpeckleCard)


def compute_stack_map(stack, kind):
    """Return the full-frame map of an in-memory `stack`."""
    series = np.ascontiguousarray(stack).reshape(len(stack), -1)
    return compute_full_frame_map(stack, kind, lambda start, stop: series[:, start:stop])


def create_pockets(seed_counts):
    """Return pockets that hold `seed_counts` seeds. Seeds with odd numbers are viable."""
    seeds = (SimulatedTraySeed(number, number % 2 == 1, 0) for number in itertools.count())
    return [tuple(itertools.islice(seeds, count)) for count in seed_counts]


class SpeckleHarness:
    def __init__(self, seed_counts=(1,) * 6, frames=20, camera=(), **overrides):
        camera = {"driver": "simulated", "fps": 30} | dict(camera)
        self.settings = SpeckleSettings(**{"at": 1, "rows": 2, "columns": 3, "camera": camera} | overrides)
        self.window = StaticSensorWindow(create_pockets(seed_counts), SensorFaultInjection())
        self.clock = VirtualClock()
        self.faults = self.window.faults
        self.camera = create_simulated_speckle_camera(self.settings, self.window, self.clock, np.random.default_rng(3))
        self.card = SpeckleCard.model_validate(VIABILITY_MODEL.card.model_dump(by_alias=True) | {"frames": frames})

    def run_measurement(self, measurement, on_midway=lambda: None):
        for step in range(10_000):
            try:
                self.window.laser_on = next(measurement)
            except StopIteration as stop:
                return stop.value
            if step == 10:
                on_midway()
        raise AssertionError("the measurement did not finish in 10,000 steps")

    def measure_pockets(self, on_midway=lambda: None):
        sensor = SpeckleSensor(self.settings, self.card, lambda: self.camera, self.clock)
        sensor.open()
        return self.run_measurement(sensor.measure_pockets([True] * self.settings.pocket_count), on_midway)

    def inject_impact(self):
        self.faults.impact_time_s = self.clock.get_time_s()

    def record_frames(self, frame_count, on_midway=lambda: None):
        images = self.camera.capture_preview(frame_count // 2)
        on_midway()
        images += self.camera.capture_preview(frame_count - frame_count // 2)
        return np.stack(images)[..., 0]
