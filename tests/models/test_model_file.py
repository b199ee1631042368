import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from belt_harness import RECIPE
from lab_fixtures import DEMO_MODEL
from speckle_harness import VIABILITY_MODEL

from seedline.models.errors import InputError
from seedline.models.model_file import CropCard, ModelCard, read_model, write_model
from seedline.models.speckle.card import SpeckleCard


def save_model(model, path):
    with path.open("wb") as file:
        write_model(model, file)
    return path


def test_model_survives_write_and_read(tmp_path):
    copy = read_model(save_model(DEMO_MODEL, tmp_path / "copy"), CropCard)
    assert (copy.card, copy.graphs) == (DEMO_MODEL.card, DEMO_MODEL.graphs)
    assert copy.held_out.tobytes() == DEMO_MODEL.held_out.tobytes()
    assert np.array_equal(copy.samples, DEMO_MODEL.samples)


def test_card_is_written_with_stored_keys(tmp_path):
    with zipfile.ZipFile(save_model(DEMO_MODEL, tmp_path / "copy")) as archive:
        card = json.loads(archive.read("model.json"))
    assert list(card) == ["format", "kind", "method", "classes", "simulated", "provenance", "crop", "photo_mm_per_px"]


def test_card_class_follows_stored_kind(tmp_path):
    speckle_path = save_model(VIABILITY_MODEL, tmp_path / "speckle")
    assert type(read_model(str(RECIPE.model)).card) is CropCard
    assert type(read_model(speckle_path).card) is SpeckleCard
    with pytest.raises(InputError, match="this is a speckle model, and a photograph model is needed"):
        read_model(speckle_path, CropCard)


def test_unrecognized_kind_is_read_with_base_card(tmp_path):
    card = ModelCard(kind="x-ray", method="", classes=("a",), provenance={}, voltage_kv=40)
    model = replace(DEMO_MODEL, card=card, appearance=None)
    assert read_model(save_model(model, tmp_path / "m")).card == card


@pytest.mark.parametrize("offset_fraction", [0, 0.1, 0.5, 0.9])
def test_truncated_or_corrupted_model_is_rejected(tmp_path, offset_fraction):
    data = RECIPE.model.read_bytes()
    offset = int(offset_fraction * len(data))
    for damaged in (data[:offset], data[:offset] + bytes(200) + data[offset + 200 :]):
        (tmp_path / "m").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            read_model(tmp_path / "m", CropCard)


def test_newer_format_version_is_reported(tmp_path):
    with zipfile.ZipFile(tmp_path / "m", "w") as archive:
        archive.writestr("model.json", '{"format": 99}')
    with pytest.raises(InputError, match="newer Seedline"):
        read_model(tmp_path / "m", CropCard)
