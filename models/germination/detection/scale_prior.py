"""The range of seed sizes to search for, and the evidence needed to accept very small detections as seeds."""

import math

import numpy as np

from seedline.models.arrays import Array
from seedline.models.germination.detection.boxes import compute_box_centres
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.tiles import TILE_STEP_PX

MIN_SEED_PX = 11  # the smallest seed that is counted
MIN_DETECTABLE_PX = 9  # the seed size at which the network starts to respond
# These two are multiples of the camera distance of the most distant training image.
_MAX_TRUSTED_DISTANCE = 1.5
_MAX_SEARCH_DISTANCE = 4
_NEIGHBOUR_RADIUS = 6  # in seed sizes
_ISOLATED_WEIGHT = 1 / 3  # of a distant detection that has no neighbour
_MIN_DISTANT_EVIDENCE = 4  # in confident seeds
_MAX_NEIGHBOUR_CANDIDATES = 200


class ScalePrior:
    """The seed sizes that are plausible in one image, given those in the model's training images.

    `zooms` are the zoom factors for the scale search, from the coarsest to the finest.
    """

    def __init__(self, card: DishCard, longer_side_px: float) -> None:
        smallest_trained_px = card.min_seed_fraction * longer_side_px
        self._min_trusted_px = smallest_trained_px / _MAX_TRUSTED_DISTANCE
        self.min_seed_px = max(MIN_SEED_PX, min(card.min_seed_px, smallest_trained_px) / _MAX_SEARCH_DISTANCE)
        max_zoom = MIN_DETECTABLE_PX / self.min_seed_px
        octave_count = max(math.floor(math.log2(max_zoom * longer_side_px / TILE_STEP_PX) + 0.5), 0)
        self.zooms = [max_zoom / 2**octave for octave in range(octave_count, -1, -1)]

    def compute_evidence(self, candidate_boxes: Array, patch_scores: Array, seed_px: float) -> float:
        """Return the evidence that the image has seeds of size `seed_px`, as a number of confident detections.

        `patch_scores` are the refined scores of a sample of `candidate_boxes`. Enlarged dust resembles seeds, but dust
        is scattered, whereas distant seeds lie together in a dish. So small isolated candidates count for less.
        """
        evidence = float((patch_scores**2).sum())
        if seed_px >= self._min_trusted_px:
            return evidence
        centres = compute_box_centres(candidate_boxes[:_MAX_NEIGHBOUR_CANDIDATES])
        is_near = np.linalg.norm(centres[:, None] - centres, axis=2) < _NEIGHBOUR_RADIUS * seed_px
        has_neighbour = is_near.sum(axis=1) > 1
        evidence *= min(1, np.where(has_neighbour, 1, _ISOLATED_WEIGHT).sum() / len(patch_scores))
        return evidence if evidence >= _MIN_DISTANT_EVIDENCE else 0
