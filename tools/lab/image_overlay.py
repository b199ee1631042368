"""The images of `seedline classify --annotate`, with each seed outlined in the colour of its class."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import cv2
import matplotlib as mpl
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seedline.edge.reports.formatting import escape_text
from seedline.models.arrays import ImageArray
from seedline.models.classifier import SeedPrediction
from seedline.models.io.images import read_image
from seedline.models.io.output import open_binary_output
from seedline.models.parallel import map_in_threads

_RgbColor = tuple[int, int, int]
_CLASS_RGB = (
    *((0, 200, 120), (70, 170, 255), (255, 200, 0), (235, 110, 235), (255, 140, 40)),
    *((0, 230, 230), (160, 130, 255), (190, 240, 70), (255, 180, 190), (170, 120, 70)),
)
_UNKNOWN_RGB = (255, 50, 50)
_CLUMP_RGB = (200, 200, 200)
_BACKGROUND_RGB = (28, 32, 30)
_MIN_LONG_SIDE_PX = 480
_MAX_LONG_SIDE_PX = 3000
_MAX_TEXT_LABELS = 40  # more would hide the seeds
_MAX_THREADS = 4


def save_annotated_images(
    output_directory: Path, paths: Sequence[Path], predictions: Iterable[list[SeedPrediction]], classes: Sequence[str]
) -> Iterator[list[SeedPrediction]]:
    """Save an annotated copy of each of `paths`, and yield its predictions once it is saved.

    A copy keeps its path below the common parent directory, and its original suffix, so that no two names collide.
    """
    common_directory = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100

    def save_image(item: tuple[Path, list[SeedPrediction]]) -> list[SeedPrediction]:
        path, seeds = item
        with open_binary_output(output_directory / f"{os.path.relpath(path, common_directory)}.jpg") as file:
            file.write(render_annotated_image(read_image(path), seeds, classes))
        return seeds

    return map_in_threads(save_image, zip(paths, predictions, strict=True), max_workers=_MAX_THREADS)


def render_annotated_image(image: ImageArray, seeds: Sequence[SeedPrediction], classes: Sequence[str]) -> bytes:
    """Return a JPEG of `image` with an ellipse around each of `seeds`, and a legend on the right."""
    long_side_px = max(image.shape[:2])
    zoom = min(max(long_side_px, _MIN_LONG_SIDE_PX), _MAX_LONG_SIDE_PX) / long_side_px
    width = max(round(image.shape[1] * zoom), 1)
    height = max(round(image.shape[0] * zoom), 1)
    font_size_px = max(14, max(width, height) // 60)
    margin = 2 * font_size_px
    font = _load_font(font_size_px)
    seed_width_px = zoom * np.median([seed.width_px for seed in seeds]) if seeds else 0
    thickness = max(min(font_size_px // 7, round(seed_width_px / 12)), 2)  # thin enough that ellipses do not merge
    styles = [_get_label_and_color(seed, classes) for seed in seeds]
    legend = [(f"{label}: {count:,}", color) for (label, color), count in Counter(styles).most_common()]
    legend = legend or [("No seed found", _CLUMP_RGB)]

    output_width = width + 4 * margin + round(max(font.getlength(text) for text, _ in legend))
    pixels = np.full((max(height, len(legend) * margin) + 2 * margin, output_width, 3), _BACKGROUND_RGB, np.uint8)
    resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    pixels[margin : margin + height, margin : margin + width] = np.atleast_3d(resized)[..., ::-1]
    centres = [(margin + seed.x_px * zoom, margin + seed.y_px * zoom) for seed in seeds]
    for seed, centre, (_, color) in zip(seeds, centres, styles, strict=True):
        axes = seed.length_px * zoom + 5 * thickness, seed.width_px * zoom + 5 * thickness
        ellipse = centre, axes, math.degrees(seed.angle_rad)
        cv2.ellipse(pixels, ellipse, _BACKGROUND_RGB, thickness + 2, cv2.LINE_AA)
        cv2.ellipse(pixels, ellipse, color, thickness, cv2.LINE_AA)

    output = Image.fromarray(pixels)
    draw = ImageDraw.Draw(output)
    if 1 < len(seeds) <= _MAX_TEXT_LABELS:
        for centre, (label, color) in zip(centres, styles, strict=True):
            draw.text(centre, label, color, font, "mm", stroke_width=thickness, stroke_fill=_BACKGROUND_RGB)
    for row, (text, color) in enumerate(legend, 1):
        draw.text((width + 2 * margin, margin * row), f"\N{BLACK CIRCLE} {text}", color, font)
    return cv2.imencode(".jpg", np.asarray(output)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def _get_label_and_color(seed: SeedPrediction, classes: Sequence[str]) -> tuple[str, _RgbColor]:
    if seed.is_clump:
        return "clump", _CLUMP_RGB
    if seed.is_unknown:
        return "unknown", _UNKNOWN_RGB
    return escape_text(seed.label), _CLASS_RGB[classes.index(seed.label) % len(_CLASS_RGB)]


@cache
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, which has the accented letters that Pillow's default font lacks."""
    return ImageFont.truetype(Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size_px)
