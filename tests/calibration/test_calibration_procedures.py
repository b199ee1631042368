"""Calibration on simulated machines, in virtual time."""

import json
import re
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest
import yaml
from belt_harness import RECIPE
from typer.testing import CliRunner

from seedline.calibration import procedures, self_test
from seedline.calibration.charuco_target import CharucoTarget
from seedline.calibration.profile_editor import BeltProfileEditor
from seedline.calibration.technician import CONTINUE_CALIBRATION, CancelledError, PromptTopic, UnattendedTechnician
from seedline.edge.belt.simulation import BeltSimulation
from seedline.edge.devices.process_lock import DeviceInUseError, acquire_process_lock
from seedline.edge.records.persistent_state import clear_latch
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineOutputs
from seedline.models.errors import InputError
from seedline.tools.cli.commands import calibrate as command
from seedline.tools.reports.service_report import render_service_report

PROFILE = """\
# Line 2, by the door
camera:
    driver: simulated
    fps: 60
    across_px: 240
    along_px: 260
Belt:
    mm_per_px: 0.15  # a guess
    speed_mm_s: 800

# The bar was replaced in May.
ejector: {driver: simulated, valves: 12, pitch_mm: 4, distance_mm: 110}
supervisor: {spin_up_s: 0.1, drain_s: 0.1}
"""


@pytest.fixture
def write_profile(tmp_path):
    def write_file(text=PROFILE, **ground_truth):
        path = tmp_path / "machine.yaml"
        path.write_text(text + (yaml.safe_dump({"simulation": ground_truth}) if ground_truth else ""))
        return path

    return write_file


@pytest.fixture
def worlds(monkeypatch):
    """The world of each simulation, in order of creation."""
    created_worlds = []
    original_init = BeltSimulation.__init__

    def record_world(simulation, *arguments):
        original_init(simulation, *arguments)
        created_worlds.append(simulation.world)

    monkeypatch.setattr(BeltSimulation, "__init__", record_world)
    return created_worlds


class ScriptedTechnician(UnattendedTechnician):
    """Accepts each suggestion, unless `answers` has a value for the prompt's topic."""

    def __init__(self, on_poll=lambda: None, **answers):
        self.raise_if_cancelled = on_poll
        self.answers = answers
        self.prompt_topics = []

    def request_action(self, prompt):
        self.prompt_topics.append(prompt.topic)

    def choose_option(self, prompt, _options=None, _maximum=None, **_):
        self.prompt_topics.append(prompt.topic)
        return self.answers.get(prompt.topic.name.lower(), prompt.suggestion)

    ask_number = choose_option


def run_calibration(path, *steps, technician=None):
    return procedures.calibrate_belt(
        path, None, technician or ScriptedTechnician(), render_report=render_service_report, step_names=steps
    )


def check_drift(path, technician):
    return procedures.check_drift(path, technician, render_report=render_service_report)


def list_failed_checks(calibration):
    return [check.name for result in calibration.step_results for check in result.checks if not check.passed]


def read_events(path):
    with closing(sqlite3.connect(path.with_name("machine-records") / "records.db")) as database:
        return database.execute("SELECT kind, text FROM events").fetchall()


def test_self_test_meets_every_target(seedline):
    output = seedline("calibrate", "rehearse", "--seed", 5, "--json", "out.json", "--out", "kept")
    result = json.loads((seedline.directory / "out.json").read_text())
    assert 0 <= result["scale_error"] < 0.003
    assert 0 <= result["position_error_mm"] < 0.3
    assert 0 <= result["timing_error_ms"] < 0.2
    assert result["bad_valves_named"] == result["bad_valves_true"]
    assert result["marked_ejected"] >= 0.995
    assert result["good_lost"] < 0.05
    assert result["manual_counts"] <= 15
    assert "Every target was met." in output
    (report,) = (seedline.directory / "kept").glob("*/reports/*.html")
    document = report.read_text()
    assert all(step.title in document for step in procedures.STEPS)
    assert set(re.findall(r'(?:src|href)="(\w+)', document)) == {"data"}


def test_chute_sensor_measures_valve_delays_without_manual_counts(write_profile):
    delays_ms = [0.0, 1.0, 0.2, 0.9, 0.5, 0.0, 0.7, 1.0, 0.1, 0.0, 0.0, 0.0]
    path = write_profile(chute_sensor=True, delays_ms=delays_ms, response_ms=2)
    calibration = run_calibration(path, "timing", technician=ScriptedTechnician(slow_belt=1))
    valves = load_document(path, BeltProfile).ejector
    assert (list_failed_checks(calibration), calibration.manual_count_total) == ([], 0)
    # At one speed, only the sum of distance and delay is known.
    timing_errors_ms = (
        (valves.distance_mm - 110) / 0.8 - valves.response_ms - np.array(valves.delays_ms) + delays_ms + 2
    )
    assert np.abs(timing_errors_ms[:9]).max() < 0.2


