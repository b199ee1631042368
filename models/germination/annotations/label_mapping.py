"""Mapping of class labels to germinated, ungerminated or ignored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from seedline.models.errors import InputError

_GERMINATED_WORDS = r"(germinat(ed|ing|ion|e)|germ|sprout(ed|ing)?|emerged|radicle|seedling)(seeds?)?"
# In the data set of Genze and others (2020), a species' initials are followed by el (elongation) or im (imbibition).
_GERMINATED_LABEL = re.compile(rf"(seed)?{_GERMINATED_WORDS}|(pg|sc|zm)el|yes|true|g")
_UNGERMINATED_LABEL = re.compile(rf"(seed)?(un|non|not|no){_GERMINATED_WORDS}|dead|dormant|(pg|sc|zm)im|no|false|ng")


@dataclass(frozen=True, slots=True)
class LabelMapping:
    """User-defined labels, which take precedence over the standard ones. Case, spaces and punctuation are ignored."""

    germinated: Sequence[str] = ()
    ungerminated: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def __post_init__(self) -> None:
        groups = (self.germinated, self.ungerminated, self.ignored)
        keys = [key for labels in groups for key in set(map(_normalize_label, labels))]
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise InputError(
                f"The label {duplicates[0]!r} is passed to more than one of --germinated, --ungerminated and --ignore. "
                "Pass it to only one."
            )

    def resolve_label(self, label: str, location: str) -> bool | None:
        """Return whether `label` means germinated, or None if its box is to be ignored.

        An unknown label raises an InputError that starts with `location`.
        """
        for is_germinated, labels in ((True, self.germinated), (False, self.ungerminated), (None, self.ignored)):
            if _normalize_label(label) in map(_normalize_label, labels):
                return is_germinated
        if (is_germinated := parse_standard_label(label)) is None:
            raise InputError(
                f"{location}: the label {label!r} is unknown. Correct it, "
                "or pass it to --germinated, --ungerminated or --ignore."
            )
        return is_germinated


def parse_standard_label(label: str) -> bool | None:
    """Return whether a commonly used `label` means germinated, or None if it is not recognized."""
    key = _normalize_label(label)
    if _GERMINATED_LABEL.fullmatch(key):
        return True
    return False if _UNGERMINATED_LABEL.fullmatch(key) else None


def _normalize_label(label: str) -> str:
    return re.sub(r"[\W_]", "", label.casefold()) or label.strip()


DEFAULT_LABEL_MAPPING = LabelMapping()
