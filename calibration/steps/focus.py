"""The `focus` step: sharpness and exposure, measured on the printed target."""

from typing import NamedTuple

import cv2
import numpy as np

from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import build_image_figure
from seedline.calibration.steps.scale import request_target
from seedline.calibration.technician import PromptTopic, StepOutput, TechnicianPrompt, ToleranceCheck
from seedline.models.arrays import Array, ImageArray

_MAX_EDGE_WIDTH_PX = 3.0
_TARGET_WHITE_RANGE = (160, 245)
_CARD_WHITE_RANGE = (140, 252)  # wider, because the white card is a different paper from the target
_MAX_CLIPPED_FRACTION = 0.005
_STABLE_DURATION_S = 4.0
_TIMEOUT_S = 120.0
_REFRESH_INTERVAL_S = 0.25


class FocusScore(NamedTuple):
    """The sharpness and exposure of one image."""

    edge_width_px: float  # of a black-to-white edge, in the least sharp third of the image
    white_level: float
    clipped_fraction: float


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Show a live score while the technician adjusts the lens, and check the final image."""
    request_target(machine)
    text = (
        f"A live score follows. Turn the focus ring until edges are narrowest, and the aperture until white is "
        f"{_TARGET_WHITE_RANGE[0]} to {_TARGET_WHITE_RANGE[1]}. "
        f"It ends when the image has been stable for {_STABLE_DURATION_S:g} s."
    )
    machine.technician.request_action(TechnicianPrompt(PromptTopic.ADJUST_LENS, text))
    started_s = machine.clock.get_time_s()
    changed_s = started_s
    image = machine.capture_images(1)[0]
    score = compute_focus_score(image)
    stable_score = score
    best_score = score
    while machine.clock.get_time_s() < min(changed_s + _STABLE_DURATION_S, started_s + _TIMEOUT_S):
        machine.wait_and_poll(_REFRESH_INTERVAL_S)
        score = compute_focus_score(image := machine.capture_images(1)[0])
        best_score = min(best_score, score)
        if (
            abs(score.edge_width_px / stable_score.edge_width_px - 1) > 0.08
            or abs(score.white_level - stable_score.white_level) > 6
        ):
            stable_score = score
            changed_s = machine.clock.get_time_s()
        status = (
            f"Edges {score.edge_width_px:.1f} px (best {best_score.edge_width_px:.1f}), "
            f"white {score.white_level:.0f}, clipped {score.clipped_fraction:.1%}"
        )
        machine.technician.show_message(status, build_image_figure(image), live=True)
    sharpness_check = ToleranceCheck(
        "Edge width",
        f"{score.edge_width_px:.1f} px",
        f"at most {_MAX_EDGE_WIDTH_PX:g} px",
        score.edge_width_px <= _MAX_EDGE_WIDTH_PX,
        "The image is blurred. Focus on the target, close the aperture a little, or clean the lens.",
    )
    return [sharpness_check, *check_exposure(image, _TARGET_WHITE_RANGE)], [build_image_figure(image)]


def check_exposure(image: ImageArray, white_range: tuple[int, int] = _CARD_WHITE_RANGE) -> list[ToleranceCheck]:
    """Check the white level and the clipping of an `image` that contains white paper."""
    _, white_level, clipped_fraction = compute_focus_score(image)
    min_level, max_level = white_range
    adjustment = "the aperture, or change the lamps, camera.gain or camera.exposure_ms."
    return [
        ToleranceCheck(
            "White level",
            f"{white_level:.0f}",
            f"{min_level} to {max_level}",
            min_level <= white_level <= max_level,
            f"The image is too dark. Open {adjustment}"
            if white_level < min_level
            else f"The image is too bright. Close {adjustment}",
        ),
        ToleranceCheck(
            "Clipped pixels",
            f"{clipped_fraction:.1%}",
            f"at most {_MAX_CLIPPED_FRACTION:.1%}",
            clipped_fraction <= _MAX_CLIPPED_FRACTION,
            "Pale seeds would lose their colour. Use less light, or redirect any lamp that causes glare.",
        ),
    ]


def compute_focus_score(image: ImageArray) -> FocusScore:
    """Measure the edge width, the white level and the fraction of clipped pixels in `image`."""
    grey = image.mean(axis=2, dtype=np.float32)
    brightest = image.max(axis=2)
    edge_width_px = max(map(_measure_edge_width_px, np.array_split(grey, 3, axis=1)))
    return FocusScore(edge_width_px, float(np.percentile(brightest, 99)), float(np.mean(brightest >= 254)))


def _measure_edge_width_px(grey: Array) -> float:
    """Return the black-to-white contrast divided by the steepest gradients. An ideal edge gives about 2."""
    gradients = np.hypot(cv2.Sobel(grey, cv2.CV_32F, 1, 0), cv2.Sobel(grey, cv2.CV_32F, 0, 1)) / 8
    black_level, white_level = np.percentile(grey, (5, 95))
    # The minimum contrast keeps an image with only noise from scoring as perfectly sharp.
    return float(max(white_level - black_level, 60) / max(np.percentile(gradients, 98), 0.5))
