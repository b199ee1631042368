"""Creation of the tray sensors' simulated cameras, and of the real or simulated oscilloscope."""

import numpy as np

from seedline.edge.settings.tray_sensors import (
    SimulatedInfraredCameraSettings,
    SimulatedSpeckleCameraSettings,
    SpeckleSettings,
    UltrasoundSettings,
    VisaOscilloscopeSettings,
)
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.oscilloscope import Oscilloscope, open_visa_instrument
from seedline.hardware.sim.tray.infrared_camera import SimulatedInfraredCamera
from seedline.hardware.sim.tray.oscilloscope import SimulatedOscilloscope
from seedline.hardware.sim.tray.sensor_window import SensorWindow
from seedline.hardware.sim.tray.speckle_camera import SimulatedSpeckleCamera
from seedline.hardware.sim.tray.speckle_model import SpeckleOptics

_POCKET_PITCH_DIAMETERS = 1.7  # the distance between pocket centres, in seed diameters


def create_simulated_speckle_camera(
    settings: SpeckleSettings, window: SensorWindow, clock: Clock, rng: np.random.Generator
) -> SimulatedSpeckleCamera:
    """Create a speckle camera that renders the pockets of `window`."""
    camera = settings.camera
    assert isinstance(camera, SimulatedSpeckleCameraSettings)
    pitch_px = round(_POCKET_PITCH_DIAMETERS * camera.seed_px)
    shape = camera.height_px or settings.rows * pitch_px, camera.width_px or settings.columns * pitch_px
    optics = SpeckleOptics(shape, camera.exposure_ms / 1e3, camera.speckle_px, camera.seed_px)
    return SimulatedSpeckleCamera(window, clock, rng, optics, camera.fps, settings.compute_pocket_centres(shape))


def create_simulated_infrared_camera(
    settings: UltrasoundSettings, window: SensorWindow, clock: Clock, rng: np.random.Generator
) -> Camera:
    """Create an infrared camera that renders the pocket of `window`."""
    camera = settings.camera
    assert isinstance(camera, SimulatedInfraredCameraSettings)
    return SimulatedInfraredCamera(window, clock, rng, camera.fps, camera.bits)


def open_oscilloscope(
    settings: UltrasoundSettings, window: SensorWindow | None, clock: Clock, rng: np.random.Generator
) -> Oscilloscope:
    """Open the configured oscilloscope. A simulated one requires `window`."""
    scope = settings.oscilloscope
    if isinstance(scope, VisaOscilloscopeSettings):
        return Oscilloscope(scope.resource, open_visa_instrument(scope.resource, scope.library))
    assert window
    return Oscilloscope("Simulated oscilloscope", SimulatedOscilloscope(window, clock, rng, settings.laser_hz))
