"""Local binary patterns, grey-level co-occurrence and Tamura's features of a patch."""

# mypy: allow-untyped-calls

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.heat_damage.options import TextureDescriptor

LBP_RADII = (1, 2, 3)
GLCM_LEVELS = 16
GLCM_DISTANCES = (1, 3)
GLCM_PROPERTIES = ("contrast", "homogeneity", "energy", "correlation", "entropy")
_LBP_NEIGHBOUR_COUNT = 8
_WINDOW_SIZES_PX = (2, 4, 8, 16)
_DIRECTION_COUNT = 8


def compute_texture_features(patch: Array, descriptor: TextureDescriptor) -> Array:
    """Return the concatenated features of every component of `descriptor`."""
    extractors = {
        TextureDescriptor.GLCM: compute_glcm_features,
        TextureDescriptor.LBP: compute_lbp_features,
        TextureDescriptor.TAMURA: compute_tamura_features,
    }
    return np.concatenate([extractors[component](patch) for component in descriptor.components])


def quantize_grey_levels(patch: Array, level_count: int) -> Array:
    """Quantize `patch` to `level_count` levels that span three standard deviations on each side of its mean.

    The camera's range is not used, because a thermal image occupies very little of it.
    """
    standard_scores = (patch - patch.mean()) / (patch.std() or 1)
    return np.asarray(np.clip((standard_scores + 3) * level_count / 6, 0, level_count - 1), np.uint8)


def compute_lbp_features(patch: Array) -> Array:
    """Return, for each radius, the normalized histogram of the ten rotation-invariant local binary patterns."""
    from skimage.feature import local_binary_pattern  # slow to import

    levels = quantize_grey_levels(patch, 256)
    histograms = []
    for radius in LBP_RADII:
        codes = local_binary_pattern(levels, _LBP_NEIGHBOUR_COUNT, radius, "uniform")[radius:-radius, radius:-radius]
        histograms.append(np.bincount(codes.astype(int).ravel(), minlength=_LBP_NEIGHBOUR_COUNT + 2) / codes.size)
    return np.concatenate(histograms)


def compute_glcm_features(patch: Array) -> Array:
    """Return each co-occurrence property at each distance, in four directions."""
    from skimage.feature import graycomatrix, graycoprops

    levels = quantize_grey_levels(patch, GLCM_LEVELS)
    angles = np.arange(4) * np.pi / 4
    cooccurrence = graycomatrix(levels, GLCM_DISTANCES, angles, GLCM_LEVELS, symmetric=True, normed=True)
    return np.concatenate([graycoprops(cooccurrence, name).ravel() for name in GLCM_PROPERTIES])


def compute_tamura_features(patch: Array) -> Array:
    """Return coarseness, contrast and directionality, then the histograms of window sizes and edge directions."""
    windows = _compute_window_histogram(patch)
    directions = _compute_direction_histogram(patch)
    centred = patch - patch.mean()
    contrast = centred.var() / (np.mean(centred**4) ** 0.25 or 1)  # the deviation over the kurtosis's fourth root
    peak_distances = np.abs(np.arange(_DIRECTION_COUNT) - directions.argmax())
    spread = directions @ (2 * np.minimum(peak_distances, _DIRECTION_COUNT - peak_distances) / _DIRECTION_COUNT) ** 2
    return np.concatenate([[windows @ _WINDOW_SIZES_PX, contrast, 1 - spread], windows, directions])


def _compute_window_histogram(patch: Array) -> Array:
    """Return, for each window size, the fraction of pixels at which it gives the largest neighbour difference."""
    differences = []
    for size in _WINDOW_SIZES_PX:
        half = size // 2
        means = np.pad(cv2.blur(patch, (size, size)), half, "edge")
        horizontal = means[half:-half, size:] - means[half:-half, :-size]
        vertical = means[size:, half:-half] - means[:-size, half:-half]
        differences.append(np.maximum(np.abs(horizontal), np.abs(vertical)))
    best_indices = np.argmax(np.round(differences, 9), axis=0)  # rounded, so that a tie goes to the smaller window
    return np.asarray(np.bincount(best_indices.ravel(), minlength=len(_WINDOW_SIZES_PX)) / best_indices.size)


def _compute_direction_histogram(patch: Array) -> Array:
    """Return the normalized direction histogram of the stronger half of the Prewitt gradients."""
    prewitt = np.array([[-1.0, 0, 1]] * 3)
    horizontal, vertical = (cv2.filter2D(patch, -1, operator)[1:-1, 1:-1] for operator in (prewitt, prewitt.T))
    magnitudes = np.abs(horizontal) + np.abs(vertical)
    angles = np.arctan2(vertical, horizontal)[magnitudes >= np.median(magnitudes)]
    bins = np.round(angles * _DIRECTION_COUNT / np.pi).astype(int) % _DIRECTION_COUNT
    return np.asarray(np.bincount(bins, minlength=_DIRECTION_COUNT) / len(bins))
