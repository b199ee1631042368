"""The line that the belt benchmarks use: 1440x720 frames at 100 a second, and 33 valves.

Its dimensions are given for 0.09 mm a pixel. At another scale, every length and speed changes in proportion, so that
seeds of any size fill the frames alike.
"""

from dataclasses import dataclass
from pathlib import Path

import yaml

from seedline.edge.belt.pipeline.geometry import CameraGeometry

FPS = 100
_ACROSS_PX = 1440
_ALONG_PX = 720
_VALVE_COUNT = 33
_REFERENCE_MM_PER_PX = 0.09
_REFERENCE_PITCH_MM = 4
_REFERENCE_DISTANCE_MM = 160
_NOMINAL_SPEED_ERROR = 0.03  # of the profile, which the sorter has to correct


@dataclass(frozen=True, slots=True)
class BenchmarkLine:
    """A belt with `seeds_per_s`, and a speed of `reference_speed_mm_s` at the reference scale."""

    seeds_per_s: int
    reference_speed_mm_s: float
    mm_per_px: float = _REFERENCE_MM_PER_PX

    @property
    def geometry(self) -> CameraGeometry:
        """The camera's frame shape, direction and scale."""
        return CameraGeometry((_ALONG_PX, _ACROSS_PX, 3), "down", self.mm_per_px)

    @property
    def speed_mm_s(self) -> float:
        """The true speed of the belt."""
        return self._scale_length(self.reference_speed_mm_s)

    def write_profile(self, path: Path, **section_overrides: dict[str, object]) -> Path:
        """Write a profile that simulates this line to `path`, with `section_overrides` merged into its sections."""
        sections: dict[str, dict[str, object]] = {
            "camera": {"fps": FPS},
            "belt": {"mm_per_px": self.mm_per_px, "speed_mm_s": self.speed_mm_s * (1 + _NOMINAL_SPEED_ERROR)},
            "ejector": {
                "driver": "simulated",
                "valves": _VALVE_COUNT,
                "pitch_mm": self._scale_length(_REFERENCE_PITCH_MM),
                "distance_mm": self._scale_length(_REFERENCE_DISTANCE_MM),
            },
        }
        if "camera" not in section_overrides:
            sections["camera"] |= {"driver": "simulated", "across_px": _ACROSS_PX, "along_px": _ALONG_PX}
            sections["simulation"] = {"seeds_per_s": self.seeds_per_s, "speed_mm_s": self.speed_mm_s}
        for name, overrides in section_overrides.items():
            sections[name] |= overrides
        path.write_text(yaml.safe_dump(sections), "utf-8")
        return path

    def _scale_length(self, reference_mm: float) -> float:
        return reference_mm * self.mm_per_px / _REFERENCE_MM_PER_PX


def build_standard_line(crop_mm_per_px: float | None) -> BenchmarkLine:
    """Return the line with 1,000 seeds a second, at the scale of a model's crops."""
    return BenchmarkLine(1000, 2000, crop_mm_per_px or _REFERENCE_MM_PER_PX)


def build_dense_line(crop_mm_per_px: float | None) -> BenchmarkLine:
    """Return the line with 3,000 seeds a second, at the scale of a model's crops."""
    return BenchmarkLine(3000, 3000, crop_mm_per_px or _REFERENCE_MM_PER_PX)
