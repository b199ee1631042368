"""The two measurements that distinguish an object from a mark on the belt: its color and the sharpness of its edge.

A shadow, a stain or a scratch multiplies the belt's color by a factor, and glare adds white to it. The chroma residual
of a pixel is what remains after both are fitted. An object of the belt's own hue has no residual, but unlike a shadow
it has a sharp edge, and unlike a scratch it is wide.
"""

from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit_inline, jit_no_refcount, to_int64
from seedline.models.segmentation.background import CLIPPING_LEVEL, MAX_SHADOW_DEPTH, UNITY_GAIN, BackgroundModel

_MAX_GLARE_FRACTION = np.float32(0.4)  # of the belt's brightest channel
_MIN_CLIPPING_HEADROOM = 0.3  # a clipped channel of the belt may be brighter than its reading by this fraction
_CLIPPED_WEIGHT = np.float32(1e-3)  # of a clipped channel in the fit
_MIN_SCALE = np.float32(1 - MAX_SHADOW_DEPTH)
# A seed can have the hue of a gray belt. Beyond these factors on the belt's color, a pixel counts as an object's.
_MIN_GRAY_SCALE = np.float32(0.44)
_MAX_GRAY_SCALE = np.float32(1.1)  # in addition to glare
_GRAY_SCALE_RAMP = 0.1  # the distance beyond those limits at which the whole contrast counts
_MIN_RESIDUAL = 4.5  # in gray levels
_RESIDUAL_NOISE_FRACTION = 0.55  # of the noise threshold: about three standard deviations of one channel
_RESIDUAL_CONTRAST_FRACTION = np.float32(0.06)  # of a pixel's contrast, because a real shadow is slightly tinted
_RESIDUAL_GAIN = 1.5  # brings a chroma residual to about the scale of the contrast that it replaces

_MIN_STEP_LEVEL = 14.0  # in gray levels, summed over three channels
_STEP_NOISE_FACTOR = 2.2  # times the noise threshold
# One channel counts three times, so its noise does not average out.
_MIN_MONO_STEP_LEVEL = 24.0
_MONO_STEP_NOISE_FACTOR = 7.0
_MIN_STEP_SHARPNESS = 0.55  # the change over 2 pixels divided by the change over 6; a blur of sigma 1.3 gives this
_STEP_NOISE_MARGIN = 0.25  # of the smallest step, so that noise does not make a soft edge sharp
_MIN_PLATEAU_FRACTION = 0.6  # of the step, which must remain farther inside
OUTER_RADIUS = 3  # in samples from the edge, like the next
PLATEAU_RADIUS = 6

_ZERO = np.float32(0)
_ONE = np.float32(1)
_FULL_SCALE = np.float32(255)


class ResidualParameters(NamedTuple):
    """The scalars of a `BackgroundModel` that the chroma residual depends on."""

    light_level: np.float32
    clipping_headroom: np.float32
    noise_threshold: np.float32
    gain_factor: np.float32  # converts a gain of the bands to the factor from a residual to a contrast
    ramp_slope: np.float32  # 0 on a blue or green belt


@jit_inline
def compute_residual_parameters(background: BackgroundModel) -> ResidualParameters:
    """Return the parameters of `measure_chroma_residuals` for `background`."""
    return ResidualParameters(
        np.float32(background.light_level),
        np.float32(_MIN_CLIPPING_HEADROOM + background.shadow_tolerance),
        np.float32(max(_RESIDUAL_NOISE_FRACTION * background.noise_threshold, _MIN_RESIDUAL)),
        np.float32(_RESIDUAL_GAIN / (UNITY_GAIN * background.light_level)),
        np.float32((background.shadow_tolerance == 0) / _GRAY_SCALE_RAMP),
    )


@jit_no_refcount
def measure_chroma_residuals(
    line: Array, band: Array, contrasts: Array, start: int, end: int, parameters: ResidualParameters, residuals: Array
) -> None:
    """Fill `residuals` from column `start` to `end` of one color image row, whose flattened pixels are `line`.

    A residual is scaled like a contrast, does not exceed the pixel's contrast, and is 0 if it is within noise.
    """
    light_level, headroom, noise_threshold, gain_factor, ramp_slope = parameters
    pixels = line[3 * start :]
    belt_blues = band[0, start:]
    belt_greens = band[1, start:]
    belt_reds = band[2, start:]
    gains = band[3, start:]
    levels = contrasts[start:]
    output = residuals[start:end]
    for x in range(len(output)):
        blue = _load_channel(pixels[3 * x], belt_blues[x], light_level, headroom)
        green = _load_channel(pixels[3 * x + 1], belt_greens[x], light_level, headroom)
        red = _load_channel(pixels[3 * x + 2], belt_reds[x], light_level, headroom)
        max_glare = _MAX_GLARE_FRACTION * max(blue.belt, green.belt, red.belt)
        glare = max(min(blue.max_glare, green.max_glare, red.max_glare, max_glare), _ZERO)
        product = blue.weight * (blue.pixel - glare) + green.weight * (green.pixel - glare)
        product += red.weight * (red.pixel - glare)
        norm = blue.weight * blue.belt + green.weight * green.belt + red.weight * red.belt + _CLIPPED_WEIGHT
        scale = product / norm
        object_fraction = min(ramp_slope * max(_MIN_GRAY_SCALE - scale, scale - _MAX_GRAY_SCALE), _ONE)
        scale = max(scale, _MIN_SCALE)
        squares = _compute_squared_error(blue, scale, glare) + _compute_squared_error(green, scale, glare)
        residual = np.sqrt(squares + _compute_squared_error(red, scale, glare))
        contrast = min(np.float32(levels[x]), _FULL_SCALE)
        level = min(residual * gain_factor * np.float32(gains[x]), contrast)
        level = level if residual > noise_threshold + _RESIDUAL_CONTRAST_FRACTION * contrast else _ZERO
        output[x] = np.int32(max(level, object_fraction * contrast))


