"""Alpha matting: separating a seed from the belt at its boundary.

A boundary pixel is a blend of belt and seed. Its alpha is how far its color lies from the belt's toward that of the
seed's nearby interior, and the belt's contribution is then subtracted. The contour is thus accurate to less than a
pixel, and the result is the same on every belt. Where a shadow or a stain adjoins the seed, the belt's brightness is
unknown, so alpha is taken mainly from the color components that do not depend on it.

A matte pixel is one 64-bit integer, with 16 bits each for premultiplied blue, green and red, and alpha. One addition
then operates on all four channels.
"""

from typing import Any, NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.jit import jit, jit_inline, jit_no_refcount, round_up_to_block, to_int64
from seedline.models.segmentation.background import BackgroundModel
from seedline.models.segmentation.blobs import SHADE_LABEL

_PADDING_PX = 3  # around the blob's bounding box, for the boundary pixels and the neighbors that they read
_OPAQUE = 255 << 48
_PRIOR_WEIGHT = 60  # in squared gray levels; where a seed has the belt's color, its label determines alpha
_SHADE_VARIANCE = 0.0025  # of the belt's relative brightness beside a seed in shade
_COLOR_VARIANCE = 16.0  # in squared gray levels, of a boundary pixel about the blend of belt and seed

Color = tuple[np.float32, np.float32, np.float32]


class SeedMatte(NamedTuple):
    """One seed in its padded bounding box, with all else transparent. The first pixel's center is at (0, 0)."""

    pixels: Array
    x: float  # the centroid
    y: float
    boundary_x: Array
    boundary_y: Array


@jit
def extract_matte(image: ImageArray, background: BackgroundModel, label_image: Array, blobs: Array) -> SeedMatte:
    """Return the matte of the seed that `blobs[0]` describes."""
    blob = blobs[0]
    label = blob["label"]
    left = blob["left"] - _PADDING_PX
    top = blob["top"] - _PADDING_PX
    pixels = np.zeros((blob["bottom"] + _PADDING_PX - top, blob["right"] + _PADDING_PX - left), np.int64)
    boundary = np.empty((2, pixels.size), np.int32)
    neighbor_counts = _count_neighbors(label_image, label, top, left, *pixels.shape)
    count = _copy_interior(image, neighbor_counts, top, left, pixels, boundary)
    matte = SeedMatte(pixels, blob["x"] - left - 0.5, blob["y"] - top - 0.5, boundary[0, :count], boundary[1, :count])
    _unmix_boundary(image, background, label_image, label, top, left, matte)
    return matte


@jit_no_refcount
def _copy_interior(
    image: ImageArray, neighbor_counts: Array, top: int, left: int, pixels: Array, boundary: Array
) -> int:
    """Copy the pixels whose whole 3x3 neighborhood is seed. List the boundary pixels, and return their count."""
    height, width, channel_count = image.shape
    rows, columns = pixels.shape
    count = 0
    flat = image.reshape(-1)
    start = max(2, -left)
    end = min(columns - 2, width - left)
    for row in range(max(2, -top), min(rows - 2, height - top)):
        neighbors = neighbor_counts[(row - 1) * columns + start - 1 :]
        output = pixels[row, start:end]
        line = flat[((top + row) * width + left + start) * channel_count :]
        # The comparisons are used as 0 and 1, so that these loops have no branches.
        if channel_count == 1:
            for x in range(len(output)):
                output[x] = (_pack_color(line[x], line[x], line[x]) | _OPAQUE) * (neighbors[x] == 9)
        else:
            for x in range(len(output)):
                output[x] = (_pack_color(line[3 * x], line[3 * x + 1], line[3 * x + 2]) | _OPAQUE) * (neighbors[x] == 9)
        for x in range(len(output)):  # every pixel is written, and the next overwrites it unless it is on the boundary
            boundary[0, np.uintp(count)] = start + x
            boundary[1, np.uintp(count)] = row
            count += (neighbors[x] > 0) & (neighbors[x] < 9)
    return count


@jit
def _count_neighbors(label_image: Array, label: int, top: int, left: int, rows: int, columns: int) -> Array:
    """Return the number of pixels with `label` in each 3x3 window of the box, by the flat index of its first pixel."""
    counts = np.zeros(rows * columns, np.uint8)  # it first holds the mask, and is then reused for the result
    for row in range(_PADDING_PX, rows - _PADDING_PX):
        start = np.uintp(row * columns + _PADDING_PX)
        for column in range(np.uintp(round_up_to_block(columns - 2 * _PADDING_PX))):
            counts[start + column] = label_image[np.uintp(top + row), np.uintp(left + _PADDING_PX) + column] == label
    second_row = counts[columns:]
    third_row = counts[2 * columns :]
    vertical_sums = np.empty(len(third_row), np.uint8)
    for index in range(len(vertical_sums)):
        vertical_sums[index] = counts[index] + second_row[index] + third_row[index]
    second_column = vertical_sums[1:]
    third_column = vertical_sums[2:]
    for index in range(len(third_column)):
        counts[index] = vertical_sums[index] + second_column[index] + third_column[index]
    return counts


