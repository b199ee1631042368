"""The messages that the sorter process publishes for the console, other than the status. Each has its own `TOPIC`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from seedline.calibration.technician import CalibrationStep, EncodedFigure, StepResult
from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.models.arrays import ImageArray
from seedline.tools.output.frame_overlay import VerdictMarker

EMERGENCY_STOP_LATCHED_MESSAGE = "The emergency stop is latched. Make the machine safe, release the button, and reset."


@dataclass(frozen=True, slots=True)
class UnavailableStatus:
    """The reason why the machine has no status."""

    TOPIC: ClassVar = "unavailable"
    kind: Literal["opening", "down", "service"]
    reason: str = ""
    is_emergency_stop_latched: bool = False

    def to_json(self) -> dict[str, object]:
        """Return the keys that the page reads."""
        return {"kind": self.kind, "reason": self.reason, "latched": self.is_emergency_stop_latched}


class SensitivityPreset(NamedTuple):
    """One position of the sensitivity slider, with its error rates on held-out data."""

    good_loss: float  # the limit
    expected_loss: float
    expected_removal: float | None

    def to_json(self) -> dict[str, object]:
        """Return the keys that the page reads."""
        return {
            "good_loss": self.good_loss,
            "expected_loss": self.expected_loss,
            "expected_removal": self.expected_removal,
        }


@dataclass(frozen=True, slots=True)
class RecipeOptions:
    """The active recipe, and the recipes and sensitivities that can be selected."""

    TOPIC: ClassVar = "recipe-options"
    recipe_path: Path
    listed_recipes: list[Path]
    accept: list[str]
    good_loss: float
    presets: list[SensitivityPreset]
    serviceable: bool


class VerdictBox(NamedTuple):
    """A seed's bounding box and verdict, which the page draws."""

    box: list[int]  # left, top, right and bottom
    reject_label: str | None  # None for an accepted seed

    def to_json(self) -> dict[str, object]:
        """Return the keys that the page reads."""
        return {"box": self.box, "rejected_as": self.reject_label}


@dataclass(frozen=True, slots=True)
class BeltSnapshot:
    """A downscaled belt frame with its seeds' verdicts."""

    TOPIC: ClassVar = "snapshot"
    pixels: ImageArray
    geometry: CameraGeometry  # of the full frame
    marks: list[VerdictMarker]
    stale_s: float  # the time by which the next snapshot is overdue

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full frame, to which the boxes refer."""
        return self.geometry.shape

    @property
    def boxes(self) -> list[VerdictBox]:
        """The verdict boxes. They are computed on access, so that the gateway process does that work."""
        return [VerdictBox(mark.compute_box_px(self.geometry), mark.reject_label) for mark in self.marks]


@dataclass(frozen=True, slots=True)
class TraySnapshot:
    """A rendering of the carrier with its pockets' verdicts."""

    TOPIC: ClassVar = BeltSnapshot.TOPIC
    pixels: ImageArray
    boxes: list[VerdictBox]
    stale_s: float

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the image, to which the boxes refer."""
        return self.pixels.shape


class TaskMessage(NamedTuple):
    """A message of a service task, with an optional figure."""

    text: str
    figure: EncodedFigure | None


class TaskQuestion(NamedTuple):
    """A question that a service task is waiting on."""

    number: int  # an answer includes it, so that a double tap cannot answer the next question
    text: str
    options: list[str]  # empty if the answer is a number
    bounds: tuple[float, float]
    is_integer: bool
    suggestion: float | None

    def to_json(self) -> dict[str, object]:
        """Return the keys that the page reads."""
        return {
            "number": self.number,
            "text": self.text,
            "options": self.options,
            "bounds": self.bounds,
            "whole": self.is_integer,
            "suggestion": self.suggestion,
        }


class TaskResult(NamedTuple):
    """The outcome of a service task."""

    kind: Literal["passed", "failed", "cancelled"]
    text: str
    report_file_name: str | None = None

    def to_json(self) -> dict[str, object]:
        """Return the keys that the page reads."""
        return {"kind": self.kind, "text": self.text, "report": self.report_file_name}


@dataclass(frozen=True, slots=True)
class TaskTranscript:
    """The progress of the latest service task."""

    TOPIC: ClassVar = "transcript"
    key: str  # differs between tasks, even across a restart
    title: str
    entries: tuple[CalibrationStep | TaskMessage | StepResult, ...] = ()
    question: TaskQuestion | None = None
    result: TaskResult | None = None


@dataclass(frozen=True, slots=True)
class LiveTaskMessage:
    """A task's live message. It is separate from the transcript because it changes several times a second."""

    TOPIC: ClassVar = "live-message"
    number: int
    message: TaskMessage | None
