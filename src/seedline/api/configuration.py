"""Public functions that load machine profiles and recipes."""

from pathlib import Path

from seedline.edge.settings import profile as profile_loader
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.station import StationProfile
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.io.listing import PathLike

LoadedProfile = BeltInspectionProfile | TrayProfile
ProfileSource = LoadedProfile | PathLike
RecipeSource = Recipe | PathLike


def load_profile(path: PathLike) -> LoadedProfile:
    """Read and validate the machine profile at `path`, and return a `BeltProfile` or a `TrayProfile`.

    For a belt without an `ejector` section, return a `BeltInspectionProfile`, the base class of `BeltProfile`.
    """
    return profile_loader.load_inspection_profile(Path(path))


def load_recipe(path: PathLike) -> Recipe:
    """Read and validate the recipe at `path`."""
    return load_document(Path(path), Recipe)


def resolve_profile(machine: ProfileSource) -> LoadedProfile:
    """Return `machine` if it is a loaded profile, or else load the file that it names."""
    return machine if isinstance(machine, StationProfile) else load_profile(machine)


def resolve_recipe(recipe: RecipeSource) -> Recipe:
    """Return `recipe` if it is a loaded recipe, or else load the file that it names."""
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