def test_uncalibrated_profile_without_line_io_is_calibrated(write_profile):
    uncalibrated_text = re.sub(r"Belt:\n.*\n.*\n|, distance_mm: 110", "", PROFILE)
    ground_truth = {"mm_per_px": 0.17, "speed_mm_s": 700, "distance_mm": 150, "response_ms": 3, "offset_mm": -2}
    path = write_profile(uncalibrated_text, line_io=False, direction="right", skew_deg=2, stuck=[4], **ground_truth)
    scripted_technician = ScriptedTechnician()
    calibration = run_calibration(path, technician=scripted_technician)
    profile = load_document(path, BeltProfile)
    assert list_failed_checks(calibration) == ["Stuck valves"]
    assert {PromptTopic.START_BELT, PromptTopic.STOP_BELT, PromptTopic.APPROXIMATE_DISTANCE} <= set(
        scripted_technician.prompt_topics
    )
    assert (profile.belt.direction, profile.ejector.out_of_service) == ("right", [4])
    assert profile.belt.skew_deg == pytest.approx(2, abs=0.1)
    assert profile.belt.speed_mm_s == pytest.approx(700, rel=0.005)
    assert (profile.ejector.distance_mm, profile.ejector.offset_mm) == pytest.approx((150, -2), abs=0.3)
    assert profile.ejector.response_ms == pytest.approx(3, abs=0.5)


def test_missing_key_error_names_the_step_that_measures_it(write_profile):
    calibration = run_calibration(write_profile(PROFILE.replace("    mm_per_px: 0.15  # a guess\n", "")), "belt")
    assert "`scale`" in calibration.step_results[0].checks[0].remedy
    assert not calibration.saved


@pytest.mark.parametrize("direction", ["down", "up", "left", "right"])
def test_scale_step_measures_geometry_for_every_belt_direction(write_profile, direction):
    path = write_profile(direction=direction, mm_per_px=0.13, distortion=-0.07, skew_deg=-2.5)
    assert run_calibration(path, "scale").passed
    belt = load_document(path, BeltProfile).belt
    assert belt.mm_per_px == pytest.approx(0.13, rel=0.002)
    assert belt.distortion == pytest.approx(-0.07, abs=0.003)
    assert belt.skew_deg == pytest.approx(-2.5, abs=1)


@pytest.mark.parametrize(
    ("ground_truth", "step", "failure"),
    [
        ({"defocus_px": 2}, "focus", "Edge width"),
        ({"brightness": 0.4}, "focus", "White level"),
        ({"brightness": 1.5}, "light", "Clipped pixels"),
        ({"defocus_px": 8}, "scale", "Corners of the target"),
        ({"skew_deg": 8}, "scale", "Skew"),
    ],
)
def test_failed_step_reports_check_and_leaves_profile_unchanged(write_profile, ground_truth, step, failure):
    calibration = run_calibration(
        write_profile(**ground_truth), step, technician=ScriptedTechnician(after_failure=CONTINUE_CALIBRATION)
    )
    assert failure in list_failed_checks(calibration)
    assert not calibration.diff


def test_service_report_shows_remedy_of_failed_check_and_escapes_text(write_profile):
    path = write_profile(
        PROFILE.replace("# a guess", "# <b>estimate</b>").replace("fps: 60", "fps: 60\n    exposure_ms: 1")
    )
    html = run_calibration(path, "belt").report_path.read_text()
    assert "Failed: Belt." in html
    assert "Set camera.exposure_ms" in html
    assert "&lt;b&gt;estimate" in html


def test_long_exposure_fails_motion_blur_check(write_profile):
    calibration = run_calibration(write_profile(PROFILE.replace("fps: 60", "fps: 60\n    exposure_ms: 1")), "belt")
    assert list_failed_checks(calibration) == ["Motion blur"]


def test_reversed_wiring_is_corrected_and_repaired_valve_returns_to_service(write_profile):
    reversed_wiring = {lane: 11 - lane for lane in range(12)}
    path = write_profile(wired_to=reversed_wiring, dead=[2])
    assert list_failed_checks(run_calibration(path, "valves")) == ["Dead valves"]
    valves = load_document(path, BeltProfile).ejector
    assert (valves.wired_to, valves.out_of_service) == (reversed_wiring, [2])
    path.write_text(path.read_text().replace("dead:\n  - 2", "dead: []").replace("dead:\n    - 2", "dead: []"))
    assert run_calibration(path, "valves").passed
    valves = load_document(path, BeltProfile).ejector
    assert (valves.wired_to, valves.out_of_service) == (reversed_wiring, [])


