"""A tray's real sensor classes, fed with pre-rendered synthetic seeds.

The limits of each model card's quality checks are adjusted so that the synthetic data passes them.
"""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.tray_sensors import (
    SensorSettings,
    SimulatedOscilloscopeSettings,
    SimulatedSpeckleCameraSettings,
    SpeckleSettings,
    UltrasoundSettings,
)
from seedline.edge.tray.sensor_factory import SensorFactory
from seedline.edge.tray.sensors.base import TraySensor
from seedline.hardware.cameras.base import Frame
from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.clock import MonotonicClock, VirtualClock
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection, SimulatedTraySeed, StaticSensorWindow
from seedline.models.arrays import Array
from seedline.models.heat_damage.card import FusionCard
from seedline.models.model_file import ModelCard
from seedline.models.speckle.card import SpeckleCard

_RENDERED_FRAME_COUNT = 16
_MIN_SEED_DIAMETER_PX = 24
_MIN_POCKET_PITCH = 1.5  # in seed diameters


class InstrumentedCamera(FileCamera):
    """A file camera that records its latest exposure time and counts the frames dropped during measurements."""

    dropped_frame_count = 0
    last_exposed_s = 0.0
    _counting_from_s = math.inf
    _last_frame_number = -1

    def start_counting(self, time_s: float) -> None:
        """Ignore the frames that were dropped before `time_s`, the start of a measurement."""
        self._counting_from_s = time_s

    def read(self) -> Frame | None:
        """Return the next frame, and count any frames that were skipped."""
        if frame := super().read():
            if self.last_exposed_s >= self._counting_from_s:
                self.dropped_frame_count += frame.number - self._last_frame_number - 1
            self.last_exposed_s = frame.exposed_s
            self._last_frame_number = frame.number
        return frame


@dataclass(frozen=True, slots=True)
class SyntheticSensor:
    """A sensor with its synthetic input."""

    sensor: TraySensor
    settings: SensorSettings
    camera: InstrumentedCamera
    load: str  # part of the result's `load`; `--compare` needs this text to stay the same
    frame_bytes: int  # the memory of the pre-rendered frames


def build_synthetic_sensor(profile: TrayProfile, name: str, card: ModelCard) -> SyntheticSensor:
    """Return the profile's sensor `name`, set up for the model's `card` and connected to synthetic input."""
    SensorFactory(profile, VirtualClock()).create_sensor(name, card)  # raises if the model does not match the profile
    settings = profile.sensors[name]
    if isinstance(settings, SpeckleSettings):
        assert isinstance(card, SpeckleCard)
        return _build_speckle_sensor(settings, card)
    assert isinstance(settings, UltrasoundSettings)
    assert isinstance(card, FusionCard)
    return _build_ultrasound_sensor(settings, card)


def _build_speckle_sensor(settings: SpeckleSettings, card: SpeckleCard) -> SyntheticSensor:
    from seedline.edge.tray.sensors.device_factory import create_simulated_speckle_camera
    from seedline.edge.tray.sensors.speckle import SpeckleSensor
    from seedline.models.speckle.measurement import SpeckleMeasurement
    from seedline.models.speckle.regions import estimate_blur_px, find_regions

    camera_settings = _build_camera_settings(settings, 2 * math.sqrt(card.area_px / math.pi))
    relaxed_checks = {"grid_px": None, "tray_level": None, "noise_floor": 1.0, "most_noise": 100}
    profile_keys = settings.model_dump(by_alias=True, exclude={"camera"})
    settings = SpeckleSettings.model_validate(profile_keys | relaxed_checks | {"camera": camera_settings})
    window = StaticSensorWindow(
        [(SimulatedTraySeed(index, bool(index % 2), 0),) for index in range(settings.pocket_count)],
        SensorFaultInjection(),
    )
    frames = create_simulated_speckle_camera(
        settings, window, VirtualClock(), np.random.default_rng(0)
    ).capture_preview(_RENDERED_FRAME_COUNT)
    first_frame = frames[0][..., 0]
    brightness = float(
        np.median(
            SpeckleMeasurement(first_frame, find_regions(first_frame, estimate_blur_px(first_frame))).mean_levels[0]
        )
    )
    card = card.model_copy(update={"area_px": math.pi / 4 * camera_settings.seed_px**2, "brightness": brightness})
    # The frames play forward and then backward, so that the loop is continuous.
    camera = _create_looping_camera(frames + frames[-2:0:-1], camera_settings.fps)
    clock = MonotonicClock()
    size = f"{first_frame.shape[1]}x{first_frame.shape[0]}"
    frame_description = f"{card.frame_count} frames of {size} at {camera_settings.fps:g} a second"
    load = f"speckle: {settings.pocket_count} seeds in {frame_description}"
    return SyntheticSensor(
        SpeckleSensor(settings, card, lambda: camera, clock), settings, camera, load, len(frames) * first_frame.nbytes
    )


