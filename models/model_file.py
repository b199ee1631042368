"""The model file: a zip archive of ONNX graphs, a JSON model card and NumPy arrays. It contains no pickle.

This module is the format's schema. The entry names, graph names, card aliases, held-out field names and provenance keys
below are stored in users' files and must not change. No stored name is derived from a Python name.
"""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, TypeVar, overload

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.errors import InputError

FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 4 << 30

# Each graph is stored as the entry "<name>.onnx".
FLOAT_GRAPH = "float"
CPU_GRAPH = "int8-cpu"
GPU_GRAPHS = {"int8": "int8-gpu", "fp16": "fp16-gpu"}  # by precision

_GRAPH_SUFFIX = ".onnx"
_CARD_ENTRY = "model.json"
_HELD_OUT_ENTRY = "held-out.npy"
_SAMPLES_ENTRY = "samples.npy"
_FINGERPRINTS_ENTRY = "seen.npy"
_APPEARANCE_ENTRY = "appearance.npy"

APPEARANCE_DTYPE = np.dtype([("colour", "<f4", (4,)), ("grey", "<f4", (4,))])
"""A class's median mean logarithm of blue, green and red, and logarithm of contrast, for each kind of camera."""

# The module and class of the card for each `kind`. They are imported on demand, because they load their feature code.
_CARD_TYPES = {
    "photograph": (__name__, "CropCard"),
    "speckle": ("seedline.models.speckle.card", "SpeckleCard"),
    "fusion": ("seedline.models.heat_damage.card", "FusionCard"),
    "dish": ("seedline.models.germination.detection.card", "DishCard"),
}
_MAX_COMPRESSED_GRAPH_BYTES = 1 << 20  # weights compress by only 10%, which does not justify a slower start
_READ_ERRORS = zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError, EOFError, OSError, RuntimeError


class ModelCard(BaseModel):
    """The metadata that every model has. Each `kind` has a subclass that adds its input format.

    A field's alias is its stored key. A subclass can therefore give a field any Python name.
    """

    model_config = ConfigDict(extra="allow", frozen=True, populate_by_name=True)

    format: Literal[1] = Field(default=1, alias="format")
    kind: str = Field(default="photograph", alias="kind")  # the type of input
    method: str = Field(alias="method")  # the training method
    classes: tuple[str, ...] = Field(min_length=1, alias="classes")
    simulated: bool = Field(default=False, alias="simulated")  # if True, it may not drive a real machine
    provenance: dict[str, Any] = Field(alias="provenance")  # see `build_provenance`

    def accepts_inputs(self, samples: Array) -> bool:
        """Return whether the batch `samples` has the dtype and shape that this card describes."""
        return samples.ndim > 1


