"""Reads recordings: a `.npy` stack, a directory of images, a multi-page TIFF or a video."""

import itertools
import re
import struct
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image
from seedline.hardware.errors import RecordingError

_BIT_DEPTH_TEST_FRAMES = 200
_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
_FILES_PER_BATCH = 8
_TIFF_PAGES_PER_BATCH = 32
_DECODER_THREADS = 2
_FAULT_AROUND_BYTES = 1 << 16  # the range that Linux maps on one page fault
_IMREAD_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_GRAY16_FOURCC = int.from_bytes(b"Y1\x00\x10", "little")  # FFmpeg's tag for 16-bit grayscale
_BIGTIFF_VERSION = b"+"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp")


class Recording:
    """A sequence of equally sized frames that can be iterated repeatedly.

    Frames are scaled to 8 bits, unless `keep_bit_depth` is set.
    """

    def __init__(self, path: Path, *, keep_bit_depth: bool = False) -> None:
        if not path.exists():
            raise RecordingError(f"{path}: there is no such recording. Check camera.path.")
        self.path = path
        self._keep_bit_depth = keep_bit_depth

    def __iter__(self) -> Iterator[Image]:
        for image in self.read_raw_frames():
            if image.dtype == np.uint8 or self._keep_bit_depth:
                yield image
            else:
                yield cv2.convertScaleAbs(image, alpha=self._scale_to_8_bits).reshape(image.shape)

    def read_raw_frames(self) -> Iterator[Image]:
        """Yield the frames at their stored bit depth, without an alpha channel."""
        shape = None
        for number, decoded in enumerate(self._decode_frames()):
            image = decoded.reshape(*decoded.shape[:2], -1)[..., :3]
            shape = shape or image.shape
            if image.shape != shape:
                raise RecordingError(
                    f"{self.path}: frame {number} is {format_image_shape(image)}, unlike the frames before it. "
                    "A directory must contain the images of one recording only."
                )
            yield image
        if shape is None:
            raise RecordingError(
                f"{self.path}: it holds no frames. Give a video, a directory of images or a .npy stack."
            )

    @cached_property
    def _stack(self) -> Image:
        """The memory-mapped stack. It is mapped only once, because unmapping stalls the process for 30 ms per GB."""
        return _map_stack(self.path)

    @cached_property
    def _scale_to_8_bits(self) -> float:
        """The factor that maps the white level, estimated from the first frames' brightest pixel, to 255."""
        first_frames = itertools.islice(self._decode_frames(), _BIT_DEPTH_TEST_FRAMES)
        return 255 / estimate_white_level(max([np.nanmax(frame[::4, ::4]) for frame in first_frames]))

    def _decode_frames(self) -> Iterator[Image]:
        if self.path.is_dir():
            return _read_directory(self.path)
        if (suffix := self.path.suffix.lower()) == ".npy":
            return map(_prefault_pages, self._stack)
        return _read_tiff(self.path) if suffix in (".tif", ".tiff") else _read_video(self.path)


def estimate_white_level(max_value: np.number[Any]) -> float:
    """Return the lowest standard white level that is at least `max_value`, or `max_value` if it exceeds them all.

    Cameras store 10, 12 or 14 bits in 16, and floating-point images may have a white level of 1.
    """
    levels = (1, *_WHITE_LEVELS) if max_value.dtype.kind == "f" and max_value else _WHITE_LEVELS
    return next((level for level in levels if max_value <= level), float(max_value))


def format_image_shape(image: Image) -> str:
    """Return the width, height and color mode of `image` as text for a message."""
    return f"{image.shape[1]}x{image.shape[0]} {'grey' if image.shape[2] == 1 else 'colour'}"


def list_frame_files(directory: Path) -> list[Path]:
    """Return the image files in `directory` in natural order, in which frame 2 comes before frame 10."""
    files = [file for file in directory.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES and file.name[0] != "."]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name.lower()))


def _map_stack(path: Path) -> Image:
    try:
        stack = np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        raise RecordingError(f"{path}: the file is truncated, or is not a .npy stack. Record it again.") from None
    has_valid_shape = stack.ndim in (3, 4) and stack.shape[3:] in ((), (1,), (3,), (4,)) and min(stack.shape[1:3]) > 4
    if not has_valid_shape or stack.dtype not in (np.uint8, np.uint16):
        raise RecordingError(
            f"{path}: it holds {stack.dtype} of shape {stack.shape}. A recording is uint8 or uint16, "
            "shaped (frames, rows, columns) or (frames, rows, columns, 3)."
        )
    return stack


