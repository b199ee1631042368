"""The base class of the errors that Seedline reports to its users."""


class SeedlineError(Exception):
    """An expected failure. The message is one line with the location, the cause and the remedy."""
