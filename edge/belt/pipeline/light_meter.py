"""Measuring the illumination from the brightness of the belt, to follow lamps as they warm up and age."""

import math

import numpy as np

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.models.arrays import Array, ImageArray
from seedline.models.segmentation.background import BackgroundModel

_SAMPLES_ALONG = 16
_SAMPLES_ACROSS = 32
# A channel of the belt outside these gray levels carries no information about the light.
_MIN_BELT_LEVEL = 25
_MAX_BELT_LEVEL = 240
_INLIER_FACTOR = 3  # times the median absolute deviation of the samples


class LightMeter:
    """Compares a grid of a frame's pixels with the background model, in the belt's brightest unsaturated channel."""

    def __init__(self, geometry: CameraGeometry, background: BackgroundModel) -> None:
        along = _spread_indices(0, geometry.shape[geometry.travel_axis], _SAMPLES_ALONG)
        across = _spread_indices(*geometry.region_bounds_px, _SAMPLES_ACROSS)
        rows, columns = (across, along) if geometry.travel_axis else (along, across)
        belt = background.bands[rows[:, None] >> background.band_shift, : geometry.shape[2], columns].astype(np.float32)
        levels = belt.mean(axis=(0, 1))
        is_unsaturated = np.percentile(belt, 90, axis=(0, 1)) < _MAX_BELT_LEVEL
        channel = int(np.argmax(np.where(is_unsaturated, levels, levels / 20)))
        self._sample_indices = np.ravel_multi_index((rows[:, None], columns, channel), geometry.shape)
        self._travel_axis = geometry.travel_axis
        self._reference_levels = np.maximum(belt[..., channel], 1) if levels[channel] > _MIN_BELT_LEVEL else None

    def measure_light_level(self, image: ImageArray) -> float:
        """Return the light level as a fraction of the background model's. Seeds and stains are ignored.

        It is the mean of the samples near the median, which resolves fractions of a gray level.
        """
        ratios = np.sort(self._compute_ratios(image), axis=None)
        half_count = len(ratios) // 2
        median = ratios[half_count]
        radius = _INLIER_FACTOR * np.partition(np.abs(ratios - median), half_count)[half_count]
        inliers = ratios[ratios.searchsorted(median - radius) : ratios.searchsorted(median + radius, "right")].tolist()
        return round(math.fsum(inliers) / len(inliers), 4)

    def measure_unevenness(self, image: ImageArray) -> float:
        """Return the largest relative difference between one lane's light and the median, as window dirt causes."""
        lane_ratios = np.median(self._compute_ratios(image), axis=self._travel_axis)
        return float(np.abs(lane_ratios / max(np.median(lane_ratios), 0.01) - 1).max())

    def _compute_ratios(self, image: ImageArray) -> Array:
        if self._reference_levels is None:
            return np.ones(self._sample_indices.shape)
        return np.asarray(image.take(self._sample_indices) / self._reference_levels)


def _spread_indices(start: int, end: int, count: int) -> Array:
    """Return the centers of `count` equal intervals from `start` to `end`."""
    return np.asarray(start + (np.arange(count) + 0.5) / count * (end - start), int)