def _prefault_pages(frame: Image) -> Image:
    """Touch the pages of a memory-mapped frame, so that this thread waits for the disk and the consumer does not.

    Unlike a short slice, `take` releases the GIL.
    """
    frame.ravel("K").take(np.arange(0, frame.size, _FAULT_AROUND_BYTES // frame.itemsize))
    return frame


def _read_directory(directory: Path) -> Iterator[Image]:
    files = list_frame_files(directory)
    with ThreadPoolExecutor(_DECODER_THREADS) as executor:
        for start in range(0, len(files), _FILES_PER_BATCH):
            yield from executor.map(_read_image, files[start : start + _FILES_PER_BATCH])


def _read_image(path: Path) -> Image:
    try:
        image = cv2.imdecode(np.fromfile(path, np.uint8), _IMREAD_FLAGS)
    except (OSError, cv2.error):
        image = None
    if image is None:
        raise RecordingError(f"{path}: the image is damaged. Record it again.")
    return image


def _read_tiff(path: Path) -> Iterator[Image]:
    """Yield the pages of a TIFF file.

    Pillow is preferred, because OpenCV seeks from page 0 on each call. OpenCV is used for 16-bit color and 64-bit
    floats, which Pillow cannot read.
    """
    from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLESPERPIXEL, TiffImageFile

    try:
        page_count, tags = _scan_tiff_pages(path)
        bit_depth = max(tags.get(BITSPERSAMPLE, [1]))
        is_color = tags.get(SAMPLESPERPIXEL, 1) > 1
        if is_color and bit_depth > 8 and tags.get(PLANAR_CONFIGURATION) == 2:  # OpenCV decodes this incorrectly
            raise RecordingError(f"{path}: its 16-bit color channels are in separate planes. Save them interleaved.")
        if bit_depth > (8 if is_color else 32):
            yield from _read_tiff_with_opencv(path, page_count)
            return
        with TiffImageFile(path) as tiff:
            for page_index in range(page_count):
                tiff.seek(page_index)
                page = np.asarray(tiff if tiff.mode[0] in "LIF" and tiff.mode != "LA" else tiff.convert("RGB"))
                yield cv2.cvtColor(page, cv2.COLOR_RGB2BGR) if page.ndim == 3 else page.astype(page.dtype.type)
    except (OSError, SyntaxError, TypeError, ValueError, EOFError, UserWarning, struct.error):
        raise RecordingError(f"{path}: the file is truncated, or is not a TIFF. Record it again.") from None


def _scan_tiff_pages(path: Path) -> tuple[int, dict[int, Any]]:
    """Return the page count and the last page's tags. Unlike OpenCV, Pillow detects a truncated file."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("error", "(possibly )?corrupt|truncated|tag data larger")
        header = file.read(16)
        page_offsets = set()
        tags = ImageFileDirectory_v2(header if header[2:3] == _BIGTIFF_VERSION else header[:8])
        while tags.next and tags.next not in page_offsets:
            page_offsets.add(file.seek(tags.next))
            tags.load(file)
        return len(page_offsets), dict(tags)  # Pillow reads tags lazily, so the file must still be open


def _read_tiff_with_opencv(path: Path, page_count: int) -> Iterator[Image]:
    for start in range(0, page_count, _TIFF_PAGES_PER_BATCH):
        expected_count = min(_TIFF_PAGES_PER_BATCH, page_count - start)
        is_read, pages = cv2.imreadmulti(str(path), start, expected_count, flags=_IMREAD_FLAGS)
        if not is_read or len(pages) < expected_count:
            raise EOFError
        yield from pages


def _read_video(path: Path) -> Iterator[Image]:
    video = cv2.VideoCapture(str(path.resolve()))
    try:
        if not video.isOpened():
            raise RecordingError(f"{path}: the file is damaged, or is not a video that OpenCV can play.")
        if video.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT) == _GRAY16_FOURCC:
            video.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # the conversion would reduce the frames to 8 bits
        declared_count = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        frame_count = 0
        while True:
            is_read, frame = video.read()
            if not is_read:
                break
            frame_count += 1
            yield frame
        if frame_count < 0.98 * declared_count - 2:  # some containers only estimate their length
            raise RecordingError(f"{path}: the video is truncated after {frame_count} of its {declared_count} frames.")
    finally:
        video.release()