def _build_camera_settings(settings: SpeckleSettings, seed_px: float) -> SimulatedSpeckleCameraSettings:
    """Return simulated camera settings with the profile's frame size and rate. A live camera is not opened."""
    camera = settings.camera
    if isinstance(camera, SimulatedSpeckleCameraSettings):
        return camera
    height_px = getattr(camera, "height_px", None)
    width_px = getattr(camera, "width_px", None)
    if camera.driver == "file":
        with closing(open_camera(camera, VirtualClock())) as recording:
            height_px, width_px = recording.capture_preview(1)[0].shape[:2]
    if height_px and width_px:
        seed_px = min(
            seed_px, height_px / settings.rows / _MIN_POCKET_PITCH, width_px / settings.columns / _MIN_POCKET_PITCH
        )
    return SimulatedSpeckleCameraSettings.model_construct(
        driver="simulated",
        fps=camera.fps,
        width_px=width_px,
        height_px=height_px,
        seed_px=max(seed_px, _MIN_SEED_DIAMETER_PX),
    )


def _build_ultrasound_sensor(settings: UltrasoundSettings, card: FusionCard) -> SyntheticSensor:
    from seedline.edge.tray.sensors.device_factory import open_oscilloscope
    from seedline.edge.tray.sensors.ultrasound import UltrasoundSensor
    from seedline.hardware.sim.tray import maize_model
    from seedline.models.heat_damage.infrared_patch import convert_to_grey, find_kernels

    rng = np.random.default_rng(0)
    image = maize_model.render_infrared_image([maize_model.SimulatedMaizeKernel.from_grade(0, 0)], 16, rng)[..., None]
    kernel_area_px = find_kernels(convert_to_grey(image))[0].area_px
    card = card.model_copy(
        update={
            "trace": card.trace
            and card.trace.model_copy(update={"start_s": maize_model.START_S, "min_peak_to_peak_v": 0.0}),
            "image": card.image and card.image.model_copy(update={"kernel_area_px": kernel_area_px}),
        }
    )
    settings = settings.model_copy(update={"oscilloscope": SimulatedOscilloscopeSettings(driver="simulated")})
    window = StaticSensorWindow([(SimulatedTraySeed(0, True, 0),)], SensorFaultInjection())
    clock = MonotonicClock()
    camera = _create_looping_camera([image], settings.camera.fps)
    sensor = UltrasoundSensor(
        settings, card, lambda: camera, lambda: open_oscilloscope(settings, window, clock, rng), clock
    )
    shots = f" and {settings.shots} shots of {card.trace.sample_count:,} samples" if card.trace else ""
    return SyntheticSensor(sensor, settings, camera, f"ultrasound: a picture{shots}", 0)


def _create_looping_camera(frames: list[Array], fps: float) -> InstrumentedCamera:
    return InstrumentedCamera(frames, MonotonicClock(), fps, loop=True)
