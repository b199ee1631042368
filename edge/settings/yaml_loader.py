"""Loads a YAML file into validated settings, and reports each error with its file, key and cause."""

import difflib
import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from seedline.edge.settings.driver_selection import DRIVER_ERROR_TYPE, DriverDiscriminator, select_settings_class
from seedline.models.errors import InputError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", os.path.expanduser(path))  # noqa: PTH111


def _parse_percentage(value: Any) -> Any:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


FilePath = Annotated[Path, AfterValidator(_resolve_path)]
"""A path in a settings file. `~` is expanded, and a relative path is resolved against the file's directory."""

UnitFraction = Annotated[float, BeforeValidator(_parse_percentage)]
"""A fraction, written as a number (`0.02`) or a percentage (`2%`)."""

CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class SettingsSection(BaseModel):
    """An immutable group of settings in which unknown keys are errors.

    If a field has an alias, that is its only YAML key: for reading, for `model_dump` and in error messages.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)


class SettingsDocument(SettingsSection):
    """The settings of a whole YAML file."""

    version: int = FORMAT_VERSION
    _path: Path = PrivateAttr(Path("settings"))
    _digest: str = PrivateAttr("")

    @property
    def path(self) -> Path:
        """The file from which the settings were loaded."""
        return self._path

    @property
    def digest(self) -> str:
        """The SHA-256 digest of the file's content when it was loaded."""
        return self._digest

    @classmethod
    def describe_wrong_kind(cls, sections: Collection[str]) -> str | None:  # noqa: ARG003
        """Return an error message if the top-level keys `sections` belong to another kind of file, or else None."""
        return None

    def make_error(self, key: str, message: str) -> InputError:
        """Return an error that locates `message` at the dotted YAML `key` of this file."""
        return InputError(f"{self._path}, {key}: {message}")


DocumentT = TypeVar("DocumentT", bound=SettingsDocument)


class _StringScalarLoader(yaml.SafeLoader):
    """A YAML loader that lowercases keys and leaves scalars as strings, so that a class may be named `no` or `007`."""

    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node, deep)).lower()
            if key in mapping:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep=True)
        if isinstance(mapping.get("driver"), str):
            mapping["driver"] = mapping["driver"].lower()
        return mapping


def load_document(path: Path, document_type: type[DocumentT], content: bytes | None = None) -> DocumentT:
    """Load and validate the file at `path`. If `content` is given, it is used in place of the file's content."""
    return validate_document(path, document_type, *read_mapping(path, document_type, content))


def read_mapping(
    path: Path, document_type: type[SettingsDocument], content: bytes | None = None
) -> tuple[dict[str, Any], bytes]:
    """Parse the file at `path`, or `content`, and return its unvalidated top-level mapping and its bytes."""
    try:
        if content is None:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than 1 MB, so it is not a profile or a recipe.")
        mapping = yaml.load(content, _StringScalarLoader)  # noqa: S506
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = _suggest_syntax_remedy(str(error.problem), content or b"")
        raise InputError(f"{path}{line}: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path}: it is not YAML text. Save it as UTF-8.") from None
    if not isinstance(mapping, dict):
        required = ", ".join(key for key, field in get_fields_by_key(document_type).items() if field.is_required())
        raise InputError(f"{path}: expected `key: value` lines, with at least {required}.")
    if str(mapping.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(
            f"{path}, version: this Seedline reads version {FORMAT_VERSION}. Upgrade it to read this file."
        )
    return mapping, content


def validate_document(path: Path, document_type: type[DocumentT], mapping: dict[str, Any], content: bytes) -> DocumentT:
    """Validate the `mapping` that was parsed from `content`, and raise `InputError` for its first error."""
    if problem := document_type.describe_wrong_kind(mapping):
        raise InputError(f"{path}: {problem}")
    try:
        document = document_type.model_validate(mapping, context=path.parent)
    except ValidationError as error:
        # A misspelled key also causes a "missing" error for the correct key. The unknown key is more informative.
        details = error.errors()
        detail = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
        raise InputError(f"{path}, {_format_error(detail, document_type, mapping)}") from None
    document._path = path  # noqa: SLF001
    document._digest = hashlib.sha256(content).hexdigest()  # noqa: SLF001
    return document


def get_fields_by_key(section_type: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the fields of a settings class by their YAML keys."""
    return {field.alias or name: field for name, field in section_type.model_fields.items()}


def _suggest_syntax_remedy(problem: str, content: bytes) -> str:
    if "\\t" in problem:
        return "Indent with spaces, not tabs."
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "The file has no-break spaces, which text copied from a web page often has. Replace them with spaces."
    return "Check the YAML syntax at that line."


def _format_error(detail: ErrorDetails, document_type: type[BaseModel], mapping: dict[str, Any]) -> str:
    """Format one pydantic error as `dotted.key: cause`."""
    keys, valid_keys = _locate_error(detail["loc"], document_type, mapping)
    location = ".".join(keys)
    if detail["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(keys[-1], valid_keys, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else f"Known: {', '.join(valid_keys)}."
        return f"{location}: unknown key. {hint}"
    if detail["type"] == "missing":
        return f"{location}: this key is required."
    if detail["type"] == DRIVER_ERROR_TYPE:
        return f"{location}.driver: {detail['msg']}"
    if detail["type"] == "union_tag_not_found":
        return f"{location}.driver: this key is required. Check its spelling."
    if detail["type"] == "union_tag_invalid":
        context = detail.get("ctx", {})
        available = context["expected_tags"].replace("'", "")
        return f"{location}.driver: there is no driver '{context['tag']}'. Available drivers: {available}."
    if detail["type"] in ("model_type", "model_attributes_type"):
        return f"{location}: expected indented `key: value` lines under it."
    problem = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should").split(", unable")[0]
    value = detail["input"]
    if value is None:
        return f"{location}: it has no value."
    if not location:  # a validator of the whole document names the key in its message
        return f"{problem}."
    return f"{location}: {problem}, not '{value[:60]}'." if isinstance(value, str) else f"{location}: {problem}."


def _locate_error(
    error_path: tuple[int | str, ...], document_type: type[BaseModel], mapping: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the YAML keys that lead to an error, and the keys that are valid beside the last one."""
    keys: list[str] = []
    valid_keys: list[str] = []
    section_types = [document_type]
    value: Any = mapping
    for depth, part in enumerate(error_path, 1):
        if tagged_types := [section for section in section_types if _has_driver_name(section, part)]:
            section_types = tagged_types  # a discriminated union adds the driver name, which is not a YAML key
            continue
        keys.append(str(part))
        if isinstance(part, int):  # a list index; the entries have the same section types
            continue
        value = value.get(part) if isinstance(value, dict) else None
        valid_keys = [key for section in section_types for key in get_fields_by_key(section)]
        fields = [field for section in section_types if (field := get_fields_by_key(section).get(part))]
        if fields and DriverDiscriminator in fields[0].metadata and isinstance(value, dict) and depth < len(error_path):
            section_types = [select_settings_class(fields[0].annotation, value["driver"])]
        else:
            section_types = [section for field in fields for section in _find_section_types(field.annotation)]
    return keys, valid_keys


def _has_driver_name(section_type: type[BaseModel], name: int | str) -> bool:
    field = section_type.model_fields.get("driver")
    return field is not None and name in get_args(field.annotation)


def _find_section_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if members := get_args(annotation):
        for member in members:
            yield from _find_section_types(member)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
