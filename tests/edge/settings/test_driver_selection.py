"""Discovery and validation of driver plugins, through real entry-point metadata in a temporary directory."""

import importlib.metadata
import pickle
import sys

import pytest

from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.tray_sensors import SpeckleSettings, UltrasoundSettings
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.errors import InputError

PLUGIN_MODULE = """
from pydantic import ConfigDict, Field, model_validator
from seedline import FilePath, PluginCameraSettings, PluginEjectorSettings

class Valves(PluginEjectorSettings):
    bus_path: FilePath = "bus"
    node: int = Field(1, le=127)
    def open_outputs(self): ...

class Camera(PluginCameraSettings):
    def open_source(self): ...

class Abstract(PluginEjectorSettings): ...

class Permissive(Valves):
    model_config = ConfigDict(extra="allow")

class FailingValidator(Valves):
    @model_validator(mode="after")
    def _check_node(self):
        raise KeyError("node")

def make_local_class():
    class Local(Valves): ...
    return Local

Unpicklable = make_local_class()
"""
BUILT_IN_EJECTORS = "modbus-coils, modbus-timed, serial-relay, simulated"


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """A function that installs the metadata of a package with one entry point."""
    (tmp_path / "acme_plugin.py").write_text(PLUGIN_MODULE)
    (tmp_path / "acme_broken.py").write_text("raise RuntimeError('libacme.so:\\n not found')")
    (tmp_path / "acme_exiting.py").write_text("raise SystemExit('no license')")

    def install_metadata(package, entry_point, group="seedline.ejectors"):
        metadata_directory = tmp_path / package / f"{package}-1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[{group}]\n{entry_point}\n")
        monkeypatch.syspath_prepend(metadata_directory.parent)

    monkeypatch.syspath_prepend(tmp_path)
    yield install_metadata
    sys.modules.pop("acme_plugin", None)


def load_profile_with_ejector(directory, keys):
    path = directory / "machine.yaml"
    path.write_text(
        "camera: {driver: file, path: frames.npy, fps: 100}\nbelt: {mm_per_px: 0.1, speed_mm_s: 500}\n"
        f"ejector: {{valves: 4, pitch_mm: 4, distance_mm: 100, {keys}}}\n"
    )
    return load_document(path, BeltProfile)


def get_load_error(directory, keys):
    with pytest.raises(InputError) as error:
        load_profile_with_ejector(directory, keys)
    assert "\n" not in str(error.value)
    return str(error.value).removeprefix(f"{directory}/")


def test_plugin_settings_are_validated_dumped_and_pickled(install_package, tmp_path):
    install_package("acme", "Acme-CAN = acme_plugin:Valves")
    profile = load_profile_with_ejector(tmp_path, "driver: ACME-can, bus_path: can0, node: 7")
    assert (profile.ejector.bus_path, profile.ejector.node, profile.is_simulated) == (tmp_path / "can0", 7, False)
    assert profile.model_dump()["ejector"]["node"] == 7
    assert pickle.loads(pickle.dumps(profile)) == profile


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("nod: 7", "machine.yaml, ejector.nod: unknown key. Did you mean node?"),
        ("node: 200", "machine.yaml, ejector.node: it should be less than or equal to 127, not '200'."),
        ("out_of_service: [4]", "machine.yaml, ejector: `out_of_service` may only name lanes 0 to 3."),
    ],
)
def test_invalid_plugin_key_is_reported_with_file_and_key(install_package, tmp_path, keys, expected):
    install_package("acme", "acme = acme_plugin:Valves")
    assert get_load_error(tmp_path, f"driver: acme, {keys}") == expected


def test_unknown_driver_error_lists_built_in_and_plugin_drivers_without_importing_them(install_package, tmp_path):
    install_package("acme", "acme = acme_plugin:Valves")
    install_package("optics", "acme-camera = acme_plugin:Camera", "seedline.cameras")
    assert get_load_error(tmp_path, "driver: acne") == (
        f"machine.yaml, ejector.driver: there is no driver 'acne'. Available drivers: {BUILT_IN_EJECTORS}, acme."
    )
    assert "acme_plugin" not in sys.modules


def test_driver_registered_by_two_packages_is_an_error(install_package, tmp_path):
    install_package("acme", "acme = acme_plugin:Valves")
    install_package("clone", "ACME = acme_plugin:Valves")
    message = get_load_error(tmp_path, "driver: acme")
    assert "ejector.driver: driver 'acme' is registered by package acme and package clone." in message
    assert message.endswith(f"Available drivers: {BUILT_IN_EJECTORS}, acme.")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("acme_missing:Valves", "No module named 'acme_missing'"),
        ("acme_plugin:Missing", "has no attribute 'Missing'"),
        ("acme_broken:Valves", "RuntimeError: libacme.so: not found"),
        ("acme_exiting:Valves", "SystemExit: no license"),
        ("acme_plugin:make_local_class", "not a subclass of seedline.PluginEjectorSettings"),
        ("acme_plugin:Camera", "not a subclass of seedline.PluginEjectorSettings"),
        ("acme_plugin:Abstract", "does not implement open_outputs"),
        ("acme_plugin:Permissive", 'must keep extra="forbid"'),
    ],
)
def test_broken_plugin_is_reported_with_its_package_and_cause(install_package, tmp_path, target, cause):
    install_package("acme", f"acme = {target}")
    message = get_load_error(tmp_path, "driver: acme")
    assert message.startswith(
        f"machine.yaml, ejector.driver: driver 'acme' of package acme cannot be loaded from {target}"
    )
    assert cause in message
    assert f"Available drivers: {BUILT_IN_EJECTORS}" in message


@pytest.mark.parametrize(("target", "cause"), [("FailingValidator", "KeyError: 'node'"), ("Unpicklable", "local")])
def test_plugin_settings_that_raise_or_cannot_be_pickled_are_an_input_error(install_package, tmp_path, target, cause):
    install_package("acme", f"acme = acme_plugin:{target}")
    message = get_load_error(tmp_path, "driver: acme")
    assert "ejector.driver: the settings class of driver 'acme' failed" in message
    assert cause in message


def test_malformed_entry_point_file_is_an_input_error(install_package, tmp_path):
    install_package("acme", "a line without an equals sign")
    assert "the entry points of the installed packages cannot be read" in get_load_error(tmp_path, "driver: acme")


def test_built_in_driver_does_not_scan_entry_points(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: pytest.fail("entry points were scanned"))
    assert load_profile_with_ejector(tmp_path, "driver: modbus-coils").ejector.driver == "modbus-coils"


def test_camera_plugin_is_infrared_only_in_the_ultrasound_section(install_package):
    install_package("acme", "acme = acme_plugin:Camera", "seedline.cameras")
    camera = {"driver": "acme", "fps": 30}
    assert UltrasoundSettings(at=1, camera=camera).camera.is_infrared
    assert not SpeckleSettings(at=1, rows=1, columns=1, camera=camera).camera.is_infrared