class CropCard(ModelCard):
    """The card of a model that classifies seed crops, from still images or from the belt camera."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["photograph"] = Field(default="photograph", alias="kind")
    crop: CropFormat = Field(alias="crop")
    photo_mm_per_px: float | None = Field(alias="photo_mm_per_px")  # the scale of the training images

    def accepts_inputs(self, samples: Array) -> bool:
        """Return whether `samples` is a batch of uint8 crops in the format `crop`."""
        return samples.dtype == np.uint8 and samples.shape[1:] == self.crop.shape


CardT = TypeVar("CardT", bound=ModelCard)
CardT_co = TypeVar("CardT_co", bound=ModelCard, covariant=True)


@dataclass(frozen=True, slots=True)
class Model(Generic[CardT_co]):
    """The contents of a model file.

    Every graph maps a batch `crops` to one row of `logits` per input. A classifier's row has one score per class,
    optionally followed by the score for an unknown object.
    """

    card: CardT_co
    graphs: dict[str, bytes]  # serialized ONNX by graph name; always includes FLOAT_GRAPH
    held_out: Array  # scores from networks that were not trained on the row's source; see `make_held_out_dtype`
    samples: Array  # a few inputs on which a TensorRT engine must agree with ONNX Runtime before it is used
    fingerprints: Array | None = None  # of the training inputs
    digest: str = ""  # the SHA-256 of the file, if the model was read from one
    appearance: Array | None = None  # one record of APPEARANCE_DTYPE per class; without it, crops are not corrected

    @property
    def score_count(self) -> int:
        """The length of a row of logits."""
        return int(self.held_out["logits"].shape[1])


def make_held_out_dtype(score_count: int) -> np.dtype[np.void]:
    """Return the record type of `Model.held_out` for rows of `score_count` logits."""
    return np.dtype(
        [
            ("label", "<i2"),  # the index of the true class
            ("source", "<i4"),  # the index of the source image or recording
            ("grey", "?"),  # the view is from a mono camera
            ("clump", "?"),  # the seed could not be split from a neighbour
            ("area_mm2", "<f4"),  # NaN if the model has no scale
            ("logits", "<f4", (score_count,)),
        ]
    )


def build_held_out(
    logits: Array,
    labels: Array,
    sources: Array,
    *,
    is_grey: Array | bool = False,
    is_clump: Array | bool = False,
    area_mm2: Array | float = np.nan,
) -> Array:
    """Return a `Model.held_out` table with one record for each row of `logits`."""
    rows = np.zeros(len(logits), make_held_out_dtype(logits.shape[1]))
    rows["label"] = labels
    rows["source"] = sources
    rows["grey"] = is_grey
    rows["clump"] = is_clump
    rows["area_mm2"] = area_mm2
    rows["logits"] = logits
    return rows


def build_provenance(**entries: object) -> dict[str, Any]:
    """Return a card's provenance: the Seedline version, the current time and `entries`.

    The keyword names of `entries` are stored keys. Write them as literals, and do not expand a dataclass into them.
    """
    from importlib.metadata import version  # slow to import, and only writers need it

    timestamp = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"seedline": version("seedline"), "trained": timestamp, **entries}


def write_model(model: Model[ModelCard], file: BinaryIO) -> None:
    """Write `model` to the open binary `file`."""
    arrays = {
        _HELD_OUT_ENTRY: model.held_out,
        _SAMPLES_ENTRY: model.samples,
        _FINGERPRINTS_ENTRY: model.fingerprints,
        _APPEARANCE_ENTRY: model.appearance,
    }
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_CARD_ENTRY, model.card.model_dump_json(indent=1, by_alias=True))
        for name, graph in model.graphs.items():
            compression = zipfile.ZIP_STORED if len(graph) > _MAX_COMPRESSED_GRAPH_BYTES else None
            archive.writestr(name + _GRAPH_SUFFIX, graph, compression)
        for name, array in arrays.items():
            if array is not None:
                with archive.open(name, "w") as entry:
                    np.save(entry, array, allow_pickle=False)


@overload
def read_model(path: str | os.PathLike[str]) -> Model[ModelCard]: ...
@overload
def read_model(path: str | os.PathLike[str], card_type: type[CardT]) -> Model[CardT]: ...
def read_model(path: str | os.PathLike[str], card_type: type[ModelCard] = ModelCard) -> Model[ModelCard]:
    """Read and validate a model file. Its card is an instance of the subclass that its `kind` names.

    Raise `InputError` if the file is missing, damaged or in a newer format, or if its card is not a `card_type`.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: there is no such model file. Create one with `seedline train`.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GB.")
            card = _parse_card(path, json.loads(archive.read(_CARD_ENTRY)), card_type)
            entry_names = archive.namelist()
            graph_names = {name.removesuffix(_GRAPH_SUFFIX) for name in entry_names if name.endswith(_GRAPH_SUFFIX)}
            graphs = {name: archive.read(name + _GRAPH_SUFFIX) for name in graph_names | {FLOAT_GRAPH}}
            held_out = _read_array(archive, _HELD_OUT_ENTRY)
            samples = _read_array(archive, _SAMPLES_ENTRY)
            fingerprints = _read_array(archive, _FINGERPRINTS_ENTRY) if _FINGERPRINTS_ENTRY in entry_names else None
            appearance = _read_array(archive, _APPEARANCE_ENTRY) if _APPEARANCE_ENTRY in entry_names else None
        score_count = held_out["logits"].shape[1]
        if held_out.dtype != make_held_out_dtype(score_count) or score_count < len(card.classes):
            raise ValueError("the held-out scores do not match the card")
        if not (len(samples) and card.accepts_inputs(samples)):
            raise ValueError("the sample inputs do not match the card")
        if appearance is not None and not _is_valid_appearance(appearance, len(card.classes)):
            raise ValueError("the class appearance does not match the card")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
    except _READ_ERRORS as error:
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or is not a Seedline model"
        raise InputError(f"{path}: {cause}. Copy it again, or train a new one.") from None
    return Model(card, graphs, held_out, samples, fingerprints, digest, appearance)


def _parse_card(path: Path, document: Mapping[str, Any], expected_type: type[ModelCard]) -> ModelCard:
    if document["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: it has format {document['format']}, from a newer Seedline. "
            f"This version reads format {FORMAT_VERSION}. Upgrade Seedline."
        )
    base_card = ModelCard.model_validate(document)
    expected_kind = expected_type.model_fields["kind"].default
    if expected_type is not ModelCard and base_card.kind != expected_kind:
        raise InputError(f"{path}: this is a {base_card.kind} model, and a {expected_kind} model is needed here.")
    if base_card.kind not in _CARD_TYPES:  # `inspect` can still show it
        return base_card
    module_name, class_name = _CARD_TYPES[base_card.kind]
    card_type: type[ModelCard] = getattr(import_module(module_name), class_name)
    return card_type.model_validate(document)


def _is_valid_appearance(appearance: Array, class_count: int) -> bool:
    has_layout = appearance.dtype == APPEARANCE_DTYPE and appearance.shape == (class_count,)
    return has_layout and bool(np.isfinite(appearance.view("<f4")).all())


def _read_array(archive: zipfile.ZipFile, entry_name: str) -> Array:
    array: Array = np.load(io.BytesIO(archive.read(entry_name)), allow_pickle=False)
    return array
