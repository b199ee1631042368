"""The appearance of a seed crop as four numbers, and their typical values for each class of a model.

The numbers are the mean logarithms of blue, green and red, and the logarithm of the contrast. A camera that outputs
`gain * level ** gamma` changes them linearly, so its gains and gamma can be fitted from them. They are measured on
averaged blocks inside the seed, so that blur, noise and the seed's rim barely affect them.
"""

import math

import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CROP_CHANNEL_COUNT
from seedline.models.jit import jit

FEATURE_COUNT = 4
CONTRAST = 3  # the index of the contrast among the features
_BLOCKS_PER_CROP = 280
_MIN_BLOCK_ALPHA = 250
_MIN_BLOCK_COUNT = 6
_MIN_CONTRAST = 0.005
_STEPS_PER_LEVEL = 4
# The logarithm of a level as a fraction of white. Levels below 2 are mostly noise, and would dominate the mean.
_LOG_LEVELS = np.log(np.maximum(np.arange(256 * _STEPS_PER_LEVEL) / _STEPS_PER_LEVEL, 2) / 255).round(6)


def measure_appearance(crops: Array) -> Array:
    """Return the features of each of `crops`. The row of a seed that is too small to measure is NaN."""
    features = np.empty((len(crops), FEATURE_COUNT))
    block_px = max(round(math.sqrt(crops.shape[1] * crops.shape[2] / _BLOCKS_PER_CROP)), 1)
    _measure_crops(np.ascontiguousarray(crops), block_px, _LOG_LEVELS, features)
    return features


@jit
def _measure_crops(crops: Array, block_px: int, log_levels: Array, features: Array) -> None:
    row_count, column_count = crops.shape[1:3]
    column_sums = np.empty(column_count * CROP_CHANNEL_COUNT, np.int32)
    for index in range(len(crops)):
        rows = crops[index].reshape(row_count, -1)
        totals = features[index]
        totals[:] = 0
        block_count = 0
        for top in range(0, row_count - block_px + 1, block_px):
            column_sums[:] = 0
            for row in range(top, top + block_px):
                for offset in range(len(column_sums)):
                    column_sums[offset] += rows[row, offset]
            for left in range(0, column_count - block_px + 1, block_px):
                alpha = _sum_block(column_sums, left, block_px, 3)
                if alpha < _MIN_BLOCK_ALPHA * block_px * block_px:
                    continue
                scale = 255.0 * _STEPS_PER_LEVEL / alpha
                log_luminance = 0.0
                for channel in range(3):
                    step = int(_sum_block(column_sums, left, block_px, channel) * scale + 0.5)
                    log_level = log_levels[min(step, len(log_levels) - 1)]
                    totals[channel] += log_level
                    log_luminance += log_level / 3
                totals[CONTRAST] += log_luminance * log_luminance
                block_count += 1
        if block_count < _MIN_BLOCK_COUNT:
            totals[:] = np.nan
            continue
        totals /= block_count
        variance = totals[CONTRAST] - ((totals[0] + totals[1] + totals[2]) / 3) ** 2
        totals[CONTRAST] = 0.5 * math.log(max(variance, _MIN_CONTRAST**2))


@jit
def _sum_block(column_sums: Array, left: int, block_px: int, channel: int) -> int:
    total = 0
    for column in range(left, left + block_px):
        total += column_sums[column * CROP_CHANNEL_COUNT + channel]
    return total
