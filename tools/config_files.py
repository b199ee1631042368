"""Loading of a machine profile with its recipe, and the paths of the demo's files.

The loaders take a command's output paths, and raise InputError if one would overwrite an input or another output.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.edge.settings.profile import AnyProfile, load_belt_inspection_profile, load_profile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.station import StationProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.errors import InputError
from seedline.models.io.output import check_outputs_distinct

ProfileT = TypeVar("ProfileT", bound=StationProfile)
DEMO_MACHINE = Path(__file__).parent / "demo" / "machine.yaml"
DEMO_RECIPE = DEMO_MACHINE.with_name("recipe.yaml")


def get_tray_demo_paths(sensors: str) -> tuple[Path, Path]:
    """Return the demo's tray profile, and its recipe for `sensors`: "speckle", "ultrasound" or "both"."""
    return DEMO_MACHINE.with_name("tray.yaml"), DEMO_MACHINE.with_name(f"tray-{sensors}.yaml")


def load_belt_config(machine_path: Path, recipe_path: Path, *outputs: Path | None) -> tuple[BeltProfile, Recipe]:
    """Load a belt profile and a recipe."""
    return _load_matching_recipe(load_document(machine_path, BeltProfile), recipe_path, outputs)


def load_inspection_config(
    machine_path: Path, recipe_path: Path, *outputs: Path | None
) -> tuple[BeltInspectionProfile, Recipe]:
    """Load a belt profile, which needs no `ejector` section, and a recipe."""
    return _load_matching_recipe(load_belt_inspection_profile(machine_path), recipe_path, outputs)


def load_machine_config(machine_path: Path, recipe_path: Path, *outputs: Path | None) -> tuple[AnyProfile, Recipe]:
    """Load a belt or tray profile and a recipe."""
    return _load_matching_recipe(load_profile(machine_path), recipe_path, outputs)


def list_referenced_files(profile: StationProfile) -> list[Path | None]:
    """Return the profile's path, and those of the recordings and the background image that it names."""
    recording_paths = [camera.path for camera in profile.cameras.values() if isinstance(camera, FileCameraSettings)]
    empty_image_path = profile.belt.empty_image if isinstance(profile, BeltInspectionProfile) else None
    return [profile.path, *recording_paths, empty_image_path]


def check_output_paths(profile: StationProfile, recipe: Recipe, outputs: Iterable[Path | None]) -> None:
    """Raise `InputError` if one of `outputs` would overwrite another, or a file that `profile` or `recipe` uses."""
    check_outputs_distinct(
        outputs, [*list_referenced_files(profile), recipe.path, *(criterion.model for criterion in recipe.criteria)]
    )


def _load_matching_recipe(
    profile: ProfileT, recipe_path: Path, outputs: Iterable[Path | None]
) -> tuple[ProfileT, Recipe]:
    recipe = load_document(recipe_path, Recipe)
    check_output_paths(profile, recipe, outputs)
    return profile, recipe


def load_belt_config_or_demo(
    machine_path: Path | None, recipe_path: Path | None, *outputs: Path | None
) -> tuple[BeltProfile, Recipe]:
    """Load a belt profile and a recipe, by default the demo's."""
    if machine_path and not recipe_path:
        raise InputError(f"{machine_path}: name a recipe after the machine profile.")
    return load_belt_config(machine_path or DEMO_MACHINE, recipe_path or DEMO_RECIPE, *outputs)


@contextmanager
def use_temporary_records(profile: ProfileT) -> Iterator[ProfileT]:
    """Yield `profile` with a temporary records directory, for a run that is not a real lot."""
    with tempfile.TemporaryDirectory() as directory:
        yield override_settings(profile, "records", directory=Path(directory))


def override_settings(profile: ProfileT, section: str, **changes: object) -> ProfileT:
    """Return a copy of `profile` with `changes`, keyed by Python field name, applied to `section`.

    The values are not validated. An unknown field raises TypeError, because `model_copy` would silently accept it.
    """
    settings = getattr(profile, section)
    if unknown_names := changes.keys() - type(settings).model_fields.keys():
        raise TypeError(f"{type(settings).__name__} has no field {', '.join(sorted(unknown_names))}.")
    return profile.model_copy(update={section: settings.model_copy(update=changes)})
