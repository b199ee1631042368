"""Reading of an image's size and capture time from its header, without decoding its pixels.

The functions call the base class's `getexif`, because the PNG plugin's override decodes the image.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from PIL import ExifTags, Image

from seedline.models.errors import InputError

_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


def read_upright_size_px(path: Path) -> tuple[int, int]:
    """Return the image's width and height after its EXIF orientation is applied."""
    with _open_image(path) as image:
        is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return (image.height, image.width) if is_transposed else image.size


def read_capture_time(path: Path) -> datetime | None:
    """Return the EXIF time of the exposure, or None. EXIF's time of the last edit is never used."""
    with _open_image(path) as image:
        text = Image.Image.getexif(image).get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
    try:
        return datetime.strptime(str(text)[:19], "%Y:%m:%d %H:%M:%S").astimezone()
    except ValueError:
        return None


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "the file is damaged, too large, or not an image"
        raise InputError(f"{path}: {cause}. Replace or remove it.") from None
