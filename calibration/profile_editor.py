"""In-memory edits of a machine profile that preserve its comments and layout, with versioned save and rollback."""

import difflib
import hashlib
import io
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from seedline.calibration.plots import encode_png
from seedline.calibration.technician import StepError
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.station import StationProfile, detect_station_kind
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.yaml_loader import MAX_FILE_BYTES, load_document, read_mapping
from seedline.models.arrays import ImageArray
from seedline.models.errors import InputError
from seedline.models.io.output import write_atomically

# These let an uncalibrated profile pass validation. No step relies on them.
_PLACEHOLDER_VALUES = {("belt", "mm_per_px"): 0.1, ("belt", "speed_mm_s"): 1000, ("ejector", "distance_mm"): 200}
_STEP_NAME_BY_KEY = {"mm_per_px": "scale", "speed_mm_s": "belt", "distance_mm": "timing"}

ProfileT_co = TypeVar("ProfileT_co", bound=StationProfile, covariant=True)


def is_tray_profile(profile_path: Path) -> bool:
    """Return whether the profile describes a tray station. The profile does not have to be valid."""
    return detect_station_kind(read_mapping(profile_path, BeltProfile)[0]) == "tray"


def get_calibration_directory(profile_path: Path) -> Path:
    """Return the directory for the machine's reference images, earlier profiles and service reports."""
    return profile_path.with_name(f"{profile_path.stem}-calibration")


def format_diff(before: str, after: str, name: str) -> str:
    """Return a unified diff between two versions of the file `name`."""
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), name, f"{name} (new)", n=2, lineterm="")
    return "\n".join(lines)


class ProfileEditor(Generic[ProfileT_co]):
    """A profile with unsaved changes. `profile` is its validated form, and only `save_profile` writes it."""

    PROFILE_TYPE: type[ProfileT_co]

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.original_text = file.read(MAX_FILE_BYTES + 1).decode()
            self._yaml = _create_matching_yaml(self.original_text)
            document = self._yaml.load(self.original_text) if len(self.original_text) <= MAX_FILE_BYTES else None
        except (OSError, UnicodeError, YAMLError, RecursionError):
            document = None
        if not isinstance(document, CommentedMap):
            load_document(path, self.PROFILE_TYPE)  # it has a more specific message for most errors
            raise InputError(f"{path}: calibration cannot rewrite this file. Save it as plain UTF-8 YAML.")
        self._document = document
        self.pending_images: dict[str, tuple[Path, bytes]] = {}  # profile key -> destination path and PNG data
        self._is_changed = False
        self.profile = self._parse_profile()
        self._text_before_step = self.original_text

    @property
    def text(self) -> str:
        """The YAML text that a save would write."""
        if not self._is_changed:
            return self.original_text
        return self._dump_yaml(self._document).replace("\n", "\r\n" if "\r\n" in self.original_text else "\n")

    @property
    def diff(self) -> str:
        """The unsaved changes as a unified diff, which is empty if there are none."""
        return format_diff(self.original_text, self.text, self.path.name)

    def has_key(self, section: str, key: str) -> bool:
        """Return whether the YAML sets `section.key` explicitly."""
        mapping = self._document.get(_find_key_case_insensitive(self._document, section))
        return isinstance(mapping, Mapping) and mapping.get(_find_key_case_insensitive(mapping, key)) is not None

    def set_values(self, section: str, **values: Any) -> None:
        """Set the keys of `section` whose `values` differ from the current ones, and validate the result."""
        for key, value in values.items():
            is_placeholder = (section, key) in _PLACEHOLDER_VALUES and not self.has_key(section, key)
            if is_placeholder or value != getattr(getattr(self.profile, section), key):
                _set_value(self._document, section, key, value)
                self._is_changed = True
        self.profile = self._parse_profile()

    def _parse_profile(self) -> ProfileT_co:
        return load_document(self.path, self.PROFILE_TYPE, self.text.encode())

    def _dump_yaml(self, document: CommentedMap) -> str:
        self._yaml.dump(document, text := io.StringIO())
        return text.getvalue().replace("\r\n", "\n")


class TrayProfileEditor(ProfileEditor[TrayProfile]):
    """An editor of a tray station's profile."""

    PROFILE_TYPE = TrayProfile


