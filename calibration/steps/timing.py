"""The `timing` step: the valve bar's position, the valves' response time and the pulse length.

At belt speed v, a pulse hits a seed if it is commanded when the seed is `distance - response * v` past the image's
upstream edge. One speed gives that aim point, and a second speed separates the distance from the response time.
"""

import math
from dataclasses import replace

import numpy as np

from seedline.calibration.estimation.belt_motion import measure_belt_motion
from seedline.calibration.estimation.ejection_trial import TrialPulse, run_ejection_trial
from seedline.calibration.estimation.ejection_window import (
    EdgeEstimate,
    EjectionWindow,
    WindowAxis,
    WindowEdge,
    WindowEstimator,
    WindowNotFoundError,
    generate_low_discrepancy_sequence,
)
from seedline.calibration.estimation.valve_delays import estimate_valve_delays
from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import CalibrationPlot
from seedline.calibration.technician import (
    EncodedFigure,
    PromptTopic,
    StepError,
    StepOutput,
    TechnicianPrompt,
    ToleranceCheck,
)
from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.belt.scene_builder import build_geometry

BELT_SLOWED = 0  # the index of the option that confirms the second belt speed
_COARSE_RANGE_MM = 15.0  # the largest error of the bar's position that the search covers without a tape measure
_FINE_RANGE_MM = 1.3
_COARSE_SEED_COUNT = 70
_FINE_SEED_COUNT = 120
_PULSE_SEED_COUNT = 60
_INITIAL_HALF_WINDOW_S = 0.3e-3  # an initial estimate of half the pulse length that a seed needs
_WINDOW_LENGTH_UNCERTAINTY_S = 0.6e-3
# Two standard errors must be within these tolerances. Wide lanes, slow belts and long pulses get larger ones.
_POSITION_TOLERANCE_MM = 0.3
_TIMING_TOLERANCE_S = 0.2e-3
# The range of the second belt speed, as a fraction of the first.
_MIN_SPEED_RATIO = 0.2
_MAX_SPEED_RATIO = 0.75
_MAX_DELAY_SPREAD_MS = 2.0


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Measure the ejection window and the pulse length, and set the `ejector` keys if the checks pass."""
    machine.editor.require_keys("mm_per_px", "speed_mm_s")
    geometry = build_geometry(machine.profile, machine.get_empty_belt_images()[0].shape)
    valves = machine.profile.ejector
    if not machine.editor.has_key("ejector", "offset_mm"):
        machine.editor.set_values(
            "ejector", offset_mm=round((geometry.width_mm - valves.valves * valves.pitch_mm) / 2, 2)
        )
    estimator = _locate_valve_bar(machine, geometry.length_mm)
    valves = machine.profile.ejector
    speed_mm_s = estimator.speed_mm_s

    across_edges = estimator.measure_edges(
        WindowAxis.ACROSS, _FINE_SEED_COUNT, valves.pitch_mm / 2, 2 * _POSITION_TOLERANCE_MM
    )
    spread_checks, delay_figures = _measure_valve_delays(estimator, math.ceil(geometry.width_mm / valves.pitch_mm))
    time_edges = measure_time_edges(estimator, _FINE_SEED_COUNT)
    speed_mm_s = estimator.speed_mm_s
    time_window = estimator.windows[WindowAxis.TIME]
    aim_mm = valves.distance_mm + (time_window.midpoint - valves.response_ms / 1e3) * speed_mm_s
    offset_mm = valves.offset_mm - estimator.windows[WindowAxis.ACROSS].midpoint

    response_s, response_check, slow_figures = _measure_response_time(estimator, aim_mm)
    estimator.speed_mm_s = speed_mm_s
    estimator.windows[WindowAxis.TIME] = time_window
    pulse_ms, pulse_check, pulse_figure = _measure_pulse_length(estimator)
    distance_mm = aim_mm + response_s * speed_mm_s

    offset_error_mm = 2 * compute_midpoint_error(across_edges)
    timing_error_s = 2 * compute_midpoint_error(time_edges)
    max_offset_error_mm = max(_POSITION_TOLERANCE_MM, valves.pitch_mm / 12)
    max_timing_error_s = max(_TIMING_TOLERANCE_S, _POSITION_TOLERANCE_MM / speed_mm_s, estimator.pulse_s / 10)
    uncertainty_remedy = "The uncertainty is too large. Repeat the step with more seeds, of uniform size."
    checks = [
        ToleranceCheck(
            "Edge of valve 0",
            f"{offset_mm:+.2f} ± {offset_error_mm:.2f} mm",
            f"± {max_offset_error_mm:.2g} mm",
            offset_error_mm <= max_offset_error_mm,
            uncertainty_remedy,
        ),
        ToleranceCheck(
            f"Lead time at {speed_mm_s:.0f} mm/s",
            f"{1e3 * aim_mm / speed_mm_s:.2f} ± {1e3 * timing_error_s:.2f} ms",
            f"± {1e3 * max_timing_error_s:.2g} ms",
            timing_error_s <= max_timing_error_s,
            uncertainty_remedy,
        ),
        response_check._replace(measured=f"{distance_mm:.1f} mm, {response_check.measured}"),
        pulse_check,
        ToleranceCheck(
            "Belt back at its working speed",
            f"{estimator.speed_mm_s:.0f} mm/s",
            f"within 5% of {speed_mm_s:.0f}",
            abs(estimator.speed_mm_s / speed_mm_s - 1) <= 0.05,
            "Restore the working speed, and repeat the step.",
        ),
    ]
    if all(check.passed for check in checks):
        machine.editor.set_values(
            "ejector",
            distance_mm=round(distance_mm, 2),
            response_ms=round(1e3 * response_s, 2),
            offset_mm=round(offset_mm, 2),
            pulse_ms=pulse_ms,
            # A seed that may be in a dead lane must also get a pulse from the adjacent working valve.
            overlap_mm=max(valves.overlap_mm, _POSITION_TOLERANCE_MM if valves.out_of_service else 0.0),
        )
    else:
        machine.editor.discard_step()
    uncovered_mm = max(offset_mm, geometry.width_mm - offset_mm - valves.valves * valves.pitch_mm, 0)
    checks.append(
        ToleranceCheck(
            "Belt in view that no valve covers",
            f"{uncovered_mm:.1f} mm",
            f"at most {valves.pitch_mm / 4:g} mm",
            uncovered_mm <= valves.pitch_mm / 4,
            f"Seeds there cannot be ejected. Move the bar {uncovered_mm:.0f} mm "
            f"{'toward' if offset_mm > 0 else 'away from'} nozzle 0's side, or narrow the feed.",
        )
    )
    return checks + spread_checks, [
        *(estimate.figure for estimate in (*across_edges, *time_edges)),
        *slow_figures,
        pulse_figure,
        *delay_figures,
    ]


def create_window_estimator(
    machine: CalibrationMachine, time_uncertainty_s: float, across_uncertainty_mm: float
) -> WindowEstimator:
    """Return an estimator whose windows are centred on the profile's aim, with the given uncertainties."""
    time_window = EjectionWindow(-_INITIAL_HALF_WINDOW_S, _INITIAL_HALF_WINDOW_S, time_uncertainty_s)
    return WindowEstimator(
        machine, machine.profile.belt.speed_mm_s, time_window, EjectionWindow(0, 0, across_uncertainty_mm)
    )


