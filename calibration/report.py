"""The content of a service report, and its file.

The HTML template is in `tools`, which this package may not import, so the caller passes in a `ReportRenderer`.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from seedline.calibration.profile_editor import ProfileEditor, get_calibration_directory
from seedline.calibration.technician import StepResult
from seedline.edge.records import persistent_state
from seedline.edge.settings.station import StationProfile
from seedline.models.io.output import open_binary_output


@dataclass(frozen=True, slots=True)
class ServiceReport:
    """The record of one calibration or drift check."""

    title: str
    editor: ProfileEditor[StationProfile]
    step_results: Sequence[StepResult]
    details: Sequence[tuple[str, str | None]]  # labelled values; an empty value is omitted
    is_simulated: bool
    is_saved: bool
    created_at: datetime = field(
        default_factory=lambda: datetime.fromtimestamp(persistent_state.get_wall_time_s()).astimezone()
    )

    @property
    def passed(self) -> bool:
        """Whether every step passed."""
        return all(result.passed for result in self.step_results)

    @property
    def metadata(self) -> list[tuple[str, str]]:
        """The labelled values that identify the machine, the time and the profile now in use."""
        editor = self.editor
        if self.is_saved:
            change = "saved"
            profile_text = editor.text
        else:
            change = "not saved" if editor.diff else "none"
            profile_text = editor.original_text
        rows = [
            ("Machine", f"{editor.path.resolve()}{' (simulated)' if self.is_simulated else ''}"),
            ("Date", f"{self.created_at:%Y-%m-%d %H:%M %Z}"),
            *self.details,
            ("Change", change),
            ("Profile's SHA-256", hashlib.sha256(profile_text.encode()).hexdigest()),
        ]
        return [(label, value) for label, value in rows if value]


ReportRenderer = Callable[[ServiceReport], str]


def write_report(report: ServiceReport, render_report: ReportRenderer) -> Path:
    """Write `report` as an HTML file in the machine's calibration directory, and return the file's path."""
    html = render_report(report)
    name = f"{report.created_at:%Y-%m-%d-%H%M%S}-{report.title.lower().replace(' ', '-')}.html"
    path = get_calibration_directory(report.editor.path) / "reports" / name
    with open_binary_output(path) as file:
        file.write(html.encode(errors="replace"))
    return path
