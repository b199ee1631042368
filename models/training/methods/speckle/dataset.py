"""Loading speckle maps for training, and choosing which stored map to train on. This module does not import torch."""

from collections.abc import Sequence
from pathlib import Path

from seedline.models.errors import InputError
from seedline.models.speckle.dataset import SpeckleDataset, read_speckle_dataset
from seedline.models.speckle.map_types import MapKind, MapSpec
from seedline.models.training.configs import SpeckleConfig
from seedline.models.training.dataset import ProgressCallback


def read_training_maps(
    directories: Sequence[Path], config: SpeckleConfig, _progress: ProgressCallback | None = None
) -> SpeckleDataset:
    """Read a data set of two or more classes in which every seed has the map that `config` requests."""
    dataset = read_speckle_dataset(directories)
    if len(dataset.classes) < 2:
        raise InputError(
            f"{directories[0]}: this is one class, '{dataset.classes[0]}'. Give two or more class directories."
        )
    select_map_spec(dataset, config.map_kind, config.frame_count)
    return dataset


def select_map_spec(dataset: SpeckleDataset, map_kind: MapKind | None, frame_count: int | None) -> MapSpec:
    """Return the map that matches `map_kind` and `frame_count` among those that every seed has.

    Where an argument is None, prefer the first kind in `MapKind` and then the largest frame count.
    """
    specs = sorted(dataset.map_specs, key=lambda spec: (list(MapKind).index(spec[0]), -spec[1]))
    for spec in specs:
        if map_kind in (None, spec[0]) and frame_count in (None, spec[1]):
            return spec
    kinds = ", ".join(dict.fromkeys(kind.value for kind, _ in specs))
    frame_counts = ", ".join(dict.fromkeys(str(count) for _, count in specs))
    raise InputError(f"Not every seed has that map. All have --map {kinds} of --frames {frame_counts}.")
