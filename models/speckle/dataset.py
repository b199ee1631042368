"""A labelled dataset of per-seed map files, with one directory per class."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.io.listing import FileType, list_classes
from seedline.models.speckle.card import SpeckleCard
from seedline.models.speckle.map_file import SeedMaps, read_seed_maps
from seedline.models.speckle.map_types import MapKind, MapSpec

FPS_TOLERANCE = 0.02
_MAP_FILES = FileType({".npy"}, "speckle map files, which `seedline capture` and `seedline speckle --seeds` write")
_MAX_BRIGHTNESS_RATIO = 3.0  # more than natural colour variation, and less than a two-bit depth mismatch


@dataclass(frozen=True, slots=True)
class SpeckleDataset:
    """The paths, labels and common recording conditions of a set of map files."""

    classes: tuple[str, ...]
    paths: list[Path]
    labels: Array  # the class index of each path
    recording_indices: Array  # the recording of each path, numbered from 0
    map_specs: frozenset[MapSpec]  # the maps that every seed has
    fps: float
    brightness: float  # the median over all seeds
    area_px: float  # the median over all seeds
    simulated: bool  # whether any seed is simulated

    def read_maps(self, kind: MapKind, frame_count: int) -> list[SeedMaps]:
        """Read every seed, retaining only its `kind` map of `frame_count` frames."""
        return [_select_map(read_seed_maps(path), path, kind, frame_count) for path in self.paths]

    def build_model_inputs(self, card: SpeckleCard) -> Array:
        """Return every seed as an input for the model of `card`. The frame rates must match."""
        if abs(self.fps / card.fps - 1) > FPS_TOLERANCE:
            raise InputError(
                f"{self.paths[0]}: it was recorded at {self.fps:g} fps, but the model is for {card.fps:g}."
            )
        return np.stack([card.build_model_input(seed) for seed in self.read_maps(card.map_kind, card.frame_count)])


def read_speckle_dataset(directories: Sequence[Path]) -> SpeckleDataset:
    """Index and validate the map files in `directories`. Duplicates of a seed count once.

    Each directory holds either one subdirectory per class, or the files of one class.
    """
    paths_by_class = list_classes(directories, _MAP_FILES)
    paths = []
    labels = []
    metadata = []
    first_seen: dict[bytes, tuple[int, Path]] = {}
    map_specs: frozenset[MapSpec] | None = None
    for label, class_paths in enumerate(paths_by_class.values()):
        for path in class_paths:
            seed = read_seed_maps(path)
            other_label, other_path = first_seen.setdefault(_hash_maps(seed), (label, path))
            if other_label != label:
                raise InputError(f"{path} is the same seed as {other_path}, which is in another class. Remove one.")
            if other_path == path:
                paths.append(path)
                labels.append(label)
                metadata.append(replace(seed, maps={}))
                map_specs = frozenset(seed.maps) if map_specs is None else map_specs.intersection(seed.maps)
    if not map_specs:
        raise InputError(
            f"{directories[0]}: the seeds have no map kind and frame count in common. Train on them separately."
        )
    fps, brightness, area_px = np.median([(seed.fps, seed.brightness, seed.area_px) for seed in metadata], 0).tolist()
    for path, seed in zip(paths, metadata, strict=True):
        _check_recording_conditions(path, seed, fps, brightness)
    recording_indices = np.unique(np.array([seed.recording for seed in metadata], np.uint64), return_inverse=True)[1]
    simulated = any(seed.simulated for seed in metadata)
    return SpeckleDataset(
        classes=tuple(paths_by_class),
        paths=paths,
        labels=np.array(labels),
        recording_indices=recording_indices,
        map_specs=map_specs,
        fps=fps,
        brightness=brightness,
        area_px=area_px,
        simulated=simulated,
    )


def _hash_maps(seed: SeedMaps) -> bytes:
    return hashlib.sha256(np.stack(list(seed.maps.values())).data).digest()


def _check_recording_conditions(path: Path, seed: SeedMaps, fps: float, brightness: float) -> None:
    if abs(seed.fps - fps) > FPS_TOLERANCE * fps:
        raise InputError(
            f"{path}: it was recorded at {seed.fps:g} fps, and most seeds at {fps:g}. "
            "Activity depends on the frame rate, so train on them separately."
        )
    if not brightness / _MAX_BRIGHTNESS_RATIO <= seed.brightness <= brightness * _MAX_BRIGHTNESS_RATIO:
        raise InputError(
            f"{path}: its brightness is {seed.brightness:.0f}, and that of most seeds {brightness:.0f}. "
            "Activity grows with brightness, so record it with the same exposure, or check --bits."
        )


def _select_map(seed: SeedMaps, path: Path, kind: MapKind, frame_count: int) -> SeedMaps:
    if (kind, frame_count) not in seed.maps:
        available = ", ".join(
            f"{stored_kind.label} of {stored_count}"
            for stored_kind, stored_count in seed.maps
            if stored_kind is kind or stored_count == frame_count
        )
        raise InputError(
            f"{path}: it has no {kind.label} map of {frame_count} frames." + (available and f" It has {available}.")
        )
    return replace(seed, maps={(kind, frame_count): seed.maps[kind, frame_count]})