def measure_time_edges(estimator: WindowEstimator, seed_count: int) -> tuple[EdgeEstimate, EdgeEstimate]:
    """Sweep both edges of the time window at the fine range, with `seed_count` seeds each."""
    return estimator.measure_edges(
        WindowAxis.TIME,
        seed_count,
        _compute_fine_range_s(estimator) + _WINDOW_LENGTH_UNCERTAINTY_S,
        _compute_fine_range_s(estimator),
    )


def compute_midpoint_error(edges: tuple[EdgeEstimate, EdgeEstimate]) -> float:
    """Return the standard error of the midpoint of two edges."""
    return math.hypot(edges[0].standard_error, edges[1].standard_error) / 2


def _compute_fine_range_s(estimator: WindowEstimator) -> float:
    return max(_FINE_RANGE_MM / estimator.speed_mm_s, 6 * estimator.edge_std_s, estimator.pulse_s / 4)


def _compute_max_response_s(machine: CalibrationMachine) -> float:
    return max(6e-3, 2 * machine.profile.ejector.response_ms / 1e3)


def _locate_valve_bar(machine: CalibrationMachine, length_mm: float) -> WindowEstimator:
    """Locate the window coarsely on both axes. Ask for a tape measurement only if the profile's distance fails."""
    if machine.editor.has_key("ejector", "distance_mm") and machine.profile.ejector.distance_mm > length_mm:
        try:
            return _run_coarse_search(machine)
        except WindowNotFoundError:
            machine.technician.show_message("The valve bar was not found near ejector.distance_mm.")
    question = "To the nearest 10 mm, how far are the nozzles from the point of the belt that is under the lens?"
    measured_mm = machine.technician.ask_number(
        TechnicianPrompt(PromptTopic.APPROXIMATE_DISTANCE, question), 10, 10_000, is_integer=False
    )
    machine.editor.set_values("ejector", distance_mm=round(measured_mm + length_mm / 2, 1))
    return _run_coarse_search(machine)


