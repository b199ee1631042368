"""Detection of a kernel in an infrared image, and extraction of the patch whose texture is measured.

Images here are greyscale, of any bit depth. Nothing depends on the camera's gain, so 8 and 16 bits give the same patch.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.io.images import read_image

PATCH_SIDE_PX = 48
_DETECTION_SIZE_PX = 160
_MIN_CONTRAST = 4.0  # in standard deviations of the background. Pure noise gives 2.7, and a gradient 3.5.
_MIN_BACKGROUND_BORDER_FRACTION = 0.75
_MIN_AREA_FRACTION = 0.005
_DEBRIS_AREA_FRACTION = 0.25
_PAIR_CONCAVITY_DEPTH = 0.08  # between two touching kernels, divided by the square root of their area
_PATCH_AXIS_FRACTION = 0.6  # of the kernel's axes, so that the patch excludes the rim


class KernelOutline(NamedTuple):
    """The ellipse fitted to a detected kernel. `is_pair` is True if the contour is that of two touching kernels."""

    centre_px: tuple[float, float]
    axes_px: tuple[float, float]  # the shorter first
    angle_deg: float
    area_px: float
    is_pair: bool


def read_infrared_image(path: Path) -> tuple[Array, str]:
    """Return the greyscale image at its full bit depth, and the file's comment."""
    image = read_image(path)
    with Image.open(path) as stored:
        grey = convert_to_grey(np.asarray(stored) if stored.mode[0] in "IF" else image)
        if min(grey.shape) < 8 or not np.isfinite(grey).all():
            raise InputError(f"{path}: the image has a side under 8 pixels, or contains NaN or infinity. Remove it.")
        return grey, str(stored.info.get("Comment", ""))


def write_infrared_image(path: Path, pixels: Array, comment: str) -> None:
    """Write a camera frame, 8-bit or 16-bit greyscale or BGR, as a PNG file with `comment`."""
    if pixels.dtype == np.uint16:  # Pillow cannot write 16-bit color
        pixels = convert_to_grey(pixels).round().astype(np.uint16)
    png_metadata = PngImagePlugin.PngInfo()
    png_metadata.add_text("Comment", comment)
    Image.fromarray(np.atleast_3d(pixels)[..., ::-1].squeeze()).save(
        path, "png", pnginfo=png_metadata, compress_level=1
    )


def convert_to_grey(pixels: Array) -> Array:
    """Return a greyscale or BGR image as a 2D float32 array."""
    values = pixels.astype(np.float32).reshape(*pixels.shape[:2], -1)
    return values[..., 0] if values.shape[2] == 1 else cv2.cvtColor(values, cv2.COLOR_BGR2GRAY)


def normalize_to_uint8(grey: Array) -> Array:
    """Scale `grey` so that its minimum is 0 and its maximum is 255."""
    return np.asarray((grey - grey.min()) * (255 / (np.ptp(grey) or 1)) + 0.5, np.uint8)


def find_kernels(grey: Array) -> list[KernelOutline]:
    """Return the outlines of objects that are brighter or darker than a uniform background, the largest first."""
    downscale = max(max(grey.shape) / _DETECTION_SIZE_PX, 1)
    size = max(round(grey.shape[1] / downscale), 1), max(round(grey.shape[0] / downscale), 1)
    downscaled = cv2.medianBlur(cv2.resize(grey, size, interpolation=cv2.INTER_AREA), 5)  # also removes dead pixels
    bright = cv2.threshold(normalize_to_uint8(downscaled), 0, 1, cv2.THRESH_OTSU)[1] > 0
    bright_border_fraction = np.concatenate([bright[0], bright[-1], bright[:, 0], bright[:, -1]]).mean()
    foreground = bright if bright_border_fraction < 0.5 else ~bright
    if (
        not foreground.any()
        or max(bright_border_fraction, 1 - bright_border_fraction) < _MIN_BACKGROUND_BORDER_FRACTION
    ):
        return []
    if (
        abs(downscaled[foreground].mean() - downscaled[~foreground].mean())
        < _MIN_CONTRAST * downscaled[~foreground].std()
    ):
        return []
    contours = cv2.findContours(foreground.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    min_area_px = max(
        _DEBRIS_AREA_FRACTION * max(map(cv2.contourArea, contours)), _MIN_AREA_FRACTION * downscaled.size, 16
    )
    outlines = [_fit_outline(contour, downscale) for contour in contours if cv2.contourArea(contour) >= min_area_px]
    return sorted(outlines, key=lambda outline: -outline.area_px)


def _fit_outline(contour: Array, scale: float) -> KernelOutline:
    (x, y), (minor_axis, major_axis), angle_deg = cv2.fitEllipse(contour)
    area_px = cv2.contourArea(contour)
    hull = cv2.convexHull(contour)
    is_pair = (
        max(cv2.pointPolygonTest(hull, point, True) for point in contour[:, 0].tolist())
        > _PAIR_CONCAVITY_DEPTH * area_px**0.5
    )
    centre_px = (x + 0.5) * scale - 0.5, (y + 0.5) * scale - 0.5
    return KernelOutline(centre_px, (minor_axis * scale, major_axis * scale), angle_deg, area_px * scale**2, is_pair)


def extract_patch(grey: Array, kernel: KernelOutline | None) -> Array:
    """Return the upright centre of `kernel`, or the full image if it is None, resized and scaled to a mean of 1."""
    if kernel:
        size = np.clip(np.round(np.array(kernel.axes_px) * _PATCH_AXIS_FRACTION), 2, max(grey.shape))
        transform = cv2.getRotationMatrix2D(kernel.centre_px, kernel.angle_deg, 1)
        transform[:, 2] += (size - 1) / 2 - kernel.centre_px
        grey = cv2.warpAffine(grey, transform, (int(size[0]), int(size[1])), borderMode=cv2.BORDER_REFLECT)
    is_downscaling = min(grey.shape) >= PATCH_SIDE_PX
    patch = cv2.resize(
        grey, (PATCH_SIDE_PX, PATCH_SIDE_PX), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    )
    return np.asarray(patch / (abs(patch.mean()) or 1), np.float64)
