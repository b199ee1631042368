"""The stored format of a seed's maps: one NumPy structured record, which `np.save` writes without pickle.

Each map is a field with a name such as `wgd-512`. It is median filtered, rotated so that the seed's long axis is
horizontal, and on the scale of an 8-bit camera. No map is normalized, because activity is an absolute level.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.io.output import open_binary_output
from seedline.models.speckle.map_types import MapKind, MapSpec

FORMAT_VERSION = 1


class _ScalarField(NamedTuple):
    """A scalar field of the stored record, and the `SeedMaps` attribute that holds its value."""

    stored_name: str
    dtype: str
    attribute: str


# The stored schema, in record order. Stored names and types are fixed; only `attribute` follows the Python code.
_VERSION_FIELD = "speckle_format"
_SCALAR_FIELDS = (
    _ScalarField("fps", "<f4", "fps"),
    _ScalarField("brightness", "<f4", "brightness"),
    _ScalarField("area_px", "<f4", "area_px"),
    _ScalarField("simulated", "?", "simulated"),
    _ScalarField("recording", "<u8", "recording"),
)
_ALPHA_FIELD = "cover"
_FIRST_MAP_INDEX = len(_SCALAR_FIELDS) + 2  # the maps follow the version, the scalars and the alpha plane


@dataclass(frozen=True, slots=True)
class SeedMaps:
    """The activity maps of one seed, and the conditions under which it was recorded."""

    maps: Mapping[MapSpec, Array]
    alpha: Array  # the fraction of each pixel that is seed, from 0 to 255
    fps: float
    brightness: float  # the seed's mean grey level
    area_px: float
    simulated: bool
    recording: int  # an ID common to seeds that were recorded together, which must stay in one fold

    def to_record(self) -> Array:
        """Return the structured record that is stored for this seed."""
        maps = {
            f"{kind.value}-{frame_count}": values / _get_storage_scale(kind, frame_count)
            for (kind, frame_count), values in self.maps.items()
        }
        shape = self.alpha.shape
        fields = [
            (_VERSION_FIELD, "u1"),
            *((field.stored_name, field.dtype) for field in _SCALAR_FIELDS),
            (_ALPHA_FIELD, "u1", shape),
            *((name, "<f2", shape) for name in maps),
        ]
        scalars = (getattr(self, field.attribute) for field in _SCALAR_FIELDS)
        return np.array((FORMAT_VERSION, *scalars, self.alpha, *maps.values()), fields)


def write_seed_maps(path: Path, seed: SeedMaps) -> None:
    """Write `seed` to the `.npy` file at `path`."""
    with open_binary_output(path) as file:
        np.save(file, seed.to_record())


def read_seed_maps(path: Path) -> SeedMaps:
    """Read the map file at `path`. Raise `InputError` if it is missing, damaged or of a newer format."""
    try:
        record = np.load(path, mmap_mode="r")
        if record.dtype.names is None:
            raise InputError(
                f"{path}: this is a plain array, not a seed's maps. "
                "`seedline speckle STACK --seeds DIRECTORY` writes map files from a recording."
            )
        if record[_VERSION_FIELD] > FORMAT_VERSION:
            raise InputError(f"{path}: it is from a newer Seedline. Upgrade this one.")
        alpha = np.array(record[_ALPHA_FIELD])
        maps = {}
        for name in record.dtype.names[_FIRST_MAP_INDEX:]:
            kind, frame_count = name.split("-")
            map_spec = MapKind(kind), int(frame_count)
            maps[map_spec] = np.array(record[name], np.float32) * _get_storage_scale(*map_spec)
        if alpha.ndim != 2 or not (
            maps and all(values.shape == alpha.shape and np.isfinite(values).all() for values in maps.values())
        ):
            raise ValueError
        scalars = {field.attribute: record[field.stored_name].item() for field in _SCALAR_FIELDS}
        return SeedMaps(maps, alpha, **scalars)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or "the file is damaged, or does not hold a seed's maps"
        raise InputError(f"{path}: {cause}. Replace or remove it.") from None


def _get_storage_scale(kind: MapKind, frame_count: int) -> int:
    """Return the divisor applied when storing a map. WGD is a sum over frames, which would overflow float16."""
    return frame_count if kind is MapKind.WGD else 1
