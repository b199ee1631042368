"""Seed detection in an image of any size, taken from any distance.

One network runs in three passes:

1. The scale search increases the zoom until seeds are detected, which gives their size.
2. The scan covers the image with tiles, at a zoom that is just enough to detect the seeds.
3. The refinement centres each candidate in an enlarged patch, so that no seed is classified at a tile's edge.
"""

from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.germination.detection.boxes import (
    Detections,
    build_boxes,
    compute_box_centres,
    compute_box_sizes,
    concatenate_detections,
    estimate_seed_size_px,
)
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.decoding import AnchorGrid, suppress_duplicates
from seedline.models.germination.detection.scale_prior import MIN_DETECTABLE_PX, MIN_SEED_PX, ScalePrior
from seedline.models.germination.detection.tiles import (
    PATCH_PX,
    PATCHES_PER_TILE,
    TILE_PX,
    TILE_STEP_PX,
    ImagePyramid,
    build_mosaic,
    compute_mosaic_centres,
    compute_patch_zooms,
    compute_tile_centres,
)
from seedline.models.parallel import map_in_threads
from seedline.models.runtimes.base import Runtime

SCAN_SEED_PX = 22  # a seed's size in the tiles of the scan
_SUFFICIENT_EVIDENCE = 5  # confident seeds, at which the scale search stops
_MAX_FULL_SCAN_TILES = 60
_MIN_CANDIDATE_SCORE = 0.05
_CONFIDENCE_MARGIN = 0.03  # a probability further than this from both 0 and 1 triggers test-time augmentation
# Test-time augmentation: four orientations, each its own inverse, and the seed size factors of the last three.
_ORIENTATIONS = np.array([[[1, 0], [0, 1]], [[-1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1], [-1, 0]]])
_SIZE_FACTORS = np.array([0.87, 1, 1.15])
_SMALL_BOX_RATIO = 0.85  # of the typical seed size, below which a box's score is reduced


class _ScaleEstimate(NamedTuple):
    seed_px: float
    zoom: float  # at which the seeds were detected
    candidates: Detections


