"""The flight recorder: a ring buffer of the latest frames, saved so that `seedline sort` replays them exactly."""

import contextlib
import itertools
import math
import pickle
import shutil
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import yaml

from seedline.edge.belt.csv_format import PULSE_COLUMNS, SEED_COLUMNS, format_pulse_rows, format_seed_row
from seedline.edge.belt.flight_schema.document import FlightRecording, FrameMetadata, parse_flight, serialize_flight
from seedline.edge.belt.pipeline.sorter import Sorter, StepResult
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.devices import ControllerLimits, ValveSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.errors import InputError
from seedline.models.io.output import open_csv_output

_SEGMENT_COUNT = 2  # segments are dropped whole, because a replay needs the pipeline's state before its first frame
_FLIGHTS_DISK_FRACTION = 0.5  # of `records.max_mb`
_METADATA_ALLOWANCE_BYTES = 2**20
_MIN_FREE_DISK_BYTES = 2**27
_SAVE_TIMEOUT_S = 30


def read_flight(path: Path) -> FlightRecording:
    """Read the `flight.json` at `path`. Raise InputError if it is missing or damaged."""
    try:
        return parse_flight(path.read_bytes())
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path}: the flight recording is missing or damaged. Copy its directory again.") from None


@dataclass(slots=True)
class _BufferSegment:
    """Consecutive frames with their results, and the pipeline's state before the first of them."""

    pickled_state: bytes  # pickling is the fastest deep copy; the bytes never leave this process
    frames: list[Frame] = field(default_factory=list)
    results: list[tuple[StepResult, bool]] = field(default_factory=list)  # each with `was_classified`
    size_bytes: int = 0
    is_stale: bool = False  # it will not be saved, and is retained only until new frames displace it


