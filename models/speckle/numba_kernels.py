"""Numba kernels for the activity maps. Each processes the columns of `series` that begin at `start`.

The kernels read the series in its own dtype, one tile of columns at a time, so that their sums stay in the cache.
"""

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit, jit_inline

_TILE_PX = 16_384
_MOMENTS_TILE_PX = 2048
_HISTOGRAM_TILE_PX = 256
_MIN_DENOMINATOR = np.float32(1e-30)  # makes 0/0 evaluate to 0


@jit_inline
def _compute_absolute_difference(first: int, second: int) -> int:
    return max(first, second) - min(first, second)


@jit
def sum_frame_differences(series: Array, start: int, stop: int) -> Array:
    """Return, for each pair of consecutive frames, the summed absolute difference from `start` to `stop`."""
    sums = np.zeros(len(series) - 1, np.int64)
    for frame in range(len(sums)):
        for left in range(start, stop, _TILE_PX):
            right = min(left + _TILE_PX, stop)
            before = series[frame, left:right]
            after = series[frame + 1, left:right]
            total = np.uint32(0)  # a tile cannot overflow uint32, which vectorizes best
            for pixel in range(len(before)):
                total = np.uint32(total + _compute_absolute_difference(before[pixel], after[pixel]))
            sums[frame] += total
    return sums


@jit
def accumulate_wgd(series: Array, start: int, weights: Array, values: Array) -> None:
    """Add each pixel's absolute frame differences, multiplied by `weights`, to `values`."""
    for left in range(0, len(values), _TILE_PX):
        sums = values[left : left + _TILE_PX]
        for frame in range(len(weights)):
            before = series[frame, start + left :]
            after = series[frame + 1, start + left :]
            weight = weights[frame]
            for pixel in range(len(sums)):
                sums[pixel] += weight * np.int32(_compute_absolute_difference(before[pixel], after[pixel]))


@jit
def accumulate_fujii(series: Array, start: int, values: Array) -> None:
    """Add each pixel's absolute frame differences, divided by the sum of both levels, to `values`."""
    for left in range(0, len(values), _TILE_PX):
        sums = values[left : left + _TILE_PX]
        for frame in range(len(series) - 1):
            before = series[frame, start + left :]
            after = series[frame + 1, start + left :]
            for pixel in range(len(sums)):
                level_sum = np.float32(before[pixel]) + np.float32(after[pixel])
                difference = np.float32(_compute_absolute_difference(before[pixel], after[pixel]))
                sums[pixel] += difference / max(level_sum, _MIN_DENOMINATOR)


@jit
def accumulate_moments(series: Array, start: int, origins: Array, sums: Array, squares: Array) -> None:
    """Add each pixel's first and second moments about `origins` to `sums` and `squares`.

    The origin is a level that the pixel had, which avoids cancellation and gives exactly 0 for a constant pixel.
    """
    for left in range(0, len(sums), _MOMENTS_TILE_PX):
        origin = origins[left : left + _MOMENTS_TILE_PX]
        tile_sums = sums[left:]
        tile_squares = squares[left:]
        for frame in range(len(series)):
            levels = series[frame, start + left :]
            for pixel in range(len(origin)):
                offset = np.float64(levels[pixel]) - np.float64(origin[pixel])
                tile_sums[pixel] += offset
                tile_squares[pixel] += offset * offset


@jit
def compute_gd_by_counting(series: Array, start: int, values: Array) -> None:
    """Compute the GD map of an 8-bit `series` from per-pixel histograms, into the zeroed `values`.

    If c of a pixel's N values are at most some level, then c (N - c) pairs span the step above that level.
    """
    frame_count = len(series)
    counts = np.empty((256, _HISTOGRAM_TILE_PX + 32), np.uint16)  # padded so that the rows do not share cache sets
    for left in range(0, len(values), _HISTOGRAM_TILE_PX):
        means = values[left : left + _HISTOGRAM_TILE_PX]
        counts[:] = 0
        for frame in range(frame_count):
            levels = series[frame, start + left :]
            for pixel in range(len(means)):
                counts[levels[pixel], np.uintp(pixel)] += 1
        cumulative_counts = np.zeros(len(means), np.int32)
        for level in range(255):
            for pixel in range(len(means)):
                cumulative_counts[pixel] += counts[level, pixel]
                means[pixel] += np.int32(cumulative_counts[pixel] * np.int32(frame_count - cumulative_counts[pixel]))
        means /= frame_count * (frame_count - 1) / 2
