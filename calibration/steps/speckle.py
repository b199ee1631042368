"""The `speckle` step: speckle size, exposure, pocket order, and the noise floor of the stationary tray."""

import itertools
from collections.abc import Generator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from seedline.calibration.plots import CalibrationPlot, build_image_figure
from seedline.calibration.technician import EncodedFigure, StepOutput, ToleranceCheck
from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.tray.sensors.speckle import read_illuminated_frames
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.models.arrays import Array
from seedline.models.speckle.measurement import SpeckleMeasurement
from seedline.models.speckle.quality_checks import MIN_GREY_LEVEL, find_measurement_faults
from seedline.models.speckle.regions import MIN_SEED_CONTRAST, estimate_blur_px, estimate_speckle_size_px, find_regions

_FRAME_COUNT = 64
_SPECKLE_SIZE_RANGE_PX = (2.0, 6.0)  # smaller speckles average out within a pixel, and larger ones are too few
_IDEAL_SPECKLE_SIZE_PX = 3.0  # the remedy aims at this
_SEED_LEVEL_RANGE = (40, 110)
_IDEAL_SEED_LEVEL = 65
_MAX_SATURATED_FRACTION = 0.02
_MAX_STRAY_LIGHT_RATIO = 0.3  # relative to the level of the illuminated tray
_MIN_UNIFORMITY = 0.6  # the level of the darkest pocket divided by that of the brightest
_MIN_IMPACT_RATIO = 3.0  # the frame difference from a one-pixel shift, divided by the noise floor
_NO_LIGHT_REMEDY = "Check the laser and the lens cap, or use a lighter tray."


class SpeckleCapture(NamedTuple):
    """The data recorded for the speckle step."""

    dark_frame: Array  # a frame with the laser off
    measurement: SpeckleMeasurement


def select_test_pockets(settings: SpeckleSettings) -> list[int]:
    """Return the indices of the pockets to fill: a pattern that identifies the first corner and the row order.

    On a 2 x 2 grid no pattern reveals the row order.
    """
    if settings.rows > 2:
        return [0, settings.columns]
    return [0, 1, settings.columns] if settings.rows == 2 and settings.columns > 2 else [0]


def capture_speckle(settings: SpeckleSettings, camera: Camera, clock: Clock) -> Generator[bool, None, SpeckleCapture]:
    """Record a dark frame and a speckle measurement. Each yielded value says whether the laser must be on."""
    yield False
    dark_frame = next(read_illuminated_frames(settings, camera, clock))
    yield True
    frames = read_illuminated_frames(settings, camera, clock)
    first_frame = next(frames)
    measurement = SpeckleMeasurement(first_frame, find_regions(first_frame, estimate_blur_px(first_frame)))
    for frame in itertools.islice(frames, _FRAME_COUNT - 1):
        measurement.add_frame(frame)
        yield True
    yield False
    return SpeckleCapture(dark_frame, measurement)


def compute_profile_values(measurement: SpeckleMeasurement) -> dict[str, float]:
    """Return the values of the profile keys `speckle.noise_floor` and `speckle.tray_level`."""
    # With a floor below 0.1, rounding by one grey level would count as an impact.
    noise_floor = max(float(np.median(measurement.mean_differences[:, -1])), 0.1)
    return {"noise_floor": round(noise_floor, 2), "tray_level": round(float(measurement.mean_levels[:, -1].mean()), 1)}


def evaluate_capture(settings: SpeckleSettings, capture: SpeckleCapture) -> StepOutput:
    """Check the lighting, speckle size, exposure, pocket order, stability and noise floor of `capture`."""
    dark_frame, measurement = capture
    noise_floor, tray_level = compute_profile_values(measurement).values()
    light_check = ToleranceCheck(
        "Light on the tray",
        f"{tray_level:.1f} of 255",
        f"{MIN_GREY_LEVEL:g} or more",
        tray_level >= MIN_GREY_LEVEL,
        _NO_LIGHT_REMEDY,
    )
    if not light_check.passed:
        return [light_check], [build_image_figure(measurement.last_frame[..., None])]
    stray_ratio = float(dark_frame.mean()) / tray_level
    faults = find_measurement_faults(measurement)
    shifted = SpeckleMeasurement(measurement.last_frame, measurement.regions)
    shifted.add_frame(np.roll(measurement.last_frame, 1, axis=1))
    impact_ratio = shifted.last_tray_difference / noise_floor
    checks = [
        light_check,
        ToleranceCheck(
            "Light without the laser",
            f"{stray_ratio:.0%} of that",
            f"{_MAX_STRAY_LIGHT_RATIO:.0%} or less",
            stray_ratio <= _MAX_STRAY_LIGHT_RATIO,
            "Shut out other light or fit a filter for the laser's colour, and set the camera's black level to 0.",
        ),
        _check_uniformity(settings, measurement),
        _check_speckle_size(estimate_speckle_size_px(measurement.last_frame)),
        *_check_exposure(measurement),
        _check_pocket_order(settings, measurement),
        ToleranceCheck(
            "Steadiness", "invalid" if faults else "steady", f"for {_FRAME_COUNT} frames", not faults, " ".join(faults)
        ),
        ToleranceCheck(
            "Noise floor",
            f"{noise_floor:.2f} levels; a pixel's shift is {impact_ratio:.1f} times it",
            f"{_MIN_IMPACT_RATIO:g} times or more",
            impact_ratio >= _MIN_IMPACT_RATIO,
            "An impact would go undetected. Remove sources of vibration, lower the gain, or use a matt tray.",
        ),
    ]
    frames = np.arange(2, len(measurement) + 1)
    differences = measurement.mean_differences[:, -1]
    y_limits = np.array([0, differences.max(), settings.max_noise_ratio * noise_floor])
    plot = CalibrationPlot("The stationary tray", "Frame", "Change in grey levels", frames, y_limits).add_line(
        frames, differences
    )
    return checks, [_draw_pocket_numbers(settings, measurement), plot.render_figure()]


