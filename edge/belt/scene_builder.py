"""Building the `BeltScene` before sorting starts, from the profile, the model and the camera's first frames."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.belt.pipeline.light_meter import LightMeter
from seedline.edge.belt.pipeline.line_scan import detect_direction_from_seams
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.models.arrays import ImageArray
from seedline.models.errors import WarningCallback
from seedline.models.io.images import read_image
from seedline.models.model_file import CropCard, Model
from seedline.models.segmentation.background import BackgroundModel, estimate_belt_background
from seedline.models.segmentation.segmenter import Segmenter

PREVIEW_FRAME_COUNT = 12
_DUST_AREA_FRACTION = 0.065  # of a good seed's area, unless the model was trained on seeds nearly as small
_MIN_DUST_AREA_PX = 12
# These two apply if there is no model with a scale.
_DEFAULT_SEED_LENGTH_MM = 12.0
_DEFAULT_DUST_DIAMETER_MM = 0.9


def build_scene(
    profile: BeltInspectionProfile,
    preview: Sequence[ImageArray],
    model: Model[CropCard] | None,
    accepted_indices: Sequence[int],
    warn: WarningCallback,
) -> BeltScene:
    """Build the scene. Seed sizes come from the held-out seeds of `model`, or are defaults if it has no scale."""
    belt = profile.belt
    camera = profile.camera
    geometry = _apply_region(profile, build_geometry(profile, preview[0].shape))
    preview = [_extend_region(image, geometry) for image in preview]
    speed_mm_s = belt.speed_mm_s
    if camera.line_scan:
        speed_mm_s = geometry.length_mm * camera.fps  # frames adjoin, so the belt moves one frame length per frame
        if (direction := detect_direction_from_seams(preview, geometry)) != geometry.direction:
            warn(f"The frames join as if the belt ran {direction}, so that is used. Set belt.direction: {direction}.")
            geometry = replace(geometry, direction=direction)

    seed_area_mm2: float | None
    if model and model.card.crop.mm_per_px:
        seed_length_mm = model.card.crop.length_px * model.card.crop.mm_per_px
        seed_area_mm2, dust_area_mm2 = _estimate_areas_mm2(model, accepted_indices)
    else:
        seed_length_mm = _DEFAULT_SEED_LENGTH_MM
        if not camera.line_scan:
            seed_length_mm = min(seed_length_mm, geometry.length_mm / 4)
        seed_area_mm2 = None
        dust_area_mm2 = _compute_disc_area_mm2(_DEFAULT_DUST_DIAMETER_MM)
    if belt.dust_mm:
        dust_area_mm2 = _compute_disc_area_mm2(belt.dust_mm)
    else:
        dust_area_mm2 = max(dust_area_mm2, _MIN_DUST_AREA_PX * belt.mm_per_px**2)

    background = _build_background(profile, preview, geometry)
    if (white_image := read_reference_image(profile, "white_image", geometry)) is not None:
        dark_image = read_reference_image(profile, "dark_image", geometry)
        black_level = 0 if dark_image is None else round(float(np.median(dark_image)))
        background = background.apply_white_reference(_extend_region(white_image, geometry), black_level)
    background = background.restrict_to_region(geometry.region_bounds_px, geometry.travel_axis)
    return BeltScene(
        geometry=geometry,
        background=background,
        fps=camera.fps,
        line_scan=camera.line_scan,
        speed_mm_s=speed_mm_s,
        distance_mm=profile.ejector.distance_mm if profile.ejector else geometry.length_mm,
        seed_length_mm=seed_length_mm,
        seed_area_mm2=seed_area_mm2,
        dust_area_mm2=dust_area_mm2,
        are_seeds_repeated=isinstance(camera, FileCameraSettings) and camera.loop,
    )


def build_geometry(profile: BeltInspectionProfile, shape: tuple[int, ...]) -> CameraGeometry:
    """Return the geometry that `profile` describes, for frames of `shape`."""
    belt = profile.belt
    if profile.camera.line_scan and (belt.distortion or belt.skew_deg):
        raise profile.make_error("belt", "distortion and skew_deg describe an area camera. Remove them for line scan.")
    offset_mm = profile.ejector.offset_mm if profile.ejector else 0.0
    return CameraGeometry(shape, belt.direction, belt.mm_per_px, belt.distortion, belt.skew_deg, offset_mm)


def _apply_region(profile: BeltInspectionProfile, geometry: CameraGeometry) -> CameraGeometry:
    """Return `geometry` with the profile's region of interest. Raise InputError if that exceeds the image."""
    region_px = profile.belt.region_px
    width_px = geometry.shape[1 - geometry.travel_axis]
    if region_px and region_px[1] > width_px:
        raise profile.make_error(
            "belt.region_px", f"it ends at {region_px[1]}, but the image has only {width_px} pixels across the belt."
        )
    return replace(geometry, region_px=region_px)


