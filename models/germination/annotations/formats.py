"""Parsers for the four label formats: COCO, Pascal VOC, YOLO and a CSV table of boxes.

A data set's directory may hold unrelated JSON, XML or CSV files, so their parsers return an empty list for those.
"""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.germination.annotations.types import BoxAnnotation, ImageAnnotations
from seedline.models.germination.detection.boxes import GERMINATED, UNGERMINATED
from seedline.models.io.output import CsvRow, escape_csv_formula
from seedline.models.io.tables import MissingHeaderError, TableRow, read_table, read_text

BOX_TABLE_HEADER = ("image", "label", "xmin", "ymin", "xmax", "ymax")
IMAGE_COLUMN_ALIASES = (
    "file",
    "filename",
    "image name",
    "image path",
    "path",
    "photo",
    "photograph",
    "picture",
    "img",
)
_BOX_COLUMN_ALIASES = {
    "image": IMAGE_COLUMN_ALIASES,
    "label": ("class", "label name", "class name", "category", "state", "status", "name"),
    "germinated": (),
    "xmin": ("x1", "left", "bbox x"),
    "ymin": ("y1", "top", "bbox y"),
    "xmax": ("x2", "right"),
    "ymax": ("y2", "bottom"),
    "bbox width": ("width", "w"),
    "bbox height": ("height", "h"),
}
_CORNER_FIELDS = ("xmin", "ymin", "xmax", "ymax")
_CORNER_AND_SIZE_FIELDS = ("xmin", "ymin", "bbox width", "bbox height")
_BOX_TABLE_LAYOUTS = [
    ("image", label_column, *box_columns)
    for label_column in ("label", "germinated")
    for box_columns in (_CORNER_FIELDS, _CORNER_AND_SIZE_FIELDS)
]
_YOLO_CLASS_LIST_PATTERNS = ("classes.txt", "*.names", "*.labels", "labels.txt")


def read_coco(path: Path) -> list[ImageAnnotations]:
    """Read a COCO object detection file, which annotates many images."""
    text = read_text(path)
    if '"images"' not in text and '"annotations"' not in text:
        return []
    try:
        document = json.loads(text)
        if "images" not in document or "annotations" not in document:
            return []
        return _parse_coco_document(path, document, _find_bbox_line_numbers(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: the JSON is damaged ({error.msg}). Save it again.") from None
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{path}: the file is not in COCO's object detection format. Export it again.") from None


def _find_bbox_line_numbers(text: str) -> list[int]:
    return list(itertools.accumulate((part.count("\n") for part in text.split('"bbox"')[:-1]), initial=1))[1:]


def _parse_coco_document(path: Path, document: dict[str, Any], line_numbers: list[int]) -> list[ImageAnnotations]:
    class_names = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    images_by_id = {}
    for image in document["images"]:
        size_px = _parse_numbers([image.get("width") or 0, image.get("height") or 0], f"{path}, image {image['id']}")
        images_by_id[str(image["id"])] = ImageAnnotations(
            path, (str(image["file_name"]),), size_px=size_px if all(size_px) else None
        )
    for index, annotation in enumerate(document["annotations"]):
        line = f", line {line_numbers[index]}" if len(line_numbers) == len(document["annotations"]) else ""
        location = f"{path}{line}, annotation {annotation.get('id', index + 1)}"
        image_id = str(annotation.get("image_id"))
        if image_id not in images_by_id or len(annotation.get("bbox") or ()) != 4:
            raise InputError(f"{location}: it needs a bbox of four numbers and a listed image_id. Correct it.")
        left, top, width, height = _parse_numbers(annotation["bbox"], location)
        category_id = str(annotation["category_id"])
        images_by_id[image_id].boxes.append(
            BoxAnnotation(
                location,
                label=class_names.get(category_id, category_id),
                box=[left, top, left + width, top + height],
                is_crowd=annotation.get("iscrowd") in (1, "1"),
            )
        )
    return list(images_by_id.values())


def read_voc(path: Path) -> list[ImageAnnotations]:
    """Read a Pascal VOC XML file, which annotates one image."""
    text = read_text(path)
    if "<annotation" not in text or (root := _parse_xml(path, text)).tag != "annotation":
        return []
    boxes = []
    for element in root.findall("object"):
        location = f"{path}, line {element.get('line')}"
        box = _parse_numbers([element.findtext(f"bndbox/{edge}", "").strip() for edge in _CORNER_FIELDS], location)
        boxes.append(BoxAnnotation(location, element.findtext("name", "").strip(), box))
    size_px = _parse_numbers([root.findtext(f"size/{side}") or 0 for side in ("width", "height")], f"{path}, <size>")
    # The file's own stem comes first, because renaming an image and its label file leaves <filename> out of date.
    image_names = (path.stem, root.findtext("filename", "").strip())
    return [ImageAnnotations(path, image_names, boxes, size_px if all(size_px) else None)]


def _parse_xml(path: Path, text: str) -> Element:
    """Parse `text` into a tree in which each element has its line number as the attribute `line`."""
    parser = expat.ParserCreate()
    builder = TreeBuilder()
    parser.StartElementHandler = lambda tag, _: builder.start(tag, {"line": str(parser.CurrentLineNumber)})
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise InputError(f"{path}, line {error.lineno}: the XML is damaged ({cause}). Save it again.") from None
    return builder.close()


def read_yolo(path: Path, class_names: Mapping[str, str]) -> ImageAnnotations:
    """Read a YOLO text file, which annotates one image with a class index, a centre and a size on each line.

    A class index that is missing from `class_names` is used as the label.
    """
    boxes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.split():
            location = f"{path}, line {line_number}"
            class_index, *values = _parse_numbers(fields, location)
            label = class_names.get(f"{class_index:g}", f"{class_index:g}")
            boxes.append(BoxAnnotation(location, label, _parse_yolo_box(values, location)))
    return ImageAnnotations(path, (path.stem,), boxes, is_normalized=True)


def _parse_yolo_box(values: list[float], location: str) -> list[float]:
    if len(values) in (4, 5):  # a detector's output has a fifth value, its confidence
        x, y, width, height = values[:4]
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) >= 6 and len(values) % 2 == 0:  # a polygon, or the corners of a rotated box
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    raise InputError(f"{location}: a line needs a class, x, y, width and height. Correct it.")


def read_yolo_class_names(label_directory: Path) -> dict[str, str]:
    """Return YOLO class names by index, from the nearest data.yaml, classes.txt or obj.names.

    The search covers `label_directory` and up to three parent directories.
    """
    for directory in (label_directory, *label_directory.absolute().parents[:3]):
        yaml_paths = [*directory.glob("*.yaml"), *directory.glob("*.yml")]
        for path in sorted(yaml_paths, key=lambda path: path.stem != "data"):
            if names := _read_yaml_class_names(path):
                return names
        for pattern in _YOLO_CLASS_LIST_PATTERNS:
            if list_paths := sorted(directory.glob(pattern)):
                lines = read_text(list_paths[0]).strip().splitlines()
                return {str(index): name.strip() for index, name in enumerate(lines)}
    return {}


def _read_yaml_class_names(path: Path) -> dict[str, str]:
    text = read_text(path)
    try:
        document = yaml.load(text, yaml.BaseLoader) if "names" in text else None  # noqa: S506 - builds only strings
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}. Correct it.") from None
    names = document.get("names") if isinstance(document, dict) else None
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {str(index): str(name) for index, name in pairs}


