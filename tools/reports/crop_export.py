"""Export of a lot's sampled crops as the class directories that `seedline train` reads."""

import io
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from seedline.edge.records.reader import CROP_KINDS, RunRecord, StoredCrop, open_records
from seedline.edge.reports.formatting import escape_text, format_count, make_file_stem
from seedline.edge.settings.station import StationProfile
from seedline.models.errors import InputError
from seedline.models.io.output import create_empty_directory

# Class directories go in the output directory itself, or in one of two hidden subdirectories, which training skips.
_TOP_LEVEL = ""
_LOW_CONFIDENCE_DIRECTORY = ".unsure"
_SMALL_CLASS_DIRECTORY = ".too-few"
_MIN_CROPS_PER_CLASS = 2  # training refuses a class with one image
_MAX_NAME_BYTES = 200
_UNSAFE_NAME_PATTERN = re.compile(r'[/\\<>:"|?*]|^[.=+@ -]|[. ]$|^(?=__MACOSX)')


def export_crops(profile: StationProfile, lot_name: str, output_directory: Path) -> list[str]:
    """Write a lot's crops to the new `output_directory`. Return notes for the user, which also go in its README.txt."""
    if profile.STATION == "tray":
        raise InputError(
            "--crops: a tray station's images are only thumbnails, and cannot be trained on. "
            "`seedline germination` turns a lot's speckle maps into training data."
        )
    with open_records(profile) as records:
        variety = records.read_lot(lot_name).variety
        runs = records.read_runs(lot_name)
        # A looped recording shows a seed twice, and training refuses one image in two classes.
        crops = {crop.png: crop for kind in CROP_KINDS for crop in records.read_crops(lot_name, kind)}.values()
    if not crops:
        raise InputError(
            f"Lot {lot_name!r} has no crops: none was sampled, or they were deleted to stay within records.max_mb."
        )
    create_empty_directory(output_directory)
    directory_names = _assign_directory_names(crop.label for crop in crops)
    groups: defaultdict[tuple[str, str], list[tuple[StoredCrop, Image.Image]]] = defaultdict(list)
    for crop in crops:
        # A reject that has an accepted class's label is a clump, a fragment or a seed partly out of view.
        is_unsure = crop.kind == "unsure" or (crop.kind == "rejected" and crop.label in variety)
        if image := _decode_png(crop.png):
            groups[_LOW_CONFIDENCE_DIRECTORY if is_unsure else _TOP_LEVEL, directory_names[crop.label]].append(
                (crop, image)
            )
    is_grey = all(_is_grey(image) for group in groups.values() for _, image in group)
    written_counts: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by subdirectory and class directory
    for (parent, class_directory), group in sorted(groups.items()):
        subdirectory = _SMALL_CLASS_DIRECTORY if parent == _TOP_LEVEL and len(group) < _MIN_CROPS_PER_CLASS else parent
        written_counts[subdirectory][class_directory] = len(group)
        directory = output_directory / subdirectory / class_directory
        directory.mkdir(parents=True)
        for crop, image in group:
            file_name = f"{make_file_stem(lot_name)}-{crop.kind}-{crop.slot}.png"
            to_training_image(image, grey=is_grey).save(directory / file_name)

    notes = _describe_export(written_counts, directory_names, output_directory)
    if damaged_count := len(crops) - sum(map(len, groups.values())):
        notes.append(f"Skipped {format_count(damaged_count, 'damaged crop')}.")
    notes += _describe_training(output_directory, runs, len(written_counts[_TOP_LEVEL]))
    (output_directory / "README.txt").write_text("\n".join([f"From lot {lot_name}.", *notes, ""]), "utf-8")
    return notes


def to_training_image(crop: Image.Image, *, grey: bool) -> Image.Image:
    """Pad an RGBA `crop` with a margin, from which segmentation estimates the background."""
    padded = ImageOps.expand(crop, max(crop.size) // 4)
    if not grey:
        return padded
    # Training composites transparent pixels on blue, and would then build a colour model for a monochrome camera.
    pixels = np.asarray(padded)
    is_bright = np.average(pixels[..., 0], weights=pixels[..., 3] + 1e-9) > 127
    background = Image.new("RGBA", padded.size, "black" if is_bright else "white")
    return Image.alpha_composite(background, padded).convert("L")


def _assign_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to a unique directory name. A valid name is unchanged, so that recipes fit the new model."""
    names: dict[str, str] = {}
    for label in sorted(set(labels), key=lambda label: (_sanitize_name(label) != label, label)):
        name = _sanitize_name(label)
        suffix_number = 1
        while name.casefold() in map(str.casefold, names.values()):
            suffix_number += 1
            name = f"{_sanitize_name(label)}-{suffix_number}"
        names[label] = name
    return names


def _sanitize_name(label: str) -> str:
    normalized = unicodedata.normalize("NFC", label)
    printable = "".join(character if character.isprintable() else "_" for character in normalized)
    name = _UNSAFE_NAME_PATTERN.sub("_", printable.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))
    return f"_{name}" if name.casefold() in ("", "readme.txt") else name


def _decode_png(png: bytes) -> Image.Image | None:
    try:
        return Image.open(io.BytesIO(png)).convert("RGBA")
    except (OSError, SyntaxError, ValueError):
        return None


def _is_grey(image: Image.Image) -> bool:
    pixels = np.asarray(image)
    return bool((pixels[..., 1:3] == pixels[..., :1]).all())


def _describe_export(
    written_counts: defaultdict[str, dict[str, int]], directory_names: dict[str, str], output_directory: Path
) -> list[str]:
    class_counts = ", ".join(f"{name} {count}" for name, count in written_counts[_TOP_LEVEL].items())
    notes = [
        f"Crops in {output_directory}: {class_counts or 'no class has enough'}.",
        "They are model-labelled. Review them and move the wrong ones, or a new model learns the same errors.",
    ]
    for subdirectory, reason in (
        (_LOW_CONFIDENCE_DIRECTORY, "with a low-confidence label"),
        (_SMALL_CLASS_DIRECTORY, "alone in a class"),
    ):
        if count := sum(written_counts[subdirectory].values()):
            notes.append(
                f"{format_count(count, 'crop')} {reason}: in the hidden directory {subdirectory}, which training skips."
            )
    for label, name in directory_names.items():
        if name != label:
            notes.append(f"Class '{escape_text(label)}' has the directory '{name}'.")
    return notes


def _describe_training(output_directory: Path, runs: list[RunRecord], class_count: int) -> list[str]:
    scales = {run.crop_mm_per_px for run in runs}
    mm_per_px = scales.pop() if len(scales) == 1 else None
    command = ["seedline", "train", str(output_directory), "--out", "new.model"]
    notes = []
    if mm_per_px:
        command += ["--mm-per-px", f"{mm_per_px:.6g}"]
    else:
        notes.append("The crops have no common scale, so a model trained on them ignores size.")
    if class_count < 2:
        notes.append("Training needs two classes or more, so add directories from another lot.")
    return [*notes, f"To train: {shlex.join(command)}"]
