"""Perceptual hashes that detect training seeds in test data, also after re-encoding, resizing or mirroring.

Seeds of one variety share their outline, colour and shading, so a fingerprint excludes those. It holds the signs of the
discrete cosine transform (DCT) of the fine texture inside the outline, which is specific to one seed.
"""

import hashlib
from collections.abc import Sequence

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.segmentation.cutouts import SeedCutout

_GRID_SHAPE = 24, 48  # samples across a seed, and along it
_ROW_FREQUENCIES, _COLUMN_FREQUENCIES = np.mgrid[:14, 2:30]  # the DCT coefficients in a fingerprint
_BIT_COUNT = _ROW_FREQUENCIES.size
_SHADING_SIGMA_PX = 1.2  # in grid samples; smoother variation is treated as shading
_MIN_SIMILARITY = 0.53  # (equal bits - different bits) / all bits
_CHUNK_ROW_COUNT = 512


def compute_fingerprints(cutouts: Sequence[SeedCutout]) -> Array:
    """Return a row of 49 bytes for each cutout. No image can be recovered from it."""
    signs = [_compute_texture_dct(cutout)[_ROW_FREQUENCIES, _COLUMN_FREQUENCIES] > 0 for cutout in cutouts]
    return np.packbits(np.array(signs, bool).reshape(len(cutouts), _BIT_COUNT), axis=1)


def compute_exact_fingerprints(inputs: Array) -> Array:
    """Return a row of 49 bytes for each of `inputs` that matches only identical values. Use it for non-image inputs."""
    digests = b"".join(hashlib.shake_128(row.tobytes()).digest(_BIT_COUNT // 8) for row in inputs)
    return np.frombuffer(digests, np.uint8).reshape(len(inputs), -1)


def match_fingerprints(queries: Array, references: Array | None) -> Array:
    """Return a mask of the fingerprints in `queries` that match any of `references`."""
    is_match = np.zeros(len(queries), bool)
    if references is None or not len(references):
        return is_match
    query_signs = np.unpackbits(queries, axis=1).astype(np.float32) * 2 - 1
    reference_signs = np.unpackbits(references, axis=1).astype(np.float32) * 2 - 1
    # Mirroring an image along an axis negates the coefficients with an odd frequency on that axis.
    unmirrored = np.zeros_like(_ROW_FREQUENCIES)
    for frequencies in (unmirrored, _ROW_FREQUENCIES, _COLUMN_FREQUENCIES, _ROW_FREQUENCIES + _COLUMN_FREQUENCIES):
        mirrored_signs = query_signs * (1 - 2 * (frequencies.ravel() % 2)).astype(np.float32)
        for start in range(0, len(queries), _CHUNK_ROW_COUNT):
            chunk = slice(start, start + _CHUNK_ROW_COUNT)
            similarity = (mirrored_signs[chunk] @ reference_signs.T).max(axis=1) / query_signs.shape[1]
            is_match[chunk] |= similarity >= _MIN_SIMILARITY
    return is_match


def _compute_texture_dct(cutout: SeedCutout) -> Array:
    row_count, column_count = cutout.pixels.shape[:2]
    seed_size = np.array([cutout.length_px, cutout.width_px]) / cutout.step_px
    # Resampling at twice the grid's resolution and then halving smooths small and large images equally.
    fine_size = np.array(_GRID_SHAPE[::-1]) * 2
    zoom = fine_size / seed_size
    shift = (fine_size - 1) / 2 - zoom * (np.array([column_count, row_count]) - 1) / 2
    resampled = cv2.warpAffine(cutout.pixels, np.column_stack([np.diag(zoom), shift]), fine_size.tolist())
    pixels = cv2.resize(resampled.astype(np.float32), _GRID_SHAPE[::-1], interpolation=cv2.INTER_AREA)
    alpha = pixels[..., 3] / 255
    interior = cv2.erode(alpha, np.ones((3, 3), np.uint8), borderValue=0) ** 4
    interior = interior * cv2.GaussianBlur(interior, (0, 0), 1)

    def blur_values(values: Array) -> Array:
        return cv2.GaussianBlur(values, (0, 0), _SHADING_SIGMA_PX)

    grey = cv2.cvtColor(pixels, cv2.COLOR_BGRA2GRAY) / np.maximum(alpha, 0.01)
    texture = grey - blur_values(grey * interior) / (blur_values(interior) + 1e-6)
    # Without local contrast normalization, one ridge that the whole variety shares would determine every sign.
    local_contrast = np.sqrt(cv2.GaussianBlur(texture**2 * interior, (0, 0), 1)) + 0.5
    return cv2.dct(texture / local_contrast * interior)