def _check_uniformity(settings: SpeckleSettings, measurement: SpeckleMeasurement) -> ToleranceCheck:
    """Check that the pockets are evenly lit.

    Activity increases with light, so a seed in a dim pocket would appear dead.
    """
    shape = measurement.last_frame.shape
    occupied = {settings.find_pocket_index(*region.centre, shape) for region in measurement.regions}
    local_means = cv2.blur(measurement.last_frame.astype(np.float32), settings.compute_pocket_size_px(shape))
    levels = [
        local_means[int(y), int(x)]
        for pocket, (x, y) in enumerate(settings.compute_pocket_centres(shape))
        if pocket not in occupied
    ]
    uniformity = float(min(levels) / max(*levels, 1e-3)) if levels else 1.0
    remedy = "Widen the beam, and centre it on the pockets."
    return ToleranceCheck(
        "Darkest pocket",
        f"{uniformity:.0%} of the brightest",
        f"{_MIN_UNIFORMITY:.0%} or more",
        uniformity >= _MIN_UNIFORMITY,
        remedy,
    )


def _check_speckle_size(size_px: float) -> ToleranceCheck:
    minimum, maximum = _SPECKLE_SIZE_RANGE_PX
    remedy = f"Speckle grows with the f-number: multiply that by about {_IDEAL_SPECKLE_SIZE_PX / max(size_px, 1):.1f}."
    return ToleranceCheck(
        "Speckle size", f"{size_px:.1f} pixels", f"{minimum:g} to {maximum:g}", minimum <= size_px <= maximum, remedy
    )


def _check_exposure(measurement: SpeckleMeasurement) -> list[ToleranceCheck]:
    if not measurement.regions:
        remedy = (
            f"Seeds must be {MIN_SEED_CONTRAST:g} times as bright as the tray. "
            "Use a darker tray, or shorten the exposure."
        )
        return [ToleranceCheck("Seeds in view", "none", "1 or more", False, remedy)]
    level = float(measurement.mean_levels[:, :-1].mean())
    saturated_fraction = float(measurement.saturated_fractions[:-1].mean())
    exposure_factor = _IDEAL_SEED_LEVEL / level
    exposure_remedy = f"Multiply speckle.camera.exposure_ms by about {exposure_factor:.2g} before you record seeds."
    minimum, maximum = _SEED_LEVEL_RANGE
    return [
        ToleranceCheck(
            "Seeds' brightness",
            f"{level:.0f} of 255",
            f"{minimum} to {maximum}",
            minimum <= level <= maximum,
            exposure_remedy,
        ),
        ToleranceCheck(
            "Saturated",
            f"{saturated_fraction:.1%}",
            f"{_MAX_SATURATED_FRACTION:.0%} or less",
            saturated_fraction <= _MAX_SATURATED_FRACTION,
            "Shorten the exposure, or cross a polariser with the laser to remove specular reflections.",
        ),
    ]


def _check_pocket_order(settings: SpeckleSettings, measurement: SpeckleMeasurement) -> ToleranceCheck:
    region_pockets = [
        settings.find_pocket_index(*region.centre, measurement.last_frame.shape) for region in measurement.regions
    ]
    detected = sorted(pocket for pocket in region_pockets if pocket is not None)
    expected = select_test_pockets(settings)
    remedy = "The gate would act on the wrong seeds. Check speckle.first, snake, rows, columns and grid_px."
    return ToleranceCheck(
        "Pockets with a seed",
        format_pocket_numbers(detected),
        format_pocket_numbers(expected),
        detected == expected,
        remedy,
    )


def format_pocket_numbers(pockets: Sequence[int]) -> str:
    """Format pocket indices as a list of numbers that start at 1."""
    return ", ".join(str(pocket + 1) for pocket in pockets) or "none"


def _draw_pocket_numbers(settings: SpeckleSettings, measurement: SpeckleMeasurement) -> EncodedFigure:
    image = cv2.cvtColor(cv2.convertScaleAbs(measurement.last_frame, alpha=1.5), cv2.COLOR_GRAY2BGR)
    font_scale = max(image.shape) / 900 + 0.2
    cv2.polylines(image, [region.hull for region in measurement.regions], True, (90, 220, 90), 1, cv2.LINE_AA)
    for number, (x, y) in enumerate(settings.compute_pocket_centres(image.shape), 1):
        origin = round(x - 10 * font_scale * len(str(number))), round(y + 10 * font_scale)
        cv2.putText(image, str(number), origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, (60, 200, 255), 1, cv2.LINE_AA)
    return build_image_figure(image)
