"""The recipes and sensitivity presets that an operator can select."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.errors import InputError
from seedline.tools.console.messages import RecipeOptions, SensitivityPreset

_GOOD_LOSS_PRESETS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2)


class SelectableRecipe(NamedTuple):
    """A recipe file with its accepted classes, or with the error that prevents loading it."""

    path: Path
    accept: list[str]
    error: str = ""


def list_selectable_recipes(options: RecipeOptions) -> dict[str, SelectableRecipe]:
    """Return the profile's `recipes` or, if there are none, the recipes in the active recipe's directory.

    The page sends back a key of this dictionary, never a path.
    """
    paths = options.listed_recipes
    if not paths:
        with contextlib.suppress(OSError):
            siblings = sorted(options.recipe_path.parent.iterdir())
            paths = [path for path in siblings if path.suffix.lower() in (".yaml", ".yml") and path.name[0] != "."]
    recipes: dict[str, SelectableRecipe] = {}
    for number, path in enumerate(paths, 1):
        key = f"{path.name} ({number})" if path.name in recipes else path.name
        try:
            if path.is_file() or options.listed_recipes:
                recipes[key] = SelectableRecipe(path, load_document(path, Recipe).accepted_classes)
        except InputError as error:
            if options.listed_recipes:  # an unlisted YAML file may not be a recipe at all
                recipes[key] = SelectableRecipe(path, [], str(error))
    return recipes


def list_good_losses(recipe: Recipe) -> list[float]:
    """Return the slider's `good_loss` values: the presets, the active value and the recipe file's value."""
    good_losses = {*_GOOD_LOSS_PRESETS, recipe.good_loss}
    with contextlib.suppress(InputError):  # lets the operator return to the file's value
        good_losses.add(load_document(recipe.path, Recipe).good_loss)
    return sorted(good_losses)


def compute_expected_purity(preset: SensitivityPreset, purity_in: float) -> float | None:
    """Return the accept bin's expected purity for a feed of `purity_in`, or None if the model has no off-types."""
    if preset.expected_removal is None:
        return None
    good_fraction = purity_in * (1 - preset.expected_loss)
    off_type_fraction = (1 - purity_in) * (1 - preset.expected_removal)
    return good_fraction / (good_fraction + off_type_fraction) if good_fraction + off_type_fraction else None
