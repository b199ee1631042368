"""Cropping each seed as the model sees it: horizontal, centered, uniformly lit and without background.

Rotation and scaling use bilinear sampling in fixed point, so that every CPU rounds identically.
"""

import math
from typing import Any

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.crop_format import CROP_CHANNEL_COUNT, CropFormat
from seedline.models.jit import jit, jit_inline, jit_no_refcount, round_up_to_block
from seedline.models.segmentation.background import BackgroundModel
from seedline.models.segmentation.matting import SeedMatte, extract_matte
from seedline.models.segmentation.segmenter import SegmentationResult

_FILL_FRACTION = 0.85  # of the crop, to which a seed is scaled if the crop format has no scale
_FIXED_ONE = 1 << 16  # one pixel, in the fixed-point format of positions
_CHANNEL_ONES = 0x0001000100010001  # 1 in each 16-bit channel of a matte pixel
_MAX_TAPS = 11  # samples along each side of a pixel; 11 x 11 is the most whose sum fits in 16 bits
_SAMPLE_RADIUS_PX = 1.5  # the largest distance at which a pixel contributes to a sample

IndexRange = tuple[int, int]


def extract_crops(
    segmentation: SegmentationResult, blobs: Array, crop_format: CropFormat, mm_per_px: Array | float | None
) -> Array:
    """Return one crop for each of `blobs`. `mm_per_px` is the image's scale: one value, or one for each blob."""
    if crop_format.mm_per_px and mm_per_px is not None:
        steps = np.full(len(blobs), crop_format.mm_per_px / mm_per_px)
    else:
        steps = np.maximum(blobs["length"] / crop_format.length_px, blobs["width"] / crop_format.width_px)
        steps /= _FILL_FRACTION
    crops = np.zeros((len(blobs), *crop_format.shape), np.uint8)
    _fill_crops(
        segmentation.image, segmentation.background, segmentation.label_image, blobs, steps, crop_format.is_color, crops
    )
    return crops


@jit
def _fill_crops(
    image: ImageArray,
    background: BackgroundModel,
    label_image: Array,
    blobs: Array,
    steps: Array,
    is_color: bool,
    crops: Array,
) -> None:
    sums = np.empty(crops.shape[1:3], np.int64)
    balance = background.white_balance if is_color else (256, 256, 256)
    for index in range(len(blobs)):
        blob = blobs[index]
        matte = extract_matte(image, background, label_image, blobs[index:])
        (top, bottom), sample_count = _resample_matte(matte, blob["angle"], steps[index], sums)
        gain = background.flat_field[int(blob["y"]) >> background.band_shift, int(blob["x"])]
        gain /= 256 * background.light_level
        gains = np.float32(gain * balance[0]), np.float32(gain * balance[1]), np.float32(gain * balance[2])
        channel_sums = sums[top:bottom].reshape(-1).view(np.uint16)
        crop = crops[index, top:bottom].reshape(-1)
        _normalize_crop(channel_sums, sample_count, background.black_level, gains, is_color, crop)