def _run_coarse_search(machine: CalibrationMachine) -> WindowEstimator:
    speed_mm_s = machine.profile.belt.speed_mm_s
    pitch_mm = machine.profile.ejector.pitch_mm
    estimator = create_window_estimator(
        machine, _COARSE_RANGE_MM / speed_mm_s + _compute_max_response_s(machine), _COARSE_RANGE_MM + pitch_mm / 2
    )
    estimator.locate_edge(WindowAxis.TIME, WindowEdge.START, _COARSE_SEED_COUNT, 6 * _compute_fine_range_s(estimator))
    estimator.refine_start_edge(WindowAxis.ACROSS, _COARSE_SEED_COUNT, pitch_mm)
    estimator.refine_start_edge(WindowAxis.TIME, _FINE_SEED_COUNT, _compute_fine_range_s(estimator))
    estimator.windows[WindowAxis.ACROSS] = replace(estimator.windows[WindowAxis.ACROSS], uncertainty=pitch_mm / 2)
    return estimator


def _measure_valve_delays(
    estimator: WindowEstimator, lane_count: int
) -> tuple[list[ToleranceCheck], list[EncodedFigure]]:
    """Measure and set `ejector.delays_ms`, if the machine has a chute sensor."""
    machine = estimator.machine
    valves = estimator.machine.profile.ejector
    if not machine.chute_travel_s:
        return [], []
    extra_delays_s = estimate_valve_delays(estimator, machine.chute_travel_s, lane_count)
    delays_ms = [
        round(old_ms + 1e3 * extra_delays_s.get(lane, 0), 2) + 0.0  # converts -0.0 to 0.0
        for lane, old_ms in enumerate(valves.delays_ms or [0.0] * valves.valves)
    ]
    machine.editor.set_values("ejector", delays_ms=delays_ms)
    measured_ms = [delays_ms[lane] for lane in extra_delays_s]
    spread_ms = float(np.ptp(measured_ms or [0]))
    max_spread_ms = max(_MAX_DELAY_SPREAD_MS, valves.response_ms / 2)
    check = ToleranceCheck(
        "Spread of the valves' delays",
        f"{spread_ms:.2f} ms, over {len(measured_ms)} valves",
        f"at most {max_spread_ms:g} ms",
        bool(measured_ms) and spread_ms <= max_spread_ms,
        f"Valve {np.argmax(delays_ms)} is the slowest. Check its coil and its tube, and io.chute_sensor.travel_ms.",
    )
    x_limits = np.array([-0.5, valves.valves - 0.5])
    plot = CalibrationPlot(
        "Delay of each valve", "Nozzle", "Relative to the mean (ms)", x_limits, np.array([*measured_ms, -0.5, 0.5])
    )
    return [check], [plot.add_points(list(extra_delays_s), measured_ms).render_figure()]


def _measure_response_time(
    estimator: WindowEstimator, aim_mm: float
) -> tuple[float, ToleranceCheck, list[EncodedFigure]]:
    """Return the valves' response time in seconds, measured at a second belt speed, with its check and figures.

    Without a second speed the profile's value is kept, and the distance absorbs its error.
    """
    machine = estimator.machine
    fast_mm_s = estimator.speed_mm_s
    valves = machine.profile.ejector
    check_name = "Distance and response"
    assumed_s = valves.response_ms / 1e3
    prompt = TechnicianPrompt(
        PromptTopic.SLOW_BELT, f"Set the belt to about {0.4 * fast_mm_s:.0f} mm/s, 40% of its working speed."
    )
    # A line-scan camera's line rate matches only one belt speed.
    if (
        machine.profile.camera.line_scan
        or machine.technician.choose_option(prompt, ("Done", "It has only one speed")) != BELT_SLOWED
    ):
        return (
            assumed_s,
            ToleranceCheck(check_name, f"{valves.response_ms:g} ms assumed", "valid at this speed only", passed=True),
            [],
        )

    restore_prompt = TechnicianPrompt(
        PromptTopic.WORKING_SPEED, f"Set the belt back to its working speed, {fast_mm_s:.0f} mm/s."
    )
    try:
        edges = _measure_edges_at_slow_speed(estimator, aim_mm)
    except StepError:
        machine.technician.request_action(restore_prompt)
        raise
    machine.technician.request_action(restore_prompt)
    slow_aim_mm = valves.distance_mm + (estimator.windows[WindowAxis.TIME].midpoint - assumed_s) * estimator.speed_mm_s
    response_s = (slow_aim_mm - aim_mm) / (fast_mm_s - estimator.speed_mm_s)
    check = ToleranceCheck(
        check_name,
        f"{1e3 * response_s:.2f} ms",
        "response not below 0",
        response_s > -2 * _POSITION_TOLERANCE_MM / fast_mm_s,
        "The response time cannot be negative. camera.latency_ms is too large, or seeds slow down before the valves.",
    )
    return max(response_s, 0.0), check, [estimate.figure for estimate in edges]


