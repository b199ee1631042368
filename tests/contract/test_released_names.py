"""Every external name of release 0.1.0 still exists. Additions pass; removals and renames fail."""

import json

import pytest
from contract_probes import COMMANDS, FIXTURES, OUTPUT_PROBES, TRAINING_PROBES, Workspace, probe_options

RELEASED_NAMES = json.loads((FIXTURES / "names.json").read_text())


def assert_names_exist(expected_names, actual_names):
    assert expected_names
    assert sorted(set(expected_names) - actual_names) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_command_keeps_released_options_and_arguments(tmp_path, command):
    assert_names_exist(RELEASED_NAMES["options"][command], probe_options(command, Workspace(tmp_path)))


@pytest.mark.parametrize("probe", OUTPUT_PROBES)
def test_output_keeps_released_keys_and_columns(tmp_path, probe):
    assert_names_exist(RELEASED_NAMES["outputs"][probe], OUTPUT_PROBES[probe](Workspace(tmp_path)))


@pytest.mark.training
@pytest.mark.parametrize("probe", TRAINING_PROBES)
def test_training_keeps_released_card_and_provenance_keys(tmp_path, probe):
    assert_names_exist(RELEASED_NAMES["outputs"][probe], TRAINING_PROBES[probe](Workspace(tmp_path)))
