import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import SettingsDocument, SettingsSection, load_document
from seedline.models.errors import InputError

PROFILE = """\
camera:
  driver: file
  path: frames.npy
  fps: 100
belt: {direction: down, mm_per_px: 0.09, speed_mm_s: 2060}
ejector:
  driver: modbus-coils
  valves: 33
  pitch_mm: 4.0
  distance_mm: 160.0
"""


def load_text(directory, text, document_type=BeltProfile, encoding="utf-8"):
    (directory / "file.yaml").write_bytes(text.encode(encoding))
    return load_document(directory / "file.yaml", document_type)


def test_paths_are_relative_to_the_file(tmp_path):
    assert load_text(tmp_path, PROFILE).camera.path == tmp_path / "frames.npy"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PROFILE.replace("\n", "\r\n"), "utf-8-sig"),
        (PROFILE, "utf-16"),
        (PROFILE.replace("down", "Down").replace("driver: file", "Driver: FILE"), "utf-8"),
        ("# Line 2\n\n---\nversion: 1\n" + PROFILE.replace("2060", "2.06e3").replace("33", "'33'"), "utf-8"),
    ],
)
def test_encoding_letter_case_and_number_format_do_not_change_the_settings(tmp_path, text, encoding):
    assert load_text(tmp_path, text, encoding=encoding).model_dump() == load_text(tmp_path, PROFILE).model_dump()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pitch_mm", "pich_mm", "ejector.pich_mm: unknown key. Did you mean pitch_mm?"),
        ("belt:", "bellt:", "bellt: unknown key. Did you mean belt?"),
        ("  fps: 100\n", "", "camera.fps: this key is required"),
        ("  driver: file\n", "", "camera.driver: this key is required"),
        ("driver: file", "driver: webcam", "camera.driver: there is no driver 'webcam'"),
        ("driver: file", "driver:", "camera.driver: there is no driver ''"),
        ("  driver: file\n  path: frames.npy\n  fps: 100\n", "", "camera: expected indented `key: value` lines"),
        ("4.0", "4,0", "ejector.pitch_mm: it should be a valid number, not '4,0'"),
        ("100", "-5", "camera.fps: it should be greater than"),
        ("100", "nan", "camera.fps"),
        ("100", "", "camera.fps: it has no value"),
        ("down", "north", "belt.direction: it should be 'down', 'up', 'left' or 'right'"),
        ("  valves: 33", "  valves: 33\n  valves: 32", "line 9: valves is given twice"),
        (
            "  valves: 33",
            "  valves: 33\n  startup_writes: [{adress: 1, value: 2}]",
            "ejector.startup_writes.0.adress: unknown key. Did you mean address?",
        ),
        ("  fps", "\tfps", "Indent with spaces"),
        ("camera:", "version: 99\ncamera:", "version: this Seedline reads version 1"),
        (PROFILE, "", "with at least camera, belt, ejector"),
    ],
)
def test_error_names_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match="file.yaml") as error:
        load_text(tmp_path, PROFILE.replace(old, new))
    assert message in str(error.value)


class AliasedSection(SettingsSection):
    timeout_s: float = Field(1, gt=0, alias="patience_s")


class AliasedDocument(SettingsDocument):
    limits: AliasedSection = Field(alias="bounds")


def test_alias_is_the_key_for_loading_and_dumping(tmp_path):
    document = load_text(tmp_path, "bounds: {patience_s: 5}", AliasedDocument)
    assert document.limits.timeout_s == 5
    assert document.model_dump() == {"version": 1, "bounds": {"patience_s": 5}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bounds: {timeout_s: 5}", "bounds.timeout_s: unknown key. Known: patience_s."),
        ("bounds: {patience_s: 5, timeout_s: 5}", "bounds.timeout_s: unknown key."),
        ("bounds: {patince_s: 5}", "Did you mean patience_s?"),
        ("bounds: {patience_s: 0}", "bounds.patience_s: it should be greater than 0"),
        ("", "with at least bounds."),
    ],
)
def test_python_name_of_an_aliased_field_is_neither_accepted_nor_suggested(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        load_text(tmp_path, text, AliasedDocument)
    assert message in str(error.value)


def test_class_names_stay_strings_and_good_loss_may_be_a_percentage(tmp_path):
    recipe = load_text(tmp_path, "model: a.model\naccept: [no, 007, 1.10]\ngood_loss: 2.5%", Recipe)
    assert (recipe.accept, recipe.good_loss) == (["no", "007", "1.10"], 0.025)


def test_class_name_matches_case_insensitively_unless_ambiguous():
    recipe = Recipe(model=Path("a"), accept="bc-15")
    assert recipe.find_accepted_indices(["Q-5", "BC-15"], "a") == [1]
    with pytest.raises(InputError, match="has no class 'bc-15'"):
        recipe.find_accepted_indices(["Bc-15", "BC-15"], "a")


@given(st.integers(0, len(PROFILE)), st.integers(0, 12), st.text(" \n\t:-[]{}&*!?#'\"0a%~<", max_size=6))
def test_corrupted_profile_loads_or_raises_input_error(tmp_path_factory, start, length, replacement):
    with contextlib.suppress(InputError):
        profile = load_text(tmp_path_factory.getbasetemp(), PROFILE[:start] + replacement + PROFILE[start + length :])
        assert profile.ejector.valves > 0
