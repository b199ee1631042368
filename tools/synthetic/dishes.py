"""Directories of synthetic dish images, for trying the germination commands."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from seedline.models.germination.annotations.formats import BOX_TABLE_HEADER, format_box_rows
from seedline.models.io.output import CsvRow, create_empty_directory, open_csv_output
from seedline.tools.synthetic.dish_model import generate_dish
from seedline.tools.synthetic.dish_renderer import DEFAULT_SIZE_PX, RenderedDish, render_dish, render_random_dishes

_SOWING_TIME = datetime.fromisoformat("2026-03-02T09:00")
_CAPTURE_HOURS = (0, 24, 36, 48, 72, 96)


def write_labelled_dishes(
    directory: Path, count: int, rng: np.random.Generator, size_px: tuple[int, int] = DEFAULT_SIZE_PX
) -> None:
    """Write `count` close and distant images of dishes of 50 seeds, with their labels in boxes.csv."""
    create_empty_directory(directory)
    with open_csv_output(directory / "boxes.csv", BOX_TABLE_HEADER) as write_rows:
        for number, rendered in enumerate(render_random_dishes(rng, count, size_px), 1):
            write_rows(_save_image(rendered, directory, f"dish-{number}.jpg", _SOWING_TIME))


def write_dish_time_series(
    directory: Path, count: int, rng: np.random.Generator, size_px: tuple[int, int] = DEFAULT_SIZE_PX
) -> None:
    """Write images of `count` dishes over four days, in one subdirectory each, with their labels in boxes.csv.

    The seeds lie in rows of ten. Each dish is upright in its first image, and randomly rotated in the others.
    """
    create_empty_directory(directory)
    with open_csv_output(directory / "boxes.csv", BOX_TABLE_HEADER) as write_rows:
        for dish_number in range(1, count + 1):
            dish = generate_dish(rng, column_count=10)
            (directory / f"dish-{dish_number}").mkdir()
            for image_number, hours in enumerate(_CAPTURE_HOURS, 1):
                rotation_deg = rng.uniform(-180, 180) if hours else 0
                rendered = render_dish(
                    dish, hours, rng, size_px, fill_fraction=rng.uniform(0.8, 0.9), rotation_deg=rotation_deg
                )
                name = f"dish-{dish_number}/photo-{image_number}.jpg"
                write_rows(_save_image(rendered, directory, name, _SOWING_TIME + timedelta(hours=hours)))


def _save_image(rendered: RenderedDish, directory: Path, name: str, capture_time: datetime) -> list[CsvRow]:
    """Save `rendered` as a JPEG with `capture_time` in its EXIF data, and return its rows for boxes.csv."""
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: f"{capture_time:%Y:%m:%d %H:%M:%S}"}
    Image.fromarray(rendered.pixels[..., ::-1]).save(directory / name, quality=90, exif=exif)
    return format_box_rows(name, rendered.boxes, rendered.germinated)
