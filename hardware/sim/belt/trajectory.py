"""The motion of a seed relative to the simulated belt: lateral drift and random walks of its velocity."""

import math
from dataclasses import dataclass

import numpy as np

from seedline.hardware.cameras.base import Image

WALK_REFERENCE_MM = 100.0  # the belt travel after which a random walk has its configured standard deviation
_STEP_MM = 4.0  # of belt travel, between the samples of a trajectory
_MIN_SPEED_FACTOR = 0.5  # a seed never stops or reverses, so it crosses the valve bar exactly once


@dataclass(frozen=True, slots=True, eq=False)
class SeedTrajectory:
    """A seed's position as a piecewise linear function of the belt's travel since the seed entered the view."""

    travel_mm: Image
    lateral_offset_mm: Image  # from the position at which it entered
    along_mm: Image  # from the upstream edge of the view; strictly ascending


@dataclass(frozen=True, slots=True)
class SeedMotionModel:
    """The distribution of the seeds' trajectories. Every parameter except `length_mm` is a standard deviation."""

    lateral_speed: float  # at the upstream edge of the view, as a fraction of the belt's speed
    lateral_walk_mm: float  # of the displacement after `WALK_REFERENCE_MM`
    longitudinal_walk_mm: float
    length_mm: float  # the distance that every trajectory covers
    rng: np.random.Generator

    def sample_trajectory(self, speed_factor: float, min_offset_mm: float, max_offset_mm: float) -> SeedTrajectory:
        """Return a trajectory that starts at `speed_factor`, between side guides at the two lateral offsets."""
        step_count = math.ceil(self.length_mm / _MIN_SPEED_FACTOR / _STEP_MM) + 1
        lateral_speeds = self.rng.normal(0, self.lateral_speed) + self._sample_walk(self.lateral_walk_mm, step_count)
        speed_factors = speed_factor + self._sample_walk(self.longitudinal_walk_mm, step_count)
        return SeedTrajectory(
            travel_mm=_STEP_MM * np.arange(step_count + 1),
            lateral_offset_mm=_integrate_speeds(lateral_speeds).clip(min_offset_mm, max_offset_mm),
            along_mm=_integrate_speeds(np.maximum(speed_factors, _MIN_SPEED_FACTOR)),
        )

    def _sample_walk(self, displacement_mm: float, step_count: int) -> Image:
        """Return a random walk of the speed whose integral has the standard deviation `displacement_mm`."""
        # The integral of a random walk with diffusion q has the variance q * distance**3 / 3.
        diffusion = 3 * displacement_mm**2 / WALK_REFERENCE_MM**3
        increments = self.rng.normal(0, math.sqrt(diffusion * _STEP_MM), step_count)
        return np.asarray(np.cumsum(increments) - increments / 2)  # the mean speed during each step


def _integrate_speeds(speed_factors: Image) -> Image:
    return np.concatenate([[0.0], np.cumsum(speed_factors) * _STEP_MM])