def _measure_edges_at_slow_speed(estimator: WindowEstimator, aim_mm: float) -> tuple[EdgeEstimate, EdgeEstimate]:
    machine = estimator.machine
    fast_mm_s = estimator.speed_mm_s
    time_window = estimator.windows[WindowAxis.TIME]
    slow_mm_s = abs(measure_belt_motion(machine).velocity_mm_s)
    valves = machine.profile.ejector
    max_response_s = _compute_max_response_s(machine)
    if not _MIN_SPEED_RATIO <= slow_mm_s / fast_mm_s <= _MAX_SPEED_RATIO:
        raise StepError(
            "Second speed",
            f"{slow_mm_s / fast_mm_s:.0%} of the first",
            f"{_MIN_SPEED_RATIO:.0%} to {_MAX_SPEED_RATIO:.0%}",
            "Separating the distance from the response time needs a second speed in that range. Repeat the step.",
        )
    gain = fast_mm_s / slow_mm_s - 1  # the shift of the window per unit of response time
    midpoint_s = (aim_mm - valves.distance_mm) / slow_mm_s + valves.response_ms / 1e3 + gain * max_response_s / 2
    estimator.speed_mm_s = slow_mm_s
    uncertainty_s = gain * max_response_s * 0.6 + _compute_fine_range_s(estimator)
    estimator.windows[WindowAxis.TIME] = replace(
        time_window.shift_by(midpoint_s - time_window.midpoint), uncertainty=uncertainty_s
    )
    estimator.refine_start_edge(WindowAxis.TIME, _COARSE_SEED_COUNT, _compute_fine_range_s(estimator))
    return measure_time_edges(estimator, _FINE_SEED_COUNT)


def _measure_pulse_length(estimator: WindowEstimator) -> tuple[float, ToleranceCheck, EncodedFigure]:
    """Return the pulse length to use in milliseconds, with its check and figure.

    The trial fires centred pulses of many lengths, and assumes that the missed seeds had the shortest ones.
    """
    machine = estimator.machine
    valves = estimator.machine.profile.ejector
    fractions = generate_low_discrepancy_sequence()
    min_pulse_s = max(valves.min_pulse_ms, 0.1) / 1e3
    max_pulse_s = min(2 * min_pulse_s + 3e-3, machine.max_pulse_s)

    def plan_pulse(seed: TrackedSeed) -> TrialPulse | None:
        midpoint_s = estimator.compute_command_time_s(seed) + estimator.windows[WindowAxis.TIME].midpoint
        half_duration_s = (min_pulse_s + next(fractions) * (max_pulse_s - min_pulse_s)) / 2
        lanes = estimator.get_candidate_lanes(seed)
        return (
            TrialPulse(lanes, midpoint_s - half_duration_s, midpoint_s + half_duration_s)
            if estimator.are_lanes_in_service(lanes)
            else None
        )

    trial = run_ejection_trial(
        machine, _PULSE_SEED_COUNT, estimator.speed_mm_s, estimator.lead_s + max_pulse_s, plan_pulse
    )
    estimator.speed_mm_s = trial.speed_mm_s
    lengths_ms = 1e3 * np.sort([min_pulse_s, *(pulse.close_s - pulse.open_s for pulse in trial.pulses)])
    ejected_count = min(machine.count_rejects(2 * len(trial.seeds)), len(trial.pulses))
    shortest_ms = float(lengths_ms[len(trial.pulses) - ejected_count])
    pulse_ms = round(min(max(2 * shortest_ms, shortest_ms + 1), 1e3 * machine.max_pulse_s), 1)
    limit_ms = 1e3 * (min_pulse_s + max_pulse_s) / 2
    check = ToleranceCheck(
        "Pulse",
        f"{shortest_ms:.1f} ms ejects, so {pulse_ms:g} ms is used",
        f"{limit_ms:.1f} ms ejects",
        bool(ejected_count) and shortest_ms <= limit_ms,
        "The air jet is weak. Increase the pressure, or move the nozzles closer to the seeds.",
    )
    expected_counts = np.arange(len(lengths_ms))[::-1]
    plot = CalibrationPlot(
        f"Shortest pulse that ejects: {shortest_ms:.1f} ms", "Pulse (ms)", "Seeds ejected", lengths_ms, expected_counts
    )
    return (
        pulse_ms,
        check,
        plot.add_line(lengths_ms, expected_counts).mark_estimate(shortest_ms, ejected_count).render_figure(),
    )
