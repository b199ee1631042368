"""Computation of WGD, GD, Fujii and LSTCA activity maps, for a range of pixels or for full frames.

A *series* is a 2D array with a row per frame and a column per pixel, of 8-bit or 16-bit integers or of floats.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.speckle.map_types import MapKind

_AVERAGING_TILE_PX = 131_072
_SORTING_TILE_PX = 1024
_CHUNK_BYTES = 16 << 20
_STRIP_BYTES = 63_000_000  # not a power of two, with which a strip's rows would share cache sets


def compute_series_map(series: Array, kind: MapKind, start: int, stop: int, differences: Array | None = None) -> Array:
    """Return the map of the columns from `start` to `stop` of `series`.

    `differences` is the sum over those columns of the absolute difference between consecutive frames. WGD of a float
    series requires it.
    """
    if kind in IncrementalMap.KINDS:
        incremental_map = IncrementalMap(kind, series[0, start:stop])
        incremental_map.add_frames(series, start)
        return incremental_map.compute_values()
    if kind is MapKind.GD and series.dtype != np.uint8:
        return _compute_gd_by_sorting(series[:, start:stop])
    if series.dtype.kind == "f":
        assert differences is not None
        return compute_wgd_by_averaging(series[:, start:stop], compute_frame_weights(differences))
    from seedline.models.speckle import numba_kernels

    values = np.zeros(stop - start)
    if kind is MapKind.GD:
        numba_kernels.compute_gd_by_counting(series, start, values)
    else:
        differences = numba_kernels.sum_frame_differences(series, start, stop) if differences is None else differences
        numba_kernels.accumulate_wgd(series, start, compute_frame_weights(differences), values)
    return values


class IncrementalMap:
    """Accumulates a Fujii or LSTCA map. These are sums over time, so no frame has to be retained."""

    KINDS = (MapKind.FUJII, MapKind.LSTCA)

    def __init__(self, kind: MapKind, first_frame: Array) -> None:
        self._kind = kind
        self._first_frame = first_frame
        self._frame_count = 1
        self._sums, self._squares = np.zeros((2, len(first_frame)))

    def add_frames(self, series: Array, start: int = 0) -> None:
        """Accumulate the columns of `series` from `start`. Its first row must be the last frame already added."""
        from seedline.models.speckle import numba_kernels

        self._frame_count += len(series) - 1
        if self._kind is MapKind.FUJII:
            numba_kernels.accumulate_fujii(series, start, self._sums)
        else:
            numba_kernels.accumulate_moments(series[1:], start, self._first_frame, self._sums, self._squares)

    def compute_values(self) -> Array:
        """Return the map of the frames added so far."""
        if self._kind is MapKind.FUJII:
            return np.asarray(self._sums * (200 / (self._frame_count - 1)))
        offsets = self._sums / self._frame_count
        deviations = np.sqrt(self._squares / self._frame_count - offsets**2)
        means = self._first_frame + offsets
        return np.asarray(np.divide(deviations, means, out=deviations, where=means > 0))


def compute_frame_weights(differences: Array) -> Array:
    """Return the WGD weights, which grow with the distance of each of `differences` from their mean."""
    if differences.min() == differences.max():
        return np.ones(len(differences))
    weights: Array = -np.expm1(-(((differences - differences.mean()) / differences.std()) ** 2) / 2)
    return np.asarray(weights / weights.max())


def compute_frame_difference(before: Array, after: Array) -> float:
    """Return the sum of absolute differences between two frames."""
    return cv2.norm(before, after, cv2.NORM_L1)


def compute_wgd_by_averaging(series: Array, weights: Array) -> Array:
    """Return the WGD map of `series`, computed with OpenCV's running mean.

    On full frames this is as fast as the Numba kernel, which takes longer to load than to run.
    """
    alphas = np.divide(weights, np.cumsum(weights), out=np.zeros(len(weights)), where=weights > 0).tolist()
    mean = np.zeros((1, series.shape[1]))
    for left in range(0, series.shape[1], _AVERAGING_TILE_PX):
        tile = slice(left, left + _AVERAGING_TILE_PX)
        for (before, after), alpha in zip(itertools.pairwise(series[:, None, tile]), alphas, strict=True):
            cv2.accumulateWeighted(cv2.absdiff(before, after), mean[:, tile], alpha)
    return np.asarray(mean[0] * weights.sum())


def _compute_gd_by_sorting(series: Array) -> Array:
    """Return the GD map by sorting: the value of rank k is the larger in k pairs and the smaller in N - 1 - k."""
    frame_count = len(series)
    sums = np.zeros(series.shape[1])
    coefficients = (2 * np.arange(frame_count) - (frame_count - 1)).astype(float)
    for left in range(0, len(sums), _SORTING_TILE_PX):
        ranked = series[:, left : left + _SORTING_TILE_PX].copy().T.copy()
        ranked.sort()
        sums[left : left + _SORTING_TILE_PX] = np.einsum("pf,f->p", ranked - ranked[:, :1], coefficients)
    return sums / (frame_count * (frame_count - 1) / 2)


def compute_full_frame_map(frames: Iterable[Array], kind: MapKind, read_strip: Callable[[int, int], Array]) -> Array:
    """Return the unfiltered map of `frames`, in memory that does not grow with their number.

    Fujii and LSTCA need one pass. WGD's weights and GD's ranks are known only after the last frame, so those two make a
    second pass through `read_strip(start, stop)`, which must return the series of that range of pixels.
    """
    remaining_frames = iter(frames)
    first_frame = next(remaining_frames)
    before = first_frame
    if kind in IncrementalMap.KINDS:
        incremental_map = IncrementalMap(kind, first_frame.ravel())
        for series in _iterate_chunks(first_frame, remaining_frames):
            incremental_map.add_frames(series)
        return incremental_map.compute_values().reshape(first_frame.shape)
    differences = []
    for frame in remaining_frames:
        differences.append(compute_frame_difference(before, frame) if kind is MapKind.WGD else 0)
        before = frame
    weights = compute_frame_weights(np.array(differences))
    values = np.empty(first_frame.size)
    strip_width = _STRIP_BYTES // (len(differences) + 1) // first_frame.itemsize
    for start in range(0, first_frame.size, strip_width):
        stop = min(start + strip_width, first_frame.size)
        if kind is MapKind.WGD:
            values[start:stop] = compute_wgd_by_averaging(read_strip(start, stop), weights)
        else:
            values[start:stop] = compute_series_map(read_strip(start, stop), kind, 0, stop - start)
    return values.reshape(first_frame.shape)


def _iterate_chunks(first_frame: Array, remaining_frames: Iterable[Array]) -> Iterator[Array]:
    """Yield series of a few frames, each starting with the last frame of the previous one."""
    series = np.empty((_CHUNK_BYTES // first_frame.nbytes + 2, first_frame.size), first_frame.dtype)
    count = 1
    series[0] = first_frame.ravel()
    for frame in remaining_frames:
        series[count] = frame.ravel()
        count += 1
        if count == len(series):
            yield series
            series[0] = series[-1]
            count = 1
    yield series[:count]
