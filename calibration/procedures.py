"""Entry points of belt calibration: calibrate, check for drift, test valves and roll back.

A calibration locks the machine, opens its devices, runs the steps, shows the change and saves it on confirmation. On a
simulated profile, a `SimulatedTechnician` does the physical work and suggests each answer to the caller's technician.
With `UnattendedTechnician()` and no clock, a whole calibration then runs in virtual time.

The procedures raise `InputError`, `DeviceError` (`DeviceInUseError` if the machine is running) or `CancelledError`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from seedline.calibration import profile_editor
from seedline.calibration.charuco_target import CharucoTarget
from seedline.calibration.machine_control import CalibrationMachine, ManualValveControl
from seedline.calibration.profile_editor import BeltProfileEditor, format_diff
from seedline.calibration.report import ReportRenderer, ServiceReport, write_report
from seedline.calibration.simulated_technician import SimulatedTechnician
from seedline.calibration.steps import belt, drift, focus, light, mixture, scale, timing
from seedline.calibration.steps import valves as valve_step
from seedline.calibration.technician import (
    CANCEL_CALIBRATION,
    CONTINUE_CALIBRATION,
    CalibrationStep,
    CancelledError,
    PromptTopic,
    StepError,
    StepOutput,
    StepResult,
    Technician,
    TechnicianPrompt,
    UnattendedTechnician,
)
from seedline.edge.belt.devices import BeltDevices, open_belt_devices
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.records import persistent_state
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.cameras import FileCameraSettings, SimulatedCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.services import PartialProfile
from seedline.edge.settings.yaml_loader import load_document, read_mapping, validate_document
from seedline.hardware.clock import Clock, MonotonicClock, VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.models.model_file import CropCard, read_model

STEPS = (
    CalibrationStep("focus", "Focus and exposure", "Sharpness and clipping, with a live score."),
    CalibrationStep("light", "Light and colour", "Dark, white and empty-belt references, and colour balance."),
    CalibrationStep("scale", "Scale and lens", "Scale, distortion and skew, from the printed target."),
    CalibrationStep("belt", "Belt", "Speed, direction and motion blur."),
    CalibrationStep("valves", "Valves", "Dead, stuck and swapped valves."),
    CalibrationStep(
        "timing", "Aim and timing", "The valve bar's position, the valves' response time and the pulse length."
    ),
    CalibrationStep("mixture", "Final check", "Sorting a known mixture."),
)
DRIFT_STEP = CalibrationStep("check", "Drift check", "Light, ejection, belt speed and timing, against the profile.")
_STEP_FUNCTIONS: dict[str, Callable[[CalibrationMachine], StepOutput]] = {
    "focus": focus.run_step,
    "light": light.run_step,
    "scale": scale.run_step,
    "belt": belt.run_step,
    "valves": valve_step.run_step,
    "timing": timing.run_step,
    "mixture": mixture.run_step,
    "check": drift.run_step,
}
_AREA_CAMERA_STEPS = ("focus", "scale", "belt")  # a line-scan camera cannot image a stationary target
_GEOMETRY_KEYS = ("direction", "mm_per_px", "distortion", "skew_deg")  # the valve timing depends on these
_TEST_PULSE_COUNT = 3


@dataclass(frozen=True, slots=True)
class CalibrationResult:
    """The result of a calibration or a drift check."""

    step_results: Sequence[StepResult]
    diff: str  # of the profile; empty if nothing would change
    saved: bool
    report_path: Path  # one self-contained HTML page
    test_seed_count: int
    manual_count_total: int

    @property
    def passed(self) -> bool:
        """Whether every step passed."""
        return all(result.passed for result in self.step_results)


def calibrate_belt(
    profile_path: Path,
    recipe_path: Path | None,
    technician: Technician,
    clock: Clock | None = None,
    *,
    render_report: ReportRenderer,
    step_names: Sequence[str] = (),
    requester: str = "command line",
) -> CalibrationResult:
    """Run the steps in `step_names`, or all steps, and save the change if the technician confirms it.

    `clock` defaults to real time, or to virtual time on a simulated machine. `requester` is logged with the change.
    """
    editor = BeltProfileEditor(profile_path)
    steps = _select_steps(editor.profile, step_names)
    recipe = load_document(recipe_path, Recipe) if recipe_path else None
    if recipe:  # validate it now, although only the last step uses it
        recipe.find_accepted_indices(read_model(recipe.model, CropCard).card.classes, recipe.model.name)
    clock = clock or _create_clock(editor.profile)
    original_profile = editor.profile
    with acquire_process_lock(original_profile.lock_name):
        with _open_machine(editor, recipe, technician, clock) as machine:
            results = [_run_step_with_retries(step, machine, is_last=step is steps[-1]) for step in steps]
        if isinstance(machine.technician, SimulatedTechnician) and editor.diff:
            editor.set_values("simulation", **machine.technician.get_ground_truth_overrides(editor.profile))
        if "timing" not in [step.name for step in steps] and _has_geometry_changed(original_profile, editor.profile):
            technician.show_message(
                "The camera geometry changed, so the valve timing is out of date. Run the `timing` step next."
            )
        saved = confirm_change(technician, editor.diff, "Save this change?")
        if saved:
            profile_editor.save_profile(editor)
            persistent_state.record_change(
                original_profile, requester, f"calibrated {', '.join(step.name for step in steps)}"
            )
        return _finish_procedure("Service report", machine, results, render_report, requester=requester, saved=saved)


def check_drift(
    profile_path: Path, technician: Technician, clock: Clock | None = None, *, render_report: ReportRenderer
) -> CalibrationResult:
    """Check whether the machine still matches its profile, without changing the profile."""
    editor = BeltProfileEditor(profile_path)
    with acquire_process_lock(editor.profile.lock_name):
        with _open_machine(editor, None, technician, clock or _create_clock(editor.profile)) as machine:
            result = _run_step(DRIFT_STEP, machine)
        return _finish_procedure("Drift check", machine, [result], render_report)


def fire_valve(profile_path: Path, valve: int, clock: Clock | None = None, *, requester: str = "command line") -> None:
    """Fire a few test pulses in lane `valve`, with the belt and the feeder off."""
    profile = BeltProfileEditor(profile_path).profile
    if not 0 <= valve < profile.ejector.valves:
        raise profile.make_error(
            "ejector.valves", f"there is no valve {valve}. Choose 0 to {profile.ejector.valves - 1}."
        )
    with _open_valves(profile, UnattendedTechnician(), clock, requester) as fire_lane:
        fire_lane(valve)


def run_valve_test(profile_path: Path, technician: Technician, clock: Clock | None = None, *, requester: str) -> None:
    """Fire each lane that the technician chooses. An emergency stop between two choices is latched too."""
    profile = BeltProfileEditor(profile_path).profile
    text = "Keep clear of the nozzles, and choose a lane to fire."
    valve_count = profile.ejector.valves
    prompt = TechnicianPrompt(PromptTopic.WHICH_NOZZLE, text)
    options = [*map(str, range(valve_count)), "Finish"]
    with _open_valves(profile, technician, clock, requester) as fire_lane:
        while (valve := technician.choose_option(prompt, options)) < valve_count:
            fire_lane(valve)
            prompt = TechnicianPrompt(PromptTopic.WHICH_NOZZLE, f"Lane {valve} was fired. {text}", suggestion=valve + 1)


def roll_back_profile(profile_path: Path, technician: Technician, *, requester: str = "command line") -> bool:
    """Restore the version from before the last save if the technician confirms, and return whether it was restored.

    The current profile does not have to be valid, because a wrong edit is one reason to roll back.
    """
    try:
        partial_profile = load_document(profile_path, PartialProfile)
    except InputError:
        if not profile_path.is_file():
            raise
        previous_content = profile_editor.find_previous_version(profile_path, profile_path.read_bytes()).read_bytes()
        partial_profile = validate_document(
            profile_path, PartialProfile, *read_mapping(profile_path, PartialProfile, previous_content)
        )
    with acquire_process_lock(partial_profile.lock_name):
        version = profile_editor.find_previous_version(profile_path, current_content := profile_path.read_bytes())
        diff = format_diff(current_content.decode(errors="replace"), version.read_text("utf-8"), profile_path.name)
        if is_confirmed := confirm_change(technician, diff, "Restore this earlier version?"):
            profile_editor.restore_version(profile_path, current_content, version)
            persistent_state.record_change(partial_profile, requester, f"rolled back to {version.name[:4]}")
        return is_confirmed


def render_target_pdf(profile_path: Path) -> bytes:
    """Return the ChArUco target for this machine, as a PDF to print at 100%."""
    return CharucoTarget.from_valve_settings(BeltProfileEditor(profile_path).profile.ejector).render_pdf()


def _select_steps(profile: BeltProfile, names: Sequence[str]) -> list[CalibrationStep]:
    all_names = [step.name for step in STEPS]
    for name in names:
        if name not in all_names:
            raise InputError(f"There is no step '{name}'. The steps are: {', '.join(all_names)}.")
        if profile.camera.line_scan and name in _AREA_CAMERA_STEPS:
            raise profile.make_error(
                "camera.line_scan",
                f"`{name}` needs an area camera. Enter its values in the profile, and run the other steps.",
            )
    selected_names = names or [
        name for name in all_names if not (profile.camera.line_scan and name in _AREA_CAMERA_STEPS)
    ]
    return [step for step in STEPS if step.name in selected_names]


def _create_clock(profile: BeltProfile) -> Clock:
    return VirtualClock() if isinstance(profile.camera, SimulatedCameraSettings) else MonotonicClock()


@contextmanager
def _open_devices(profile: BeltProfile, recipe: Recipe | None, clock: Clock) -> Iterator[BeltDevices]:
    with open_belt_devices(profile, recipe, clock) as devices:
        persistent_state.check_no_emergency_stop_latched(profile, devices.io)
        yield devices


@contextmanager
def _open_valves(
    profile: BeltProfile, technician: Technician, clock: Clock | None, requester: str
) -> Iterator[Callable[[int], None]]:
    """Lock the machine and open its devices, and yield a function that fires test pulses in one lane."""

    def fire_lane(valve: int) -> None:
        control.drain_inputs()
        persistent_state.record_change(profile, requester, f"fired valve {valve} by hand")
        try:
            control.fire_test_pulses([profile.ejector.wired_to.get(valve, valve)] * _TEST_PULSE_COUNT)
        except StepError as error:
            raise DeviceError(f"{error.check.name} is {error.check.measured}. {error}") from None

    with (
        acquire_process_lock(profile.lock_name),
        _open_devices(profile, None, clock or _create_clock(profile)) as devices,
    ):
        control = ManualValveControl(profile, devices, technician)
        with control.guard_outputs():
            yield fire_lane


@contextmanager
def _open_machine(
    editor: BeltProfileEditor, recipe: Recipe | None, technician: Technician, clock: Clock
) -> Iterator[CalibrationMachine]:
    if isinstance(editor.profile.camera, FileCameraSettings):
        raise editor.profile.make_error(
            "camera.driver", "a recording cannot be calibrated. Use a live camera, or `simulated`."
        )
    with _open_devices(editor.profile, recipe, clock) as devices, closing(devices.open_camera()) as camera:
        if devices.simulation:
            technician = SimulatedTechnician(technician, editor.profile, devices.simulation, clock)
        machine = CalibrationMachine(editor, recipe, devices, camera, technician)
        with machine.guard_outputs():
            yield machine


def _run_step(step: CalibrationStep, machine: CalibrationMachine) -> StepResult:
    machine.technician.begin_step(step)
    machine.editor.begin_step()
    try:
        result = StepResult(step, *_STEP_FUNCTIONS[step.name](machine))
    except StepError as error:
        machine.editor.discard_step()
        result = StepResult(step, [error.check])
    machine.technician.end_step(result)
    return result


def _run_step_with_retries(step: CalibrationStep, machine: CalibrationMachine, *, is_last: bool) -> StepResult:
    while not (result := _run_step(step, machine)).passed:
        options = ("Repeat it", "Finish" if is_last else "Continue", "Cancel without saving")
        choice = machine.technician.choose_option(
            TechnicianPrompt(PromptTopic.AFTER_FAILURE, "This step failed. Choose how to proceed."), options
        )
        if choice == CANCEL_CALIBRATION:
            raise CancelledError
        if choice == CONTINUE_CALIBRATION:
            break
        machine.clear_cached_scene()
    return result


def _has_geometry_changed(before: BeltProfile, after: BeltProfile) -> bool:
    return any(getattr(before.belt, key) != getattr(after.belt, key) for key in _GEOMETRY_KEYS)


def confirm_change(technician: Technician, diff: str, question: str) -> bool:
    """Show `diff` and ask `question`. Return True if there is a change and the technician confirms it."""
    technician.show_message(diff or "The profile needs no change.")
    return (
        bool(diff)
        and technician.choose_option(TechnicianPrompt(PromptTopic.SAVE, question, suggestion=0), ("Yes", "No")) == 0
    )


def _finish_procedure(
    title: str,
    machine: CalibrationMachine,
    results: Sequence[StepResult],
    render_report: ReportRenderer,
    *,
    requester: str | None = None,
    saved: bool = False,
) -> CalibrationResult:
    """Write the service report, and return the procedure's result."""
    details = [
        ("Requested by", requester),
        ("Recipe", machine.recipe.path.name if machine.recipe else None),
        ("Test seeds", f"{machine.test_seed_count:,}, with {machine.manual_count_total} manual counts"),
    ]
    is_simulated = bool(machine.devices.simulation)
    report = ServiceReport(title, machine.editor, results, details, is_simulated=is_simulated, is_saved=saved)
    return CalibrationResult(
        step_results=results,
        diff=machine.editor.diff,
        saved=saved,
        report_path=write_report(report, render_report),
        test_seed_count=machine.test_seed_count,
        manual_count_total=machine.manual_count_total,
    )
