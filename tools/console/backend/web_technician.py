"""The `Technician` implementation that interacts through the browser."""

import itertools
import math
import queue
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from seedline.calibration.technician import CalibrationStep, CancelledError, EncodedFigure, StepResult, TechnicianPrompt
from seedline.edge.gateway.messages import TaskAnswer
from seedline.models.errors import InputError
from seedline.tools.console.messages import LiveTaskMessage, TaskMessage, TaskQuestion, TaskResult, TaskTranscript

# Shared by all tasks, so that a late answer to one task cannot match a question of the next.
_sequence_numbers = itertools.count(1)


class WebTechnician:
    """Publishes a service task's progress as a transcript, and blocks on its questions.

    The task calls the `Technician` methods in its own thread. The main thread calls `submit_answer` and
    `cancel_task`.
    """

    def __init__(self, title: str, publish: Callable[[str, object], None]) -> None:
        self._publish = publish
        self._transcript = TaskTranscript(secrets.token_hex(8), title)
        self._answers = queue.SimpleQueue[float]()
        self._pending_question: TaskQuestion | None = None
        self._cancel_reason: str | None = None
        self._append_entries()

    def begin_step(self, step: CalibrationStep) -> None:
        """Add `step` to the transcript."""
        self.raise_if_cancelled()
        self._append_entries(step)

    def show_message(self, text: str, figure: EncodedFigure | None = None, *, live: bool = False) -> None:
        """Add a message to the transcript or, if `live` is set, replace the live message."""
        self.raise_if_cancelled()
        if live:
            self._publish(LiveTaskMessage.TOPIC, LiveTaskMessage(next(_sequence_numbers), TaskMessage(text, figure)))
        else:
            self._append_entries(TaskMessage(text, figure))

    def request_action(self, prompt: TechnicianPrompt) -> None:
        """Show an instruction, and block until the technician confirms it."""
        self.choose_option(replace(prompt, suggestion=0), ["Ready"])

    def ask_number(self, prompt: TechnicianPrompt, minimum: float, maximum: float, *, is_integer: bool) -> float:
        """Block until the technician enters a number from `minimum` to `maximum`, and return it."""
        return self._ask_question(
            TaskQuestion(next(_sequence_numbers), prompt.text, [], (minimum, maximum), is_integer, prompt.suggestion)
        )

    def choose_option(self, prompt: TechnicianPrompt, options: Sequence[str]) -> int:
        """Block until the technician selects one of `options`, and return its index."""
        bounds = 0, len(options) - 1
        return int(
            self._ask_question(
                TaskQuestion(next(_sequence_numbers), prompt.text, list(options), bounds, True, prompt.suggestion)
            )
        )

    def end_step(self, result: StepResult) -> None:
        """Add a step's `result` to the transcript."""
        self._append_entries(result)

    def raise_if_cancelled(self) -> None:
        """Raise CancelledError if the task has been cancelled."""
        if self._cancel_reason:
            raise CancelledError(self._cancel_reason)

    def finish_task(self, result: TaskResult) -> None:
        """Publish the task's `result`, and remove any pending question."""
        self._transcript = replace(self._transcript, question=None, result=result)
        self._append_entries()

    def submit_answer(self, answer: TaskAnswer) -> None:
        """Answer the pending question. Raise InputError if `answer` is for another question or is out of range."""
        question = self._pending_question
        if not question or answer.question_number != question.number:
            raise InputError("That question has been answered already.")
        minimum, maximum = question.bounds
        value = answer.value
        is_in_range = math.isfinite(value) and minimum <= value <= maximum
        if not is_in_range or (question.is_integer and not value.is_integer()):
            kind = "an integer" if question.is_integer else "a number"
            raise InputError(f"Enter {kind} from {minimum:g} to {maximum:g}.")
        self._pending_question = None
        self._answers.put(value)

    def cancel_task(self, reason: str) -> None:
        """Cancel the task, and unblock it if it is waiting for an answer. Only the first `reason` is retained."""
        if not self._cancel_reason:
            self._cancel_reason = reason
            self._answers.put(math.nan)

    def _ask_question(self, question: TaskQuestion) -> float:
        self.raise_if_cancelled()
        self._pending_question = question
        self._publish_question(question)
        value = self._answers.get()
        self._publish_question(None)
        self.raise_if_cancelled()
        return value

    def _publish_question(self, question: TaskQuestion | None) -> None:
        self._transcript = replace(self._transcript, question=question)
        self._publish(TaskTranscript.TOPIC, self._transcript)

    def _append_entries(self, *entries: CalibrationStep | TaskMessage | StepResult) -> None:
        self._transcript = replace(self._transcript, entries=(*self._transcript.entries, *entries))
        self._publish(TaskTranscript.TOPIC, self._transcript)
        self._publish(LiveTaskMessage.TOPIC, LiveTaskMessage(next(_sequence_numbers), None))