class FlightRecorder:
    """Buffers the latest frames and saves them on request.

    Recording pauses during a save, so that memory use never exceeds `records.flight_recorder_mb`.
    """

    def __init__(self, profile: BeltProfile, recipe: Recipe, sorter: Sorter) -> None:
        self._profile = profile
        self._recipe = recipe
        self._sorter = sorter
        self._max_bytes = profile.records.flight_recorder_mb * 2**20
        self._segments: deque[_BufferSegment] = deque()
        self._save_thread: threading.Thread | None = None
        self._is_recording = False

    def invalidate_buffer(self) -> None:
        """Exclude the buffered frames from any save. Call this when the pipeline's state is changed from outside.

        The frames are freed only as new ones arrive. Freeing all at once would let small objects fragment their heap
        space, and the heap would then grow permanently by a few frames.
        """
        for segment in self._segments:
            segment.is_stale = True

    def set_recipe(self, recipe: Recipe) -> None:
        """Switch to `recipe`, and invalidate the buffered frames, which were sorted with other thresholds."""
        self._recipe = recipe
        self.invalidate_buffer()

    def record_frame(self, frame: Frame) -> None:
        """Buffer `frame`. Call this before the sorter processes it."""
        is_saving = self._save_thread and self._save_thread.is_alive()
        self._is_recording = 2 * frame.pixels.nbytes <= self._max_bytes and not is_saving
        if not self._is_recording:
            return
        segments = self._segments
        if not segments or segments[-1].is_stale or segments[-1].size_bytes >= self._max_bytes / _SEGMENT_COUNT:
            pickled_state = pickle.dumps(self._sorter.state, pickle.HIGHEST_PROTOCOL)
            segments.append(_BufferSegment(pickled_state, size_bytes=len(pickled_state)))
        segments[-1].frames.append(frame)
        segments[-1].size_bytes += frame.pixels.nbytes

    def record_result(self, result: StepResult, *, was_classified: bool) -> None:
        """Buffer the `result` of the last recorded frame, and drop the oldest segments beyond the size limit."""
        if self._is_recording:
            self._segments[-1].results.append((result, was_classified))
            self._segments[-1].size_bytes += sum(verdict.crop.nbytes for verdict in result.verdicts)
            while sum(segment.size_bytes for segment in self._segments) > self._max_bytes:
                self._segments.popleft()

    def save_recording(self, name: str) -> Path | None:
        """Start saving the buffer in a thread. Return the flight's directory, or None if there is nothing to save."""
        if not (segments := [segment for segment in self._segments if not segment.is_stale]):
            return None
        directory = self._profile.records_directory / "flights" / name
        self.invalidate_buffer()
        self._save_thread = threading.Thread(
            target=self._write_flight, args=(directory, segments, self._recipe), name="flight", daemon=True
        )
        self._save_thread.start()
        return directory

    def close(self) -> None:
        """Wait for a save in progress to finish, for at most `_SAVE_TIMEOUT_S`."""
        if self._save_thread:
            self._save_thread.join(_SAVE_TIMEOUT_S)

    def _write_flight(self, directory: Path, segments: list[_BufferSegment], recipe: Recipe) -> None:
        temporary_directory = directory.with_name(f"{directory.name}.part")
        with contextlib.suppress(OSError, InputError):  # a failing disk has an alarm of its own
            try:
                size_bytes = sum(segment.size_bytes for segment in segments)
                size_bytes += recipe.model.stat().st_size + _METADATA_ALLOWANCE_BYTES
                max_bytes = self._profile.records.max_mb * _FLIGHTS_DISK_FRACTION * 2**20
                if _free_disk_space(directory.parent, size_bytes, max_bytes):
                    temporary_directory.mkdir()
                    self._write_frames(temporary_directory, segments)
                    self._write_config(temporary_directory, recipe)
                    results = [result for segment in segments for result, _ in segment.results]
                    _write_results(temporary_directory, results)
                    temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)

    def _write_frames(self, directory: Path, segments: list[_BufferSegment]) -> None:
        frames = [frame for segment in segments for frame in segment.frames]
        with (directory / "frames.npy").open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(frames), *frames[0].pixels.shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for frame in frames:
                file.write(np.ascontiguousarray(frame.pixels).data)
        flags = (was_classified for segment in segments for _, was_classified in segment.results)
        exposures = [
            FrameMetadata(frame.number, frame.exposed_s, was_classified)
            for frame, was_classified in zip(frames, flags, strict=True)
        ]
        state = pickle.loads(segments[0].pickled_state)  # noqa: S301
        flight = FlightRecording(self._sorter.scene, self._sorter.timing_budget, state, exposures)
        (directory / "flight.json").write_bytes(serialize_flight(flight))

    def _write_config(self, directory: Path, recipe: Recipe) -> None:
        """Write the profile, the recipe and the model with which `seedline sort` replays the flight."""
        profile = self._profile
        belt_keys = {"direction", "mm_per_px", "speed_mm_s"}
        ejector_keys = set(ValveSettings.model_fields)
        if isinstance(profile.ejector, ControllerLimits):
            ejector_keys.add("max_on_ms")
        profile_document = {
            "replay": "flight.json",
            "camera": {"driver": "file", "path": "frames.npy", "fps": profile.camera.fps},
            "belt": profile.belt.model_dump(mode="json", by_alias=True, include=belt_keys),
            "ejector": {
                "driver": "simulated",
                "acts_as": "modbus-coils" if profile.ejector.max_on_time_s == math.inf else "modbus-timed",
                **profile.ejector.model_dump(mode="json", by_alias=True, include=ejector_keys),
            },
            "inference": profile.inference.model_dump(mode="json", by_alias=True),
        }
        recipe_document = recipe.model_dump(mode="json", by_alias=True, exclude_none=True) | {"model": "flight.model"}
        for name, document in (("machine.yaml", profile_document), ("recipe.yaml", recipe_document)):
            (directory / name).write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")
        shutil.copyfile(recipe.model, directory / "flight.model")


def _write_results(directory: Path, results: list[StepResult]) -> None:
    schedule = PulseSchedule()
    for pulse in itertools.chain.from_iterable(result.pulses for result in results):
        schedule.add_pulse(pulse)
    with open_csv_output(directory / "seeds.csv", SEED_COLUMNS) as write_rows:
        write_rows(format_seed_row(verdict) for result in results for verdict in result.verdicts)
    with open_csv_output(directory / "pulses.csv", PULSE_COLUMNS) as write_rows:
        write_rows(format_pulse_rows(schedule.pop_ended_pulses(np.inf)))


def _free_disk_space(flights_directory: Path, size_bytes: int, max_bytes: float) -> bool:
    """Delete the oldest flights until one of `size_bytes` fits within `max_bytes`.

    Return whether it fits, and also leaves enough free disk space for the records.
    """
    flights_directory.mkdir(parents=True, exist_ok=True)
    sizes = {
        flight: sum(file.stat().st_size for file in flight.iterdir())
        for flight in sorted(flights_directory.iterdir())
        if flight.is_dir()
    }
    while sizes and size_bytes <= max_bytes < size_bytes + sum(sizes.values()):
        oldest = next(iter(sizes))
        shutil.rmtree(oldest)
        del sizes[oldest]
    return size_bytes <= max_bytes and shutil.disk_usage(flights_directory).free > 2 * size_bytes + _MIN_FREE_DISK_BYTES