@jit_inline
def is_clearly_chromatic(line: Array, band: Array, x: int, contrast: int, parameters: ResidualParameters) -> bool:
    """Return whether blue and red alone prove that column `x` has a chroma residual. This is much faster."""
    blue = np.float32(line[np.uintp(3 * x)])
    red = np.float32(line[np.uintp(3 * x + 2)])
    belt_blue = np.float32(band[0, np.uintp(x)])
    belt_red = np.float32(band[2, np.uintp(x)])
    is_unclipped = max(blue, red, belt_blue, belt_red) < CLIPPING_LEVEL
    has_glare = blue > parameters.light_level * belt_blue and red > parameters.light_level * belt_red
    threshold = parameters.noise_threshold + _RESIDUAL_CONTRAST_FRACTION * np.float32(contrast)
    cross_product = blue * belt_red - red * belt_blue
    has_residual = cross_product**2 > threshold**2 * (belt_blue**2 + belt_red**2)
    return bool(is_unclipped and has_residual and not has_glare)


class _Channel(NamedTuple):
    """One color channel of one pixel."""

    pixel: np.float32
    belt: np.float32  # in the current light
    max_belt: np.float32  # higher than `belt` if that is clipped
    weight: np.float32  # of `pixel` in the least-squares fit of the belt's brightness
    max_glare: np.float32  # the most white light that can have been added


@jit_inline
def _load_channel(pixel_level: int, belt_level: int, light_level: np.float32, headroom: np.float32) -> _Channel:
    pixel = np.float32(pixel_level)
    reference = np.float32(belt_level)
    belt = reference * light_level
    clipping_level = np.float32(CLIPPING_LEVEL)
    max_belt = belt * (_ONE + (headroom if reference >= clipping_level else _ZERO))
    weight = belt * (_CLIPPED_WEIGHT if max(pixel, reference) >= clipping_level else _ONE)
    return _Channel(pixel, belt, max_belt, weight, _FULL_SCALE if pixel >= clipping_level else pixel - belt)


@jit_inline
def _compute_squared_error(channel: _Channel, scale: np.float32, glare: np.float32) -> np.float32:
    """Return the squared distance of the pixel from the range of levels that the belt can have in `channel`."""
    minimum = min(scale * channel.belt + glare, _FULL_SCALE)
    error = channel.pixel - min(max(channel.pixel, minimum), scale * channel.max_belt + glare)
    return error * error


@jit_inline
def compute_min_step_level(background: BackgroundModel, is_color: bool) -> float:
    """Return the smallest step that is an edge and not noise, in gray levels summed over three channels."""
    if is_color:
        return max(_STEP_NOISE_FACTOR * background.noise_threshold, _MIN_STEP_LEVEL)
    return max(_MONO_STEP_NOISE_FACTOR * background.noise_threshold, _MIN_MONO_STEP_LEVEL)


@jit_no_refcount
def is_step_edge(image: ImageArray, y: int, x: int, dy: int, dx: int, min_step_level: float) -> bool:
    """Return whether a sharp step passes through (y, x), with a plateau in the direction of the offset (dy, dx)."""
    height, width, channel_count = image.shape
    for radius in (-OUTER_RADIUS, PLATEAU_RADIUS):
        if not (0 <= y + radius * dy < height and 0 <= x + radius * dx < width):
            return False
    levels = image.reshape(-1)
    center = (y * width + x) * channel_count
    stride = (dy * width + dx) * channel_count
    step_level = 0
    wide_level = 0
    plateau_level = 0
    for index in range(center, center + channel_count):
        outer = to_int64(levels[np.uintp(index - OUTER_RADIUS * stride)])
        step_level += abs(to_int64(levels[np.uintp(index + stride)]) - levels[np.uintp(index - stride)])
        wide_level += abs(levels[np.uintp(index + OUTER_RADIUS * stride)] - outer)
        plateau_level += abs(levels[np.uintp(index + PLATEAU_RADIUS * stride)] - outer)
    min_level = min_step_level * channel_count / 3
    is_sharp = step_level >= max(min_level, _MIN_STEP_SHARPNESS * wide_level + _STEP_NOISE_MARGIN * min_level)
    return is_sharp and min(wide_level, plateau_level) >= _MIN_PLATEAU_FRACTION * step_level
