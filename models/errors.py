"""The exceptions that are reported to the user, and the callback type for warnings."""

from collections.abc import Callable

from seedline.errors import SeedlineError

WarningCallback = Callable[[str], None]
"""Receives a message about a condition that does not stop the work."""


class InputError(SeedlineError):
    """A file, option or setting is invalid. The message gives the location, the cause and the remedy."""


class InferenceError(SeedlineError):
    """An inference runtime is unavailable or returned invalid results. The message gives the cause and the remedy."""
