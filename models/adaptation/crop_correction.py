"""Applying a photometric correction to crops."""

from functools import lru_cache

import numpy as np

from seedline.models.adaptation.correction import MAX_LOG_FALL_OFF, NO_CORRECTION, PhotometricCorrection
from seedline.models.arrays import Array
from seedline.models.crop_format import CROP_CHANNEL_COUNT
from seedline.models.jit import jit, to_int64

_GAIN_ONE = 1 << 10  # 1.0 in the fixed-point format of gains
_CURVE_SCALE = 16  # the response curve's output has four fractional bits


def correct_crops(crops: Array, correction: PhotometricCorrection, positions: Array | None = None) -> Array:
    """Return `crops` as the camera of the training images would have seen them. `crops` is not modified.

    `positions` run from -1 to 1 across the belt. Without them, the fall-off is not corrected.
    """
    if correction == NO_CORRECTION or not len(crops):
        return crops
    gains = np.full((len(crops), 3), _GAIN_ONE) / correction.gains_bgr
    if correction.fall_off and positions is not None:
        gains *= np.exp(-correction.compute_log_fall_off(positions).clip(-MAX_LOG_FALL_OFF, MAX_LOG_FALL_OFF))[:, None]
    corrected = np.array(crops, order="C")
    _apply_curve(corrected.reshape(len(crops), -1), _build_curve(correction.gamma), gains.round().astype(np.int64))
    return corrected


@lru_cache(maxsize=8)
def _build_curve(gamma: float) -> Array:
    return np.asarray((_CURVE_SCALE * 255 * (np.arange(256) / 255) ** (1 / gamma)).round().astype(np.int64))


@jit
def _apply_curve(crops: Array, curve: Array, gains: Array) -> None:
    """Apply `curve` and each crop's `gains` in place. The arithmetic is integer, so every CPU rounds identically."""
    divisor = _GAIN_ONE * _CURVE_SCALE
    for index in range(len(crops)):
        crop = crops[index]
        for start in range(0, len(crop), CROP_CHANNEL_COUNT):
            alpha = to_int64(crop[start + 3])
            if alpha == 255:
                for channel in range(3):
                    level = (curve[crop[start + channel]] * gains[index, channel] + divisor // 2) // divisor
                    crop[start + channel] = min(level, 255)
            elif alpha:  # the colors are premultiplied by alpha, and the curve applies to the color itself
                for channel in range(3):
                    color = min((255 * to_int64(crop[start + channel]) + alpha // 2) // alpha, 255)
                    level = min((curve[color] * gains[index, channel] + divisor // 2) // divisor, 255)
                    crop[start + channel] = (level * alpha + 127) // 255
