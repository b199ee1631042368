"""Streaming accumulation of one speckle measurement of the seeds in view.

WGD's weights are known only after the last frame, so the seeds' pixels are retained until then. Of the rest of each
frame, only sums over a sample of the tray are retained. They reveal disturbances that affect the whole image.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.speckle.activity_maps import compute_frame_difference, compute_series_map
from seedline.models.speckle.map_file import SeedMaps
from seedline.models.speckle.map_types import MapSpec
from seedline.models.speckle.regions import SeedRegion

_TRAY_SAMPLE_PX = 20_000
_CLEARANCE_PX = 8  # between a seed and the sampled tray pixels
_RUN_PX = 64  # the tray is sampled in runs of consecutive pixels, which share cache lines
_MAX_THREADS = 4
# The rows of the array that `_compute_frame_sums` returns.
_DIFFERENCE_ROW = 0
_LEVEL_ROW = 1
_SATURATED_ROW = 2


class SpeckleMeasurement:
    """Accumulates single-channel frames of the seeds in `regions`. Its length is the frame count.

    Each per-frame array has one column per region, and a last column for the tray.
    """

    def __init__(self, first_frame: Array, regions: Sequence[SeedRegion], white_level: int = 255) -> None:
        self.regions = regions
        self.white_level = white_level
        self.last_frame = first_frame
        index_arrays = [
            *(_compute_region_indices(region, first_frame.shape[1]) for region in regions),
            _sample_tray_indices(regions, first_frame.shape),
        ]
        self.pixel_counts = np.array([len(indices) for indices in index_arrays])
        self._pixel_indices = np.concatenate(index_arrays)
        self._bounds = np.concatenate([[0], np.cumsum(self.pixel_counts)])
        self._seed_pixels = bytearray()  # a bytearray grows without being copied
        self._frame_sums: list[Array] = []
        self._last_pixels = np.take(first_frame, self._pixel_indices)
        self._recording_id = int.from_bytes(hashlib.sha256(self._last_pixels.data).digest()[:8], "little")
        self.add_frame(first_frame)

    def __len__(self) -> int:
        return len(self._frame_sums)

    def add_frame(self, frame: Array) -> None:
        """Add the next `frame`."""
        pixels = np.take(frame, self._pixel_indices)
        self._frame_sums.append(
            _compute_frame_sums(self._last_pixels, pixels, self._bounds, round(0.99 * self.white_level))
        )
        self._seed_pixels += pixels[: self._bounds[-2]].data
        self._last_pixels = pixels
        self.last_frame = frame

    @property
    def mean_differences(self) -> Array:
        """The mean absolute difference between consecutive frames, per frame and column, on an 8-bit scale."""
        return np.asarray(self._compute_means(_DIFFERENCE_ROW)[1:] * 255 / self.white_level)

    @property
    def last_tray_difference(self) -> float:
        """The tray's entry in the last row of `mean_differences`."""
        return float(self._frame_sums[-1][_DIFFERENCE_ROW, -1] / max(self.pixel_counts[-1], 1) * 255 / self.white_level)

    @property
    def mean_levels(self) -> Array:
        """The mean grey level per frame and column, on an 8-bit scale."""
        return np.asarray(self._compute_means(_LEVEL_ROW) * 255 / self.white_level)

    @property
    def saturated_fractions(self) -> Array:
        """The fraction of saturated pixels per column, over all frames."""
        return np.asarray(self._compute_means(_SATURATED_ROW).mean(axis=0))

    def compute_activity(self, index: int, map_spec: MapSpec) -> Array:
        """Return the unfiltered map at each pixel of region `index`. WGD weights come from that region alone."""
        kind, frame_count = map_spec
        series = np.frombuffer(self._seed_pixels, self._last_pixels.dtype).reshape(len(self), -1)[:frame_count]
        differences = np.array([sums[_DIFFERENCE_ROW, index] for sums in self._frame_sums[1:frame_count]])
        return compute_series_map(series, kind, self._bounds[index], self._bounds[index + 1], differences)

    def compute_seed_maps(
        self, indices: Iterable[int], map_specs: Sequence[MapSpec], fps: float, *, simulated: bool
    ) -> list[SeedMaps]:
        """Compute the filtered and aligned maps in `map_specs` for the regions at `indices`, in parallel."""
        brightness = self.mean_levels.mean(axis=0)

        def compute_maps(index: int) -> SeedMaps:
            region = self.regions[index]
            maps = {
                map_spec: region.build_aligned_map(
                    self.compute_activity(index, map_spec)
                    * (255 / self.white_level if map_spec[0].is_in_grey_levels else 1)
                )
                for map_spec in map_specs
            }
            alpha = cv2.convertScaleAbs(region.build_aligned_map(np.full(region.area_px, 255)))
            return SeedMaps(maps, alpha, fps, float(brightness[index]), region.area_px, simulated, self._recording_id)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor:
            return list(executor.map(compute_maps, indices))

    def _compute_means(self, row: int) -> Array:
        return np.asarray(np.array([sums[row] for sums in self._frame_sums]) / np.maximum(self.pixel_counts, 1))


def scale_to_8_bit_range(image: Array, white_level: int) -> Array:
    """Scale `image` so that `white_level` becomes 255, without rounding.

    The limits of seed detection and of the quality checks assume that range.
    """
    return image if white_level == 255 else image * np.float32(255 / white_level)


def _compute_region_indices(region: SeedRegion, width_px: int) -> Array:
    rows, columns = np.nonzero(region.mask)
    return np.asarray((rows + region.box[0].start) * width_px + columns + region.box[1].start)


def _sample_tray_indices(regions: Sequence[SeedRegion], shape: tuple[int, ...]) -> Array:
    seed_mask = np.zeros(shape, np.uint8)
    for region in regions:
        cv2.fillConvexPoly(seed_mask, region.hull, (1,))
        cv2.polylines(seed_mask, [region.hull], True, (1,), 2 * _CLEARANCE_PX)
    tray_indices = np.flatnonzero(seed_mask == 0)
    return tray_indices.compress(
        np.arange(len(tray_indices)) // _RUN_PX % max(len(tray_indices) // _TRAY_SAMPLE_PX, 1) == 0
    )


def _compute_frame_sums(before: Array, after: Array, bounds: Array, saturation_level: int) -> Array:
    """Return the summed absolute difference, summed level and saturated pixel count between adjacent `bounds`."""
    slices = list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))
    differences = [compute_frame_difference(before[region_slice], after[region_slice]) for region_slice in slices]
    levels = [cv2.norm(after[region_slice], cv2.NORM_L1) for region_slice in slices]
    return np.array([differences, levels, np.diff(np.searchsorted(np.flatnonzero(after >= saturation_level), bounds))])
