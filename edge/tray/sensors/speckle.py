"""The viability sensor: records laser speckle, checks the recording, and computes each seed's activity maps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.tray.sensors.base import (
    InvalidMeasurementError,
    MappedProbe,
    MeasurementFailure,
    MeasurementGenerator,
    SensorReading,
)
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.speckle.card import SpeckleCard
from seedline.models.speckle.dataset import FPS_TOLERANCE
from seedline.models.speckle.map_file import SeedMaps
from seedline.models.speckle.map_types import CHANNELS, MapKind, MapSpec, list_map_specs
from seedline.models.speckle.measurement import SpeckleMeasurement
from seedline.models.speckle.quality_checks import MIN_GREY_LEVEL, find_measurement_faults, find_seed_faults
from seedline.models.speckle.regions import SeedRegion, estimate_blur_px, find_regions

_MAPS_PER_YIELD = 100  # maps computed per tick of the machine loop
_THUMBNAIL_PX = 64
# Limits relative to the reference seed. A brightness ratio applies in both directions.
_MIN_AREA_RATIO = 0.4  # a smaller region is a fragment
_MAX_AREA_RATIO = 1.45  # a larger region is two overlapping seeds
_MAX_GROUP_BRIGHTNESS_RATIO = 1.5
_MAX_SEED_BRIGHTNESS_RATIO = 2.0


class ReferenceSeed(NamedTuple):
    """The area and mean grey level of a typical single seed."""

    area_px: float
    brightness: float


def read_illuminated_frames(settings: SpeckleSettings, camera: Camera, clock: Clock) -> Iterator[Array]:
    """Yield consecutive frames in the laser's channel, skipping those exposed before iteration began.

    Raise `InvalidMeasurementError` if the camera drops a frame.
    """
    fps = settings.camera.fps
    start_s = clock.get_time_s()
    previous = None
    while frame := camera.read():
        if frame.exposed_s < start_s + 0.5 / fps:
            continue
        if previous and frame.number != previous.number + 1:
            raise InvalidMeasurementError(
                f"The speckle camera dropped {frame.number - previous.number - 1} frames. "
                "Check its cable, and the CPU load."
            )
        previous = frame
        channel = CHANNELS.index(settings.channel)
        yield cv2.extractChannel(frame.pixels, channel) if frame.pixels.shape[2] > 1 else frame.pixels[..., 0]
    raise DeviceError("speckle.camera: the recording has ended. Use a longer one, or set `loop: true`.")


def _warm_up_kernels(kinds: Iterable[MapKind]) -> None:
    """Compile the Numba kernels for `kinds`, so that the first measurement is not delayed."""
    image = cv2.circle(np.zeros((48, 48), np.uint8), (24, 24), 16, (100,), -1)
    measurement = SpeckleMeasurement(image, find_regions(image, estimate_blur_px(image)))
    measurement.add_frame(image)
    measurement.compute_seed_maps([0], [(kind, 2) for kind in kinds], 1, simulated=True)


class SpeckleProbe:
    """Measures the activity maps in `map_specs` for each pocket in view.

    `reference` describes a model's training seeds. If it is None, the median of the seeds in view is used.
    """

    def __init__(
        self,
        settings: SpeckleSettings,
        map_specs: Sequence[MapSpec],
        reference: ReferenceSeed | None,
        open_camera: Callable[[], Camera],
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._reference = reference
        self._open_camera = open_camera
        self._clock = clock
        self._map_specs = map_specs
        self._frame_count = max(frames for _, frames in map_specs)
        self._camera: Camera | None = None

    def open(self) -> None:
        """Open the camera and compile the map kernels."""
        self._camera = self._open_camera()
        _warm_up_kernels({kind for kind, _ in self._map_specs})

    def close(self) -> None:
        """Close the camera if it is open."""
        camera = self._camera
        self._camera = None
        if camera:
            camera.close()

    def measure_pockets(self, pocket_mask: Sequence[bool]) -> MeasurementGenerator[SeedMaps]:
        """Record the pockets in view, and return the maps or the failure of each.

        The recording ends after one frame if no pocket in `pocket_mask` holds a single seed.
        """
        assert self._camera
        yield True
        frames = read_illuminated_frames(self._settings, self._camera, self._clock)
        first_frame = next(frames)
        blur_px = estimate_blur_px(first_frame)
        measurement = SpeckleMeasurement(
            first_frame, find_regions(first_frame, blur_px, self._reference and self._reference.area_px)
        )
        reference = self._reference or _estimate_reference_seed(measurement)
        assignments = self._assign_regions_to_pockets(measurement.regions, first_frame.shape, reference)
        region_by_pocket = {
            pocket: assignment
            for pocket, assignment in enumerate(assignments)
            if pocket_mask[pocket] and not isinstance(assignment, MeasurementFailure)
        }
        self._check_illumination(measurement, reference)
        while region_by_pocket and len(measurement) < self._frame_count:
            yield True
            measurement.add_frame(next(frames))
            self._check_vibration(measurement)
        yield False
        entries: list[SeedMaps | MeasurementFailure] = [
            assignment if isinstance(assignment, MeasurementFailure) else MeasurementFailure.UNMEASURED
            for assignment in assignments
        ]
        valid_pockets = (
            self._select_valid_pockets(measurement, region_by_pocket, blur_px, reference) if region_by_pocket else []
        )
        camera = self._settings.camera
        batch_size = max(_MAPS_PER_YIELD // len(self._map_specs), 1)
        for start in range(0, len(valid_pockets), batch_size):
            pockets = valid_pockets[start : start + batch_size]
            seeds = measurement.compute_seed_maps(
                map(region_by_pocket.__getitem__, pockets),
                self._map_specs,
                camera.fps,
                simulated=camera.driver == "simulated",
            )
            for pocket, seed in zip(pockets, seeds, strict=True):
                entries[pocket] = seed
            yield False
        return entries

    def _assign_regions_to_pockets(
        self, regions: Sequence[SeedRegion], shape: tuple[int, ...], reference: ReferenceSeed
    ) -> list[int | MeasurementFailure]:
        """Return, for each pocket, the index in `regions` of its single complete seed, or a failure."""
        assignments: list[int | MeasurementFailure] = [MeasurementFailure.EMPTY] * self._settings.pocket_count
        for index, region in enumerate(regions):
            area_ratio = region.area_px / reference.area_px
            # A seed that overlaps several pockets may be discharged with any of them, so it invalidates each
            # pocket that its shrunken hull reaches.
            inner_hull = (
                (region.hull + region.centre) / 2
                if area_ratio <= _MAX_AREA_RATIO
                else (2 * region.hull + region.centre) / 3
            )
            pockets = {self._settings.find_pocket_index(x, y, shape) for x, y in (*inner_hull.tolist(), region.centre)}
            for pocket in (candidate for candidate in pockets if candidate is not None):
                if assignments[pocket] is not MeasurementFailure.EMPTY or area_ratio > _MAX_AREA_RATIO:
                    assignments[pocket] = MeasurementFailure.DOUBLE
                else:
                    assignments[pocket] = (
                        MeasurementFailure.UNMEASURED
                        if region.touches_border or region.is_clump or area_ratio < _MIN_AREA_RATIO or len(pockets) > 1
                        else index
                    )
        return assignments

    def _check_illumination(self, measurement: SpeckleMeasurement, reference: ReferenceSeed) -> None:
        """Raise `InvalidMeasurementError` if the first frame is too dark or too bright.

        Without light, every pocket appears empty. With too much, a dead seed appears viable.
        """
        *seed_levels, tray_level = measurement.mean_levels[0]
        calibrated_level = self._settings.tray_level
        tolerance = self._settings.light_tolerance
        if not seed_levels and tray_level < MIN_GREY_LEVEL:
            raise InvalidMeasurementError("The speckle camera receives no light. Check the laser and the lens cap.")
        if calibrated_level and abs(tray_level / calibrated_level - 1) > tolerance:
            raise InvalidMeasurementError(
                f"The laser is {'weak' if tray_level < calibrated_level else 'too strong'}: the tray has "
                f"{tray_level / calibrated_level:.0%} of its calibrated brightness. "
                "Clean the optics and check the laser, then run `seedline calibrate speckle`."
            )
        if not seed_levels:
            return
        brightness_ratio = float(np.median(seed_levels)) / reference.brightness
        if not _is_within_factor(brightness_ratio, _MAX_GROUP_BRIGHTNESS_RATIO):
            raise InvalidMeasurementError(
                f"The laser is {'weak' if brightness_ratio < 1 else 'too strong'}: the seeds have "
                f"{brightness_ratio:.0%} of the brightness of the training seeds. Check the laser and the exposure."
            )

    def _check_vibration(self, measurement: SpeckleMeasurement) -> None:
        """End the measurement as soon as the tray's frame difference is too high.

        This also detects continuous vibration, in which no single frame is an outlier.
        """
        if (
            noise_ratio := measurement.last_tray_difference / self._settings.noise_floor
        ) > self._settings.max_noise_ratio:
            raise InvalidMeasurementError(
                f"The tray's frame difference is {noise_ratio:.1f} times speckle.noise_floor, which indicates an "
                "impact or vibration. Damp the bench, or increase speckle.settle_s. If the tray is stationary, run "
                "`seedline calibrate speckle`."
            )

    def _select_valid_pockets(
        self,
        measurement: SpeckleMeasurement,
        region_by_pocket: dict[int, int],
        blur_px: float,
        reference: ReferenceSeed,
    ) -> list[int]:
        if faults := find_measurement_faults(measurement):
            raise InvalidMeasurementError(faults[0])
        seed_faults = find_seed_faults(measurement, blur_px)
        brightness_ratios = measurement.mean_levels[0] / reference.brightness
        return [
            pocket
            for pocket, region_index in region_by_pocket.items()
            if not seed_faults[region_index]
            and _is_within_factor(brightness_ratios[region_index], _MAX_SEED_BRIGHTNESS_RATIO)
        ]


def _estimate_reference_seed(measurement: SpeckleMeasurement) -> ReferenceSeed:
    if not measurement.regions:
        return ReferenceSeed(1, 1)
    return ReferenceSeed(
        float(np.median(measurement.pixel_counts[:-1])), float(np.median(measurement.mean_levels[0, :-1]))
    )


def _is_within_factor(ratio: float, factor: float) -> bool:
    return 1 / factor <= ratio <= factor


class SpeckleSensor(MappedProbe[SeedMaps, SensorReading]):
    """A speckle probe whose readings are inputs for the model of `card`."""

    def __init__(
        self, settings: SpeckleSettings, card: SpeckleCard, open_camera: Callable[[], Camera], clock: Clock
    ) -> None:
        if abs(settings.camera.fps / card.fps - 1) > FPS_TOLERANCE:
            raise InputError(
                f"speckle.camera.fps: it is {settings.camera.fps:g}, but the model was trained at {card.fps:g} fps, "
                "and activity depends on the frame rate. Use the model's rate, or train a model at this rate."
            )
        map_specs = list_map_specs(card.frame_count) if settings.keep_all_maps else [(card.map_kind, card.frame_count)]
        probe = SpeckleProbe(settings, map_specs, ReferenceSeed(card.area_px, card.brightness), open_camera, clock)
        super().__init__(
            probe,
            lambda seed: SensorReading(
                card.build_model_input(seed), card.render_thumbnail(seed, _THUMBNAIL_PX), seed.to_record()
            ),
        )
