"""Calibration of the speckle sensor on a simulated tray."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from speckle_harness import SpeckleHarness, create_pockets

from seedline.calibration.procedures import roll_back_profile
from seedline.calibration.speckle_procedure import calibrate_speckle
from seedline.calibration.steps import speckle as speckle_step
from seedline.calibration.technician import ToleranceCheck, UnattendedTechnician
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.settings.yaml_loader import load_document
from seedline.tools.reports.service_report import render_service_report

CORNERS = ["top-left", "top-right", "bottom-left", "bottom-right"]


@given(st.integers(1, 5), st.integers(1, 5))
def test_calibration_pockets_identify_pocket_order_uniquely(rows, columns):
    assume((rows, columns) != (2, 2))
    orders = {}
    for first in CORNERS:
        for snake in (True, False):
            camera = {"driver": "simulated", "fps": 30}
            settings = SpeckleSettings(at=1, camera=camera, rows=rows, columns=columns, first=first, snake=snake)
            centres = settings.compute_pocket_centres((90, 120))
            assert [settings.find_pocket_index(x, y, (90, 120)) for x, y in centres] == list(range(rows * columns))
            pattern = frozenset(centres[pocket] for pocket in speckle_step.select_test_pockets(settings))
            assert orders.setdefault(pattern, centres) == centres


def run_calibration(harness, seed_counts=(1, 1, 0, 1, 0, 0), on_midway=lambda: None):
    """Return the measured profile values, and the remedy of each failed check by its name."""
    harness.window.contents = create_pockets(seed_counts)
    measurement = speckle_step.capture_speckle(harness.settings, harness.camera, harness.clock)
    capture = harness.run_measurement(measurement, on_midway)
    checks: list[ToleranceCheck] = speckle_step.evaluate_capture(harness.settings, capture)[0]
    remedies = {check.name: check.remedy for check in checks if not check.passed}
    return speckle_step.compute_profile_values(capture.measurement), remedies


def test_calibration_recovers_simulated_noise_floor_and_tray_level():
    profile_values, failed = run_calibration(SpeckleHarness())
    assert not failed
    assert profile_values == pytest.approx({"noise_floor": 0.78, "tray_level": 12}, rel=0.08)


@pytest.mark.parametrize(
    ("camera", "check_name", "expected_remedy"),
    [({"speckle_px": 1.5}, "Speckle size", "f-number"), ({"exposure_ms": 5}, "Seeds' brightness", "by about 2")],
)
def test_calibration_reports_remedy_for_failed_check(camera, check_name, expected_remedy):
    assert expected_remedy in run_calibration(SpeckleHarness(camera=camera))[1][check_name]


def test_calibration_fails_on_off_centre_beam():
    harness = SpeckleHarness()
    render_frame = harness.camera.renderer.render_frame
    harness.camera.renderer.render_frame = lambda *arguments: (
        (render_frame(*arguments) * np.linspace(1.2, 0.6, 136)[:, None] ** 2).clip(0, 255).astype(np.uint8)
    )
    assert "Darkest pocket" in run_calibration(harness)[1]


def test_calibration_fails_on_wrong_pocket_order_and_on_impact():
    assert list(run_calibration(SpeckleHarness(), (0, 1, 1, 0, 0, 1))[1]) == ["Pockets with a seed"]
    harness = SpeckleHarness()
    assert list(run_calibration(harness, on_midway=harness.inject_impact)[1]) == ["Steadiness"]


PROFILE = """\
carrier: {driver: simulated, gate_at: 9}
speckle:
  at: 2  # by the feeder
  camera: {driver: simulated, fps: 30, speckle_px: %s}
  rows: 2
  columns: 3
"""


def test_calibration_preserves_comments_and_can_be_rolled_back(tmp_path):
    (profile_path := tmp_path / "tray.yaml").write_text(PROFILE % 3)
    result = calibrate_speckle(profile_path, UnattendedTechnician(), render_report=render_service_report)
    assert result.passed and result.saved
    assert load_document(profile_path, TrayProfile).speckle.tray_level == pytest.approx(12, rel=0.08)
    assert "# by the feeder" in profile_path.read_text()
    assert "Speckle size" in result.report_path.read_text()
    assert roll_back_profile(profile_path, UnattendedTechnician())
    assert profile_path.read_text() == PROFILE % 3


def test_calibration_failure_leaves_profile_unchanged(tmp_path):
    (profile_path := tmp_path / "tray.yaml").write_text(PROFILE % 1.2)
    assert not calibrate_speckle(profile_path, UnattendedTechnician(), render_report=render_service_report).passed
    assert profile_path.read_text() == PROFILE % 1.2
