"""The contrast of each pixel: its color distance from the background model.

The loops have no branches, so that they vectorize. The casts keep the vector elements narrow.
"""

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit, jit_inline, jit_no_refcount
from seedline.models.segmentation.background import UNITY_GAIN, BackgroundModel

MIN_CONTRAST = 11  # in gray levels, after flat-field correction
_WORD_ONES = 0x0001000100010001  # 1 in each 16-bit element of a word


@jit
def measure_contrast(image: ImageArray, background: BackgroundModel, contrast: Array, bitmap: Array) -> None:
    """Fill `contrast` with each pixel's distance from the belt and its shadows, or with 0 if that is within noise.

    `bitmap` receives one bit for each pixel, which is set if its contrast is not 0.
    """
    height, width, channel_count = image.shape
    lines = image.reshape(height, width * channel_count)
    shadow_tolerance = np.float32(background.shadow_tolerance)
    noise = np.uint16(min(background.noise_threshold + 0.5, 255))
    band = np.empty((4, width), np.uint8)
    for y in range(height):
        line = lines[y]
        output = contrast[y]
        if y & ((1 << background.band_shift) - 1) == 0:
            _scale_band(background.bands[y >> background.band_shift], background.light_level, band)
        blues = band[0]
        greens = band[1]
        reds = band[2]
        gains = band[3]
        if channel_count == 1:
            for x in range(width):
                delta = _subtract_absolute(line[x], greens[x])
                output[x] = _threshold_distance(_approximate_norm(delta, delta, delta), noise, gains[x])
        elif shadow_tolerance == 0:
            for x in range(width):
                delta_b = _subtract_absolute(line[3 * x], blues[x])
                delta_g = _subtract_absolute(line[3 * x + 1], greens[x])
                delta_r = _subtract_absolute(line[3 * x + 2], reds[x])
                output[x] = _threshold_distance(_approximate_norm(delta_b, delta_g, delta_r), noise, gains[x])
        else:
            for x in range(width):
                b = np.float32(line[3 * x])
                g = np.float32(line[3 * x + 1])
                r = np.float32(line[3 * x + 2])
                belt_b = np.float32(blues[x])
                belt_g = np.float32(greens[x])
                belt_r = np.float32(reds[x])
                # Scale the belt's color to fit the pixel best, within the shadow tolerance, and take the residual.
                norm = belt_b * belt_b + belt_g * belt_g + belt_r * belt_r + np.float32(1)
                scale = (b * belt_b + g * belt_g + r * belt_r) / norm
                scale = min(
                    max(scale, np.float32(1) - shadow_tolerance), np.float32(1) + shadow_tolerance / np.float32(3)
                )
                b = b - scale * belt_b
                g = g - scale * belt_g
                r = r - scale * belt_r
                distance = np.int32(min(np.sqrt(b * b + g * g + r * r), np.float32(255)) + np.float32(0.5))
                output[x] = _threshold_distance(np.uint16(distance), noise, gains[x])
        _pack_bits(output, bitmap[y])


@jit_no_refcount
def _scale_band(band: Array, light_level: float, scaled: Array) -> None:
    """Fill `scaled` with the colors and the gains of `band` at `light_level`."""
    for row in range(4):
        factor = np.float32(light_level if row < 3 else 1 / light_level)
        levels = band[row]
        output = scaled[row]
        for x in range(len(output)):
            output[x] = min(np.int32(np.float32(levels[x]) * factor + np.float32(0.5)), np.int32(255))


@jit
def update_bitmap(label_image: Array, bitmap: Array) -> None:
    """Clear the bit of each pixel whose contrast in `label_image` has been replaced by `SHADE_LABEL`."""
    words = label_image.reshape(-1).view(np.int64)
    bits = bitmap.reshape(-1)
    for index in range(len(bits)):
        if bits[index]:
            low = words[2 * index] >> 15 & _WORD_ONES
            high = words[2 * index + 1] >> 11 & _WORD_ONES << 4
            is_labeled = low | high
            is_labeled |= is_labeled >> 30
            bits[index] &= ~(is_labeled | is_labeled >> 15)


@jit_inline
def _pack_bits(levels: Array, bitmap: Array) -> None:
    """Set a bit for each nonzero level. Four levels are read as a word; adding 255 to a nonzero one sets its bit 8."""
    words = levels.view(np.int64)
    for index in range(len(bitmap)):
        low = (words[2 * index] + 255 * _WORD_ONES) >> 8 & _WORD_ONES
        high = (words[2 * index + 1] + 255 * _WORD_ONES) >> 4 & _WORD_ONES << 4
        bits = low | high
        bits |= bits >> 30
        bitmap[index] = bits | bits >> 15


@jit_inline
def _subtract_absolute(first: np.uint8, second: np.uint8) -> np.uint8:
    return np.uint8(max(first, second) - min(first, second))


@jit_inline
def _approximate_norm(blue: np.uint8, green: np.uint8, red: np.uint8) -> np.uint16:
    """Return the Euclidean norm to within 8%, from the largest component and the sum, without a square root."""
    largest = np.uint16(max(blue, green, red))
    total = np.uint16(np.uint16(blue) + np.uint16(green) + np.uint16(red))
    return np.uint16(min(np.uint16(np.uint16(18 * largest + 12 * total + 16) >> 5), np.uint16(255)))


@jit_inline
def _threshold_distance(distance: np.uint16, noise: np.uint16, gain: np.uint8) -> np.uint16:
    """Return `distance` times `gain`, or 0 unless `distance` exceeds `noise` and the result `MIN_CONTRAST`."""
    level = np.uint16(min(np.uint16(np.uint16(distance * np.uint16(gain)) // np.uint16(UNITY_GAIN)), np.uint16(255)))
    return level if (distance > noise) & (level > np.uint16(MIN_CONTRAST)) else np.uint16(0)