@jit
def _unmix_boundary(
    image: ImageArray,
    background: BackgroundModel,
    label_image: Array,
    label: int,
    top: int,
    left: int,
    matte: SeedMatte,
) -> None:
    """Compute the boundary pixels of `matte`. The inputs are first gathered into a table, so the math vectorizes."""
    matte_pixels = matte.pixels
    rows = matte.boundary_y
    columns = matte.boundary_x
    bands = background.bands
    channel_step = np.uintp(image.shape[2] // 3)  # 0 for a gray image
    table = np.empty((4, len(rows)), np.int64)
    colors = table[0]
    belt_colors = table[1]
    interior_sums = table[2]
    labels = table[3]
    is_shaded = background.shadow_tolerance > 0
    for index in range(len(rows)):
        row = rows[index]
        column = columns[index]
        interior_sum = 0
        for offset_y in range(-2, 3, 2):
            for offset_x in range(-2, 3, 2):
                interior_sum += matte_pixels[np.uintp(row + offset_y), np.uintp(column + offset_x)]
        y = np.uintp(top + row)
        x = np.uintp(left + column)
        band = np.uintp((top + row) >> background.band_shift)
        colors[index] = _pack_color(image[y, x, 0], image[y, x, channel_step], image[y, x, channel_step + channel_step])
        belt_colors[index] = _pack_color(bands[band, 0, x], bands[band, 1, x], bands[band, 2, x])
        interior_sums[index] = interior_sum
        labels[index] = label_image[y, x]
        is_shaded |= labels[index] == SHADE_LABEL
    shade_variance = np.float32(_SHADE_VARIANCE * is_shaded)
    light_level = np.float32(background.light_level)
    for index in range(len(rows)):
        is_seed = labels[index] == label
        is_halo = labels[index] >= SHADE_LABEL  # or DISCARDED_LABEL
        unmixed = _unmix_pixel(
            colors[index], belt_colors[index], interior_sums[index], is_seed, light_level, shade_variance
        )
        colors[index] = unmixed * (is_seed | is_halo)  # branch-free: any other pixel becomes transparent
    for index in range(len(rows)):
        matte_pixels[np.uintp(rows[index]), np.uintp(columns[index])] = colors[index]


@jit_inline
def _unmix_pixel(
    color: int, belt_color: int, interior_sum: int, is_seed: bool, light_level: np.float32, shade_variance: np.float32
) -> int:
    """Return the matte pixel for `color`. `interior_sum` is the sum of the nearby opaque matte pixels."""
    count = np.float32(np.int32(((interior_sum >> 48) + 255) >> 8))
    zero = np.float32(0)
    one = np.float32(1)
    belt = _unpack_color(belt_color)
    belt = _add_scaled((zero, zero, zero), belt, light_level)
    belt = min(belt[0], np.float32(255)), min(belt[1], np.float32(255)), min(belt[2], np.float32(255))
    # Make both colors relative to the belt's. Alpha is the projection of the pixel's onto the seed's, in a metric
    # that discounts the direction of the belt's color as far as shade makes it uncertain.
    pixel = _add_scaled(_unpack_color(color), belt, -one)
    seed = _add_scaled(_unpack_color(interior_sum), belt, -count)
    discount = shade_variance / (np.float32(_COLOR_VARIANCE) + shade_variance * _compute_dot(belt, belt))
    weighted_seed = _add_scaled(seed, belt, -discount * _compute_dot(seed, belt))
    prior = np.float32(_PRIOR_WEIGHT) * count * count + one  # a hair has no interior, so `is_seed` determines its alpha
    projection = count * _compute_dot(pixel, weighted_seed) + (prior if is_seed else zero)
    alpha = min(max(projection / (_compute_dot(seed, weighted_seed) + prior), zero), one)
    # What the blend leaves unexplained in the belt's direction is shade, in proportion to the belt's share.
    shade = discount * (_compute_dot(pixel, belt) - alpha * _compute_dot(seed, belt) / max(count, one))
    blue, green, red = _add_scaled(pixel, belt, alpha - (one - alpha) * shade)
    opacity = alpha * np.float32(255)
    packed = _pack_color(_round_level(blue, opacity), _round_level(green, opacity), _round_level(red, opacity))
    matte_pixel: int = packed | to_int64(_round_level(opacity, opacity)) << 48
    return matte_pixel


@jit_inline
def _add_scaled(first: Color, second: Color, factor: np.float32) -> Color:
    return first[0] + factor * second[0], first[1] + factor * second[1], first[2] + factor * second[2]


@jit_inline
def _compute_dot(first: Color, second: Color) -> np.float32:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@jit_inline
def _round_level(level: np.float32, maximum: np.float32) -> Any:
    return np.int32(min(max(level, np.float32(0)), maximum) + np.float32(0.5))


@jit_inline
def _pack_color(blue: int, green: int, red: int) -> int:
    pixel: int = to_int64(blue) | to_int64(green) << 16 | to_int64(red) << 32
    return pixel


@jit_inline
def _unpack_color(pixel: int) -> Color:
    blue = np.float32(np.int32(pixel & 0xFFFF))
    green = np.float32(np.int32(pixel >> 16 & 0xFFFF))
    red = np.float32(np.int32(pixel >> 32 & 0xFFFF))
    return blue, green, red
