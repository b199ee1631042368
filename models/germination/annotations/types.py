"""The format-independent content of a label file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class BoxAnnotation:
    """One labelled bounding box."""

    location: str  # the file and line, for error messages
    label: str
    box: Sequence[float]  # left, top, right and bottom
    is_crowd: bool = False  # the box encloses several seeds


@dataclass(frozen=True, slots=True)
class ImageAnnotations:
    """The boxes that one label file gives for one image."""

    label_file: Path
    image_names: tuple[str, ...]  # candidate names of the image, the most probable first
    boxes: list[BoxAnnotation] = field(default_factory=list)
    size_px: Sequence[float] | None = None  # the image's width and height, if the label file records them
    is_normalized: bool = False  # coordinates are fractions of the width and height, not pixels
