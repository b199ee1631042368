"""Selects the settings class of a profile section by its `driver` key, among built-in drivers and plugins.

A plugin is an entry point that refers to a settings class. Entry points are read only for a driver name that is not
built in, so other profiles do not pay for the scan.
"""

import inspect
import pickle
from collections.abc import Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError, ValidationInfo
from pydantic_core import CoreSchema, PydanticCustomError, PydanticKnownError, core_schema

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

DRIVER_ERROR_TYPE = "driver"
"""The type of the pydantic errors that refer to the `driver` key of the section at their location."""


class PluginSettings(BaseModel):
    """The base of a settings class whose subclasses other packages register as entry points."""

    ENTRY_POINT_GROUP: ClassVar[str]


class DriverDiscriminator:
    """An annotation that validates a union of settings classes by the `driver` key.

    Use it as `Annotated[A | B, DriverDiscriminator]`.
    A built-in member of the union declares its name as `driver: Literal[...]`. A member that derives from
    `PluginSettings` stands for every plugin in its entry point group.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        def validate_section(value: Any, info: ValidationInfo) -> Any:
            return _validate_section(union, value, info)

        # The "any" serializer uses the class of the value, so a plugin's own keys are dumped too.
        return core_schema.with_info_plain_validator_function(
            validate_section, serialization=core_schema.simple_ser_schema("any")
        )


def index_built_in_drivers(union: Any) -> dict[str, type[BaseModel]]:
    """Return the built-in settings classes of `union`, by driver name."""
    return {
        get_args(member.model_fields["driver"].annotation)[0]: member
        for member in get_args(union)
        if member is not NoneType and not issubclass(member, PluginSettings)
    }


def select_settings_class(union: Any, driver: object) -> type[BaseModel]:
    """Return the member of `union`, or the plugin class, that validates a section with this `driver` value."""
    members = [member for member in get_args(union) if member is not NoneType]
    built_in = index_built_in_drivers(union)
    if isinstance(driver, str) and driver in built_in:
        return built_in[driver]
    plugin_base = next((member for member in members if issubclass(member, PluginSettings)), None)
    entry_points = _list_entry_points(plugin_base.ENTRY_POINT_GROUP, list(built_in)) if plugin_base else []
    available = list(dict.fromkeys([*built_in, *sorted(entry.name.lower() for entry in entry_points)]))
    matches = [entry for entry in entry_points if entry.name.lower() == driver]
    if plugin_base is None or not matches:
        raise _make_driver_error(f"there is no driver '{str(driver or '')[:60]}'", available)
    if len(matches) > 1:
        packages = " and ".join(sorted(map(_get_package_name, matches)))
        raise _make_driver_error(f"driver '{driver}' is registered by {packages}. Uninstall all but one", available)
    try:
        return _load_plugin(matches[0], plugin_base)
    except (Exception, SystemExit) as error:  # importing a plugin runs arbitrary code
        raise _make_driver_error(
            f"driver '{driver}' of {_get_package_name(matches[0])} cannot be loaded from {matches[0].value}: "
            f"{_format_exception(error)}. Repair or reinstall that package",
            available,
        ) from None


def _validate_section(union: Any, value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, get_args(union)):
        return value
    if not isinstance(value, Mapping):
        raise PydanticKnownError("model_attributes_type")
    if "driver" not in value:
        raise PydanticCustomError(DRIVER_ERROR_TYPE, "this key is required. Check its spelling.")
    settings_class = select_settings_class(union, value["driver"])
    if not issubclass(settings_class, PluginSettings):
        return settings_class.model_validate(value, context=info.context)
    try:
        settings = settings_class.model_validate(value, context=info.context)
        pickle.dumps(settings)  # the link process receives a copy
    except ValidationError:
        raise
    except Exception as error:  # a plugin's validator can raise any exception
        message = f"the settings class of driver '{value['driver']}' failed: {_format_exception(error)}."
        raise PydanticCustomError(DRIVER_ERROR_TYPE, "{message}", {"message": message}) from None
    return settings


def _list_entry_points(group: str, built_in_names: list[str]) -> "list[EntryPoint]":
    from importlib.metadata import entry_points

    try:
        return list(entry_points(group=group))
    except (OSError, TypeError, ValueError) as error:  # the entry_points.txt of any installed package is malformed
        problem = f"the entry points of the installed packages cannot be read: {_format_exception(error)}"
        raise _make_driver_error(problem, built_in_names) from None


def _load_plugin(entry_point: "EntryPoint", plugin_base: type[PluginSettings]) -> type[BaseModel]:
    """Import the class that `entry_point` refers to, and raise `TypeError` unless it meets the plugin contract."""
    plugin = entry_point.load()
    if not (isinstance(plugin, type) and issubclass(plugin, plugin_base)):
        raise TypeError(f"it is not a subclass of seedline.{plugin_base.__name__}")
    if inspect.isabstract(plugin):
        raise TypeError(f"it does not implement {', '.join(sorted(plugin.__abstractmethods__))}")
    if plugin.model_config.get("extra") != "forbid":
        raise TypeError('it must keep extra="forbid" in model_config, so that unknown keys are errors')
    return plugin


def _get_package_name(entry_point: "EntryPoint") -> str:
    return f"package {entry_point.dist.name}" if entry_point.dist else "an unknown package"


def _format_exception(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")


def _make_driver_error(problem: str, available: list[str]) -> PydanticCustomError:
    message = f"{problem}. Available drivers: {', '.join(available)}."
    return PydanticCustomError(DRIVER_ERROR_TYPE, "{message}", {"message": message})
