"""The ultrasound trace type, and the channel selection and time-base checks that all file formats share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError

MIN_SAMPLE_COUNT = 32
MAX_SAMPLE_COUNT = 2_000_000
SIMULATED_MARKER = "Simulated by Seedline"  # written into every simulated trace and image file
MEAN_CHANNEL = "mean"
MIN_UNITLESS_RATE_HZ = 999  # below this rate, numbers without a unit are unlikely to be seconds or hertz
_IRREGULAR_STEP_FRACTION = 0.05
_MIN_TICK_COUNT = 50


@dataclass(frozen=True, slots=True)
class Trace:
    """A voltage signal at a constant sample rate."""

    volts: Array
    sample_rate_hz: float
    start_s: float = 0.0  # from the trigger
    simulated: bool = False


class TraceFileData(NamedTuple):
    """The contents of a trace file, whose sample interval may be unknown."""

    volts: Array
    interval_s: float | None  # None if the file does not give it
    start_s: float = 0.0
    simulated: bool = False
    missing_rate_reason: str = "the file has no sample rate"  # why `interval_s` is None


def is_same_rate(rate_hz: float, reference_hz: float) -> bool:
    """Return whether two sample rates differ by less than 0.1%."""
    return abs(rate_hz / reference_hz - 1) < 1e-3


def select_channels(path: Path, names: Sequence[str], channel: str | None) -> list[int]:
    """Return the indices in `names` of the channels to average.

    `channel` is a name, the number in a name, or a position from 1. `mean` selects all channels, and None the first.
    """
    if channel is None:
        return [0]
    requested = channel.lower().replace(" ", "")
    normalized_names = [name.lower().replace(" ", "").split("(")[0] for name in names]
    if requested == MEAN_CHANNEL:
        return list(range(len(names)))
    numbers = [name.removeprefix("channel").removeprefix("ch").removesuffix("v") for name in normalized_names]
    if not all(map(str.isdigit, numbers)):
        numbers = [str(position) for position in range(1, len(names) + 1)]
    for candidates, key in ((normalized_names, requested), (numbers, requested.removeprefix("ch"))):
        if key in candidates:
            return [candidates.index(key)]
    available = ", ".join(name or number for name, number in zip(names[:12], numbers, strict=False))
    raise InputError(f"{path}: the file has no channel '{channel}'. Its channels are {available}.")


def is_increasing(values: Array) -> bool:
    """Return whether `values` increase almost monotonically, which marks an unnamed column as an axis."""
    steps = np.diff(values[np.isfinite(values)])
    return bool(np.sum(steps > 0) > 20 * np.sum(steps < 0) + 4)


def derive_time_base(
    volts: Array, times: Array, unit_s: float | None, format_location: Callable[[int], str]
) -> TraceFileData:
    """Derive the sample interval and start time from `times`, and raise InputError if they have a gap.

    `unit_s` is the unit of `times`, or None if it is unknown. `format_location` gives a sample's location for errors.
    """
    steps = np.diff(times)
    mean_step = (times[-1] - times[0]) / (len(times) - 1)
    is_irregular = (np.abs(steps - np.median(steps)) > np.abs(np.median(steps)) / 2) | (steps <= 0)
    deviations = np.abs(times - times[0] - mean_step * np.arange(len(times)))
    if (
        is_irregular.mean() > _IRREGULAR_STEP_FRACTION
        and steps.min() >= 0
        and 0 < deviations.max() <= steps.max() < 100 * mean_step
    ):
        # The times are rounded. Unless some repeat, that cannot be distinguished from periodically dropped samples.
        if steps.min() > 0 or times[-1] - times[0] < _MIN_TICK_COUNT * steps.max():
            return TraceFileData(
                volts, None, missing_rate_reason="its times are rounded too coarsely to give the sample rate"
            )
    elif is_irregular.any():
        cause = (
            "samples are missing before this one" if steps[is_irregular.argmax()] > 0 else "the time does not increase"
        )
        raise InputError(
            f"{format_location(int(is_irregular.argmax()) + 1)}: there is a gap: {cause}. Save the trace again."
        )
    elif deviations.max() > mean_step:
        raise InputError(
            f"{format_location(int(deviations.argmax()))}: the samples are unevenly spaced. Save them at one rate."
        )
    step = np.polyfit(np.arange(len(times)), times - times[0], 1)[0]  # more precise than the two end points
    if unit_s is None and 1 / step < MIN_UNITLESS_RATE_HZ:
        return TraceFileData(
            volts, None, missing_rate_reason="the file has no sample rate, and its times have no known unit"
        )
    return TraceFileData(volts, step * (unit_s or 1), times[0] * (unit_s or 1))


def check_sample_count(path: Path, sample_count: int) -> None:
    """Raise InputError unless `sample_count` is from `MIN_SAMPLE_COUNT` to `MAX_SAMPLE_COUNT`."""
    if sample_count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"{path}: a trace needs {MIN_SAMPLE_COUNT} samples, but this one has {sample_count}. It may be truncated."
        )
    if sample_count > MAX_SAMPLE_COUNT:
        raise InputError(
            f"{path}: the trace has {sample_count:,} samples, and the limit is {MAX_SAMPLE_COUNT:,}. "
            "Save a shorter one."
        )