@jit_no_refcount
def _normalize_crop(sums: Array, sample_count: int, black_level: int, gains: Any, is_color: bool, crop: Array) -> None:
    """Average `sums` into `crop`, and correct the illumination. Colors are premultiplied, so none may exceed alpha."""
    weight = np.float32(1 / sample_count)
    black = np.float32(black_level / 255)
    zero = np.float32(0)
    half = np.float32(0.5)
    for pixel in range(len(crop) // CROP_CHANNEL_COUNT):
        alpha = np.float32(sums[4 * pixel + 3]) * weight
        blue = (np.float32(sums[4 * pixel]) * weight - black * alpha) * gains[0]
        green = (np.float32(sums[4 * pixel + 1]) * weight - black * alpha) * gains[1]
        red = (np.float32(sums[4 * pixel + 2]) * weight - black * alpha) * gains[2]
        if not is_color:
            blue = np.float32(0.114) * blue + np.float32(0.587) * green + np.float32(0.299) * red
            green = blue
            red = blue
        crop[4 * pixel] = np.int32(min(max(blue, zero), alpha) + half)
        crop[4 * pixel + 1] = np.int32(min(max(green, zero), alpha) + half)
        crop[4 * pixel + 2] = np.int32(min(max(red, zero), alpha) + half)
        crop[4 * pixel + 3] = np.int32(alpha + half)


@jit
def _resample_matte(matte: SeedMatte, angle: float, step: float, sums: Array) -> tuple[IndexRange, int]:
    """Rotate `matte` to horizontal into the center of `sums`, whose pixels are `step` image pixels apart.

    This overwrites `matte.pixels`. Return the range of rows that were filled, outside which there is no seed, and the
    number of samples that were summed in each pixel.
    """
    cos = math.cos(angle)
    sin = math.sin(angle)
    taps = min(max(1, int(step + 0.6)), _MAX_TAPS)
    rows = _compute_extent(matte, -sin, cos, step, sums.shape[0])
    columns = _compute_extent(matte, cos, sin, step, sums.shape[1])
    pixels = matte.pixels.reshape(-1)
    scratch = np.empty((4, round_up_to_block(sums.shape[1])), np.int64)
    for index in range(len(pixels) - 1):  # put the right neighbor in each channel's upper byte, so one read gives both
        pixels[index] |= pixels[index + 1] << 8
    sums[rows[0] : rows[1]] = 0
    for tap in range(taps * taps):
        subpixel_offset = (tap % taps + 0.5) / taps, (tap // taps + 0.5) / taps
        _add_samples(matte, cos * step, sin * step, subpixel_offset, rows, columns, scratch, sums)
    return rows, taps * taps


@jit_inline
def _compute_extent(matte: SeedMatte, axis_x: float, axis_y: float, step: float, size: int) -> IndexRange:
    """Return the crop pixels that the seed can affect, along the crop axis whose image direction is given."""
    minimum = 1 << 60
    maximum = -(1 << 60)
    fixed_x = int(axis_x * _FIXED_ONE)
    fixed_y = int(axis_y * _FIXED_ONE)
    for index in range(len(matte.boundary_x)):
        projection = matte.boundary_x[index] * fixed_x + matte.boundary_y[index] * fixed_y
        minimum = min(minimum, projection)
        maximum = max(maximum, projection)
    center = matte.x * axis_x + matte.y * axis_y
    first = (minimum / _FIXED_ONE - center - _SAMPLE_RADIUS_PX) / step + size / 2
    last = (maximum / _FIXED_ONE - center + _SAMPLE_RADIUS_PX) / step + size / 2
    return int(min(max(first, 0), size)), int(min(max(last + 1, 0), size))


@jit_no_refcount
def _add_samples(
    matte: SeedMatte,
    cos: float,
    sin: float,
    subpixel_offset: tuple[float, float],
    rows: IndexRange,
    columns: IndexRange,
    scratch: Array,
    sums: Array,
) -> None:
    """Add one sample to each pixel of `sums`, at `subpixel_offset` in it. `cos` and `sin` include the scale."""
    height, width = sums.shape
    start, end = columns
    step_x = int(cos * _FIXED_ONE)
    step_y = int(sin * _FIXED_ONE)
    for row in range(*rows):
        along = subpixel_offset[0] - width / 2
        across = subpixel_offset[1] + row - height / 2
        # Adding 256 rounds the 7-bit interpolation weights to nearest.
        x = int((matte.x + along * cos - across * sin) * _FIXED_ONE) + 256 + start * step_x
        y = int((matte.y + along * sin + across * cos) * _FIXED_ONE) + 256 + start * step_y
        _add_row_samples(matte.pixels, x, y, step_x, step_y, scratch, sums[row, start:end])


@jit_inline
def _add_row_samples(pixel_pairs: Array, x: int, y: int, step_x: int, step_y: int, scratch: Array, sums: Array) -> None:
    """Compute the addresses, fetch the pixels, and interpolate. As separate loops, the first and the last vectorize."""
    row_count, column_count = pixel_pairs.shape
    flat = pixel_pairs.reshape(-1)
    uppers = scratch[0]
    lowers = scratch[1]
    weights_x = scratch[2]
    weights_y = scratch[3]
    for index in range(round_up_to_block(len(sums))):
        is_inside = (np.uintp(x) < np.uintp((column_count - 1) << 16)) & (np.uintp(y) < np.uintp((row_count - 1) << 16))
        # Branch-free: a position outside the matte reads its first pixel, which is transparent.
        uppers[index] = ((y >> 16) * column_count + (x >> 16)) * is_inside
        weights_x[index] = (x >> 9 & 127) * _CHANNEL_ONES
        weights_y[index] = (y >> 9 & 127) * _CHANNEL_ONES
        x += step_x
        y += step_y
    for index in range(len(sums)):
        address = uppers[index]
        upper_pair = flat[np.uintp(address)]
        lower_pair = flat[np.uintp(address + column_count)]
        uppers[index] = upper_pair
        lowers[index] = lower_pair
    channels = scratch.view(np.uint16)
    channel_sums = sums.view(np.uint16)
    for index in range(len(channel_sums)):
        upper = channels[0, index]
        lower = channels[1, index]
        weight_x = channels[2, index]
        weight_y = channels[3, index]
        channel_sums[index] += _interpolate_levels(
            _interpolate_levels(upper & 255, upper >> 8, weight_x),
            _interpolate_levels(lower & 255, lower >> 8, weight_x),
            weight_y,
        )


@jit_inline
def _interpolate_levels(first: np.uint16, second: np.uint16, weight: np.uint16) -> np.uint16:
    """Interpolate by `weight` in 128ths. The casts keep the arithmetic in 16 bits, where intermediates may wrap."""
    delta = np.uint16(np.uint16(second - first) * np.uint16(weight))
    return np.uint16(np.uint16(np.uint16(first << 7) + delta + np.uint16(64)) >> 7)
