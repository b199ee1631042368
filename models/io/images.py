"""Listing and decoding still images in the common file formats."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from seedline.models.arrays import Array, ImageArray
from seedline.models.errors import InputError
from seedline.models.io.listing import FileType, list_classes, list_files
from seedline.models.parallel import map_in_processes, map_in_threads

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
IMAGE_FILES = FileType(IMAGE_SUFFIXES, "JPEG, PNG, BMP, TIFF or WebP images")
MAX_IMAGE_PIXELS = 120_000_000
_TRANSPARENCY_FILL_RGBA = (0, 0, 255, 255)  # no seed is pure blue
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)  # for floats, and for 8, 10, 12, 14 and 16 significant bits
# Processes are faster than threads for at least this many files of less than this size.
_MIN_FILES_FOR_PROCESSES = 200
_MAX_BYTES_FOR_PROCESSES = 200_000
_MAX_DECODING_THREADS = 4  # limits the memory that large images take
_PIXELS_PER_STRIP = 1 << 16

ResultT = TypeVar("ResultT")
warnings.filterwarnings("ignore", module="PIL")  # about metadata, and a size limit that MAX_IMAGE_PIXELS replaces


def list_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths` and the images below its directories. See `list_files`."""
    return list_files(paths, IMAGE_FILES)


def list_class_images(directories: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the image paths of each class in `directories`. See `list_classes`."""
    return list_classes(directories, IMAGE_FILES)


def read_image(path: Path) -> ImageArray:
    """Decode an image as upright 8-bit BGR, or as one channel if it is grey."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            return _decode_high_bit_depth(path) if _has_high_bit_depth(image) else _decode_8_bit(image)
    except Image.DecompressionBombError:
        raise InputError(f"{path}: larger than {MAX_IMAGE_PIXELS // 10**6} megapixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "the file is damaged, or is not an image"
        raise InputError(f"{path}: {cause}. Replace or remove it.") from None


def normalize_image_array(array: Array) -> ImageArray:
    """Validate a uint8 BGR or grey `array`, and return it in the layout that `read_image` returns."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3))
    if array.dtype != np.uint8 or not has_image_shape or not array.size:
        raise InputError(
            f"An image array has dtype {array.dtype} and shape {array.shape}. "
            "Expected a non-empty uint8 array of shape (rows, columns, 3) in BGR order, or (rows, columns)."
        )
    # The compiled segmentation code needs a writable C-contiguous array. It does not modify it.
    return _collapse_grey_channels(np.require(np.atleast_3d(array), requirements=("C", "W")))


def map_images(function: Callable[[ImageArray], ResultT], images: Sequence[Path | Array]) -> Iterator[ResultT]:
    """Apply `function` in parallel to `images`, which are paths or arrays, and yield the results in order.

    `function` may run in a forked process.
    """

    def process_image(image: Path | Array) -> ResultT:
        return function(read_image(image) if isinstance(image, Path) else normalize_image_array(image))

    if len(images) >= _MIN_FILES_FOR_PROCESSES and all(map(_is_small_file, images[:: len(images) // 8])):
        return map_in_processes(process_image, images)
    return map_in_threads(process_image, images, _MAX_DECODING_THREADS)


def _is_small_file(image: Path | Array) -> bool:
    return isinstance(image, Path) and (not image.is_file() or image.stat().st_size < _MAX_BYTES_FOR_PROCESSES)


def _has_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    """Detect more than 8 bits per channel. Pillow keeps only the high byte, which is nearly black for 12-bit data."""
    return image.mode[0] in "IF" or (image.mode == "RGB" and any(";16" in str(tile[3]) for tile in image.tile))


def _decode_high_bit_depth(path: Path) -> ImageArray:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the file")
    white_level = next((level for level in _WHITE_LEVELS if pixels.max() <= level), float(pixels.max()))
    return _collapse_grey_channels(cv2.convertScaleAbs(pixels, alpha=255 / white_level).reshape(*pixels.shape[:2], -1))


def _decode_8_bit(image: Image.Image) -> ImageArray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _TRANSPARENCY_FILL_RGBA), image)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    pixels = np.empty((rgb.height, rgb.width, 3), np.uint8)
    strip_rows = max(_PIXELS_PER_STRIP // rgb.width, 1)
    # In one piece, Pillow's intermediate copies would take as long as the decoding.
    for top in range(0, rgb.height, strip_rows):
        strip = rgb if strip_rows >= rgb.height else rgb.crop((0, top, rgb.width, min(top + strip_rows, rgb.height)))
        pixels[top : top + strip_rows].reshape(-1)[:] = np.frombuffer(strip.tobytes("raw", "BGR"), np.uint8)
    return _collapse_grey_channels(pixels)


def _collapse_grey_channels(pixels: ImageArray) -> ImageArray:
    """Return one channel if all channels are equal. The coarse subsample rules out most colour images quickly."""
    subsamples = (pixels[::step, ::step] for step in (64, 4))
    is_grey = all((subsample == subsample[..., :1]).all() for subsample in subsamples)
    return np.ascontiguousarray(pixels[..., :1]) if is_grey else pixels
