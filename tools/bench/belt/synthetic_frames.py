"""Endless synthetic frames of a belt. One loop of the belt is rendered in advance, so a frame costs only a copy."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.hardware.sim.belt.feeder import FeedConfig, SimulatedFeeder, SimulatedSeed
from seedline.hardware.sim.belt.synthetic_seeds import SeedSprite
from seedline.models.arrays import Array, ImageArray
from seedline.models.model_file import CropCard, Model

_LOOP_DURATION_S = 1.0
_MAX_LOOP_BYTES = 48 << 20
_COLOUR_BELT_BGR = (150, 80, 30)
_MONO_BELT_BGR = (12, 12, 12)  # dark seeds would not contrast with blue in a mono image
_NOISE_STD = 1.5
_NOISE_ROW_COUNT = 61
_OFF_TYPE_FRACTION = 0.1
_TOUCHING_FRACTION = 0.03
_MAX_SEEDS_PER_S = 50_000
_MAX_BELT_COVERAGE = 0.42  # by the seeds' bounding boxes, at which another seed rarely fits
_PLACEMENT_ATTEMPTS = 6  # for each seed


@dataclass(frozen=True, slots=True)
class SyntheticFrames:
    """An endless iterable of frames, each a window on `belt_image`."""

    geometry: CameraGeometry
    belt_image: ImageArray  # one loop of the belt, which moves downward
    speed_mm_s: float
    fps: float
    seeds_per_s: float = 0.0

    @classmethod
    def from_empty_belt(cls, geometry: CameraGeometry, speed_mm_s: float, fps: float) -> "SyntheticFrames":
        """Return frames of a noisy belt with no seeds."""
        along_px = geometry.shape[geometry.travel_axis]
        across_px = geometry.shape[1 - geometry.travel_axis]
        length_px = min(_LOOP_DURATION_S * speed_mm_s / geometry.mm_per_px, _MAX_LOOP_BYTES / across_px / 3)
        bgr = _COLOUR_BELT_BGR if geometry.shape[2] == 3 else _MONO_BELT_BGR
        noise = np.random.default_rng(0).normal(bgr, _NOISE_STD, (_NOISE_ROW_COUNT, across_px, 3)).astype(np.uint8)
        belt_image = np.resize(noise, (max(round(length_px), 3 * along_px), across_px, 3))
        return cls(geometry, belt_image, speed_mm_s, fps)

    def __iter__(self) -> Iterator[ImageArray]:
        return map(self.render_frame, itertools.count())

    def render_frame(self, number: int) -> ImageArray:
        """Return frame `number`, in the camera's orientation and channel count."""
        along_px = self.geometry.shape[self.geometry.travel_axis]
        travel_px = round(number / self.fps * self.speed_mm_s / self.geometry.mm_per_px)
        window = self.belt_image.take((np.arange(along_px) - travel_px) % len(self.belt_image), axis=0)
        if self.geometry.shape[2] == 1:
            window = cv2.cvtColor(window, cv2.COLOR_BGR2GRAY)
        if self.geometry.runs_backward:
            window = cv2.flip(window, 0)
        return (cv2.transpose(window) if self.geometry.travel_axis else window).reshape(self.geometry.shape)

    def render_first_frames(self, count: int) -> list[ImageArray]:
        """Return the first `count` frames."""
        return [self.render_frame(number) for number in range(count)]


class FrameRenderer:
    """Renders synthetic frames of one belt at any seed rate up to `max_seeds_per_s`, which fills the belt."""

    def __init__(self, geometry: CameraGeometry, speed_mm_s: float, fps: float, sprites: Sequence[SeedSprite]) -> None:
        self._geometry = geometry
        self._speed_mm_s = speed_mm_s
        self._fps = fps
        good_count = sum(sprite.label == "good" for sprite in sprites)
        weights = [
            (1 - _OFF_TYPE_FRACTION) / good_count
            if sprite.label == "good"
            else _OFF_TYPE_FRACTION / (len(sprites) - good_count)
            for sprite in sprites
        ]
        feed = FeedConfig(
            sprites, weights, frozenset({"good"}), 1, math.inf, slip=0, touching_fraction=_TOUCHING_FRACTION
        )
        self._feeder = SimulatedFeeder(feed, geometry.width_mm, geometry.mm_per_px, np.random.default_rng(0))
        poses = [seed.pose for _ in range(100) if (seed := self._feeder.place_seed(0, ()))]
        box_mm2 = float(np.mean([(pose.across_mm + 0.3) * (pose.along_mm + 1) for pose in poses]))
        self.max_seeds_per_s = min(_MAX_BELT_COVERAGE * geometry.width_mm * speed_mm_s / box_mm2, _MAX_SEEDS_PER_S)

    def render_frames(self, seeds_per_s: float) -> SyntheticFrames:
        """Return frames with about `seeds_per_s` seeds. Seeds that do not fit are omitted from the result's rate."""
        frames = SyntheticFrames.from_empty_belt(self._geometry, self._speed_mm_s, self._fps)
        mm_per_px = self._geometry.mm_per_px
        loop_mm = len(frames.belt_image) * mm_per_px
        seeds = list[SimulatedSeed]()
        seed_count = max(round(seeds_per_s * loop_mm / self._speed_mm_s), 1)
        for travel_mm in np.sort(np.random.default_rng(seed_count).uniform(0, loop_mm, seed_count)):
            attempts = (self._feeder.place_seed(travel_mm, reversed(seeds)) for _ in range(_PLACEMENT_ATTEMPTS))
            if seed := next(filter(None, attempts), None):
                seeds.append(seed)
                _composite_sprite(
                    frames.belt_image, seed.pose.pixels, seed.x_mm / mm_per_px, -seed.entry_travel_mm / mm_per_px
                )
        return replace(frames, seeds_per_s=len(seeds) * self._speed_mm_s / loop_mm)


def build_seed_sprites(model: Model[CropCard], is_good: Array, geometry: CameraGeometry) -> list[SeedSprite]:
    """Return the model's sample seeds as sprites, labelled by `is_good`.

    If the model has no scale, they keep their size in pixels, unless the frame is too small for that.
    """
    crop = model.card.crop
    mm_per_px = crop.mm_per_px or min(
        geometry.mm_per_px, min(geometry.length_mm, geometry.width_mm) / 4 / crop.length_px
    )
    return [
        SeedSprite("good" if is_accepted else "off-type", pixels, mm_per_px)
        for pixels, is_accepted in zip(model.samples, is_good, strict=True)
    ]


def _composite_sprite(belt_image: ImageArray, sprite: ImageArray, x_px: float, y_px: float) -> None:
    left = max(round(x_px - sprite.shape[1] / 2), 0)
    region = (
        (np.arange(len(sprite)) + round(y_px - len(sprite) / 2)) % len(belt_image),
        slice(left, left + sprite.shape[1]),
    )
    patch = belt_image[region]
    sprite = sprite[:, : patch.shape[1]]
    transparency = cv2.cvtColor(255 - sprite[..., 3], cv2.COLOR_GRAY2BGR)
    belt_image[region] = cv2.add(
        cv2.multiply(patch, transparency, scale=1 / 255), cv2.cvtColor(sprite, cv2.COLOR_BGRA2BGR)
    )
