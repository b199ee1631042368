"""Simulated maize kernels as training files: one trace and one infrared image per kernel."""

from pathlib import Path

import numpy as np

from seedline.hardware.sim.tray import maize_model
from seedline.models.heat_damage.infrared_patch import write_infrared_image
from seedline.models.heat_damage.trace import SIMULATED_MARKER, Trace
from seedline.models.heat_damage.trace_io import write_trace


def write_maize_kernels(output_directory: Path, count_per_grade: int, rng: np.random.Generator) -> str:
    """Write `count_per_grade` sound kernels and as many of each damage grade, and return a summary."""
    for grade in range(maize_model.DAMAGE_GRADE_COUNT + 1):
        class_directory = output_directory / (f"damaged/grade-{grade}" if grade else "sound")
        class_directory.mkdir(parents=True)
        for index in range(count_per_grade):
            kernel = maize_model.SimulatedMaizeKernel.from_grade(int(rng.integers(1 << 62)), grade)
            volts = maize_model.simulate_averaged_trace(kernel, rng)
            write_trace(
                class_directory / f"{index}.csv",
                Trace(volts, maize_model.SAMPLE_RATE_HZ, maize_model.START_S, simulated=True),
            )
            write_infrared_image(
                class_directory / f"{index}.png", maize_model.render_infrared_image([kernel], 16, rng), SIMULATED_MARKER
            )
    return (
        f"Drew {count_per_grade} sound kernels, "
        f"and {count_per_grade} of each of {maize_model.DAMAGE_GRADE_COUNT} grades of heat damage."
    )
