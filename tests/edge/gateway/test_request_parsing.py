"""Parsing of the actions and values that clients send."""

import math
from pathlib import Path

import pytest

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest, TaskAnswer
from seedline.edge.supervision.state_machine import PackMlCommand
from seedline.models.errors import InputError


@pytest.mark.parametrize(
    ("action_name", "value", "argument"),
    [
        ("start", None, None),
        ("lot", "A 17", "A 17"),
        ("lot", "", None),
        ("recipe", "/recipes/oats.yaml", Path("/recipes/oats.yaml")),
        ("recipe-number", "2", 2),
        ("packml", "START", PackMlCommand.START),
        ("sensitivity", "0.001", 0.001),
        ("calibrate", "focus,scale", ("focus", "scale")),
        ("calibrate", "", ()),
    ],
)
def test_wire_value_is_parsed_and_recorded_unchanged(action_name, value, argument):
    request = MachineRequest.parse_wire(action_name, value, "Ana")
    assert request == (MachineAction(action_name), argument, "Ana")
    assert request.format_event() == f"Ana: {action_name} {value or ''}".strip()


@pytest.mark.parametrize(
    ("action_name", "value"),
    [("launch", None), ("sensitivity", "strict"), ("sensitivity", None), ("packml", "GO"), ("answer", "")],
)
def test_invalid_action_or_value_is_an_input_error(action_name, value):
    with pytest.raises(InputError, match=action_name):
        MachineRequest.parse_wire(action_name, value, "Ana")


def test_answer_has_question_number_and_nan_for_non_numeric_value():
    assert MachineRequest.parse_wire("answer", "7 2.5", "Ana").argument == TaskAnswer(7, 2.5)
    assert math.isnan(MachineRequest.parse_wire("answer", "7 many", "Ana").argument.value)
