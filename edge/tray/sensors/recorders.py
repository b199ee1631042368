"""Probes that need no model and save their measurements in the format that `seedline train` reads."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from seedline.edge.settings.tray_sensors import SpeckleSettings, UltrasoundSettings
from seedline.edge.tray.sensors.base import InvalidMeasurementError, MappedProbe, MeasurementWriter, SensorProbe
from seedline.edge.tray.sensors.speckle import SpeckleProbe
from seedline.edge.tray.sensors.ultrasound import MaizeMeasurement, TimeBase, UltrasoundProbe
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.oscilloscope import Oscilloscope
from seedline.models.heat_damage.infrared_patch import write_infrared_image
from seedline.models.heat_damage.shot_averaging import find_repeatability_problem
from seedline.models.heat_damage.trace import SIMULATED_MARKER
from seedline.models.heat_damage.trace_io import write_trace
from seedline.models.io.output import write_atomically
from seedline.models.speckle.map_file import SeedMaps, write_seed_maps
from seedline.models.speckle.map_types import list_map_specs


def create_speckle_recorder(
    settings: SpeckleSettings, frame_count: int, open_camera: Callable[[], Camera], clock: Clock
) -> SensorProbe[MeasurementWriter]:
    """Create a probe that saves every kind of map of each seed, for up to `frame_count` frames."""

    def create_writer(seed: SeedMaps) -> MeasurementWriter:
        return lambda path: write_seed_maps(path.with_suffix(".npy"), seed)

    return MappedProbe(SpeckleProbe(settings, list_map_specs(frame_count), None, open_camera, clock), create_writer)


def create_ultrasound_recorder(
    settings: UltrasoundSettings,
    open_camera: Callable[[], Camera],
    open_scope: Callable[[], Oscilloscope],
    clock: Clock,
) -> SensorProbe[MeasurementWriter]:
    """Create a probe that saves each kernel's infrared image and mean trace."""

    def create_writer(measurement: MaizeMeasurement) -> MeasurementWriter:
        if measurement.shots and (problem := find_repeatability_problem(measurement.shots, None)):
            raise InvalidMeasurementError(problem)
        return lambda path: _write_maize_measurement(path, measurement, simulated=settings.camera.driver == "simulated")

    scope = settings.oscilloscope
    time_base = TimeBase(0.0, 1e6 * scope.sample_rate_mhz, scope.samples) if scope else None
    return MappedProbe(UltrasoundProbe(settings, time_base, None, open_camera, open_scope, clock), create_writer)


def _write_maize_measurement(path: Path, measurement: MaizeMeasurement, *, simulated: bool) -> None:
    """Write the trace and then the image, because training rejects an image without its trace."""
    with write_atomically(path.with_suffix(".png")) as image_path:
        write_infrared_image(image_path, measurement.pixels, SIMULATED_MARKER if simulated else "")
        if measurement.shots:
            with write_atomically(path.with_suffix(".csv")) as trace_path:
                write_trace(trace_path, replace(measurement.shots.mean_trace, simulated=simulated))
