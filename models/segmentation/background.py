"""The background model: the color of the empty belt, and the illumination that falls on it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray

UNITY_GAIN = 48  # gains are stored as uint8 multiples of 1/48, so the largest is 5.3
WHITE_LEVEL = 230  # the gray level to which the white reference is normalized, on every machine
CLIPPING_LEVEL = 253  # a channel at this level or above may be saturated
MAX_SHADOW_DEPTH = 0.62  # the largest fraction of the belt's brightness that a shadow or a stain may remove
_BAND_SHIFT = 4  # the belt is averaged over bands of 16 pixels in its direction of travel
_SINGLE_BAND_SHIFT = 30  # maps every row to band 0
_NOISE_MARGIN = 3.5  # times the median distance of empty-belt pixels from the belt's color
_MIN_BELT_LEVEL = 7.0  # a darker belt carries no information about the illumination
_MIN_CLIPPED_FRACTION = 0.02  # of the belt; a channel that saturates in more does not measure the illumination
_SEED_FILTER_RADIUS = 4  # in bands
_STAIN_FILTER_RADIUS = 14  # in bands
_TREND_DEGREES = (6, 2)  # of the polynomial that describes the illumination, along and across the belt


class BackgroundModel(NamedTuple):
    """The expected color and the flat-field gain of each pixel of an image without seeds.

    Image row y is described by `bands[y >> band_shift]`, which has one row each for blue, green, red and gain. The
    gain is `flat_field` in multiples of 1 / `UNITY_GAIN`, or 0 outside the region of interest. Both arrays describe the
    belt at a `light_level` of 1.
    """

    bands: Array
    flat_field: Array  # the float32 gain of crops, by band and column
    band_shift: int
    shadow_tolerance: float  # the fraction of the belt's brightness that a shadow may remove
    noise_threshold: float  # in gray levels; a smaller distance from the belt's color is noise
    white_balance: tuple[int, int, int] = (256, 256, 256)  # extra gain of blue, green and red in crops, in 256ths
    black_level: int = 0  # the camera's output without light
    light_level: float = 1.0  # the factor on the belt's color in the current image

    def scale_illumination(self, light_level: float) -> "BackgroundModel":
        """Return the model of the same belt with its illumination multiplied by `light_level`."""
        return self._replace(light_level=self.light_level * light_level)

    def restrict_to_region(self, region_px: tuple[int, int], travel_axis: int) -> "BackgroundModel":
        """Return the model in which only the pixels from `region_px[0]` to `region_px[1]` across the belt count."""
        bands = self.bands.copy()
        lane_gains = bands[:, 3] if travel_axis else bands[:, 3].T  # a sideways belt has one band for each lane
        lane_gains[: region_px[0]] = 0
        lane_gains[region_px[1] :] = 0
        return self._replace(bands=bands)

    def apply_white_reference(self, white_image: ImageArray, black_level: int) -> "BackgroundModel":
        """Return the model with the gains that make `white_image`, of a white card, uniform, neutral and standard."""
        illumination = cv2.blur(white_image.astype(np.float32), (15, 15)).reshape(white_image.shape) - black_level
        mean_color = np.maximum(np.broadcast_to(illumination.mean(axis=(0, 1)), 3), 1)
        luma_weights = np.array([29, 150, 77]) / 256  # the weights with which gray crops mix the channels
        center_rows = np.minimum(((2 * np.arange(len(self.bands)) + 1) << self.band_shift) // 2, len(white_image) - 1)
        levels = np.maximum((illumination[center_rows] * luma_weights).sum(axis=2), 1)
        bands = self.bands.copy()
        flat_field = _limit_gains(WHITE_LEVEL / levels)
        bands[:, 3] = np.round(UNITY_GAIN * flat_field)
        blue, green, red = (round(256 * float(mean_color @ luma_weights / channel)) for channel in mean_color)
        return self._replace(
            bands=bands, flat_field=flat_field, white_balance=(blue, green, red), black_level=black_level
        )


def estimate_belt_background(
    frames: Sequence[ImageArray], travel_axis: int, *, line_scan: bool = False
) -> BackgroundModel:
    """Estimate the background from `frames`, in which seeds must cover less than half of every lane.

    Grooves and streaks run along the belt, so detail is kept across it and averaged along it. A line-scan camera sees
    every line in the same light, so its model has a single band.
    """
    lines = np.stack([np.moveaxis(frame, travel_axis, 0) for frame in frames], axis=1)
    band_length = len(lines) if line_scan else 1 << _BAND_SHIFT
    sample_count = 400 if line_scan else 48  # lines per band
    stride = min(max(1, band_length * len(frames) // sample_count), band_length)
    band_samples = [
        lines[start : start + band_length : stride].reshape(-1, *lines.shape[2:])
        for start in range(0, len(lines), band_length)
    ]
    colors = _apply_median_filter(np.stack([_compute_median(samples) for samples in band_samples]), _SEED_FILTER_RADIUS)
    colors = _remove_stains(colors)
    distances = [
        np.linalg.norm(samples[:4] - color.astype(np.float32), axis=-1).ravel()
        for samples, color in zip(band_samples, colors, strict=True)
    ]
    sigma_across = max(colors.shape[1] / 40, 1)
    is_clipped = (colors >= CLIPPING_LEVEL).mean(axis=(0, 1)) > _MIN_CLIPPED_FRACTION
    has_clipped_channel = is_clipped.any() and not is_clipped.all()
    unblurred_levels = (colors[..., ~is_clipped] if has_clipped_channel else colors).mean(axis=2, dtype=np.float32)
    levels = cv2.GaussianBlur(unblurred_levels, (0, 0), sigma_across, sigmaY=0.5, borderType=cv2.BORDER_REPLICATE)
    shift = _SINGLE_BAND_SHIFT if line_scan else _BAND_SHIFT
    return build_grid_background(
        np.moveaxis(colors.round().clip(0, 255), 0, travel_axis),
        np.moveaxis(levels, 0, travel_axis),
        (0, shift) if travel_axis else (shift, 0),
        frames[0].shape[1],
        float(np.median(np.concatenate(distances))),
        reference_percentile=50 if has_clipped_channel else 90,  # the brightest lanes of such a belt are overexposed
    )


def build_uniform_background(color: Array, width: int, noise: float) -> BackgroundModel:
    """Return the model of a belt of one `color` in uniform light. `noise` is the sensor's, in gray levels."""
    bands = np.full((1, 4, width), UNITY_GAIN, np.uint8)
    bands[0, :3] = np.reshape(color, (-1, 1))
    shadow_tolerance = compute_shadow_tolerance(*bands[0, :3, 0].tolist())
    return BackgroundModel(
        bands, np.ones((1, width), np.float32), _SINGLE_BAND_SHIFT, shadow_tolerance, _NOISE_MARGIN * 1.5 * noise
    )


