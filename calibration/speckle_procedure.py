"""The entry point of the speckle calibration of a tray station."""

from contextlib import closing
from pathlib import Path

from seedline.calibration import profile_editor
from seedline.calibration.procedures import CalibrationResult, confirm_change
from seedline.calibration.profile_editor import TrayProfileEditor
from seedline.calibration.report import ReportRenderer, ServiceReport, write_report
from seedline.calibration.steps import speckle
from seedline.calibration.technician import (
    CalibrationStep,
    PromptTopic,
    StepResult,
    Technician,
    TechnicianPrompt,
    ToleranceCheck,
)
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.records import persistent_state
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.tray.maintenance import open_tray_maintenance
from seedline.edge.tray.sensors.base import InvalidMeasurementError
from seedline.hardware.clock import Clock, MonotonicClock, VirtualClock
from seedline.hardware.sim.tray.sensor_window import SimulatedTraySeed

SPECKLE_STEP = CalibrationStep(
    "speckle", "Speckle", "Speckle size, exposure, the pockets' order, and the noise floor of the still tray."
)


def calibrate_speckle(
    profile_path: Path, technician: Technician, *, render_report: ReportRenderer, requester: str = "command line"
) -> CalibrationResult:
    """Record a few seeds, check the recording, and offer to save the noise floor and the tray's grey level.

    Nothing is saved unless every check passes: a noise floor measured during vibration would hide later impacts.
    """
    editor = TrayProfileEditor(profile_path)
    profile = editor.profile
    if not profile.speckle:
        raise profile.make_error(
            "speckle", "this section is missing. On a tray station, only the speckle sensor needs calibration."
        )
    clock = VirtualClock() if profile.is_simulated else MonotonicClock()
    pockets = speckle.select_test_pockets(profile.speckle)
    # Turn every output off before the cover is opened. The capture uses a second session, so that the open
    # cover does not invalidate it.
    with open_tray_maintenance(profile, clock):
        technician.begin_step(SPECKLE_STEP)
    text = (
        "Of the pockets in view, pocket 1 is the next to reach the gate. "
        "Put a seed in each of these, and empty the rest: "
        f"{speckle.format_pocket_numbers(pockets)}. Close the cover, and do not touch the station."
    )
    technician.request_action(TechnicianPrompt(PromptTopic.FILL_POCKETS, text))
    try:
        capture = _capture_test_seeds(profile, profile.speckle, clock)
    except InvalidMeasurementError as error:
        result = StepResult(SPECKLE_STEP, [ToleranceCheck("Film", "invalid", "valid", False, str(error))])
    else:
        result = StepResult(SPECKLE_STEP, *speckle.evaluate_capture(profile.speckle, capture))
        if result.passed:
            editor.set_values("speckle", **speckle.compute_profile_values(capture.measurement))
    technician.end_step(result)
    technician.show_message("Take the seeds out again.")
    with acquire_process_lock(profile.lock_name):
        if saved := result.passed and confirm_change(technician, editor.diff, "Save this change?"):
            profile_editor.save_profile(editor)
            persistent_state.record_change(profile, requester, "calibrated speckle")
    details = [("Requested by", requester)]
    report = ServiceReport(
        "Service report", editor, [result], details, is_simulated=profile.is_simulated, is_saved=saved
    )
    return CalibrationResult(
        step_results=[result],
        diff=editor.diff,
        saved=saved,
        report_path=write_report(report, render_report),
        test_seed_count=len(pockets),
        manual_count_total=0,
    )


def _capture_test_seeds(profile: TrayProfile, settings: SpeckleSettings, clock: Clock) -> speckle.SpeckleCapture:
    with open_tray_maintenance(profile, clock) as station, closing(station.open_camera("speckle")) as camera:
        if station.world:
            for pocket in speckle.select_test_pockets(settings):
                station.world.pockets[settings.at + settings.pocket_count - 2 - pocket] = (
                    SimulatedTraySeed(pocket, True, 0),
                )
        clock.sleep_until(clock.get_time_s() + settings.settle_s)
        return station.run_measurement("speckle", speckle.capture_speckle(settings, camera, clock))
