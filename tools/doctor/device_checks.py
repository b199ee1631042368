"""Checks of the profile's cameras and oscilloscope, and of the recipe's models."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError, RecordingError
from seedline.models.errors import InputError
from seedline.tools.doctor.context import CheckContext, CheckResult, make_failure_result
from seedline.tools.doctor.library_checks import can_import_libraries

if TYPE_CHECKING:
    from seedline.edge.settings.cameras import DeviceCameraSettings, PluginCameraSettings
    from seedline.edge.settings.profile import AnyProfile
    from seedline.edge.settings.recipe import Recipe
    from seedline.hardware.cameras.base import Camera

_MEASUREMENT_DURATION_S = 2.0
_MIN_FRAME_COUNT = 5
_RATE_TOLERANCE = 0.02
_MAX_LOST_FRACTION = 0.01
_SKIPPED_DETAIL = "It is not checked until the libraries above load."


def check_camera(context: CheckContext) -> Iterator[CheckResult]:
    """Open each camera of the profile, and check its frame rate and exposure settings."""
    for key, settings in context.profile.cameras.items() if context.profile else ():
        title = key.replace(".", " ").capitalize()
        if settings.driver == "simulated":
            yield CheckResult("note", title, "It is simulated.")
        elif not can_import_libraries(context.host):
            yield CheckResult("note", title, _SKIPPED_DETAIL)
        else:
            yield from _probe_camera(cast("DeviceCameraSettings | PluginCameraSettings", settings), key, title)


def _probe_camera(
    settings: "DeviceCameraSettings | PluginCameraSettings", key: str, title: str
) -> Iterator[CheckResult]:
    from seedline.edge.devices.camera_factory import open_camera
    from seedline.edge.settings.cameras import LiveCameraSettings, PluginCameraSettings
    from seedline.hardware.cameras.recording import format_image_shape

    try:
        with closing(open_camera(settings, MonotonicClock())) as camera:
            image_format = format_image_shape(camera.capture_preview(1)[0])
            if settings.driver == "file":
                yield CheckResult("ok", title, f"A recording, {image_format}.")
                return
            yield replace(measure_frame_rate(camera, settings.fps, image_format), title=title)
    except (DeviceError, RecordingError) as error:
        yield make_failure_result(title, error)
        return
    if isinstance(settings, PluginCameraSettings):  # it has no gain and white_balance keys
        return
    if isinstance(settings, LiveCameraSettings) and settings.exposure_ms is None:
        remedy = f"Set {key}.exposure_ms, {key}.gain and {key}.white_balance."
        yield CheckResult(
            "note", "Exposure", "The profile does not fix it, so it may differ after a power cut.", remedy
        )


def measure_frame_rate(camera: "Camera", fps: float, image_format: str) -> CheckResult:
    """Read about two seconds of frames, and compare their rate with `fps`."""
    frame_count = max(math.ceil(_MEASUREMENT_DURATION_S * fps), _MIN_FRAME_COUNT)
    initial_incomplete_count = camera.incomplete_count
    exposures: list[tuple[int, float]] = []
    while (frame := camera.read()) is not None:
        exposures.append((frame.number, frame.exposed_s))
        if frame.number >= frame_count:
            break
    (first_number, first_s) = exposures[0]
    (last_number, last_s) = exposures[-1]
    lost_count = last_number - first_number + 1 - len(exposures)
    incomplete_count = camera.incomplete_count - initial_incomplete_count
    measured_fps = (len(exposures) - 1) / (last_s - first_s)
    detail = (
        f"{image_format}, {measured_fps:.1f} frames a second, {lost_count} lost, {incomplete_count} of them incomplete."
    )
    bandwidth_remedy = (
        "Use a smaller frame or a lower camera.fps, and give the camera a USB port or network link of its own."
    )
    if lost_count > _MAX_LOST_FRACTION * frame_count:
        return CheckResult("fail", "Camera", detail, f"Check that it can run at {fps:g}. {bandwidth_remedy}")
    if abs((last_number - first_number) / (last_s - first_s) / fps - 1) > _RATE_TOLERANCE:
        return CheckResult("fail", "Camera", detail, f"camera.fps is {fps:g}. Set it to the measured rate.")
    return (
        CheckResult("note", "Camera", detail, bandwidth_remedy) if lost_count else CheckResult("ok", "Camera", detail)
    )


def check_oscilloscope(context: CheckContext) -> Iterator[CheckResult]:
    """Check that the profile's oscilloscope responds to `*IDN?`."""
    scope = getattr(getattr(context.profile, "ultrasound", None), "oscilloscope", None)
    if scope is None or scope.driver == "simulated" or not can_import_libraries(context.host):
        return
    from seedline.hardware.oscilloscope import open_visa_instrument

    try:
        with closing(open_visa_instrument(scope.resource, scope.library)) as instrument:
            yield CheckResult("ok", "Oscilloscope", f"It identifies as {instrument.query('*IDN?').strip()[:60]!r}.")
    except DeviceError as error:
        yield make_failure_result("Oscilloscope", error)
    except Exception as error:  # PyVISA's backends raise anything
        remedy = "Check its cable and power, and ultrasound.oscilloscope.resource."
        yield CheckResult("fail", "Oscilloscope", f"{scope.resource} does not answer: {error}", remedy)


def check_model(context: CheckContext) -> Iterator[CheckResult]:
    """Check that the recipe's models load, suit the profile and have the accepted classes."""
    if (recipe := context.recipe) is None:
        return
    if not can_import_libraries(context.host):
        yield CheckResult("note", "Model", _SKIPPED_DETAIL)
        return
    try:
        models = _read_models(context.profile, recipe)
    except InputError as error:
        yield make_failure_result("Model", error)
    else:
        for file, class_count, accepted_count in models:
            yield CheckResult("ok", "Model", f"{file} accepts {accepted_count} of its {class_count} classes.")


def _read_models(profile: "AnyProfile | None", recipe: "Recipe") -> list[tuple[str, int, int]]:
    """Return each model's file name, class count and number of accepted classes."""
    from seedline.edge.belt.sorter_builder import read_belt_model
    from seedline.edge.settings.tray import TrayProfile
    from seedline.edge.tray.factory import check_tray_recipe

    if isinstance(profile, TrayProfile):
        selected_models = check_tray_recipe(profile, recipe).values()
        return [(file, len(model.card.classes), len(accepted)) for file, model, accepted in selected_models]
    card = read_belt_model(recipe).card
    if profile and not profile.is_simulated:
        recipe.reject_simulated_model(card, recipe)
    return [(recipe.model.name, len(card.classes), len(recipe.find_accepted_indices(card.classes, recipe.model.name)))]