def read_box_table(path: Path) -> list[ImageAnnotations]:
    """Read a CSV table with one box in pixels on each row. A row with only an image's name marks an empty dish."""
    try:
        rows = read_table(path, _BOX_COLUMN_ALIASES, *_BOX_TABLE_LAYOUTS)
    except MissingHeaderError:
        return []
    images_by_name: dict[str, ImageAnnotations] = {}
    for row in rows:
        name = row.cells["image"].removeprefix("'")  # added by `escape_csv_formula`
        if not name:
            raise InputError(f"{row.location}: it names no image. Fill in the image column of every row.")
        annotations = images_by_name.setdefault(name, ImageAnnotations(path, (name,)))
        label = _parse_table_label(row)
        if label or any(row.cells.get(edge) for edge in _CORNER_FIELDS):
            annotations.boxes.append(BoxAnnotation(row.location, label, _parse_table_box(row)))
    return list(images_by_name.values())


def format_box_rows(image_path: str, boxes: Array, germinated: Array) -> list[CsvRow]:
    """Return one image's rows for a table with `BOX_TABLE_HEADER`. `image_path` is relative to the table."""
    name = escape_csv_formula(image_path)
    rows: list[CsvRow] = [
        (name, GERMINATED if is_germinated else UNGERMINATED, *box.round(1))
        for box, is_germinated in zip(boxes, germinated, strict=True)
    ]
    return rows or [(name, *[""] * 5)]


def _parse_table_label(row: TableRow) -> str:
    if "germinated" in row.cells:  # 1 and 0 are unambiguous only in a column of this name
        return {"0": UNGERMINATED, "1": GERMINATED}.get(row.cells["germinated"], row.cells["germinated"])
    return row.cells["label"]


def _parse_table_box(row: TableRow) -> list[float]:
    if row.cells.keys() >= set(_CORNER_FIELDS):
        return list(map(row.parse_number, _CORNER_FIELDS))
    left, top, width, height = map(row.parse_number, _CORNER_AND_SIZE_FIELDS)
    return [left, top, left + width, top + height]


def _parse_numbers(fields: Sequence[object], location: str) -> list[float]:
    """Parse `fields` as finite numbers, with a decimal point or a decimal comma."""
    try:
        values = [float(str(field).replace(",", ".")) for field in fields]
        if all(map(math.isfinite, values)):
            return values
    except ValueError:
        pass
    raise InputError(f"{location}: {' '.join(map(str, fields))[:60]!r} should be {len(fields)} numbers. Correct it.")
