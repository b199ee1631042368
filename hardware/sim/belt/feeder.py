"""The simulated feeder, which places seeds on the belt."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image
from seedline.hardware.sim.belt.synthetic_seeds import SeedSprite
from seedline.hardware.sim.belt.trajectory import SeedMotionModel, SeedTrajectory

FEEDER_DISTANCE_MM = 20.0  # upstream of the view
_POSE_COUNT = 400  # poses are rendered once and reused, so that the camera can keep up in real time


@dataclass(frozen=True, slots=True)
class FeedConfig:
    """The contents of the hopper, and how they are fed."""

    sprites: Sequence[SeedSprite]
    weights: Sequence[float]  # the relative frequency of each sprite
    good_labels: frozenset[str]  # the labels that belong in the accept bin
    seeds_per_s: float
    duration_s: float  # of feeding at that rate, until the hopper is empty
    slip: float  # the standard deviation of a seed's speed, as a fraction of the belt's
    touching_fraction: float  # of the seeds, that touch another
    motion: SeedMotionModel | None = None  # without it, seeds move straight along the belt at a constant speed


@dataclass(frozen=True, slots=True)
class PosedSprite:
    """A sprite at one rotation and at the camera's scale, with the belt running down."""

    label: str
    pixels: Image
    across_mm: float
    along_mm: float


@dataclass(frozen=True, slots=True)
class SimulatedSeed:
    """A seed on the simulated belt. With a `trajectory`, `x_mm` and `speed_factor` hold until it enters the view."""

    pose: PosedSprite
    x_mm: float
    entry_travel_mm: float  # the belt's travel when the seed's center crosses the upstream edge of the view
    speed_factor: float  # its speed as a fraction of the belt's
    trajectory: SeedTrajectory | None = None

    def compute_along_mm(self, travel_mm: float) -> float:
        """Return the distance from the view's upstream edge when the belt has traveled `travel_mm`."""
        moved_mm = travel_mm - self.entry_travel_mm
        if self.trajectory is None or moved_mm <= 0:
            return moved_mm * self.speed_factor
        extrapolated_mm = max(moved_mm - self.trajectory.travel_mm[-1], 0)
        return float(np.interp(moved_mm, self.trajectory.travel_mm, self.trajectory.along_mm) + extrapolated_mm)

    def compute_x_mm(self, along_mm: float) -> float:
        """Return the position across the belt when the seed is `along_mm` from the view's upstream edge."""
        if self.trajectory is None:
            return self.x_mm
        return self.x_mm + float(np.interp(along_mm, self.trajectory.along_mm, self.trajectory.lateral_offset_mm))

    def linearize_motion(self, along_mm: float) -> "SimulatedSeed":
        """Return a seed without a trajectory that passes `along_mm` at this seed's position, time and speed."""
        if (trajectory := self.trajectory) is None:
            return self
        start_mm, end_mm = np.interp([along_mm - 1, along_mm], trajectory.along_mm, trajectory.travel_mm).tolist()
        speed_factor = 1 / (end_mm - start_mm)
        entry_travel_mm = self.entry_travel_mm + end_mm - along_mm / speed_factor
        return SimulatedSeed(self.pose, self.compute_x_mm(along_mm), entry_travel_mm, speed_factor)


