"""The `scale` step: scale, lens distortion and skew, measured on the printed target."""

import cmath
import math
from typing import NamedTuple

import numpy as np

from seedline.calibration.charuco_target import CharucoTarget
from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import build_image_figure
from seedline.calibration.technician import PromptTopic, StepError, StepOutput, TechnicianPrompt, ToleranceCheck
from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.settings.belt import MAX_DISTORTION
from seedline.models.arrays import Array

_MAX_SKEW_DEG = 5.0
_MIN_CORNER_COUNT = 12
_MIN_COVERAGE = 0.55
_MAX_RMS_RESIDUAL_PX = 0.5
_PLACEMENT_ERROR_DEG = 1.0  # the largest misalignment of a target that is placed by hand
_MAX_PRINT_SCALE_ERROR = 0.1


class LensFit(NamedTuple):
    """A lens model fitted to the target's corners."""

    distortion: float
    px_per_mm: complex  # its argument is the target's rotation in the image
    residuals_px: Array


def request_target(machine: CalibrationMachine) -> None:
    """Ask the technician to place the printed target under the camera."""
    machine.request_scene(
        PromptTopic.PLACE_TARGET,
        "Place the printed target flat on the belt, parallel to the belt's edge, so that its pattern fills the image. "
        "`seedline calibrate target` writes it as a PDF.",
    )


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Fit the lens model to the target, and set the scale, distortion and skew if every check passes."""
    target = CharucoTarget.from_valve_settings(machine.profile.ejector)
    request_target(machine)
    image = machine.capture_mean_image()
    image_points, board_points = target.detect_corners(image)
    if len(image_points) < _MIN_CORNER_COUNT:
        machine.technician.show_message("This is what the camera sees.", build_image_figure(image))
        raise StepError(
            "Corners of the target",
            str(len(image_points)),
            f"at least {_MIN_CORNER_COUNT}",
            f"Check the focus, that the image is not mirrored, and that the squares are {target.square_mm} mm.",
        )
    question = (
        f"Printers can scale the page. How long is the target's {target.length_mm} mm line, to a tenth of a millimetre?"
    )
    bounds = (round(target.length_mm * (1 + side * _MAX_PRINT_SCALE_ERROR)) for side in (-1, 1))
    prompt = TechnicianPrompt(PromptTopic.TARGET_LENGTH, question, suggestion=target.length_mm)
    board_points = board_points * machine.technician.ask_number(prompt, *bounds, is_integer=False) / target.length_mm

    residuals = np.abs(fit_lens(image.shape, image_points, board_points).residuals_px)
    inliers = residuals <= max(4 * np.median(residuals), _MAX_RMS_RESIDUAL_PX / 2)  # dirt can displace a corner
    image_points = image_points[inliers]
    fit = fit_lens(image.shape, image_points, board_points[inliers])
    mm_per_px = 1 / abs(fit.px_per_mm)
    rms_residual_px = float(np.sqrt(np.mean(np.abs(fit.residuals_px) ** 2)))
    skew_deg = (math.degrees(cmath.phase(fit.px_per_mm)) + 45) % 90 - 45
    coverage = float(min(np.ptp(image_points.real) / image.shape[1], np.ptp(image_points.imag) / image.shape[0]))
    checks = [
        ToleranceCheck(
            "Picture covered",
            f"{coverage:.0%} each way, by {len(image_points)} corners",
            f"at least {_MIN_COVERAGE:.0%}",
            coverage >= _MIN_COVERAGE,
            "The lens cannot be measured where there is no pattern. Move the target to the middle.",
        ),
        ToleranceCheck(
            "Scale",
            f"{mm_per_px:.5g} mm a pixel, fitting to {rms_residual_px:.2f} px",
            f"fits to {_MAX_RMS_RESIDUAL_PX:g} px",
            rms_residual_px <= _MAX_RMS_RESIDUAL_PX,
            "The target is not flat, or the camera does not look straight down.",
        ),
        ToleranceCheck(
            "Distortion at the corners",
            f"{fit.distortion:+.1%}",
            f"within {MAX_DISTORTION:.0%}",
            abs(fit.distortion) < MAX_DISTORTION,
            "The lens is too wide to correct. Use a longer one, from further away.",
        ),
        check_skew(skew_deg),
    ]
    if all(check.passed for check in checks):
        belt = machine.profile.belt
        if belt.skew_deg and abs(belt.skew_deg - skew_deg) < _PLACEMENT_ERROR_DEG:
            skew_deg = belt.skew_deg  # the `belt` step measured this more precisely
        machine.editor.set_values(
            "belt",
            mm_per_px=float(f"{mm_per_px:.5g}"),
            distortion=round(fit.distortion, 4),
            skew_deg=round(skew_deg, 2),
        )
    undistorted = CameraGeometry(image.shape, "down", 1, fit.distortion).undistort_points(image_points)
    return checks, [build_image_figure(image, list(zip(image_points, undistorted, strict=True)))]


def check_skew(skew_deg: float) -> ToleranceCheck:
    """Check the angle between the image's axes and the belt."""
    return ToleranceCheck(
        "Skew",
        f"{skew_deg:+.2f}°",
        f"within {_MAX_SKEW_DEG:g}°",
        abs(skew_deg) <= _MAX_SKEW_DEG,
        "Rotate the camera until it is aligned with the belt.",
    )


def fit_lens(shape: tuple[int, ...], image_points: Array, board_points: Array) -> LensFit:
    """Fit distortion, scale and rotation to corresponding complex points, in an image of `shape`.

    For a given distortion, scale and rotation are one complex least-squares slope, so only the distortion needs a grid
    search.
    """
    board_points = board_points - board_points.mean()

    def fit_similarity(distortion: float) -> LensFit:
        undistorted = CameraGeometry(shape, "down", 1, distortion).undistort_points(image_points)
        slope = complex(np.vdot(board_points, undistorted) / np.vdot(board_points, board_points))
        return LensFit(distortion, slope, undistorted - undistorted.mean() - slope * board_points)

    best_fit = fit_similarity(0.0)
    for search_radius in (MAX_DISTORTION, MAX_DISTORTION / 10, MAX_DISTORTION / 100):
        candidates = np.clip(
            best_fit.distortion + np.linspace(-search_radius, search_radius, 21), -MAX_DISTORTION, MAX_DISTORTION
        )
        best_fit = min(
            map(fit_similarity, candidates.tolist()),
            key=lambda fit: float(np.linalg.norm(fit.residuals_px / fit.px_per_mm)),
        )
    return best_fit