def test_save_preserves_comments_and_each_rollback_reverts_one_save(write_profile):
    path = write_profile(mm_per_px=0.16)
    path.chmod(0o640)
    texts = [path.read_text()]
    white_paths = []
    for steps in (("light", "scale"), ("light",)):
        assert run_calibration(path, *steps).saved
        white_paths.append(load_document(path, BeltProfile).belt.white_image)
        if len(texts) == 1:  # so that the second calibration captures different images
            path.write_text(path.read_text() + "    brightness: 0.9\n")
        texts.append(path.read_text())
    assert re.findall("#.*", texts[2]) == re.findall("#.*", PROFILE)
    assert "\n\n# The bar was replaced in May.\nejector: {" in texts[2]
    assert white_paths[0] != white_paths[1]
    assert not procedures.roll_back_profile(path, ScriptedTechnician(save=1))
    for text in texts[1::-1]:
        assert procedures.roll_back_profile(path, ScriptedTechnician())
        assert path.read_text() == text
    assert all(white_path.exists() for white_path in white_paths)
    assert path.stat().st_mode & 0o777 == 0o640
    assert [kind for kind, _ in read_events(path)] == ["change"] * 4
    with pytest.raises(InputError, match="no earlier version"):
        procedures.roll_back_profile(path, ScriptedTechnician())


@pytest.mark.parametrize("typo", ["pich", "pitch_mm: ["])
def test_invalid_profile_can_be_rolled_back(write_profile, typo):
    run_calibration(path := write_profile(), "light")
    path.write_text(path.read_text().replace("pitch_mm", typo))
    assert procedures.roll_back_profile(path, ScriptedTechnician())
    assert path.read_text() == PROFILE


def test_misspelt_step_is_not_parsed_as_profile_path(write_profile):
    assert "No such command" in CliRunner().invoke(command.app, ["chek", str(write_profile())]).output


def test_save_preserves_ground_truth_of_simulated_machine(write_profile):
    path = write_profile()
    run_calibration(path, "belt")
    assert load_document(path, BeltProfile).simulation.speed_mm_s == 800


def test_declined_change_is_not_saved(write_profile):
    path = write_profile()
    calibration = run_calibration(path, "light", technician=ScriptedTechnician(save=1))
    assert "+    white_image:" in calibration.diff
    assert path.read_text() == PROFILE
    assert not list(path.parent.rglob("*.png"))


def test_concurrently_edited_profile_is_not_overwritten(write_profile):
    path = write_profile()
    with pytest.raises(InputError, match="changed after it was read"):
        run_calibration(path, "light", technician=ScriptedTechnician(lambda: path.write_text(PROFILE + "# mine\n")))
    assert path.read_text().endswith("# mine\n")


@pytest.mark.parametrize("interruption", [CancelledError, KeyboardInterrupt])
def test_interruption_saves_nothing_and_turns_outputs_off(write_profile, worlds, interruption):
    def raise_interruption():
        if worlds[0].opened_s and worlds[0].outputs.feeder:
            raise interruption

    path = write_profile()
    with pytest.raises(interruption):
        run_calibration(path, "light", "timing", technician=ScriptedTechnician(raise_interruption))
    assert worlds[0].outputs._replace(feed_rate=1.0) == LineOutputs()
    assert not worlds[0].opened_s
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == PROFILE


def test_outputs_are_off_while_prompt_is_open(write_profile, worlds):
    class IdleAssertingTechnician(ScriptedTechnician):
        def request_action(self, prompt):
            assert not (worlds[0].outputs.belt or worlds[0].outputs.feeder or worlds[0].opened_s)

    assert run_calibration(write_profile(), "light", "belt", "valves", technician=IdleAssertingTechnician()).passed


def test_emergency_stop_aborts_calibration_and_stays_latched_until_reset(write_profile, worlds):
    def press_emergency_stop():
        worlds[0].faults.emergency_stop |= worlds[0].outputs.feeder

    path = write_profile()
    with pytest.raises(DeviceError, match="emergency stop"):
        run_calibration(path, "belt", technician=ScriptedTechnician(press_emergency_stop))
    assert not worlds[0].outputs.belt
    for procedure in (lambda: run_calibration(path, "belt"), lambda: procedures.fire_valve(path, 0)):
        with pytest.raises(DeviceError, match="reset"):
            procedure()
    assert clear_latch(path.with_name("machine-records"))
    procedures.fire_valve(path, 0)
    assert read_events(path)[-1] == ("change", "command line: fired valve 0 by hand")


