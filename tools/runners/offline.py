"""`seedline sort`: sorting a recording at maximum speed, with CSV files and an annotated video as output."""

import math
import warnings
from pathlib import Path

from seedline.edge.belt.csv_format import PULSE_COLUMNS, SEED_COLUMNS, format_pulse_rows, format_seed_row
from seedline.edge.belt.offline import open_offline_line, run_offline
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.clock import VirtualClock
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.errors import WarningCallback
from seedline.models.io.output import open_csv_output
from seedline.tools.config_files import override_settings
from seedline.tools.output.frame_overlay import open_annotated_output
from seedline.tools.runners.run_summary import SortResult, summarize_sorting

_PULSE_FLUSH_INTERVAL_FRAMES = 50
_PULSE_FLUSH_AGE_S = 1.0  # no later frame can extend a pulse that ended this long before the current exposure


def sort_recording(
    profile: BeltInspectionProfile,
    recipe: Recipe,
    seeds_path: Path | None = None,
    pulses_path: Path | None = None,
    video_path: Path | None = None,
    *,
    warn: WarningCallback = warnings.warn,
) -> SortResult:
    """Sort the recording or simulated line of `profile` once, without opening a device, and return the statistics.

    Each of the three outputs is written only if its path is given.
    """
    if pulses_path and profile.ejector is None:
        raise profile.make_error("ejector", "without valves there are no pulses. Add this section, or omit --pulses.")
    if isinstance(profile.camera, FileCameraSettings):
        profile = override_settings(profile, "camera", loop=False)
    statistics = RunStatistics()
    schedule = PulseSchedule()
    with (
        open_csv_output(seeds_path, SEED_COLUMNS) as write_seeds,
        open_csv_output(pulses_path, PULSE_COLUMNS) as write_pulses,
        open_offline_line(profile, recipe, VirtualClock(), warn) as line,
        open_annotated_output(video_path, line.sorter.scene) as annotate_frame,
    ):
        for frame, result in run_offline(line, statistics):
            write_seeds(map(format_seed_row, result.verdicts))
            annotate_frame(frame, result)
            for pulse in result.pulses:
                schedule.add_pulse(pulse)
            if frame is None or frame.number % _PULSE_FLUSH_INTERVAL_FRAMES == 0:
                ended_before_s = frame.exposed_s - _PULSE_FLUSH_AGE_S if frame else math.inf
                write_pulses(format_pulse_rows(schedule.pop_ended_pulses(ended_before_s)))
        return summarize_sorting(line.sorter, statistics)
