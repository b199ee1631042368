"""`seedline capture` on a belt: crops are buffered in memory while the belt runs, and then saved as training images."""

import itertools
import os
import shlex
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from seedline.edge.belt.pipeline.verdicts import SeedBatch
from seedline.edge.belt.sample_capture import capture_samples
from seedline.edge.reports.formatting import format_count
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.hardware.clock import Clock
from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.io.capture_metadata import make_capture_paths, read_capture_scale, write_capture_scale
from seedline.models.io.images import IMAGE_SUFFIXES
from seedline.models.io.output import open_binary_output
from seedline.models.segmentation.segmenter import compute_typical_area
from seedline.tools.output.terminal import catch_stop_signals, console, print_warning, show_progress_bars
from seedline.tools.reports.crop_export import to_training_image

# Of the typical area. A sample has one class, so a smaller object is debris, such as a flake of seed coat.
_MIN_SEED_AREA_FRACTION = 0.4


def select_capture_scale(directory: Path, requested_mm_per_px: float | None, camera_mm_per_px: float) -> float:
    """Return the mm per pixel at which to capture into `directory`.

    All classes of a data set need the same scale, so a new directory defaults to that of its captured siblings.
    """
    if existing_mm_per_px := read_capture_scale([directory]):
        if requested_mm_per_px not in (None, existing_mm_per_px):
            raise InputError(
                f"{directory}: its seeds have {existing_mm_per_px:g} mm a pixel. "
                "Omit --mm-per-px, or name a new directory."
            )
        return existing_mm_per_px
    if requested_mm_per_px is None and any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.rglob("*.*")):
        raise InputError(f"{directory}: it holds images of unknown scale. Give their scale with --mm-per-px.")
    return requested_mm_per_px or read_capture_scale(directory.absolute().parent.glob("*")) or camera_mm_per_px


def check_writable(directory: Path) -> None:
    """Raise InputError unless `directory` can be written. It is not created, so no empty class is left behind."""
    nearest_existing = next(entry for entry in (directory.absolute(), *directory.absolute().parents) if entry.exists())
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise InputError(
            f"{nearest_existing}: this is not a writable directory. Name one for the class, such as seeds/wheat."
        )


class CropBuffer:
    """Collects up to `max_count` crops of single, complete seeds, and counts the objects that it skips."""

    def __init__(self, max_count: int) -> None:
        self.crops: list[Array] = []
        self._areas_px: list[float] = []
        self.unusable_count = 0
        self.oversized_count = 0
        self._max_count = max_count

    @property
    def is_full(self) -> bool:
        """Whether the buffer holds `max_count` crops."""
        return len(self.crops) >= self._max_count

    def add_batch(self, batch: SeedBatch) -> None:
        """Add the usable crops of `batch`, each trimmed to its seed."""
        for seed, crop in zip(batch.seeds, batch.crops, strict=True):
            left, top, width, height = cv2.boundingRect(np.ascontiguousarray(crop[..., 3]))
            if self.is_full:
                return
            if seed.reject_reason or not width:
                self.unusable_count += 1
            elif not (left and top and left + width < crop.shape[1] and top + height < crop.shape[0]):
                self.oversized_count += 1
            else:
                self.crops.append(crop[top : top + height, left : left + width].copy())
                self._areas_px.append(crop[..., 3].sum() / 255)
                if self.is_full:
                    self._discard_debris()

    def _discard_debris(self) -> None:
        """Remove the crops that are far smaller than a typical one, so that they do not count toward `max_count`."""
        while self.crops:  # each removal can raise the typical area
            areas_px = np.array(self._areas_px)
            is_seed = areas_px >= _MIN_SEED_AREA_FRACTION * compute_typical_area(areas_px)
            if is_seed.all():
                return
            self.crops = list(itertools.compress(self.crops, is_seed))
            self._areas_px = areas_px[is_seed].tolist()

    def save_crops(self, directory: Path, mm_per_px: float) -> int:
        """Save the crops as PNG files and return their count. Debris is skipped, because it would be read as a seed."""
        self._discard_debris()
        if not self.crops:
            return 0
        is_gray = all((crop[..., :1] == crop[..., 1:3]).all() for crop in self.crops)
        write_capture_scale(directory, mm_per_px)
        for crop, path in zip(self.crops, make_capture_paths(directory, len(self.crops)), strict=True):
            image = Image.frombytes("RGBa", crop.shape[1::-1], crop[..., [2, 1, 0, 3]].tobytes()).convert("RGBA")
            with open_binary_output(path) as file:
                to_training_image(image, grey=is_gray).save(file, "png", compress_level=1)
        return len(self.crops)


def capture_on_belt(
    profile: BeltInspectionProfile, directory: Path, seed_count: int, mm_per_px: float | None, clock: Clock
) -> None:
    """Capture up to `seed_count` seeds into `directory`. What was captured before a fault is saved too."""
    scale = select_capture_scale(directory, mm_per_px, profile.belt.mm_per_px)
    buffer = CropBuffer(seed_count)
    with catch_stop_signals() as should_stop:
        try:
            batches = capture_samples(profile, scale, clock, lambda: buffer.is_full or should_stop(), print_warning)
            with show_progress_bars() as progress, closing(batches):
                for batch in batches:
                    buffer.add_batch(batch)
                    progress("Capturing. Ctrl-C ends it", len(buffer.crops) / seed_count)
        finally:
            if saved_count := buffer.save_crops(directory, scale):
                console.print(f"Saved {format_count(saved_count, 'seed')} in {directory}, at {scale:g} mm a pixel.")
    if buffer.unusable_count:
        console.print(f"Skipped: {buffer.unusable_count:,} in clumps or partly out of view.")
    if buffer.oversized_count:
        print_warning(f"Skipped: {buffer.oversized_count:,} too large for a crop.")
    if not saved_count:
        raise InputError(
            f"{profile.path}: no single seed passed the camera. Fill the hopper, or check the belt section."
        )
    command = ["seedline", "train", str(directory.parent), "--out", "new.model"]
    console.print(f"Review the images and delete wrong ones. With every class captured, run: {shlex.join(command)}")
