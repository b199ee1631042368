"""A simulated dish of cabbage-like seeds that germinate over days. Positions are in millimetres from its centre."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

DISH_RADIUS_MM = 45.0
_SOWING_RADIUS_MM = 39.0
_WALL_RADIUS_MM = 42.5
_MIN_SEED_DISTANCE_MM = 3.2  # between centres, at which two seeds nearly touch
_ROOT_STEP_MM = 0.25  # between the points of a root's path
_INITIAL_ROOT_MM = 1.0  # a radicle is this long when it emerges, so that no image is ambiguous
_MAX_ROOT_MM = 40.0


@dataclass(frozen=True, slots=True)
class SimulatedDishSeed:
    """One seed's shape and colour, and when and where its root grows."""

    centre_mm: FloatArray
    half_axes_mm: FloatArray
    heading_rad: float  # of its long axis, along which the radicle emerges
    bgr: FloatArray
    emergence_h: float  # infinite for a dead seed
    growth_mm_h: float
    root_path_mm: FloatArray  # the points of the fully grown root

    def get_root_points_mm(self, hours: float) -> FloatArray:
        """Return the points of the root at `hours` after sowing. There are none before the radicle emerges."""
        if hours < self.emergence_h:
            return self.root_path_mm[:0]
        length_mm = _INITIAL_ROOT_MM + (hours - self.emergence_h) * self.growth_mm_h
        return self.root_path_mm[: round(length_mm / _ROOT_STEP_MM) + 1]


@dataclass(frozen=True, slots=True)
class SimulatedDish:
    """A dish of seeds on filter paper."""

    seeds: tuple[SimulatedDishSeed, ...]  # in the order of sowing
    paper_bgr: FloatArray
    texture_random_seed: int  # fixes the paper's texture, which rotates with the dish


def generate_dish(
    rng: np.random.Generator, seed_count: int = 50, viability: float = 0.85, column_count: int | None = None
) -> SimulatedDish:
    """Return a dish of scattered seeds, or with `column_count`, of seeds in rows from the top left."""
    if column_count is None:
        centres = _sample_scattered_centres(rng, seed_count)
    else:
        centres = _sample_grid_centres(rng, seed_count, column_count)
    half_axes = np.array([1.25, 0.95]) * rng.normal(1, 0.07, (seed_count, 2))
    headings = rng.uniform(0, 2 * np.pi, seed_count)
    colours = np.array([42, 58, 96]) * rng.uniform(0.6, 1.35, (seed_count, 1)) * rng.normal(1, 0.06, (seed_count, 3))
    emergence_h = np.where(rng.random(seed_count) < viability, rng.lognormal(np.log(34), 0.35, seed_count), np.inf)
    growth_rates = rng.uniform(0.2, 0.55, seed_count)
    root_paths = _simulate_root_paths(rng, centres, half_axes[:, 0], headings)
    paper_bgr = np.array([168, 172, 170]) * rng.uniform(0.85, 1.08) * rng.normal(1, 0.03, 3)
    seeds = tuple(
        SimulatedDishSeed(
            centre_mm=centres[index],
            half_axes_mm=half_axes[index],
            heading_rad=headings[index],
            bgr=colours[index],
            emergence_h=emergence_h[index],
            growth_mm_h=growth_rates[index],
            root_path_mm=root_paths[index],
        )
        for index in range(seed_count)
    )
    return SimulatedDish(seeds, paper_bgr, texture_random_seed=int(rng.integers(2**31)))


def _sample_scattered_centres(rng: np.random.Generator, seed_count: int) -> FloatArray:
    centres = np.empty((0, 2))
    for candidate in rng.uniform(-_SOWING_RADIUS_MM, _SOWING_RADIUS_MM, (40 * seed_count, 2)):
        if (
            len(centres) < seed_count
            and np.hypot(*candidate) < _SOWING_RADIUS_MM
            and (np.hypot(*(centres - candidate).T) > _MIN_SEED_DISTANCE_MM).all()
        ):
            centres = np.vstack([centres, candidate])
    if len(centres) < seed_count:
        raise ValueError(f"seed_count is {seed_count}, but only {len(centres)} seeds fit in the dish")
    return centres


def _sample_grid_centres(rng: np.random.Generator, seed_count: int, column_count: int) -> FloatArray:
    row_count = math.ceil(seed_count / column_count)
    pitch_mm = 2 * _SOWING_RADIUS_MM / np.hypot(column_count, row_count)
    rows, columns = np.divmod(np.arange(seed_count), column_count)
    grid = np.stack([columns - (column_count - 1) / 2, rows - (row_count - 1) / 2], 1)
    return np.asarray((grid + rng.normal(0, 0.06, (seed_count, 2))) * pitch_mm)


def _simulate_root_paths(
    rng: np.random.Generator, centres: FloatArray, half_lengths: FloatArray, headings: FloatArray
) -> FloatArray:
    """Grow each root as a random walk. Roots cross each other, but are deflected by other seeds and by the wall."""
    seed_count = len(centres)
    positions = centres @ np.array([1, 1j])
    directions = np.exp(1j * headings)
    tips = positions + 0.9 * half_lengths * directions
    curvatures = rng.normal(0, 0.05, seed_count)
    points = [tips]
    for _ in range(round(_MAX_ROOT_MM / _ROOT_STEP_MM) if seed_count else 0):
        curvatures = 0.93 * curvatures + rng.normal(0, 0.022, seed_count)
        targets = tips + _ROOT_STEP_MM * directions * np.exp(1j * curvatures)
        offsets = targets[:, None] - positions
        overlaps = np.maximum(half_lengths + 0.2 - np.abs(offsets), 0) * (1 - np.eye(seed_count))
        targets += (overlaps * offsets / np.abs(offsets)).sum(1)
        targets *= np.minimum(1, _WALL_RADIUS_MM / np.abs(targets))
        directions = np.exp(1j * np.angle(targets - tips))
        tips = tips + _ROOT_STEP_MM * directions
        points.append(tips)
    paths = np.stack(points, 1)
    return np.stack([paths.real, paths.imag], -1)
