"""Loads a machine profile of either kind: a belt or a tray station."""

from pathlib import Path
from typing import Any

from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
from seedline.edge.settings.cameras import DeviceCameraSettings
from seedline.edge.settings.driver_selection import index_built_in_drivers
from seedline.edge.settings.station import detect_station_kind
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.yaml_loader import read_mapping, validate_document

AnyProfile = BeltProfile | TrayProfile


def load_profile(path: Path) -> AnyProfile:
    """Load and validate the machine profile at `path`. Its sections determine the kind of station."""
    return _validate_profile(path, *read_mapping(path, BeltProfile))


def load_inspection_profile(path: Path) -> BeltInspectionProfile | TrayProfile:
    """Load the profile at `path` as `load_profile` does, except that a belt needs no `ejector` section."""
    mapping, content = read_mapping(path, BeltInspectionProfile)
    if detect_station_kind(mapping) == "tray":
        return validate_document(path, TrayProfile, mapping, content)
    return _validate_inspection_profile(path, mapping, content)


def load_belt_inspection_profile(path: Path) -> BeltInspectionProfile:
    """Load the profile at `path`, which must describe a belt and needs no `ejector` section."""
    return _validate_inspection_profile(path, *read_mapping(path, BeltInspectionProfile))


def load_profile_for_outputs(path: Path) -> AnyProfile:
    """Load the profile at `path` with a placeholder for each camera plugin, for a caller that opens no camera.

    A camera plugin that cannot be imported must not prevent `seedline safe` from turning the outputs off.
    """
    mapping, content = read_mapping(path, BeltProfile)
    built_in_drivers = ("simulated", *index_built_in_drivers(DeviceCameraSettings))
    for section in (mapping, mapping.get("speckle"), mapping.get("ultrasound")):
        camera = section.get("camera") if isinstance(section, dict) else None
        if section and isinstance(camera, dict) and str(camera.get("driver")).lower() not in built_in_drivers:
            section["camera"] = {key: camera[key] for key in ("fps", "line_scan") if key in camera} | {"driver": "v4l2"}
    return _validate_profile(path, mapping, content)


def _validate_inspection_profile(path: Path, mapping: dict[str, Any], content: bytes) -> BeltInspectionProfile:
    return validate_document(path, BeltProfile if "ejector" in mapping else BeltInspectionProfile, mapping, content)


def _validate_profile(path: Path, mapping: dict[str, Any], content: bytes) -> AnyProfile:
    if detect_station_kind(mapping) == "tray":
        return validate_document(path, TrayProfile, mapping, content)
    return validate_document(path, BeltProfile, mapping, content)