@pytest.mark.parametrize(
    "procedure", [check_drift, lambda *arguments: procedures.run_valve_test(*arguments, requester="test")]
)
def test_emergency_stop_is_latched_when_technician_cancels(write_profile, worlds, procedure):
    class EmergencyStopTechnician(ScriptedTechnician):
        def choose_option(self, *_):
            worlds[0].faults.emergency_stop = True
            raise CancelledError

        request_action = choose_option

    with pytest.raises(DeviceError, match="emergency stop"):
        procedure(path := write_profile(), EmergencyStopTechnician())
    assert clear_latch(path.with_name("machine-records"))


def test_procedures_fail_while_machine_is_locked(write_profile):
    path = write_profile()
    with acquire_process_lock(load_document(path, BeltProfile).lock_name):
        for procedure in (
            check_drift,
            procedures.roll_back_profile,
            lambda *_: run_calibration(path),
            lambda *_: procedures.fire_valve(path, 0),
        ):
            with pytest.raises(DeviceInUseError):
                procedure(path, ScriptedTechnician())


def test_drift_check_detects_changed_brightness_and_valve_distance(write_profile):
    path = write_profile()
    run_calibration(path, "light")
    assert check_drift(path, ScriptedTechnician()).passed
    path.write_text(text := path.read_text() + "simulation: {distance_mm: 110.8, brightness: 0.8}\n")
    assert list_failed_checks(check_drift(path, ScriptedTechnician())) == [
        "Light, against the reference",
        "Air is late by",
    ]
    assert path.read_text() == text


def test_line_scan_timing_is_calibrated_at_one_speed(write_profile):
    text = PROFILE.replace("along_px: 260", "along_px: 89\n    line_scan: true")
    path = write_profile(text, distance_mm=114, offset_mm=-3)
    assert run_calibration(path, "timing", "mixture").passed
    valves = load_document(path, BeltProfile).ejector
    assert (valves.distance_mm, valves.offset_mm) == pytest.approx((114, -3), abs=0.3)
    with pytest.raises(InputError, match="needs an area camera"):
        run_calibration(path, "scale")


def test_target_pdf_has_exact_square_size(write_profile):
    path = write_profile()
    target = CharucoTarget.from_valve_settings(BeltProfileEditor(path).profile.ejector)
    document = procedures.render_target_pdf(path)
    operators = zlib.decompress(re.search(rb"stream\n(.*)\nendstream", document, re.DOTALL)[1]).decode().splitlines()
    assert float(operators[0].split()[0]) == pytest.approx(72 / 25.4)
    boxes = np.array([line.split()[:4] for line in operators if line.endswith(" re")], float)[:-3]
    assert (boxes[:, 0] + boxes[:, 2]).max() - boxes[:, 0].min() == pytest.approx(target.length_mm)
    assert boxes[:, 2] @ boxes[:, 3] == pytest.approx(np.sum(target.render_cells() == 0) * (target.square_mm / 8) ** 2)


def test_terminal_prompt_repeats_after_invalid_input(write_profile):
    path = write_profile(mm_per_px=0.16)
    invocation = CliRunner().invoke(command.app, ["scale", str(path)], input="\nabout a foot\n\n1\n")
    output = invocation.output
    assert invocation.exit_code == 0, output
    assert "Type a number from" in output
    assert re.search(r"\+ +mm_per_px: 0\.1[56]\d* +# a guess", output)


def test_every_step_has_a_command():
    assert [step.name for step in procedures.STEPS] == list(command._STEP_SUMMARIES)  # noqa: SLF001


def test_invalid_recipe_is_rejected_before_first_prompt(write_profile, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(f"model: {RECIPE.model}\naccept: [rice]\n")
    with pytest.raises(InputError, match="no class 'rice'"):
        procedures.calibrate_belt(
            write_profile(), recipe, scripted_technician := ScriptedTechnician(), render_report=render_service_report
        )
    assert not scripted_technician.prompt_topics


def test_self_test_faults_span_documented_ranges():
    ground_truths = [
        self_test.generate_faulty_profile(seed, chute_sensor=True, spread_ms=1)["simulation"] for seed in range(200)
    ]
    for key, minimum, maximum in (("mm_per_px", 0.12, 0.18), ("skew_deg", -3, 3), ("response_ms", 0.5, 5)):
        assert np.percentile([ground_truth[key] for ground_truth in ground_truths], (0, 100)) == pytest.approx(
            (minimum, maximum), abs=(maximum - minimum) / 20
        )
    assert all(np.ptp(ground_truth["delays_ms"]) == pytest.approx(1) for ground_truth in ground_truths)
