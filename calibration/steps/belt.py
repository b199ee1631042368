"""The `belt` step: the belt's speed and direction, the camera's skew relative to it, and motion blur."""

import cmath
import math

from seedline.calibration.estimation.belt_motion import measure_belt_motion
from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import build_image_figure
from seedline.calibration.steps.scale import check_skew
from seedline.calibration.technician import StepOutput, ToleranceCheck
from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.settings.belt import Direction

_UNIT_VECTORS: dict[Direction, complex] = {"right": 1, "down": 1j, "left": -1, "up": -1j}
_MAX_RELATIVE_SPEED_STD = 0.02
_MAX_BLUR_MM = 0.3
_MAX_TRAVEL_FRACTION = 0.5  # of the image's length, between two frames
_PLOTTED_DISPLACEMENT_COUNT = 25


def classify_direction(velocity: complex) -> tuple[Direction, float]:
    """Return the image direction nearest to `velocity`, and the skew from it in degrees."""
    direction = max(_UNIT_VECTORS, key=lambda name: (velocity / _UNIT_VECTORS[name]).real)
    return direction, math.degrees(cmath.phase(velocity / _UNIT_VECTORS[direction]))


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Measure the belt's velocity, and set its direction, speed, skew and encoder scale in the profile."""
    machine.editor.require_keys("mm_per_px")
    motion = measure_belt_motion(machine)
    profile = machine.profile
    speed_mm_s = abs(motion.velocity_mm_s)
    (direction, skew_deg) = classify_direction(motion.velocity_mm_s)
    length_mm = CameraGeometry(motion.image.shape, direction, profile.belt.mm_per_px).length_mm
    travel_fraction = speed_mm_s / profile.camera.fps / length_mm
    checks = [
        ToleranceCheck(
            "Speed",
            f"{speed_mm_s:.0f} mm/s, running {direction}; seeds differ by {motion.relative_speed_std:.1%}",
            f"differ by at most {_MAX_RELATIVE_SPEED_STD:.0%}",
            motion.relative_speed_std <= _MAX_RELATIVE_SPEED_STD,
            "Seeds roll or slide, or the belt is unsteady. Feed further upstream, and check the belt's tension.",
        ),
        check_skew(skew_deg),
    ]
    if all(check.passed for check in checks):
        machine.editor.set_values(
            "belt", direction=direction, speed_mm_s=round(speed_mm_s, 1), skew_deg=round(skew_deg, 2)
        )
        if profile.io and (encoder := profile.io.encoder) and motion.encoder_mm_s:
            mm_per_count = float(f"{encoder.mm_per_count * speed_mm_s / motion.encoder_mm_s:.4g}")
            machine.editor.set_values("io", encoder={"address": encoder.address, "mm_per_count": mm_per_count})
    checks.append(
        ToleranceCheck(
            "Travel between frames",
            f"{travel_fraction:.0%} of the image",
            f"at most {_MAX_TRAVEL_FRACTION:.0%}",
            travel_fraction <= _MAX_TRAVEL_FRACTION,
            "A seed's speed can be measured only if it appears in two frames. "
            f"Set camera.fps to {math.ceil(speed_mm_s / length_mm / _MAX_TRAVEL_FRACTION)}, or slow the belt.",
        )
    )
    exposure_ms: float | None = getattr(profile.camera, "exposure_ms", None)
    blur_mm = math.inf if exposure_ms is None else speed_mm_s * exposure_ms / 1e3
    checks.append(
        ToleranceCheck(
            "Motion blur",
            "the exposure is not fixed" if exposure_ms is None else f"{blur_mm:.2f} mm",
            f"at most {_MAX_BLUR_MM:g} mm",
            blur_mm <= _MAX_BLUR_MM,
            f"Set camera.exposure_ms to {1e3 * _MAX_BLUR_MM / speed_mm_s:.2g} or less, and add light to match.",
        )
    )
    return checks, [build_image_figure(motion.image, motion.displacements[:_PLOTTED_DISPLACEMENT_COUNT])]