class DishDetector:
    """Detects germinated and ungerminated seeds with a dish model."""

    def __init__(self, card: DishCard, runtime: Runtime) -> None:
        self._card = card
        self._runtime = runtime
        self._grid = AnchorGrid(card.anchors)
        self._inner_cell_mask = (np.abs(self._grid.centres - TILE_PX / 2) <= TILE_STEP_PX / 2).all(axis=1)

    def detect_seeds(self, image: ImageArray, min_score: float | None = None) -> Detections:
        """Return the seeds in `image` that score at least `min_score`, which defaults to the card's threshold.

        Average precision needs a lower `min_score`, to include the low-confidence detections.
        """
        pyramid = ImagePyramid(image)
        if not (scale := self._estimate_scale(pyramid)):
            return concatenate_detections([])
        candidates = self._scan_tiles(pyramid, SCAN_SEED_PX / scale.seed_px, self._select_scan_tiles(pyramid, scale))
        # The scan sees all the seeds, so it gives a better size than the sample of the scale search.
        confident_boxes = candidates.boxes[candidates.scores >= 0.5]
        seed_px = estimate_seed_size_px(confident_boxes) if len(confident_boxes) else scale.seed_px
        seeds = suppress_duplicates(self._refine_candidates(pyramid, candidates, seed_px))
        seeds = seeds[seeds.scores >= (self._card.threshold if min_score is None else min_score)]
        return Detections(seeds.boxes.clip(0, np.tile(pyramid.size, 2)), seeds.scores, seeds.p_germinated)

    def _estimate_scale(self, pyramid: ImagePyramid) -> _ScaleEstimate | None:
        """Return the seed size that has the most evidence, or None if no zoom shows seeds."""
        prior = ScalePrior(self._card, pyramid.size.max())
        best_evidence = 0.0
        best_estimate = None
        for zoom in prior.zooms:
            candidates = self._scan_tiles(pyramid, zoom, compute_tile_centres(pyramid.size, zoom))
            if not len(candidates):
                continue
            strong = candidates[candidates.scores >= candidates.scores[0] / 2]
            sample = strong[np.linspace(0, len(strong) - 1, min(len(strong), PATCHES_PER_TILE)).astype(int)]
            refined = self._predict_patches(pyramid, sample, estimate_seed_size_px(strong.boxes), _ORIENTATIONS[0])
            best_boxes = refined.boxes[refined.scores >= refined.scores.max() / 2]
            seed_px = max(estimate_seed_size_px(best_boxes), prior.min_seed_px)
            evidence = prior.compute_evidence(strong.boxes, refined.scores, seed_px)
            if evidence > best_evidence:
                best_evidence = evidence
                best_estimate = _ScaleEstimate(seed_px, zoom, candidates)
            if best_evidence >= _SUFFICIENT_EVIDENCE:
                break
        return best_estimate

    def _select_scan_tiles(self, pyramid: ImagePyramid, scale: _ScaleEstimate) -> Array:
        """Return the centres of the tiles to scan. If there are many, return only those near any candidate."""
        seed_px, zoom, candidates = scale
        tile_centres = compute_tile_centres(pyramid.size, SCAN_SEED_PX / seed_px)
        if len(tile_centres) <= _MAX_FULL_SCAN_TILES:
            return tile_centres
        if zoom * seed_px < MIN_DETECTABLE_PX:
            zoom = MIN_SEED_PX / seed_px
            finer_candidates = self._scan_tiles(pyramid, zoom, compute_tile_centres(pyramid.size, zoom))
            candidates = concatenate_detections([candidates, finer_candidates])
        centres = compute_box_centres(candidates.boxes)
        radius_px = 0.8 * TILE_STEP_PX * seed_px / SCAN_SEED_PX
        return tile_centres[[(np.abs(centres - centre).max(axis=1) < radius_px).any() for centre in tile_centres]]

    def _scan_tiles(self, pyramid: ImagePyramid, zoom: float, tile_centres: Array) -> Detections:
        """Return the candidates in the tiles at `tile_centres`, in image pixels."""

        def scan_tile(centre: Array) -> Detections:
            if pyramid.is_blank(centre, zoom):
                return concatenate_detections([])
            cells = self._predict_tile(pyramid.extract_view(centre, np.eye(2) * zoom, TILE_PX))
            cells = cells[self._inner_cell_mask & (cells.scores >= _MIN_CANDIDATE_SCORE)]
            return Detections((cells.boxes - TILE_PX / 2) / zoom + np.tile(centre, 2), cells.scores, cells.p_germinated)

        candidates = concatenate_detections(list(map_in_threads(scan_tile, tile_centres)))
        centres = compute_box_centres(candidates.boxes)
        is_inside = np.maximum(-centres, centres - pyramid.size).max(axis=1) <= 0
        return suppress_duplicates(candidates[is_inside])

    def _refine_candidates(self, pyramid: ImagePyramid, candidates: Detections, seed_px: float) -> Detections:
        """Predict each candidate in its own patch, and average over all orientations where confidence is low."""
        refined = self._predict_patches(pyramid, candidates, seed_px, _ORIENTATIONS[0])
        is_confident_seed = refined.scores > 1 - _CONFIDENCE_MARGIN
        is_confident_class = np.abs(refined.p_germinated - 0.5) > 0.5 - _CONFIDENCE_MARGIN
        is_uncertain = ~(is_confident_seed & is_confident_class) & (refined.scores + candidates.scores > 0.3)
        uncertain = refined[is_uncertain]
        predictions = [uncertain]
        for orientation, size_px in zip(_ORIENTATIONS[1:], seed_px * _SIZE_FACTORS, strict=True):
            predictions.append(self._predict_patches(pyramid, uncertain, size_px, orientation))
        refined.boxes[is_uncertain] = np.mean([prediction.boxes for prediction in predictions], axis=0)
        refined.scores[is_uncertain] = np.mean([prediction.scores for prediction in predictions], axis=0)
        refined.p_germinated[is_uncertain] = np.mean([prediction.p_germinated for prediction in predictions], axis=0)
        scores = _penalize_small_boxes((2 * refined.scores + candidates.scores) / 3, refined.boxes, seed_px)
        return Detections(refined.boxes, scores, refined.p_germinated)

    def _predict_patches(
        self, pyramid: ImagePyramid, candidates: Detections, seed_px: float, orientation: Array
    ) -> Detections:
        """Return one prediction for each candidate, in the same order, from a patch that is centred on it."""
        centres = compute_box_centres(candidates.boxes)
        sizes = compute_box_sizes(candidates.boxes)
        zooms = compute_patch_zooms(sizes, self._card.patch_seed_px / seed_px)

        def predict_mosaic(first_index: int) -> Detections:
            indices = range(first_index, min(first_index + PATCHES_PER_TILE, len(candidates)))
            patches = [pyramid.extract_view(centres[index], orientation * zooms[index], PATCH_PX) for index in indices]
            cells = self._predict_tile(build_mosaic(patches))
            predictions = []
            for index, patch_centre in zip(indices, compute_mosaic_centres(PATCH_PX), strict=False):
                merged = self._merge_cells(cells, patch_centre, np.sqrt(sizes[index].prod()) * zooms[index])
                offset = (compute_box_centres(merged.boxes) - patch_centre) @ orientation / zooms[index]
                size = compute_box_sizes(merged.boxes) @ np.abs(orientation) / zooms[index]
                predictions.append(
                    Detections(build_boxes(centres[index] + offset, size), merged.scores, merged.p_germinated)
                )
            return concatenate_detections(predictions)

        return concatenate_detections(list(map_in_threads(predict_mosaic, range(0, len(candidates), PATCHES_PER_TILE))))

    def _merge_cells(self, cells: Detections, centre: Array, size_px: float) -> Detections:
        """Merge the cells near `centre` into one detection, weighted by their squared scores."""
        nearby = cells[np.hypot(*(self._grid.centres - centre).T) <= max(0.25 * size_px, 6)]
        weights = nearby.scores[None] ** 2 + 1e-12
        weights /= weights.sum()
        return Detections(weights @ nearby.boxes, nearby.scores.max(keepdims=True), weights @ nearby.p_germinated)

    def _predict_tile(self, tile: ImageArray) -> Detections:
        return self._grid.decode_logits(self._runtime.compute_logits(tile[None]))


def _penalize_small_boxes(scores: Array, boxes: Array, seed_px: float) -> Array:
    """Reduce the odds of boxes that are much smaller than `seed_px`, since the network accepts seeds of any size."""
    odds_factors = np.clip(compute_box_sizes(boxes).max(axis=1) / (_SMALL_BOX_RATIO * seed_px), 0.7, 1) ** 10
    penalized: Array = odds_factors * scores / (odds_factors * scores + 1 - scores)
    return penalized
