"""A reader for one channel of a speckle recording, at its native bit depth."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from seedline.hardware.cameras.recording import Recording, list_frame_files
from seedline.models.arrays import Array
from seedline.models.errors import InputError, WarningCallback
from seedline.models.speckle.map_types import CHANNELS, MAX_FRAME_COUNT

MAX_STACK_BYTES = 8 << 30
_MAPPED_BYTES = 16 << 20
_MAX_LEVEL = 65_535
_MIN_LASER_CHANNEL_RATIO = 2  # the minimum brightness of the laser's channel relative to another channel


class StackReader:
    """Iterates once over the frames of a recording.

    With `needs_second_pass`, `read_strip` can afterwards read their pixels from the `.npy` file or a temporary copy.
    """

    def __init__(
        self, path: Path, channel: str | None, max_frames: int | None, warn: WarningCallback, *, needs_second_pass: bool
    ) -> None:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory.")
        array = _open_array(path) if path.suffix.lower() == ".npy" and not path.is_dir() else None
        raw_frames = Recording(path).read_raw_frames() if array is None else _iterate_array_frames(path)
        files = list_frame_files(path)[:max_frames] if path.is_dir() else []
        _check_numbering(files, warn)
        self.path = path
        self._frame_count = 0
        first_frame = next(raw_frames)
        sample = first_frame if array is None else array[len(array) // 2]
        self._channel = _select_channel(
            sample, channel, lambda message: warn(f"{path}: {message}"), is_order_known=array is None
        )
        self.first_frame = self._extract_channel(first_frame)
        self._remaining_frames = itertools.islice(raw_frames, max_frames and max_frames - 1)
        self._check_frame_count(len(files if array is None else array[:max_frames]))
        self._file: IO[bytes] | None = None
        self._offset = 0  # the data offset in a .npy file that is read in place; 0 for a temporary copy
        if (
            needs_second_pass
            and array is not None
            and array.flags.c_contiguous
            and _has_same_layout(first_frame, self.first_frame)
        ):
            self._file = path.open("rb", buffering=0)
            self._offset = cast("Any", array).offset
        elif needs_second_pass:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        """Close the file that `read_strip` uses."""
        if self._file:
            self._file.close()

    def __iter__(self) -> Iterator[Array]:
        for frame in itertools.chain([self.first_frame], map(self._extract_channel, self._remaining_frames)):
            self._frame_count += 1
            self._check_frame_count(self._frame_count)
            if frame.dtype != self.first_frame.dtype:
                raise InputError(
                    f"{self.path}: frame {self._frame_count} has a different bit depth from the previous frames. "
                    "A directory must hold only the frames of one recording."
                )
            if self._file and not self._offset:
                self._spool_frame(self._file, frame)
            yield frame
        if self._frame_count < 2:
            raise InputError(
                f"{self.path}: it holds one frame, and activity needs two or more. Use a complete recording."
            )

    def read_strip(self, start: int, stop: int) -> Array:
        """Return the series of the flattened pixels from `start` to `stop`, over all frames read so far."""
        assert self._file
        series = np.empty((self._frame_count, stop - start), self.first_frame.dtype)
        for frame_index, row in enumerate(series):
            os.preadv(
                self._file.fileno(),
                [row.data],
                self._offset + (frame_index * self.first_frame.size + start) * row.itemsize,
            )
        return series

    def _spool_frame(self, file: IO[bytes], frame: Array) -> None:
        try:
            file.write(frame.data)
            file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot write the temporary copy of the frames: {error.strerror}. "
                "Set TMPDIR to a directory with more free space."
            ) from None

    def _extract_channel(self, frame: Array) -> Array:
        plane = frame[..., self._channel]
        if plane.dtype in (np.uint8, np.uint16):
            return np.ascontiguousarray(plane)
        if not 0 <= float(plane.min()) <= float(plane.max()) <= _MAX_LEVEL:
            raise InputError(
                f"{self.path}: frame {self._frame_count + 1} has values that are not levels from 0 to {_MAX_LEVEL}. "
                "Save the frames without scaling or offset."
            )
        float_dtype = np.float32 if plane.itemsize <= 4 else np.float64
        return np.ascontiguousarray(plane, float_dtype if plane.dtype.kind == "f" else np.uint16)

    def _check_frame_count(self, frame_count: int) -> None:
        if frame_count > (max_count := min(MAX_FRAME_COUNT, MAX_STACK_BYTES // self.first_frame.nbytes)):
            raise InputError(
                f"{self.path}: the limit is {MAX_FRAME_COUNT:,} frames and {MAX_STACK_BYTES >> 30} GB. "
                f"Read only its beginning, with --frames {max_count} or fewer."
            )


def _has_same_layout(stored: Array, plane: Array) -> bool:
    return stored.size == plane.size and stored.dtype == plane.dtype


def _select_channel(frame: Array, requested: str | None, warn: WarningCallback, *, is_order_known: bool) -> int:
    """Return the index of the channel to read, and warn if another is probably intended.

    An array does not record whether it is BGR or RGB, so the order is inferred from the brightness of a red laser.
    """
    if frame.shape[2] == 1:
        return 0
    levels = frame[..., :3].mean(axis=(0, 1), dtype=float)
    selected = CHANNELS.index(requested or "red")
    if not is_order_known and selected != 1:
        if not requested and levels[0] > _MIN_LASER_CHANNEL_RATIO * levels[2]:
            warn("it is read as RGB, since its first channel is the brightest. --channel red selects the third.")
            return 0
        if levels[0] != levels[2] and levels[selected] < _MIN_LASER_CHANNEL_RATIO * levels[2 - selected]:
            warn(
                f"it is read as BGR. "
                f"If it is RGB, give --channel {CHANNELS[2 - selected]} for its {CHANNELS[selected]}."
            )
    if not requested and levels.max() > _MIN_LASER_CHANNEL_RATIO * levels[selected]:
        colour = CHANNELS[levels.argmax()]
        warn(f"its red channel is used, but {colour} is far brighter. For a {colour} laser, give --channel {colour}.")
    return selected


def _open_array(path: Path) -> Array:
    """Memory-map a `.npy` stack as (frames, rows, columns, channels)."""
    try:
        stack: Array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path}: the file is truncated, or is not a .npy stack. Record it again.") from None
    if stack.size and stack.dtype.kind in "uif":
        stack = stack[..., None] if stack.ndim == 3 else stack
        if stack.ndim == 4 and stack.shape[3] in (1, 3, 4):
            return stack
        if stack.ndim == 4 and stack.shape[1] in (1, 3, 4):
            return stack.transpose(0, 2, 3, 1)
    raise InputError(
        f"{path}: it holds {stack.dtype} of shape {stack.shape}. A stack must be numeric, with shape "
        "(frames, rows, columns), (frames, rows, columns, 3) or (frames, 3, rows, columns)."
    )


def _iterate_array_frames(path: Path) -> Iterator[Array]:
    """Yield the frames of a `.npy` stack, remapping the file every few frames to release the pages already read."""
    stack = _open_array(path)
    step = len(stack) if stack.flags.fnc else _MAPPED_BYTES // stack[0].nbytes + 1
    for start in range(0, len(stack), step):
        yield from np.asarray(_open_array(path))[start : start + step]


def _check_numbering(files: list[Path], warn: WarningCallback) -> None:
    numbers = [int(digit_groups[-1]) for file in files if (digit_groups := re.findall(r"\d+", file.stem))]
    if len(numbers) == len(files) > 2 and np.median(steps := np.diff(np.array(numbers, float))) == 1:
        for index in np.flatnonzero(steps != 1)[:1]:
            warn(f"{files[index + 1]} follows {files[index].name}: frames are missing, or come from two recordings.")