def _extend_region(image: ImageArray, geometry: CameraGeometry) -> ImageArray:
    """Return `image` with its region of interest mirrored over the rest, so that no estimate depends on the rest."""
    if geometry.region_px is None:
        return image
    start_px, end_px = geometry.region_px
    across_axis = 1 - geometry.travel_axis
    indices = np.pad(np.arange(start_px, end_px), (start_px, image.shape[across_axis] - end_px), "symmetric")
    return image.take(indices, axis=across_axis)


def read_reference_image(profile: BeltInspectionProfile, key: str, geometry: CameraGeometry) -> ImageArray | None:
    """Read the image that `belt.<key>` names, in gray for a monochrome camera. Return None if the key is not set."""
    if (path := getattr(profile.belt, key)) is None:
        return None
    image = read_image(path)
    if image.shape[:2] != geometry.shape[:2]:
        raise profile.make_error(
            f"belt.{key}",
            f"{path.name} is {image.shape[1]}x{image.shape[0]}, but the camera's frames are "
            f"{geometry.shape[1]}x{geometry.shape[0]}. Capture it again with this camera, or remove the key.",
        )
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] if image.shape[2] > geometry.shape[2] else image


def _estimate_areas_mm2(model: Model[CropCard], accepted_indices: Sequence[int]) -> tuple[float, float]:
    """Return the median area of a good seed, and the area below which an object is dust."""
    seeds = model.held_out[~model.held_out["clump"]]
    median_mm2 = float(np.median(seeds["area_mm2"][np.isin(seeds["label"], accepted_indices)]))
    smallest_mm2 = min(
        np.percentile(seeds["area_mm2"][seeds["label"] == label], 2) for label in np.unique(seeds["label"])
    )
    return median_mm2, min(_DUST_AREA_FRACTION * median_mm2, float(smallest_mm2) / 2)


def _compute_disc_area_mm2(diameter_mm: float) -> float:
    return math.pi / 4 * diameter_mm**2


def _build_background(
    profile: BeltInspectionProfile, preview: Sequence[ImageArray], geometry: CameraGeometry
) -> BackgroundModel:
    """Estimate the background from `belt.empty_image` and check it against `preview`, or from `preview` alone."""
    path = profile.belt.empty_image
    line_scan = profile.camera.line_scan
    if path is None or (empty_image := read_reference_image(profile, "empty_image", geometry)) is None:
        return estimate_belt_background(preview, geometry.travel_axis, line_scan=line_scan)
    background = estimate_belt_background(
        [_extend_region(empty_image, geometry)], geometry.travel_axis, line_scan=line_scan
    )
    # The image may have less noise than the frames, if it was averaged or compressed differently.
    if len(preview) > 1:
        differences = np.linalg.norm(preview[0][::8, ::8] - preview[1][::8, ::8].astype(np.float32), axis=2)
        noise_threshold = max(background.noise_threshold, 2.2 * float(np.median(differences)))
        background = background._replace(noise_threshold=noise_threshold)
    segmenter = Segmenter(*geometry.shape[:2])
    light_level = LightMeter(geometry, background).measure_light_level(preview[0])
    scaled_background = background.scale_illumination(min(max(light_level, 0.75), 1.25))
    foreground_fraction = min(
        np.mean(segmenter.segment_image(image, scaled_background, _MIN_DUST_AREA_PX).labels > 0)
        for image in preview[:3]
    )
    if foreground_fraction > 0.5:
        cause = "it is grey" if empty_image.shape[2] < geometry.shape[2] else "its light or colour differs"
        raise profile.make_error(
            "belt.empty_image",
            f"{path.name} does not look like the belt that the camera sees: {cause}. "
            "Capture it again, or remove the key to estimate the background from the first frames.",
        )
    return background
