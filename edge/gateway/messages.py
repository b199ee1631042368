"""The messages between a running machine and its gateway process: status, requests and replies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.supervision.alarms import ActiveAlarms
from seedline.edge.supervision.state_machine import PackMlCommand, PackMlState
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.errors import InputError

if TYPE_CHECKING:  # without the settings' libraries, the gateway process starts in half the time
    from seedline.edge.settings.station import StationKind

T = TypeVar("T")
PLC_REQUESTER = "PLC"
STATUS_TOPIC = "status"


@dataclass(frozen=True, slots=True)
class MachineStatus:
    """A snapshot of a running machine."""

    station: "StationKind"
    state: PackMlState
    alarms: ActiveAlarms
    lot: str | None
    recipe: str
    recipe_number: int  # 1-based index in the profile's `recipes`, or 0 if it is not listed
    runtime: str
    lot_seed_counts: dict[str, int]  # by disposition
    lot_uninspected_s: float
    seed_counts: dict[str, int]  # by disposition, since the process started
    temperature_c: float | None
    seeds_per_s: float = 0.0
    reject_fraction: float = 0.0
    frame_count: int = 0  # serves as a heartbeat; a tray station counts loop iterations
    activity: str = ""  # tray station only; the remaining fields are belt only
    lanes: Sequence[tuple[float, float]] = ()  # recent accepted and rejected counts
    belt_speed_mm_s: float = 0.0
    feed_rate: float = 1.0
    frames_dropped: int = 0
    pulses_fired: int = 0
    pulses_missed: int = 0
    latency_ms: dict[str, float] = field(default_factory=dict)
    correction: PhotometricCorrection | None = None


class TaskAnswer(NamedTuple):
    """A technician's answer to one question of a service task."""

    question_number: int
    value: float  # NaN if the text was not a number


RequestArgument = str | int | float | Path | PackMlCommand | TaskAnswer | tuple[str, ...] | None


class MachineRequest(NamedTuple):
    """An action for the machine. `_ARGUMENT_PARSERS` gives the argument's type for each action that has one."""

    action: MachineAction
    argument: RequestArgument
    requester: str  # for the records: `PLC_REQUESTER`, or the name of a person's interface

    @classmethod
    def parse_wire(cls, action_name: str, value: str | None, requester: str) -> "MachineRequest":
        """Build a request from the strings that a client sent. Raise InputError if either is invalid."""
        try:
            action = MachineAction(action_name)
        except ValueError:
            raise InputError(f"There is no action '{action_name}'.") from None
        if action not in _ARGUMENT_PARSERS:
            return cls(action, None, requester)
        parse_argument, expected = _ARGUMENT_PARSERS[action]
        try:
            return cls(action, parse_argument(value or ""), requester)
        except (KeyError, ValueError):
            raise InputError(f"The value of '{action.value}' must be {expected}, not '{value or ''}'.") from None

    def get_argument(self, expected_type: type[T]) -> T:
        """Return the argument. Raise TypeError unless it is an instance of `expected_type`."""
        if not isinstance(self.argument, expected_type):
            raise TypeError(f"'{self.action.value}' takes a {expected_type.__name__}, not {self.argument!r}.")
        return self.argument

    def format_event(self) -> str:
        """Format the request as the text of a `change` event, such as "PLC: packml START"."""
        if isinstance(self.argument, PackMlCommand):
            value = self.argument.name
        elif isinstance(self.argument, tuple):
            value = ",".join(map(str, self.argument))
        else:
            value = "" if self.argument is None else str(self.argument)
        return f"{self.requester}: {self.action.value} {value}".strip()


class MachineReply(NamedTuple):
    """The result of a request."""

    done: bool  # whether the request was executed
    text: str  # the reason if it was not, and otherwise an optional notice

    def to_json(self) -> dict[str, object]:
        """Return the keys that the control socket and the console send."""
        return {"done": self.done, "text": self.text}


def _parse_answer(text: str) -> TaskAnswer:
    question_number, _, value = text.partition(" ")
    try:
        return TaskAnswer(int(question_number), float(value))
    except ValueError:  # the task replies with the question's valid range
        return TaskAnswer(int(question_number), math.nan)


_ARGUMENT_PARSERS: dict[MachineAction, tuple[Callable[[str], RequestArgument], str]] = {
    MachineAction.OPEN_LOT: (lambda name: name or None, "a lot name"),
    MachineAction.LOAD_RECIPE: (Path, "a path"),
    MachineAction.LOAD_LISTED_RECIPE: (int, "an integer"),
    MachineAction.PACKML_COMMAND: (lambda name: PackMlCommand[name], "the name of a PackML command"),
    MachineAction.SET_GOOD_LOSS: (float, "a number"),
    MachineAction.CALIBRATE: (lambda names: tuple(names.split(",")) if names else (), "a list of step names"),
    MachineAction.ANSWER_QUESTION: (_parse_answer, "a question number, a space and the answer"),
}
