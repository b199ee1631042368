"""The drift check: whether the machine still matches its profile. It needs three small samples and no target."""

import numpy as np

from seedline.calibration.estimation.ejection_window import WindowAxis
from seedline.calibration.machine_control import CalibrationMachine, compute_mean_image
from seedline.calibration.plots import build_image_figure
from seedline.calibration.steps.mixture import eject_all_seeds
from seedline.calibration.steps.timing import create_window_estimator, measure_time_edges
from seedline.calibration.technician import StepOutput, ToleranceCheck
from seedline.edge.belt.pipeline.light_meter import LightMeter
from seedline.edge.belt.scene_builder import build_geometry, read_reference_image
from seedline.models.segmentation import background

_SEED_COUNT = 60
_MAX_BRIGHTNESS_CHANGE = 0.15
_MAX_LANE_BRIGHTNESS_CHANGE = 0.1
_MAX_COLOUR_CHANGE = 0.06
_MAX_SPEED_CHANGE = 0.05
_MAX_AIM_ERROR_MM = 0.5
_SEARCH_RANGE_MM = 3.0


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Compare the lighting, the ejection rate, the belt speed and the valve timing with the profile."""
    machine.editor.require_keys("mm_per_px", "speed_mm_s", "distance_mm")
    checks, figures = _check_lighting(machine)
    ejection_checks, lane_figures = eject_all_seeds(machine, _SEED_COUNT)
    checks += ejection_checks
    figures += lane_figures
    if not ejection_checks[0].passed:  # the aim is too far off for a short sweep to find the window
        return checks, figures
    speed_mm_s = machine.profile.belt.speed_mm_s
    estimator = create_window_estimator(machine, _SEARCH_RANGE_MM / speed_mm_s, 1.0)
    edges = measure_time_edges(estimator, _SEED_COUNT)
    delay_s = -estimator.windows[WindowAxis.TIME].midpoint
    max_delay_s = max(_MAX_AIM_ERROR_MM / speed_mm_s, estimator.pulse_s / 4)
    checks += [
        ToleranceCheck(
            "Belt speed",
            f"{estimator.speed_mm_s:.0f} mm/s",
            f"within {_MAX_SPEED_CHANGE:.0%} of {speed_mm_s:.0f}",
            abs(estimator.speed_mm_s / speed_mm_s - 1) <= _MAX_SPEED_CHANGE,
            "The belt slips or was adjusted, or the camera has moved. Run the `scale` and `belt` steps.",
        ),
        ToleranceCheck(
            "Air is late by",
            f"{1e3 * delay_s:+.2f} ms",
            f"within {1e3 * max_delay_s:.2g} ms",
            abs(delay_s) <= max_delay_s,
            "The bar or the camera has moved, or the air pressure has changed. Run the `timing` step.",
        ),
    ]
    return checks, [*figures, *(estimate.figure for estimate in edges)]


def _check_lighting(machine: CalibrationMachine) -> StepOutput:
    current = compute_mean_image(machine.get_empty_belt_images())
    geometry = build_geometry(machine.profile, current.shape)
    if (reference := read_reference_image(machine.profile, "empty_image", geometry)) is None:
        check = ToleranceCheck("Light", "there is no reference", "a reference", False, "Run the `light` step.")
        return [check], [build_image_figure(current)]
    meter = LightMeter(
        geometry,
        background.estimate_belt_background(
            [reference], geometry.travel_axis, line_scan=machine.profile.camera.line_scan
        ),
    )
    brightness_change = meter.measure_light_level(current) - 1
    lane_change = meter.measure_unevenness(current)
    # The offset keeps the colour ratios of a nearly black belt stable.
    reference_colour, current_colour = (image.mean(axis=(0, 1)) + 10 for image in (reference, current))
    colour_change = float(
        np.abs(current_colour / current_colour.sum() - reference_colour / reference_colour.sum()).max()
        * len(current_colour)
    )
    next_action = "then run the `light` step."
    rows = (
        (
            "Light, against the reference",
            brightness_change,
            _MAX_BRIGHTNESS_CHANGE,
            f"Check the lamps and the aperture, {next_action}",
        ),
        (
            "Most changed lane",
            lane_change,
            _MAX_LANE_BRIGHTNESS_CHANGE,
            f"Clean the camera's window and the belt, {next_action}",
        ),
        (
            "Change of colour",
            colour_change,
            _MAX_COLOUR_CHANGE,
            f"Check the lamps and camera.white_balance, {next_action}",
        ),
    )
    checks = [
        ToleranceCheck(name, f"{change:+.1%}", f"within {max_change:.0%}", abs(change) <= max_change, remedy)
        for name, change, max_change, remedy in rows
    ]
    return checks, [build_image_figure(current)]
