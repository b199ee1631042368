"""The interface between calibration and the technician, and the types that pass through it.

A technician can be at a terminal, in the web console, or simulated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol, TypedDict

# Indices of the options that follow a failed step.
REPEAT_STEP = 0
CONTINUE_CALIBRATION = 1
CANCEL_CALIBRATION = 2


class CancelledError(Exception):
    """The technician cancelled. Any `Technician` method may raise it; nothing is saved and all outputs go off."""


class EncodedFigure(NamedTuple):
    """An encoded image or plot."""

    media_type: Literal["image/png", "image/svg+xml"]
    data: bytes


class CalibrationStep(NamedTuple):
    """The name and description of a step."""

    name: str  # as on the command line
    title: str
    purpose: str


class ToleranceCheckJson(TypedDict):
    """The JSON form of a `ToleranceCheck`. Its keys are a released format."""

    what: str
    measured: str
    tolerance: str
    passed: bool
    advice: str


class ToleranceCheck(NamedTuple):
    """One measurement compared with its tolerance, both formatted for display."""

    name: str
    measured: str
    tolerance: str
    passed: bool
    remedy: str = ""  # the likely cause and the remedy, shown only if the check failed

    def to_json(self) -> ToleranceCheckJson:
        """Return the check with its released JSON keys."""
        return {
            "what": self.name,
            "measured": self.measured,
            "tolerance": self.tolerance,
            "passed": bool(self.passed),  # it can be a NumPy boolean
            "advice": self.remedy,
        }


StepOutput = tuple[list[ToleranceCheck], list[EncodedFigure]]


@dataclass(frozen=True, slots=True)
class StepResult:
    """The checks and figures of a finished step."""

    step: CalibrationStep
    checks: Sequence[ToleranceCheck]
    figures: Sequence[EncodedFigure] = ()

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks)


class PromptTopic(Enum):
    """The subject of a prompt. Only the simulated technician uses it; a person reads the prompt's text."""

    CLEAR_BELT = auto()
    COVER_LENS = auto()
    PLACE_WHITE_CARD = auto()
    PLACE_TARGET = auto()
    TARGET_LENGTH = auto()
    ADJUST_LENS = auto()
    START_BELT = auto()
    STOP_BELT = auto()
    SLOW_BELT = auto()
    WORKING_SPEED = auto()
    WATCH_NOZZLES = auto()
    NOZZLES_IN_ORDER = auto()
    WHICH_NOZZLE = auto()
    STUCK_NOZZLE = auto()
    SHUT_OFF_NOZZLE = auto()
    APPROXIMATE_DISTANCE = auto()
    FEED_MARKED = auto()
    FEED_MIXTURE = auto()
    COUNT_MARKED = auto()
    COUNT_GOOD = auto()
    FILL_POCKETS = auto()
    AFTER_FAILURE = auto()
    SAVE = auto()


@dataclass(frozen=True, slots=True)
class TechnicianPrompt:
    """An instruction or a question for the technician."""

    topic: PromptTopic
    text: str
    seed_count: int = 0  # the number of seeds to feed, in a prompt to feed seeds
    suggestion: float | None = None  # the number, or the option's index, to offer as the default
    lanes: range = range(0)  # the lanes that the prompt refers to
    seeds_per_s: float = 0.0  # the feed rate, in a prompt to feed seeds


class Technician(Protocol):
    """The user interface of calibration.

    `request_action`, `ask_number` and `choose_option` block. The machine's outputs are off while they do.
    """

    def begin_step(self, step: CalibrationStep) -> None:
        """Announce the start of `step`."""

    def show_message(self, text: str, figure: EncodedFigure | None = None, *, live: bool = False) -> None:
        """Display `text`, which may have several lines, and `figure`.

        A `live` message replaces the previous live message, several times a second.
        """

    def request_action(self, prompt: TechnicianPrompt) -> None:
        """Ask for the physical action in `prompt`, and return once it is confirmed."""

    def ask_number(self, prompt: TechnicianPrompt, minimum: float, maximum: float, *, is_integer: bool) -> float:
        """Ask for a number from `minimum` to `maximum`, and return it."""

    def choose_option(self, prompt: TechnicianPrompt, options: Sequence[str]) -> int:
        """Ask for one of `options`, and return its index."""

    def end_step(self, result: StepResult) -> None:
        """Display the result of a step."""

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the technician has cancelled.

        It is called for every frame while the machine moves, so it must return quickly.
        """


class UnattendedTechnician:
    """A `Technician` that accepts every suggestion. On a simulated machine every question has one."""

    def begin_step(self, step: CalibrationStep) -> None:
        """Ignore the start of a step."""

    def show_message(self, text: str, figure: EncodedFigure | None = None, *, live: bool = False) -> None:
        """Discard the message."""

    def request_action(self, prompt: TechnicianPrompt) -> None:
        """Confirm the action immediately."""

    def ask_number(self, prompt: TechnicianPrompt, minimum: float, maximum: float, *, is_integer: bool) -> float:  # noqa: ARG002
        """Return the suggested number."""
        return self._get_suggestion(prompt)

    def choose_option(self, prompt: TechnicianPrompt, options: Sequence[str]) -> int:  # noqa: ARG002
        """Return the index of the suggested option."""
        return int(self._get_suggestion(prompt))

    def end_step(self, result: StepResult) -> None:
        """Discard the result."""

    def raise_if_cancelled(self) -> None:
        """Return without raising, since there is no user who could cancel."""

    @staticmethod
    def _get_suggestion(prompt: TechnicianPrompt) -> float:
        if prompt.suggestion is None:
            raise CancelledError(f"This question has no suggested answer, so it needs a technician: {prompt.text}")
        return prompt.suggestion


class StepError(Exception):
    """A step cannot produce a result. The step fails with `check`, and the calibration can continue."""

    def __init__(self, name: str, measured: str, tolerance: str, remedy: str) -> None:
        super().__init__(remedy)
        self.check = ToleranceCheck(name, measured, tolerance, False, remedy)
