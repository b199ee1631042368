"""The `light` step: the dark, white and empty-belt reference images.

The pipeline uses the first two for flat-field correction and colour balance.
"""

import cv2
import numpy as np

from seedline.calibration.machine_control import CalibrationMachine, compute_mean_image
from seedline.calibration.plots import CalibrationPlot, build_image_figure
from seedline.calibration.steps.focus import check_exposure
from seedline.calibration.technician import PromptTopic, StepOutput, ToleranceCheck

_MAX_BLACK_LEVEL = 30
_MIN_UNIFORMITY = 0.5
_MIN_CHANNEL_RATIO = 0.5
_MAX_MARKED_FRACTION = 0.005
_MARK_THRESHOLD = 30  # grey levels from the mean image of the belt
_CHANNEL_COLOURS = ("#2563eb", "#1f7a5a", "#dc2626")


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Capture and check the three reference images, and add them to the profile if every check passes."""
    machine.request_scene(PromptTopic.COVER_LENS, "Cap the lens, and leave the lamps on.")
    dark_image = machine.capture_mean_image()
    machine.request_scene(
        PromptTopic.PLACE_WHITE_CARD, "Uncap the lens. Place matt white card on the belt, so that it fills the image."
    )
    white_image = machine.capture_mean_image()
    frames = machine.get_empty_belt_images()
    empty_image = compute_mean_image(frames)

    black_level = float(np.percentile(dark_image, 99))
    illumination = (
        cv2.blur(white_image.astype(np.float32) - np.median(dark_image), (15, 15)).reshape(white_image.shape).clip(1)
    )
    uniformity = float(illumination.mean(axis=2).min() / illumination.mean(axis=2).max())
    channel_means = illumination.mean(axis=(0, 1))
    marked_fraction = max(float(np.mean(cv2.absdiff(frame, empty_image) > _MARK_THRESHOLD)) for frame in frames)
    checks = [
        ToleranceCheck(
            "Black level",
            f"{black_level:.0f}",
            f"at most {_MAX_BLACK_LEVEL}",
            black_level <= _MAX_BLACK_LEVEL,
            "Light gets past the cap, or the camera's gain is too high.",
        ),
        *check_exposure(white_image),
        ToleranceCheck(
            "Darkest part of the card",
            f"{uniformity:.0%} of the brightest",
            f"at least {_MIN_UNIFORMITY:.0%}",
            uniformity >= _MIN_UNIFORMITY,
            "The card does not fill the image, or a lamp is out or badly aimed.",
        ),
        ToleranceCheck(
            "Colour of the light (blue : green : red)",
            " : ".join(f"{level / channel_means.max():.2f}" for level in channel_means)
            if len(channel_means) == 3
            else "grey camera",
            f"each at least {_MIN_CHANNEL_RATIO:.2f}",
            bool(channel_means.min() >= _MIN_CHANNEL_RATIO * channel_means.max()),
            "The colour cast makes the weakest channel noisy. Set camera.white_balance, or use white lamps.",
        ),
        ToleranceCheck(
            "Marks on the moving belt",
            f"{marked_fraction:.1%} of the image",
            f"at most {_MAX_MARKED_FRACTION:.1%}",
            marked_fraction <= _MAX_MARKED_FRACTION,
            "Marks would be detected as seeds. Clean the belt, and check that the lamps do not flicker.",
        ),
    ]
    if all(check.passed for check in checks):
        for key, image in (("dark_image", dark_image), ("white_image", white_image), ("empty_image", empty_image)):
            machine.editor.set_reference_image(key, image)

    levels = illumination.mean(axis=0)
    columns = np.linspace(0, len(levels) - 1, 80).astype(int)
    plot = CalibrationPlot(
        "White card, minus the black level", "Column of the image", "Level", columns, np.array([0, 255])
    )
    for channel, line_colour in zip(levels[columns].T, _CHANNEL_COLOURS, strict=False):
        plot.add_line(columns, channel, line_colour)
    return checks, [plot.render_figure(), build_image_figure(empty_image)]
