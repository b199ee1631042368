"""Readers that turn class directories into model inputs, one for each kind of classifier."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.classifier import resolve_image_scale
from seedline.models.errors import InputError
from seedline.models.evaluation.fingerprints import compute_exact_fingerprints, compute_fingerprints
from seedline.models.heat_damage.card import FusionCard
from seedline.models.heat_damage.evaluation_inputs import FusionInputReader
from seedline.models.io.images import list_class_images, map_images
from seedline.models.model_file import CropCard, ModelCard
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.cutouts import extract_cutouts
from seedline.models.segmentation.still_image import segment_still_image
from seedline.models.speckle.card import SpeckleCard
from seedline.models.speckle.dataset import read_speckle_dataset
from seedline.models.speckle.map_file import read_seed_maps


class ModelInputs(NamedTuple):
    """The model inputs for the seeds of one file, with one entry per seed in each array."""

    crops: Array
    is_clump: Array
    area_mm2: Array  # NaN without a scale
    fingerprints: Array | None = None  # of the seeds that are not clumps, if requested
    is_grey: bool = False


class ImageInputSource:
    """Reads seed images for a photograph model. `files` maps each directory name to its paths."""

    simulated = False

    def __init__(self, card: CropCard, directories: Sequence[Path], mm_per_px: float | None) -> None:
        self._card = card
        self.files = list_class_images(directories)
        self._mm_per_px = resolve_image_scale(card, chain(*self.files.values()), mm_per_px)

    def read_inputs(self, paths: Sequence[Path], *, with_fingerprints: bool = False) -> Iterator[ModelInputs]:
        """Yield the crops of the seeds in each of `paths`."""

        def extract_inputs(image: ImageArray) -> ModelInputs:
            segmentation = segment_still_image(image)
            blobs = segmentation.blobs
            return ModelInputs(
                crops=extract_crops(segmentation, blobs, self._card.crop, self._mm_per_px),
                is_clump=blobs["clump"],
                area_mm2=blobs["area"] * (self._mm_per_px or np.nan) ** 2,
                fingerprints=compute_fingerprints(extract_cutouts(segmentation)) if with_fingerprints else None,
                is_grey=image.shape[2] == 1 or not self._card.crop.is_color,
            )

        return map_images(extract_inputs, paths)


class SpeckleInputSource:
    """Reads stored activity maps for a speckle model. `files` maps each directory name to its paths."""

    def __init__(self, card: SpeckleCard, directories: Sequence[Path]) -> None:
        dataset = read_speckle_dataset(directories)
        dataset.build_model_inputs(card)  # raises InputError if the maps do not match the card
        self._card = card
        self.simulated = dataset.simulated
        self.files = {
            name: [dataset.paths[index] for index in np.flatnonzero(dataset.labels == label)]
            for label, name in enumerate(dataset.classes)
        }

    def read_inputs(self, paths: Sequence[Path], *, with_fingerprints: bool = False) -> Iterator[ModelInputs]:
        """Yield the input of the one seed in each of `paths`."""
        for path in paths:
            yield _wrap_inputs(self._card.build_model_input(read_seed_maps(path))[None], with_fingerprints)


class FusionInputSource(FusionInputReader):
    """Reads traces and infrared images for a fusion model. `files` maps each directory name to its kernels."""

    def read_inputs(self, paths: Sequence[Path], *, with_fingerprints: bool = False) -> Iterator[ModelInputs]:
        """Yield the feature row of each kernel in `paths`, or no row if its image shows no single kernel."""
        for rows in self.iterate_input_rows(paths):
            yield _wrap_inputs(rows, with_fingerprints)


InputSource = ImageInputSource | SpeckleInputSource | FusionInputSource


def open_input_source(
    model_name: Path | str, card: ModelCard, directories: Sequence[Path], mm_per_px: float | None
) -> InputSource:
    """Return the reader of `directories` for the kind of `card`. `model_name` is used in the error message."""
    if isinstance(card, CropCard):
        return ImageInputSource(card, directories, mm_per_px)
    if isinstance(card, SpeckleCard):
        return SpeckleInputSource(card, directories)
    if isinstance(card, FusionCard):
        return FusionInputSource(card, directories)
    raise InputError(f"{model_name}: this is a {card.kind} model, and one that classifies seeds is needed here.")


def _wrap_inputs(inputs: Array, with_fingerprints: bool) -> ModelInputs:
    fingerprints = compute_exact_fingerprints(inputs) if with_fingerprints and len(inputs) else None
    return ModelInputs(inputs, np.zeros(len(inputs), bool), np.full(len(inputs), np.nan), fingerprints)
