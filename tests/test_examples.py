"""The example profiles and the manual are consistent with the code."""

import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from seedline.edge.settings import belt, cameras, devices, recipe, services, station, tray, tray_sensors
from seedline.edge.settings.profile import load_profile
from seedline.edge.settings.yaml_loader import get_fields_by_key
from seedline.edge.supervision.alarms import Alarm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_example_profile_loads(path):
    assert load_profile(path).cameras


def test_every_settings_key_is_documented():
    keys = {
        key
        for module in (belt, cameras, devices, recipe, services, station, tray, tray_sensors)
        for member in vars(module).values()
        if getattr(member, "__module__", "") == module.__name__
        and isinstance(member, type)
        and issubclass(member, BaseModel)
        for key in get_fields_by_key(member)
    }
    assert {key for key in keys if not re.search(rf"\b{key}\b", MANUAL)} == set()


def test_every_alarm_is_documented_with_its_code_and_reaction():
    for alarm in Alarm:
        assert f"| {alarm.code} | {alarm.title} | {alarm.reaction.value} |" in MANUAL


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_has_an_existing_target(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