class SimulatedFeeder:
    """Drops seeds at random times and positions on a belt that is `width_mm` wide."""

    def __init__(self, config: FeedConfig, width_mm: float, mm_per_px: float, rng: np.random.Generator) -> None:
        self._width_mm = width_mm
        self._mm_per_px = mm_per_px
        self._rng = rng
        self.load_hopper(config)

    def load_hopper(self, config: FeedConfig) -> None:
        """Replace the contents of the hopper."""
        self.config = config
        self.remaining_s = config.duration_s
        self._seeds_per_s = config.seeds_per_s
        self._manual_poses: list[PosedSprite] | None = None
        # Evenly spaced quantiles give the poses the requested frequencies without sampling error.
        quantiles = (np.arange(_POSE_COUNT) + 0.5) / _POSE_COUNT
        indices = np.searchsorted(np.cumsum(config.weights) / sum(config.weights), quantiles)
        self._poses = [render_random_pose(config.sprites[index], self._mm_per_px, self._rng) for index in indices]

    def feed_manually(self, sprites: Sequence[SeedSprite], seeds_per_s: float) -> None:
        """Empty the hopper, and feed each of `sprites` once. More may follow, so the feed does not end."""
        self.remaining_s = math.inf
        self._seeds_per_s = seeds_per_s
        self._manual_poses = [render_random_pose(sprite, self._mm_per_px, self._rng) for sprite in sprites]

    def sample_drop_times(self, feeding_s: float) -> list[float]:
        """Feed for `feeding_s`, and return the times at which a seed drops, as ascending fractions of it."""
        used_s = min(feeding_s, self.remaining_s)
        self.remaining_s -= used_s
        count = self._rng.poisson(used_s * self._seeds_per_s)
        return sorted((self._rng.random(count) * used_s / feeding_s).tolist())

    def place_seed(self, travel_mm: float, newest_first: Iterable[SimulatedSeed]) -> SimulatedSeed | None:
        """Return a new seed that overlaps none of `newest_first`, or None if there is no space or no seed left."""
        pose_draw, touch_draw, *x_fractions = self._rng.random(10).tolist()
        if self._manual_poses is None:
            pose = self._poses[int(pose_draw * _POSE_COUNT)]
            return self._find_position(pose, travel_mm, newest_first, touch_draw, x_fractions)
        if not self._manual_poses:
            return None
        seed = self._find_position(self._manual_poses[-1], travel_mm, newest_first, touch_draw, x_fractions)
        if seed:
            self._manual_poses.pop()
        return seed

    def _find_position(
        self,
        pose: PosedSprite,
        travel_mm: float,
        newest_first: Iterable[SimulatedSeed],
        touch_draw: float,
        x_fractions: Sequence[float],
    ) -> SimulatedSeed | None:
        entry_travel_mm = travel_mm + FEEDER_DISTANCE_MM
        neighbors = []
        for other in newest_first:
            if other.compute_along_mm(entry_travel_mm) > 2 * max(pose.along_mm, other.pose.along_mm) + 2:
                break
            neighbors.append(other)
        margin_mm = pose.across_mm / 2 + 4 * self._mm_per_px
        should_touch = touch_draw < self.config.touching_fraction / 2  # each contact involves two seeds
        if should_touch and neighbors and neighbors[0].compute_along_mm(travel_mm) < -pose.along_mm:
            adjacent = self._place_adjacent(pose, neighbors[0])
            max_x_mm = adjacent.x_mm + (adjacent.trajectory.lateral_offset_mm.max() if adjacent.trajectory else 0)
            is_on_belt = margin_mm < adjacent.x_mm and max_x_mm < self._width_mm - margin_mm
            if is_on_belt and _has_clearance(adjacent, neighbors[1:]):
                return adjacent
        speed_factor = self._rng.normal(1, self.config.slip)
        candidates = (
            SimulatedSeed(pose, margin_mm + fraction * (self._width_mm - 2 * margin_mm), entry_travel_mm, speed_factor)
            for fraction in x_fractions
        )
        seed = next((seed for seed in candidates if _has_clearance(seed, neighbors)), None)
        if seed is None or self.config.motion is None:
            return seed
        offset_limits_mm = margin_mm - seed.x_mm, self._width_mm - margin_mm - seed.x_mm
        return replace(seed, trajectory=self.config.motion.sample_trajectory(speed_factor, *offset_limits_mm))

    def _place_adjacent(self, pose: PosedSprite, other: SimulatedSeed) -> SimulatedSeed:
        """Return a seed that touches the right side of `other`, and moves with it."""
        rows = min(len(pose.pixels), len(other.pose.pixels))
        mask, other_mask = (
            pixels[(len(pixels) - rows) // 2 :][:rows, :, 3] > 127 for pixels in (pose.pixels, other.pose.pixels)
        )
        half_widths_px = (mask.shape[1] + other_mask.shape[1]) / 2
        contact_offsets_px = half_widths_px - mask.argmax(axis=1) - other_mask[:, ::-1].argmax(axis=1)
        offset_px = contact_offsets_px[mask.any(axis=1) & other_mask.any(axis=1)].max(initial=0)
        return replace(other, pose=pose, x_mm=other.x_mm + offset_px * self._mm_per_px)


def render_random_pose(sprite: SeedSprite, mm_per_px: float, rng: np.random.Generator) -> PosedSprite:
    """Rotate `sprite` by a random angle, and resample it to `mm_per_px` with its centroid in the center."""
    zoom = sprite.mm_per_px / mm_per_px
    rows, columns = sprite.pixels.shape[:2]
    side_px = 2 * math.ceil(math.hypot(rows, columns) * zoom / 2 + 1)
    source_side_px = round(side_px / zoom)
    rotation = cv2.getRotationMatrix2D(((columns - 1) / 2, (rows - 1) / 2), rng.uniform(0, 360), 1)
    rotation[:, 2] += (source_side_px - columns) / 2, (source_side_px - rows) / 2
    rotated = cv2.warpAffine(sprite.pixels, rotation, (source_side_px, source_side_px))
    pixels = cv2.resize(rotated, (side_px, side_px), interpolation=cv2.INTER_AREA)
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(pixels[..., 3]))
    trim_x = min(left, side_px - left - width)
    trim_y = min(top, side_px - top - height)
    pixels = pixels[trim_y : side_px - trim_y, trim_x : side_px - trim_x].copy()
    return PosedSprite(sprite.label, pixels, width * mm_per_px, height * mm_per_px)


def _has_clearance(seed: SimulatedSeed, others: Sequence[SimulatedSeed]) -> bool:
    return not any(
        abs(other.x_mm - seed.x_mm) < (other.pose.across_mm + seed.pose.across_mm) / 2 + 0.3
        and abs(other.compute_along_mm(seed.entry_travel_mm)) < (other.pose.along_mm + seed.pose.along_mm) / 2 + 1
        for other in others
    )
