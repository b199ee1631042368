"""Analysis of a speckle recording: its seeds, its faults and its full-frame map."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from seedline.hardware.cameras.recording import estimate_white_level
from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.speckle.activity_maps import IncrementalMap, compute_full_frame_map
from seedline.models.speckle.map_file import write_seed_maps
from seedline.models.speckle.map_types import MIN_FRAME_COUNT, MapKind, list_map_specs
from seedline.models.speckle.measurement import SpeckleMeasurement, scale_to_8_bit_range
from seedline.models.speckle.quality_checks import find_measurement_faults, find_seed_faults
from seedline.models.speckle.regions import estimate_blur_px, find_regions
from seedline.tools.lab.speckle.stack_reader import StackReader
from seedline.tools.output.terminal import print_warning

_MIN_SIDE_PX = 16


class RecordingAnalysis(NamedTuple):
    """The measurement, faults and optional full-frame map of one recording."""

    path: Path
    measurement: SpeckleMeasurement
    faults: list[str]  # messages about the whole recording
    seed_faults: list[str]  # per region; "" for none
    map_kind: MapKind | None  # the kind of `full_frame_map`, if one was requested
    full_frame_map: Array | None


def analyze_recording(
    path: Path,
    *,
    channel: str | None,
    max_frames: int | None,
    bits: int | None,
    map_kind: MapKind | None,
    detect_seeds: bool,
) -> RecordingAnalysis:
    """Read the recording at `path` once, and return its analysis.

    The full-frame map is computed only if `map_kind` is given, and seeds are detected only if `detect_seeds` is True.
    `channel` defaults to red, and `bits` is estimated from the first frame by default.
    """
    needs_second_pass = map_kind is not None and map_kind not in IncrementalMap.KINDS
    with closing(StackReader(path, channel, max_frames, print_warning, needs_second_pass=needs_second_pass)) as stack:
        return _analyze_stack(stack, bits, map_kind, detect_seeds=detect_seeds)


def _analyze_stack(
    stack: StackReader, bits: int | None, map_kind: MapKind | None, *, detect_seeds: bool
) -> RecordingAnalysis:
    first_frame = stack.first_frame
    detect_seeds = detect_seeds and min(first_frame.shape) >= _MIN_SIDE_PX
    white_level = _get_white_level(stack, bits)
    image = scale_to_8_bit_range(first_frame, white_level)
    blur_px = estimate_blur_px(image) if detect_seeds else 0.0
    frames = iter(stack)
    measurement = SpeckleMeasurement(next(frames), find_regions(image, blur_px) if detect_seeds else [], white_level)

    def accumulate_frames() -> Iterator[Array]:
        yield first_frame
        for frame in frames:
            measurement.add_frame(frame)
            yield frame

    full_frame_map = None
    if map_kind:
        full_frame_map = compute_full_frame_map(accumulate_frames(), map_kind, stack.read_strip)
    else:
        for frame in frames:
            measurement.add_frame(frame)
    seed_faults = find_seed_faults(measurement, blur_px)
    is_cropped = len(measurement.regions) == 1  # a recording that is cropped to one seed may touch the border
    for index, region in enumerate(measurement.regions):
        if seed_faults[index]:
            continue
        if region.touches_border and not is_cropped:
            seed_faults[index] = "cut off"
        elif region.is_clump:
            seed_faults[index] = "clump"
    return RecordingAnalysis(
        stack.path, measurement, find_measurement_faults(measurement), seed_faults, map_kind, full_frame_map
    )


def _get_white_level(stack: StackReader, bits: int | None) -> int:
    """Return the white level for `bits`, or for the smallest depth that holds the first frame.

    The estimate is reliable because speckle has bright peaks.
    """
    first_frame = stack.first_frame
    peak = stack.first_frame.max()
    if not bits:
        return int(estimate_white_level(peak))
    if peak >= 2**bits or bits > 8 * first_frame.itemsize:
        raise InputError(
            f"--bits: {stack.path} holds {first_frame.dtype} and reaches {peak:g}, so it is not {bits} bits."
        )
    return (1 << bits) - 1


def store_seed_maps(analysis: RecordingAnalysis, directory: Path, fps: float) -> int:
    """Write a map file into `directory` for each seed without a fault, and return their number."""
    measurement = analysis.measurement
    valid_indices = [index for index, fault in enumerate(analysis.seed_faults) if not fault]
    if len(measurement) < MIN_FRAME_COUNT or not measurement.regions:
        raise InputError(
            f"{analysis.path}: --seeds needs {MIN_FRAME_COUNT} frames or more of bright seeds on a darker tray."
        )
    for index, seed in zip(
        valid_indices,
        measurement.compute_seed_maps(valid_indices, list_map_specs(len(measurement)), fps, simulated=False),
        strict=True,
    ):
        # The name includes a content hash, so recordings can share a directory and a repeated run adds no file.
        name = f"{analysis.path.resolve().stem.lstrip('.')}-{seed.recording >> 32:08x}-{index + 1:03}.npy"
        write_seed_maps(directory / name, seed)
    return len(valid_indices)
