"""Creation of the real or simulated sensors that a tray profile configures.

The sensors' libraries are slow to import, so each is imported on first use.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.settings.cameras import DeviceCameraSettings, PluginCameraSettings
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.tray.sensors.base import MeasurementWriter, SensorProbe, TraySensor
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.sim.tray.world import TraySensorWindow, TrayWorld
from seedline.models.errors import InputError
from seedline.models.model_file import ModelCard

if TYPE_CHECKING:
    from seedline.hardware.oscilloscope import Oscilloscope


@dataclass(frozen=True, slots=True)
class SensorFactory:
    """Creates sensors and opens their devices. `world` is required to open a simulated device."""

    profile: TrayProfile
    clock: Clock
    world: TrayWorld | None = None

    def create_sensor(self, sensor_name: str, card: ModelCard) -> TraySensor:
        """Create the sensor `sensor_name` for the model of `card`, without opening its devices."""
        try:
            return (
                self._create_speckle_sensor(card) if sensor_name == "speckle" else self._create_ultrasound_sensor(card)
            )
        except InputError as error:
            raise InputError(f"{self.profile.path}, {error}") from None

    def create_recorder(self, sensor_name: str, frame_count: int) -> SensorProbe[MeasurementWriter]:
        """Create a probe that saves training data and needs no model. `frame_count` applies to speckle."""
        from seedline.edge.tray.sensors.recorders import create_speckle_recorder, create_ultrasound_recorder

        camera_opener = partial(self.open_camera, sensor_name)
        speckle = self.profile.speckle
        ultrasound = self.profile.ultrasound
        if sensor_name == "speckle":
            assert speckle
            return create_speckle_recorder(speckle, frame_count, camera_opener, self.clock)
        assert ultrasound
        return create_ultrasound_recorder(ultrasound, camera_opener, self.open_oscilloscope, self.clock)

    def open_camera(self, sensor_name: str) -> Camera:
        """Open the real or simulated camera of the sensor `sensor_name`."""
        settings = self.profile.cameras[f"{sensor_name}.camera"]
        if isinstance(settings, DeviceCameraSettings | PluginCameraSettings):
            return open_camera(settings, self.clock)
        window = self._create_window(sensor_name)
        speckle = self.profile.speckle
        ultrasound = self.profile.ultrasound
        assert window
        if sensor_name == "speckle":
            from seedline.edge.tray.sensors.device_factory import create_simulated_speckle_camera

            assert speckle
            return create_simulated_speckle_camera(speckle, window, self.clock, self._create_rng())
        from seedline.edge.tray.sensors.device_factory import create_simulated_infrared_camera

        assert ultrasound
        return create_simulated_infrared_camera(ultrasound, window, self.clock, self._create_rng())

    def open_oscilloscope(self) -> "Oscilloscope":
        """Open the ultrasound sensor's real or simulated oscilloscope."""
        from seedline.edge.tray.sensors.device_factory import open_oscilloscope

        assert self.profile.ultrasound
        return open_oscilloscope(
            self.profile.ultrasound, self._create_window("ultrasound"), self.clock, self._create_rng()
        )

    def _create_speckle_sensor(self, card: ModelCard) -> TraySensor:
        from seedline.edge.tray.sensors.speckle import SpeckleSensor
        from seedline.models.speckle.card import SpeckleCard

        assert self.profile.speckle
        assert isinstance(card, SpeckleCard)
        return SpeckleSensor(self.profile.speckle, card, partial(self.open_camera, "speckle"), self.clock)

    def _create_ultrasound_sensor(self, card: ModelCard) -> TraySensor:
        from seedline.edge.tray.sensors.ultrasound import UltrasoundSensor
        from seedline.models.heat_damage.card import FusionCard

        assert self.profile.ultrasound
        assert isinstance(card, FusionCard)
        camera_opener = partial(self.open_camera, "ultrasound")
        return UltrasoundSensor(self.profile.ultrasound, card, camera_opener, self.open_oscilloscope, self.clock)

    def _create_window(self, sensor_name: str) -> TraySensorWindow | None:
        settings = self.profile.sensors[sensor_name]
        return TraySensorWindow(self.world, sensor_name, settings.at, settings.pocket_count) if self.world else None

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.profile.simulation.random_seed)
