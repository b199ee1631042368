"""Quality checks of a speckle measurement.

Motion and flicker are indistinguishable from biological activity, and WGD gives outlier frames the largest weights.
"""

import math

import numpy as np

from seedline.models.arrays import Array
from seedline.models.speckle.measurement import SpeckleMeasurement, scale_to_8_bit_range
from seedline.models.speckle.regions import find_regions

MAX_SATURATED_FRACTION = 0.05
MIN_GREY_LEVEL = 3.0  # of 255; below it the laser is effectively off
# A frame difference is a spike if it exceeds this multiple of the median.
_TRAY_SPIKE_RATIO = 1.5
_SEED_SPIKE_RATIO = 1.7
_MIN_SPIKE_LEVELS = 0.25  # so that one flickering pixel in a noise-free image is not a spike
_MEDIAN_RADIUS_FRAMES = 4  # a seed's median is local in time, because its activity varies
_MAX_FLICKER_FRACTION = 0.15
_MAX_SHIFT_FRACTION = 0.04  # of a seed's length


def find_measurement_faults(measurement: SpeckleMeasurement) -> list[str]:
    """Return a message with cause and remedy for each fault that invalidates the whole `measurement`."""
    differences = measurement.mean_differences
    levels = measurement.mean_levels
    pixel_weights = measurement.pixel_counts / measurement.pixel_counts.sum()
    seed_columns = slice(-1) if measurement.regions else slice(None)
    faults = []
    if (
        level := np.average(levels.mean(axis=0)[seed_columns], weights=measurement.pixel_counts[seed_columns])
    ) < MIN_GREY_LEVEL:
        return [f"The image is nearly black, at {level:.1f} of 255. Check the laser, or increase the exposure."]
    if (
        saturated_fraction := np.average(
            measurement.saturated_fractions[seed_columns], weights=measurement.pixel_counts[seed_columns]
        )
    ) > MAX_SATURATED_FRACTION:
        faults.append(
            f"{saturated_fraction:.0%} of the pixels are saturated, which hides activity. Shorten the exposure."
        )
    frame_levels = levels @ pixel_weights
    if len(
        frame_indices := np.flatnonzero(
            np.abs(frame_levels - np.median(frame_levels)) > _MAX_FLICKER_FRACTION * np.median(frame_levels)
        )
    ):
        faults.append(
            f"The light changed at {_format_frames(frame_indices)}. Let the laser warm up, and block ambient light."
        )
    elif len(frame_indices := np.flatnonzero(_detect_impacts(differences))):
        faults.append(
            f"The image jumped at {_format_frames(frame_indices + 1)}, which indicates an impact. Damp the bench."
        )
    if len(frame_indices := np.flatnonzero(differences @ pixel_weights == 0)):
        faults.append(
            f"The image repeats at {_format_frames(frame_indices + 1)}, so frames were dropped. Lower the frame rate."
        )
    return faults


def find_seed_faults(measurement: SpeckleMeasurement, blur_px: float) -> list[str]:
    """Return "moved", "saturated" or "" for each region of `measurement`."""
    last_frame = scale_to_8_bit_range(measurement.last_frame, measurement.white_level)
    last_regions = (
        find_regions(last_frame, blur_px, float(np.median(measurement.pixel_counts[:-1])))
        if measurement.regions
        else []
    )
    spikes = _detect_spikes(measurement.mean_differences)
    saturated = measurement.saturated_fractions
    faults = []
    for index, region in enumerate(measurement.regions):
        shift_px = min((math.dist(region.centre, other.centre) for other in last_regions), default=math.inf)
        has_moved = spikes[:, index].any() or shift_px > max(blur_px, _MAX_SHIFT_FRACTION * region.rectangle[1][0])
        faults.append("moved" if has_moved else "saturated" if saturated[index] > 2 * MAX_SATURATED_FRACTION else "")
    return faults


def _detect_impacts(differences: Array) -> Array:
    """Return a mask of the frames in which the tray's difference spikes, or those of many seeds do.

    The second condition is needed for a black tray, which shows no speckle.
    """
    tray_differences = differences[:, -1]
    spike_counts = _detect_spikes(differences[:, :-1]).sum(axis=1)
    return np.asarray(
        (tray_differences > _TRAY_SPIKE_RATIO * np.median(tray_differences) + _MIN_SPIKE_LEVELS)
        | (spike_counts > max(differences.shape[1] / 3, 2))
    )


def _detect_spikes(differences: Array) -> Array:
    padded = np.pad(differences, ((_MEDIAN_RADIUS_FRAMES, _MEDIAN_RADIUS_FRAMES), (0, 0)), "reflect")
    medians = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * _MEDIAN_RADIUS_FRAMES + 1, axis=0), axis=2)
    return np.asarray(differences > _SEED_SPIKE_RATIO * medians + _MIN_SPIKE_LEVELS)


def _format_frames(indices: Array) -> str:
    """Describe the frames at `indices` by their one-based numbers."""
    return f"frame {indices[0] + 1}" + (f" and {len(indices) - 1} more" if len(indices) > 1 else "")
