"""Sampling of augmented training tiles: mosaics of close-up patches and of wide views, like the detector's tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.germination.detection.boxes import build_boxes, compute_box_centres, compute_box_sizes
from seedline.models.germination.detection.tiles import (
    PATCH_PX,
    PATCHES_PER_TILE,
    TILE_PX,
    build_mosaic,
    compute_mosaic_centres,
    compute_patch_zooms,
)
from seedline.models.training.methods.germination.dataset import TrainingDish
from seedline.models.training.methods.germination.radicle_augmentation import (
    paint_coat_tip,
    paint_passing_root,
    paint_radicle,
    sample_edge_point,
)

_WIDE_VIEW_PX = TILE_PX // 2
_WIDE_VIEWS_PER_TILE = 4
_MAX_BACKGROUND_SEED_PX = 5.5  # a smaller seed is labelled as background
_MIN_REQUIRED_SEED_PX = 8.5  # a larger seed must be detected
_SEED_PATCH_PROBABILITY = 0.8  # that a patch is centred on a seed
_NEGATIVE_PROBABILITY = 0.55  # that a painted shape is not a radicle
_COAT_TIP_PROBABILITY = 0.65  # that such a shape is a tip of the coat, and not a passing root
_FULL_PAINTING_RADICLE_COUNT = 80  # with more real radicles than this, proportionally fewer are painted
_WIDE_VIEW_BLUR_FACTOR = 0.6  # relative to a patch, because downscaling sharpens
_LUMA_BGR = np.array([0.114, 0.587, 0.299])


@dataclass(frozen=True, slots=True)
class AugmentationConfig:
    """The random changes to a training view. Each amount is the maximum in either direction."""

    rotation_deg: float
    saturation: float
    brightness: float
    noise: float  # in grey levels
    flips: bool = False
    colour_cast: float = 0  # of each channel's gain
    contrast: float = 0
    stretch: float = 0
    blur_px: float = 0
    paint_probability: float = 0  # that a shape is painted in a patch of an ungerminated seed


class TrainingTile(NamedTuple):
    """A tile, or one view in it, and its ground truth. The other arrays have one row for each box."""

    image: ImageArray
    boxes: Array
    germinated: Array
    detection_mask: Array  # False for a seed that is too small or too truncated for detection to be required
    classification_mask: Array  # whether enough of the seed is visible to determine its class


class TileSampler:
    """Samples batches of training tiles from `dishes`. In a patch, a seed is about `patch_seed_px` wide."""

    def __init__(self, dishes: Sequence[TrainingDish], patch_seed_px: float, augmentation: AugmentationConfig) -> None:
        self._dishes = list(dishes)
        self._patch_seed_px = patch_seed_px
        self._augmentation = augmentation
        self._seeds = [(dish, seed_index) for dish in dishes for seed_index in range(len(dish.boxes))]
        classes = np.concatenate([dish.germinated for dish in dishes]).astype(int)  # 1 is germinated
        self._cumulative_weights = np.cumsum(np.bincount(classes)[classes] ** -0.7)  # oversamples the rarer class
        paint_factor = min(1, _FULL_PAINTING_RADICLE_COUNT / max(classes.sum(), 1))
        self._paint_probability = augmentation.paint_probability * paint_factor
        long_sides = np.concatenate([compute_box_sizes(dish.boxes).max(axis=1) / dish.seed_px for dish in dishes])
        self._boxes_include_roots = len(set(classes)) == 2 and (
            np.quantile(long_sides[classes == 1], 0.75) > 1.25 * np.quantile(long_sides[classes == 0], 0.75)
        )

    def sample_batch(self, tile_count: int, rng: np.random.Generator) -> list[TrainingTile]:
        """Return `tile_count` tiles. Every third is a mosaic of wide views, and the others are mosaics of patches."""
        patches = (self._sample_patch, PATCHES_PER_TILE)
        layouts = cycle([patches, patches, (self._sample_wide_view, _WIDE_VIEWS_PER_TILE)])
        return [
            _merge_views([sample_view(rng) for _ in range(view_count)])
            for sample_view, view_count in islice(layouts, tile_count)
        ]

    def _sample_patch(self, rng: np.random.Generator) -> TrainingTile:
        weights = self._cumulative_weights
        dish, seed_index = self._seeds[np.searchsorted(weights, rng.uniform(0, weights[-1]))]
        if rng.random() > _SEED_PATCH_PROBABILITY:
            dish = self._dishes[rng.integers(len(self._dishes))]
            zoom = self._patch_seed_px / dish.seed_px * np.exp(rng.uniform(-0.4, 0.5))
            view = self._extract_view(dish, rng.choice(dish.salient_points), zoom, PATCH_PX, rng)
            return self._augment_pixels(view, rng)
        box = dish.boxes[seed_index : seed_index + 1]
        nominal_zoom = compute_patch_zooms(compute_box_sizes(box), self._patch_seed_px / dish.seed_px)[0]
        zoom = nominal_zoom * np.exp(rng.uniform(-0.3, 0.25))
        centre = compute_box_centres(box)[0] + rng.uniform(-8, 8, 2) / zoom
        view = self._extract_view(dish, centre, zoom, PATCH_PX, rng)
        if not dish.germinated[seed_index] and rng.random() < self._paint_probability and len(view.boxes):
            self._paint_central_seed(view, rng)
        return self._augment_pixels(view, rng)

    def _paint_central_seed(self, view: TrainingTile, rng: np.random.Generator) -> None:
        """Paint a radicle or a negative example on the seed nearest to the centre of `view`, in place."""
        index = np.hypot(*(compute_box_centres(view.boxes) - PATCH_PX / 2).T).argmin()
        if not (edge_point := sample_edge_point(view.image, view.boxes[index], rng)):
            return
        if rng.random() < _NEGATIVE_PROBABILITY:
            paint_negative = paint_coat_tip if rng.random() < _COAT_TIP_PROBABILITY else paint_passing_root
            paint_negative(view.image, edge_point, rng)
            return
        points = np.vstack([paint_radicle(view.image, edge_point, rng), view.boxes[index].reshape(2, 2)])
        view.germinated[index] = True
        if self._boxes_include_roots:
            view.boxes[index] = np.concatenate([points.min(axis=0), points.max(axis=0)])

    def _sample_wide_view(self, rng: np.random.Generator) -> TrainingTile:
        dish = self._dishes[rng.integers(len(self._dishes))]
        seed_px = np.exp(rng.uniform(*np.log((2.5, 9) if rng.random() < 0.06 else (9, 32))))
        if rng.random() < 0.6:
            seed_px = rng.uniform(17, 28)  # around the size in the detector's scan
        centre = rng.choice(dish.salient_points) if rng.random() < 0.7 else rng.random(2) * dish.pyramid.size
        zoom = seed_px / dish.seed_px
        view = self._extract_view(dish, centre + rng.uniform(-30, 30, 2) / zoom, zoom, _WIDE_VIEW_PX, rng)
        return self._augment_pixels(view, rng)

    def _extract_view(
        self, dish: TrainingDish, centre: Array, zoom: float, side_px: int, rng: np.random.Generator
    ) -> TrainingTile:
        transform = zoom * self._sample_transform(rng)
        centres = (compute_box_centres(dish.boxes) - centre) @ transform.T + side_px / 2
        # This bounds the inscribed ellipse, because bounding the rotated corners would inflate a box.
        sizes = np.sqrt(compute_box_sizes(dish.boxes) ** 2 @ transform.T**2)
        seed_px = dish.seed_px * zoom
        # The distance from each box's centre to the view's edge, in box sizes. It is negative outside the view.
        insets = ((side_px / 2 - np.abs(centres - side_px / 2)) / sizes).min(axis=1)
        visible = (insets > -0.3) & (seed_px > _MAX_BACKGROUND_SEED_PX)
        has_detail = np.sqrt(sizes[visible].prod(axis=1)) > 0.6 * self._patch_seed_px
        return TrainingTile(
            image=dish.pyramid.extract_view(centre, transform, side_px),
            boxes=build_boxes(centres, sizes)[visible],
            germinated=dish.germinated[visible],
            detection_mask=(insets[visible] > 0.2) & (seed_px > _MIN_REQUIRED_SEED_PX),
            classification_mask=(insets[visible] > 0.6) & has_detail,
        )

    def _sample_transform(self, rng: np.random.Generator) -> Array:
        """Return a 2x2 matrix with a random rotation, flip and stretch."""
        config = self._augmentation
        angle = np.radians(rng.uniform(-config.rotation_deg, config.rotation_deg))
        if rng.random() >= 2 / 3:
            angle = 0.0
        transform: Array = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        if config.flips:
            transform = rng.permutation(transform) * rng.choice((-1, 1), (2, 1))
        return transform * np.exp(rng.uniform(-config.stretch, config.stretch, 2))

    def _augment_pixels(self, view: TrainingTile, rng: np.random.Generator) -> TrainingTile:
        """Return `view` with random colour changes, blur and noise."""
        config = self._augmentation
        image = view.image
        limits = (config.saturation, config.brightness, config.contrast)
        saturation, brightness, contrast = 1 + rng.uniform(-1, 1, 3) * limits
        gains = brightness * (1 + rng.uniform(-config.colour_cast, config.colour_cast, (3, 1)))
        colour_matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_BGR)
        offsets = np.full(3, (1 - contrast) * image[::8, ::8].mean())
        image = cv2.transform(image, gains * np.column_stack([colour_matrix, offsets]))
        if config.blur_px and rng.random() < 0.25:
            blur_factor = _WIDE_VIEW_BLUR_FACTOR if len(image) == _WIDE_VIEW_PX else 1
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1) * config.blur_px * blur_factor)
        if rng.random() < 0.5:
            noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * rng.uniform(0, config.noise)
            image = (image + noise + 0.5).clip(0, 255).astype(np.uint8)
        return view._replace(image=image)


def _merge_views(views: Sequence[TrainingTile]) -> TrainingTile:
    side_px = len(views[0].image)
    offsets = np.tile(compute_mosaic_centres(side_px) - side_px / 2, 2)
    return TrainingTile(
        image=build_mosaic([view.image for view in views]),
        boxes=np.concatenate([view.boxes + offset for view, offset in zip(views, offsets, strict=True)]),
        germinated=np.concatenate([view.germinated for view in views]),
        detection_mask=np.concatenate([view.detection_mask for view in views]),
        classification_mask=np.concatenate([view.classification_mask for view in views]),
    )
