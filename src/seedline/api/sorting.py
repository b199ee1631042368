"""Public functions that sort seeds, offline and live."""

import warnings
from collections.abc import Callable
from pathlib import Path

from seedline.api.configuration import ProfileSource, RecipeSource, resolve_profile, resolve_recipe
from seedline.api.opencv_threads import limit_opencv_threads
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.supervision.alarms import Alarm
from seedline.models.errors import InputError
from seedline.models.io.listing import PathLike
from seedline.tools.config_files import check_output_paths
from seedline.tools.runners import offline
from seedline.tools.runners.live import LotResult, sort_lot
from seedline.tools.runners.run_summary import SortResult


def sort_recording(
    machine: ProfileSource,
    recipe: RecipeSource,
    *,
    seeds_path: PathLike | None = None,
    pulses_path: PathLike | None = None,
    video_path: PathLike | None = None,
) -> SortResult:
    """Sort the recording of the belt profile `machine` at full speed, as `seedline sort` does. No device is opened.

    `seeds_path` and `pulses_path` receive a CSV row for each seed and each valve pulse, and `video_path` the frames
    with their verdicts. The profile needs an `ejector` section only for `pulses_path`.
    """
    profile = resolve_profile(machine)
    if not isinstance(profile, BeltInspectionProfile):
        raise InputError(f"{profile.path}: this is a tray station's profile, and sort_recording needs a belt's.")
    loaded_recipe = resolve_recipe(recipe)
    outputs = [None if path is None else Path(path) for path in (seeds_path, pulses_path, video_path)]
    check_output_paths(profile, loaded_recipe, outputs)
    with limit_opencv_threads():
        result = offline.sort_recording(profile, loaded_recipe, *outputs)
    if result.feed_mismatch:
        warnings.warn(Alarm.FEED_MISMATCH.format_message(result.feed_mismatch), stacklevel=2)
    return result


def run_lot(
    machine: ProfileSource,
    recipe: RecipeSource,
    lot: str | None = None,
    *,
    cleaned: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> LotResult:
    """Sort a lot live on the devices of `machine`, as `seedline run` does, and return when the machine is at rest.

    The run ends when the input ends, when a fault stops the machine, or when `should_stop`, which is called once per
    frame, returns True. `lot` is a new or an open lot's name. `cleaned` confirms that the last variety was cleaned out.
    Raise `LotFaultError`, which holds the counts so far, if a fault ended the run.
    """
    profile = resolve_profile(machine)
    machine_profile = profile.require_ejector() if isinstance(profile, BeltInspectionProfile) else profile
    with limit_opencv_threads():
        result = sort_lot(machine_profile, resolve_recipe(recipe), lot, should_stop, warnings.warn, cleaned=cleaned)
    result.raise_if_faulted()
    return result
