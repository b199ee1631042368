"""A `Technician` for a terminal, which also works over SSH."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from rich.live import Live
from rich.table import Table
from rich.text import Text

from seedline.calibration.technician import (
    CalibrationStep,
    CancelledError,
    EncodedFigure,
    StepResult,
    TechnicianPrompt,
    UnattendedTechnician,
)
from seedline.tools.output.terminal import console, print_warning

_FILE_SUFFIXES = {"image/png": ".png", "image/svg+xml": ".svg"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_THUMBNAIL_ROWS = 28  # pixel rows; each line of text shows two


def print_step_result(result: StepResult) -> None:
    """Print a step's checks, followed by the remedy of each one that failed."""
    grid = Table.grid(padding=(0, 2))
    for _ in range(4):
        grid.add_column(overflow="fold")
    for check in result.checks:
        status = Text("pass", "green") if check.passed else Text("FAIL", "bold red")
        grid.add_row(status, check.name, check.measured, Text(check.tolerance, "dim"))
    console.print(grid, soft_wrap=False)
    for check in result.checks:
        if not check.passed:
            console.print(f"{check.name}: {check.remedy}", style="yellow", soft_wrap=False)


class PassiveTechnician(UnattendedTechnician):
    """A `Technician` for the self-test, which accepts every suggestion and prints only the results."""

    def end_step(self, result: StepResult) -> None:
        """Print the step's title and checks."""
        console.print(f"\n{result.step.title}", style="bold")
        print_step_result(result)


class TerminalTechnician:
    """Prompts on standard input. With `unattended`, it accepts each suggestion instead.

    Figures are written to `figure_directory` for a browser to open. Images also appear as thumbnails in the terminal.
    """

    def __init__(self, figure_directory: Path, *, unattended: bool) -> None:
        self._figure_directory = figure_directory
        self._unattended = unattended
        self._figure_paths: dict[EncodedFigure, Path] = {}
        self._live: Live | None = None

    def begin_step(self, step: CalibrationStep) -> None:
        """Print the step's title and purpose."""
        self.stop_live_display()
        console.print()
        console.rule(Text(step.title, "bold"), align="left")
        console.print(step.purpose, style="dim")

    def show_message(self, text: str, figure: EncodedFigure | None = None, *, live: bool = False) -> None:
        """Print `text` and `figure`, and colour a diff. Live messages appear only on an interactive terminal."""
        if live:
            if console.is_terminal and not self._live:
                self._live = Live(console=console, transient=True, auto_refresh=False)
                self._live.start()
            if self._live:
                self._live.update(_render_thumbnail(figure) + text, refresh=True)
            return
        self.stop_live_display()
        is_diff = text.startswith("--- ")
        for line in ["", *text.splitlines()] if is_diff else text.splitlines():
            console.print(line, style=_DIFF_STYLES.get(line[:1]) if is_diff else None)
        if figure:
            self._show_figure(figure)

    def request_action(self, prompt: TechnicianPrompt) -> None:
        """Print the instruction, and wait for Enter."""
        self._print_prompt(prompt.text)
        if not self._unattended:
            self._read_line("Press Enter when ready: ")

    def ask_number(self, prompt: TechnicianPrompt, minimum: float, maximum: float, *, is_integer: bool) -> float:
        """Ask until the input is a number from `minimum` to `maximum`."""
        self._print_prompt(prompt.text)
        expected_input = f"{'an integer' if is_integer else 'a number'} from {minimum:g} to {maximum:g}"

        def is_valid(number: float) -> bool:
            return minimum <= number <= maximum and (number.is_integer() or not is_integer)

        return self._read_number(prompt.suggestion, expected_input, is_valid)

    def choose_option(self, prompt: TechnicianPrompt, options: Sequence[str]) -> int:
        """List `options`, numbered from 1, and return the index of the chosen one."""
        self._print_prompt(
            f"{prompt.text}\n" + "\n".join(f"  {number}  {option}" for number, option in enumerate(options, 1))
        )
        suggestion = None if prompt.suggestion is None else prompt.suggestion + 1
        option_numbers = range(1, len(options) + 1)
        return int(self._read_number(suggestion, f"a number from 1 to {len(options)}", option_numbers.__contains__)) - 1

    def end_step(self, result: StepResult) -> None:
        """Print the figures that have not been shown yet, and the checks."""
        self.stop_live_display()
        console.print()
        for figure in result.figures:
            if figure not in self._figure_paths:
                self._show_figure(figure)
        print_step_result(result)

    def raise_if_cancelled(self) -> None:
        """Do nothing, since Ctrl-C raises `KeyboardInterrupt` directly."""

    def stop_live_display(self) -> None:
        """Remove the live message, if there is one."""
        if self._live:
            self._live.stop()
        self._live = None

    def _print_prompt(self, text: str) -> None:
        self.stop_live_display()
        console.print(f"\n{text}", soft_wrap=False)

    def _read_line(self, prompt_text: str) -> str:
        try:
            return input(prompt_text).strip()
        except EOFError:
            raise CancelledError("Standard input was closed.") from None

    def _read_number(self, suggestion: float | None, expected_input: str, is_valid: Callable[[float], bool]) -> float:
        if self._unattended:
            if suggestion is None:
                raise CancelledError("This question has no suggested answer. Run the command without --yes.")
            console.print(f"> {suggestion:g}")
            return suggestion
        while True:
            line_text = self._read_line("> " if suggestion is None else f"[{suggestion:g}] > ")
            if not line_text and suggestion is not None:
                return suggestion
            try:
                number = float(line_text.replace(",", "."))
            except ValueError:
                number = math.nan
            if is_valid(number):
                return number
            print_warning(f"Type {expected_input}, or press Ctrl-C to cancel.")

    def _show_figure(self, figure: EncodedFigure) -> None:
        path = self._figure_paths.setdefault(
            figure, self._figure_directory / f"{len(self._figure_paths) + 1}{_FILE_SUFFIXES[figure.media_type]}"
        )
        path.write_bytes(figure.data)
        console.print(_render_thumbnail(figure) + Text(f"See {path}", "dim"))


def _render_thumbnail(figure: EncodedFigure | None) -> Text:
    thumbnail = Text()
    if not (figure and figure.media_type == "image/png" and console.is_terminal and console.color_system):
        return thumbnail
    image = cv2.imdecode(np.frombuffer(figure.data, np.uint8), cv2.IMREAD_COLOR)
    assert image is not None
    columns = min(max(_THUMBNAIL_ROWS * image.shape[1] // image.shape[0], 1), console.width - 1)
    resized = cv2.resize(image, (columns, _THUMBNAIL_ROWS), interpolation=cv2.INTER_AREA)[..., ::-1]
    for upper_row, lower_row in zip(resized[::2], resized[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            thumbnail.append("▀", f"#{bytes(upper.tolist()).hex()} on #{bytes(lower.tolist()).hex()}")
        thumbnail.append("\n")
    return thumbnail
