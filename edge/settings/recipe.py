"""The recipe: which model to use, which classes to accept, and how much good seed may be lost."""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from seedline.edge.settings.yaml_loader import FilePath, SettingsDocument, SettingsSection, UnitFraction

if TYPE_CHECKING:  # `seedline doctor` loads settings even if OpenCV cannot be imported
    from seedline.models.model_file import ModelCard


class AcceptanceCriterion(SettingsSection):
    """A model file, and the names of its classes that are accepted."""

    model: FilePath
    accept: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
    ]


class Recipe(SettingsDocument, AcceptanceCriterion):
    """The settings of one sorting job. The recipe itself is the first acceptance criterion."""

    additional_criteria: Annotated[  # criteria that a seed must also meet, at a tray station's other sensor
        list[AcceptanceCriterion], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
    ] = Field(default_factory=list, alias="also")
    good_loss: UnitFraction = Field(0.02, ge=0, le=0.5)
    max_reject: UnitFraction = Field(0.5, gt=0, le=1)
    thousand_seed_g: float | None = Field(None, gt=0)

    @property
    def criteria(self) -> list[AcceptanceCriterion]:
        """All acceptance criteria, starting with the recipe's own."""
        return [self, *self.additional_criteria]

    @property
    def accepted_classes(self) -> list[str]:
        """The accepted class names of all criteria."""
        return [name for criterion in self.criteria for name in criterion.accept]

    def find_accepted_indices(
        self, classes: Sequence[str], model_name: str, criterion: AcceptanceCriterion | None = None
    ) -> list[int]:
        """Return the sorted indices in `classes` that `criterion`, by default the recipe's own, accepts.

        A name that has no exact match is compared case-insensitively. `model_name` is used in the error for a name
        that matches no class or several.
        """
        key = "also.accept" if criterion in self.additional_criteria else "accept"
        indices = set()
        for name in (criterion or self).accept:
            matches = [index for index, class_name in enumerate(classes) if class_name == name] or [
                index for index, class_name in enumerate(classes) if _fold_case(class_name) == _fold_case(name)
            ]
            if len(matches) != 1:
                raise self.make_error(key, f"{model_name} has no class '{name}'. It has: {', '.join(classes)}.")
            indices.add(matches[0])
        return sorted(indices)

    def reject_simulated_model(self, card: "ModelCard", criterion: AcceptanceCriterion) -> None:
        """Raise `InputError` if the model of `criterion` was trained on simulated data. Call it for a real machine."""
        if card.simulated:
            raise self.make_error(
                "model" if criterion is self else "also.model",
                f"{criterion.model.name} was trained on simulated seeds, so it cannot drive a real machine. "
                "Train a model on measurements from this machine.",
            )


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