class BeltProfileEditor(ProfileEditor[BeltProfile]):
    """An editor of a belt's profile, which may lack the scale, the belt speed and the valve distance."""

    PROFILE_TYPE = BeltProfile

    def require_keys(self, *keys: str) -> None:
        """Raise `StepError` if one of `keys` has only a placeholder value."""
        for section, key in _PLACEHOLDER_VALUES:
            if key in keys and not self.has_key(section, key):
                remedy = f"Run the `{_STEP_NAME_BY_KEY[key]}` step first, or set {section}.{key} in the profile."
                raise StepError(f"{section}.{key}", "not known", "known", remedy)

    def begin_step(self) -> None:
        """Record the current state for `discard_step`."""
        self._text_before_step = self.text

    def discard_step(self) -> None:
        """Revert the changes made since `begin_step`."""
        self._document = self._yaml.load(self._text_before_step)
        self._is_changed = self._text_before_step != self.original_text
        self.profile = self._parse_profile()

    def set_reference_image(self, key: str, image: ImageArray) -> None:
        """Point `belt.<key>` to `image`, which is written when the profile is saved.

        The file name includes a hash of the content, so the images of earlier profile versions are never overwritten.
        """
        data = encode_png(image)
        name = f"{key.removesuffix('_image')}-{hashlib.sha256(data).hexdigest()[:10]}.png"
        self.pending_images[key] = get_calibration_directory(self.path) / name, data
        self.set_values("belt", **{key: f"{get_calibration_directory(self.path).name}/{name}"})

    def build_scratch_profile(self, scratch_directory: Path) -> BeltProfile:
        """Write the unsaved reference images to `scratch_directory`, and return a profile that refers to them."""
        paths = {key: scratch_directory / path.name for key, (path, _) in self.pending_images.items()}
        for key, (_, data) in self.pending_images.items():
            paths[key].write_bytes(data)
        return self.profile.model_copy(update={"belt": self.profile.belt.model_copy(update=paths)})

    def _parse_profile(self) -> BeltProfile:
        text = self.text
        missing_locations = [location for location in _PLACEHOLDER_VALUES if not self.has_key(*location)]
        if missing_locations and detect_station_kind([str(key).lower() for key in self._document]) == "belt":
            document = self._yaml.load(text)
            for location in missing_locations:
                _set_value(document, *location, _PLACEHOLDER_VALUES[location])
            text = self._dump_yaml(document)
        return load_document(self.path, BeltProfile, text.encode())


def _create_matching_yaml(text: str) -> YAML:
    """Return a round-trip YAML parser that writes the same indentation as `text`."""
    yaml = YAML()
    mapping_match = re.search(r"^( +)\w", text, re.MULTILINE)
    sequence_match = re.search(r"^( *)\w+:.*\n( *)- ", text, re.MULTILINE)
    dash_offset = len(sequence_match[2]) - len(sequence_match[1]) if sequence_match else 2
    yaml.indent(mapping=len(mapping_match[1]) if mapping_match else 2, sequence=dash_offset + 2, offset=dash_offset)
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.explicit_start = text.startswith("---")
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def _find_key_case_insensitive(mapping: Mapping[Any, Any], name: str) -> Any:
    """Return the key of `mapping` that equals `name` ignoring case, or else `name`."""
    return next((key for key in mapping if str(key).lower() == name), name)


def _set_value(document: CommentedMap, section: str, key: str, value: Any) -> None:
    section = _find_key_case_insensitive(document, section)
    if document.get(section) is None:
        document[section] = CommentedMap()
    if not isinstance(mapping := document[section], CommentedMap):
        return  # validation of the profile reports this
    if isinstance(value, list | dict):
        value = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
        value.fa.set_flow_style()
    if isinstance(value, float):
        value += 0.0  # converts a rounded -0.0 to 0.0
    if (key := _find_key_case_insensitive(mapping, key)) in mapping or not mapping:
        mapping[key] = value
    else:  # a comment on the last key is the next section's header, so that key must stay last
        last_key_has_comment = list(mapping)[-1] in mapping.ca.items
        mapping.insert(len(mapping) - 1 if last_key_has_comment else len(mapping), key, value)


def save_profile(editor: ProfileEditor[StationProfile]) -> None:
    """Write the reference images and a backup of the old profile, and then replace the profile atomically."""
    _check_unmodified(editor.path, editor.original_text.encode())
    for path, data in editor.pending_images.values():
        _write_file(path, data)
    _write_file(_get_next_version_path(editor.path, "before"), editor.original_text.encode(), mode_source=editor.path)
    _write_file(editor.path, editor.text.encode(), mode_source=editor.path)


def find_previous_version(profile_path: Path, current_content: bytes) -> Path:
    """Return the path of the backup from the latest save that has not been rolled back."""
    for version in sorted(_get_versions_directory(profile_path).glob("*-before.yaml"), reverse=True):
        if version.read_bytes() != current_content:  # they are equal after an interrupted save or rollback
            return version
    raise InputError(f"{profile_path}: there is no earlier version. One is kept each time that calibration saves.")


def restore_version(profile_path: Path, current_content: bytes, version: Path) -> None:
    """Replace the profile with the backup `version`.

    The replaced content is archived too, but a later rollback does not return to it.
    """
    _check_unmodified(profile_path, current_content)
    _write_file(_get_next_version_path(profile_path, "undone"), current_content, mode_source=profile_path)
    _write_file(profile_path, version.read_bytes(), mode_source=profile_path)
    for newer_version in _get_versions_directory(profile_path).glob("*-before.yaml"):
        if newer_version >= version:
            newer_version.rename(newer_version.with_name(newer_version.name.replace("before", "restored")))


def _get_versions_directory(profile_path: Path) -> Path:
    return get_calibration_directory(profile_path) / "versions"


def _get_next_version_path(profile_path: Path, kind: str) -> Path:
    numbers = [int(path.name[:4]) for path in _get_versions_directory(profile_path).glob("[0-9]" * 4 + "-*.yaml")]
    return _get_versions_directory(profile_path) / f"{max(numbers, default=0) + 1:04}-{kind}.yaml"


def _check_unmodified(profile_path: Path, expected_content: bytes) -> None:
    if profile_path.read_bytes() != expected_content:
        raise InputError(
            f"{profile_path}: the file changed after it was read, so it was not overwritten. Run this again."
        )


def _write_file(path: Path, data: bytes, mode_source: Path | None = None) -> None:
    with write_atomically(path) as file:
        file.write_bytes(data)
        if mode_source:
            shutil.copymode(mode_source, file)