def build_grid_background(
    colors: Array,
    levels: Array,
    shifts: tuple[int, int],
    width: int,
    median_distance: float,
    reference_percentile: float = 90,
) -> BackgroundModel:
    """Return the model for grids of `colors` and brightness `levels`.

    A grid cell covers `1 << shifts[0]` rows and `1 << shifts[1]` columns of the image. The gain is 1 at the
    `reference_percentile` of `levels`.
    """
    levels = np.maximum(levels, _MIN_BELT_LEVEL)
    gains = _limit_gains(np.percentile(levels, reference_percentile) / levels)
    cells = np.empty((len(colors), 4, colors.shape[1]), np.uint8)
    cells[:, :3] = colors.swapaxes(1, 2)
    cells[:, 3] = np.round(gains * UNITY_GAIN)
    cell_indices = np.arange(width) >> shifts[1]
    bands = cells.take(cell_indices, axis=2)
    shadow_tolerance = compute_shadow_tolerance(*cells[:, :3].mean(axis=(0, 2)).tolist())
    return BackgroundModel(
        bands, gains.take(cell_indices, axis=1), shifts[0], shadow_tolerance, _NOISE_MARGIN * median_distance
    )


def _limit_gains(gains: Array) -> Array:
    """Return `gains` as float32, within the range that the bands can store."""
    return np.ascontiguousarray(np.clip(gains, 1 / UNITY_GAIN, 255 / UNITY_GAIN), np.float32)


def _remove_stains(colors: Array) -> Array:
    """Return the float32 `colors` of the bands without the marks that are too long for the filter against seeds.

    A long median filter would flatten the illumination along the belt, so that is fitted first and divided out.
    """
    if len(colors) <= 2 * _SEED_FILTER_RADIUS:
        return colors.astype(np.float32)
    trend = _fit_illumination_trend(colors.mean(axis=2))[..., None]
    return np.asarray(_apply_median_filter(colors / trend, _STAIN_FILTER_RADIUS) * trend)


def _fit_illumination_trend(levels: Array) -> Array:
    """Return a smooth factor for each element of `levels`, relative to its lane's median. Outliers have no effect."""
    ratios = (levels + _MIN_BELT_LEVEL) / (np.median(levels, axis=0) + _MIN_BELT_LEVEL)
    along, across = (
        np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, size), degree)
        for size, degree in zip(levels.shape, _TREND_DEGREES, strict=True)
    )
    stride = max(1, levels.shape[1] // 64)
    design = np.kron(along, across[::stride])
    samples = np.log(ratios[:, ::stride]).ravel()
    residuals = (np.log(ratios) - np.median(np.log(ratios), axis=1, keepdims=True))[:, ::stride].ravel()
    for _ in range(4):  # iteratively reweighted least squares
        weights = 1 / (1 + (residuals / (3 * np.median(np.abs(residuals)) + 0.005)) ** 2)
        coefficients = np.linalg.lstsq(design * weights[:, None], samples * weights, rcond=None)[0]
        residuals = samples - design @ coefficients
    return np.asarray(np.exp(along @ coefficients.reshape(along.shape[1], -1) @ across.T), np.float32)


def compute_shadow_tolerance(blue: float, green: float, red: float) -> float:
    """Return the shadow tolerance for a belt color: positive for blue and green, and 0 for gray, red and yellow.

    A shadow has the belt's hue, so it can be distinguished from a seed only if seeds do not have that hue.
    """
    blue_green_excess = (max(blue, green) - red) / (max(blue, green) + 20)
    return MAX_SHADOW_DEPTH * min(max((blue_green_excess - 0.25) / 0.3, 0.0), 1.0)


def _compute_median(stack: Array) -> Array:
    """Return the upper median along the first axis, in the dtype of `stack`."""
    median: Array = np.partition(stack, len(stack) // 2, axis=0)[len(stack) // 2]
    return median


def _apply_median_filter(bands: Array, radius: int) -> Array:
    """Filter along the belt, which removes seeds that dominate a few bands and keeps the illumination gradient."""
    padded = np.pad(bands, ((radius, radius), (0, 0), (0, 0)), mode="reflect")
    return _compute_median(np.stack([padded[offset : offset + len(bands)] for offset in range(2 * radius + 1)]))
